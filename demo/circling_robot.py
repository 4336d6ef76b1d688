"""Twenty seconds of a healthy robot that drives a circle, with an arm, a camera and a lidar."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from demo.messages import SECOND, Message, message

RATE = 10
TICKS = 20 * RATE + 1
TF = "tf2_msgs/msg/TFMessage"
JOINTS = "sensor_msgs/msg/JointState"
_FLOAT32 = 7
"""PointField's number for that type."""

Values = dict[str, Any]


def recording(start: int, speed: float) -> Iterator[Message]:
    """All of its messages, when it is told to drive at `speed` metres a second."""
    mounts = [
        link(0, "base_link", "lidar", {"x": 0.2, "z": 0.5}),
        link(0, "base_link", "camera", {"z": 1}),
    ]
    yield message("/tf_static", TF, start, transforms=mounts)
    for tick in range(TICKS):
        yield from _at_tick(start + tick * SECOND // RATE, tick, speed)


def heading(yaw: float) -> Values:
    """The quaternion of a turn about Z."""
    return {"z": math.sin(yaw / 2), "w": math.cos(yaw / 2)}


def link(time: int, parent: str, child: str, translation: Values, yaw: float = 0.0) -> Values:
    """A TransformStamped."""
    return {
        "header": {"stamp": time, "frame_id": parent},
        "child_frame_id": child,
        "transform": {"translation": translation, "rotation": heading(yaw)},
    }


def jpeg(shade: int) -> bytes:
    """A small grey picture."""
    stream = io.BytesIO()
    Image.new("L", (8, 8), shade).save(stream, "JPEG")
    return stream.getvalue()


def _at_tick(time: int, tick: int, speed: float) -> Iterator[Message]:
    seconds = tick / RATE
    header = {"stamp": time, "frame_id": "odom"}
    yaw = seconds / 10
    position = {"x": 10 * speed * math.sin(yaw), "y": 10 * speed * (1 - math.cos(yaw))}
    yield message("/tf", TF, time, transforms=[link(time, "odom", "base_link", position, yaw)])
    pose = {"pose": {"position": position, "orientation": heading(yaw)}}
    twist = {"twist": {"linear": {"x": speed * (1 - math.exp(-seconds / 4))}}}
    yield message("/odom", "nav_msgs/msg/Odometry", time, header=header, pose=pose, twist=twist)
    arm: Values = {"name": ["shoulder", "elbow"], "position": [seconds / 10, -seconds / 20]}
    yield message("/joint_states", JOINTS, time, header=header, **arm)
    if tick % 5 == 0:
        gripper: Values = {"name": ["gripper"], "position": [seconds / 500]}
        yield message("/joint_states", JOINTS, time, header=header, **gripper)
        yield message("/cmd_vel", "geometry_msgs/msg/Twist", time, linear={"x": speed})
    if tick % 10 == 0:
        drift = link(time, "map", "odom", {"x": 5 + seconds / 100})
        yield message("/tf", TF, time, transforms=[drift])
    if tick % 50 == 0:
        yield _diagnostics(time, header, warming=seconds / 2)
        yield _picture(time, shade=tick)
        yield _cloud(time, [[1, 0, seconds], [0, 2, seconds]])


def _diagnostics(time: int, header: Values, warming: float) -> Message:
    statuses = [
        {"name": name, "values": [{"key": "Temperature (C)", "value": f"{cold + warming}"}]}
        for name, cold in (("motor: left", 40), ("motor: right", 30))
    ]
    type_name = "diagnostic_msgs/msg/DiagnosticArray"
    return message("/diagnostics", type_name, time, header=header, status=statuses)


def _picture(time: int, shade: int) -> Message:
    return message(
        "/camera/compressed",
        "sensor_msgs/msg/CompressedImage",
        time,
        header={"stamp": time, "frame_id": "camera"},
        format="jpeg",
        data=list(jpeg(shade)),
    )


def _cloud(time: int, points: list[list[float]]) -> Message:
    data = np.array(points, "<f4").tobytes()
    return message(
        "/points",
        "sensor_msgs/msg/PointCloud2",
        time,
        header={"stamp": time, "frame_id": "lidar"},
        height=1,
        width=len(points),
        fields=[
            {"name": name, "offset": 4 * place, "datatype": _FLOAT32, "count": 1}
            for place, name in enumerate("xyz")
        ],
        point_step=12,
        row_step=len(data),
        data=list(data),
    )
