"""Noticing publishers that the node has discovered, and whose messages cannot reach it.

Fast DDS discovers over the network, and then sends to those on the same host through /dev/shm. If
the node has another /dev/shm, or may not open their files there, nothing arrives. That includes the
message in which each ROS process names its nodes, so even an idle publisher gives it away.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence

from thadam_ros.engine.watch.selection import LOG_TOPIC
from thadam_ros.ros.publishers import Publisher

_UNNAMED = "_NODE_NAME_UNKNOWN_"
_FAST_DDS = b"\x01\x0f"
_HOST_BYTES = 4
_PARTICIPANT_BYTES = 12
"""A GID begins with its vendor and its host, and then its process."""
_NAMING_SECONDS = 10
_TOPICS_SHOWN = 3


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
