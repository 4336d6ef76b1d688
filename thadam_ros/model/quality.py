"""A row's quality: a status, or-ed flags, and the first finding of the worst status."""

from __future__ import annotations

from enum import IntEnum, IntFlag
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Array, Mask, labels, to_numpy, with_columns


class Status(IntEnum):
    """How far a row can be trusted. A greater value is worse."""

    good = 0
    uncertain = 1
    bad = 2


class Flag(IntFlag):
    """The bits of `_quality_flags`, one for each kind of finding."""

    OUT_OF_RANGE = 1
    CLOCK_SKEW = 2
    MISSING_TIME = 4
    OUT_OF_ORDER = 8
    DUPLICATE = 16
    STALE = 32
    SEQUENCE_GAP = 64
    DECODE_ERROR = 128
    INVALID = 256


FlagName = Literal[
    "OUT_OF_RANGE",
    "CLOCK_SKEW",
    "MISSING_TIME",
    "OUT_OF_ORDER",
    "DUPLICATE",
    "STALE",
    "SEQUENCE_GAP",
    "DECODE_ERROR",
    "INVALID",
]
STATUS_NAMES = [status.name for status in Status]


def good_quality(count: int) -> dict[str, pa.Array]:
    """The quality columns of rows with no finding. In flight, the status is its number."""
    return {
        "_quality_status": pa.array(np.zeros(count, np.uint8)),
        "_quality_flags": pa.array(np.zeros(count, np.int32)),
        "_quality_reason": pa.nulls(count, pa.string()),
    }


def status_names(statuses: Array) -> pa.Array:
    """The `_quality_status` column as it is stored: names in place of numbers."""
    return labels(STATUS_NAMES, statuses)


def add_finding(
    rows: pa.RecordBatch, hit: Mask, status: Status, flag: int, reason: str
) -> pa.RecordBatch:
    """Add one finding to the rows in `hit`."""
    if not hit.any():
        return rows
    statuses = to_numpy(rows["_quality_status"])
    flags = to_numpy(rows["_quality_flags"])
    worse = hit & (statuses < int(status))
    changes = {
        "_quality_status": pa.array(np.where(worse, np.uint8(status), statuses)),
        "_quality_flags": pa.array(np.where(hit, flags | np.int32(flag), flags)),
        "_quality_reason": pc.if_else(pa.array(worse), reason, rows["_quality_reason"]),
    }
    return with_columns(rows, changes)
