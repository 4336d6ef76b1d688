"""Rejected messages, kept with their reason and their bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Ints,
    concat_rows,
    gather_ranges,
    labels,
    no_rows,
    owners_of,
    timestamps,
    to_numpy,
)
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


_PAYLOADS = pa.schema(
    [
        ("_position", pa.int64()),
        ("type", pa.string()),
        ("raw", pa.binary()),
        ("raw_truncated", pa.bool_()),
    ]
)


def find_payloads(
    positions: Ints, batch: MessageBatch | None, kept: Iterable[pa.RecordBatch] = ()
) -> pa.RecordBatch:
    """The type and the first bytes of the message at each position, or nulls.

    They are looked for in `batch`, and in what earlier calls returned.
    """
    known = [no_rows(_PAYLOADS), *kept]
    if batch is not None:
        found = batch.keep(np.isin(batch.position, positions))
        types = pa.array([channel.type_name for channel in batch.channels], pa.string())
        columns = [
            found.position,
            types.take(found.channel),
            gather_ranges(found.data, found.start, np.minimum(found.size, MAX_RAW_BYTES)),
            found.size > MAX_RAW_BYTES,
        ]
        known.append(pa.RecordBatch.from_arrays(columns, schema=_PAYLOADS))
    payloads = concat_rows(known)
    return payloads.take(pc.index_in(positions, payloads["_position"]))


def reject_rows(
    rejects: Sequence[Rejects], payloads: pa.RecordBatch, dataset: str, recording: str
) -> pa.RecordBatch:
    """The rejects in arrival order. `payloads` has a row for each of them, in turn."""
    position = np.concatenate([part.position for part in rejects])
    cause = owners_of(np.array([len(part.position) for part in rejects]))
    constant = np.zeros(len(position), np.int32)
    columns = {
        "_log_time": timestamps(np.concatenate([part.log_time for part in rejects])),
        "_recording": labels([recording], constant),
        "_position": pa.array(position),
        "dataset": labels([dataset], constant),
        "topic": pa.array([topic for part in rejects for topic in part.topic], pa.string()),
        "error_code": labels([part.code for part in rejects], cause).dictionary_decode(),
        "reason": labels([part.reason for part in rejects], cause).dictionary_decode(),
        "type": payloads["type"],
        "raw": payloads["raw"],
        "raw_truncated": payloads["raw_truncated"].fill_null(False),
    }
    return pa.RecordBatch.from_pydict(columns).take(pc.sort_indices(columns["_position"]))


def admit(rows: pa.RecordBatch, budget: Budget) -> pa.RecordBatch:
    """As many of the first rejects as the budget has room for, counted before compression."""
    totals = np.cumsum(to_numpy(pc.binary_length(rows["raw"])).astype(np.int64) + _ROW_BYTES)
    count = int(np.searchsorted(totals, budget.room, "right"))
    if count and budget.reserve(int(totals[count - 1])):
        return rows[:count]
    return rows[:0]
