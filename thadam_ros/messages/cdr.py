"""Decoding batches of CDR payloads. A field is copied out only when it is asked for.

A payload of ROS 1 is little-endian CDR with no header, no alignment and no zero after a string.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from thadam_ros.messages.cdr_bytes import PayloadBytes, SharedLayout
from thadam_ros.messages.cdr_layout import Counted, Repeated, Slot, Span, WalkPlan, dtype_code
from thadam_ros.messages.coerce import coerce
from thadam_ros.messages.paths import holds_stamp, member_at, scalar_base
from thadam_ros.messages.types import PRIMITIVES, TIME, Member, MessageType
from thadam_ros.messages.view import (
    HEADER_STAMP,
    Decoded,
    Fault,
    NoSuchPathError,
    ReadResult,
    Tokens,
    View,
    faults_where,
    split_dots,
)
from thadam_ros.model.arrays import (
    Array,
    Ints,
    Mask,
    gather,
    offsets_of,
    timestamps,
    to_numpy,
)
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.times import SECOND, TimeFormat

ENDS_EARLY = "the payload ends early"
MAX_PADDING = 7
_SLACK_BYTES = 8
"""rclpy's `serialize_message` leaves up to this much unused for each empty 8-byte sequence."""
HEADER_BYTES = 4
_SHARED_MESSAGES = 1000
"""The fewest payloads for which a shared layout is tried."""
_SHARED_BYTES = 2048
"""The largest payload for which a shared layout is tried."""
_REPLACEMENT_UNIT = 0xFFFD

# The first two bytes of a header give the encoding.
_CDR_BIG_ENDIAN = 0
_CDR_LITTLE_ENDIAN = 1
_BYTE_ORDERS = {_CDR_BIG_ENDIAN: ">", _CDR_LITTLE_ENDIAN: "<"}
_OTHER_ENCODINGS = {
    **dict.fromkeys((2, 3), "PL_CDR"),
    **dict.fromkeys((*range(6, 12), *range(16, 22)), "XCDR2"),
}


@lru_cache(maxsize=1024)
def _plan(message: MessageType, is_aligned: bool) -> WalkPlan:
    return WalkPlan(Member("", message), is_aligned)


def decode_ros1(message: MessageType, batch: MessageBatch) -> Decoded:
    """As `decode_cdr` does."""
    result = Decoded()
    source = PayloadBytes(batch.data, "<", ends_strings=False)
    _locate(_plan(message, False), source, batch, np.arange(len(batch)), result)
    return result


def decode_cdr(message: MessageType, batch: MessageBatch) -> Decoded:
    """Locate the fields of every payload. Those that fail leave the batch with their reason."""
    result = Decoded()
    has_header = batch.size >= HEADER_BYTES
    result.fail(
        np.flatnonzero(~has_header), "decode.invalid_payload", "the payload has no CDR header"
    )
    rows = np.flatnonzero(has_header)
    encodings = gather(batch.data, batch.start[rows], ">u2")
    for encoding in _distinct(encodings):
        chosen = rows[encodings == encoding]
        if encoding in _BYTE_ORDERS:
            source = PayloadBytes(batch.data, _BYTE_ORDERS[encoding])
            _locate(_plan(message, True), source, batch, chosen, result)
        elif encoding in _OTHER_ENCODINGS:
            reason = f"the payload is {_OTHER_ENCODINGS[encoding]}, and only plain CDR is decoded"
            result.fail(chosen, "decode.unsupported_encoding", reason)
        else:
            result.fail(chosen, "decode.invalid_payload", "the payload has no CDR header")
    return result


def _distinct(encodings: Array) -> list[int]:
    """The encodings that occur. The usual case is told without a sort."""
    if (encodings == _CDR_LITTLE_ENDIAN).all():
        return [_CDR_LITTLE_ENDIAN]
    return list(np.unique(encodings).tolist())


