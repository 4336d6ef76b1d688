"""Small bridges between NumPy and Arrow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from thadam_ros.model.columns import TIMESTAMP

Array = NDArray[Any]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def offsets_of(counts: Array) -> Ints:
    """The n + 1 boundaries of n runs with these lengths."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def owners_of(counts: Array) -> Ints:
    """For each element of consecutive runs, the number of its run."""
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)


def ranks_of(counts: Array) -> Ints:
    """For each element of consecutive runs, its index within its run."""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1], dtype=np.int64) - np.repeat(offsets[:-1], counts)


def gather(data: Array, where: Array, dtype: str | np.dtype[Any]) -> Array:
    """The values of `dtype` that begin at these byte offsets of `data`, aligned or not."""
    kind = np.dtype(dtype)
    size = max(len(data) - kind.itemsize + 1, 0)
    at_every_byte = np.ndarray((size,), kind, data.data, strides=(1,))
    values: Array = at_every_byte[where]
    return values


def gather_ranges(data: Array, start: Array, length: Array) -> pa.Array:
    """A binary array of copies of these byte ranges of `data`."""
    bounds = np.empty(2 * len(start) + 1, np.int32)
    bounds[0:-1:2] = start
    bounds[1::2] = start + length
    bounds[-1] = len(data)
    # Every second element of this array is a range; those between are never looked at.
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    overlay = pa.Array.from_buffers(pa.binary(), 2 * len(start), buffers)
    return pc.take(overlay, pa.array(np.arange(0, len(overlay), 2)), boundscheck=False)


def bytes_of(array: pa.Array) -> tuple[Array, Array]:
    """The offsets and the underlying bytes of a string or binary array."""
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)
    return bounds, np.frombuffer(data or b"", np.uint8)


def make_list(counts: Array, values: pa.Array, missing: Mask | None = None) -> pa.Array:
    """Group `values` into lists of these lengths. A missing list must have length 0."""
    mask = None
    if missing is not None and missing.any():
        mask = pa.array(missing)
    return pa.ListArray.from_arrays(offsets_of(counts).astype(np.int32), values, mask=mask)


def list_lengths(array: pa.Array) -> Array:
    """The length of each list; 0 where it is null."""
    if pa.types.is_dictionary(array.type):
        return np.append(list_lengths(array.dictionary), 0)[to_numpy(array.indices, -1)]
    lengths: Array = np.diff(array.offsets.to_numpy())
    return np.where(is_null(array), 0, lengths) if array.null_count else lengths


def leaves(array: pa.Array) -> tuple[pa.Array, Ints | None]:
    """The scalars inside any depth of list, and the row of each (None if already scalars)."""
    rows = None
    while pa.types.is_list(array.type):
        lengths = list_lengths(array)
        rows = owners_of(lengths) if rows is None else np.repeat(rows, lengths)
        array = array.flatten()
    return array, rows


def any_leaf(array: pa.Array, hit: Mask) -> Mask:
    """For each row of `array`, whether any of its scalars is marked in `hit`."""
    if not pa.types.is_list(array.type):
        return hit
    result = np.zeros(len(array), bool)
    if hit.any():
        _, rows = leaves(array)
        if rows is not None:
            result[rows[hit]] = True
    return result


def scalars(array: pa.Array) -> pa.Array:
    """The scalars inside any depth of list."""
    while pa.types.is_list(array.type):
        array = array.flatten()
    return array


def map_scalars(values: pa.Array, replacement: pa.Array) -> pa.Array:
    """`values` with the scalars inside its lists replaced."""
    if not pa.types.is_list(values.type):
        return replacement
    inner = map_scalars(values.flatten(), replacement)
    return make_list(list_lengths(values), inner, is_null(values))


