"""Rejected messages, kept with their reason and their bytes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import gather_ranges, labels, owners_of, timestamps, to_numpy
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.counts import Rejects
from thadam_ros.system.disk import Budget

MAX_RAW_BYTES = 64 * 1024
_ROW_BYTES = 64
COLUMNS = tuple(
    Column(id, name, FieldType(base))
    for id, name, base in (
        (1, "_log_time", "ts"),
        (11, "_recording", "str"),
        (12, "_position", "i64"),
        (20, "dataset", "str"),
        (21, "topic", "str"),
        (22, "type", "str"),
        (23, "error_code", "str"),
        (24, "reason", "str"),
        (25, "raw", "bytes"),
        (26, "raw_truncated", "bool"),
    )
)


def reject_rows(
    rejects: Sequence[Rejects], batch: MessageBatch | None, dataset: str, recording: str
) -> pa.RecordBatch:
    """The rejects in arrival order. With no `batch`, as for a window's row, there is no payload."""
    position = np.concatenate([part.position for part in rejects])
    cause = owners_of(np.array([len(part.position) for part in rejects]))
    count, constant = len(position), np.zeros(len(position), np.int32)
    columns = {
        "_log_time": timestamps(np.concatenate([part.log_time for part in rejects])),
        "_recording": labels([recording], constant),
        "_position": pa.array(position),
        "dataset": labels([dataset], constant),
        "topic": pa.array([topic for part in rejects for topic in part.topic], pa.string()),
        "error_code": labels([part.code for part in rejects], cause).dictionary_decode(),
        "reason": labels([part.reason for part in rejects], cause).dictionary_decode(),
        "type": pa.nulls(count, pa.string()),
        "raw": pa.nulls(count, pa.binary()),
        "raw_truncated": pa.array(np.zeros(count, bool)),
    }
    if batch is not None:
        found = batch.take(np.searchsorted(batch.position, position))
        types = pa.array([channel.type_name for channel in batch.channels], pa.string())
        columns |= {
            "type": types.take(found.channel),
            "raw": gather_ranges(found.data, found.start, np.minimum(found.size, MAX_RAW_BYTES)),
            "raw_truncated": pa.array(found.size > MAX_RAW_BYTES),
        }
    return pa.RecordBatch.from_pydict(columns).take(pc.sort_indices(columns["_position"]))


def admit(rows: pa.RecordBatch, budget: Budget) -> pa.RecordBatch:
    """As many of the first rejects as the budget has room for, counted before compression."""
    totals = np.cumsum(to_numpy(pc.binary_length(rows["raw"])).astype(np.int64) + _ROW_BYTES)
    count = int(np.searchsorted(totals, budget.room, "right"))
    return rows[: count if count and budget.take(int(totals[count - 1])) else 0]
