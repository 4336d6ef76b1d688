"""The file that says what a LeRobot dataset is made of."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from thadam_ros.config.document import Document
from thadam_ros.config.expect import ConditionText, SignalText, TopicName
from thadam_ros.config.pipeline import read_pipeline_text
from thadam_ros.config.triggers import check_tag_key
from thadam_ros.model.errors import ConfigError, Mistake
from thadam_ros.model.options import (
    TEXT_SCHEMA,
    AnyPath,
    Number,
    Options,
    PositiveSize,
    Switch,
    or_text,
    parse_limit,
    parse_signed_duration,
)
from thadam_ros.system.text import Map

SMALLEST_SIDE = 32
"""Some releases of the AV1 encoder crash on smaller pictures."""
OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
TASK = "task"
CAMERA_PREFIX = "observation.images."
_KEY = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
MAX_FPS = 240
_MAX_DENOMINATOR = 1001

ConfigLike = AnyPath | Mapping[str, Any]


def _check_key(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise ValueError(
            f"{key!r} is not a feature's name; use up to 128 letters, digits, _, . or -"
        )
    if key in (*OWN_COLUMNS, TASK):
        raise ValueError(f"LeRobot has a {key} of its own; choose another name")
    return key


Signals = Annotated[
    list[SignalText], BeforeValidator(lambda own: [own] if isinstance(own, str) else own)
]
Side = Annotated[int, Field(strict=True, ge=SMALLEST_SIDE, le=8192)]


class Feature(Options):
    """Numbers or a camera. Plain text, or a list of texts, stands for `signal`."""

    signal: Signals | None = Field(
        None, min_length=1, description="The signals whose numbers it has, side by side."
    )
    names: list[str] | None = Field(
        None,
        min_length=1,
        description="Which joints it has, and in what order. If its numbers are not named, these "
        "become their names.",
    )
    topic: TopicName | None = Field(None, description="A camera's Image or CompressedImage topic.")
    size: list[Side] | None = Field(
        None,
        description="The width and the height that a camera's pictures are scaled to. The default "
        "is those of its first.",
    )
    depth: Switch | None = Field(
        None, description="Whether a camera gives depth. By default its encoding says."
    )
    method: Literal["previous", "nearest", "linear"] = Field(
        "previous", description="Which sample a frame gets. A camera cannot be `linear`."
    )
    tolerance: Annotated[int, BeforeValidator(parse_limit), TEXT_SCHEMA] | None = Field(
        None, description="How far from a frame its sample may be, or `none` for any distance."
    )
    offset: Annotated[int, BeforeValidator(parse_signed_duration), TEXT_SCHEMA] = Field(
        0, description="It is taken this much after each frame, or before if that is negative."
    )

    @model_validator(mode="after")
    def _check_kind(self) -> Feature:
        if bool(self.signal) == bool(self.topic):
            raise ValueError("give either a signal, or a camera's topic")
        if self.signal and (self.size is not None or self.depth is not None):
            raise ValueError("size and depth are a camera's; give its topic in place of signal")
        if self.topic and (self.names or self.method == "linear"):
            raise ValueError("a camera takes no names, and cannot be linear; remove that")
        if self.size is not None and len(self.size) != 2:
            raise ValueError("write a size as its width and its height, like [640, 480]")
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError("a name is given twice; give each once")
        return self


class Task(Options):
    """What the robot is asked to do. Give one key. Plain text stands for `text`."""

    text: str | None = Field(None, description="The task of every frame.")
    signal: SignalText | None = Field(None, description="Each frame has this signal's last text.")
    tag: Annotated[str, AfterValidator(check_tag_key)] | None = Field(
        None, description="Each episode has the value that this tag has at its end."
    )

    @model_validator(mode="after")
    def _check_one(self) -> Task:
        if len(self.plain()) != 1:
            raise ValueError(
                "write the task as text, as { signal: /task.data } or as { tag: task }"
            )
        return self


class VideoOptions(Options):
    """How colour cameras are encoded. Depth is always coded with no further loss."""

    codec: Literal["av1", "h264"] = Field("av1", description="The codec.")
    crf: int = Field(30, strict=True, ge=1, le=51, description="Less is better, and larger.")
    file_size: PositiveSize = Field(
        200 * 2**20, description="A new file begins where an episode would take one past this."
    )


class DatasetConfig(Options):
    """What a LeRobot dataset is made of."""

    fps: Number = Field(description="The frames a second, from 1 to 240.")
    robot_type: str | None = Field(None, description="What the metadata calls the robot.")
    episodes: ConditionText | None = Field(
        None,
        description="Each span in which this condition holds is an episode. By default each "
        "recording, run or incident is one.",
    )
    task: Annotated[Task, or_text(Task, "text")] = Field(description="What the robot is to do.")
    features: dict[Annotated[str, AfterValidator(_check_key)], Feature] = Field(
        min_length=1, max_length=200, description="Each feature, by its name in the dataset."
    )
    clock: Literal["log", "header", "publish", "event", "sim"] = Field(
        "log", description="The time that frames and samples are matched on."
    )
    on_gap: Literal["skip", "split"] = Field(
        "skip", description="Whether an episode with a gap is left out, or its good stretches kept."
    )
    video: VideoOptions = Field(VideoOptions(), description="How colour cameras are encoded.")

    @field_validator("fps")
    @classmethod
    def _check_fps(cls, fps: float) -> float:
        if not 1 <= fps <= MAX_FPS:
            raise ValueError(f"{fps} is out of range; make it from 1 to {MAX_FPS}")
        return fps

    @field_validator("features", mode="before")
    @classmethod
    def _spell_out(cls, features: Any) -> Any:
        """Text under a camera's name is its topic."""

        def whole(key: object, given: Any) -> Any:
            is_camera = isinstance(given, str) and str(key).startswith(CAMERA_PREFIX)
            is_short = isinstance(given, (str, list))
            return {"topic" if is_camera else "signal": given} if is_short else given

        if not isinstance(features, dict):
            return features
        return {key: whole(key, given) for key, given in features.items()}

    @property
    def rate(self) -> Fraction:
        """The frames a second, as the fraction that was meant."""
        return Fraction(self.fps).limit_denominator(_MAX_DENOMINATOR)


def read_config(given: ConfigLike) -> DatasetConfig:
    """The file at a path, or one that has this content. Raises ConfigError."""
    if isinstance(given, (str, os.PathLike)):
        document = _ConfigDocument(read_pipeline_text(Path(given), "dataset"), str(given))
    else:
        document = _ConfigDocument(json.dumps(given), "config")
    return document.whole(DatasetConfig)


class _ConfigDocument(Document):
    has_version = False

    def _check_root(self) -> None:
        if not isinstance(self._root, Map):
            message = "this describes no dataset; start from `thadam lerobot SOURCE --init`"
            raise ConfigError([Mistake((), "config.invalid", message, self.name, 1)])