def is_null(array: pa.Array) -> Mask:
    """Which rows of `array` are null."""
    return to_numpy(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def to_numpy(array: pa.Array, fill: float = 0) -> Array:
    """Numbers, booleans or timestamps (as nanoseconds), with `fill` for null."""
    if pa.types.is_timestamp(array.type):
        array = array.view(pa.int64())
    if array.null_count:
        array = array.fill_null(bool(fill) if pa.types.is_boolean(array.type) else fill)
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def floats_of(array: pa.Array) -> Array:
    """Any numbers as floats, with NaN for null."""
    return to_numpy(array.cast(pa.float64(), safe=False), np.nan)


def nanoseconds(times: pa.Array) -> Ints:
    """Timestamps of any unit as nanoseconds, with 0 for null."""
    return to_numpy(times.cast(TIMESTAMP))


def nullable(values: Array, missing: Mask) -> pa.Array:
    """An Arrow array of `values`, with null in the `missing` rows."""
    if not missing.any():
        return pa.array(values)
    if missing.all():
        return pa.nulls(len(values), pa.from_numpy_dtype(values.dtype))
    return pa.array(values, mask=missing)


def spread(values: pa.Array, rows: Mask) -> pa.Array:
    """`values` in the rows that are marked, and null in the others."""
    return values if rows.all() else values.take(nullable(np.cumsum(rows) - 1, ~rows))


def timestamps(nanoseconds: Array, missing: Mask | None = None) -> pa.Array:
    """A UTC timestamp array, with null in the `missing` rows."""
    plain = pa.array(nanoseconds) if missing is None else nullable(nanoseconds, missing)
    return plain.view(TIMESTAMP)


def labels(choices: Sequence[str], picks: Array) -> pa.Array:
    """A string column of few distinct values, held as a dictionary so that it costs little."""
    return pa.DictionaryArray.from_arrays(
        picks.astype(np.int32, copy=False), pa.array(choices, pa.string()), safe=False
    )


def to_ipc(rows: pa.RecordBatch) -> bytes:
    """`rows` as an Arrow IPC stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    return bytes(sink.getvalue())


def from_ipc(blob: bytes) -> pa.RecordBatch:
    """The rows that `to_ipc` wrote."""
    return pa.ipc.open_stream(blob).read_next_batch()


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    """An empty batch."""
    return pa.RecordBatch.from_arrays([pa.nulls(0, own.type) for own in schema], schema=schema)


def concat_rows(parts: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """The rows of all `parts` in one batch. Nothing is copied unless several have rows."""
    filled = [part for part in parts if len(part)]
    if not filled:
        filled = list(parts[:1])
    return filled[0] if len(filled) == 1 else pa.concat_batches(filled)


def with_columns(rows: pa.RecordBatch, changes: dict[str, pa.Array]) -> pa.RecordBatch:
    """`rows` with these columns replaced or added."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True)) | changes
    return pa.RecordBatch.from_pydict(columns)


def keep_rows(rows: pa.RecordBatch, keep: Mask) -> pa.RecordBatch:
    """The rows marked in `keep`. Nothing is copied if that is all of them."""
    return rows if keep.all() else rows.filter(pa.array(keep))


def group_rows(
    rows: pa.RecordBatch, names: Sequence[str]
) -> Iterator[tuple[tuple[str, ...], Ints | slice]]:
    """Each distinct value of some columns, as text, and the rows that have it."""
    columns = [_encoded(rows[name]) for name in names]
    codes = np.zeros(len(rows), np.int64)
    for column in columns:
        if len(column.dictionary) > 1:
            codes = codes * len(column.dictionary) + to_numpy(column.indices)
    groups: Sequence[Ints | slice] = [slice(0, None)]
    if codes.any():
        order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    for group in groups:
        yield tuple(str(column[first_of(group)].as_py()) for column in columns), group


def split_rows(
    rows: pa.RecordBatch, names: Sequence[str]
) -> Iterator[tuple[tuple[str, ...], pa.RecordBatch]]:
    """`group_rows`, with the rows themselves."""
    for key, own in group_rows(rows, names):
        yield key, rows if isinstance(own, slice) else rows.take(own)


def first_of(group: Ints | slice) -> int:
    """The first row of a group."""
    return 0 if isinstance(group, slice) else int(group[0])


def _encoded(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type) and not column.null_count:
        return column
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), ", ")
    return column.cast(pa.string()).fill_null("").dictionary_encode()


def place_of(keys: pa.Array, key: str) -> Ints:
    """Where `key` first is in each list of text, or -1."""
    if pa.types.is_dictionary(keys.type):
        return np.append(place_of(keys.dictionary, key), -1)[to_numpy(keys.indices, -1)]
    lengths = list_lengths(keys)
    hits = np.flatnonzero(to_numpy(pc.equal(keys.flatten().cast(pa.string()), key)))
    rows, first = np.unique(owners_of(lengths)[hits], return_index=True)
    places = np.full(len(keys), -1, np.int64)
    places[rows] = ranks_of(lengths)[hits[first]]
    return places
