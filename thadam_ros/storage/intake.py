"""The queue in front of the WAL. Sources only enqueue, so no disk wait can delay them."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from thadam_ros.model.errors import ThadamError
from thadam_ros.model.options import SECOND
from thadam_ros.storage.options import FsyncInterval
from thadam_ros.storage.wal import Wal
from thadam_ros.storage.wal_file import ENTRY_OVERHEAD, Entry

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 64 * 2**20
_FRAME_BYTES, _FRAME_ENTRIES = 2**20, 20_000
_ENTRY_MEMORY = 200
_REMINDER_SECONDS = 30
_STALLED = "the disk is not keeping up [wal.stalled]"

Receipt = Callable[[bool], None]
"""Told whether the entries are on disk and synced."""


@dataclass
class _Parcel:
    entries: Sequence[Entry]
    size: int
    receipt: Receipt | None


class Intake:
    """One thread writes, and another syncs, so a slow fsync does not hold back the next write."""

    def __init__(self, wal: Wal, on_write: Callable[[], None]) -> None:
        self.refusal: str | None = None
        """Why messages are being dropped right now."""
        self._wal, self._on_write = wal, on_write
        self._changed = threading.Condition()
        self._queue: deque[_Parcel] = deque()
        self._queued = self._accepted = self._handled = 0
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
        """Never blocks. With a `receipt`, the sender keeps what is refused, so it is no drop."""
        size = sum(map(len, map(itemgetter(3), entries))) + ENTRY_OVERHEAD * len(entries)
        parcel = _Parcel(entries, size, receipt)
        with self._changed:
            if fits := not self._queue or self._queued + _memory(parcel) <= MAX_QUEUED_BYTES:
                self._queue.append(parcel)
                self._queued, self._accepted = self._queued + _memory(parcel), self._accepted + 1
                self._changed.notify_all()
        if not fits:
            self._refuse(entries, receipt, _STALLED)

    def wait(self, timeout: float) -> bool:
        """Whether all that was put before this call has been written or dropped in time."""
        with self._changed:
            goal = self._accepted
            return self._changed.wait_for(lambda: self._handled >= goal, timeout)

    def dropped(self) -> Counter[str]:
        """The messages of each topic that this process could not store."""
        with self._changed:
            return self._dropped.copy()

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._changed:
            unwritten = [self._queue.pop() for _ in range(len(self._queue) - 1)]
            self._handled += len(unwritten)
        for parcel in unwritten:
            self._refuse(parcel.entries, parcel.receipt, _STALLED)

    def _write_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed.is_set())
                if not self._queue:
                    return
                parcel = self._queue[0]
            self._write(parcel)
            with self._changed:
                self._queue.popleft()
                self._queued, self._handled = self._queued - _memory(parcel), self._handled + 1
                self._changed.notify_all()
            self._on_write()

    def _write(self, parcel: _Parcel) -> None:
        entries, written = parcel.entries, 0
        # A parcel with a receipt is one frame, so that it is stored whole or not at all.
        frames = 1 if parcel.receipt else -(-parcel.size // _FRAME_BYTES)
        step = min(-(-len(entries) // max(frames, 1)), _FRAME_ENTRIES)
        try:
            while written < len(entries):
                part = entries[written : written + step]
                self._wal.append(part, parcel.size * len(part) // len(entries))
                written += len(part)
            if parcel.receipt or self._wal.options.fsync == "always":
                self._wal.sync()
        except Exception as error:  # Whatever it is, the next parcel must have its turn.
            why = str(error) if isinstance(error, ThadamError) else f"{error} [wal.write_failed]"
            self._refuse(entries[written:], parcel.receipt, why)
            return
        if self.refusal and len(self._queue) == 1:
            self.refusal = None
        if parcel.receipt:
            parcel.receipt(True)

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
            receipt(False)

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


def _memory(parcel: _Parcel) -> int:
    return parcel.size + _ENTRY_MEMORY * len(parcel.entries)
