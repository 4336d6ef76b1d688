"""What a table holds, told from its columns, so that any pipeline's tables can be checked."""

from __future__ import annotations

import re
from collections.abc import Callable

import pyarrow as pa

from thadam_ros.signals.functions import holds_numbers
from thadam_ros.signals.series import column_named

_EVENT_TOPIC = re.compile(
    r"(^|[/_])(cmds?|commands?|goals?|targets?|setpoints?|plans?|paths?|trajectory|joy|teleop|"
    r"rosout|events?|markers?|initialpose|clicked|costmap|footprint|_action|_service|tf_static|"
    r"description|requests?|responses?)($|[/_])"
)
_POSITIONS = ("pose.pose.position", "pose.position")
_MAY_BE_NAN = {
    ("min_range", "range"): ("range", "min_range", "max_range", "variance"),
    ("voltage", "percentage"): (
        "voltage", "temperature", "current", "charge", "capacity", "design_capacity", "percentage",
    ),
    ("latitude", "longitude"): ("latitude", "longitude", "altitude"),
    ("range_min", "ranges"): ("range_max",),
}  # fmt: skip
"""For a type that has both of two columns, those in which NaN or infinity has a meaning."""


def is_event_topic(topic: str) -> bool:
    """Whether a topic's name says that it has commands, plans or logs, and so no rate to keep."""
    return bool(_EVENT_TOPIC.search(topic.lower()))


class TableShape:
    """The columns that checks look at. Each attribute is empty if the table has no such thing."""

    def __init__(self, schema: pa.Schema) -> None:
        self._types = dict(zip(schema.names, schema.types, strict=True))
        text = pa.types.is_string
        self.frame = self.find(text, "header.frame_id")
        self.child = self.find(text, "child_frame_id")
        self.joints = self.find(_is_text_list, "name") and self.find(_is_list, "name", "position")
        self.log = self.find(holds_numbers, "level") and self.find(text, "name", "msg")
        self.diagnostic = self.find(holds_numbers, "level") and self.find(text, "name", "message")
        self.fix = self.find(holds_numbers, "latitude", "longitude", "status.status")
        self.battery = self.find(holds_numbers, "voltage", "percentage")
        positions = (self.find(holds_numbers, *(f"{p}.{a}" for a in "xyz")) for p in _POSITIONS)
        self.position = next(filter(None, positions), [])
        exempt = {
            name
            for signs, names in _MAY_BE_NAN.items()
            if set(signs) <= self._types.keys()
            for name in names
        }
        self.floats = [
            name
            for name, kind in self._types.items()
            if pa.types.is_floating(kind) and name not in exempt
        ]
        self.is_command = bool(
            self.find(holds_numbers, "linear.x", "angular.z")
            or self.find(_is_list, "joint_names", "points.positions")
            or self.find(_is_list, "poses.pose.position.x")
            or self.find(_is_list, "axes", "buttons")
        )
        self.is_sensor = bool(
            self.fix
            or self.find(holds_numbers, "linear_acceleration.x", "angular_velocity.x")
            or self.find(holds_numbers, "range_min", "angle_min")
            or self.find(holds_numbers, "height", "width", "step")
            or (self.frame and self.find(text, "format"))
        )

    def find(self, fits: Callable[[pa.DataType], bool], *names: str) -> list[str]:
        """These columns as the table spells them, if it has them all and their types fit."""
        found = [column_named(list(self._types), name) or "" for name in names]
        return found if all(name and fits(self._types[name]) for name in found) else []

    @property
    def series(self) -> list[str]:
        """The columns that tell one publisher's messages from another's."""
        return [*self.frame, *self.child, *self.joints[:1], *self.diagnostic[:1]]

    @property
    def owner(self) -> list[str]:
        """The columns that name a row's status or transform, where a topic reports on many."""
        if self.diagnostic:
            return [self.diagnostic[0], *self.find(pa.types.is_string, "hardware_id")]
        return self.child if self.find(holds_numbers, "transform.rotation.w") else []

    @property
    def columns(self) -> list[str]:
        """All that the checks read."""
        levels = ["level", *self.log, *self.diagnostic] if self.log or self.diagnostic else []
        envelope = ["_log_time", "_header_time", "_position", "_topic", "_quality_flags"]
        own = [*self.series, *levels, *self.fix, *self.position, *self.floats]
        return list(dict.fromkeys([*envelope, "_quality_status", "_quality_reason", *own]))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind))


def _is_text_list(kind: pa.DataType) -> bool:
    return _is_list(kind) and pa.types.is_string(kind.value_type)
