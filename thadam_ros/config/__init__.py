"""The pipeline file: reading, checking and generating it."""
