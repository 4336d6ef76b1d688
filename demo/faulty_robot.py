"""Five seconds of a robot that drives a figure of eight and waves an arm, with a few faults."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from demo.messages import SECOND, Message, message

RATE = 50
TICKS = 5 * RATE
POSE = "geometry_msgs/msg/PoseStamped"
JOINTS = "sensor_msgs/msg/JointState"
SWITCH = "std_msgs/msg/Bool"
TOPICS = {"/robot_pose": POSE, "/joint_states": JOINTS, "/estop": SWITCH}
_SENSOR_DELAY = SECOND // 500

# The ticks at which each fault happens.
LONG_QUATERNION = (40, 41)
MISSING_ANGLE = 60
NAN_POSITION = 90
REPEATED_JOINT = 120
LOCALISATION_DROPOUT = range(140, 170)
EMERGENCY_STOP = 175
MISSING_FRAME = 200


def recording(start: int) -> Iterator[Message]:
    """All of its messages."""
    for tick in range(TICKS):
        yield from at_tick(tick, start + tick * SECOND // RATE)


def at_tick(tick: int, now: int) -> Iterator[Message]:
    """What it publishes at one tick."""
    phase = 2 * math.pi * tick / TICKS
    header = {"stamp": now - _SENSOR_DELAY, "frame_id": "" if tick == MISSING_FRAME else "map"}
    if tick not in LOCALISATION_DROPOUT:
        yield message("/robot_pose", POSE, now, header=header, pose=_pose(tick, phase))
    yield message("/joint_states", JOINTS, now, header=header, **_joints(tick, phase))
    if tick == EMERGENCY_STOP:
        yield message("/estop", SWITCH, now, data=True)


def _pose(tick: int, phase: float) -> dict[str, Any]:
    x = math.nan if tick == NAN_POSITION else 2 * math.sin(phase)
    yaw = math.atan2(2 * math.cos(2 * phase), 2 * math.cos(phase))
    length = 1.3 if tick in LONG_QUATERNION else 1.0
    return {
        "position": {"x": x, "y": math.sin(2 * phase)},
        "orientation": {"z": length * math.sin(yaw / 2), "w": length * math.cos(yaw / 2)},
    }


def _joints(tick: int, phase: float) -> dict[str, Any]:
    names = ["shoulder", "elbow", "elbow" if tick == REPEATED_JOINT else "wrist"]
    angles = [math.sin(phase * harmonic) / harmonic for harmonic in (1, 2, 3)]
    return {"name": names, "position": angles[:-1] if tick == MISSING_ANGLE else angles}
