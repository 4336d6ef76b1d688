"""Looking transforms up at many times at once, by tf2's rules.

Parents can change over time, so the times are split into groups that share a path through the tree.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND
from thadam_ros.signals.geometry import Axes, conjugate, multiply, rotate, slerp_axes
from thadam_ros.tf.buffer import POSE_COLUMNS, Edge, TfBuffer

ERRORS = ("extrapolation", "not_connected", "gap")
OK = -1
_EXTRAPOLATION, _NOT_CONNECTED, _GAP = range(len(ERRORS))
_IDENTITY = np.array([[0.0]] * 6 + [[1.0]])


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
        return np.concatenate([translation, slerp_axes(start[3:], end[3:], share)])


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
