"""All the transforms of a run, by child frame, kept on disk in order of their times."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Array, Ints, floats_of, nanoseconds, to_numpy
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import tf_topics
from thadam_ros.signals.shapes import POSE_COLUMNS
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source, warn_of_absence
from thadam_ros.tf.tables import Transforms
from thadam_ros.timing.gaps import Expiry
from thadam_ros.timing.offsets import NO_STAMP, Offsets, without_strays
from thadam_ros.timing.timeline import Run

log = logging.getLogger(__name__)

TRANSFORM = np.dtype([("pose", "f8", len(POSE_COLUMNS)), ("parent", "i8"), ("log_time", "i8")])

_MAX_NORM_ERROR = 0.01
_STRAY_DISTANCE = 60 * SECOND

Buffers = dict[tuple[str, int], "TfBuffer"]
"""By recording and run."""


@dataclass
class Edge:
    """One child frame's link to its parent, as it was sent on each of the two topics."""

    static: SampleFile | None = None
    """Each new value, by the steady time of its arrival."""
    history: SampleFile | None = None
    """By their stamps."""
    parents: Counter[int] = field(default_factory=Counter)

    offsets: Offsets = field(default_factory=Offsets)
    """Those of its history, once that is finished."""
    is_mended: bool = False
    """Whether its clock was set, so that its stamps have been made anew from its log times."""

    @cached_property
    def expiry(self) -> Expiry:
        """Where the gaps in its history are, by their stamps."""
        blocks = [(stamps for stamps, _ in self.history.blocks())] if self.history else []
        return Expiry(blocks, lambda cadence: cadence.is_steady(is_stamped=True))

    def finish(self) -> None:
        """Put its transforms in order."""
        if self.static:
            self.static.finish()
        if self.history:
            self.offsets = _offsets_of(self.history)
            if self.offsets.shows_clock and not self.offsets.is_unbroken:
                usual = self.offsets.usual
                self.history.retime(lambda records: records["log_time"] + usual)
                self.offsets = _offsets_of(self.history)
                self.is_mended = True
            self.history.finish()


def _offsets_of(history: SampleFile) -> Offsets:
    pairs = ((records["log_time"], stamps) for stamps, records in history.blocks())
    return Offsets(((times, without_strays(times, own)) for times, own in pairs), history.count)


