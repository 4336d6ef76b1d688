"""What the node publishes: its health, and each new file and incident."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from std_msgs.msg import String

from thadam_ros.engine.live.builder import NewIncident, News
from thadam_ros.engine.live.health import Health
from thadam_ros.engine.watch.selection import DIAGNOSTICS
from thadam_ros.model.times import SECOND
from thadam_ros.ros.own import OwnMessages

_HISTORY = 1000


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
            keys = ("trigger", "fired", "start", "end", "complete")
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

    def report(self, health: Health, log_time: int) -> None:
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
            for condition in health.conditions()
        ]
        payload = serialize_message(array)
        self._own.diagnostics.append(payload)
        self._diagnostics.publish(payload)
