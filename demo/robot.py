"""A small simulated robot: it drives a figure of eight and waves an arm, with a few faults."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from rosbags.typesys import Stores, get_typestore

RATE = 50
POSE, JOINTS = "geometry_msgs/msg/PoseStamped", "sensor_msgs/msg/JointState"
TOPICS = {"/robot_pose": POSE, "/joint_states": JOINTS}
STORE = get_typestore(Stores.ROS2_JAZZY)


def messages(tick: int, now: int) -> Iterator[tuple[str, bytes]]:
    """The topic and the serialised message of all that is published at one tick."""
    types, turn = STORE.types, 2 * math.pi * tick / (5 * RATE)
    stamp = types["builtin_interfaces/msg/Time"](*divmod(now, 10**9))

    yaw = math.atan2(2 * math.cos(2 * turn), 2 * math.cos(turn))
    length = 1.3 if tick in (40, 41) else 1.0
    pose = types["geometry_msgs/msg/Pose"](
        types["geometry_msgs/msg/Point"](
            math.nan if tick == 90 else 2 * math.sin(turn), math.sin(2 * turn), 0
        ),
        types["geometry_msgs/msg/Quaternion"](
            0, 0, length * math.sin(yaw / 2), length * math.cos(yaw / 2)
        ),
    )
    header = types["std_msgs/msg/Header"](stamp, "" if tick == 200 else "map")
    if not 140 <= tick < 170:  # Localisation drops out for a moment.
        yield "/robot_pose", bytes(STORE.serialize_cdr(types[POSE](header, pose), POSE))

    names = ["shoulder", "elbow", "elbow" if tick == 120 else "wrist"]
    angles = np.sin(turn * np.array([1.0, 2.0, 3.0])) / [1, 2, 3]
    state = types[JOINTS](header, names, angles[: 2 if tick == 60 else 3], np.zeros(0), np.zeros(0))
    yield "/joint_states", bytes(STORE.serialize_cdr(state, JOINTS))
