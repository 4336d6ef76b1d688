"""Decoding JSON payloads. Each is parsed alone, so a bad one cannot disturb the others."""

from __future__ import annotations

import base64
import binascii
import json
from codecs import BOM_UTF8
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from thadam_ros.messages.coerce import coerce
from thadam_ros.messages.view import (
    HEADER_STAMP,
    Decoded,
    Fault,
    ReadResult,
    Tokens,
    View,
    array_index,
    faults_where,
    split_dots,
)
from thadam_ros.model.arrays import Array, Ints, Mask, bytes_of, offsets_of, owners_of, to_numpy
from thadam_ros.model.columns import INTEGER_RANGES, FieldType
from thadam_ros.model.times import SECOND, TimeFormat

_WRONG_KIND = object()
"""Stands for a value that a `*` expected to be a list. No field type accepts it."""
_NONE_TYPE = type(None)
_FLOAT_LIMIT = 2**1023
"""Integers smaller than this are sure to convert to a float."""
_STAMP_PART_LIMIT = 2**32


def decode_json(payloads: pa.Array, rows: Ints, result: Decoded) -> None:
    """Parse `payloads` (binary or string), which are these rows of a batch, into `result`."""
    bounds, data = bytes_of(payloads)
    blob = data.tobytes()
    texts = [blob[start:end] for start, end in pairwise(bounds.tolist())]
    try:
        documents = list(map(from_json, texts))
    except ValueError:
        texts, documents, rows = _parse_each(texts, rows, result)

    @cache
    def exact() -> list[Any]:
        return [json.loads(text, parse_float=_decimal) for text in texts]

    result.views.append((rows, JsonView(documents, exact)))


def _decimal(text: str) -> Decimal:
    try:
        return Decimal(text)
    except InvalidOperation:  # The exponent is too long, so it is zero or infinite.
        return Decimal(float(text))


def _parse_each(
    texts: list[bytes], rows: Ints, result: Decoded
) -> tuple[list[bytes], list[Any], Ints]:
    """The texts, documents and rows that parse, once bad UTF-8 and any BOM are dealt with."""
    kept = []
    documents = []
    parsed = np.zeros(len(texts), bool)
    repaired = np.zeros(len(texts), bool)
    for row, text in enumerate(texts):
        clean = text.decode(errors="replace").encode()
        repaired[row] = clean != text
        clean = clean.removeprefix(BOM_UTF8)
        try:
            documents.append(from_json(clean))
        except ValueError:
            continue
        kept.append(clean)
        parsed[row] = True
    reason = "the payload is not JSON, or nests deeper than 200 levels"
    result.fail(rows[~parsed], "decode.invalid_payload", reason)
    result.invalid_utf8.append(rows[repaired])
    return kept, documents, rows[parsed]


class JsonView:
    """A `View` of parsed JSON values.

    `exact` gives the same values with decimals for floats, for times that need every digit.
    """

    def __init__(self, values: list[Any], exact: Callable[[], list[Any]]) -> None:
        self.values = values
        self._exact = exact

    def __len__(self) -> int:
        return len(self.values)

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> ReadResult:
        values = _pick(self.values, tokens)
        if kind.base == "ts" and (kind.depth or float in map(type, values)):
            values = _pick(self._exact(), tokens)
        return _column(values, kind, clock)

    def read_as_text(self, tokens: Tokens, kind: FieldType) -> ReadResult:
        """The values at a pointer as text, whatever their kind."""
        texts = [_as_text(value, kind.depth) for value in _pick(self.values, tokens)]
        return _column(texts, kind, TimeFormat())

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        def exact_elements() -> list[Any]:
            _, exact, _ = _elements_at(self._exact(), tokens)
            return exact

        counts, elements, not_list = _elements_at(self.values, tokens)
        return counts, JsonView(elements, exact_elements), faults_where(not_list, Fault.KIND)

    def header_stamps(self) -> Ints:
        headers = _pick(self.values, HEADER_STAMP[:1])
        if not any(headers):
            return np.zeros(len(self), np.int64)
        stamps = [_stamp(value) for value in _pick(headers, HEADER_STAMP[1:])]
        return to_numpy(pa.array(stamps, pa.int64()))

    def is_stamp(self, tokens: Tokens) -> bool:
        return split_dots(tokens) == HEADER_STAMP

    def malformed_stamps(self, tokens: Tokens) -> Mask:
        stamps = _pick(self.values, tokens)
        if dict not in map(type, stamps):
            return np.zeros(len(self), bool)
        return np.array(list(map(_is_malformed, stamps)), bool)


def _as_text(value: Any, depth: int) -> Any:
    """Text as it is and any other value as JSON, inside `depth` levels of list."""
    if depth and type(value) is list:
        return [_as_text(element, depth - 1) for element in value]
    if value is None or value is _WRONG_KIND or type(value) is str:
        return value
    return json.dumps(value, ensure_ascii=False)


def _is_malformed(stamp: Any) -> bool:
    if _stamp(stamp) is None:
        return False
    return not 0 <= stamp.get("nanosec", stamp.get("nsec")) < SECOND


