"""`pose`: flag poses and transforms that cannot be right."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from thadam_ros.model.arrays import is_null, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.model.quality import Flag, Status, add_finding
from thadam_ros.signals.geometry import QUATERNION_TOLERANCE, are_unit
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of

_QUATERNION = slice(3, None)
"""Where the quaternion is among a pose's seven columns."""


def column_layouts(prefix: str) -> list[list[str]]:
    """The seven columns of a pose, and those of a transform."""
    start = f"{prefix}." if prefix else ""
    return [
        _seven_columns(f"{start}position", f"{start}orientation"),
        _seven_columns(f"{start}translation", f"{start}rotation"),
    ]


def _seven_columns(vector: str, quaternion: str) -> list[str]:
    return [f"{vector}.{axis}" for axis in "xyz"] + [f"{quaternion}.{axis}" for axis in "xyzw"]


class PoseOptions(StepOptions):
    """Flag poses with missing or non-finite numbers, a non-unit quaternion, or no frame.

    A row that fails is `bad`, with the first of these reasons that applies: `pose_missing_field`,
    `pose_not_finite`, `quaternion_not_unit` or `missing_frame_id`. The third has the flag
    `OUT_OF_RANGE`, and the others `INVALID`.
    """

    prefix: str = Field(
        "pose",
        description="What comes before `position` and `orientation`, or `translation` and "
        "`rotation`, in the columns' names.",
    )
    frame_field: str | None = Field(
        "header.frame_id", description="The column that names the frame. `null` skips that check."
    )
    quaternion_tolerance: float = Field(
        QUATERNION_TOLERANCE,
        ge=0,
        strict=True,
        description="How far the quaternion's norm may be from 1.",
    )


class Pose(Step):
    """Marks bad poses and transforms, and passes every row on."""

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
        missing = np.array([is_null(part) for part in parts])
        finite = np.isfinite(numbers)
        any_missing = np.logical_or.reduce(missing)
        all_finite = np.logical_and.reduce(finite)
        has_quaternion = (finite & ~missing)[_QUATERNION].all(axis=0)
        is_unit = are_unit(numbers[_QUATERNION], self._options.quaternion_tolerance)
        not_unit = has_quaternion & ~is_unit

        rows = add_finding(rows, any_missing, Status.bad, Flag.INVALID, "pose_missing_field")
        rows = add_finding(rows, ~all_finite, Status.bad, Flag.INVALID, "pose_not_finite")
        rows = add_finding(rows, not_unit, Status.bad, Flag.OUT_OF_RANGE, "quaternion_not_unit")
        if self._options.frame_field is None:
            return rows
        frames = values_of(rows, self._options.frame_field)
        unnamed = to_numpy(pc.equal(frames, ""), fill=True)
        return add_finding(rows, unnamed, Status.bad, Flag.INVALID, "missing_frame_id")