def _locate(
    plan: WalkPlan, source: PayloadBytes, batch: MessageBatch, rows: Ints, result: Decoded
) -> None:
    """Add a view of these rows to `result`. If some end early, fail those and walk again."""
    if not len(rows):
        return
    header = HEADER_BYTES if plan.is_aligned else 0
    base = batch.start[rows] + header
    size = batch.size[rows] - header
    walk = _shared_walk(plan, source, base, size)
    if walk is None:
        walk = _Walk(plan, source, base, np.zeros_like(base), size)
    spare = size - walk.spans[-1].end
    if spare.min() >= 0:
        result.views.append((rows, CdrView(walk)))
        if spare.any():
            _note_spare_bytes(walk, rows, np.broadcast_to(spare, len(rows)), size, result)
        return
    valid = np.ones(len(rows), bool)
    for step, span in zip(plan.steps, walk.spans, strict=True):
        overrun = valid & (span.end > size)
        reason = f"{ENDS_EARLY}, in the fields from {step.label or '/'} on"
        result.fail(rows[overrun], "decode.invalid_payload", reason)
        valid &= ~overrun
    _locate(plan, source, batch, rows[valid], result)


def _note_spare_bytes(walk: _Walk, rows: Ints, spare: Ints, size: Ints, result: Decoded) -> None:
    is_trailing = is_inexact = spare > 0
    if walk.plan.is_aligned:
        if spare.max() >= 4:
            spare = spare - _SLACK_BYTES * walk.empty_wide_sequences()
        is_trailing = spare > MAX_PADDING
        is_inexact = (spare >= 4) | ((spare > 0) & (size % 4 > 0))
    result.trailing.append(rows[is_trailing])
    result.inexact.append(rows[is_inexact])


def _shared_walk(plan: WalkPlan, source: PayloadBytes, base: Ints, size: Ints) -> _Walk | None:
    """One payload's walk, if it serves for all. It copies them, so only small ones are tried."""
    if len(base) < _SHARED_MESSAGES or not 4 <= size[0] <= _SHARED_BYTES or (size != size[0]).any():
        return None
    shared = SharedLayout(source, base, int(size[0]))
    origin = np.zeros(1, np.int64)
    walk = _Walk(plan, shared, origin, origin, size[:1])
    fits = walk.spans[-1].end[0] <= size[0]
    return walk if fits and shared.is_shared() else None


class _Walk:
    """A plan taken over values that begin `at` bytes into payloads of `size` bytes at `base`."""

    def __init__(
        self, plan: WalkPlan, source: PayloadBytes, base: Ints, at: Ints, size: Ints
    ) -> None:
        self.plan = plan
        self.source = source
        self.base = base
        self.at = at
        self.size = size
        self.spans = plan.walk(source, base, at, size)
        self._runs: dict[int, tuple[Ints, Ints]] = {}

    def run_start(self, step: int) -> tuple[Ints, Ints]:
        """Where a fixed run starts in the buffer, and modulo 8: just one of those if all agree."""
        if step not in self._runs:
            start = self.spans[step].start
            phase = start & 7
            if (phase == phase[:1]).all():
                phase = phase[:1]
            self._runs[step] = (self.base + start, phase)
        return self._runs[step]

    def empty_wide_sequences(self) -> Ints:
        """How many empty sequences of 8-byte numbers each value has, at any depth."""
        total = np.zeros(len(self.base), np.int64)
        for step, span in zip(self.plan.steps, self.spans, strict=True):
            if isinstance(step, Counted) and step.width == 8:
                total += span.count == 0
            elif isinstance(step, Repeated) and span.count.any():
                inner = self.into(step, span).empty_wide_sequences()
                total += np.diff(offsets_of(inner)[offsets_of(span.count)])
        return total

    def subset(self, rows: Ints) -> _Walk:
        """The walk of only these values."""
        # With a shared layout, the first payload's stand for all.
        rows = rows[rows < len(self.base)]
        return _Walk(self.plan, self.source, self.base[rows], self.at[rows], self.size[rows])

    def into(self, step: Repeated, span: Span) -> _Walk:
        """The walk of the elements that `step` found."""
        base = np.repeat(self.base, span.count)
        size = np.repeat(self.size, span.count)
        return _Walk(step.element, self.source, base, step.item_starts(span), size)


