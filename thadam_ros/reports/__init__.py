"""One offline page that shows what `check` finds, among plots of the recording."""
