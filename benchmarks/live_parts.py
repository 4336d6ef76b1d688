"""Nodes for live.py: `take` drains the workload and stores nothing, `silent` only advertises."""

from __future__ import annotations

import sys
import time

import rclpy
from rclpy.signals import SignalHandlerOptions

from thadam_ros.ros.take import RawSubscription, message_class

TYPES = {
    "/imu": "sensor_msgs/msg/Imu",
    "/joint_states": "sensor_msgs/msg/JointState",
    "/robot_pose": "geometry_msgs/msg/PoseStamped",
    "/odom": "nav_msgs/msg/Odometry",
}

if __name__ == "__main__":
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node(sys.argv[1])
    if sys.argv[1] == "silent":
        for number in range(100):
            node.create_publisher(message_class(TYPES["/imu"]), f"/silent{number}", 10)
        time.sleep(3600)
    else:
        taps = [
            RawSubscription(node, t, message_class(kind), True, False, 4000)
            for t, kind in TYPES.items()
        ]
        while True:
            time.sleep(0.02)
            for tap in taps:
                tap.take()
