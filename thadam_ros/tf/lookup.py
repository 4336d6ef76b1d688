"""Looking transforms up at many times at once by tf2's rules, as rows that look like a table's.

Parents can change over time, so the times are split into groups that share a path through the tree.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.datasets.fields import DOMAINS, guess_domains
from thadam_ros.join.inputs import NamedArrays
from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Array, Ints, nullable, timestamps
from thadam_ros.model.columns import TIME_COLUMNS, TIMESTAMP
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.model.times import DAY, SECOND
from thadam_ros.signals.geometry import Axes, conjugate, multiply, rotate
from thadam_ros.source.source import Source
from thadam_ros.tf.buffer import POSE_COLUMNS, Edge, TfBuffer

log = logging.getLogger(__name__)

ERRORS = ("extrapolation", "not_connected", "gap")
OK = -1
_EXTRAPOLATION, _NOT_CONNECTED, _GAP = range(len(ERRORS))
_IDENTITY = np.array([[0.0]] * 6 + [[1.0]])
BATCH_ROWS = 16_384
POSE_FIELDS = [*((name, pa.float64()) for name in POSE_COLUMNS), ("error", pa.string())]
_ENVELOPE = [
    ("_recording", pa.string()),
    ("_time_domain", pa.string()),
    *((column.name, TIMESTAMP) for column in TIME_COLUMNS),
]


class _Path(NamedTuple):
    """The frames from one up towards the root, at some of the times, and why it goes no further."""

    rows: Ints
    frames: tuple[int, ...]
    stop: int


def lookup(
    buffer: TfBuffer, target: str, frame: str, times: Ints, max_gap: int | None = None
) -> tuple[Array, Ints]:
    """The pose of `frame` in `target`, with a row for each axis; and OK or a place in ERRORS."""
    poses = np.zeros((len(POSE_COLUMNS), len(times)))
    errors = np.full(len(times), _NOT_CONNECTED)
    if target not in buffer.frames or frame not in buffer.frames:
        return poses, errors
    goal = buffer.frames[target]
    tree = _Tree(buffer, times, max_gap)
    for up in tree.paths(np.arange(len(times)), (buffer.frames[frame],), {goal}):
        for down in tree.paths(up.rows, (goal,), set(up.frames)):
            rows = down.rows
            if down.stop == OK:
                ours = tree.composed(rows, up.frames[: up.frames.index(down.frames[-1])])
                poses[:, rows] = _relative(ours, tree.composed(rows, down.frames[:-1]))
                errors[rows] = OK
            else:
                errors[rows] = up.stop if down.stop == _NOT_CONNECTED else down.stop
    return poses, errors


class _Tree:
    """The buffer as it is at each of some times."""

    def __init__(self, buffer: TfBuffer, times: Ints, max_gap: int | None) -> None:
        self._buffer = buffer
        self._times = times
        self._max_gap = max_gap

    def paths(self, rows: Ints, frames: tuple[int, ...], goals: set[int]) -> Iterator[_Path]:
        """Each way on from `frames`, to one of the `goals` or as far as it leads."""
        waiting = [(rows, frames)]
        while waiting:
            rows, frames = waiting.pop()
            edge = self._buffer.edges.get(frames[-1])
            if frames[-1] in goals or edge is None:
                yield _Path(rows, frames, OK if frames[-1] in goals else _NOT_CONNECTED)
                continue
            parents, errors = self._parents(edge, self._times[rows])
            for error in (_EXTRAPOLATION, _GAP):
                if (errors == error).any():
                    yield _Path(rows[errors == error], frames, error)
            for parent in edge.parents:
                own = rows[(parents == parent) & (errors == OK)]
                if len(own) and parent in frames:
                    raise self._loop((*frames[frames.index(parent) :], parent))
                if len(own):
                    waiting.append((own, (*frames, parent)))

    def _loop(self, frames: tuple[int, ...]) -> ThadamError:
        names = list(self._buffer.frames)
        return ThadamError(f"the TF tree has a loop: {' to '.join(names[i] for i in frames)}")

    def _parents(self, edge: Edge, times: Ints) -> tuple[Ints, Ints]:
        errors = np.full(len(times), OK)
        parents = np.full(len(times), next(iter(edge.parents)))
        if edge.history is None:
            return parents, errors
        stamps, records = edge.history.open()
        if self._max_gap is not None or len(edge.parents) > 1:
            before, after = _around(stamps, times)
            parents = records["parent"][before]
            if self._max_gap is not None:
                errors[stamps[after] - stamps[before] > self._max_gap] = _GAP
        errors[(times < stamps[0]) | (times > stamps[-1])] = _EXTRAPOLATION
        return parents, errors

    def composed(self, rows: Ints, frames: tuple[int, ...]) -> Axes:
        """The pose of the first of these frames in the parent of the last."""
        pose: Axes = list(_IDENTITY)
        for number, frame in enumerate(frames):
            step = list(self._pose(self._buffer.edges[frame], self._times[rows]))
            pose = _after(step, pose) if number else step
        return pose

    def _pose(self, edge: Edge, times: Ints) -> Array:
        if edge.history is None:
            assert edge.static is not None
            static: Array = edge.static["pose"].T
            return static
        stamps, records = edge.history.open()
        before, after = _around(stamps, times)
        older = records[before]
        newer = records[after]
        share = (times - stamps[before]) / np.maximum(stamps[after] - stamps[before], 1)
        share[older["parent"] != newer["parent"]] = 0
        start = np.ascontiguousarray(older["pose"].T)
        end = np.ascontiguousarray(newer["pose"].T)
        translation = start[:3] * (1 - share) + end[:3] * share
        return np.concatenate([translation, _tf2_slerp(start[3:], end[3:], share)])


def _around(stamps: Ints, times: Ints) -> tuple[Ints, Ints]:
    """The samples on either side of each time. At a stamp, both are that one."""
    before = np.maximum(np.searchsorted(stamps, times, "right") - 1, 0)
    return before, np.minimum(before + (stamps[before] < times), len(stamps) - 1)


def _after(outer: Axes, inner: Axes) -> Axes:
    turned = rotate(outer[3:], inner[:3])
    translation = [moved + offset for moved, offset in zip(turned, outer[:3], strict=True)]
    return [*translation, *multiply(outer[3:], inner[3:])]


def _relative(pose: Axes, reference: Axes) -> Array:
    """`pose` as seen from `reference`, when both are in one frame."""
    back = conjugate(reference[3:])
    offset = [own - other for own, other in zip(pose[:3], reference[:3], strict=True)]
    return np.array(np.broadcast_arrays(*rotate(back, offset), *multiply(back, pose[3:])))


def fastest_edge(buffer: TfBuffer, target: str, frame: str) -> SampleFile | None:
    """The history with the highest rate on the way between two frames, if any edge has one."""
    on_one_side = _ancestors(buffer, target) ^ _ancestors(buffer, frame)
    edges = [edge for number in sorted(on_one_side) if (edge := buffer.edges.get(number))]
    histories = [edge.history for edge in edges if edge.history]
    if not histories:
        # Where parents change, a frame can be above both and yet at times be between them.
        above = (
            buffer.edges.get(n)
            for n in sorted(_ancestors(buffer, target) | _ancestors(buffer, frame))
        )
        histories = [
            edge.history for edge in above if edge and edge.history and len(edge.parents) > 1
        ]
    return max(histories, key=rate_of, default=None)


def rate_of(history: SampleFile) -> float:
    """An edge's mean rate in Hz."""
    stamps, _ = history.open()
    return (len(stamps) - 1) * SECOND / max(int(stamps[-1] - stamps[0]), 1)


