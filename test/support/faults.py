"""Forty seconds of a healthy robot with jitter, into which faults can be planted."""

import math
import random

from demo.circling_robot import link
from support import SECOND, T0
from support.bags import JOINTS, STRING, TF, message, write_mcap

SECONDS = 40
IMU = "sensor_msgs/msg/Imu"
FAULTS = {
    "early_end": "/imu",
    "rate_drop": "/mag",
    "gap": "/pressure",
    "late_start": "/temperature",
    "not_finite": "/imu2",
    "stamp_frozen": "/joint_states",
    "pose_jump": "/odom",
    "stamp_backwards": "/odom",
    "tf_gap": "/tf",
    "tf_two_parents": "/tf",
    "log_error": "/rosout",
    "diagnostic_error": "/diagnostics",
}
"""Each fault that can be planted, and its topic."""


def robot_messages(seed=0, start=T0, **faults):
    """`faults` gives the second at which each begins."""
    rng = random.Random(seed)
    at = dict.fromkeys(FAULTS, math.inf) | faults
    made = []

    def ticks(hertz, first=0, last=SECONDS):
        return [first + i / hertz for i in range(int((last - first) * hertz))]

    def stamp(t):
        return start + int(t * SECOND)

    def send(topic, kind, t, **values):
        made.append(message(topic, kind, stamp(t + rng.uniform(0.001, 0.005)), **values))

    def sense(topic, kind, t, stamped=None, **values):
        header = {"stamp": stamp(t if stamped is None else stamped), "frame_id": "base_link"}
        send(topic, kind, t, header=header, **values)

    for i, t in enumerate(ticks(25)):
        if t < at["early_end"]:
            sense("/imu", IMU, t)
        if t < at["rate_drop"] or i % 3 == 0:
            sense("/mag", "sensor_msgs/msg/MagneticField", t)
    for t in ticks(10):
        if not at["gap"] < t < at["gap"] + 3:
            sense("/pressure", "sensor_msgs/msg/FluidPressure", t)
        if t >= faults.get("late_start", 0):
            sense("/temperature", "sensor_msgs/msg/Temperature", t)
        sense("/imu2", IMU, t, linear_acceleration={"z": math.nan if t > at["not_finite"] else 9.8})
        arm = {"name": ["shoulder", "elbow"], "position": [math.sin(t), math.cos(t)]}
        sense("/joint_states", JOINTS, t, min(t, at["stamp_frozen"]), **arm)
        place = {"x": 5 * math.sin(t / 7) + 50 * (t > at["pose_jump"]), "y": 3 * math.sin(t / 4)}
        pose = {"pose": {"position": place, "orientation": {"w": 1}}}
        back = 5 * (t > at["stamp_backwards"])
        sense("/odom", "nav_msgs/msg/Odometry", t, t - back, pose=pose)
        send("/tf", TF, t, transforms=[link(stamp(t), "odom", "base_link", place)])
        if not at["tf_gap"] < t < at["tf_gap"] + 6:
            send("/tf", TF, t, transforms=[link(stamp(t), "map", "odom", {})])
        if t > at["tf_two_parents"]:
            send("/tf", TF, t, transforms=[link(stamp(t), "map", "lidar", {})])
    for t in ticks(1):
        level = 2 * (t >= at["diagnostic_error"])
        status = [{"name": "motor", "level": level, "message": "hot" if level else "fine"}]
        sense("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray", t, status=status)
        charge = {"voltage": 25 - t / 20, "percentage": 0.9 - t / 400}
        sense(
            "/battery",
            "sensor_msgs/msg/BatteryState",
            t,
            current=math.nan if t % 2 else 1,
            **charge,
        )
        fix = {"latitude": 48 + t / 1e5, "longitude": 11 + math.sin(t / 9) / 1e4}
        lost = {"latitude": math.nan, "longitude": math.nan, "status": {"status": -1}}
        sense("/fix", "sensor_msgs/msg/NavSatFix", t, **(lost if 20 < t < 24 else fix))
        sense("/sonar", "sensor_msgs/msg/Range", t, range=math.inf if t % 3 else 1.0)
    for burst in (3, 14, 27):
        for t in ticks(20, burst, burst + 4):
            send("/cmd_vel", "geometry_msgs/msg/Twist", t, linear={"x": 0.5})
            send("/gripper/width", "std_msgs/msg/Float64", t, data=0.1)
    log = "rcl_interfaces/msg/Log"
    send("/rosout", log, 1, stamp=stamp(1), level=30, name="driver", msg="warming up")
    if "log_error" in faults:
        t = at["log_error"]
        send("/rosout", log, t, stamp=stamp(t), level=50, name="driver", msg="motor overheat")
    send("/tf_static", TF, 0, transforms=[link(0, "base_link", "lidar", {"z": 0.5})])
    send("/robot_description", STRING, 0, data="<robot/>")
    return sorted(made, key=lambda own: own.time)


def write_robot(path, seed=0, start=T0, **faults):
    return write_mcap(path, robot_messages(seed, start, **faults))
