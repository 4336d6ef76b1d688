"""The threads of a conversion: one that computes rows, and a few that write them.

Computing is many short calls that need the GIL, so a second thread for it would only contend.
Writing Parquet is a few long calls that do not.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

_MAX_WRITERS = 4
Owner = TypeVar("Owner", bound=Hashable)
T = TypeVar("T")


class _SameThread(Executor):
    """Does each piece of work as it is submitted."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(work(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class WritePool(Generic[Owner]):
    """Does each owner's work in order, while the caller runs a set number of rounds ahead.

    Unless it is `threaded`, all work is done at once on the caller's thread.
    """

    def __init__(self, threaded: bool) -> None:
        self._computer: Executor = _SameThread()
        self._writers: list[Executor] = [self._computer]
        if threaded:
            count = min(os.cpu_count() or 1, _MAX_WRITERS)
            self._computer = ThreadPoolExecutor(1, "thadam-compute")
            self._writers = [ThreadPoolExecutor(1, "thadam-write") for _ in range(count)]
        self._writer_of: dict[Owner, Executor] = {}
        self._rounds: deque[list[tuple[Owner, Future[Any]]]] = deque([[]])

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        for executor in (self._computer, *self._writers):
            executor.shutdown(cancel_futures=True)

    def compute(self, owner: Owner, work: Callable[[], Callable[[], None]]) -> None:
        """Compute something. `work` returns what is then done on the owner's writing thread."""
        computed = self._computer.submit(work)

        def write_result() -> None:
            write = computed.result()
            write()

        self.write(owner, write_result)

    def write(self, owner: Owner, work: Callable[[], T]) -> Future[T]:
        """Do something on the owner's writing thread, after all that it was given before."""
        next_writer = self._writers[len(self._writer_of) % len(self._writers)]
        future = self._writer_of.setdefault(owner, next_writer).submit(work)
        self._rounds[-1].append((owner, future))
        return future

    def end_round(self, ahead: int = 0) -> dict[Owner, Exception]:
        """Wait until at most `ahead` rounds are unfinished, and return each owner's first error.

        After an error it waits for all of them, so that the owner can be cleared away safely.
        """
        errors: dict[Owner, Exception] = {}
        while len(self._rounds) > (0 if errors else ahead):
            for owner, future in self._rounds.popleft():
                try:
                    future.result()
                except Exception as error:
                    errors.setdefault(owner, error)
        self._rounds.append([])
        return errors
