"""Capturing one topic: subscriptions that follow its publishers, and what was lost on the way."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

from thadam_ros.config.sources import Qos
from thadam_ros.generate.proposals import is_bulky
from thadam_ros.model.batch import Channel
from thadam_ros.model.topic_counts import TopicCount
from thadam_ros.model.warnings import Warnings
from thadam_ros.ros.publishers import Publisher, publishers_of
from thadam_ros.ros.repeats import Repeats
from thadam_ros.ros.take import RawSubscription, Taken, message_class
from thadam_ros.wal.received import Received, Stream

log = logging.getLogger(__name__)

MAX_DEPTH = 4000
"""Past 5,000 Fast DDS stops queueing and loses the newest messages, not the oldest."""
MIN_DEPTH = 8
BULKY_DEPTH = 32
QUEUE_BYTES = 64 * 2**20
_OVERLAP_SECONDS = 2.0
_FILLED = "its queue filled, so messages may have been lost; see its qos depth"
_TOO_STRICT = "its qos override asks for more than a publisher offers, so that one is not heard"


class _Profile(NamedTuple):
    """The QoS of one subscription."""

    reliable: bool
    latched: bool
    depth: int


class TopicCapture:
    """Takes one topic's messages, each once.

    There is one subscription for each QoS profile on offer, so each publisher gets its best.
    """

    def __init__(self, node: Any, channel: Channel, qos: Qos, count: TopicCount) -> None:
        self.stream = Stream(channel)
        self.empty_drains = 0
        """How many drains in a row have found nothing."""
        self.silent_since: float | None = time.monotonic()
        """When it began, until its first message."""
        self._node = node
        self._qos = qos
        self._count = count
        self._message_class = message_class(channel.type_name)
        self._depth = qos.depth or (BULKY_DEPTH if is_bulky(channel.type_name) else MAX_DEPTH)
        self._subscriptions: dict[_Profile, RawSubscription] = {}
        self._unwanted_since: dict[_Profile, float] = {}
        self._publishers: list[Publisher] = []
        self._repeats = Repeats()
        self._last_numbers: dict[bytes | None, int] = {}
        self._warned = Warnings()
        self._lock = threading.RLock()

    def follow(self, publishers: list[Publisher]) -> None:
        """Subscribe to suit these publishers. With none, wait as we are for their return."""
        type_name = self.stream.channel.type_name
        if matching := [p for p in publishers if p.type_name == type_name]:
            with self._lock:
                self._subscribe(matching)

    def _subscribe(self, publishers: list[Publisher]) -> None:
        gids = {publisher.gid for publisher in publishers}
        if gids != {publisher.gid for publisher in self._publishers}:
            self._last_numbers = {gid: n for gid, n in self._last_numbers.items() if gid in gids}
        self._publishers = publishers
        wanted = set(map(self._profile_for, publishers))
        for profile in wanted - set(self._subscriptions):
            self._subscriptions[profile] = RawSubscription(
                self._node, self.stream.channel.topic, self._message_class, *profile
            )
        if len(self._subscriptions) > 1:
            self._repeats.start_dropping()
        self.stream.latched = any(profile.latched for profile in wanted)
        now = time.monotonic()
        self._unwanted_since = {
            profile: self._unwanted_since.get(profile, now)
            for profile in self._subscriptions
            if profile not in wanted
        }

    def _profile_for(self, publisher: Publisher) -> _Profile:
        qos = self._qos
        reliable = qos.reliability == "reliable" if qos.reliability else publisher.reliable
        latched = qos.durability == "transient_local" if qos.durability else publisher.latched
        if (reliable and not publisher.reliable) or (latched and not publisher.latched):
            self._warn(_TOO_STRICT)
        return _Profile(reliable, latched, self._depth)

    def drain(self) -> Received | None:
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
            return self._received(taken) if taken else None

    def _received(self, taken: list[Taken]) -> Received | None:
        self.silent_since = None
        if len(self._subscriptions) > 1:
            taken.sort(key=lambda item: item[1]["received_timestamp"])
        taken = self._repeats.without_repeats(taken)
        if not taken:
            return None
        payloads, infos = zip(*taken, strict=True)
        now = time.time_ns()
        numbers = [info.get("publication_sequence_number") or 0 for info in infos]
        gaps = self._gaps(numbers, infos)
        self._fit_depth(max(map(len, payloads)))
        return Received(
            stream=[self.stream] * len(taken),
            payload=payloads,
            log_time=[info["received_timestamp"] or now for info in infos],
            publish_time=[max(info["source_timestamp"], 0) for info in infos],
            sequence=numbers,
            after_gap=gaps or [False] * len(taken),
        )

    def _gaps(self, numbers: list[int], infos: Sequence[dict[str, Any]]) -> list[bool] | None:
        """Which messages follow a proven loss.

        Sequence numbers are each publisher's own, so they prove nothing unless the middleware
        names the publisher or there is only one. Two subscriptions may deliver out of order.
        """
        named = infos[0].get("publisher_gid") is not None
        alone = len(self._publishers) == 1
        last = self._last_numbers
        if not numbers[0] or len(self._subscriptions) > 1 or not (named or alone):
            self._count.loss_unknown += 1
            last.clear()
            return None
        gids = [bytes(info["publisher_gid"]["data"]) for info in infos] if named else repeat(None)
        missing = []
        for gid, number in zip(gids, numbers, strict=False):
            missing.append(number - last.get(gid, number - 1) - 1)
            last[gid] = number
        if not any(missing):
            return None
        if not named and (self._publishers_changed() or min(missing) < 0):
            self._count.loss_unknown += 1
            return None
        self._count.lost += sum(count for count in missing if count > 0)
        return [count > 0 for count in missing]

    def _publishers_changed(self) -> bool:
        before = {publisher.gid for publisher in self._publishers}
        current = publishers_of(self._node, self.stream.channel.topic)
        self.follow(current)
        return {publisher.gid for publisher in current} != before

    def _fit_depth(self, size: int) -> None:
        """The middleware keeps for good the memory of a queue that once filled."""
        if not self._qos.depth and self._depth > MIN_DEPTH and size * self._depth > 2 * QUEUE_BYTES:
            self._depth = max(QUEUE_BYTES // size, MIN_DEPTH)
            self.follow(self._publishers)

    def _retire(self) -> None:
        """Called just after a take, so that what is closed is empty."""
        for profile, since in list(self._unwanted_since.items()):
            if time.monotonic() - since > _OVERLAP_SECONDS:
                self._subscriptions.pop(profile).close()
                del self._unwanted_since[profile]

    def _warn(self, what: str) -> None:
        self._warned(f"{self.stream.channel.topic}: {what}")

    def close(self) -> Received | None:
        """Unsubscribe, and return the messages that were still waiting."""
        with self._lock:
            last = self.drain()
            for subscription in self._subscriptions.values():
                subscription.close()
            self._subscriptions.clear()
            self._unwanted_since.clear()
        return last
