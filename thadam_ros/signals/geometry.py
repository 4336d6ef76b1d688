"""Rotations and geodesy. Vectors and quaternions are sequences of arrays, one for each axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from thadam_ros.model.arrays import Array, Mask

Axes = Sequence[Array]

QUATERNION_TOLERANCE = 0.001
"""How far from 1 the norm of a rotation may be."""

_SEMI_MAJOR_AXIS = 6_378_137.0
_FLATTENING = 1 / 298.257223563
_ECCENTRICITY_SQUARED = _FLATTENING * (2 - _FLATTENING)
_GIMBAL_LOCK = 1e-9


def roll_pitch_yaw(quaternion: Axes) -> Axes:
    """Angles about the fixed X, Y and Z axes. Pointing straight up or down, the yaw is 0."""
    length = np.hypot.reduce(quaternion)
    x, y, z, w = (axis / length for axis in quaternion)
    forward_x = 1 - 2 * (y * y + z * z)
    forward_y = 2 * (x * y + w * z)
    level = np.hypot(forward_x, forward_y)
    pitch = np.arctan2(2 * (w * y - x * z), level)
    roll = np.arctan2(2 * (y * z + w * x), 1 - 2 * (x * x + y * y))
    locked_roll = np.arctan2(2 * (w * x - y * z), 1 - 2 * (x * x + z * z))
    is_locked = level < _GIMBAL_LOCK
    yaw = np.where(is_locked, 0.0, np.arctan2(forward_y, forward_x))
    return np.where(is_locked, locked_roll, roll), pitch, yaw


def are_unit(quaternion: Axes | Array, tolerance: float = QUATERNION_TOLERANCE) -> Mask:
    """Which quaternions are rotations."""
    with np.errstate(all="ignore"):
        unit: Mask = np.abs(_length(np.asarray(quaternion, float)) - 1) <= tolerance
    return unit


def short_way(changes: Array, turn: float) -> Array:
    """Each change of a direction as the least that gives the same, if a whole one is `turn`."""
    least: Array = changes - turn * np.round(changes / turn)
    return least


def multiply(first: Axes, second: Axes) -> Axes:
    """The rotation by `second` and then by `first`."""
    ax, ay, az, aw = first
    bx, by, bz, bw = second
    return (
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by + ay * bw + az * bx - ax * bz,
        aw * bz + az * bw + ax * by - ay * bx,
        aw * bw - ax * bx - ay * by - az * bz,
    )


def conjugate(quaternion: Axes) -> Axes:
    """The opposite rotation."""
    x, y, z, w = quaternion
    return -x, -y, -z, w


def rotate(quaternion: Axes, vector: Axes) -> Axes:
    """`vector` turned by `quaternion`, which like tf2 it does not normalise first."""
    x, y, z, w = quaternion
    vx, vy, vz = vector
    scale = w * w - x * x - y * y - z * z
    along = 2 * (x * vx + y * vy + z * vz)
    twice_w = 2 * w
    return (
        scale * vx + along * x + twice_w * (y * vz - z * vy),
        scale * vy + along * y + twice_w * (z * vx - x * vz),
        scale * vz + along * z + twice_w * (x * vy - y * vx),
    )


def unit_length(quaternions: Array) -> Array:
    """These quaternions normalised. They have a row for each axis."""
    unit: Array = quaternions / _length(quaternions)
    return unit


def slerp(start: Array, end: Array, share: Array) -> Array:
    """Quaternions along the shorter arc. Both ends have a row for each axis."""
    end = end * np.where((start * end).sum(axis=0) < 0, -1, 1)
    first, second = unit_length(start), unit_length(end)
    # These forms stay exact for rotations that barely differ, or not at all.
    turn = 2 * np.arctan2(_length(first - second), _length(first + second)) / np.pi
    weights = [own * np.sinc(own * turn) / np.sinc(turn) for own in (1 - share, share)]
    blend: Array = start * weights[0] + end * weights[1]
    return blend


def _length(quaternions: Array) -> Array:
    length: Array = np.sqrt((quaternions * quaternions).sum(axis=0))
    return length


def east_north_up(fix: Axes, origin: Sequence[float]) -> Axes:
    """Metres on WGS 84 from `origin`. Both are a latitude, a longitude and an altitude."""
    x, y, z = (a - b for a, b in zip(_earth_fixed(fix), _earth_fixed(origin), strict=True))
    latitude, longitude = np.radians(origin[:2])
    outward = np.cos(longitude) * x + np.sin(longitude) * y
    return (
        np.cos(longitude) * y - np.sin(longitude) * x,
        np.cos(latitude) * z - np.sin(latitude) * outward,
        np.cos(latitude) * outward + np.sin(latitude) * z,
    )


def _earth_fixed(fix: Axes | Sequence[float]) -> Axes:
    latitude = np.radians(fix[0])
    longitude = np.radians(fix[1])
    radius = _SEMI_MAJOR_AXIS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    from_axis = (radius + fix[2]) * np.cos(latitude)
    height = (radius * (1 - _ECCENTRICITY_SQUARED) + fix[2]) * np.sin(latitude)
    return from_axis * np.cos(longitude), from_axis * np.sin(longitude), height
