"""What a pause must not lose: the messages that say how things stand when it ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from thadam_ros.engine.watch.selection import LOG_TOPIC
from thadam_ros.model.topics import matches_any
from thadam_ros.wal.latched import MAX_MESSAGES
from thadam_ros.wal.received import Received, Stream


class HeldMessages:
    """The last messages of latched topics, and of those that tags follow. Few are sent again."""

    def __init__(self) -> None:
        self._held: dict[Stream, deque[Received]] = {}

    def add(self, messages: Received, followed: Sequence[str]) -> None:
        """Take in messages that came during a pause."""
        for stream in set(messages.stream):
            is_latched = stream.latched and stream.channel.topic != LOG_TOPIC
            if is_latched or matches_any(followed, stream.channel.topic):
                held = self._held.setdefault(
                    stream, deque(maxlen=MAX_MESSAGES if is_latched else 1)
                )
                rows = [row for row, own in enumerate(messages.stream) if own is stream]
                held += (messages.take([row]) for row in rows[-MAX_MESSAGES:])

    def release(self, log_time: int) -> Received:
        """Give them up, as if they had all been received at this time."""
        messages = Received.concat([one for held in self._held.values() for one in held])
        self._held.clear()
        return replace(messages, log_time=[log_time] * len(messages))
