"""What the node publishes, and how it tells those messages from the robot's."""

from __future__ import annotations

import json
from collections import deque
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from std_msgs.msg import String

from thadam_ros.capture.builder import News
from thadam_ros.capture.capture import Capture
from thadam_ros.config.topics import DIAGNOSTICS, LOG_TOPIC
from thadam_ros.incidents.cutting import NewIncident
from thadam_ros.model.times import SECOND
from thadam_ros.wal.received import Received, Stream

_HISTORY = 1000
_LOGGER_NAME_AT = 20
"""Where a log message's `name` begins: after the CDR header, a stamp, a level and a length."""
_REMEMBERED = 16


class Announcer:
    """The node's publishers."""

    def __init__(self, node: Any, root: Path, node_id: str, own: OwnMessages) -> None:
        self._root = root
        self._node_id = node_id
        self._own = own
        is_at_root = node.get_namespace() == "/"
        self._name = node.get_name() if is_at_root else node.get_fully_qualified_name()
        self._diagnostics = node.create_publisher(DiagnosticArray, DIAGNOSTICS, 10)
        history = QoSProfile(depth=_HISTORY, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._segments = node.create_publisher(String, "~/segments", history)
        self._incidents = node.create_publisher(String, "~/incidents", history)
        self.own_topic: str = self._segments.topic_name
        """One that only this node publishes."""

    def announce(self, news: News) -> None:
        """Publish a file or an incident that is in place."""
        facts: dict[str, Any] = {"path": str(self._root / news.path)}
        if isinstance(news, NewIncident):
            keys = ("trigger", "fired", "start", "end", "complete", "tags")
            facts |= {key: getattr(news.facts, key) for key in keys}
            self._incidents.publish(String(data=json.dumps(facts)))
            return
        facts |= {
            "sink": news.key.sink,
            "dataset": news.key.dataset,
            "quarantine": news.is_quarantine,
            "rows": news.rows,
            "bytes": news.size,
            "start": news.start,
            "end": news.end,
        }
        self._segments.publish(String(data=json.dumps(facts)))

    def report(self, capture: Capture, log_time: int) -> None:
        """Publish the node's diagnostics, if anyone listens."""
        if not self._diagnostics.get_subscription_count():
            return
        array = DiagnosticArray()
        array.header.stamp.sec, array.header.stamp.nanosec = divmod(log_time, SECOND)
        array.status = [
            DiagnosticStatus(
                level=bytes([condition.level]),
                name=f"{self._name}: {condition.name}",
                message=condition.message,
                hardware_id=self._node_id,
                values=[
                    KeyValue(key=key, value=str(value)) for key, value in condition.values.items()
                ],
            )
            for condition in capture.health.conditions()
        ]
        payload = serialize_message(array)
        self._own.diagnostics.append(payload)
        self._diagnostics.publish(payload)


class OwnMessages:
    """DDS does not say who sent a message, so the node's are known by their bytes."""

    def __init__(self, node: Any) -> None:
        self.diagnostics: deque[bytes] = deque(maxlen=_REMEMBERED)
        """What it has published lately."""
        self._logger = node.get_logger().name.encode() + b"\0"
        self._prefix = f"{node.get_fully_qualified_name()}/"

    def sift(self, messages: Received, keeps_diagnostics: bool) -> tuple[Received, bool]:
        """The messages that are to be captured, and whether all of those are the node's own."""
        shared = set(filter(self._may_be_own, messages.counts))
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