class CdrView:
    """A `View` of one member of a type, located in payloads that are known to be whole."""

    def __init__(self, walk: _Walk, slot: Slot | None = None) -> None:
        self._walk = walk
        self._slot = slot or walk.plan.root
        self._source = walk.source
        self._base = walk.base
        self._spans = walk.spans
        self._children: dict[str, CdrView] = {}
        self._elements: tuple[Ints, CdrView | _Primitives] | None = None
        self._value: ReadResult | None = None

    def __len__(self) -> int:
        return len(self._base) * self._source.copies

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> ReadResult:
        if scalar_base(member_at(self._slot.member, tokens).type) is None:
            return ReadResult(pa.nulls(len(self), kind.arrow), self._all_wrong_kind())
        natural = self.follow(split_dots(tokens))
        return coerce(natural.values, kind, clock).with_faults(natural.faults)

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        if member_at(self._slot.member, tokens).length is None:
            nothing = _Primitives(Member("", "bool"), pa.array([], pa.bool_()))
            return np.zeros(len(self), np.int64), nothing, self._all_wrong_kind()
        counts, elements = self._flatten((*split_dots(tokens), "*"))
        return counts, elements, None

    def header_stamps(self) -> Ints:
        if not self.is_stamp(HEADER_STAMP):
            return np.zeros(len(self), np.int64)
        return to_numpy(self.follow(HEADER_STAMP).values)

    def is_stamp(self, tokens: Tokens) -> bool:
        if tokens == HEADER_STAMP and "header" not in self._slot.children:
            return False
        return holds_stamp(self._slot.member, tokens)

    def malformed_stamps(self, tokens: Tokens) -> Mask:
        if not self.is_stamp(tokens):
            return np.zeros(len(self), bool)
        nanoseconds = to_numpy(self.follow((*split_dots(tokens), "nanosec")).values)
        return nanoseconds >= SECOND

    def follow(self, tokens: Tokens) -> ReadResult:
        """The values at a valid pointer, in the type that is natural to them."""
        if not tokens:
            if self._value is None:
                self._value = self._own_value()
            return self._value
        if self._slot.member.length is None:
            return self._child(tokens[0]).follow(tokens[1:])
        counts, elements = self._items()
        inner = elements.follow(tokens[1:])
        if tokens[0] == "*":
            return inner.grouped(counts)
        index = int(tokens[0])
        return inner.take(offsets_of(counts)[:-1] + index, missing=counts <= index)

    def _all_wrong_kind(self) -> Array:
        return np.full(len(self), Fault.KIND, np.uint8)

    def _flatten(self, tokens: Tokens) -> tuple[Ints, CdrView | _Primitives]:
        """How many values each row has at a pointer, and those values."""
        if not tokens:
            return np.ones(len(self), np.int64), self
        if self._slot.member.length is None:
            return self._child(tokens[0])._flatten(tokens[1:])
        counts, elements = self._items()
        if isinstance(elements, _Primitives):
            return counts, elements
        bounds = offsets_of(counts)
        if tokens[0] != "*":
            index = int(tokens[0])
            chosen = counts > index
            elements = CdrView(elements._walk.subset(bounds[:-1][chosen] + index))
            bounds = offsets_of(chosen)
        inner, found = elements._flatten(tokens[1:])
        return np.diff(offsets_of(inner)[bounds]), found

    def _child(self, name: str) -> CdrView:
        if name not in self._children:
            self._children[name] = CdrView(self._walk, self._slot.children[name])
        return self._children[name]

    def _items(self) -> tuple[Ints, CdrView | _Primitives]:
        """The length of this array in each row, and all its elements."""
        if self._elements is None:
            self._elements = self._locate_items()
        return self._elements

    def _locate_items(self) -> tuple[Ints, CdrView | _Primitives]:
        step = self._walk.plan.steps[self._slot.step]
        span = self._spans[self._slot.step]
        if isinstance(step, Repeated):
            return self._source.spread(span.count), CdrView(self._walk.into(step, span))
        member = self._slot.member
        if self._slot.offsets is None:
            counts = self._source.spread(span.count)
        else:
            counts = np.full(len(self), member.length)
        return counts, _Primitives(member.element, self._primitives())

    def _own_value(self) -> ReadResult:
        """This member as a column. The only messages that make one are Time and Duration."""
        kind = self._slot.member.type
        if self._slot.member.length is not None:
            return self.follow(("*",))
        if isinstance(kind, MessageType):
            seconds = to_numpy(self._child("sec")._primitives())
            nanoseconds = to_numpy(self.follow(("nanosec",)).values)
            total = seconds.astype(np.int64) * SECOND + nanoseconds
            return ReadResult(timestamps(total) if kind.name == TIME else pa.array(total))
        if PRIMITIVES[kind] != "str":
            return ReadResult(self._primitives())
        span = self._spans[self._slot.step]
        start = self._base + span.start
        if kind == "string":
            return self._source.strings(start, span.count)
        units = self._source.values(start, span.count, np.dtype(f"{self._source.order}u4"))
        return _wide_text(units, self._source.spread(span.count))

    def _primitives(self) -> pa.Array:
        """All the fixed-size values here, in order."""
        member = self._slot.member
        span = self._spans[self._slot.step]
        assert isinstance(member.type, str)
        dtype = np.dtype(self._source.order + dtype_code(member.type))
        if self._slot.offsets is None:
            values = self._source.values(self._base + span.start, span.count, dtype)
        else:
            run_start, phase = self._walk.run_start(self._slot.step)
            start = run_start + self._slot.offsets[phase]
            values = self._source.values(start, member.length or 1, dtype)
        if member.type == "bool":
            return pa.array(values != 0)
        return pa.array(values.astype(dtype.newbyteorder("="), copy=False))


