"""The queue in front of the WAL. No disk can hold up a source for more than a moment."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.log import Wal
from thadam_ros.wal.options import FsyncInterval
from thadam_ros.wal.received import Received
from thadam_ros.wal.spool import Spool

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 64 * 2**20
GRACE_SECONDS = 0.005
"""How long a source waits for the WAL before it copies its messages to the spool."""
_FRAME_BYTES = 2**20
_FRAME_MESSAGES = 20_000
_MESSAGE_MEMORY = 200
"""What a message costs as Python objects, beyond its payload."""
_REMINDER_SECONDS = 30
_STALLED = "the disk is not keeping up [wal.stalled]"


class WriteResult(Enum):
    """What a sender that asked for a receipt is told."""

    REFUSED = auto()
    WRITTEN = auto()
    """In the WAL, but not synced. Putting no messages tries the sync again."""
    SYNCED = auto()


Receipt = Callable[[WriteResult], None]


@dataclass(frozen=True)
class _Frame:
    """Messages that will be written together."""

    messages: Received
    receipt: Receipt | None = None

    @cached_property
    def memory(self) -> int:
        return self.messages.size + _MESSAGE_MEMORY * len(self.messages)


class WalQueue:
    """Takes messages from the sources, and gets them into the WAL or counts them as dropped.

    One thread writes, and another syncs, so a slow fsync does not hold back the next write. With
    no `spool`, what waits for the disk dies with the process.
    """

    def __init__(
        self, wal: Wal, spool: Spool | None, topics: TopicCounts, on_write: Callable[[], None]
    ) -> None:
        self.drop_reason: str | None = None
        """Why messages are being dropped right now."""
        self.spool_error: str | None = None
        """Why some of the waiting messages would die with the process."""
        self.sync_error: str | None = None
        self.writing_since: float | None = None
        """On the steady clock: when the write that is under way began."""
        self.queued_bytes = 0
        """The memory that waits for the disk."""
        self._wal = wal
        self._spool = spool
        self._topics = topics
        self._on_write = on_write
        self._changed = threading.Condition()
        self._queue: deque[_Frame] = deque()
        self._accepted = 0
        """How many frames have joined the queue, and so the place of the next."""
        self._handled = 0
        """How many frames have left it, written or dropped."""
        self._dropped = 0
        self._last_warning = -math.inf
        self._closed = threading.Event()
        self.threads = [
            threading.Thread(target=self._write_loop, name="thadam-wal-write", daemon=True),
            threading.Thread(target=self._sync_loop, name="thadam-wal-sync", daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def put(self, messages: Received, receipt: Receipt | None = None) -> None:
        """Take messages, so that they outlive the process: in the WAL, or else in the spool.

        If they do not, `drop_reason` or `spool_error` says why.
        With a `receipt` the sender keeps them until it is told, so a refusal is no drop.
        """
        if not (messages or receipt):
            return
        # What has a receipt is not split, so that it is stored whole or not at all.
        frames = [_Frame(messages, receipt)] if receipt else _split(messages)
        memory = sum(frame.memory for frame in frames)
        with self._changed:
            is_behind = bool(self._queue)
            has_room = not is_behind or self.queued_bytes + memory <= MAX_QUEUED_BYTES
            if has_room and not self._closed.is_set():
                first_place = self._accepted
                self._queue += frames
                self._accepted += len(frames)
                self.queued_bytes += memory
                self._changed.notify_all()
                if self._spool and not receipt and (is_behind or not self.wait(GRACE_SECONDS)):
                    self._copy_to_spool(self._spool, first_place, frames)
                return
        self._refuse(messages, receipt, _STALLED)

    def _copy_to_spool(self, spool: Spool, first_place: int, frames: Sequence[_Frame]) -> None:
        try:
            for place, frame in enumerate(frames, first_place):
                # After one that has no copy, more copies would hide a gap in what is recovered.
                if place >= self._handled and not self.spool_error:
                    spool.add(place, frame.messages)
        except (OSError, NoRoomError) as error:
            self.spool_error = f"{error} [wal.stalled]"

    def status(self) -> QueueStatus:
        """A snapshot, which any thread may take."""
        errors = (self.drop_reason, self.sync_error, self.spool_error)
        return QueueStatus(self.queued_bytes, self.writing_since, *errors)

    def queued_since(self) -> int:
        """The first log time that waits for the disk, or LATEST."""
        with self._changed:
            return min(self._queue[0].messages.log_time, default=LATEST) if self._queue else LATEST

    def wait(self, timeout: float) -> bool:
        """Whether all that was put before this call has been written or dropped in time."""
        with self._changed:
            goal = self._accepted
            return self._changed.wait_for(lambda: self._handled >= goal, timeout)

    def close(self, timeout: float) -> bool:
        """Whether it all reached the WAL in time. What is in the spool stays for the next start."""
        deadline = time.monotonic() + timeout
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        for thread in self.threads:
            thread.join(max(deadline - time.monotonic(), 0))
        lost = []
        with self._changed:
            is_written = not self._queue
            while len(self._queue) > 1:  # The first is the writing thread's to finish.
                frame = self._queue.pop()
                self._accepted -= 1
                if not (self._spool and self._accepted in self._spool):
                    lost.append(frame)
        for frame in reversed(lost):
            self._refuse(frame.messages, frame.receipt, _STALLED)
        return is_written

    def _write_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed.is_set())
                if not self._queue:
                    return
                frame = self._queue[0]
                if self._spool:
                    self._spool.begin(self._handled)
            self.writing_since = time.monotonic()
            self._write(frame)
            self.writing_since = None
            with self._changed:
                if self._spool:
                    self._spool.finish(self._handled)
                self._queue.popleft()
                self.queued_bytes -= frame.memory
                self._handled += 1
                if not self._queue:
                    self.spool_error = None
                self._changed.notify_all()
            self._on_write()

    def _write(self, frame: _Frame) -> None:
        unwritten = frame.messages
        try:
            if unwritten:
                self._wal.append(unwritten)
            unwritten = Received()
            if frame.receipt or self._wal.options.fsync == "always":
                self._wal.sync()
        except Exception as error:  # Whatever it is, the next frame must have its turn.
            why = str(error) if isinstance(error, ThadamError) else f"{error} [wal.write_failed]"
            self._refuse(unwritten, frame.receipt, why)
            return
        if len(self._queue) == 1:
            self.drop_reason = None
        if frame.receipt:
            frame.receipt(WriteResult.SYNCED)

    def _refuse(self, messages: Received, receipt: Receipt | None, why: str) -> None:
        with self._changed:
            self.drop_reason = why
            if receipt is None and messages:
                self._wal.holes.add(min(messages.log_time), max(messages.log_time))
                self._topics.add_dropped(messages.by_topic())
                self._dropped += len(messages)
        if time.monotonic() - self._last_warning >= _REMINDER_SECONDS:
            self._last_warning = time.monotonic()
            log.warning(
                "new messages are being refused (%d dropped so far): %s", self._dropped, why
            )
        if receipt:
            receipt(WriteResult.REFUSED if messages else WriteResult.WRITTEN)

    def _sync_loop(self) -> None:
        policy = self._wal.options.fsync
        seconds = policy.interval / SECOND if isinstance(policy, FsyncInterval) else None
        while not self._closed.wait(seconds):
            try:
                self._wal.sync()
                self.sync_error = None
            except OSError as error:
                message = f"the WAL cannot be synced: {error} [wal.write_failed]"
                if not self.sync_error:
                    log.error("%s", message)
                self.sync_error = message


def _split(messages: Received) -> list[_Frame]:
    count = len(messages)
    frames = math.ceil(max(messages.size / _FRAME_BYTES, count / _FRAME_MESSAGES))
    if frames == 1:
        return [_Frame(messages)]
    step = math.ceil(count / frames)
    rows = range(count)
    return [_Frame(messages.take(rows[at : at + step])) for at in rows[::step]]


class QueueStatus(NamedTuple):
    """The queue before the WAL at one moment. `writing_since` is on the steady clock."""

    size: int
    writing_since: float | None
    drop_reason: str | None
    sync_error: str | None
    spool_error: str | None
