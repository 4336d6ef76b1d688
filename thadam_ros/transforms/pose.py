"""`pose`: flag poses and transforms that cannot be right."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from thadam_ros.model.arrays import is_null, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.model.quality import Flag, Status, mark
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of


def column_layouts(prefix: str) -> list[list[str]]:
    """The seven columns of a pose, and those of a transform."""
    start = f"{prefix}." if prefix else ""
    return [
        [f"{start}{place}.{axis}" for axis in "xyz"] + [f"{start}{turn}.{axis}" for axis in "xyzw"]
        for place, turn in (("position", "orientation"), ("translation", "rotation"))
    ]


class PoseOptions(StepOptions):
    kind: Literal["pose"]
    prefix: str = "pose"
    frame_field: str | None = Field("header.frame_id", description="null skips the frame check.")
    quaternion_tolerance: float = Field(0.001, ge=0, strict=True)


class Pose(Step):
    options_type = PoseOptions
    reasons = {
        "pose_missing_field": "check the pointers of the pose's fields",
        "pose_not_finite": "the publisher sends NaN or infinity; fix it, or remove the pose step",
        "quaternion_not_unit": "have the publisher normalise it, or raise quaternion_tolerance",
        "missing_frame_id": "have the publisher set it, or set frame_field: null",
    }

    def __init__(self, options: PoseOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._options = options
        declared = {column.name for column in setup.columns} | setup.checks.excused
        layouts = column_layouts(options.prefix)
        self._names = max(layouts, key=lambda names: len(declared.intersection(names)))
        if absent := [name for name in self._names if name not in declared]:
            setup.at("prefix").error(
                f"the pose check needs the columns {', '.join(absent)}; declare them, or set prefix"
            )
        for name in declared.intersection(self._names):
            setup.at("prefix").number(name)
        if options.frame_field is not None:
            frame = setup.at("frame_field").column(options.frame_field)
            if frame and frame.type != FieldType("str"):
                setup.at("frame_field").error(f"{frame.name} is {frame.type}; choose a str column")

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        parts = [rows[name] for name in self._names]
        numbers = np.array([to_numpy(part) for part in parts], np.float64)
        missing, finite = np.array([is_null(part) for part in parts]), np.isfinite(numbers)
        with np.errstate(all="ignore"):
            error = np.abs(np.sqrt(np.square(numbers[3:]).sum(axis=0)) - 1)
            drifted = (finite & ~missing)[3:].all(axis=0) & (
                error > self._options.quaternion_tolerance
            )
        rows = mark(
            rows, np.logical_or.reduce(missing), Status.bad, Flag.INVALID, "pose_missing_field"
        )
        rows = mark(
            rows, ~np.logical_and.reduce(finite), Status.bad, Flag.INVALID, "pose_not_finite"
        )
        rows = mark(rows, drifted, Status.bad, Flag.OUT_OF_RANGE, "quaternion_not_unit")
        if self._options.frame_field is None:
            return rows
        frames = values_of(rows, self._options.frame_field)
        unnamed = to_numpy(pc.equal(frames, ""), fill=True)
        return mark(rows, unnamed, Status.bad, Flag.INVALID, "missing_frame_id")
