"""Telling the node's own messages from those of the robot, on topics that both publish."""

from __future__ import annotations

from collections import deque
from typing import Any

from thadam_ros.engine.watch.selection import DIAGNOSTICS, LOG_TOPIC
from thadam_ros.wal.received import Received, Stream

_LOGGER_NAME_AT = 20
"""Where a log message's `name` begins: after the CDR header, a stamp, a level and a length."""
_REMEMBERED = 16


class OwnMessages:
    """DDS does not say who sent a message, so the node's are known by their bytes."""

    def __init__(self, node: Any) -> None:
        self.diagnostics: deque[bytes] = deque(maxlen=_REMEMBERED)
        """What it has published lately."""
        self._logger = node.get_logger().name.encode() + b"\0"
        self._prefix = f"{node.get_fully_qualified_name()}/"

    def sift(self, messages: Received, keeps_diagnostics: bool) -> tuple[Received, bool]:
        """The messages that are to be captured, and whether all of those are the node's own."""
        shared = set(filter(self._may_be_own, set(messages.stream)))
        if not shared:
            return messages, False
        others = []
        own = []
        for row, stream in enumerate(messages.stream):
            topic = stream.channel.topic
            if stream not in shared or not self._is_own(topic, messages.payload[row]):
                others.append(row)
            elif keeps_diagnostics or topic != DIAGNOSTICS:
                own.append(row)
        return messages.take(sorted(others + own)), not others

    def _may_be_own(self, stream: Stream) -> bool:
        topic = stream.channel.topic
        return topic in (DIAGNOSTICS, LOG_TOPIC) or topic.startswith(self._prefix)

    def _is_own(self, topic: str, payload: bytes) -> bool:
        if topic == DIAGNOSTICS:
            return payload.startswith(tuple(self.diagnostics))
        return topic != LOG_TOPIC or payload.startswith(self._logger, _LOGGER_NAME_AT)
