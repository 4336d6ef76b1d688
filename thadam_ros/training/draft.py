"""Drafting a dataset's file from the topics of a recording."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.generate.yaml_edit import flow
from thadam_ros.images.pixels import holds_images
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.needs import Needed
from thadam_ros.source.source import Source
from thadam_ros.store.tables import StoredTable
from thadam_ros.training.config import CAMERA_PREFIX, MAX_FPS

_USUAL_FPS = 30
_SIMULATED = "# clock: sim  # Give this if the simulator did not run in real time."
_COMMAND = re.compile(
    r"command|cmd|lead|master|gello|target|desired|setpoint|action|teleop|trajectory"
)
_EPISODE = re.compile(r"episode|record|demo|teleop|deadman|clutch")
_TASK = re.compile(r"task|instruction|prompt")
_BEGINNINGS = ("start", "started", "begin", "recording", "running", "active")
_NOT_A_NAME = re.compile(r"image.*|compressed.*|color|rgb|raw|rect|camera|cam|")
_COMMAND_FIELDS = (
    ("linear.x", ("linear", "angular")),
    ("twist.linear.x", ("twist",)),
    ("pose.orientation.w", ("pose",)),
    ("points.positions", ("points.positions[0][*]",)),
)
"""What is taken of a command that has the first of these columns."""


class _Topic(NamedTuple):
    """A topic, as its first rows show it."""

    name: str
    shape: TableShape
    rate: float
    data: pa.Array
    """Its field `data`, unless that is bulky or absent."""

    @property
    def is_command(self) -> bool:
        return bool(_COMMAND.search(self.name.lower()))

    def is_named(self, pattern: re.Pattern[str], kind: pa.DataType) -> bool:
        return bool(self.data.type == kind and pattern.search(self.name.lower()))


def draft_config(source: Source) -> str:
    """The text of a file, with a comment wherever it had to guess. Raises UsageError."""
    source.load(Needed(of_episodes=True))
    topics = sorted(
        (own for table in source.tables for own in _topic_of(source, table)), key=lambda t: t.name
    )
    cameras = _cameras(topics)
    fps = min(max(round(max((own.rate for own in cameras), default=0)) or _USUAL_FPS, 1), MAX_FPS)
    state = [f"{own.name}.position[*]" for own in topics if own.shape.joints and not own.is_command]
    state = state or [
        f"{t.name}.twist.twist"
        for t in topics
        if t.shape.find(holds_numbers, "twist.twist.linear.x")
    ]
    # /cmd_vel_nav and the like are stages on the way to /cmd_vel.
    commands = [own for own in topics if own.is_command]
    stages = tuple(f"{own.name}_" for own in commands if own.name.endswith("cmd_vel"))
    action = [
        text for own in commands if not own.name.startswith(stages) for text in _commands(own)
    ]
    if not (state or action or cameras):
        raise UsageError("this has no joints, no commands and no camera; write the file by hand")
    lines = [
        "# A dataset for `thadam lerobot`. Check each line, as they are guessed from the topics.",
        f"fps: {fps}",
        "# robot_type: so101",
        *[_SIMULATED] * any(own.name == CLOCK_TOPIC for own in topics),
        _episodes(topics),
        _task(source, topics),
        "features:",
        _feature("observation.state", state, "/joint_states.position[*]"),
        _feature("action", action, "/arm/commands.data"),
        *_camera_lines(cameras, fps),
    ]
    return "\n".join(lines) + "\n"


def _topic_of(source: Source, table: StoredTable) -> Iterator[_Topic]:
    names = table.schema.names
    has_data = (
        "data" in names
        and not holds_images(names)
        and not {"point_step", "point_stride"} & {*names}
    )
    if first := next(source.runs(table, ["data"] * has_data), None):
        steps = np.diff(np.unique(first.steady_times))
        # The median of single steps is far off for messages that arrive in pairs.
        usual = steps[steps <= 5 * np.quantile(steps, 0.75)].mean() if len(steps) else np.inf
        data = first.rows["data"] if has_data else pa.nulls(0)
        yield _Topic(
            first.rows["_topic"][0].as_py(), TableShape(table.schema), SECOND / usual, data
        )


def _cameras(topics: Sequence[_Topic]) -> list[_Topic]:
    """Of a camera that is there both raw and compressed, the raw one is taken."""
    cameras = [own for own in topics if holds_images(own.shape.schema.names)]
    names = {own.name for own in cameras}
    return [
        own for own in cameras if re.sub(r"/compressed\w*$", "", own.name) not in names - {own.name}
    ]


def _camera_lines(cameras: Sequence[_Topic], fps: int) -> Iterator[str]:
    short = [
        "_".join(part for part in own.name.split("/") if not _NOT_A_NAME.fullmatch(part))
        or "camera"
        for own in cameras
    ]
    for camera, name in zip(cameras, short, strict=True):
        unique = camera.name.strip("/") if short.count(name) > 1 else name
        key = CAMERA_PREFIX + re.sub(r"[^A-Za-z0-9_]", "_", unique)
        line = f"{key}: {flow({'topic': camera.name})}"
        is_slow = camera.rate < fps / 2
        yield (
            f"  # {line}  # At {camera.rate:.3g} Hz, most frames would repeat."
            if is_slow
            else f"  {line}"
        )


def _commands(topic: _Topic) -> list[str]:
    kind = topic.data.type
    is_flag = pa.types.is_boolean(kind) and "gripper" not in topic.name.lower()
    fields: Sequence[str] = ()
    if topic.shape.joints:
        fields = ["position[*]"]
    elif holds_numbers(kind.value_type if pa.types.is_list(kind) else kind) and not is_flag:
        fields = ["data"]
    else:
        names = topic.shape.schema.names
        fields = next((own for sign, own in _COMMAND_FIELDS if sign in names), ())
    return [f"{topic.name}.{field}" for field in fields]


def _feature(key: str, signals: Sequence[str], example: str) -> str:
    if not signals:
        return f"  # {key}: {flow(example)}  # No topic looks like this one. Name yours."
    value: Any = signals if signals[1:] else signals[0]
    return f"  {key}: {flow(value)}"


def _episodes(topics: Sequence[_Topic]) -> str:
    for topic in topics:
        if topic.is_named(_EPISODE, pa.bool_()):
            return f"episodes: {flow(f'{topic.name}.data')}"
        words = topic.data.unique().to_pylist() if topic.is_named(_EPISODE, pa.string()) else ()
        for word in (own for own in words if str(own).lower() in _BEGINNINGS):
            return f"""episodes: '{topic.name}.data == "{word}"'"""
    return "# episodes: /teleop/active.data  # With no condition, each recording is one episode."


def _task(source: Source, topics: Sequence[_Topic]) -> str:
    if "task" in source.tags()["key"].to_pylist():
        return "task: { tag: task }"
    for topic in (own for own in topics if own.is_named(_TASK, pa.string())):
        return f"task: {flow({'signal': f'{topic.name}.data'})}"
    return 'task: ""  # Say what the robot does, such as: pick up the cube'
