"""A `View` for any decoder that gives Arrow arrays.

A message is a struct, and an array is a list. Text is binary, as it need not be valid UTF-8. A Time
or a Duration is a struct of seconds and then nanoseconds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from thadam_ros.messages.coerce import as_text, coerce
from thadam_ros.messages.paths import holds_stamp, member_at, scalar_base
from thadam_ros.messages.types import TIME, Member, MessageType
from thadam_ros.messages.view import Fault, ReadResult, Tokens, View, faults_where, split_dots
from thadam_ros.model.arrays import (
    Array,
    Ints,
    Mask,
    is_null,
    list_lengths,
    nullable,
    offsets_of,
    timestamps,
    to_numpy,
)
from thadam_ros.model.columns import FieldType
from thadam_ros.model.times import LATEST, SECOND, TimeFormat

_MOST_SECONDS = LATEST // SECOND - 3
"""It leaves room for any 32 bits of nanoseconds."""
_YEAR_ONE = -62_135_596_800
"""The time that Go and C# give a value which was never set."""


class ArrowView:
    """The values of one member. The first of `stamps` that a message has is its header's."""

    def __init__(self, member: Member, values: pa.Array, stamps: Sequence[Tokens] = ()) -> None:
        self._member = member
        self._values = values
        self._stamps = stamps
        self._children: dict[str, ArrowView] | None = None
        self._elements: ArrowView | None = None
        self._value: ReadResult | None = None

    def __len__(self) -> int:
        return len(self._values)

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> ReadResult:
        if scalar_base(member_at(self._member, tokens).type) is None:
            return ReadResult(pa.nulls(len(self), kind.arrow), self._all_wrong_kind())
        natural = self._follow(split_dots(tokens))
        return coerce(natural.values, kind, clock).with_faults(natural.faults)

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        if member_at(self._member, tokens).length is None:
            return np.zeros(len(self), np.int64), self._take(slice(0)), self._all_wrong_kind()
        return *self._flatten((*split_dots(tokens), "*")), None

    def header_stamps(self) -> Ints:
        path = next(filter(self.is_stamp, self._stamps), None)
        return to_numpy(self._follow(path).values) if path else np.zeros(len(self), np.int64)

    def is_stamp(self, tokens: Tokens) -> bool:
        return holds_stamp(self._member, tokens)

    def malformed_stamps(self, tokens: Tokens) -> Mask:
        if not self.is_stamp(tokens):
            return np.zeros(len(self), bool)
        time = member_at(self._member, tokens).type
        assert isinstance(time, MessageType)
        nanoseconds = to_numpy(self._follow((*split_dots(tokens), time.members[1].name)).values)
        return (nanoseconds < 0) | (nanoseconds >= SECOND)

    def _all_wrong_kind(self) -> Array:
        return np.full(len(self), Fault.KIND, np.uint8)

    def _follow(self, tokens: Tokens) -> ReadResult:
        """The values at a valid pointer, in the type that is natural to them."""
        if not tokens:
            self._value = self._value or self._own_value()
            return self._value
        if self._member.length is None:
            return self._fields()[tokens[0]]._follow(tokens[1:])
        counts = list_lengths(self._values)
        inner = self._items()._follow(tokens[1:])
        if tokens[0] == "*":
            return inner.grouped(counts, is_null(self._values))
        index = int(tokens[0])
        return inner.take(offsets_of(counts)[:-1] + index, missing=counts <= index)

    def _flatten(self, tokens: Tokens) -> tuple[Ints, ArrowView]:
        """How many values each row has at a pointer, and those values."""
        if not tokens:
            return np.ones(len(self), np.int64), self
        if self._member.length is None:
            return self._fields()[tokens[0]]._flatten(tokens[1:])
        counts = list_lengths(self._values)
        bounds = offsets_of(counts)
        elements = self._items()
        if tokens[0] != "*":
            chosen = counts > int(tokens[0])
            elements = elements._take(bounds[:-1][chosen] + int(tokens[0]))
            bounds = offsets_of(chosen)
        inner, found = elements._flatten(tokens[1:])
        return np.diff(offsets_of(inner)[bounds]), found

    def _take(self, rows: Ints | slice) -> ArrowView:
        values = self._values[rows] if isinstance(rows, slice) else self._values.take(rows)
        return ArrowView(self._member, values, self._stamps)

    def _fields(self) -> dict[str, ArrowView]:
        """Each is null where its message is."""
        if self._children is None:
            assert isinstance(self._member.type, MessageType)
            pairs = zip(self._member.type.members, self._values.flatten(), strict=True)
            self._children = {own.name: ArrowView(own, array, self._stamps) for own, array in pairs}
        return self._children

    def _items(self) -> ArrowView:
        if self._elements is None:
            self._elements = ArrowView(self._member.element, self._values.flatten(), self._stamps)
        return self._elements

    def _own_value(self) -> ReadResult:
        kind = self._member.type
        if self._member.length is not None:
            return self._follow(("*",))
        if kind == "string":
            return as_text(self._values)
        if isinstance(kind, str):
            return ReadResult(self._values)
        seconds, nanoseconds = map(to_numpy, self._values.flatten())
        is_far = (seconds > _MOST_SECONDS) | (seconds < -_MOST_SECONDS)
        total = np.where(is_far, 0, seconds) * SECOND + nanoseconds
        missing = is_far | is_null(self._values)
        if kind.name != TIME:
            return ReadResult(nullable(total, missing), faults_where(is_far, Fault.FAR_TIME))
        is_lost = is_far & (seconds != _YEAR_ONE)
        return ReadResult(timestamps(total, missing), faults_where(is_lost, Fault.FAR_TIME))
