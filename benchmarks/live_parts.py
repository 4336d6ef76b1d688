"""Nodes for live.py: `take` drains the workload and stores nothing, `silent` only advertises."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping

import rclpy
from common import LIVE_TYPES, keep_to_loopback
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from thadam_ros.ros.take import RawSubscription, message_class


def take(node: Node, types: Mapping[str, str] = LIVE_TYPES) -> None:
    subscriptions = [
        RawSubscription(node, topic, message_class(kind), reliable=True, latched=False, depth=4000)
        for topic, kind in types.items()
    ]
    while True:
        time.sleep(0.02)
        for subscription in subscriptions:
            subscription.take()


def take_robot(node: Node) -> None:
    take(node, {f"/part{n}{topic}": kind for n in range(10) for topic, kind in LIVE_TYPES.items()})


def silent(node: Node) -> None:
    for number in range(100):
        node.create_publisher(message_class(LIVE_TYPES["/imu"]), f"/silent{number}", 10)
    time.sleep(3600)


if __name__ == "__main__":
    name = sys.argv[1]
    part = {"take": take, "take_robot": take_robot, "silent": silent}[name]
    keep_to_loopback()
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    part(rclpy.create_node(name))
