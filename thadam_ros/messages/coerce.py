"""Fitting decoded Arrow values to a declared field type, and marking those that do not fit."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.messages.view import Fault, ReadResult, faults_where
from thadam_ros.model.arrays import (
    Array,
    Mask,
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


def coerce(values: pa.Array, kind: FieldType, clock: TimeFormat) -> ReadResult:
    """`values` as `kind`, with a fault for each that does not fit. `clock` is for reading times."""
    source = values.type
    if source == kind.arrow:
        return ReadResult(values)
    if pa.types.is_list(source):
        return _coerce_lists(values, kind, clock)
    if kind.depth:
        return _mismatch(values, kind)
    if source == TIMESTAMP:
        if kind.is_integer:
            return coerce(values.view(pa.int64()), kind, clock)
    elif pa.types.is_integer(source) or pa.types.is_floating(source):
        if kind.is_number:
            return _as_number(values, kind)
        if kind.base == "ts":
            return _number_as_time(values, clock)
    elif source == pa.string():
        if kind.base == "bytes":
            return ReadResult(values.view(kind.arrow))
        if kind.base == "ts":
            return _text_as_time(values, clock)
    return _mismatch(values, kind)


def _coerce_lists(lists: pa.Array, kind: FieldType, clock: TimeFormat) -> ReadResult:
    if kind.depth:
        elements = coerce(lists.flatten(), kind.element, clock)
        return elements.grouped(list_lengths(lists), is_null(lists))
    if kind.base == "bytes" and lists.type.value_type == pa.uint8():
        return ReadResult(_as_bytes(lists))
    return _mismatch(lists, kind)


def _mismatch(values: pa.Array, kind: FieldType) -> ReadResult:
    """Nulls in place of values of another kind, with a fault for each that was not null."""
    return ReadResult(pa.nulls(len(values), kind.arrow), faults_where(~is_null(values), Fault.KIND))


def as_text(raw: pa.Array) -> ReadResult:
    """Binary values as strings, with U+FFFD for what is not UTF-8."""
    _, data = bytes_of(raw)
    is_ascii = data.max(initial=0) < 128
    if is_ascii:
        return ReadResult(raw.view(pa.string()))
    try:
        return ReadResult(raw.cast(pa.string()))
    except pa.ArrowInvalid:
        originals = raw.to_pylist()
    texts = [None if value is None else value.decode(errors="replace") for value in originals]
    pairs = zip(texts, originals, strict=True)
    changed = np.array([text is not None and text.encode() != original for text, original in pairs])
    return ReadResult(pa.array(texts, pa.string()), faults_where(changed, Fault.INVALID_UTF8))


def _as_bytes(lists: pa.Array) -> pa.Array:
    offsets = offsets_of(list_lengths(lists)).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(to_numpy(lists.flatten()))]
    joined = pa.Array.from_buffers(pa.binary(), len(lists), buffers)
    return pc.if_else(lists.is_valid(), joined, None) if lists.null_count else joined


def _as_number(values: pa.Array, kind: FieldType) -> ReadResult:
    numbers = to_numpy(values)
    width = int(kind.base[1:]) // 8
    with np.errstate(all="ignore"):
        converted = numbers.astype(np.dtype(f"{kind.base[0]}{width}"))
    fraction_faults = None
    if kind.is_float:
        outside = np.isinf(converted) & np.isfinite(numbers)
    elif numbers.dtype.kind == "f":
        low, high = INTEGER_RANGES[kind.base]
        outside = (numbers < float(low)) | (numbers >= float(high + 1))
        fraction_faults = faults_where(numbers != np.floor(numbers), Fault.KIND)
    else:
        outside = _integers_outside(numbers, *INTEGER_RANGES[kind.base])
    result = ReadResult(nullable(converted, is_null(values)), faults_where(outside, Fault.RANGE))
    return result.with_faults(fraction_faults)


def _integers_outside(numbers: Array, low: int, high: int) -> Mask:
    """Which numbers are out of range. Comparing them in their own type keeps that exact."""
    limits = np.iinfo(numbers.dtype)
    lowest = numbers.dtype.type(max(low, limits.min))
    highest = numbers.dtype.type(min(high, limits.max))
    outside: Mask = (numbers < lowest) | (numbers > highest)
    return outside


def _number_as_time(values: pa.Array, clock: TimeFormat) -> ReadResult:
    missing = is_null(values)
    numbers = to_numpy(values)
    scale = clock.scale
    if scale is None:
        return ReadResult(pa.nulls(len(values), TIMESTAMP), faults_where(~missing, Fault.BAD_TIME))
    bad = ~(np.abs(numbers.astype(np.float64)) < float(LATEST // scale))
    numbers = np.where(bad, 0, numbers)
    if numbers.dtype.kind == "f":
        # Scaling the whole number at once would round it to hundreds of nanoseconds.
        fraction, whole = np.modf(numbers.astype(np.float64))
        times = whole.astype(np.int64) * scale + np.rint(fraction * scale).astype(np.int64)
    else:
        times = numbers.astype(np.int64) * scale
    return ReadResult(timestamps(times, missing | bad), faults_where(bad, Fault.BAD_TIME))


def _text_as_time(values: pa.Array, clock: TimeFormat) -> ReadResult:
    all_zoned = pc.all(pc.match_substring_regex(values, _ZONED_TIME)).as_py()
    if all_zoned and clock.unit in (None, "rfc3339"):
        try:
            return ReadResult(values.cast(TIMESTAMP))
        except pa.ArrowInvalid:
            pass
    parsed = [None if text is None else clock.parse(text) for text in values.to_pylist()]
    times = pa.array(parsed, pa.int64()).view(TIMESTAMP)
    return ReadResult(times, faults_where(is_null(times) & ~is_null(values), Fault.BAD_TIME))
