"""A data folder's logs: the WAL, and the ring for topics that only incidents want, as cameras."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from thadam_ros.model.batch import START
from thadam_ros.model.counts import TopicCounts
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.log import Wal
from thadam_ros.wal.options import FsyncInterval, WalOptions
from thadam_ros.wal.received import Received
from thadam_ros.wal.spool import Spool

RING = "state/ring"
_SPARE_WAL_FILES = 4
"""The ring leaves room for this many, so that it gives way before the WAL is crowded."""


class Ring(Wal):
    """Makes room for each new frame by itself, and so never waits for a table."""

    LATCHED_FILE = "ring.latched"

    def __init__(self, root: Path, max_disk: int, main: Wal, topics: TopicCounts) -> None:
        super().__init__(root / RING, _options(max_disk, main), main.room, START)
        self.wanted: Sequence[tuple[int, int]] = ()
        """The windows of the incidents that are not cut yet. Their files are the last to go."""
        self.topics: set[str] = set()
        """Those that this process has been given."""
        self.last_time = 0
        """The latest log time in the last frame that this process has given it."""
        self._counts = topics
        self.configure(max_disk, main)

    def configure(self, max_disk: int, main: Wal) -> None:
        """Keep to this budget from now on."""
        self.options = _options(max_disk, main)
        self._spare = _SPARE_WAL_FILES * main.file_bytes

    def append(self, messages: Received) -> None:
        self.last_time = max(messages.log_time)
        super().append(messages)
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
            for file in (spare or files)[:1]:
                self.remove(file)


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
