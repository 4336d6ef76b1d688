"""A small simulated robot: it drives a figure of eight and waves an arm, with a few faults."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_typestore

RATE = 50
SECOND = 10**9
POSE = "geometry_msgs/msg/PoseStamped"
JOINTS = "sensor_msgs/msg/JointState"
SWITCH = "std_msgs/msg/Bool"
TOPICS = {"/robot_pose": POSE, "/joint_states": JOINTS, "/estop": SWITCH}
STORE = get_typestore(Stores.ROS2_JAZZY)


TICKS_PER_LAP = 5 * RATE

# The ticks at which each fault happens.
LONG_QUATERNION = (40, 41)
MISSING_ANGLE = 60
NAN_POSITION = 90
REPEATED_JOINT = 120
LOCALISATION_DROPOUT = range(140, 170)
EMERGENCY_STOP = 175
MISSING_FRAME = 200


def messages(tick: int, now: int) -> Iterator[tuple[str, bytes]]:
    """The topic and the serialised message of all that is published at one tick."""
    phase = 2 * math.pi * tick / TICKS_PER_LAP
    stamp = STORE.types["builtin_interfaces/msg/Time"](*divmod(now, SECOND))
    frame = "" if tick == MISSING_FRAME else "map"
    header = STORE.types["std_msgs/msg/Header"](stamp, frame)
    if tick not in LOCALISATION_DROPOUT:
        yield "/robot_pose", bytes(STORE.serialize_cdr(_pose(header, tick, phase), POSE))
    yield "/joint_states", bytes(STORE.serialize_cdr(_joint_state(header, tick, phase), JOINTS))
    if tick == EMERGENCY_STOP:
        yield "/estop", bytes(STORE.serialize_cdr(STORE.types[SWITCH](True), SWITCH))


def _pose(header: Any, tick: int, phase: float) -> Any:
    x = math.nan if tick == NAN_POSITION else 2 * math.sin(phase)
    y = math.sin(2 * phase)
    position = STORE.types["geometry_msgs/msg/Point"](x, y, 0)
    yaw = math.atan2(2 * math.cos(2 * phase), 2 * math.cos(phase))
    length = 1.3 if tick in LONG_QUATERNION else 1.0
    orientation = STORE.types["geometry_msgs/msg/Quaternion"](
        0, 0, length * math.sin(yaw / 2), length * math.cos(yaw / 2)
    )
    pose = STORE.types["geometry_msgs/msg/Pose"](position, orientation)
    return STORE.types[POSE](header, pose)


def _joint_state(header: Any, tick: int, phase: float) -> Any:
    names = ["shoulder", "elbow", "elbow" if tick == REPEATED_JOINT else "wrist"]
    harmonics = np.array([1.0, 2.0, 3.0])
    angles = np.sin(phase * harmonics) / harmonics
    if tick == MISSING_ANGLE:
        angles = angles[:-1]
    return STORE.types[JOINTS](header, names, angles, np.zeros(0), np.zeros(0))