def _pick(values: list[Any], tokens: Tokens) -> list[Any]:
    """What each value has at a pointer, or None."""
    if len(tokens) == 1 and tokens[0] != "*" and "." not in tokens[0]:
        key = tokens[0]
        return [
            value.get(key) if type(value) is dict else _follow(value, tokens) for value in values
        ]
    return [_follow(value, tokens) for value in values]


def _follow(value: Any, tokens: Tokens) -> Any:
    for depth, token in enumerate(tokens):
        if type(value) is dict:
            if token not in value and "." in token:
                return _follow(value, (*token.split("."), *tokens[depth + 1 :]))
            value = value.get(token)
        elif type(value) is not list:
            return _WRONG_KIND if token == "*" and value is not None else None
        elif token == "*":
            return [_follow(element, tokens[depth + 1 :]) for element in value]
        else:
            index = array_index(token)
            value = value[index] if index is not None and index < len(value) else None
    return value


def _elements_at(values: list[Any], tokens: Tokens) -> tuple[Ints, list[Any], Array]:
    """`_flatten` for the lists at a pointer, with one more level flattened for each `*`."""
    counts, elements, not_list = _flatten(_pick(values, tokens))
    for _ in range(tokens.count("*")):
        inner_counts, elements, inner_not_list = _flatten(elements)
        not_list[owners_of(counts)[inner_not_list]] = True
        counts = np.diff(offsets_of(inner_counts)[offsets_of(counts)])
    return counts, elements, not_list


def _flatten(values: list[Any]) -> tuple[Ints, list[Any], Array]:
    """The lengths and the elements of lists, and which values are neither a list nor null."""
    lists = [value if type(value) is list else () for value in values]
    not_list = np.array([value is not None and type(value) is not list for value in values], bool)
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return lengths, list(chain(*lists)), not_list


def _column(values: list[Any], kind: FieldType, clock: TimeFormat) -> ReadResult:
    if kind.depth:
        counts, elements, not_list = _flatten(values)
        missing = np.array([value is None for value in values], bool)
        lists = _column(elements, kind.element, clock).grouped(counts, missing)
        return lists.with_faults(faults_where(not_list, Fault.KIND))
    natural = _as_uniform_array(values, kind)
    if natural is not None:
        return coerce(natural, kind, clock)
    converted = [None if value is None else _convert(value, kind, clock) for value in values]
    faults = np.array([value if isinstance(value, Fault) else 0 for value in converted], np.uint8)
    valid = [None if isinstance(value, Fault) else value for value in converted]
    if kind.base == "f64":
        pairs = zip(values, valid, strict=True)
        faults[[type(old) is int and new not in (old, None) for old, new in pairs]] = Fault.ROUNDED
    natural = pa.array(valid, pa.float64() if kind.is_float else kind.arrow)
    return coerce(natural, kind, clock).with_faults(faults if faults.any() else None)


def _as_uniform_array(values: list[Any], kind: FieldType) -> pa.Array | None:
    """The values as one Arrow array, if they are all of a kind that converts exactly."""
    present = set(map(type, values)) - {_NONE_TYPE}
    if kind.is_float and present <= {int, float}:
        natural = pa.float64()
    elif present == {int}:
        natural = pa.uint64() if kind.base == "u64" else pa.int64()
    elif present == {str} and kind.base != "bytes":
        natural = pa.string()
    elif present <= {bool}:
        natural = pa.bool_()
    else:
        return None
    try:
        return pa.array(values, natural)
    except (pa.ArrowException, OverflowError):
        return None


def _convert(value: Any, kind: FieldType, clock: TimeFormat) -> object:
    """One value as `kind`, or the Fault that prevents it."""
    if kind.base == "ts":
        is_plain = type(value) in (int, str, Decimal)
        time = clock.parse(value) if is_plain else _stamp(value)
        return Fault.BAD_TIME if time is None else time
    if kind.is_number and type(value) in (int, float):
        if kind.is_float:
            if type(value) is int and abs(value) >= _FLOAT_LIMIT:
                return Fault.RANGE
            return float(value)
        if type(value) is float and not value.is_integer():
            return Fault.KIND
        low, high = INTEGER_RANGES[kind.base]
        return int(value) if low <= value <= high else Fault.RANGE
    if kind.base == "bytes":
        return _bytes(value)
    if kind.base == "str" and type(value) is str:
        return value
    if kind.base == "bool" and type(value) is bool:
        return value
    return Fault.KIND


def _bytes(value: Any) -> bytes | Fault:
    """Base64 text, or a list of numbers."""
    try:
        if type(value) is str:
            return base64.b64decode(value, validate=True)
        if type(value) is list and all(type(byte) is int for byte in value):
            return bytes(value)
    except (binascii.Error, ValueError):
        return Fault.RANGE if type(value) is list else Fault.KIND
    return Fault.KIND


def _stamp(value: Any) -> int | None:
    """A ROS time as JSON bridges write it: `sec`, and `nanosec` or `nsec`."""
    if type(value) is not dict:
        return None
    seconds = value.get("sec")
    nanoseconds = value.get("nanosec", value.get("nsec"))
    if type(seconds) is not int or type(nanoseconds) is not int:
        return None
    if max(abs(seconds), abs(nanoseconds)) >= _STAMP_PART_LIMIT:
        return None
    return seconds * SECOND + nanoseconds
