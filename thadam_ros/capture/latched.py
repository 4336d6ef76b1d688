"""Keeping what latched topics last said: through a pause, and when old files are deleted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from thadam_ros.bags.latched import (
    MAX_FRAMES,
    LatchedMessages,
    is_latched,
    kept_count,
    last_rows,
)
from thadam_ros.config.topics import LOG_TOPIC
from thadam_ros.model.batch import Message, MessageBatch
from thadam_ros.model.recent import remember
from thadam_ros.model.topics import matches, matches_any
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import FileEntry
from thadam_ros.wal.latched import as_received
from thadam_ros.wal.received import Received, Stream

Place = tuple[int, int, int]
"""The positions that may have a message's row: where it first came, as under `dedup`; where it last
followed another message, as under `on_change`; and where it last came."""


class HeldMessages:
    """What a pause must not lose: the last messages of latched topics, and of those tags follow."""

    def __init__(self) -> None:
        self._latched: defaultdict[Stream, LatchedMessages] = defaultdict(LatchedMessages)
        self._followed: dict[Stream, Received] = {}

    def add(self, messages: Received, followed: Sequence[str]) -> None:
        """Take in messages that came during a pause."""
        for stream in messages.counts:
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


class LatchedRows:
    """Remembers where the messages are that `LatchedMessages` would keep, by topic.

    `saved` has what `save` gave.
    """

    def __init__(self, inventory: Inventory, epoch: str, saved: Mapping[str, Any]) -> None:
        self._by_hash: dict[str, dict[str, Place]] = dict(saved.get("latched_rows", {}))
        self._by_frame: dict[str, dict[str, Place]] = dict(saved.get("static_rows", {}))
        self._inventory = inventory
        self._epoch = epoch

    def add(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        latched = batch.on(lambda channel: is_latched(channel) and channel.topic != LOG_TOPIC)
        noted = list(map(self._note, latched.position.tolist(), latched.messages()))
        for index in latched.counts():
            rows = np.flatnonzero(latched.channel == index)
            if frames := last_rows(latched.take(rows)):
                by_frame = self._by_frame.setdefault(latched.channels[index].topic, {})
                remember(by_frame, ((frame, noted[rows[row]]) for frame, row in frames), MAX_FRAMES)

    def _note(self, position: int, message: Message) -> Place:
        places = self._by_hash.setdefault(message.channel.topic, {})
        mark = xxhash.xxh3_64_hexdigest(message.payload)
        is_repeat = mark == next(reversed(places), None)
        first, changed, _ = places.get(mark, (position, position, position))
        place = (first, changed if is_repeat else position, position)
        remember(places, [(mark, place)], kept_count(message.payload))
        return place

    def save(self) -> dict[str, Any]:
        """Its state, as data that JSON can hold."""
        return {"latched_rows": self._by_hash, "static_rows": self._by_frame}

    def may_be_in(self, file: FileEntry) -> bool:
        """Whether a table's file may have one of them.

        A step such as `on_change` may have given none of them a row, so the table's newest file
        counts too.
        """
        if file.key.epoch != self._epoch:
            return False
        versions = self._inventory.folder.schemas.get(file.key.table)
        feed = versions[-1].feed if versions else None
        positions = [
            position
            for topic, places in chain(self._by_hash.items(), self._by_frame.items())
            if feed is None or matches(feed.topic, topic)
            for position in chain.from_iterable(places.values())
        ]
        if any(file.first_position <= position <= file.last_position for position in positions):
            return True
        return bool(positions) and file.path == self._inventory.newest_path(file.key)
