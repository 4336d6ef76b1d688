"""All that a step in another package needs. Its names stay as they are from release to release."""

from __future__ import annotations

import pyarrow as pa
from numpy.typing import ArrayLike

from thadam_ros.model.arrays import concat_rows, from_ipc, to_ipc, to_numpy, with_columns
from thadam_ros.model.options import Duration
from thadam_ros.model.quality import Flag, Status, add_finding
from thadam_ros.transforms.base import Holds, Step, StepContext, StepOptions, StepSetup

__all__ = [
    "Duration",
    "Holds",
    "Step",
    "StepContext",
    "StepOptions",
    "StepSetup",
    "concat_rows",
    "flag",
    "from_ipc",
    "to_ipc",
    "with_columns",
]


def flag(
    rows: pa.RecordBatch, marked: pa.Array | ArrayLike, reason: str, is_bad: bool = False
) -> pa.RecordBatch:
    """`rows`, with those that are `marked` made uncertain or bad. A null marks nothing."""
    hit = to_numpy(pa.array(marked, pa.bool_()).fill_null(False))
    return add_finding(rows, hit, Status.bad if is_bad else Status.uncertain, Flag.INVALID, reason)
