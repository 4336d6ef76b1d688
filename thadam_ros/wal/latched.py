"""The last messages of latched topics, which a snapshot or an incident must begin with."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from thadam_ros.bags.split import BATCH_BYTES
from thadam_ros.model.batch import START, Channel, Message, MessageBatch
from thadam_ros.system import disk
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.scan import FrameScan
from thadam_ros.wal.wal_file import write_whole

MAX_MESSAGES = 32
_MAX_BYTES = 16 * 2**20


def is_latched(channel: Channel) -> bool:
    """Static transforms are latched even where a bag does not say so."""
    return channel.is_latched or channel.topic.rpartition("/")[2] == "tf_static"


class LatchedMessages:
    """The last few different messages of each latched channel."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._kept: dict[Channel, dict[bytes, Message]] = {}
        self.extend(messages)

    def add(self, batch: MessageBatch) -> None:
        """Take in the latched ones among the next messages."""
        for index in batch.counts():
            if is_latched(batch.channels[index]):
                self.extend(_last_different(batch.keep(batch.channel == index)))

    def extend(self, messages: Iterable[Message]) -> None:
        """Take in latched messages. One that is heard again after a restart counts once."""
        for message in messages:
            kept = self._kept.setdefault(message.channel, {})
            kept.pop(message.payload, None)
            kept[message.payload] = message
            while len(kept) > MAX_MESSAGES or (len(kept) > 1 and sum(map(len, kept)) > _MAX_BYTES):
                del kept[next(iter(kept))]

    def messages(self) -> list[Message]:
        """Each channel's, oldest first."""
        return [message for kept in self._kept.values() for message in kept.values()]


def _last_different(batch: MessageBatch) -> Iterable[Message]:
    """The last few different messages, oldest first."""
    found: dict[bytes, Message] = {}
    for message in batch.take(slice(None, None, -1)).messages():
        found.setdefault(message.payload, message)
        if len(found) == MAX_MESSAGES:
            break
    return reversed(found.values())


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
        draft = self._path.with_name(f".{self._path.name}.new")
        with self._lock, suppress(OSError):
            self._read(wal_file)
            if messages := self._latched.messages():
                write_whole(draft, as_received(messages))
                disk.sync(draft)
                os.rename(draft, self._path)
                disk.sync(self._path.parent)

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
