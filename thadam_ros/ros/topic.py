"""Capturing one topic: subscriptions that follow its publishers, and what was lost on the way."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import replace
from typing import Any, NamedTuple

from thadam_ros.config.sources import Qos
from thadam_ros.generate.proposals import is_bulky
from thadam_ros.model.batch import Channel
from thadam_ros.model.times import SECOND
from thadam_ros.model.topic_counts import TopicCount
from thadam_ros.model.warnings import Warnings
from thadam_ros.ros.depth import MIN_DEPTH, QueueDepth
from thadam_ros.ros.losses import LossCounter
from thadam_ros.ros.publishers import Publisher, publishers_of
from thadam_ros.ros.repeats import Repeats
from thadam_ros.ros.take import RawSubscription, Taken, message_class
from thadam_ros.wal.received import Received, Route, Stream

log = logging.getLogger(__name__)

QUIET_DRAINS = 10
_FEW_MESSAGES = 4
_OVERLAP_SECONDS = 2.0
_SHORT_LIFESPAN = SECOND // 4
_LOST = "some messages were lost on the way here; see lost upstream in `thadam inspect`"
_EXPIRES = "its messages have a short lifespan, and any that expire before a drain are lost unseen"
_MISMATCHED = (
    "a publisher was built with another definition of the type, so its messages are quarantined; "
    "source the same build and restart the node [decode.definition_mismatch]"
)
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

    def __init__(
        self, node: Any, channel: Channel, type_hash: bytes | None, qos: Qos, count: TopicCount
    ) -> None:
        """`type_hash` is that of the channel's definition, if it is known."""
        self.stream = Stream(channel)
        self.calm_drains = 0
        """How many drains in a row have found so little that half as many would have done."""
        self.silent_since: float | None = time.monotonic()
        """When it began, until its first message."""
        self.lifespan = 0
        """If its messages expire too soon for the usual drains, their nanoseconds of life."""
        self._mismatched_stream = Stream(replace(channel, is_mismatched=True))
        self._type_hash = type_hash
        self._is_mismatched = False
        self._has_met_mismatch = False
        """Whether a publisher of another definition may have left messages in the queue."""
        self._empty_drains = 0
        self._node = node
        self._qos = qos
        self._losses = LossCounter(count)
        self._message_class = message_class(channel.type_name)
        self._depth = QueueDepth(qos.depth, is_bulky(channel.type_name))
        self._subscriptions: dict[_Profile, RawSubscription] = {}
        self._unwanted_since: dict[_Profile, float] = {}
        self._publishers: list[Publisher] = []
        self._repeats = Repeats()
        self._warned = Warnings()
        self._lock = threading.RLock()

    def configure(self, channel: Channel, qos: Qos, route: Route) -> None:
        """Go on with these settings. Subscriptions that they replace overlap with the new ones."""
        with self._lock:
            if channel != self.stream.channel:
                self.stream = Stream(channel, self.stream.latched)
                self._mismatched_stream = Stream(replace(channel, is_mismatched=True))
            self.stream.route = route
            self._mismatched_stream.route = route
            if qos != self._qos:
                self._qos = qos
                self._depth = QueueDepth(qos.depth, is_bulky(channel.type_name))
            if self._publishers:
                self._subscribe(self._publishers)

    def follow(self, publishers: list[Publisher]) -> None:
        """Subscribe to suit these publishers. With none, wait as we are for their return."""
        type_name = self.stream.channel.type_name
        matching = [p for p in publishers if p.type_name == type_name]
        with self._lock:
            self._losses.follow(matching)
            if matching:
                self._compare_definitions(matching)
                self._subscribe(matching)

    def _compare_definitions(self, publishers: list[Publisher]) -> None:
        """DDS matches types by name alone, and does not say which publisher a message is from."""
        theirs = {publisher.type_hash for publisher in publishers} - {None}
        self._is_mismatched = bool(self._type_hash and theirs - {self._type_hash})
        if self._is_mismatched:
            self._has_met_mismatch = True
            self._warn(_MISMATCHED)

    def _subscribe(self, publishers: list[Publisher]) -> None:
        self._publishers = publishers
        short = [p.lifespan for p in publishers if 0 < p.lifespan <= _SHORT_LIFESPAN]
        self.lifespan = min(short, default=0)
        if short:
            self._warn(_EXPIRES)
        wanted = set(map(self._profile_for, publishers))
        for profile in wanted - set(self._subscriptions):
            self._subscriptions[profile] = RawSubscription(
                self._node, self.stream.channel.topic, self._message_class, *profile
            )
        if len(self._subscriptions) > 1:
            self._repeats.start_dropping()
        self.stream.latched = any(profile.latched for profile in wanted)
        self._mismatched_stream.latched = self.stream.latched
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
        return _Profile(reliable, latched, self._depth.value)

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
            messages = self._received(taken) if taken else None
            self._empty_drains = 0 if taken else self._empty_drains + 1
            few = _FEW_MESSAGES if self._depth.value >= MIN_DEPTH else 0
            self.calm_drains = 0 if len(taken) > few else self.calm_drains + 1
            self._has_met_mismatch = self._is_mismatched
            return messages

    def _received(self, taken: list[Taken]) -> Received | None:
        self.silent_since = None
        in_order = len(self._subscriptions) == 1
        if not in_order:
            taken.sort(key=lambda item: item[1]["received_timestamp"])
        new = self._repeats.without_repeats(taken)
        if new is None:
            return None
        payloads, infos, received, sent, numbers = new
        may_be_another = self._empty_drains >= QUIET_DRAINS or not self._losses.continues(numbers)
        if may_be_another and (self._type_hash or numbers[0]):
            self.follow(publishers_of(self._node, self.stream.channel.topic))
        gaps = self._losses.gaps(numbers, infos, in_order)
        if any(gaps):
            self._warn(_LOST)
        if self._depth.update(payloads):
            self._subscribe(self._publishers)
        stream = self._mismatched_stream if self._has_met_mismatch else self.stream
        return Received(
            stream=[stream] * len(payloads),
            payload=payloads,
            log_time=received,
            publish_time=sent if min(sent) >= 0 else [max(time, 0) for time in sent],
            sequence=numbers,
            after_gap=gaps,
        )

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
