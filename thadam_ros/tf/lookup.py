"""Looking transforms up at many times at once by tf2's rules.

Parents can change over time, so the times are split into groups that share a path through the tree.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.geometry import Axes, conjugate, multiply, rotate
from thadam_ros.signals.shapes import POSE_COLUMNS
from thadam_ros.tf.buffer import Edge, TfBuffer
from thadam_ros.timing.leaps import Leaps
from thadam_ros.timing.offsets import SHARED_WITHIN

log = logging.getLogger(__name__)

ERRORS = ("extrapolation", "not_connected", "gap")
OK = -1
_EXTRAPOLATION, _NOT_CONNECTED, _GAP = range(len(ERRORS))
_IDENTITY = np.array([[0.0]] * 6 + [[1.0]])
MAX_GAP = 10 * SECOND
"""As much as tf2's own buffer holds."""


class Reach(NamedTuple):
    """How far apart an edge's two samples may be, and how far from the time that is asked for."""

    max_gap: int = MAX_GAP
    tolerance: int = LATEST
    minds_gaps: bool = False
    """Whether a steady edge is not interpolated across what `check` calls a gap, either."""


class Lookups(NamedTuple):
    """Some moments on a chain's clock. With `log_times`, each edge is matched on those instead."""

    stamps: Ints
    log_times: Ints | None = None


class _Path(NamedTuple):
    """The frames from one up towards the root, at some of the times, and why it goes no further."""

    rows: Ints
    frames: tuple[int, ...]
    stop: int


class Chain:
    """The way between two frames in one buffer. Its clock is that of its fastest edge."""

    def __init__(self, buffer: TfBuffer, target: str, frame: str, reach: Reach) -> None:
        self.buffer = buffer
        self.frames = target, frame
        self.reach = reach
        self.edges = _edges_between(buffer, target, frame)
        moving = {number: edge for number, edge in self.edges.items() if edge.history}
        self.fastest = max(moving.values(), key=_rate_of, default=Edge())
        self.offsets = self.fastest.offsets
        self.leaps = {
            number: edge.offsets.leaps(buffer.run.leaps) for number, edge in moving.items()
        }
        distances = {
            number: edge.offsets.distance_from(self.offsets)
            for number, edge in moving.items()
            if edge.offsets.shows_clock and self.offsets.shows_clock
        }
        self.apart = {number: distance for number, distance in distances.items() if distance}
        """How far ahead the stamps of each edge are that is on another clock."""


