"""Triggers, tags and incidents, which the WAL and a bag both feed with raw messages."""
