"""Keeping a search that is repeated for ever to a small share of a core."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

_FREE_SECONDS = 0.01
"""A search that costs less needs no rest."""


class Rest:
    """A pause after each search, `factor` times as long as the search's CPU time.

    Time spent waiting does not count, so one stall of the disk does not put off the next search.
    """

    def __init__(self, factor: int) -> None:
        self._factor = factor
        self._until = 0.0

    @property
    def is_over(self) -> bool:
        """Whether the next search may begin."""
        return time.monotonic() >= self._until

    @contextmanager
    def after(self) -> Iterator[None]:
        """Measure the search in the block, and rest from its end."""
        began = time.thread_time()
        yield
        cost = time.thread_time() - began - _FREE_SECONDS
        self._until = time.monotonic() + self._factor * cost

    def end(self) -> None:
        """Let the next search begin at once."""
        self._until = 0.0
