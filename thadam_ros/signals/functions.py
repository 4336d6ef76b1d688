"""The table of functions that a signal can end in. Each works on a whole batch at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Array,
    Mask,
    is_null,
    list_lengths,
    nullable,
    offsets_of,
    owners_of,
    to_numpy,
)
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.times import SECOND
from thadam_ros.signals.fixes import FIX_COLUMNS, have_fix
from thadam_ros.signals.geometry import are_unit, east_north_up, roll_pitch_yaw, short_way
from thadam_ros.timing.offsets import SHARED_WITHIN

Members = dict[str, pa.Array]
"""The columns under a prefix, by the rest of their names. A single column's name is empty."""

_BREAK_FACTOR = 100
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity|nan))$"


class WrongInputError(Exception):
    """A function was given something else than what it needs, which the message names."""


class Angle(NamedTuple):
    """What a number is, if it is taken as an angle."""

    turn: float = math.tau
    """A whole turn, in its unit."""
    wraps: bool = False
    """Whether it is known to be a direction, which is the same after a whole turn."""


@dataclass
class Call:
    """A function's input: consecutive samples of one series."""

    members: Members
    event_time: pa.Array
    memory: list[Any] = field(default_factory=list)
    """What it kept from the series' earlier samples, as values that JSON can hold."""
    angle: Angle = field(default_factory=Angle)
    facts: RecordingFacts = NO_FACTS

    def number(self, member: str = "", what: str = "a number") -> pa.Array:
        """A member that holds single numbers, as floats."""
        values = self.members.get(member)
        if values is None or not holds_numbers(values.type):
            raise WrongInputError(what)
        return values.cast(pa.float64(), safe=False)

    def axes(self, names: str | tuple[str, ...], what: str) -> list[Array]:
        """Several such members, with NaN for null."""
        return [to_numpy(self.number(name, what), np.nan) for name in names]

    def number_lists(self, what: str = "a list of numbers") -> pa.Array:
        """The one column, which must hold lists of numbers."""
        lists = self.members.get("")
        if lists is None or not (
            pa.types.is_list(lists.type) and holds_numbers(lists.type.value_type)
        ):
            raise WrongInputError(what)
        return lists.cast(pa.list_(pa.float64()), safe=False)


class Function(NamedTuple):
    """One function. It gives a float for each sample."""

    apply: Callable[[Call], pa.Array]
    has_memory: bool = False
    angle: Callable[[Angle], Angle] = lambda given: given._replace(wraps=False)
    """What its result is as an angle, given what its input is."""
    needs_origin: bool = False


def holds_numbers(kind: pa.DataType) -> bool:
    """Whether single values of this type can be taken as floats."""
    types = pa.types
    checks = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return any(check(kind) for check in checks)


def _finite_or_null(values: Array) -> pa.Array:
    return nullable(values, ~np.isfinite(values))


def _angle(axis: int, call: Call) -> pa.Array:
    quaternion = call.axes("xyzw", "a quaternion, with x, y, z and w")
    return nullable(roll_pitch_yaw(quaternion)[axis], ~are_unit(quaternion))


def _norm(call: Call) -> pa.Array:
    what = "a list of numbers, or something with x, y and z"
    if "" in call.members:
        lists = call.number_lists(what)
        squares = to_numpy(lists.flatten()) ** 2
        sums = np.bincount(owners_of(list_lengths(lists)), squares, len(lists))
        return nullable(np.sqrt(sums), is_null(lists))
    axes = [call.number(name, what) for name in ("xyzw" if "w" in call.members else "xyz")]
    missing = np.any([is_null(axis) for axis in axes], axis=0)
    return nullable(np.hypot.reduce([to_numpy(axis) for axis in axes]), missing)


def _each(convert: Callable[[Array], Array], call: Call) -> pa.Array:
    values = call.number()
    return nullable(convert(to_numpy(values)), is_null(values))


def _length(call: Call) -> pa.Array:
    values = call.members.get("")
    if values is not None and pa.types.is_list(values.type):
        return pc.list_value_length(values).cast(pa.float64())
    if values is not None and values.type == pa.binary():
        return pc.binary_length(values).cast(pa.float64())
    raise WrongInputError("a list")


def _over_list(combine: np.ufunc, call: Call) -> pa.Array:
    """The least, the greatest or, with `np.add`, the mean of each list's finite numbers."""
    lists = call.number_lists()
    numbers = to_numpy(lists.flatten(), np.nan)
    finite = np.isfinite(numbers)
    counts = np.bincount(owners_of(list_lengths(lists))[finite], minlength=len(lists))
    result = np.zeros(len(lists))
    if finite.any():
        result[counts > 0] = combine.reduceat(numbers[finite], offsets_of(counts)[:-1][counts > 0])
    return nullable(result / counts if combine is np.add else result, counts == 0)


def _number(call: Call) -> pa.Array:
    values = call.members.get("")
    if values is None or values.type != pa.string():
        return call.number(what="text")
    text = pc.utf8_trim_whitespace(values)
    return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())


