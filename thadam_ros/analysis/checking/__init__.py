"""Running the checks over a source, for `thadam check` and the report."""
