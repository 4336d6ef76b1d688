"""Values between two samples: linear for floats, and along the great circle for quaternions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Array,
    is_null,
    list_lengths,
    make_list,
    nullable,
    offsets_of,
    ranks_of,
    to_numpy,
)

NamedArrays = dict[str, pa.Array]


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


def is_float_list(kind: pa.DataType) -> bool:
    """Whether a column is a list that can be blended."""
    return bool(pa.types.is_list(kind) and pa.types.is_floating(kind.value_type))


def _blend_floats(
    names: list[str], before: NamedArrays, after: NamedArrays, share: Array
) -> NamedArrays:
    result = {}
    for name in names:
        blend = _blend(to_numpy(before[name]), to_numpy(after[name]), share)
        missing = is_null(before[name]) | (is_null(after[name]) & (share > 0))
        result[name] = nullable(blend, missing)
    for axes in _quaternions(names):
        rotations = slerp(_stacked(before, axes), _stacked(after, axes), share)
        missing = np.any([is_null(result[name]) for name in axes], axis=0)
        for name, values in zip(axes, rotations.T, strict=True):
            result[name] = nullable(values.astype(to_numpy(before[name]).dtype), missing)
    return result


def slerp(start: Array, end: Array, share: Array) -> Array:
    """Unit quaternions along the shorter arc. Where an end has no length, `start` is kept."""
    unit_start = _normalised(start)
    unit_end = _normalised(end)
    is_long_way = (unit_start * unit_end).sum(axis=1, keepdims=True) < 0
    unit_end = np.where(is_long_way, -unit_end, unit_end)
    # This form of the angle stays exact for rotations that barely differ.
    difference = np.linalg.norm(unit_start - unit_end, axis=1)
    total = np.linalg.norm(unit_start + unit_end, axis=1)
    angle = 2 * np.arctan2(difference, total)
    turned = unit_start * _arc_weight(1 - share, angle) + unit_end * _arc_weight(share, angle)
    moving = (share > 0) & np.isfinite(angle)
    return np.where(moving[:, None], turned, start)


def _normalised(quaternions: Array) -> Array:
    floats = quaternions.astype(float)
    unit: Array = floats / np.linalg.norm(floats, axis=1, keepdims=True)
    return unit


def _arc_weight(share: Array, angle: Array) -> Array:
    """sin(share * angle) / sin(angle) as a column, in a form that holds at an angle of zero."""
    weight: Array = share * np.sinc(share * angle / np.pi) / np.sinc(angle / np.pi)
    return weight[:, None]


def _stacked(columns: NamedArrays, names: list[str]) -> Array:
    return np.stack([to_numpy(columns[name]) for name in names], axis=1)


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