def lookup(chain: Chain, asked: Lookups) -> tuple[Array, Ints]:
    """The pose of a chain, with a row for each axis; and OK or a place in ERRORS."""
    times = asked.stamps
    buffer = chain.buffer
    target, frame = chain.frames
    poses = np.zeros((len(POSE_COLUMNS), len(times)))
    errors = np.full(len(times), _NOT_CONNECTED)
    if target not in buffer.frames or frame not in buffer.frames:
        return poses, errors
    goal = buffer.frames[target]
    tree = _Tree(chain, asked)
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

    def __init__(self, chain: Chain, asked: Lookups) -> None:
        self._chain = chain
        self._buffer = chain.buffer
        self._times, self._given_log_times = asked

    @cached_property
    def _log_times(self) -> Ints:
        given = self._given_log_times
        return self._chain.offsets.log_times_at(self._times) if given is None else given

    @cached_property
    def _arrivals(self) -> Ints:
        """The steady time of each, which says what static transforms had arrived."""
        return self._buffer.run.steady_times(self._log_times)

    def paths(self, rows: Ints, frames: tuple[int, ...], goals: set[int]) -> Iterator[_Path]:
        """Each way on from `frames`, to one of the `goals` or as far as it leads."""
        waiting = [(rows, frames)]
        while waiting:
            rows, frames = waiting.pop()
            edge = self._buffer.edges.get(frames[-1])
            if frames[-1] in goals or edge is None:
                yield _Path(rows, frames, OK if frames[-1] in goals else _NOT_CONNECTED)
                continue
            parents, errors = self._parents(frames[-1], rows)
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

    def _stamps(self, frame: int, rows: Ints) -> Ints:
        """Some of the times, on the clock of a frame's edge."""
        if not self._is_on_log_time(frame):
            return self._times[rows]
        return self._buffer.edges[frame].offsets.stamps_at(self._log_times[rows])

    def _is_on_log_time(self, frame: int) -> bool:
        is_apart = frame in self._chain.apart or self._buffer.edges[frame].is_mended
        return is_apart or self._given_log_times is not None

    def _statics(self, frame: int, rows: Ints) -> tuple[Array, Mask]:
        """The static transform that holds at each time, and where no moving one takes its place.

        As in tf2, a frame that is sent both ways is of the kind that arrived last.
        """
        edge = self._buffer.edges[frame]
        assert edge.static
        arrivals, records = edge.static.open()
        places = np.zeros(1, np.int64)
        if len(arrivals) > 1:
            places = np.maximum(np.searchsorted(arrivals, self._arrivals[rows], "right") - 1, 0)
        if edge.history is None:
            return records[places], np.ones(len(rows), bool)
        stamps, moving = edge.history.open()
        times = self._stamps(frame, rows)
        heard = self._buffer.run.steady_times(moving["log_time"][_around(stamps, times)[0]])
        has_arrived = arrivals[places] <= self._arrivals[rows]
        is_later = arrivals[places] > heard
        return records[places], np.where(times < stamps[0], ~is_later, is_later & has_arrived)

    def _parents(self, frame: int, rows: Ints) -> tuple[Ints, Ints]:
        edge = self._buffer.edges[frame]
        errors = np.full(len(rows), OK)
        parents = np.full(len(rows), next(iter(edge.parents)))
        if edge.history:
            stamps, records = edge.history.open()
            times = self._stamps(frame, rows)
            before, after = _around(stamps, times)
            if len(edge.parents) > 1:
                parents = records["parent"][before]
            since, until = self._distances(frame, stamps[before], times, stamps[after])
            max_gap, tolerance, minds_gaps = self._chain.reach
            errors[(since + until > max_gap) | (np.maximum(since, until) > tolerance)] = _GAP
            if minds_gaps:
                errors[since + until > edge.expiry.limits(stamps[before])] = _GAP
            if self._is_on_log_time(frame):  # Of stamps that stand still, only the last is kept.
                is_ahead = records["log_time"][before] - self._log_times[rows] > SHARED_WITHIN
                errors[is_ahead & (since == 0)] = _GAP
            errors[(times < stamps[0]) | (times > stamps[-1])] = _EXTRAPOLATION
        if edge.static:
            statics, is_static = self._statics(frame, rows)
            return np.where(is_static, statics["parent"], parents), np.where(is_static, OK, errors)
        return parents, errors

    def _distances(self, frame: int, before: Ints, times: Ints, after: Ints) -> tuple[Ints, Ints]:
        """How much time passes from each sample before, and until each after."""
        leaps = self._chain.leaps.get(frame, Leaps())
        before, times, after = map(leaps.steady_times, (before, times, after))
        return times - before, after - times

    def composed(self, rows: Ints, frames: tuple[int, ...]) -> Axes:
        """The pose of the first of these frames in the parent of the last."""
        pose: Axes = list(_IDENTITY)
        for number, frame in enumerate(frames):
            step = list(self._pose(frame, rows))
            pose = _after(step, pose) if number else step
        return pose

    def _pose(self, frame: int, rows: Ints) -> Array:
        edge = self._buffer.edges[frame]
        if edge.static is None:
            return self._moving_pose(frame, rows)
        statics, is_static = self._statics(frame, rows)
        pose: Array = statics["pose"].T
        return (
            pose if is_static.all() else np.where(is_static, pose, self._moving_pose(frame, rows))
        )

    def _moving_pose(self, frame: int, rows: Ints) -> Array:
        history = self._buffer.edges[frame].history
        assert history
        stamps, records = history.open()
        times = self._stamps(frame, rows)
        before, after = _around(stamps, times)
        older = records[before]
        newer = records[after]
        since, until = self._distances(frame, stamps[before], times, stamps[after])
        share = np.clip(since / np.maximum(since + until, 1), 0, 1)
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


def _edges_between(buffer: TfBuffer, target: str, frame: str) -> dict[int, Edge]:
    """Those on the way between two frames, by their child frames."""
    ours, theirs = _ancestors(buffer, target), _ancestors(buffer, frame)
    known = sorted(buffer.edges.keys() & (ours | theirs))
    edges = {number: buffer.edges[number] for number in known if number in ours ^ theirs}
    if any(edge.history for edge in edges.values()):
        return edges
    # Where parents change, a frame can be above both and yet at times be between them.
    return edges | {n: buffer.edges[n] for n in known if len(buffer.edges[n].parents) > 1}


def _rate_of(edge: Edge) -> float:
    assert edge.history
    stamps, _ = edge.history.open()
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
