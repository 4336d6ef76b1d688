"""Turning a row's neighbours into its values: the previous, the nearest, or a blend of the two.

A blend is linear for floats, and along the great circle for quaternions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.inputs import JoinInput, is_float_list
from thadam_ros.join.loading import STATUS, LoadedInput
from thadam_ros.join.neighbours import Neighbours, Side
from thadam_ros.model.arrays import (
    Array,
    Mask,
    floats_of,
    is_null,
    list_lengths,
    make_list,
    nullable,
    offsets_of,
    ranks_of,
    to_numpy,
)
from thadam_ros.model.times import SECOND
from thadam_ros.signals.geometry import are_unit, short_way, slerp, unit_length
from thadam_ros.source.spool import NamedArrays


class _Match(NamedTuple):
    """What one input has on one side of each row."""

    values: NamedArrays
    age: Array
    usable: Mask
    """Whether there is a sample that is near enough."""


def match(loaded: LoadedInput, around: Neighbours) -> tuple[NamedArrays, pa.Array, Mask]:
    """An input's values for each row, their age in seconds, and where its samples have expired."""
    one = loaded.input
    method, tolerance = one.matching
    limits = around.limits if tolerance is None else tolerance

    def fetched(side: Side) -> _Match:
        usable = side.exists & (np.abs(side.ages) <= limits)
        return _Match(loaded.spool.fetch(nullable(side.numbers, ~usable)), side.ages, usable)

    found = fetched(around.before)
    is_expired = around.before.exists & ~found.usable
    if method == "nearest":
        found = _nearest(found, fetched(around.after))
        is_expired = (around.before.exists | around.after.exists) & ~found.usable
    elif method == "linear":
        after = fetched(around.after)
        is_expired |= around.before.exists & around.after.exists & ~after.usable
        found = _linear(found, after, one)
    kept = nullable(np.arange(len(is_expired)), ~found.usable)
    values = {name: found.values[name].take(kept) for name in one.types}
    return values, nullable(found.age / SECOND, ~found.usable), is_expired


def _nearest(before: _Match, after: _Match) -> _Match:
    use_after = after.usable & (~before.usable | (-after.age < before.age))
    condition = pa.array(use_after)
    values = {
        name: pc.if_else(condition, after.values[name], earlier)
        for name, earlier in before.values.items()
    }
    age = np.where(use_after, after.age, before.age)
    return _Match(values, age, before.usable | use_after)


def _linear(before: _Match, after: _Match, one: JoinInput) -> _Match:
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
        start, end = (floats_of(own.values[name]) for own in (before, after))
        turned = start + short_way(np.where(share > 0, end - start, 0), period) * share
        # A heading that is given from 0 to a whole turn stays so.
        middle = np.where(np.fmax(start, end) > period / 2, period / 2, 0)
        turned = np.where(share > 0, middle + short_way(turned - middle, period), start)
        values[name] = nullable(turned, is_null(values[name])).cast(values[name].type, safe=False)
    if STATUS in values:
        values[STATUS] = _worse(before.values[STATUS], after.values[STATUS])
    return _Match(values, before.age, usable)


def _worse(first: pa.Array, second: pa.Array) -> pa.Array:
    return pc.if_else(pc.or_(pc.equal(second, "bad"), pc.equal(first, "good")), second, first)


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
        start, end = _stacked(before, axes), _stacked(after, axes)
        rotations = _turned(start, end, share)
        missing = np.any([is_null(result[name]) for name in axes], axis=0)
        missing |= ~are_unit(start) | (~are_unit(end) & (share > 0))
        for name, values in zip(axes, rotations, strict=True):
            result[name] = nullable(values.astype(to_numpy(before[name]).dtype), missing)
    return result


def _turned(start: Array, end: Array, share: Array) -> Array:
    """Unit quaternions along the shorter arc."""
    turned = slerp(unit_length(start.astype(float)), unit_length(end.astype(float)), share)
    return np.where(share > 0, turned, start)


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
