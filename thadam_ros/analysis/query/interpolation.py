"""Values between two samples: linear for floats, and along the great circle for quaternions."""

from __future__ import annotations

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


def interpolate(before: NamedArrays, after: NamedArrays, share: Array) -> NamedArrays:
    """The values part of the way from `before`, where `share` is 0, to `after`, where it is 1.

    What cannot be blended stays as it was before.
    """
    result = dict(before)
    list_share = share
    if _is_names(before.get("name")):
        # Joint arrays are blended only between messages that name the same joints in order.
        list_share = share * _same_lists(before["name"], after["name"])
    with np.errstate(all="ignore"):
        for name, values in before.items():
            if pa.types.is_floating(values.type):
                blend = _blend(to_numpy(values), to_numpy(after[name]), share)
                missing = is_null(values) | (is_null(after[name]) & (share > 0))
                result[name] = nullable(blend, missing)
            elif pa.types.is_list(values.type) and pa.types.is_floating(values.type.value_type):
                result[name] = _blend_lists(values, after[name], list_share)
        for names in _quaternions(before):
            rotations = slerp(_stacked(before, names), _stacked(after, names), share)
            missing = np.any([is_null(result[name]) for name in names], axis=0)
            for name, values in zip(names, rotations.T, strict=True):
                dtype = to_numpy(before[name]).dtype
                result[name] = nullable(values.astype(dtype), missing)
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


def _blend_lists(start: pa.Array, end: pa.Array, share: Array) -> pa.Array:
    lengths, _, partners = _paired(start, end)
    shares = np.repeat(share, lengths) * ~is_null(partners)
    blend = _blend(to_numpy(start.flatten()), to_numpy(partners), shares)
    return make_list(lengths, nullable(blend, is_null(start.flatten())), is_null(start))


def _is_names(values: pa.Array | None) -> bool:
    return (
        values is not None
        and pa.types.is_list(values.type)
        and values.type.value_type == pa.string()
    )


def _same_lists(start: pa.Array, end: pa.Array) -> Array:
    """For each row, whether the two lists are equal."""
    lengths, alike, partners = _paired(start, end)
    differing = offsets_of(~to_numpy(pc.equal(start.flatten(), partners)))
    same: Array = alike & (np.diff(differing[offsets_of(lengths)]) == 0)
    return same


def _quaternions(columns: NamedArrays) -> list[list[str]]:
    """The names of each set of four float columns that end in x, y, z and w."""
    floats = {name for name, values in columns.items() if pa.types.is_floating(values.type)}
    found = []
    for name in columns:
        if name == "w" or name.endswith((".w", "_w")):
            names = [name.removesuffix("w") + axis for axis in "xyzw"]
            if floats.issuperset(names):
                found.append(names)
    return found
