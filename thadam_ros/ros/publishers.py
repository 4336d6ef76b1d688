"""What the ROS graph says about a topic's publishers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rclpy.qos import DurabilityPolicy, ReliabilityPolicy


@dataclass(frozen=True)
class Publisher:
    """One publisher, and the QoS that it offers."""

    gid: bytes
    type_name: str
    node: str
    reliable: bool
    latched: bool


def publishers_of(node: Any, topic: str) -> list[Publisher]:
    """The publishers of a topic that have been discovered so far."""
    return [
        Publisher(
            gid=bytes(info.endpoint_gid),
            type_name=info.topic_type,
            node=f"{info.node_namespace.rstrip('/')}/{info.node_name}",
            reliable=info.qos_profile.reliability != ReliabilityPolicy.BEST_EFFORT,
            latched=info.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL,
        )
        for info in node.get_publishers_info_by_topic(topic, no_mangle=False)
    ]
