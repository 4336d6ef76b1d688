"""Copying finished files and incidents to an object store, each whole and once."""
