"""What a pause must not lose: the messages that say how things stand when it ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from thadam_ros.config.topics import LOG_TOPIC
from thadam_ros.model.topics import matches_any
from thadam_ros.wal.latched import LatchedMessages, as_received
from thadam_ros.wal.received import Received, Stream


class HeldMessages:
    """The last messages of latched topics, and of those that tags follow. Few are sent again."""

    def __init__(self) -> None:
        self._latched: defaultdict[Stream, LatchedMessages] = defaultdict(LatchedMessages)
        self._followed: dict[Stream, Received] = {}

    def add(self, messages: Received, followed: Sequence[str]) -> None:
        """Take in messages that came during a pause."""
        for stream in set(messages.stream):
            is_latched = stream.latched and stream.channel.topic != LOG_TOPIC
            if is_latched or matches_any(followed, stream.channel.topic):
                rows = [row for row, own in enumerate(messages.stream) if own is stream]
                if is_latched:
                    self._latched[stream].extend(messages.take(rows).messages())
                else:
                    self._followed[stream] = messages.take(rows[-1:])

    def release(self, log_time: int) -> Received:
        """Give them up, as if they had all been received at this time."""
        parts = list(self._followed.values())
        for stream, latched in self._latched.items():
            own = as_received(latched.messages())
            parts.append(replace(own, stream=[stream] * len(own)))
        self._latched.clear()
        self._followed.clear()
        messages = Received.concat(parts)
        return replace(messages, log_time=[log_time] * len(messages))
