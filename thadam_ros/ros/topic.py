"""Capturing one topic: subscriptions that follow its publishers, and what was lost on the way."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from thadam_ros.config.sources import Qos
from thadam_ros.engine.live.topic_counts import TopicCount
from thadam_ros.generate.proposals import is_bulky
from thadam_ros.model.batch import Channel
from thadam_ros.ros.repeats import Repeats
from thadam_ros.ros.take import RawSubscription, Taken, message_class
from thadam_ros.wal.wal_file import Entry, Stream

log = logging.getLogger(__name__)

MAX_DEPTH = 4000
"""Past 5,000 Fast DDS stops queueing and loses the newest messages, not the oldest."""
MIN_DEPTH, BULKY_DEPTH = 8, 32
QUEUE_BYTES = 64 * 2**20
_OVERLAP_SECONDS = 2.0
_FILLED = "its queue filled, so messages may have been lost; see its qos depth"


@dataclass(frozen=True)
class Publisher:
    gid: bytes
    type_name: str
    node: str
    reliable: bool
    latched: bool


def publishers_of(node: Any, topic: str) -> list[Publisher]:
    return [
        Publisher(
            bytes(info.endpoint_gid),
            info.topic_type,
            f"{info.node_namespace.rstrip('/')}/{info.node_name}",
            info.qos_profile.reliability != ReliabilityPolicy.BEST_EFFORT,
            info.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL,
        )
        for info in node.get_publishers_info_by_topic(topic, no_mangle=False)
    ]


class _Class(NamedTuple):
    reliable: bool
    latched: bool
    depth: int


class TopicCapture:
    """There is one subscription for each QoS class on offer, so each publisher gets its best."""

    def __init__(self, node: Any, channel: Channel, qos: Qos, count: TopicCount) -> None:
        self.stream = Stream(channel)
        self._node, self._qos, self._count = node, qos, count
        self._kind = message_class(channel.type_name)
        self._depth = qos.depth or (BULKY_DEPTH if is_bulky(channel.type_name) else MAX_DEPTH)
        self._subscriptions: dict[_Class, RawSubscription] = {}
        self._unwanted_since: dict[_Class, float] = {}
        self._publishers: list[Publisher] = []
        self._repeats = Repeats()
        self._last: dict[bytes | None, int] = {}
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self.empty_drains = 0
        self.silent_since: float | None = time.monotonic()
        """When it began, until its first message."""

    def follow(self, publishers: list[Publisher]) -> None:
        """Subscribe to suit these publishers. With none, wait as we are for their return."""
        if own := [p for p in publishers if p.type_name == self.stream.channel.type_name]:
            with self._lock:
                self._subscribe(own)

    def _subscribe(self, own: list[Publisher]) -> None:
        if (gids := {p.gid for p in own}) != {p.gid for p in self._publishers}:
            self._last = {gid: number for gid, number in self._last.items() if gid in gids}
        self._publishers = own
        wanted = set(map(self._class_for, own))
        for key in wanted - set(self._subscriptions):
            topic = self.stream.channel.topic
            self._subscriptions[key] = RawSubscription(self._node, topic, self._kind, *key)
        if len(self._subscriptions) > 1:
            self._repeats.expect()
        self.stream.latched = any(key.latched for key in wanted)
        now = time.monotonic()
        self._unwanted_since = {
            key: self._unwanted_since.get(key, now)
            for key in self._subscriptions
            if key not in wanted
        }

    def _class_for(self, publisher: Publisher) -> _Class:
        reliable = (
            self._qos.reliability == "reliable" if self._qos.reliability else publisher.reliable
        )
        latched = (
            self._qos.durability == "transient_local" if self._qos.durability else publisher.latched
        )
        if reliable > publisher.reliable or latched > publisher.latched:
            self._warn(
                "its qos override asks for more than a publisher offers, so that one is not heard"
            )
        return _Class(reliable, latched, self._depth)

    def drain(self) -> list[Entry]:
        """The messages that are waiting, in the order received, with wall-clock log times."""
        with self._lock:
            taken: list[Taken] = []
            for subscription in self._subscriptions.values():
                if part := subscription.take():
                    taken += part
                    if len(part) == subscription.depth > 1:
                        self._warn(_FILLED)
            if self._unwanted_since:
                self._retire()
            self.empty_drains = 0 if taken else self.empty_drains + 1
            return self._entries(taken) if taken else []

    def _entries(self, taken: list[Taken]) -> list[Entry]:
        self.silent_since = None
        if len(self._subscriptions) > 1:
            taken.sort(key=lambda item: item[1]["received_timestamp"])
        if not (taken := self._repeats.fresh(taken)):
            return []
        payloads, infos = zip(*taken, strict=True)
        now = time.time_ns()
        received = [info["received_timestamp"] or now for info in infos]
        sent = [max(info["source_timestamp"], 0) for info in infos]
        numbers = [info.get("publication_sequence_number") or 0 for info in infos]
        gaps = self._gaps(numbers, infos)
        self._fit_depth(max(map(len, payloads)))
        return list(
            zip(
                received,
                sent,
                numbers,
                payloads,
                repeat(self.stream),
                gaps or repeat(False),
                strict=False,
            )
        )

    def _gaps(self, numbers: list[int], infos: tuple[dict[str, Any], ...]) -> list[bool] | None:
        """Which messages follow a proven loss.

        Sequence numbers are each publisher's own, so they prove nothing unless the middleware
        names the publisher or there is only one. Two subscriptions may deliver out of order.
        """
        named = infos[0].get("publisher_gid") is not None
        alone = len(self._publishers) == 1
        if not numbers[0] or len(self._subscriptions) > 1 or not (named or alone):
            self._count.blind += len(numbers)
            self._last.clear()
            return None
        gids = [bytes(info["publisher_gid"]["data"]) for info in infos] if named else repeat(None)
        last, missing = self._last, []
        for gid, number in zip(gids, numbers, strict=False):
            missing.append(number - last.get(gid, number - 1) - 1)
            last[gid] = number
        if not any(missing):
            return None
        if not named:
            before = {p.gid for p in self._publishers}
            current = publishers_of(self._node, self.stream.channel.topic)
            self.follow(current)
            if min(missing) < 0 or {p.gid for p in current} != before:
                self._count.blind += len(numbers)
                return None
        self._count.lost += sum(count for count in missing if count > 0)
        return [count > 0 for count in missing]

    def _fit_depth(self, size: int) -> None:
        """The middleware keeps for good the memory of a queue that once filled."""
        if not self._qos.depth and self._depth > MIN_DEPTH and size * self._depth > 2 * QUEUE_BYTES:
            self._depth = max(QUEUE_BYTES // size, MIN_DEPTH)
            self.follow(self._publishers)

    def _retire(self) -> None:
        """Called just after a take, so that what is closed is empty."""
        for key, since in list(self._unwanted_since.items()):
            if time.monotonic() - since > _OVERLAP_SECONDS:
                self._subscriptions.pop(key).close()
                del self._unwanted_since[key]

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning("%s: %s", self.stream.channel.topic, what)

    def close(self) -> list[Entry]:
        """Returns the messages that were still waiting."""
        with self._lock:
            last = self.drain()
            while self._subscriptions:
                self._subscriptions.popitem()[1].close()
        return last
