"""A data folder's logs: the WAL, and the ring for topics that only incidents want, as cameras."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.model.batch import START
from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.times import LATEST
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError
from thadam_ros.timing.runs import count_before_reset, goes_back
from thadam_ros.wal.log import Holes, Wal
from thadam_ros.wal.options import FsyncInterval, WalOptions
from thadam_ros.wal.received import Received
from thadam_ros.wal.scan import WalFile
from thadam_ros.wal.spool import Spool

RING = "state/ring"
_SPARE_WAL_FILES = 4
"""The ring leaves room for this many, so that it gives way before the WAL is crowded."""


class Reset(NamedTuple):
    """The log times on both sides of a clock that was set back."""

    before: int
    after: int


class _EarlierRun(NamedTuple):
    """What the ring has from before the clock was set back."""

    until_frame: int
    holes: Holes


class Ring(Wal):
    """Makes room for each new frame by itself, and so never waits for a table."""

    LATCHED_FILE = "ring.latched"

    def __init__(self, root: Path, max_disk: int, main: Wal, topics: TopicCounts) -> None:
        super().__init__(root / RING, _options(max_disk, main), main.room, START)
        self.wanted: Sequence[tuple[int, int]] = ()
        """The windows of the incidents that are not cut yet. Their files are the last to go."""
        self.topics: set[str] = set()
        """Those that this process has been given."""
        self.crowded_out = Holes()
        """When it has removed messages for lack of room."""
        self._last_time = 0
        self._earlier: _EarlierRun | None = None
        self._counts = topics
        self.configure(max_disk, main)

    def configure(self, max_disk: int, main: Wal) -> None:
        """Keep to this budget from now on."""
        self.options = _options(max_disk, main)
        self._spare = _SPARE_WAL_FILES * main.file_bytes

    def append(self, messages: Received) -> None:
        """Where the clock has been set back, a new file begins, and so do the `holes`."""
        count = count_before_reset(np.array(messages.log_time), self._last_time)
        if count:
            self._append(messages if count == len(messages) else messages.take(range(count)))
        if count < len(messages):
            self.roll()
            self._earlier = _EarlierRun(self.next_frame, self.holes)
            self._begin_run(messages.log_time[count] - 1)
            self.append(messages.take(range(count, len(messages))))

    def _sync_one(self, path: Path) -> None:
        """Little of the ring is ever read, so its next frames may have the memory of these."""
        super()._sync_one(path)
        disk.uncache(path)

    def _begin_run(self, unknown_until: int) -> None:
        holes = Holes()
        holes.add(-LATEST, unknown_until)
        self.holes = holes
        self.crowded_out = Holes()
        self._last_time = 0

    def run_of(
        self, start: int, end: int, is_earlier: bool | None
    ) -> tuple[list[WalFile], Holes | None]:
        """The files for a span of log time, and their holes if those are known.

        `is_earlier` says on which side of a reset it lies, if the caller has learnt of one.
        """
        files = self.files
        if not (earlier := self._earlier):
            return files, None if is_earlier and goes_back(end, self._last_time) else self.holes
        if is_earlier is None:
            is_earlier = start > self._last_time
        own = [file for file in files if (file.first_frame < earlier.until_frame) == is_earlier]
        return own, earlier.holes if is_earlier else self.holes

    def remove_earlier_run(self, reset: Reset) -> None:
        """Remove what it has from before a reset. If it has not met that, this is all it has."""
        self.roll()
        earlier = self._earlier
        for file in self.closed_files():
            if not earlier or file.first_frame < earlier.until_frame:
                self.remove(file)
        is_of_new_run = goes_back(reset.before, self._last_time)
        if not (earlier or self._earlier):
            self._begin_run(max(reset.after - 1, self._last_time * is_of_new_run))
        self._earlier = None

    def _holes_of(self, file: WalFile) -> Holes:
        earlier = self._earlier
        return earlier.holes if earlier and file.first_frame < earlier.until_frame else self.holes

    def give_way(self, files: Iterable[WalFile]) -> None:
        """Remove files that an incident might have needed, for lack of room."""
        for file in files:
            if file.times and self._holes_of(file) is self.holes:
                self.crowded_out.add(*file.times)
            self.remove(file)

    def _append(self, messages: Received) -> None:
        super().append(messages)
        self._last_time = max(self._last_time, *messages.log_time)
        for topic, count in messages.by_topic().items():
            self._counts[topic].stored += count

    def _check_room(self, size: int) -> None:
        while True:
            try:
                return super()._check_room(size)
            except NoRoomError as error:
                if not self.files:
                    raise NoRoomError("the incidents' ring has no room [ring.full]") from error
            if not self.closed_files():
                self.roll()
            files = self.closed_files()
            spare = [f for f in files if not any(f.may_overlap(*span) for span in self.wanted)]
            self.give_way((spare or files)[:1])


class Logs:
    """The WAL with its spool, and the ring if there is one. It iterates over WAL and ring."""

    def __init__(self, wal: Wal, spool: Spool, topics: TopicCounts) -> None:
        self.wal = wal
        self.spool = spool
        self.ring: Ring | None = None
        self.topics = topics
        """Each live topic's counts, which the sources add to."""

    def __iter__(self) -> Iterator[Wal]:
        return filter(None, (self.wal, self.ring))

    def size(self) -> int:
        """The bytes of the WAL and the ring."""
        return sum(own.size for own in self)

    def configure(self, min_free: int, ring_max_disk: int, wants_ring: bool) -> None:
        """Keep to these budgets. A ring that exists is opened even if it is wanted no more."""
        root = self.wal.folder.parent
        self.wal.room.min_free = min_free
        if self.ring:
            self.ring.configure(ring_max_disk, self.wal)
        elif wants_ring or (root / RING).exists():
            self.ring = Ring(root, ring_max_disk, self.wal, self.topics)


def _options(max_disk: int, main: Wal) -> WalOptions:
    fsync = FsyncInterval() if main.options.fsync == "always" else main.options.fsync
    return main.options.model_copy(update={"max_disk": max_disk, "fsync": fsync})
