"""Turning demonstrations into a LeRobot dataset."""
