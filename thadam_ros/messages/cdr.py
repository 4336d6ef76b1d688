"""Decoding batches of CDR payloads. A field is copied out only when it is asked for."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import pyarrow as pa

from thadam_ros.messages.cdr_layout import Bytes, Mark, Plan, Repeated, Slot, dtype_code
from thadam_ros.messages.coerce import as_text, coerce
from thadam_ros.messages.paths import holds_stamp, member_at, scalar_base
from thadam_ros.messages.types import PRIMITIVES, TIME, Member, MessageType
from thadam_ros.messages.view import (
    Decoded,
    Fault,
    NoSuchPathError,
    Read,
    Tokens,
    View,
    faults_where,
    split_dots,
)
from thadam_ros.model.arrays import (
    Array,
    Ints,
    bytes_of,
    gather,
    gather_ranges,
    offsets_of,
    timestamps,
    to_numpy,
)
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.options import SECOND
from thadam_ros.model.times import TimeFormat

MAX_PADDING = 7
_HEADER_BYTES = 4
_BYTE_ORDERS = {0: ">", 1: "<"}
_OTHER_ENCODINGS = {
    **dict.fromkeys((2, 3), "PL_CDR"),
    **dict.fromkeys((*range(6, 12), *range(16, 22)), "XCDR2"),
}
_STAMP = ("header", "stamp")


@lru_cache(maxsize=1024)
def _plan(message: MessageType) -> Plan:
    return Plan(Member("", message))


def decode_cdr(message: MessageType, batch: MessageBatch) -> Decoded:
    """Locate the fields of every payload. Those that fail leave the batch with their reason."""
    result = Decoded()
    whole = batch.size >= _HEADER_BYTES
    result.fail(np.flatnonzero(~whole), "decode.invalid_payload", "the payload has no CDR header")
    rows = np.flatnonzero(whole)
    kinds = gather(batch.data, batch.start[rows], ">u2")
    for kind in [1] if (kinds == 1).all() else np.unique(kinds).tolist():
        chosen = rows[kinds == kind]
        if kind in _BYTE_ORDERS:
            _locate(_plan(message), Bytes(batch.data, _BYTE_ORDERS[kind]), batch, chosen, result)
        elif kind in _OTHER_ENCODINGS:
            reason = f"the payload is {_OTHER_ENCODINGS[kind]}, and only plain CDR is decoded"
            result.fail(chosen, "decode.unsupported_encoding", reason)
        else:
            result.fail(chosen, "decode.invalid_payload", "the payload has no CDR header")
    return result


def _locate(plan: Plan, source: Bytes, batch: MessageBatch, rows: Ints, result: Decoded) -> None:
    if not len(rows):
        return
    base, size = batch.start[rows] + _HEADER_BYTES, batch.size[rows] - _HEADER_BYTES
    walk = _Walk(plan, source, base, np.zeros(len(rows), np.int64), size)
    spare = size - walk.marks[-1].end
    if spare.min() >= 0:
        result.views.append((rows, CdrView(walk)))
        result.trailing.append(rows[spare > MAX_PADDING])
        return
    sound = np.ones(len(rows), bool)
    for step, mark in zip(plan.steps, walk.marks, strict=True):
        overrun = sound & (mark.end > size)
        reason = f"the payload ends early, in the fields from {step.label or '/'} on"
        result.fail(rows[overrun], "decode.invalid_payload", reason)
        sound &= ~overrun
    _locate(plan, source, batch, rows[sound], result)


class _Walk:
    """A plan taken over values that begin `at` bytes into payloads of `size` bytes at `base`."""

    def __init__(self, plan: Plan, source: Bytes, base: Ints, at: Ints, size: Ints) -> None:
        self.plan, self.source, self.base, self.at, self.size = plan, source, base, at, size
        self.marks = plan.walk(source, base, at, size)

    def subset(self, rows: Ints) -> _Walk:
        return _Walk(self.plan, self.source, self.base[rows], self.at[rows], self.size[rows])

    def into(self, step: Repeated, mark: Mark) -> _Walk:
        base, size = np.repeat(self.base, mark.count), np.repeat(self.size, mark.count)
        return _Walk(step.element, self.source, base, step.item_starts(mark), size)


class CdrView:
    """One member of a type, located in payloads that are known to be whole."""

    def __init__(self, walk: _Walk, slot: Slot | None = None) -> None:
        self._walk, self._slot = walk, slot or walk.plan.root
        self._source, self._base, self._marks = walk.source, walk.base, walk.marks
        self._children: dict[str, CdrView] = {}
        self._elements: tuple[Ints, CdrView | _Primitives] | None = None
        self._value: Read | None = None

    def __len__(self) -> int:
        return len(self._base)

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> Read:
        if scalar_base(member_at(self._slot.member, tokens).type) is None:
            return Read(pa.nulls(len(self), kind.arrow), np.full(len(self), Fault.KIND, np.uint8))
        natural = self.follow(split_dots(tokens))
        return coerce(natural.values, kind, clock).also(natural.faults)

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        if member_at(self._slot.member, tokens).length is None:
            nothing = _Primitives(Member("", "bool"), pa.array([], pa.bool_()))
            return np.zeros(len(self), np.int64), nothing, np.full(len(self), Fault.KIND, np.uint8)
        counts, elements = self._flatten((*split_dots(tokens), "*"))
        return counts, elements, None

    def header_stamps(self) -> Ints:
        if not self.is_stamp(_STAMP):
            return np.zeros(len(self), np.int64)
        return to_numpy(self.follow(_STAMP).values)

    def is_stamp(self, tokens: Tokens) -> bool:
        if tokens == _STAMP and "header" not in self._slot.children:
            return False
        return holds_stamp(self._slot.member, tokens)

    def follow(self, tokens: Tokens) -> Read:
        """The values at a valid pointer, in the type that is natural to them."""
        if not tokens:
            self._value = self._value or self._own_value()
            return self._value
        if self._slot.member.length is None:
            return self._child(tokens[0]).follow(tokens[1:])
        counts, elements = self._items()
        inner = elements.follow(tokens[1:])
        if tokens[0] == "*":
            return inner.grouped(counts)
        return inner.take(offsets_of(counts)[:-1] + int(tokens[0]), counts <= int(tokens[0]))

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
            chosen = counts > int(tokens[0])
            elements = CdrView(elements._walk.subset(bounds[:-1][chosen] + int(tokens[0])))
            bounds = offsets_of(chosen)
        inner, found = elements._flatten(tokens[1:])
        return np.diff(offsets_of(inner)[bounds]), found

    def _child(self, name: str) -> CdrView:
        if name not in self._children:
            self._children[name] = CdrView(self._walk, self._slot.children[name])
        return self._children[name]

    def _items(self) -> tuple[Ints, CdrView | _Primitives]:
        if self._elements is None:
            step, mark = self._walk.plan.steps[self._slot.step], self._marks[self._slot.step]
            if isinstance(step, Repeated):
                self._elements = mark.count, CdrView(self._walk.into(step, mark))
            else:
                counts, values = self._primitives()
                self._elements = counts, _Primitives(self._slot.member.element, values)
        return self._elements

    def _own_value(self) -> Read:
        kind = self._slot.member.type
        if self._slot.member.length is not None:
            return self.follow(("*",))
        if isinstance(kind, MessageType):
            seconds, rest = (self._child(name)._primitives()[1] for name in ("sec", "nanosec"))
            total = to_numpy(seconds).astype(np.int64) * SECOND + to_numpy(rest)
            return Read(timestamps(total) if kind.name == TIME else pa.array(total))
        if PRIMITIVES[kind] != "str":
            return Read(self._primitives()[1])
        mark, data = self._marks[self._slot.step], self._source.data
        start = self._base + mark.start
        if kind == "wstring":
            return _wide_text(gather_ranges(data, start, 4 * mark.count), self._source.order)
        terminated = (data[start + mark.count - 1] == 0) & (mark.count > 0)
        return as_text(gather_ranges(data, start, mark.count - terminated))

    def _primitives(self) -> tuple[Ints, pa.Array]:
        """How many fixed-size values each row has here, and all of them in order."""
        member, mark, data = self._slot.member, self._marks[self._slot.step], self._source.data
        assert isinstance(member.type, str)
        dtype = np.dtype(self._source.order + dtype_code(member.type))
        start = self._base + mark.start
        if self._slot.offsets is not None:
            start += self._slot.offsets[mark.start & 7]
            counts = np.full(len(self), member.length or 1, np.int64)
        else:
            counts = mark.count
        if len(counts) and 0 < counts[0] == counts.min() == counts.max():
            values = gather(data, start, f"V{counts[0] * dtype.itemsize}").view(dtype)
        else:
            bounds, raw = bytes_of(gather_ranges(data, start, counts * dtype.itemsize))
            values = raw[: bounds[-1]].view(dtype)
        if member.type == "bool":
            return counts, pa.array(values != 0)
        return counts, pa.array(values.astype(dtype.newbyteorder("="), copy=False))


class _Primitives:
    """The elements of arrays of numbers, which have no fields of their own."""

    def __init__(self, member: Member, values: pa.Array) -> None:
        self._member, self._values = member, values

    def __len__(self) -> int:
        return len(self._values)

    def follow(self, tokens: Tokens) -> Read:
        return Read(self._values)

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> Read:
        if len(self):
            member_at(self._member, tokens)
        return coerce(self._values, kind, clock)

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        raise NoSuchPathError("a number has no elements")

    def header_stamps(self) -> Ints:
        return np.zeros(len(self), np.int64)

    def is_stamp(self, tokens: Tokens) -> bool:
        return False


def _wide_text(raw: pa.Array, order: str) -> Read:
    """Each UTF-16 unit of a wstring takes four bytes."""
    texts, damaged = [], []
    for value in raw.to_pylist():
        units = np.frombuffer(value, f"{order}u4")
        narrow = np.where(units > 0xFFFF, 0xFFFD, units).astype("<u2").tobytes()
        texts.append(narrow.decode("utf-16-le", "replace"))
        damaged.append(texts[-1].count("\ufffd") != np.count_nonzero(units == 0xFFFD))
    faults = faults_where(np.array(damaged, bool), Fault.INVALID_UTF8)
    return Read(pa.array(texts, pa.string()), faults)
