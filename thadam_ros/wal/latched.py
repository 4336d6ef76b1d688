"""The latched messages of a log's removed files, kept in a file of their own."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from thadam_ros.bags.latched import LatchedMessages
from thadam_ros.bags.split import BATCH_BYTES
from thadam_ros.model.batch import START, Message
from thadam_ros.system import disk
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.scan import FrameScan
from thadam_ros.wal.wal_file import write_whole


class LatchedStore:
    """Keeps in one file the latched messages of the WAL files that have been removed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._latched = LatchedMessages()
        self._read(path)

    def _read(self, path: Path) -> None:
        with suppress(OSError):
            scan = FrameScan(path, lambda _: None)
            for batch in scan.batches(0, START, path.stat().st_size, BATCH_BYTES):
                self._latched.add(batch)

    def keep_from(self, wal_file: Path) -> None:
        """Take in a file that is about to be removed. A full disk does not stand in the way."""
        with self._lock, suppress(OSError):
            self._read(wal_file)
            if messages := self._latched.messages():
                with disk.replacing(self._path) as draft:
                    write_whole(draft, as_received(messages))

    def clear(self) -> None:
        """Forget them all."""
        with self._lock:
            self._latched = LatchedMessages()
            self._path.unlink(missing_ok=True)

    def messages(self) -> list[Message]:
        """Each channel's last messages, oldest first."""
        with self._lock:
            return self._latched.messages()


def as_received(messages: Sequence[Message]) -> Received:
    """Latched messages in the form that the WAL writes."""
    log_times, channels, payloads, publish_times, numbers = zip(*messages, strict=True)
    streams = {channel: Stream(channel, latched=True) for channel in channels}
    own = [streams[channel] for channel in channels]
    return Received(own, payloads, log_times, publish_times, numbers, [False] * len(own))
