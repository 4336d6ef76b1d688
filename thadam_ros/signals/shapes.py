"""What a table holds, told from its columns, so that any pipeline's tables can be checked."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, floats_of
from thadam_ros.model.columns import INDEX_FIELD_ID, field_id
from thadam_ros.model.levels import FOXGLOVE_LOG_LEVELS, LOG_LEVELS, ROS1_LOG_LEVELS
from thadam_ros.model.topics import PARAMETERS_TOPIC, is_tf_topic
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.columns import column_named
from thadam_ros.timing.gaps import Cadence

_EVENT_TOPIC = re.compile(
    r"(^|[/_])(cmds?|commands?|goals?|targets?|setpoints?|plans?|paths?|trajectory|joy|teleop|"
    r"rosout|events?|markers?|initialpose|clicked|costmap|footprint|_action|_service|tf_static|"
    r"description|requests?|responses?|"
    r"amcl_pose|particle_?cloud|lookahead_point|cost_cloud)($|[/_])"
)
POSE_COLUMNS = (
    *(f"translation.{axis}" for axis in "xyz"),
    *(f"rotation.{axis}" for axis in "xyzw"),
)
_OF_A_HEADER = {"header.seq", "header.frame_id"}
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
_MEASURED = [
    *(
        ([f"{name}.{axis}" for axis in axes], [f"{name}_covariance"])
        for name, axes in (
            ("orientation", "xyzw"),
            ("angular_velocity", "xyz"),
            ("linear_acceleration", "xyz"),
            ("magnetic_field", "xyz"),
        )
    ),
    *(
        ([name], ["variance"])
        for name in ("temperature", "fluid_pressure", "illuminance", "relative_humidity")
    ),
    (
        [f"wrench.{part}.{axis}" for part in ("force", "torque") for axis in "xyz"],
        ["header.frame_id"],
    ),
    (["latitude", "longitude"], ["status.status"]),
    (["range"], ["min_range", "max_range"]),
    (["ranges"], ["range_min", "angle_min"]),
    (["voltage"], ["percentage"]),
]
"""What each standard sensor measures, and the columns that stand beside that in its message."""


def is_event_topic(topic: str) -> bool:
    """Whether a topic's name says that it has commands, plans or logs, and so no rate to keep."""
    return topic == PARAMETERS_TOPIC or bool(_EVENT_TOPIC.search(topic.lower()))


