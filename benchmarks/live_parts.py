"""Nodes for live.py: `take` drains the workload and stores nothing, `silent` only advertises."""

from __future__ import annotations

import sys
import time

import rclpy
from common import LIVE_TYPES, keep_to_loopback
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from thadam_ros.ros.take import RawSubscription, message_class


def take(node: Node) -> None:
    subscriptions = [
        RawSubscription(node, topic, message_class(kind), reliable=True, latched=False, depth=4000)
        for topic, kind in LIVE_TYPES.items()
    ]
    while True:
        time.sleep(0.02)
        for subscription in subscriptions:
            subscription.take()


def silent(node: Node) -> None:
    for number in range(100):
        node.create_publisher(message_class(LIVE_TYPES["/imu"]), f"/silent{number}", 10)
    time.sleep(3600)


if __name__ == "__main__":
    name = sys.argv[1]
    part = {"take": take, "silent": silent}[name]
    keep_to_loopback()
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    part(rclpy.create_node(name))
