"""The one loop around the tables, for bags, live capture and `read_bag` alike, and its threads.

Computing is many short calls that need the GIL, so a second thread for it would only contend.
Writing Parquet is a few long calls that do not.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from thadam_ros.config.tables import TablePlan
from thadam_ros.model.arrays import Array, offsets_of
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import has_wildcard
from thadam_ros.store.records import Checkpoint
from thadam_ros.system.disk import Closing
from thadam_ros.tables.table import Table, TableState, TableWriter

FromSource = Callable[[str, Channel], bool]
"""Whether the source with this id delivers this channel."""
MAX_HELD_BYTES = 48 * 2**20
"""The rows that all tables together may keep in memory while they wait for a row group."""
_READ_AHEAD_BYTES = 72 * 2**20
_MAX_BATCHES_AHEAD = 2
_MESSAGE_BYTES = 200
"""What a message costs in flight beyond its payload: its place in a batch, and its envelope."""
_MAX_WRITERS = 4
Owner = TypeVar("Owner", bound=Hashable)
T = TypeVar("T")


def any_source(source_id: str, channel: Channel) -> bool:
    """Routing for a recording that every source stands for."""
    return True


def fed_by(tables: Sequence[TablePlan], topics: Iterable[str]) -> list[TablePlan]:
    """The tables that match any of these topics."""
    router = Router(tables, any_source)
    numbers = {number for topic in topics for number in router.tables_matching(topic)}
    return [tables[number] for number in sorted(numbers)]


class Router:
    """Finds the tables of each channel, and names them by their place in `tables`."""

    def __init__(self, tables: Sequence[TablePlan], delivers: FromSource) -> None:
        self._delivers = delivers
        self._tables = tables
        self._exact: dict[str, list[int]] = {}
        self._wild: list[int] = []
        for number, match in enumerate(table.match for table in tables):
            if has_wildcard(match.topic):
                self._wild.append(number)
            else:
                self._exact.setdefault(match.topic.removeprefix("/"), []).append(number)
        self.tables_for = lru_cache(maxsize=2**16)(self._tables_for)

    def tables_matching(self, topic: str) -> list[int]:
        """The tables whose topic filter accepts this topic."""
        candidates = [*self._exact.get(topic.removeprefix("/"), ()), *self._wild]
        return [number for number in candidates if self._tables[number].match.accepts(topic)]

    def _tables_for(self, channel: Channel) -> list[int]:
        return [
            number
            for number in self.tables_matching(channel.topic)
            if self._tables[number].takes(channel)
            and self._delivers(self._tables[number].match.source, channel)
        ]

    def wants(self, channel: Channel) -> bool:
        """Whether any table takes this channel's messages."""
        return bool(self.tables_for(channel))

    def split(self, batch: MessageBatch) -> dict[int, MessageBatch]:
        """The messages of each table that has any, by the table's number."""
        counts = np.bincount(batch.channel)
        # NumPy sorts 16-bit keys by radix, in linear time.
        keys = batch.channel.astype(np.uint16) if len(counts) <= 2**16 else batch.channel
        order = np.argsort(keys, kind="stable")
        bounds = offsets_of(counts)
        runs: dict[int, list[Array]] = {}
        for index in np.flatnonzero(counts).tolist():
            for number in self.tables_for(batch.channels[index]):
                runs.setdefault(number, []).append(order[bounds[index] : bounds[index + 1]])
        return {number: batch.take(_in_order(rows)) for number, rows in runs.items()}


def _in_order(runs: Sequence[Array]) -> Array:
    return runs[0] if len(runs) == 1 else np.sort(np.concatenate(runs))


