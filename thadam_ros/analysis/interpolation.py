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
    """`share` is 0 at `before` and 1 at `after`. What cannot be blended stays as it was before."""
    result = dict(before)
    same_joints = (
        _same_lists(before["name"], after["name"]) if _is_names(before.get("name")) else True
    )
    with np.errstate(all="ignore"):
        for name, values in before.items():
            if pa.types.is_floating(values.type):
                blend = _blend(to_numpy(values), to_numpy(after[name]), share)
                missing = is_null(values) | (is_null(after[name]) & (share > 0))
                result[name] = nullable(blend, missing)
            elif pa.types.is_list(values.type) and pa.types.is_floating(values.type.value_type):
                result[name] = _blend_lists(values, after[name], share * same_joints)
        for names in _quaternions(before):
            start, end = (
                np.stack([to_numpy(s[n]) for n in names], axis=1) for s in (before, after)
            )
            missing = np.any([is_null(result[name]) for name in names], axis=0)
            for name, values in zip(names, slerp(start, end, share).T, strict=True):
                result[name] = nullable(values.astype(to_numpy(before[name]).dtype), missing)
    return result


def slerp(start: Array, end: Array, share: Array) -> Array:
    """Unit quaternions along the shorter arc. Where an end has no length, `start` is kept."""
    a, b = (
        q / np.linalg.norm(q, axis=1, keepdims=True)
        for q in (start.astype(float), end.astype(float))
    )
    b = np.where((a * b).sum(axis=1, keepdims=True) < 0, -b, b)
    # This form of the angle stays exact for rotations that barely differ.
    angle = 2 * np.arctan2(np.linalg.norm(a - b, axis=1), np.linalg.norm(a + b, axis=1))
    weights = [s * np.sinc(s * angle / np.pi) / np.sinc(angle / np.pi) for s in (1 - share, share)]
    turned = a * weights[0][:, None] + b * weights[1][:, None]
    return np.where(((share > 0) & np.isfinite(angle))[:, None], turned, start)


def _blend(start: Array, end: Array, share: Array) -> Array:
    moving = (share > 0) & (start != end)
    return np.where(moving, start + (end.astype(float) - start) * share, start).astype(start.dtype)


def _paired(start: pa.Array, end: pa.Array) -> tuple[Array, Array, pa.Array]:
    """The lengths of `start`'s lists, which are matched in length, and their partners' elements."""
    lengths, others = list_lengths(start), list_lengths(end)
    alike = lengths == others
    places = np.repeat(offsets_of(others)[:-1], lengths) + ranks_of(lengths)
    return lengths, alike, end.flatten().take(pa.array(places, mask=np.repeat(~alike, lengths)))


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
    """Joint arrays are blended only between messages that name the same joints in order."""
    lengths, alike, partners = _paired(start, end)
    differing = offsets_of(~to_numpy(pc.equal(start.flatten(), partners)))
    same: Array = alike & (np.diff(differing[offsets_of(lengths)]) == 0)
    return same


def _quaternions(sample: NamedArrays) -> list[list[str]]:
    groups = [
        [name[:-1] + axis for axis in "xyzw"]
        for name in sample
        if name == "w" or name[-2:] in (".w", "_w")
    ]
    return [
        g for g in groups if all(n in sample and pa.types.is_floating(sample[n].type) for n in g)
    ]
