"""Capturing one topic: subscriptions that follow its publishers, and what was lost on the way."""

from __future__ import annotations

import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from operator import add, lshift
from statistics import median_low
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from thadam_ros.config.sources import Qos
from thadam_ros.messages.types import is_bulky
from thadam_ros.model.batch import Channel
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import Warnings
from thadam_ros.model.times import SECOND
from thadam_ros.ros.publishers import Mismatches, Publisher, publisher_of, publishers_of
from thadam_ros.ros.take import RawSubscription, Taken, TakenColumns, message_class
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
_LONGEST_OVERLAP_SECONDS = 30.0
"""How long a subscription waits for one of another depth to take over, if nothing is sent."""
MAX_DEPTH = 4000
"""Past 5,000 Fast DDS stops queueing and loses the newest messages, not the oldest."""
MIN_DEPTH = 32
QUEUE_BYTES = 64 * 2**20
_SIZES = 32
_REMEMBERED = 10_000
"""Twice the deepest queue, which is as far as one subscription can lag another."""
_SEQUENCE_SHIFT = 40
SETTLING_SECONDS = 2.0
"""How long the graph can miss a publisher that is coming or going, while its messages arrive."""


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
        self.channel = channel
        self.route = Route.WAL
        self.last_payload = b""
        self.calm_drains = 0
        """How many drains in a row have found so little that half as many would have done."""
        self.silent_since: float | None = time.monotonic()
        """When it began, until its first message."""
        self.lifespan = 0
        """If its messages expire too soon for the usual drains, their nanoseconds of life."""
        self.is_too_strict = False
        """Whether its QoS override shuts a publisher out."""
        self._streams: dict[tuple[bool, bool], Stream] = {}
        self._has_type_hash = bool(type_hash)
        self._mismatches = Mismatches(type_hash)
        self._empty_drains = 0
        self._node = node
        self._qos = qos
        self._losses = LossCounter(count)
        self._message_class = message_class(channel.type_name)
        self._depth = QueueDepth(qos.depth, is_bulky(channel.type_name))
        self._subscriptions: dict[_Profile, RawSubscription] = {}
        self._unwanted_since: dict[_Profile, float] = {}
        self._sent: dict[_Profile, tuple[int, int]] = {}
        """While some are unwanted, when the first and the last message of each one were sent."""
        self._publishers: list[Publisher] = []
        self._repeats = Repeats()
        self._warned = Warnings()
        self._lock = threading.RLock()

    def configure(self, channel: Channel, qos: Qos, route: Route) -> None:
        """Go on with these settings. Subscriptions that they replace overlap with the new ones."""
        with self._lock:
            if (channel, route) != (self.channel, self.route):
                self.channel = channel
                self.route = route
                self._streams = {}
            if qos != self._qos:
                self._qos = qos
                self._depth = QueueDepth(qos.depth, is_bulky(channel.type_name))
            if self._publishers:
                self._subscribe(self._publishers)

    def follow(self, publishers: list[Publisher]) -> None:
        """Subscribe to suit these publishers. With none, wait as we are for their return."""
        type_name = self.channel.type_name
        matching = [p for p in publishers if p.type_name == type_name]
        with self._lock:
            self._losses.follow(matching)
            if matching:
                self._compare_definitions(matching)
                self._subscribe(matching)

    def _compare_definitions(self, publishers: list[Publisher]) -> None:
        self._mismatches.follow((publisher.gid, publisher.type_hash) for publisher in publishers)
        if self._mismatches.is_present:
            self._warn(_MISMATCHED)

    @property
    def is_latched(self) -> bool:
        """Whether it has a subscription that is sent a publisher's past messages."""
        return any(profile.latched for profile in list(self._subscriptions))

    def _stream(self, latched: bool, is_mismatched: bool) -> Stream:
        """Each kind of message has its own, since a channel in the WAL may not change."""
        key = latched, is_mismatched
        if key not in self._streams:
            channel = replace(self.channel, is_mismatched=is_mismatched, is_latched=latched)
            self._streams[key] = Stream(channel, latched, self.route)
        return self._streams[key]

    def _subscribe(self, publishers: list[Publisher]) -> None:
        self._publishers = publishers
        short = [p.lifespan for p in publishers if 0 < p.lifespan <= _SHORT_LIFESPAN]
        self.lifespan = min(short, default=0)
        if short:
            self._warn(_EXPIRES)
        profiles = list(map(self._profile_for, publishers))
        self.is_too_strict = any(
            profile.reliable > publisher.reliable or profile.latched > publisher.latched
            for profile, publisher in zip(profiles, publishers, strict=True)
        )
        wanted = set(profiles)
        for profile in wanted - set(self._subscriptions):
            self._subscriptions[profile] = RawSubscription(
                self._node, self.channel.topic, self._message_class, *profile
            )
        if len(self._subscriptions) > 1:
            self._repeats.start_dropping()
        self._subscriptions = dict(
            sorted(self._subscriptions.items(), key=lambda own: own[0].latched)
        )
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
        return _Profile(reliable, latched, self._depth.value)

    def drain(self) -> Received | None:
        """The messages that are waiting, in the order received, with wall-clock log times."""
        with self._lock:
            taken: list[Taken] = []
            latched: list[Taken] = []
            # A latched message comes through both kinds, so the latched kind is asked last.
            for profile, subscription in self._subscriptions.items():
                if part := subscription.take():
                    taken += part
                    latched += part if profile.latched else ()
                    if len(part) == subscription.depth > 1:
                        self._warn(_FILLED)
                    if self._unwanted_since:
                        first, last = (part[end][1]["source_timestamp"] for end in (0, -1))
                        self._sent[profile] = self._sent.get(profile, (first,))[0], last
            if self._unwanted_since:
                self._retire()
            messages = self._received(taken, latched) if taken else None
            self._empty_drains = 0 if taken else self._empty_drains + 1
            few = _FEW_MESSAGES if self._depth.value >= MIN_DEPTH else 0
            self.calm_drains = 0 if len(taken) > few else self.calm_drains + 1
            self._mismatches.end_drain()
            return messages

    def _received(self, taken: list[Taken], latched: list[Taken]) -> Received | None:
        self.silent_since = None
        in_order = len(self._subscriptions) == 1
        new = self._repeats.without_repeats(taken, in_order)
        if new is None:
            return None
        payloads, infos, received, sent, numbers = new
        may_be_another = self._empty_drains >= QUIET_DRAINS or not self._losses.continues(numbers)
        has_strangers = self._mismatches.meets_strangers(infos)
        if has_strangers or (may_be_another and (self._has_type_hash or numbers[0])):
            self.follow(publishers_of(self._node, self.channel.topic))
        gaps = self._losses.gaps(numbers, infos, in_order)
        if any(gaps):
            self._warn(_LOST)
        if self._depth.update(payloads):
            self._subscribe(self._publishers)
        self.last_payload = payloads[-1]
        mismatched = self._mismatches.judge(infos)
        if mismatched is None and len(latched) in (0, len(taken)):
            streams = [self._stream(bool(latched), False)] * len(infos)
        else:
            of_latched = {id(info) for _, info in latched}
            are_latched = (id(info) in of_latched for info in infos)
            streams = list(map(self._stream, are_latched, mismatched or repeat(False)))
        return Received(
            stream=streams,
            payload=payloads,
            log_time=received,
            publish_time=sent if min(sent) >= 0 else [max(time, 0) for time in sent],
            sequence=numbers,
            after_gap=gaps,
        )

    def _retire(self) -> None:
        """Called just after a take, so that what is closed is empty."""
        for profile, since in list(self._unwanted_since.items()):
            overlap = _OVERLAP_SECONDS if self._is_relieved(profile) else _LONGEST_OVERLAP_SECONDS
            if time.monotonic() - since > overlap:
                self._subscriptions.pop(profile).close()
                self._sent.pop(profile, None)
                del self._unwanted_since[profile]
        if not self._unwanted_since:
            self._sent.clear()

    def _is_relieved(self, old: _Profile) -> bool:
        """Whether it and its successor have had the same stretch. A slow publisher delays that."""
        new = old._replace(depth=self._depth.value)
        if new == old or new not in self._subscriptions:
            return True
        if not {old, new} <= self._sent.keys():
            return False
        shared = min(self._sent[old][1], self._sent[new][1]) - self._sent[new][0]
        return shared >= _OVERLAP_SECONDS * SECOND

    def _warn(self, what: str) -> None:
        self._warned(f"{self.channel.topic}: {what}")

    def close(self) -> Received | None:
        """Unsubscribe, and return the messages that were still waiting."""
        with self._lock:
            last = self.drain()
            for subscription in self._subscriptions.values():
                subscription.close()
            self._subscriptions.clear()
            self._unwanted_since.clear()
        return last


