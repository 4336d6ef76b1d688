"""Raw subscriptions that no executor waits on, and the one private rclpy call that drains them.

The executor costs some 240 µs a message, and this loop about 7.
"""

from __future__ import annotations

import importlib
import time
from collections.abc import Sequence
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from rclpy.callback_groups import CallbackGroup
from rclpy.qos import DurabilityPolicy, HistoryPolicy, QoSProfile, ReliabilityPolicy
from rclpy.utilities import get_rmw_implementation_identifier

from thadam_ros.messages.types import DefinitionError

try:
    from rclpy.event_handler import SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks

Taken = tuple[bytes, dict[str, Any]]
"""A serialised message, and the middleware's facts about it."""


_RECEIVED = itemgetter("received_timestamp")
_SENT = itemgetter("source_timestamp")
_NUMBER = itemgetter("publication_sequence_number")


class TakenColumns(NamedTuple):
    """Some messages and the facts about them. A number is 0 if the middleware gives none."""

    payloads: Sequence[bytes]
    infos: Sequence[dict[str, Any]]
    received: list[int]
    sent: list[int]
    numbers: list[int]

    @classmethod
    def of(cls, taken: Sequence[Taken]) -> TakenColumns:
        """The columns of at least one message."""
        payloads, infos = zip(*taken, strict=True)
        has_numbers = "publication_sequence_number" in infos[0]
        numbers = list(map(_NUMBER, infos)) if has_numbers else [0] * len(infos)
        if not all(numbers):
            numbers = [number or 0 for number in numbers]
        return cls(payloads, infos, list(map(_RECEIVED, infos)), list(map(_SENT, infos)), numbers)


class _NeverRun(CallbackGroup):  # type: ignore[misc]
    """Keeps its members out of the executor's wait set."""

    def can_execute(self, entity: object) -> bool:
        return False

    def beginning_execution(self, entity: object) -> bool:
        return False

    def ending_execution(self, entity: object) -> None:
        """Nothing ever began."""


def message_class(type_name: str) -> Any:
    """The Python class of a message type, which even a raw subscription needs installed."""
    package, _, name = type_name.rpartition("/")
    try:
        return getattr(importlib.import_module(package.replace("/", ".")), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise DefinitionError(
            f"{type_name} is not installed; source its workspace and restart the node, "
            "or exclude the topic"
        ) from error


def _estimate_arrivals(taken: list[Taken], previous_take: int) -> None:
    """For a middleware that does not say when a message arrived: when it was sent.

    The sender's clock may be off, so that is held between the previous take and this one.
    """
    now = time.time_ns()
    for _, info in taken:
        sent = info["source_timestamp"] or now
        info["received_timestamp"] = min(max(sent, previous_take), now)


class RawSubscription:
    """A subscription that is polled for serialised messages.

    It is always keep-last, because a keep-all subscription can block the robot's publishers.
    """

    def __init__(
        self, node: Any, topic: str, kind: Any, reliable: bool, latched: bool, depth: int
    ) -> None:
        self.depth = depth
        qos = QoSProfile(
            history=HistoryPolicy.KEEP_LAST,
            depth=depth,
            reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
        )
        self._node = node
        self._subscription = node.create_subscription(
            kind,
            topic,
            lambda _: None,
            qos,
            callback_group=_NeverRun(),
            # Nothing would run them, and the executor would look at each one on every turn.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
            raw=True,
        )
        self._take = partial(self._subscription.handle.take_message, kind, True)
        self._stamps_on_take = "cyclonedds" in get_rmw_implementation_identifier()
        self._last_take = time.time_ns()

    def take(self) -> list[Taken]:
        """What is waiting, up to the depth, so that one busy topic cannot hold up the rest."""
        previous = self._last_take
        self._last_take = time.time_ns()
        first = self._take()
        if first is None:
            return []
        taken = [first, *islice(iter(self._take, None), self.depth - 1)]
        if self._stamps_on_take or not first[1]["received_timestamp"]:
            _estimate_arrivals(taken, previous)
        return taken

    def close(self) -> None:
        """Unsubscribe. Messages that were not taken are lost."""
        self._node.destroy_subscription(self._subscription)
