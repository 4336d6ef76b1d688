"""Thirty seconds of a robot on an errand. It passes two posts, and two of its goals are aborted."""

from __future__ import annotations

import math
from collections.abc import Iterator

from demo.circling_robot import TF, Values, heading, link
from demo.messages import SECOND, Message, message

RATE = 20
TICKS = 30 * RATE + 1
GOALS = "/navigate_to_pose/_action/status"
_POSTS = (3.0, 9.0)
"""How far along its way each stands, in metres."""
_POST_ASIDE = 0.3
_WALL = 2.0
_LAG = 1.0
_EXECUTING, _ABORTED = 2, 6
_GOAL_STATES = {1: [_EXECUTING], 15: [_ABORTED], 17: [_ABORTED, _EXECUTING], 25: [_ABORTED] * 2}
_LOG = {2: (20, "Following the path"), 15: (40, "No valid path"), 25: (40, "No valid path")}


def recording(start: int, speed: float, scan_rate: int = 10) -> Iterator[Message]:
    """All of its messages, when it is told to drive at `speed` metres a second."""
    yield message("/tf_static", TF, start, transforms=[link(0, "base_link", "laser", {"z": 0.3})])
    for tick in range(TICKS):
        time = start + tick * SECOND // RATE
        seconds = tick / RATE
        reached = speed * (1 - math.exp(-seconds / _LAG))
        way = speed * seconds - reached * _LAG
        yield from _motion(time, way, reached)
        if tick % (RATE // scan_rate) == 0:
            yield _scan(time, way)
        if tick % RATE == 0:
            yield message("/cmd_vel", "geometry_msgs/msg/Twist", time, linear={"x": speed})
            yield from _each_second(time, tick // RATE, way, reached)


def _motion(time: int, way: float, speed: float) -> Iterator[Message]:
    header = {"stamp": time, "frame_id": "odom"}
    pose = {"pose": {"position": {"x": way}, "orientation": heading(0)}}
    twist = {"twist": {"linear": {"x": speed}}}
    yield message("/odom", "nav_msgs/msg/Odometry", time, header=header, pose=pose, twist=twist)
    yield message("/tf", TF, time, transforms=[link(time, "odom", "base_link", {"x": way})])


def _scan(time: int, way: float) -> Message:
    """Its three beams look right, ahead and left. The left one sees what is nearest."""
    nearest = min(_WALL, *(math.hypot(way - post, _POST_ASIDE) for post in _POSTS))
    beams: Values = {"angle_min": -math.pi / 2, "angle_increment": math.pi / 2, "range_max": 10}
    beams |= {"header": {"stamp": time, "frame_id": "laser"}, "ranges": [_WALL, math.inf, nearest]}
    return message("/scan", "sensor_msgs/msg/LaserScan", time, **beams)


def _each_second(time: int, second: int, way: float, speed: float) -> Iterator[Message]:
    header = {"stamp": time}
    power: Values = {"voltage": 25 - second / 50, "current": 1 + 6 * speed, "percentage": 0.8}
    yield message("/battery", "sensor_msgs/msg/BatteryState", time, header=header, **power)
    place: Values = {"latitude": 48.1, "longitude": 11.6 + way / 74_400, "altitude": 520}
    yield message("/fix", "sensor_msgs/msg/NavSatFix", time, header=header, **place)
    statuses = [{"name": "lidar"}, {"name": "motor", "level": 2 * (12 <= second < 16)}]
    kind = "diagnostic_msgs/msg/DiagnosticArray"
    yield message("/diagnostics", kind, time, header=header, status=statuses)
    if second in _GOAL_STATES:
        goals = [
            {"goal_info": {"goal_id": {"uuid": [0xA0 + number] * 16}}, "status": state}
            for number, state in enumerate(_GOAL_STATES[second], 1)
        ]
        yield message(GOALS, "action_msgs/msg/GoalStatusArray", time, status_list=goals)
    if second in _LOG:
        line: Values = dict(zip(("level", "msg"), _LOG[second], strict=True))
        yield message("/rosout", "rcl_interfaces/msg/Log", time, stamp=time, name="planner", **line)