class QueueDepth:
    """Follows a topic's usual message size, up and down. One large message changes nothing.

    The middleware keeps for good the memory of a queue that once filled, so large messages get a
    shallow one.
    """

    def __init__(self, fixed: int | None, is_bulky: bool) -> None:
        self.value = fixed or (MIN_DEPTH if is_bulky else MAX_DEPTH)
        self._is_fixed = bool(fixed) or is_bulky
        self._sizes: list[int] = []

    def update(self, payloads: Sequence[bytes]) -> bool:
        """Take in the latest messages, and say whether the depth has changed."""
        if self._is_fixed:
            return False
        self._sizes += map(len, payloads[-_SIZES:])
        if len(self._sizes) < _SIZES:
            return False
        usual = median_low(self._sizes[-_SIZES:])
        self._sizes.clear()
        fitting = min(max(QUEUE_BYTES // max(usual, 1), MIN_DEPTH), MAX_DEPTH)
        if self.value / 2 <= fitting <= self.value * 2:
            return False
        self.value = fitting
        return True


class Repeats:
    """Drops the messages of one topic that have been delivered before.

    It remembers from the start, as a latched subscription added later replays the past.
    """

    def __init__(self) -> None:
        self._recent: deque[array[int]] = deque()
        self._count = 0
        self._seen: set[int] | None = None

    def start_dropping(self) -> None:
        """Start dropping repeats. Until this is called, there can be none."""
        if self._seen is None:
            self._seen = {key for keys in self._recent for key in keys}

    def without_repeats(self, taken: list[Taken], in_order: bool) -> TakenColumns | None:
        """The messages that are not repeats, in the order received. They are remembered.

        Of two copies among these, the later in the list is kept.
        """
        columns = TakenColumns.of(taken)
        keys = _keys(columns)
        seen = self._seen
        if seen is not None:
            new = {key: item for key, item in zip(keys, taken, strict=True) if key not in seen}
            if not new:
                return None
            keys = list(new)
            kept = list(new.values())
            if not in_order:
                kept.sort(key=lambda item: item[1]["received_timestamp"])
            columns = TakenColumns.of(kept)
            seen.update(keys)
        self._recent.append(array("Q", keys))
        self._count += len(keys)
        while self._count > _REMEMBERED + len(keys):
            oldest = self._recent.popleft()
            self._count -= len(oldest)
            if seen is not None:
                seen.difference_update(oldest)
        return columns


def _keys(taken: TakenColumns) -> list[int]:
    """For each message, a hash of its bytes, when it was sent and its publisher's count."""
    seeds = map(add, taken.sent, map(lshift, taken.numbers, repeat(_SEQUENCE_SHIFT)))
    return list(map(xxh3_64_intdigest, taken.payloads, seeds))  # It wraps a seed to 64 bits.


class LossCounter:
    """Follows a topic's sequence numbers. Each publisher has its own, which begin at 1.

    They prove nothing unless the middleware names the publisher, or there is only one.
    """

    def __init__(self, count: TopicCount) -> None:
        self._count = count
        self._publishers: set[bytes] = set()
        self._last_numbers: dict[bytes | None, int] = {}
        self._settled_at = 0.0
        """Until then, the messages may be from more publishers than the graph shows."""

    def follow(self, publishers: Sequence[Publisher]) -> None:
        """Learn who publishes now."""
        gids = {publisher.gid for publisher in publishers}
        # A loss shows only when a later message comes, and after some none ever does.
        has_left = not self._publishers <= gids
        if has_left:
            self._unsettle()
        if any(not p.reliable or p.lifespan for p in publishers):
            self.doubt()
        if gids != self._publishers:
            self._last_numbers = {gid: n for gid, n in self._last_numbers.items() if gid in gids}
        self._publishers = gids

    def doubt(self) -> None:
        """Note that a loss could have gone unseen."""
        self._count.loss_unknown = self._count.loss_unknown or 1

    def _unsettle(self) -> None:
        """Forget the last unnamed number, or a jump from it to another's would pass for a loss."""
        self.doubt()
        self._last_numbers.pop(None, None)
        self._settled_at = time.monotonic() + SETTLING_SECONDS

    def continues(self, numbers: Sequence[int]) -> bool:
        """Whether these are just the next numbers of the one publisher that has been heard."""
        first = self._last_numbers.get(None, -1) + 1
        return first > 0 and numbers == list(range(first, first + len(numbers)))

    def gaps(
        self, numbers: list[int], infos: Sequence[dict[str, Any]], in_order: bool
    ) -> list[bool]:
        """Which messages follow a proven loss, which is counted."""
        no_gaps = [False] * len(numbers)
        named = infos[0].get("publisher_gid") is not None
        last = self._last_numbers
        is_alone = len(self._publishers) == 1 and time.monotonic() >= self._settled_at
        if not (numbers[0] and in_order and (named or is_alone)):
            self.doubt()
            last.clear()
            return no_gaps
        if not named and self.continues(numbers):
            last[None] = numbers[-1]
            return no_gaps
        missing = []
        for info, number in zip(infos, numbers, strict=True):
            gid = publisher_of(info)
            if gid not in last and number > 1:
                self.doubt()  # It was publishing before we were there to hear it.
            missing.append(number - last.get(gid, number - 1) - 1)
            last[gid] = number
        if min(missing) < 0:
            self._unsettle()
            return no_gaps
        self._count.lost += sum(missing)
        return [count > 0 for count in missing]
