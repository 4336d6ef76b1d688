"""The machine underneath: durable file operations, process settings and optional packages."""
