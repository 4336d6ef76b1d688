"""Capturing without end: the tables follow the WAL while sources append to it."""