def _local(axis: int, call: Call) -> pa.Array:
    """Without an altitude, a fix is taken to be level with the origin."""
    latitude, longitude, altitude = call.axes(FIX_COLUMNS, "a NavSatFix")
    statuses = {"status.status", "status_status"} & call.members.keys()
    has_fix = have_fix(latitude, longitude, *(to_numpy(call.number(own)) for own in statuses))
    if not call.memory and has_fix.any():
        first = int(np.argmax(has_fix))
        own = (latitude[first], longitude[first], altitude[first])
        call.memory += map(float, call.facts.origin() or own)
    if not call.memory:
        return pa.nulls(len(has_fix), pa.float64())
    has_altitude = np.isfinite(altitude) & math.isfinite(call.memory[2])
    origin = [*call.memory[:2], call.memory[2] if math.isfinite(call.memory[2]) else 0.0]
    fix = (latitude, longitude, np.where(has_altitude, altitude, origin[2]))
    is_known = has_fix & has_altitude if axis == 2 else has_fix
    return nullable(east_north_up(fix, origin)[axis], ~is_known)


def _with_previous(series: Array, memory: list[Any], slot: int) -> tuple[Array, Array]:
    """Each sample and the one before it. The very first stands for its own."""
    if not len(series):
        return series, series
    if len(memory) <= slot:
        memory.append(series[0].item())
    previous = np.concatenate([np.array([memory[slot]], series.dtype), series[:-1]])
    memory[slot] = series[-1].item()
    return series, previous


def _spread(values: Array, rows: Mask) -> pa.Array:
    result = np.full(len(rows), np.nan)
    result[rows] = values
    return _finite_or_null(result)


def _changes(call: Call, rows: Mask) -> Array:
    """Each of these samples less the one before. Integers that no float holds stay exact."""
    column = call.members[""]
    if column.type not in (pa.int64(), pa.uint64()):
        now, before = _with_previous(to_numpy(call.number())[rows], call.memory, 0)
        return short_way(now - before, call.angle.turn) if call.angle.wraps else now - before
    now, before = _with_previous(to_numpy(column)[rows], call.memory, 0)
    distance = (np.maximum(now, before) - np.minimum(now, before)).view(np.uint64)
    return np.where(now < before, -1.0, 1.0) * distance


def _delta(call: Call) -> pa.Array:
    valid = np.isfinite(to_numpy(call.number(), np.nan))
    is_first = not call.memory
    change = _changes(call, valid)
    change[: int(is_first)] = np.nan
    return _spread(change, valid)


def _derivative(call: Call) -> pa.Array:
    valid = np.isfinite(to_numpy(call.number(), np.nan)) & ~is_null(call.event_time)
    change = _changes(call, valid)
    time, earlier = _with_previous(to_numpy(call.event_time)[valid], call.memory, 1)
    step, step_before = _with_previous(time - earlier, call.memory, 2)
    # So long a step is an outage or a clock that was set, and says nothing of the rate now.
    is_break = (step > SHARED_WITHIN) & (step_before > 0) & (step // _BREAK_FACTOR > step_before)
    seconds = np.where((step > 0) & ~is_break, step / SECOND, np.nan)
    return _spread(change / seconds, valid)


def _unwrap(call: Call) -> pa.Array:
    values = to_numpy(call.number(), np.nan)
    valid = np.isfinite(values)
    now, before = _with_previous(values[valid], call.memory, 0)
    turns = sum(call.memory[1:]) - np.cumsum(np.round((now - before) / call.angle.turn))
    if len(turns):
        call.memory[1:] = [float(turns[-1])]
    return _spread(now + call.angle.turn * turns, valid)


FUNCTIONS = {
    "@roll": Function(partial(_angle, 0), angle=lambda _: Angle(wraps=True)),
    "@pitch": Function(partial(_angle, 1)),
    "@yaw": Function(partial(_angle, 2), angle=lambda _: Angle(wraps=True)),
    "@norm": Function(_norm),
    "@abs": Function(partial(_each, np.abs)),
    "@degrees": Function(partial(_each, np.degrees), angle=lambda own: Angle(360.0, own.wraps)),
    "@radians": Function(partial(_each, np.radians), angle=lambda own: Angle(math.tau, own.wraps)),
    "@length": Function(_length),
    "@min": Function(partial(_over_list, np.minimum)),
    "@max": Function(partial(_over_list, np.maximum)),
    "@mean": Function(partial(_over_list, np.add)),
    "@number": Function(_number, angle=lambda own: own),
    "@east": Function(partial(_local, 0), has_memory=True, needs_origin=True),
    "@north": Function(partial(_local, 1), has_memory=True, needs_origin=True),
    "@up": Function(partial(_local, 2), has_memory=True, needs_origin=True),
    "@delta": Function(_delta, has_memory=True),
    "@derivative": Function(_derivative, has_memory=True),
    "@unwrap": Function(_unwrap, has_memory=True),
}
