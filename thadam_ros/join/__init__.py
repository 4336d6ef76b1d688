"""Matching several series in time, for `align` and `export`."""
