"""A topic's publishers: who they are, which have another definition, and which are out of reach.

Fast DDS discovers over the network, and then sends to those on the same host through /dev/shm. If
the node has another /dev/shm, or may not open their files there, nothing arrives. That includes the
message in which each ROS process names its nodes, so even an idle publisher gives it away.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from thadam_ros.config.topics import LOG_TOPIC
from thadam_ros.model.recent import remember
from thadam_ros.model.times import DAY

_RIHS01 = 1
_UNNAMED = "_NODE_NAME_UNKNOWN_"
_FAST_DDS = b"\x01\x0f"
_HOST_BYTES = 4
_PARTICIPANT_BYTES = 12
"""A GID begins with its vendor and its host, and then its process."""
_NAMING_SECONDS = 10
_TOPICS_SHOWN = 3
_MAX_PUBLISHERS = 1000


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


class Reach:
    """Follows the publishers on the host of the one whose GID is `own`."""

    def __init__(self, own: bytes) -> None:
        self._host = own[:_HOST_BYTES] if own.startswith(_FAST_DDS) else None
        self._unnamed_since: dict[bytes, float] = {}

    def problem(
        self, publishers: Mapping[str, Sequence[Publisher]], heard: Collection[str]
    ) -> str | None:
        """What is out of reach, given each topic's publishers and the topics that were `heard`."""
        topics: dict[bytes, set[str]] = {}
        proven = set()
        for topic, own in publishers.items():
            unnamed = {p.gid[:_PARTICIPANT_BYTES] for p in own if self._is_unnamed_neighbour(p)}
            for participant in unnamed:
                topics.setdefault(participant, set()).add(topic)
            # A program that uses DDS without ROS has no name either, but it can be heard.
            if (
                unnamed
                and topic in heard
                and topic != LOG_TOPIC
                and all(map(self._is_unnamed_neighbour, own))
            ):
                proven |= unnamed
        now = time.monotonic()
        self._unnamed_since = {
            own: self._unnamed_since.get(own, now) for own in topics.keys() - proven
        }
        cut_off = [own for own, at in self._unnamed_since.items() if now - at > _NAMING_SECONDS]
        names = sorted({topic for participant in cut_off for topic in topics[participant]})
        if not names:
            return None
        listed = ", ".join(names[:_TOPICS_SHOWN]) + (" and more" if names[_TOPICS_SHOWN:] else "")
        return (
            f"publishers of {listed} are on this host, but their shared memory is out of reach; "
            "share /dev/shm with them (docker run --ipc=host) and run as their "
            "user [ros.unreachable]"
        )

    def _is_unnamed_neighbour(self, publisher: Publisher) -> bool:
        return publisher.gid[:_HOST_BYTES] == self._host and publisher.node.endswith(_UNNAMED)


def publisher_of(info: Mapping[str, Any]) -> bytes | None:
    """The GID of a message's publisher, if the middleware names it. It does from Kilted on."""
    gid = info.get("publisher_gid")
    return None if gid is None else bytes(gid["data"])


class Mismatches:
    """Follows one topic. DDS matches types by name alone, so such a publisher gets through."""

    def __init__(self, type_hash: bytes | None) -> None:
        """`type_hash` is that of our own definition, if it is known."""
        self.is_present = False
        """Whether such a publisher is in the graph."""
        self._type_hash = type_hash
        self._may_be_queued = False
        self._differs: dict[bytes, bool | None] = {}
        """By GID, also of publishers that have left. It is None for one that the graph lacked."""

    def follow(self, publishers: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Learn the GID and the type hash of each publisher that there is now."""
        ours = self._type_hash
        differs = {gid: bool(ours and theirs and theirs != ours) for gid, theirs in publishers}
        remember(self._differs, differs.items(), _MAX_PUBLISHERS)
        self.is_present = any(differs.values())
        self._may_be_queued |= self.is_present

    def meets_strangers(self, infos: Sequence[Mapping[str, Any]]) -> bool:
        """Whether some of these messages name a publisher for the first time."""
        if not (self._type_hash and publisher_of(infos[0])):
            return False
        new = {gid for gid in map(publisher_of, infos) if gid and gid not in self._differs}
        remember(self._differs, dict.fromkeys(new).items(), _MAX_PUBLISHERS)
        return bool(new)

    def judge(self, infos: Sequence[Mapping[str, Any]]) -> list[bool] | None:
        """Which messages are, or may be, from such a publisher. None stands for none of them."""
        if not (self._may_be_queued or any(self._differs.values())):
            return None
        known = (self._differs.get(publisher_of(info) or b"") for info in infos)
        return [self._may_be_queued if differs is None else differs for differs in known]

    def end_drain(self) -> None:
        """Learn that the queue has been emptied."""
        self._may_be_queued = self.is_present