class TableSet(Closing):
    """Routes batches to tables, bounds their memory, and gives their checkpoints to be committed.

    Whatever a table raises goes to `Table.fail`, on the caller's thread. With `threaded`, the
    tables work in the background while the caller reads on. Not for two callers at once.
    """

    def __init__(
        self, tables: Sequence[Table], delivers: FromSource, threaded: bool = False
    ) -> None:
        self._tables = list(tables)
        self._router = Router([table.plan for table in tables], delivers)
        self._pool: WritePool[Table] = WritePool(threaded)

    def __iter__(self) -> Iterator[Table]:
        return iter(self._tables)

    def close(self) -> None:
        """Stop the threads, and delete what is in no checkpoint."""
        self._pool.close()
        for table in self._tables:
            table.discard()

    def wants(self, channel: Channel) -> bool:
        """Whether any table takes this channel's messages."""
        return self._router.wants(channel)

    def plans_for(self, channel: Channel) -> list[TablePlan]:
        """Those of the tables that take this channel's messages."""
        return [self._tables[number].plan for number in self._router.tables_for(channel)]

    def route(self, batch: MessageBatch) -> dict[Table, MessageBatch]:
        """The messages of each table that has any."""
        return {self._tables[number]: part for number, part in self._router.split(batch).items()}

    def cursor(self) -> int:
        """The position after which reading must start, so that no writer misses a message."""
        return min((writer.cursor for writer in self._writers().values()), default=LATEST)

    def feed(self, batch: MessageBatch, after: int, until: int) -> None:
        """Give the tables what a recording has past position `after`, up to `until`.

        A table that is further behind than `after` gets nothing, and waits for the next reading.
        """
        writers = self._writers()
        parts = [
            (table, part.after(writers[table].cursor))
            for table, part in self.route(batch).items()
            if table in writers and writers[table].cursor >= after
        ]
        # The largest go first, so that their writing overlaps the computing of the rest.
        parts.sort(key=lambda pair: pair[1].size.sum(), reverse=True)
        for table, part in parts:
            if len(part):
                self._pool.compute(table, partial(writers[table].process, part))
        self.move_cursors(after, until)
        self._spill(writers)
        cost = len(batch.data) - batch.unread_bytes + _MESSAGE_BYTES * len(batch)
        self._wait(ahead=min(_READ_AHEAD_BYTES // max(cost, 1), _MAX_BATCHES_AHEAD))

    def move_cursors(self, after: int, until: int) -> None:
        """Note that there are no more messages past position `after`, up to `until`."""
        for writer in self._writers().values():
            if after <= writer.cursor < until:
                writer.cursor = until

    def full(self) -> list[Table]:
        """The tables that have a file ready to be committed."""
        return [table for table, writer in self._writers().items() if writer.output.has_full_file]

    def retrying(self) -> list[Table]:
        """The tables that have yet to show that they work again."""
        return [table for table in self._tables if table.state is TableState.RETRYING]

    def due(self) -> list[Table]:
        """The tables whose rows have waited for `max_age`, and those that are in error."""
        now = time.monotonic()
        return [table for table in self._tables if table.due_at <= now or table.error]

    def finish(self) -> None:
        """Write the rows that steps hold back, such as those of open windows."""
        self._wait()
        for table, writer in self._writers().items():
            self._pool.write(table, writer.finish)
        self._wait()

    def checkpoints(
        self, tables: Iterable[Table], everything: bool = True, finished: bool = False
    ) -> dict[Table, Checkpoint]:
        """Close these tables' files, and give a checkpoint for each that has anything new.

        Unless `everything`, rows that would only begin a file are kept in the checkpoint instead.
        `finished` says that the recording has ended.
        """
        self._wait()
        futures = {}
        for table in tables:
            if everything:
                table.restart_clock()
            writer = table.writer
            if writer and (finished or table.error or not writer.is_at(table.checkpoint)):
                work = partial(writer.checkpoint, everything, finished)
                futures[table] = self._pool.write(table, work)
        self._wait()
        return {table: future.result() for table, future in futures.items() if table.writer}

    def _writers(self) -> dict[Table, TableWriter]:
        return {table: table.writer for table in self._tables if table.writer}

    def _spill(self, writers: Mapping[Table, TableWriter]) -> None:
        """Past the budget, have the largest holders spill until half of it is free."""
        held = {table: writer.output.held_bytes for table, writer in writers.items()}
        total = sum(held.values())
        if total <= MAX_HELD_BYTES:
            return
        for table in sorted(held, key=held.__getitem__, reverse=True):
            if total <= MAX_HELD_BYTES // 2:
                break
            self._pool.write(table, writers[table].output.spill)
            total -= held[table]

    def _wait(self, ahead: int = 0) -> None:
        for table, error in self._pool.end_round(ahead).items():
            table.fail(error)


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
