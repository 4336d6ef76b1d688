"""Twenty seconds of a small robot that drives a circle, for the manual's recipes."""

import io
import math

import numpy as np
from PIL import Image

from support import SECOND, T0
from support.bags import JOINTS, TF, message, write_mcap

MS = 10**6


def heading(yaw):
    return {"z": math.sin(yaw / 2), "w": math.cos(yaw / 2)}


def link(time, parent, child, translation, yaw=0.0):
    transform = {"translation": translation, "rotation": heading(yaw)}
    return {
        "header": {"stamp": time, "frame_id": parent},
        "child_frame_id": child,
        "transform": transform,
    }


def jpeg(shade):
    stream = io.BytesIO()
    Image.new("L", (8, 8), shade).save(stream, "JPEG")
    return stream.getvalue()


def cloud(time, points):
    described = [
        {"name": name, "offset": 4 * i, "datatype": 7, "count": 1} for i, name in enumerate("xyz")
    ]
    data = np.array(points, "<f4").tobytes()
    layout = {"height": 1, "width": len(points), "point_step": 12, "row_step": len(data)}
    header = {"stamp": time, "frame_id": "lidar"}
    kind = "sensor_msgs/msg/PointCloud2"
    return message(
        "/points", kind, time, header=header, fields=described, data=list(data), **layout
    )


def _at_tick(start, tick, speed):
    """The messages of one tenth of a second."""
    time = start + tick * 100 * MS
    seconds = tick / 10
    header = {"stamp": time, "frame_id": "odom"}
    yaw = seconds / 10
    position = {"x": 10 * speed * math.sin(yaw), "y": 10 * speed * (1 - math.cos(yaw))}
    yield message("/tf", TF, time, transforms=[link(time, "odom", "base_link", position, yaw)])
    pose = {"pose": {"position": position, "orientation": heading(yaw)}}
    twist = {"twist": {"linear": {"x": speed * (1 - math.exp(-seconds / 4))}}}
    yield message("/odom", "nav_msgs/msg/Odometry", time, header=header, pose=pose, twist=twist)
    arm = {"name": ["shoulder", "elbow"], "position": [seconds / 10, -seconds / 20]}
    yield message("/joint_states", JOINTS, time, header=header, **arm)
    if tick % 5 == 0:
        yield message(
            "/joint_states", JOINTS, time, header=header, name=["gripper"], position=[seconds / 500]
        )
        yield message("/cmd_vel", "geometry_msgs/msg/Twist", time, linear={"x": speed})
    if tick % 10 == 0:
        yield message(
            "/tf", TF, time, transforms=[link(time, "map", "odom", {"x": 5 + seconds / 100})]
        )
    if tick % 50 == 0:
        statuses = [
            {
                "name": f"motor: {side}",
                "values": [{"key": "Temperature (C)", "value": f"{base + seconds / 2}"}],
            }
            for side, base in (("left", 40), ("right", 30))
        ]
        yield message(
            "/diagnostics",
            "diagnostic_msgs/msg/DiagnosticArray",
            time,
            header=header,
            status=statuses,
        )
        picture = {
            "header": header | {"frame_id": "camera"},
            "format": "jpeg",
            "data": list(jpeg(tick)),
        }
        yield message("/camera/compressed", "sensor_msgs/msg/CompressedImage", time, **picture)
        yield cloud(time, [[1, 0, seconds], [0, 2, seconds]])


def write_robot_bag(path, start=T0, speed=0.5):
    mounts = [
        link(0, "base_link", "lidar", {"x": 0.2, "z": 0.5}),
        link(0, "base_link", "camera", {"z": 1}),
    ]
    messages = [message("/tf_static", TF, start, transforms=mounts)]
    messages += [made for tick in range(201) for made in _at_tick(start, tick, speed)]
    return write_mcap(path, messages)


def write_fleet(folder):
    write_robot_bag(folder / "monday.mcap")
    write_robot_bag(folder / "tuesday.mcap", T0 + 86_400 * SECOND, speed=0.8)