def _ancestors(buffer: TfBuffer, frame: str) -> set[int]:
    """A frame, and every frame that is ever above it."""
    found: set[int] = set()
    waiting = [buffer.frames[frame]] if frame in buffer.frames else []
    while waiting:
        number = waiting.pop()
        if number not in found:
            found.add(number)
            waiting += buffer.edges[number].parents if number in buffer.edges else []
    return found


class TfSeries:
    """The pose of `frame` in `target`. Its own rows are at the stamps of the fastest edge."""

    schema = pa.schema([*POSE_FIELDS, *_ENVELOPE])

    def __init__(
        self,
        source: Source,
        buffers: Mapping[str, TfBuffer],
        target: str,
        frame: str,
        max_gap: int | None = None,
    ) -> None:
        self.dataset = f"tf[{target},{frame}]"
        self.buffers = buffers
        self.failures = Counter[str]()
        self._source = source
        self._frames = target.removeprefix("/"), frame.removeprefix("/")
        self._max_gap = max_gap
        known = sorted({name for buffer in buffers.values() for name in buffer.frame_names()})
        for name in self._frames:
            if name not in known:
                raise UsageError(f"there is no frame {name!r}; {suggest(name, known)}")
        self._edges = {
            name: fastest_edge(buffer, *self._frames) for name, buffer in buffers.items()
        }

    def poses(self, recording: str, times: Ints) -> NamedArrays:
        """The pose at each time, or nulls and the error."""
        poses = np.zeros((len(POSE_COLUMNS), len(times)))
        errors = np.full(len(times), ERRORS.index("not_connected"))
        if recording in self.buffers:
            poses, errors = lookup(self.buffers[recording], *self._frames, times, self._max_gap)
        failed = errors != OK
        counts = np.bincount(errors[failed], minlength=len(ERRORS)).tolist()
        self.failures += Counter(dict(zip(ERRORS, counts, strict=True)))
        columns = {
            name: nullable(axis, failed) for name, axis in zip(POSE_COLUMNS, poses, strict=True)
        }
        return columns | {"error": pa.array(ERRORS).take(nullable(errors, ~failed))}

    def stamps(self, recording: str) -> Iterator[tuple[Ints, Ints]]:
        """The times of its own rows, and their log times. A static chain has one row."""
        edge = self._edges[recording]
        if edge is None:
            span = self._source.spans[recording]
            time = np.array([max(span.bounds[0], span.recording_start)])
            yield time, time
            return
        for start in range(0, edge.count, BATCH_ROWS):
            stamps, records = edge.part(start, BATCH_ROWS)
            yield stamps.copy(), records["log_time"].copy()

    def on_own_clock(self, recording: str, times: Ints) -> Ints:
        """Times as they are or, if TF is on another clock, that clock at those log times."""
        edge = self._edges.get(recording)
        if edge is None or not len(times):
            return times
        stamps, records = edge.open()
        is_foreign = (times < stamps[0] - DAY) | (times > stamps[-1] + DAY)
        if not is_foreign.any():
            return times
        every = max(len(stamps) // BATCH_ROWS, 1)
        log_times = np.maximum.accumulate(records["log_time"][::every])
        shifts = stamps[::every] - log_times
        drift = np.interp(times - log_times[0], log_times - log_times[0], shifts - shifts[0])
        return np.where(is_foreign, times + shifts[0] + drift.astype(np.int64), times)

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of its own rows."""
        needs_poses = any(not name.startswith("_") for name in names)
        for recording in self.buffers:
            for stamps, log_times in self.stamps(recording):
                poses = self.poses(recording, stamps) if needs_poses else {}
                columns = poses | envelope(recording, stamps, log_times)
                yield pa.RecordBatch.from_pydict({name: columns[name] for name in names})

    def report_failures(self) -> None:
        """Say how many lookups failed, and why."""
        for error, count in self.failures.items():
            log.warning("%s: %d lookups failed with %s", self.dataset, count, error)


def envelope(recording: str, stamps: Ints, log_times: Ints) -> NamedArrays:
    """The envelope columns of lookups at these stamps."""
    return {
        "_recording": pa.repeat(recording, len(stamps)),
        "_time_domain": pa.array(DOMAINS).take(guess_domains(stamps, log_times)),
        "_log_time": timestamps(log_times),
        "_publish_time": pa.nulls(len(stamps), TIMESTAMP),
        "_header_time": timestamps(stamps),
        "_event_time": timestamps(stamps),
    }


def _tf2_slerp(start: Array, end: Array, share: Array) -> Array:
    """`slerp` as tf2 rounds it: a rotation stays at `start` if the cosine of its turn is one."""
    dot = (start * end).sum(axis=0)
    lengths = np.sqrt((start * start).sum(axis=0) * (end * end).sum(axis=0))
    angle = np.arccos(np.minimum(np.abs(dot) / lengths, 1.0))
    is_still = angle == 0
    sine = np.where(is_still, 1.0, np.sin(angle))
    start_weight = np.where(is_still, 1.0, np.sin((1 - share) * angle) / sine)
    end_weight = np.copysign(np.sin(share * angle) / sine, dot)
    blend: Array = start * start_weight + end * end_weight
    return blend
