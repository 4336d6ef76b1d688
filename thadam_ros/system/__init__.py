"""The machine underneath: files and their text, process settings and optional packages."""
