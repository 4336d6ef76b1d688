"""Holding a stream of bytes to a rate."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import BinaryIO

_LARGEST_BLOCK = 2**20
_BLOCKS_PER_SECOND = 20
_CREDIT_SECONDS = 0.5
"""How far it may catch up after a wait, such as for a server's answer."""


class Pace:
    """Gives files' bytes no faster than `rate` a second. With None, as fast as they are read."""

    def __init__(self, rate: int | None) -> None:
        self._rate = rate
        self._due = time.monotonic()

    def blocks(self, stream: BinaryIO) -> Iterator[bytes]:
        """The rest of a file. Each block waits for its own time before it is given."""
        rate = self._rate
        size = min(rate // _BLOCKS_PER_SECOND + 1, _LARGEST_BLOCK) if rate else _LARGEST_BLOCK
        while block := stream.read(size):
            if rate:
                now = time.monotonic()
                self._due = max(self._due, now - _CREDIT_SECONDS) + len(block) / rate
                time.sleep(max(self._due - now, 0))
            yield block
