"""Turning a row's neighbours into its values: the previous, the nearest, or a blend of the two."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.analysis.query.interpolation import NamedArrays, interpolate
from thadam_ros.analysis.query.join_input import JoinInput, ValueSpool
from thadam_ros.model.arrays import Array, Mask, is_null, nullable, to_numpy
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND

log = logging.getLogger(__name__)

_STATUS = "_quality_status"


class _Neighbours(NamedTuple):
    """What one input has on one side of each row."""

    values: NamedArrays
    age: Array
    """Nanoseconds from the sample to the row, so negative for one that comes after it."""
    usable: Mask
    """Whether there is a sample, within the tolerance."""


def match(
    batch: pa.RecordBatch, number: int, one: JoinInput, spool: ValueSpool
) -> tuple[NamedArrays, pa.Array]:
    """An input's values for each row of a batch, and their age in seconds."""

    def neighbours(side: str) -> _Neighbours:
        times = batch[f"{side}{number}_t"]
        age = to_numpy(batch["t"]) - to_numpy(times)
        usable = ~is_null(times) & ~is_null(batch["t"])
        if one.matching.tolerance is not None:
            usable &= np.abs(age) <= one.matching.tolerance
        return _Neighbours(spool.fetch(batch[f"{side}{number}"]), age, usable)

    found = neighbours("before")
    if one.matching.method == "nearest":
        found = _nearest(found, neighbours("after"))
    elif one.matching.method == "linear":
        found = _linear(found, neighbours("after"), one)
    kept = nullable(np.arange(len(batch)), ~found.usable)
    values = {name: found.values[name].take(kept) for name in one.types}
    return values, nullable(found.age / SECOND, ~found.usable)


def _nearest(before: _Neighbours, after: _Neighbours) -> _Neighbours:
    use_after = after.usable & (~before.usable | (-after.age < before.age))
    condition = pa.array(use_after)
    values = {
        name: pc.if_else(condition, after.values[name], earlier)
        for name, earlier in before.values.items()
    }
    age = np.where(use_after, after.age, before.age)
    return _Neighbours(values, age, before.usable | use_after)


def _linear(before: _Neighbours, after: _Neighbours, one: JoinInput) -> _Neighbours:
    """Between two samples in different frames there is no value."""
    usable = before.usable & after.usable
    for name in (f"_subject.{subject}" for subject in one.subjects):
        differs = to_numpy(pc.not_equal(before.values[name], after.values[name]))
        usable &= ~differs | (before.age == 0)
    interval = np.maximum(before.age - after.age, 1)
    share = np.where(usable, before.age / interval, 0.0)
    key_lists = [f"_subject.{name}" for name in one.key_lists]
    values = interpolate(before.values, after.values, share, key_lists)
    for name, period in one.periods.items():
        start = to_numpy(before.values[name])
        turn = _wrapped(to_numpy(after.values[name]) - start, period)
        values[name] = nullable(_wrapped(start + turn * share, period), is_null(values[name]))
    if _STATUS in values:
        values[_STATUS] = _worse(before.values[_STATUS], after.values[_STATUS])
    return _Neighbours(values, before.age, usable)


def _wrapped(angles: Array, period: float) -> Array:
    wrapped: Array = angles - period * np.round(angles / period)
    return wrapped


def _worse(first: pa.Array, second: pa.Array) -> pa.Array:
    return pc.if_else(pc.or_(pc.equal(second, "bad"), pc.equal(first, "good")), second, first)


class SubjectVariety:
    """Notices an input such as /tf, whose samples take turns describing different things."""

    def __init__(self, one: JoinInput, keys: Sequence[str]) -> None:
        self._input = one
        self._keys = keys
        self._subjects = one.subjects if one.is_exploded else []
        self._first: dict[tuple[str, ...], dict[str, Any]] = {}
        self._example: str | None = None

    def observe(self, rows: pa.RecordBatch) -> None:
        """Take in more samples."""
        if self._example or not self._subjects:
            return
        names = [*self._keys, *self._subjects]
        distinct = pa.table(rows.select(names)).group_by(names, use_threads=False).aggregate([])
        for row in distinct.to_pylist():
            first = self._first.setdefault(tuple(row[key] for key in self._keys), row)
            if differing := [name for name in self._subjects if first[name] != row[name]]:
                self._example = f"{{{differing[-1]}={json.dumps(first[differing[-1]])}}}"

    def judge(self) -> None:
        """Refuse to blend different things, and warn that matching takes whichever is near."""
        if self._example is None:
            return
        name = self._input.table.dataset
        remedy = f"choose one, as in '{name}{self._example}'"
        if self._input.matching.method == "linear":
            raise UsageError(
                f"{name} has rows for several things, which linear would blend; {remedy}"
            )
        log.warning("%s has rows for several things, and any may be matched; %s", name, remedy)