class TableShape:
    """The columns that checks look at. Each attribute is empty if the table has no such thing."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._types = dict(zip(schema.names, schema.types, strict=True))
        text = pa.types.is_string
        self.is_exploded = any(field_id(column) == INDEX_FIELD_ID for column in schema)
        """Whether a message can have several rows."""
        self.frame = self.find(text, "header.frame_id")
        if not self.frame and self.find(pa.types.is_timestamp, "timestamp"):  # Foxglove's header
            self.frame = self.find(text, "parent_frame_id") or self.find(text, "frame_id")
        others = {name for name in self._types if name.startswith("header.")} - _OF_A_HEADER
        self.has_stamp = bool(self.frame and ("header.stamp" in self._types or not others))
        """Whether it has the header of ROS or of Foxglove, and not one of its own."""
        self.child = self.find(text, "child_frame_id")
        self.joints = self.find(_is_text_list, "name") and self.find(_is_list, "name", "position")
        has_level = self.find(holds_numbers, "level")
        self._foxglove_log = has_level and self.find(text, "name", "message", "file")[:2]
        self.log = self._foxglove_log or (has_level and self.find(text, "name", "msg"))
        self.diagnostic = [] if self.log else has_level and self.find(text, "name", "message")
        self.fix = (
            self.find(holds_numbers, "latitude", "longitude", "status.status")
            or (self.find(holds_numbers, "latitude", "longitude", "position_covariance_type")[:2])
        )
        """The last is the status, which Foxglove's lacks."""
        self.battery = self.find(holds_numbers, "voltage", "percentage")
        positions = (self.find(holds_numbers, *(f"{p}.{a}" for a in "xyz")) for p in _POSITIONS)
        self.position = next(filter(None, positions), [])
        of_foxglove = self.find(text, "parent_frame_id") and self.find(holds_numbers, *POSE_COLUMNS)
        self.is_foxglove_transform = bool(of_foxglove and self.frame and self.child)
        self.transform = of_foxglove or self.find(
            holds_numbers, *(f"transform.{name}" for name in POSE_COLUMNS)
        )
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

    @cached_property
    def measured(self) -> list[str]:
        """The columns that hold what a standard sensor's message measures."""
        signs = (
            self.find(_is_any, *beside) and self.find(_is_float_or_list, *own)
            for own, beside in _MEASURED
        )
        return [name for names in signs for name in names]

    @cached_property
    def numbers(self) -> list[str]:
        """Every column of floats, and the lists that a scanner or a joint's encoders measure."""
        floats = [name for name, kind in self._types.items() if pa.types.is_floating(kind)]
        joints = [
            self.find(_is_float_or_list, name) for name in ("position", "effort") if self.joints
        ]
        return list(dict.fromkeys(chain(floats, self.measured, *joints)))

    @cached_property
    def may_be_nan(self) -> set[str]:
        """Those of `numbers` in which NaN or infinity has a meaning."""
        exempt = [names for signs, names in _MAY_BE_NAN.items() if set(signs) <= self._types.keys()]
        lists = [name for name in self.numbers if _is_list(self._types[name])]
        return {*lists, *chain(*exempt)} - set(self.fix)

    @cached_property
    def may_stand_still(self) -> set[str]:
        """Those of `numbers` that rest when a robot parks, or a battery is full, however noisy."""
        is_odometry = self.find(holds_numbers, "twist.twist.linear.x")
        pose = [name for name in self.numbers if is_odometry and name.startswith("pose")]
        return {*pose, *self.battery[1:]}

    @cached_property
    def never_zero(self) -> set[str]:
        """Those of `measured` that do not come to rest at 0."""
        signs = ("linear_acceleration.z", "magnetic_field.z", "fluid_pressure", "latitude")
        return {name for sign in signs for name in self.find(_is_any, sign)} & {*self.measured}

    def is_tf(self, topic: str) -> bool:
        """Whether a topic of this shape has transforms, which are judged edge by edge."""
        return is_tf_topic(topic) or self.is_foxglove_transform

    @property
    def tf_layout(self) -> tuple[bool, bool]:
        """Two tables of a topic's transforms that differ in this have different messages."""
        return self.is_foxglove_transform, self.is_exploded

    def levels(self, recorded: Array) -> Array:
        """A log's levels as ROS 2 numbers them. Those of diagnostics are the same everywhere."""
        if not self.log:
            return recorded
        own = FOXGLOVE_LOG_LEVELS if self._foxglove_log else ROS1_LOG_LEVELS
        return np.select([recorded == level for level in own], list(LOG_LEVELS), recorded * 1.0)

    def fix_status(self, rows: pa.RecordBatch) -> Array:
        """Each fix's status, which is negative if there is no fix."""
        return floats_of(rows[self.fix[2]]) if self.fix[2:] else np.zeros(len(rows))

    def means_nan(self, topic: str) -> bool:
        """Whether it is a setpoint or one of PX4's messages, in which NaN stands for "none"."""
        is_px4 = self.find(pa.types.is_integer, "timestamp") and not self.frame
        return bool(is_px4) or ("setpoint" in topic.lower() and not self.is_command)

    def find(self, fits: Callable[[pa.DataType], bool], *names: str) -> list[str]:
        """These columns as the table spells them, if it has them all and their types fit."""
        found = [column_named(list(self._types), name) or "" for name in names]
        return found if all(name and fits(self._types[name]) for name in found) else []

    def is_event_driven(self, topic: str) -> bool:
        """Whether a topic of this shape is of a kind that has no rate to keep."""
        # A sensor may stand in any namespace, such as /event_camera or /target.
        name = topic.rpartition("/")[2] if self.is_sensor else topic
        return is_event_topic(name) or self.is_command or bool(self.log)

    def is_steady(self, topic: str, cadence: Cadence, has_stamps: bool) -> bool:
        """Whether a topic of this shape has a rate to keep."""
        is_stamped = has_stamps and not self.diagnostic
        has_rate = cadence.is_steady(is_stamped) or (self.is_sensor and cadence.is_patchy)
        return has_rate and not self.is_event_driven(topic)

    @property
    def series(self) -> list[str]:
        """The columns that tell one publisher's messages from another's."""
        return [*self.frame, *self.child, *self.joints[:1], *self.diagnostic[:1]]

    @property
    def owner(self) -> list[str]:
        """The columns that name a row's series, where a topic has many: statuses or transforms."""
        if self.diagnostic:
            return [self.diagnostic[0], *self.find(pa.types.is_string, "hardware_id")]
        is_transform = self.is_foxglove_transform or self.find(
            holds_numbers, "transform.rotation.w"
        )
        if self.child and (self.is_exploded or is_transform):
            return self.child
        return self.find(pa.types.is_string, "name") if self.is_exploded else []

    @property
    def columns(self) -> list[str]:
        """All that the checks read."""
        levels = ["level", *self.log, *self.diagnostic] if self.log or self.diagnostic else []
        envelope = ["_log_time", "_header_time", "_position", "_topic", "_quality_flags"]
        own = [*self.series, *levels, *self.fix, *self.position, *self.transform, *self.numbers]
        return list(dict.fromkeys([*envelope, "_quality_status", "_quality_reason", *own]))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind))


def _is_any(_: pa.DataType) -> bool:
    return True


def _is_float_or_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind.value_type if _is_list(kind) else kind))


def _is_text_list(kind: pa.DataType) -> bool:
    return _is_list(kind) and pa.types.is_string(kind.value_type)
