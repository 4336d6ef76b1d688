"""All the transforms of a recording, by child frame, kept on disk in order of their stamps."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.clocks import ResetWatcher
from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Array, Ints, floats_of, nanoseconds, to_numpy
from thadam_ros.model.errors import UsageError
from thadam_ros.model.topics import tf_topics
from thadam_ros.signals.series import column_named
from thadam_ros.source.source import Source

log = logging.getLogger(__name__)

POSE_COLUMNS = (
    *(f"translation.{axis}" for axis in "xyz"),
    *(f"rotation.{axis}" for axis in "xyzw"),
)
TRANSFORM = np.dtype([("pose", "f8", len(POSE_COLUMNS)), ("parent", "i8"), ("log_time", "i8")])
_MAX_NORM_ERROR = 0.01


@dataclass
class Edge:
    """One child frame's link to its parent: a static transform, or else a history of them."""

    static: Array | None = None
    history: SampleFile | None = None
    parents: Counter[int] = field(default_factory=Counter)


class TfBuffer:
    """One recording's frames and edges. Frames are known by their numbers."""

    def __init__(self, folder: Path) -> None:
        self.frames: dict[str, int] = {}
        self.edges: dict[int, Edge] = {}
        self.invalid = 0
        """How many transforms were left out."""
        self.resets = ResetWatcher()
        self._folder = folder
        folder.mkdir()

    def add(self, rows: pa.RecordBatch, is_static: bool) -> None:
        """Take in transforms. The static ones must all come first."""
        records = np.empty(len(rows), TRANSFORM)
        for axis, name in enumerate(POSE_COLUMNS):
            records["pose"][:, axis] = floats_of(rows[name])
        parents = self._numbers(rows["parent"])
        children = self._numbers(rows["child"])
        records["parent"] = parents
        records["log_time"] = nanoseconds(rows["_log_time"])
        with np.errstate(all="ignore"):
            is_unit = np.abs((records["pose"][:, 3:] ** 2).sum(axis=1) - 1) < _MAX_NORM_ERROR
        are_named = (parents >= 0) & (children >= 0) & (parents != children)
        valid = is_unit & are_named & np.isfinite(records["pose"]).all(axis=1)
        self.invalid += int((~valid).sum())
        stamps = nanoseconds(rows["_header_time"])
        for child in np.unique(children[valid]).tolist():
            own = valid & (children == child)
            if is_static:
                last = records[own][-1:]
                self.edges[child] = Edge(last, parents=Counter(last["parent"].tolist()))
            else:
                self._extend(child, stamps[own], records[own])

    def _numbers(self, names: pa.Array) -> Ints:
        """Each frame's number, or -1 if it has no name."""
        encoded = pc.dictionary_encode(names.fill_null(""))
        words = [word.removeprefix("/") for word in encoded.dictionary.to_pylist()]
        own = [self.frames.setdefault(word, len(self.frames)) if word else -1 for word in words]
        numbers: Ints = np.array(own, np.int64)[to_numpy(encoded.indices)]
        return numbers

    def _extend(self, child: int, stamps: Ints, records: Array) -> None:
        """As in tf2, a frame that is sent both ways is of the kind that arrived last."""
        edge = self.edges.setdefault(child, Edge())
        if edge.static is not None:
            later = records["log_time"] > edge.static["log_time"]
            stamps = stamps[later]
            records = records[later]
        if not len(stamps):
            return
        if edge.history is None:
            edge.history = SampleFile(self._folder / str(child), TRANSFORM)
            edge.parents.clear()
        edge.history.append(stamps, records)
        self.resets.add(child, stamps)
        parents, counts = np.unique(records["parent"], return_counts=True)
        edge.parents.update(dict(zip(parents.tolist(), counts.tolist(), strict=True)))

    def finish(self) -> None:
        """Put each history in order."""
        for edge in self.edges.values():
            if edge.history:
                edge.history.finish()

    def frame_names(self) -> list[str]:
        """The frames that a valid transform names."""
        used = set(self.edges).union(*(edge.parents for edge in self.edges.values()))
        return [name for name, number in self.frames.items() if number in used]


def load_buffers(source: Source, namespace: str | None) -> dict[str, TfBuffer]:
    """A buffer for each selected recording that has transforms, with all of them in it."""
    buffers: dict[str, TfBuffer] = {}
    static_topic, moving_topic = tf_topics(namespace)
    for topic in (static_topic, moving_topic):
        for rows in _transforms(source, topic):
            recording = rows["_recording"][0].as_py()
            if recording not in buffers:
                buffers[recording] = TfBuffer(source.scratch / f"tf{len(buffers)}")
            buffers[recording].add(rows, is_static=topic == static_topic)
    if not buffers:
        source.table(moving_topic)  # It raises, and says why there is no such table.
        raise UsageError(f"the selected recordings have no {moving_topic} or {static_topic}")
    for recording, buffer in buffers.items():
        buffer.finish()
        if buffer.invalid:
            log.warning("%s: %d invalid transforms are left out", recording, buffer.invalid)
        if buffer.resets.reset:
            log.warning(
                "%s: TF's stamps go back, as when a simulator is reset, so lookups mix its runs; "
                "to ask about one, convert just that with --start and --end",
                recording,
            )
    return dict(sorted(buffers.items()))


def _transforms(source: Source, topic: str) -> Iterator[pa.RecordBatch]:
    """The rows of a topic under plain names, from the first table that has all that they need."""
    wanted = {
        "parent": "header.frame_id",
        "child": "child_frame_id",
        **{name: f"transform.{name}" for name in POSE_COLUMNS},
        **{name: name for name in ("_recording", "_topic", "_log_time", "_header_time")},
    }
    holders = [table for table in source.tables if topic in table.first_topics]
    for table in holders:
        stored = [column_named(table.schema.names, name) or "" for name in wanted.values()]
        if all(stored):
            for batch in table.batches(stored):
                rows = batch.rename_columns(list(wanted)).filter(pc.equal(batch["_topic"], topic))
                yield from [rows] if len(rows) else []
            return
    if holders:
        raise UsageError(f"{holders[0].name} lacks some of a transform's columns; keep them all")
