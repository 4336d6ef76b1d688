"""Running pipelines over bags and over the live WAL."""
