"""Comparing a column with a value that a user has written, exactly."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Mask, is_null, to_numpy
from thadam_ros.model.columns import INTEGER_RANGES, FieldType
from thadam_ros.model.times import TimeFormat

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")
}
_ARROW_NAMES = {
    "eq": "equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_REMEDIES = {
    "str": "quote it",
    "bytes": "quote it",
    "bool": "write true or false",
    "ts": "write nanoseconds, or a time like 2026-01-31T12:00:00Z",
}


def literal(value: Any, kind: FieldType) -> Any:
    """`value` in the form that a column of `kind` is compared with. Raises ValueError."""
    is_number = type(value) in (int, float) and value == value
    if kind.is_float and is_number:
        with np.errstate(over="ignore"):
            return float(np.float32(value)) if kind.base == "f32" else float(value)
    if (kind.is_integer and is_number) or (kind.base == "bool" and type(value) is bool):
        return value
    if kind.base in ("str", "bytes") and type(value) is str:
        return value if kind.base == "str" else value.encode()
    is_time = kind.base == "ts" and type(value) in (int, str)
    if is_time and (time := TimeFormat().parse(value)) is not None:
        return time
    remedy = _REMEDIES.get(kind.base, "write a number")
    raise ValueError(f"{value!r} cannot be compared with {kind}; {remedy}")


def compare(values: pa.Array, test: str, value: Any) -> Mask:
    """`values <test> value` for each scalar; false for null and for NaN. Text may be an array."""
    if isinstance(value, pa.Array):
        return to_numpy(pc.call_function(_ARROW_NAMES[test], [values, value]))
    if isinstance(value, (str, bytes)):
        if pa.types.is_dictionary(values.type):
            return compare(values.dictionary, test, value)[to_numpy(values.indices)]
        return to_numpy(pc.call_function(_ARROW_NAMES[test], [values, pa.scalar(value)]))
    numbers = to_numpy(values)
    if numbers.dtype.kind in "iu":
        hit = _compare_integers(numbers, test, value)
    else:
        hit = _OPERATORS[test](numbers, numbers.dtype.type(value))
    return hit & ~is_null(values) if values.null_count else hit


def _compare_integers(numbers: Any, test: str, value: float) -> Mask:
    """Compare exactly. NumPy would go through float64, which confuses large integers."""
    limits = np.iinfo(numbers.dtype)
    if not limits.min <= value <= limits.max:
        # The whole type is on one side of `value`, so any one member answers for all.
        member = 0 if value > 0 else limits.max
        return np.full(len(numbers), _OPERATORS[test](member, value))
    if test == "eq" and value != int(value):
        return np.zeros(len(numbers), bool)
    bound = math.ceil(value) if test in ("lt", "ge") else math.floor(value)
    hit: Mask = _OPERATORS[test](numbers, numbers.dtype.type(bound))
    return hit


def member_set(values: list[Any], kind: FieldType) -> pa.Array:
    """The literals that a column of `kind` could equal."""
    if kind.is_integer:
        low, high = INTEGER_RANGES[kind.base]
        values = [int(value) for value in values if low <= value <= high and value == int(value)]
    elif kind.is_float and 0 in values:
        values = [*values, 0.0, -0.0]
    return pa.array(values, kind.arrow)


def within(values: pa.Array, low: Any, high: Any) -> Mask:
    """Whether each scalar is inside the inclusive bounds, either of which may be None."""
    hit = np.ones(len(values), bool)
    for test, bound in (("ge", low), ("le", high)):
        if bound is not None:
            hit &= compare(values, test, bound)
    return hit
