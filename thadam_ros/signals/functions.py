"""The table of functions that a signal can end in. Each works on a whole batch at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Array,
    floats_of,
    is_null,
    list_lengths,
    map_scalars,
    nullable,
    offsets_of,
    owners_of,
    scalars,
    to_numpy,
)
from thadam_ros.model.columns import FieldType
from thadam_ros.model.compare import member_set
from thadam_ros.signals import history
from thadam_ros.signals.calls import Angle, Call, WrongInputError, holds_numbers
from thadam_ros.signals.fixes import FIX_COLUMNS, have_fix
from thadam_ros.signals.geometry import are_unit, east_north_up, roll_pitch_yaw
from thadam_ros.signals.syntax import Word

_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity|nan))$"


class Function(NamedTuple):
    """One function. It gives a value for each sample, which is a float unless it is a label."""

    apply: Callable[[Call], pa.Array]
    has_memory: bool = False
    angle: Callable[[Angle], Angle] = lambda given: given._replace(wraps=False)
    """What its result is as an angle, given what its input is."""
    needs_origin: bool = False
    takes_duration: bool = False
    keeps_digits: bool = False
    """Whether its result is one of its inputs, but for the sign."""


def apply_function(word: Word, call: Call) -> pa.Array:
    """What the function that a word names gives. Raises SignalError."""
    call.duration = word.duration
    try:
        with np.errstate(all="ignore"):
            return FUNCTIONS[word.text].apply(call)
    except WrongInputError as error:
        members = call.members
        given = (
            str(FieldType.of(members[""].type)) if "" in members else ", ".join(list(members)[:12])
        )
        if "" not in members and all(pa.types.is_list(own.type) for own in members.values()):
            given = f"lists of {given}; pick an element first, as with [0]"
        raise word.error(f"{word.text} needs {error}, and is given {given}") from None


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
    """Of a number, or of each in a list. It is null where a finite number has no result."""
    column = call.members.get("")
    if column is None or not holds_numbers((values := scalars(column)).type):
        raise WrongInputError("a number")
    numbers = floats_of(values)
    results = convert(numbers)
    missing = is_null(values) | (np.isfinite(numbers) & ~np.isfinite(results))
    return map_scalars(column, nullable(results, missing))


def _of_angle(convert: Callable[[Array], Array], call: Call) -> pa.Array:
    return _each(lambda angles: convert(angles * (math.tau / call.angle.turn)), call)


def _label(call: Call) -> pa.Array:
    column = call.members.get("")
    labels = call.labels()
    if column is None or labels == {}:
        raise WrongInputError("a field whose type has constants for it")
    values = scalars(column)
    kind = FieldType.of(values.type)
    known = {value: name for value, name in (labels or {}).items() if member_set([value], kind)}
    places = pc.index_in(values.cast(kind.arrow), pa.array(list(known), kind.arrow))
    return map_scalars(column, pa.array(list(known.values()), pa.string()).take(places))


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


FUNCTIONS = {
    "@roll": Function(partial(_angle, 0), angle=lambda _: Angle(wraps=True)),
    "@pitch": Function(partial(_angle, 1)),
    "@yaw": Function(partial(_angle, 2), angle=lambda _: Angle(wraps=True)),
    "@norm": Function(_norm),
    "@abs": Function(partial(_each, np.abs), keeps_digits=True),
    "@sqrt": Function(partial(_each, np.sqrt), angle=lambda _: Angle()),
    "@sin": Function(partial(_of_angle, np.sin), angle=lambda _: Angle()),
    "@cos": Function(partial(_of_angle, np.cos), angle=lambda _: Angle()),
    "@degrees": Function(partial(_each, np.degrees), angle=lambda own: Angle(360.0, own.wraps)),
    "@radians": Function(partial(_each, np.radians), angle=lambda own: Angle(math.tau, own.wraps)),
    "@length": Function(_length),
    "@min": Function(partial(_over_list, np.minimum), keeps_digits=True),
    "@max": Function(partial(_over_list, np.maximum), keeps_digits=True),
    "@mean": Function(partial(_over_list, np.add)),
    "@number": Function(_number, angle=lambda own: own),
    "@label": Function(_label),
    "@east": Function(partial(_local, 0), has_memory=True, needs_origin=True),
    "@north": Function(partial(_local, 1), has_memory=True, needs_origin=True),
    "@up": Function(partial(_local, 2), has_memory=True, needs_origin=True),
    "@delta": Function(history.delta, has_memory=True),
    "@derivative": Function(history.derivative, has_memory=True),
    "@integral": Function(history.integral, has_memory=True),
    "@smooth": Function(
        history.smooth, has_memory=True, angle=lambda own: own, takes_duration=True
    ),
    "@unwrap": Function(history.unwrap, has_memory=True),
}
