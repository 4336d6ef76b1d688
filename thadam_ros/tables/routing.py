"""Which tables each message feeds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import MqttSource
from thadam_ros.config.tables import TablePlan
from thadam_ros.model.arrays import Array, offsets_of
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.topics import has_wildcard
from thadam_ros.wal.events import is_event

FromSource = Callable[[str, Channel], bool]
"""Whether the source with this id delivers this channel."""


def by_origin(pipeline: Pipeline) -> FromSource:
    """Routing for the WAL, where MQTT channels name their source and ROS channels name none."""

    def delivers(source_id: str, channel: Channel) -> bool:
        source = pipeline.sources[source_id]
        if isinstance(source, MqttSource):
            is_foreign = bool(channel.origin) and channel.origin not in pipeline.sources
            return (is_foreign and not is_event(channel)) or channel.origin == source_id
        return not channel.origin and source.config.selects(channel.topic)

    return delivers


def any_source(source_id: str, channel: Channel) -> bool:
    """Routing for a recording that every source stands for."""
    return True


def fed_by(tables: Sequence[TablePlan], topics: Iterable[str]) -> list[TablePlan]:
    """The tables that match any of these topics."""
    router = Router(tables, any_source)
    numbers = {number for topic in topics for number in router.tables_matching(topic)}
    return [tables[number] for number in sorted(numbers)]


class Router:
    """Finds the tables of each channel, and names them by their place in `tables`."""

    def __init__(self, tables: Sequence[TablePlan], delivers: FromSource) -> None:
        self._delivers = delivers
        self._tables = tables
        self._exact: dict[str, list[int]] = {}
        self._wild: list[int] = []
        for number, match in enumerate(table.match for table in tables):
            if has_wildcard(match.topic):
                self._wild.append(number)
            else:
                self._exact.setdefault(match.topic.removeprefix("/"), []).append(number)
        self.tables_for = lru_cache(maxsize=2**16)(self._tables_for)

    def tables_matching(self, topic: str) -> list[int]:
        """The tables whose topic filter accepts this topic."""
        candidates = [*self._exact.get(topic.removeprefix("/"), ()), *self._wild]
        return [number for number in candidates if self._tables[number].match.accepts(topic)]

    def _tables_for(self, channel: Channel) -> list[int]:
        return [
            number
            for number in self.tables_matching(channel.topic)
            if self._tables[number].takes(channel)
            and self._delivers(self._tables[number].match.source, channel)
        ]

    def wants(self, channel: Channel) -> bool:
        """Whether any table takes this channel's messages."""
        return bool(self.tables_for(channel))

    def split(self, batch: MessageBatch) -> dict[int, MessageBatch]:
        """The messages of each table that has any, by the table's number."""
        counts = np.bincount(batch.channel)
        # NumPy sorts 16-bit keys by radix, in linear time.
        keys = batch.channel.astype(np.uint16) if len(counts) <= 2**16 else batch.channel
        order = np.argsort(keys, kind="stable")
        bounds = offsets_of(counts)
        runs: dict[int, list[Array]] = {}
        for index in np.flatnonzero(counts).tolist():
            for number in self.tables_for(batch.channels[index]):
                runs.setdefault(number, []).append(order[bounds[index] : bounds[index + 1]])
        return {number: batch.take(_in_order(rows)) for number, rows in runs.items()}


def _in_order(runs: Sequence[Array]) -> Array:
    return runs[0] if len(runs) == 1 else np.sort(np.concatenate(runs))
