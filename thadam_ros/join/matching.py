"""Turning a row's neighbours into its values: the previous, the nearest, or a blend of the two.

A blend is linear for floats, and along the great circle for quaternions.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.inputs import JoinInput, NamedArrays, ValueSpool, is_float_list
from thadam_ros.model.arrays import (
    Array,
    Mask,
    is_null,
    list_lengths,
    make_list,
    nullable,
    offsets_of,
    ranks_of,
    to_numpy,
)
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND
from thadam_ros.signals.geometry import slerp, unit_length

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


def interpolate(
    before: NamedArrays, after: NamedArrays, share: Array, key_lists: Sequence[str] = ()
) -> NamedArrays:
    """The values part of the way from `before`, where `share` is 0, to `after`, where it is 1.

    What cannot be blended stays as it was before. Lists are blended only where the `key_lists`,
    such as those of joint names, are the same on both sides.
    """
    list_share = share
    for name in key_lists:
        list_share = list_share * _same_lists(before[name], after[name])
    floats = [name for name, values in before.items() if pa.types.is_floating(values.type)]
    lists = [name for name, values in before.items() if is_float_list(values.type)]
    result = dict(before)
    with np.errstate(all="ignore"):
        result |= _blend_floats(floats, before, after, share)
        for name in lists:
            result |= _blend_lists([name], before, after, list_share)
        for names in _quaternions(lists):
            first, *others = (list_lengths(before[name]) for name in names)
            if all(np.array_equal(first, other) for other in others):
                result |= _blend_lists(names, before, after, list_share)
    return result


def _blend_floats(
    names: list[str], before: NamedArrays, after: NamedArrays, share: Array
) -> NamedArrays:
    result = {}
    for name in names:
        blend = _blend(to_numpy(before[name]), to_numpy(after[name]), share)
        missing = is_null(before[name]) | (is_null(after[name]) & (share > 0))
        result[name] = nullable(blend, missing)
    for axes in _quaternions(names):
        rotations = _turned(_stacked(before, axes), _stacked(after, axes), share)
        missing = np.any([is_null(result[name]) for name in axes], axis=0)
        for name, values in zip(axes, rotations, strict=True):
            result[name] = nullable(values.astype(to_numpy(before[name]).dtype), missing)
    return result


def _turned(start: Array, end: Array, share: Array) -> Array:
    """Unit quaternions along the shorter arc. Where an end has no length, `start` is kept."""
    turned = slerp(unit_length(start.astype(float)), unit_length(end.astype(float)), share)
    return np.where((share > 0) & np.isfinite(turned).all(axis=0), turned, start)


def _stacked(columns: NamedArrays, names: list[str]) -> Array:
    return np.stack([to_numpy(columns[name]) for name in names])


def _blend(start: Array, end: Array, share: Array) -> Array:
    moving = (share > 0) & (start != end)
    return np.where(moving, start + (end.astype(float) - start) * share, start).astype(start.dtype)


def _paired(start: pa.Array, end: pa.Array) -> tuple[Array, Array, pa.Array]:
    """The lengths of `start`'s lists, which are matched in length, and their partners' elements."""
    lengths = list_lengths(start)
    end_lengths = list_lengths(end)
    alike = lengths == end_lengths
    places = np.repeat(offsets_of(end_lengths)[:-1], lengths) + ranks_of(lengths)
    unpaired = np.repeat(~alike, lengths)
    partners = end.flatten().take(pa.array(places, mask=unpaired))
    return lengths, alike, partners


def _blend_lists(
    names: list[str], before: NamedArrays, after: NamedArrays, share: Array
) -> NamedArrays:
    """Blend the elements of some columns whose lists are alike in length."""
    lengths = list_lengths(before[names[0]])
    starts = {name: before[name].flatten() for name in names}
    ends = {name: _paired(before[name], after[name])[2] for name in names}
    is_paired = ~np.any([is_null(values) for values in ends.values()], axis=0)
    blends = _blend_floats(names, starts, ends, np.repeat(share, lengths) * is_paired)
    return {name: make_list(lengths, blends[name], is_null(before[name])) for name in names}


def _same_lists(start: pa.Array, end: pa.Array) -> Array:
    """For each row, whether the two lists are equal."""
    lengths, alike, partners = _paired(start, end)
    differing = offsets_of(~to_numpy(pc.equal(start.flatten(), partners)))
    same: Array = alike & (np.diff(differing[offsets_of(lengths)]) == 0)
    return same


def _quaternions(names: list[str]) -> list[list[str]]:
    """Each set of four of these names that end in x, y, z and w."""
    found = []
    for name in names:
        if name == "w" or name.endswith((".w", "_w")):
            axes = [name.removesuffix("w") + axis for axis in "xyzw"]
            if set(axes) <= set(names):
                found.append(axes)
    return found
