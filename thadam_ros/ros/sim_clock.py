"""ROS time under `use_sim_time`, from /clock drained raw like any other topic."""

from __future__ import annotations

import struct
from bisect import bisect_right
from dataclasses import replace
from typing import Any

from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.ros.depth import MAX_DEPTH
from thadam_ros.ros.take import RawSubscription, message_class
from thadam_ros.wal.received import Received

_CLOCK_BYTES = 12


class SimClock:
    """Follows /clock. As everywhere in ROS, the time is 0 until its first message."""

    def __init__(self, node: Any) -> None:
        # rclpy's own subscription costs half a core at 1 kHz, and nothing here reads its clock.
        for subscription in list(node.subscriptions):
            if subscription.msg_type.__name__ == "Clock":
                node.destroy_subscription(subscription)
        kind = message_class("rosgraph_msgs/msg/Clock")
        self._subscription = RawSubscription(node, CLOCK_TOPIC, kind, False, False, MAX_DEPTH)
        self._heard_at = [0]
        """When each recent /clock message was received, on the wall clock."""
        self._times = [0]

    @property
    def now(self) -> int:
        """The last value of /clock."""
        return self._times[-1]

    def restamp(self, messages: Received) -> Received:
        """Give each message the last /clock value that was received before it."""
        stale = len(self._heard_at) - 1
        for payload, info in self._subscription.take():
            if len(payload) >= _CLOCK_BYTES:
                is_little_endian = payload[1]
                seconds, rest = struct.unpack_from("<iI" if is_little_endian else ">iI", payload, 4)
                self._heard_at.append(info["received_timestamp"])
                self._times.append(max(seconds * SECOND + rest, 0))
        ticks = [max(bisect_right(self._heard_at, at) - 1, 0) for at in messages.log_time]
        stamped = replace(messages, log_time=[self._times[tick] for tick in ticks])
        del self._heard_at[:stale]
        del self._times[:stale]
        return stamped
