"""Finding the transforms in a source's tables, whether they are ROS's or Foxglove's.

Foxglove's may be on any topic, and none is marked as static: each holds until the next.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Mask, floats_of, group_rows, is_null, to_numpy, with_columns
from thadam_ros.model.errors import UsageError
from thadam_ros.model.topics import is_static_tf, may_join_root_tf, tf_topics
from thadam_ros.signals.shapes import POSE_COLUMNS, TableShape
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.store.tables import StoredTable

_NAMES = ("parent", "child", *POSE_COLUMNS, "_header_time")
_IDENTITY = dict.fromkeys(POSE_COLUMNS, 0.0) | {"rotation.w": 1.0}


class _Feed(NamedTuple):
    """The tables of one kind of message on a topic, each with its names for the `_NAMES`."""

    topic: str
    is_foxglove: bool
    tables: list[tuple[StoredTable, list[str]]]


class Transforms:
    """Those of one namespace, as rows with a `parent`, a `child` and the `POSE_COLUMNS`."""

    def __init__(self, source: Source, namespace: str | None) -> None:
        self._source = source
        topics = dict.fromkeys(tf_topics(namespace))
        if tuple(topics) == tf_topics(None):
            tables = (own for own in source.tables if TableShape(own.schema).is_foxglove_transform)
            topics |= {t: None for own in tables for t in own.first_topics if may_join_root_tf(t)}
        self._feeds = [feed for topic in topics for feed in self._feeds_of(topic)]
        self._changing = set(self._find_changing())

    def _feeds_of(self, topic: str) -> Iterable[_Feed]:
        holders = [table for table in self._source.tables if topic in table.first_topics]
        feeds: dict[object, _Feed] = {}
        for table, shape in ((own, TableShape(own.schema)) for own in holders):
            if shape.frame and shape.child and shape.transform:
                feed = feeds.setdefault(
                    shape.tf_layout, _Feed(topic, shape.is_foxglove_transform, [])
                )
                names = [*shape.frame, *shape.child, *shape.transform, "_header_time"]
                feed.tables.append((table, names))
        if holders and not feeds:
            raise UsageError(
                f"{holders[0].name} lacks some of a transform's columns; keep them all"
            )
        return feeds.values()

    def parts(self, are_static: bool) -> Iterator[RunRows]:
        """The static ones, or the others."""
        for feed in self._feeds:
            if feed.is_foxglove and not is_static_tf(feed.topic):
                parts = (own.keep(self._are_static(own) == are_static) for own in self._read(feed))
                yield from (part for part in parts if len(part.rows))
            elif is_static_tf(feed.topic) == are_static:
                yield from self._read(feed)

    def _are_static(self, part: RunRows) -> Mask:
        static = is_null(part.rows["_header_time"]).copy()
        for (child,), rows in group_rows(part.rows, ["child"]):
            static[rows] |= (part.recording, child) not in self._changing
        return static

    def _find_changing(self) -> Iterator[tuple[str, str]]:
        """The recording and the child of each of Foxglove's transforms that has several values."""
        firsts: dict[tuple[str, str], tuple[str, bytes]] = {}
        for part in (own for feed in self._feeds if feed.is_foxglove for own in self._read(feed)):
            poses = np.stack([floats_of(part.rows[name]) for name in POSE_COLUMNS], axis=1)
            for (parent, child), rows in group_rows(part.rows, ["parent", "child"]):
                own = poses[rows]
                value = parent, own[0].tobytes()
                is_first = firsts.setdefault((part.recording, child), value) == value
                if not (is_first and (own == own[0]).all()):
                    yield part.recording, child

    def _read(self, feed: _Feed) -> Iterator[RunRows]:
        """A topic's rows, from each recording's first table that has them."""
        read_from: dict[str, str] = {}
        for table, names in feed.tables:
            for every in self._source.runs(table, names):
                part = every.keep(to_numpy(pc.equal(every.rows["_topic"], feed.topic)))
                if (
                    len(part.rows)
                    and read_from.setdefault(part.recording, table.name) == table.name
                ):
                    rows = part.rows.select(names).rename_columns(list(_NAMES))
                    yield part._replace(rows=_filled(rows) if feed.is_foxglove else rows)


def _filled(rows: pa.RecordBatch) -> pa.RecordBatch:
    """A translation or a rotation that was left out changes nothing."""
    return with_columns(rows, {name: rows[name].fill_null(own) for name, own in _IDENTITY.items()})
