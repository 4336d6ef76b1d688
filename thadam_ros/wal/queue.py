"""The queue in front of the WAL. No disk can hold up a source for more than a moment."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.log import Wal
from thadam_ros.wal.options import FsyncInterval
from thadam_ros.wal.spool import Spool
from thadam_ros.wal.wal_file import Entry, size_of

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 64 * 2**20
GRACE_SECONDS = 0.005
"""How long a source waits for the WAL before it copies its entries to the spool."""
_FRAME_BYTES, _FRAME_ENTRIES = 2**20, 20_000
_ENTRY_MEMORY = 200
_REMINDER_SECONDS = 30
_STALLED = "the disk is not keeping up [wal.stalled]"


class Outcome(Enum):
    REFUSED = auto()
    WRITTEN = auto()
    """In the WAL, but not synced. Putting no entries tries the sync again."""
    SYNCED = auto()


Receipt = Callable[[Outcome], None]


@dataclass
class _Parcel:
    """What becomes one frame."""

    entries: Sequence[Entry]
    size: int
    receipt: Receipt | None = None

    @property
    def memory(self) -> int:
        return self.size + _ENTRY_MEMORY * len(self.entries)


class WalQueue:
    """One thread writes, and another syncs, so a slow fsync does not hold back the next write."""

    def __init__(self, wal: Wal, spool: Spool, on_write: Callable[[], None]) -> None:
        self.refusal: str | None = None
        """Why messages are being dropped right now."""
        self.exposure: str | None = None
        """Why some of the waiting messages would die with the process."""
        self.queued = 0
        """The bytes of memory that wait for the disk."""
        self._wal, self._spool, self._on_write = wal, spool, on_write
        self._changed = threading.Condition()
        self._queue: deque[_Parcel] = deque()
        self._accepted = self._handled = 0
        self._dropped: Counter[str] = Counter()
        self._last_warning = -float(_REMINDER_SECONDS)
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=work, name=f"thadam-wal-{name}", daemon=True)
            for name, work in (("write", self._write_loop), ("sync", self._sync_loop))
        ]
        for thread in self._threads:
            thread.start()

    def put(self, entries: Sequence[Entry], receipt: Receipt | None = None) -> None:
        """Once this returns, the entries outlive the process: in the WAL, or else in the spool.

        If they do not, `refusal` or `exposure` says why.
        With a `receipt` the sender keeps them until it is told, so a refusal is no drop.
        """
        if not (entries or receipt):
            return
        # A parcel with a receipt is not split, so that it is stored whole or not at all.
        parcels = [_Parcel(entries, size_of(entries), receipt)] if receipt else _split(entries)
        memory = sum(parcel.memory for parcel in parcels)
        with self._changed:
            is_behind, first = bool(self._queue), self._accepted
            has_room = not is_behind or self.queued + memory <= MAX_QUEUED_BYTES
            if fits := has_room and not self._closed.is_set():
                self._queue += parcels
                self.queued, self._accepted = self.queued + memory, first + len(parcels)
                self._changed.notify_all()
                if receipt is None and (is_behind or not self.wait(GRACE_SECONDS)):
                    self._copy_to_spool(first, parcels)
        if not fits:
            self._refuse(entries, receipt, _STALLED)

    def _copy_to_spool(self, first: int, parcels: Sequence[_Parcel]) -> None:
        try:
            for place, parcel in enumerate(parcels, first):
                # After one that has no copy, more copies would hide a gap in what is recovered.
                if place >= self._handled and not self.exposure:
                    self._spool.add(place, parcel.entries, parcel.size)
        except (OSError, NoRoomError) as error:
            self.exposure = f"{error} [wal.stalled]"

    def wait(self, timeout: float) -> bool:
        """Whether all that was put before this call has been written or dropped in time."""
        with self._changed:
            goal = self._accepted
            return self._changed.wait_for(lambda: self._handled >= goal, timeout)

    def dropped(self) -> Counter[str]:
        """The messages of each topic that this process could not store."""
        with self._changed:
            return self._dropped.copy()

    def close(self, timeout: float) -> bool:
        """Whether it all reached the WAL in time. What is in the spool stays for the next start."""
        deadline = time.monotonic() + timeout
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._changed:
            waiting = list(enumerate(self._queue, self._handled))
            for _ in waiting[1:]:
                self._queue.pop()
                self._accepted -= 1
            lost = [parcel for place, parcel in waiting[1:] if place not in self._spool]
        for parcel in lost:
            self._refuse(parcel.entries, parcel.receipt, _STALLED)
        return not waiting

    def _write_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed.is_set())
                if not self._queue:
                    return
                parcel = self._queue[0]
                self._spool.begin(self._handled)
            self._write(parcel)
            with self._changed:
                self._spool.finish(self._handled)
                self._queue.popleft()
                self.queued, self._handled = self.queued - parcel.memory, self._handled + 1
                if not self._queue:
                    self.exposure = None
                self._changed.notify_all()
            self._on_write()

    def _write(self, parcel: _Parcel) -> None:
        unwritten = parcel.entries
        try:
            if unwritten:
                self._wal.append(unwritten, parcel.size)
            unwritten = ()
            if parcel.receipt or self._wal.options.fsync == "always":
                self._wal.sync()
        except Exception as error:  # Whatever it is, the next parcel must have its turn.
            why = str(error) if isinstance(error, ThadamError) else f"{error} [wal.write_failed]"
            self._refuse(unwritten, parcel.receipt, why)
            return
        if self.refusal and len(self._queue) == 1:
            self.refusal = None
        if parcel.receipt:
            parcel.receipt(Outcome.SYNCED)

    def _refuse(self, entries: Sequence[Entry], receipt: Receipt | None, why: str) -> None:
        with self._changed:
            self.refusal = why
            if receipt is None:
                self._dropped.update(entry[4].channel.topic for entry in entries)
            total = self._dropped.total()
        if time.monotonic() - self._last_warning >= _REMINDER_SECONDS:
            self._last_warning = time.monotonic()
            log.warning("new messages are being refused (%d dropped so far): %s", total, why)
        if receipt:
            receipt(Outcome.REFUSED if entries else Outcome.WRITTEN)

    def _sync_loop(self) -> None:
        policy = self._wal.options.fsync
        if not isinstance(policy, FsyncInterval):
            return
        failing = False
        while not self._closed.wait(policy.interval / SECOND):
            try:
                self._wal.sync()
                failing = False
            except OSError as error:
                if not failing:
                    log.error("the WAL cannot be synced: %s [wal.write_failed]", error)
                failing = True


def _split(entries: Sequence[Entry]) -> list[_Parcel]:
    size = size_of(entries)
    frames = max(-(-size // _FRAME_BYTES), -(-len(entries) // _FRAME_ENTRIES))
    if frames == 1:
        return [_Parcel(entries, size)]
    step = -(-len(entries) // frames)
    parts = (entries[at : at + step] for at in range(0, len(entries), step))
    return [_Parcel(part, size_of(part)) for part in parts]
