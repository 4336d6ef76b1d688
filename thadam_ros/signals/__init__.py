"""Signals: a short way to name a series of values, and the functions that can be applied to one."""
