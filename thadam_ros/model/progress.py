"""Telling whoever is watching how far a question has got in reading its bags."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

THREAD_NAME = "thadam-progress"
"""That of a thread which only draws, and which pauses whenever the process forks."""

WATCHER: ContextVar[Callable[[float, int], None]] = ContextVar("watcher", default=lambda *_: None)
"""It is called as `Control.progress` is."""
