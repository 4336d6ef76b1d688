"""Which of a live recording's files hold what its latched topics last said."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain

import xxhash

from thadam_ros.engine.watch.selection import LOG_TOPIC
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.topics import matches
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import FileEntry
from thadam_ros.wal.latched import MAX_MESSAGES, is_latched

Places = dict[str, tuple[int, int, int]]
"""By each message's hash, the positions that may have its row: where it first came, as under
`dedup`; where it last followed another message, as under `on_change`; and where it last came."""


class LatchedRows:
    """Remembers where each latched topic's last few different messages are.

    `places` has them by topic, as data that JSON can hold.
    """

    def __init__(self, folder: DataFolder, epoch: str, places: Mapping[str, Places]) -> None:
        self.places = dict(places)
        self._folder = folder
        self._inventory = Inventory(folder)
        self._epoch = epoch

    def add(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        latched = batch.on(lambda channel: is_latched(channel) and channel.topic != LOG_TOPIC)
        for position, message in zip(latched.position.tolist(), latched.messages(), strict=True):
            places = self.places.setdefault(message.channel.topic, {})
            mark = xxhash.xxh3_64_hexdigest(message.payload)
            is_repeat = mark == next(reversed(places), None)
            first, changed, _ = places.pop(mark, (position, position, position))
            places[mark] = (first, changed if is_repeat else position, position)
            if len(places) > MAX_MESSAGES:
                del places[next(iter(places))]

    def may_be_in(self, file: FileEntry) -> bool:
        """Whether a table's file may have one of them.

        A step such as `on_change` may have given none of them a row, so the table's newest file
        counts too.
        """
        if file.key.epoch != self._epoch:
            return False
        versions = self._folder.schemas.get(file.key.table)
        feed = versions[-1].feed if versions else None
        positions = [
            position
            for topic, places in self.places.items()
            if feed is None or matches(feed.topic, topic)
            for position in chain.from_iterable(places.values())
        ]
        if any(file.first_position <= position <= file.last_position for position in positions):
            return True
        return bool(positions) and file.path == self._inventory.newest_path(file.key)
