"""What the ROS graph says about a topic's publishers."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from thadam_ros.model.times import DAY

_RIHS01 = 1


@dataclass(frozen=True)
class Publisher:
    """One publisher, and the QoS that it offers."""

    gid: bytes
    type_name: str
    node: str
    reliable: bool
    latched: bool
    lifespan: int
    """The nanoseconds after which its messages expire, or 0 if they never do."""
    type_hash: bytes | None
    """Of its definition of the type. Humble has none."""


def publishers_of(node: Any, topic: str) -> list[Publisher]:
    """The publishers of a topic that have been discovered so far."""
    return [
        Publisher(
            gid=bytes(info.endpoint_gid),
            type_name=info.topic_type,
            node=f"{info.node_namespace.rstrip('/')}/{info.node_name}",
            reliable=info.qos_profile.reliability != ReliabilityPolicy.BEST_EFFORT,
            latched=info.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL,
            lifespan=_finite(info.qos_profile.lifespan.nanoseconds),
            type_hash=_type_hash(info),
        )
        for info in node.get_publishers_info_by_topic(topic, no_mangle=False)
    ]


def _finite(nanoseconds: int) -> int:
    return nanoseconds if nanoseconds < DAY else 0


def _type_hash(info: Any) -> bytes | None:
    type_hash = getattr(info, "topic_type_hash", None)
    return bytes(type_hash.value) if type_hash and type_hash.version == _RIHS01 else None


def installed_type_hash(type_name: str) -> bytes | None:
    """The hash that was built along with the installed definition of a type, from Iron on."""
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            described = json.loads(Path(prefix, "share", f"{type_name}.json").read_bytes())
            hashes = {
                entry["type_name"]: entry["hash_string"] for entry in described["type_hashes"]
            }
            return bytes.fromhex(hashes[type_name].removeprefix("RIHS01_"))
    return None
