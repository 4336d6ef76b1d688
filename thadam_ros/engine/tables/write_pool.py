"""The threads of a conversion: one that computes rows, and a few that write them.

Computing is many short calls that need the GIL, so a second thread for it would only contend.
Writing Parquet is a few long calls that do not.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_MAX_WRITERS = 4
T = TypeVar("T")


class WritePool:
    """Each owner's work is done in order. The caller can run a set number of rounds ahead."""

    def __init__(self) -> None:
        self._computer = ThreadPoolExecutor(1, "thadam-compute")
        count = min(os.cpu_count() or 1, _MAX_WRITERS)
        self._writers = [ThreadPoolExecutor(1, "thadam-write") for _ in range(count)]
        self._homes: dict[Hashable, ThreadPoolExecutor] = {}
        self._rounds: deque[list[Future[Any]]] = deque([[]])

    def __enter__(self) -> WritePool:
        return self

    def __exit__(self, *_: object) -> None:
        for lane in (self._computer, *self._writers):
            lane.shutdown(cancel_futures=True)

    def compute(self, owner: Hashable, work: Callable[[], Callable[[], None]]) -> None:
        """`work` returns what is then to be done on the owner's writing thread."""
        computed = self._computer.submit(work)

        def finish() -> None:
            computed.result()()

        self.write(owner, finish)

    def write(self, owner: Hashable, work: Callable[[], T]) -> Future[T]:
        lane = self._homes.setdefault(owner, self._writers[len(self._homes) % len(self._writers)])
        self._rounds[-1].append(future := lane.submit(work))
        return future

    def end_round(self, ahead: int = 0) -> None:
        """Wait until at most `ahead` rounds are unfinished, and raise what went wrong in them."""
        self._rounds.append([])
        while len(self._rounds) > ahead + 1:
            for future in self._rounds.popleft():
                future.result()
