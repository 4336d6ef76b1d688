"""Fitting decoded Arrow values to a declared field type, and marking those that do not fit."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.messages.view import Fault, Read, faults_where
from thadam_ros.model.arrays import (
    bytes_of,
    is_null,
    list_lengths,
    nullable,
    offsets_of,
    timestamps,
    to_numpy,
)
from thadam_ros.model.columns import INTEGER_RANGES, TIMESTAMP, FieldType
from thadam_ros.model.times import LATEST, TimeFormat

_ZONED_TIME = r"^(19[7-9]|2[01]\d)\d-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)$"


def coerce(values: pa.Array, kind: FieldType, clock: TimeFormat) -> Read:
    source, target = values.type, kind.arrow
    if source == target:
        return Read(values)
    if pa.types.is_list(source):
        if kind.depth:
            elements = coerce(values.flatten(), kind.element, clock)
            return elements.grouped(list_lengths(values), is_null(values))
        if kind.base == "bytes" and source.value_type == pa.uint8():
            return Read(_as_bytes(values))
    elif kind.depth:
        pass
    elif source == TIMESTAMP:
        if kind.is_integer:
            return coerce(values.view(pa.int64()), kind, clock)
    elif pa.types.is_integer(source) or pa.types.is_floating(source):
        if kind.is_number:
            return _as_number(values, kind)
        if kind.base == "ts":
            return _number_as_time(values, clock)
    elif source == pa.string() and kind.base in ("bytes", "ts"):
        return Read(values.view(target)) if kind.base == "bytes" else _text_as_time(values, clock)
    return Read(pa.nulls(len(values), target), faults_where(~is_null(values), Fault.KIND))


def as_text(raw: pa.Array) -> Read:
    """Binary values as strings, with U+FFFD for what is not UTF-8."""
    if bytes_of(raw)[1].max(initial=0) < 128:
        return Read(raw.view(pa.string()))
    try:
        return Read(raw.cast(pa.string()))
    except pa.ArrowInvalid:
        originals = raw.to_pylist()
    texts = [value.decode(errors="replace") for value in originals]
    changed = np.array([t.encode() != value for t, value in zip(texts, originals, strict=True)])
    return Read(pa.array(texts, pa.string()), faults_where(changed, Fault.INVALID_UTF8))


def _as_bytes(lists: pa.Array) -> pa.Array:
    offsets = offsets_of(list_lengths(lists)).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(to_numpy(lists.flatten()))]
    joined = pa.Array.from_buffers(pa.binary(), len(lists), buffers)
    return pc.if_else(lists.is_valid(), joined, None) if lists.null_count else joined


def _as_number(values: pa.Array, kind: FieldType) -> Read:
    numbers, dtype = to_numpy(values), np.dtype(f"{kind.base[0]}{int(kind.base[1:]) // 8}")
    with np.errstate(all="ignore"):
        result = numbers.astype(dtype)
    fraction = None
    if kind.is_float:
        outside = np.isinf(result) & np.isfinite(numbers)
    elif numbers.dtype.kind == "f":
        low, high = INTEGER_RANGES[kind.base]
        outside = (numbers < float(low)) | (numbers >= float(high + 1))
        fraction = faults_where(numbers != np.floor(numbers), Fault.KIND)
    else:
        (low, high), own, exact = (
            INTEGER_RANGES[kind.base],
            np.iinfo(numbers.dtype),
            numbers.dtype.type,
        )
        outside = (numbers < exact(max(low, own.min))) | (numbers > exact(min(high, own.max)))
    return Read(nullable(result, is_null(values)), faults_where(outside, Fault.RANGE)).also(
        fraction
    )


def _number_as_time(values: pa.Array, clock: TimeFormat) -> Read:
    missing, numbers, scale = is_null(values), to_numpy(values), clock.scale
    if scale is None:
        return Read(pa.nulls(len(values), TIMESTAMP), faults_where(~missing, Fault.BAD_TIME))
    bad = ~(np.abs(numbers.astype(np.float64)) < float(LATEST // scale))
    numbers = np.where(bad, 0, numbers)
    if numbers.dtype.kind == "f":
        # Scaling the whole number at once would round it to hundreds of nanoseconds.
        fraction, whole = np.modf(numbers.astype(np.float64))
        times = whole.astype(np.int64) * scale + np.rint(fraction * scale).astype(np.int64)
    else:
        times = numbers.astype(np.int64) * scale
    return Read(timestamps(times, missing | bad), faults_where(bad, Fault.BAD_TIME))


def _text_as_time(values: pa.Array, clock: TimeFormat) -> Read:
    regular = pc.all(pc.match_substring_regex(values, _ZONED_TIME)).as_py()
    if regular and clock.unit in (None, "rfc3339"):
        try:
            return Read(values.cast(TIMESTAMP))
        except pa.ArrowInvalid:
            pass
    parsed = [None if text is None else clock.parse(text) for text in values.to_pylist()]
    times = pa.array(parsed, pa.int64()).view(TIMESTAMP)
    return Read(times, faults_where(is_null(times) & ~is_null(values), Fault.BAD_TIME))
