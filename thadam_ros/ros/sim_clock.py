"""ROS time under `use_sim_time`, from /clock drained raw like any other topic."""

from __future__ import annotations

import struct
from bisect import bisect_right
from typing import Any

from thadam_ros.model.times import SECOND
from thadam_ros.ros.take import RawSubscription, message_class
from thadam_ros.ros.topic import MAX_DEPTH
from thadam_ros.wal.wal_file import Entry


class SimClock:
    """As everywhere in ROS, the time is 0 until the first /clock message."""

    def __init__(self, node: Any) -> None:
        # rclpy's own subscription costs half a core at 1 kHz, and nothing here reads its clock.
        for subscription in list(node.subscriptions):
            if subscription.msg_type.__name__ == "Clock":
                node.destroy_subscription(subscription)
        kind = message_class("rosgraph_msgs/msg/Clock")
        self._subscription = RawSubscription(node, "/clock", kind, False, False, MAX_DEPTH)
        self._heard, self._times = [0], [0]

    @property
    def now(self) -> int:
        return self._times[-1]

    def restamp(self, entries: list[Entry]) -> list[Entry]:
        """Give each entry the last /clock value that was received before it."""
        stale = len(self._heard) - 1
        for payload, info in self._subscription.take():
            if len(payload) >= 12:
                seconds, rest = struct.unpack_from("<iI" if payload[1] else ">iI", payload, 4)
                self._heard.append(info["received_timestamp"])
                self._times.append(max(seconds * SECOND + rest, 0))
        heard, times = self._heard, self._times
        stamped = [(times[max(bisect_right(heard, e[0]) - 1, 0)], *e[1:]) for e in entries]
        del heard[:stale], times[:stale]
        return stamped
