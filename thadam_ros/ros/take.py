"""Raw subscriptions that no executor waits on, and the one private rclpy call that drains them.

The executor costs some 240 µs a message, and this loop about 7.
"""

from __future__ import annotations

import importlib
from functools import partial
from itertools import islice
from typing import Any

from rclpy.callback_groups import CallbackGroup
from rclpy.qos import DurabilityPolicy, HistoryPolicy, QoSProfile, ReliabilityPolicy

from thadam_ros.messages.types import DefinitionError

try:
    from rclpy.event_handler import SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks

Taken = tuple[bytes, dict[str, Any]]
"""A serialised message, and the middleware's facts about it."""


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
        raise DefinitionError(f"{type_name} is not installed; source its workspace") from error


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

    def take(self) -> list[Taken]:
        """What is waiting, up to the depth, so that one busy topic cannot hold up the rest."""
        first = self._take()
        if first is None:
            return []
        return [first, *islice(iter(self._take, None), self.depth - 1)]

    def close(self) -> None:
        """Unsubscribe. Messages that were not taken are lost."""
        self._node.destroy_subscription(self._subscription)