class TfBuffer:
    """One run's frames and edges. Frames are known by their numbers."""

    def __init__(self, folder: Path, run: Run) -> None:
        self.run = run
        self.frames: dict[str, int] = {}
        self.edges: dict[int, Edge] = {}
        self.invalid = 0
        """How many transforms were left out."""
        self._folder = folder
        folder.mkdir()

    def for_run(self, run: Run) -> TfBuffer:
        """A buffer that begins with this one's static transforms, which outlast a reset."""
        buffer = TfBuffer(self._folder / f"run{run.number}", run)
        buffer.frames = dict(self.frames)
        buffer.edges = {
            child: Edge(edge.static, parents=edge.parents.copy())
            for child, edge in self.edges.items()
        }
        return buffer

    def add(self, rows: pa.RecordBatch, steady_times: Ints, is_static: bool) -> None:
        """Take in the next transforms of one topic."""
        records = np.empty(len(rows), TRANSFORM)
        for axis, name in enumerate(POSE_COLUMNS):
            records["pose"][:, axis] = floats_of(rows[name])
        parents = self._numbers(rows["parent"])
        children = self._numbers(rows["child"])
        records["parent"] = parents
        records["log_time"] = 0 if is_static else self.run.log_times(steady_times)

        with np.errstate(all="ignore"):
            is_unit = np.abs((records["pose"][:, 3:] ** 2).sum(axis=1) - 1) < _MAX_NORM_ERROR
        are_named = (parents >= 0) & (children >= 0) & (parents != children)
        valid = is_unit & are_named & np.isfinite(records["pose"]).all(axis=1)
        self.invalid += int((~valid).sum())

        stamps = nanoseconds(rows["_header_time"])
        for child in np.unique(children[valid]).tolist():
            own = valid & (children == child)
            if is_static:
                self._add_static(child, steady_times[own], records[own])
            else:
                self._add_moving(child, stamps[own], records[own])

    def _numbers(self, names: pa.Array) -> Ints:
        """Each frame's number, or -1 if it has no name."""
        encoded = pc.dictionary_encode(names.fill_null(""))
        words = [word.removeprefix("/") for word in encoded.dictionary.to_pylist()]
        own = [self.frames.setdefault(word, len(self.frames)) if word else -1 for word in words]
        numbers: Ints = np.array(own, np.int64)[to_numpy(encoded.indices)]
        return numbers

    def _add_static(self, child: int, arrivals: Ints, records: Array) -> None:
        edge = self.edges.setdefault(child, Edge())
        is_new = np.append(True, records[1:] != records[:-1])
        if edge.static is None:
            edge.static = SampleFile(self._folder / f"static{child}", TRANSFORM)
        else:
            is_new[0] = edge.static.open()[1][-1] != records[0]
        if is_new.any():
            edge.static.append(arrivals[is_new], records[is_new])
            edge.parents.update(records["parent"][is_new].tolist())

    def _add_moving(self, child: int, stamps: Ints, records: Array) -> None:
        is_sound = without_strays(records["log_time"], stamps, _STRAY_DISTANCE) != NO_STAMP
        self.invalid += int((~is_sound).sum())
        edge = self.edges.setdefault(child, Edge())
        edge.history = edge.history or SampleFile(self._folder / str(child), TRANSFORM)
        edge.history.append(stamps[is_sound], records[is_sound])
        parents, counts = np.unique(records["parent"][is_sound], return_counts=True)
        edge.parents.update(dict(zip(parents.tolist(), counts.tolist(), strict=True)))

    def finish(self) -> None:
        """Put each edge's transforms in order."""
        for edge in self.edges.values():
            edge.finish()

    def frame_names(self) -> list[str]:
        """The frames that a valid transform names."""
        used = set(self.edges).union(*(edge.parents for edge in self.edges.values()))
        return [name for name, number in self.frames.items() if number in used]


def load_buffers(source: Source, namespace: str | None) -> Buffers:
    """A buffer for each run of each selected recording that has transforms, with all of them."""
    static_topic, moving_topic = tf_topics(namespace)
    statics: dict[str, TfBuffer] = {}

    def static_buffer(part: RunRows) -> TfBuffer:
        if part.recording not in statics:
            statics[part.recording] = TfBuffer(source.scratch / f"tf{len(statics)}", part.run)
        return statics[part.recording]

    def run_buffers(recording: str) -> Buffers:
        runs = source.spans[recording].timeline.runs
        return {(recording, run.number): statics[recording].for_run(run) for run in runs}

    transforms = Transforms(source, namespace)
    for part in transforms.parts(are_static=True):
        static_buffer(part).add(part.rows, part.steady_times, is_static=True)
    buffers = {key: own for recording in statics for key, own in run_buffers(recording).items()}
    for part in transforms.parts(are_static=False):
        if part.recording not in statics:
            static_buffer(part)
            buffers |= run_buffers(part.recording)
        buffers[part.recording, part.run.number].add(part.rows, part.steady_times, is_static=False)
    if not buffers:
        source.table(moving_topic)  # It raises, and says why there is no such table.
        raise UsageError(f"the selected recordings have no {moving_topic} or {static_topic}")

    invalid = Counter({recording: own.invalid for recording, own in statics.items()})
    for (recording, _), buffer in buffers.items():
        buffer.finish()
        invalid[recording] += buffer.invalid
    for recording, count in (+invalid).items():
        log.warning("%s: %d invalid transforms are left out", recording, count)
    if absent := [name for name in source.spans if name not in statics]:
        warn_of_absence(moving_topic, absent)
    return dict(sorted(buffers.items()))
