"""The time that is left once the process has been told to stop."""

from __future__ import annotations

import math
import time


class OutOfTimeError(Exception):
    """Some work was given up at the deadline, and is left for the next start."""


class Deadline:
    """When work must stop, because the process must end. Any thread may set it."""

    def __init__(self) -> None:
        self._at = math.inf

    def set(self, seconds: float) -> None:
        """Allow this much more time."""
        self._at = time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() > self._at
