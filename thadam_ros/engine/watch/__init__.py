"""Triggers and tags, which read raw messages beside the tables, live and in bags alike."""