class _Primitives:
    """A `View` of the elements of arrays of numbers, which have no fields of their own."""

    def __init__(self, member: Member, values: pa.Array) -> None:
        self._member = member
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def follow(self, tokens: Tokens) -> ReadResult:
        """The numbers themselves, since no valid pointer goes further."""
        return ReadResult(self._values)

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> ReadResult:
        if len(self):
            member_at(self._member, tokens)  # Raises NoSuchPathError for any but the empty pointer.
        return coerce(self._values, kind, clock)

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        raise NoSuchPathError("a number has no elements")

    def header_stamps(self) -> Ints:
        return np.zeros(len(self), np.int64)

    def is_stamp(self, tokens: Tokens) -> bool:
        return False

    def malformed_stamps(self, tokens: Tokens) -> Mask:
        return np.zeros(len(self), bool)


def _wide_text(all_units: Array, counts: Ints) -> ReadResult:
    """Decode wstrings, in which each UTF-16 unit takes four bytes."""
    texts = []
    damaged = []
    for start, end in pairwise(offsets_of(counts)):
        units = all_units[start:end]
        narrow = np.where(units > 0xFFFF, _REPLACEMENT_UNIT, units).astype("<u2").tobytes()
        text = narrow.decode("utf-16-le", "replace")
        texts.append(text)
        damaged.append(text.count("\ufffd") != np.count_nonzero(units == _REPLACEMENT_UNIT))
    faults = faults_where(np.array(damaged, bool), Fault.INVALID_UTF8)
    return ReadResult(pa.array(texts, pa.string()), faults)
