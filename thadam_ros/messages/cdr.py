"""Decoding batches of CDR payloads. A field is copied out only when it is asked for."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from thadam_ros.messages.cdr_bytes import Bytes, SharedLayout
from thadam_ros.messages.cdr_layout import Mark, Plan, Repeated, Slot, dtype_code
from thadam_ros.messages.coerce import coerce
from thadam_ros.messages.paths import holds_stamp, member_at, scalar_base
from thadam_ros.messages.types import PRIMITIVES, TIME, Member, MessageType
from thadam_ros.messages.view import (
    HEADER_STAMP,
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
    gather,
    offsets_of,
    timestamps,
    to_numpy,
)
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.times import SECOND, TimeFormat

MAX_PADDING = 7
_HEADER_BYTES = 4
_SHARED_MESSAGES, _SHARED_BYTES = 1000, 2048
_BYTE_ORDERS = {0: ">", 1: "<"}
_OTHER_ENCODINGS = {
    **dict.fromkeys((2, 3), "PL_CDR"),
    **dict.fromkeys((*range(6, 12), *range(16, 22)), "XCDR2"),
}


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
    walk = _shared_walk(plan, source, base, size) or _Walk(
        plan, source, base, np.zeros_like(base), size
    )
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


def _shared_walk(plan: Plan, source: Bytes, base: Ints, size: Ints) -> _Walk | None:
    """One payload's walk, if it serves for all. It copies them, so only small ones are tried."""
    if len(base) < _SHARED_MESSAGES or not 4 <= size[0] <= _SHARED_BYTES or (size != size[0]).any():
        return None
    shared, origin = SharedLayout(source, base, int(size[0])), np.zeros(1, np.int64)
    walk = _Walk(plan, shared, origin, origin, size[:1])
    return walk if walk.marks[-1].end[0] <= size[0] and shared.is_shared() else None


class _Walk:
    """A plan taken over values that begin `at` bytes into payloads of `size` bytes at `base`."""

    def __init__(self, plan: Plan, source: Bytes, base: Ints, at: Ints, size: Ints) -> None:
        self.plan, self.source, self.base, self.at, self.size = plan, source, base, at, size
        self.marks = plan.walk(source, base, at, size)
        self._runs: dict[int, tuple[Ints, Ints]] = {}

    def run_start(self, step: int) -> tuple[Ints, Ints]:
        """Where a fixed run starts in the buffer, and modulo 8: just one of those if all agree."""
        if step not in self._runs:
            start = self.marks[step].start
            phase = start & 7
            self._runs[step] = self.base + start, phase[:1] if (phase == phase[:1]).all() else phase
        return self._runs[step]

    def subset(self, rows: Ints) -> _Walk:
        rows = rows[
            rows < len(self.base)
        ]  # With a shared layout, the first payload's stand for all.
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
        return len(self._base) * self._source.copies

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
        if not self.is_stamp(HEADER_STAMP):
            return np.zeros(len(self), np.int64)
        return to_numpy(self.follow(HEADER_STAMP).values)

    def is_stamp(self, tokens: Tokens) -> bool:
        if tokens == HEADER_STAMP and "header" not in self._slot.children:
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
                self._elements = (
                    self._source.spread(mark.count),
                    CdrView(self._walk.into(step, mark)),
                )
            else:
                member = self._slot.member
                fixed = self._slot.offsets is not None
                counts = (
                    np.full(len(self), member.length) if fixed else self._source.spread(mark.count)
                )
                self._elements = counts, _Primitives(member.element, self._primitives())
        return self._elements

    def _own_value(self) -> Read:
        kind = self._slot.member.type
        if self._slot.member.length is not None:
            return self.follow(("*",))
        if isinstance(kind, MessageType):
            seconds, rest = (self._child(name)._primitives() for name in ("sec", "nanosec"))
            total = to_numpy(seconds).astype(np.int64) * SECOND + to_numpy(rest)
            return Read(timestamps(total) if kind.name == TIME else pa.array(total))
        if PRIMITIVES[kind] != "str":
            return Read(self._primitives())
        mark = self._marks[self._slot.step]
        start = self._base + mark.start
        if kind == "string":
            return self._source.strings(start, mark.count)
        units = self._source.values(start, mark.count, np.dtype(f"{self._source.order}u4"))
        return _wide_text(units, self._source.spread(mark.count))

    def _primitives(self) -> pa.Array:
        """All the fixed-size values here, in order."""
        member, mark = self._slot.member, self._marks[self._slot.step]
        assert isinstance(member.type, str)
        dtype = np.dtype(self._source.order + dtype_code(member.type))
        if self._slot.offsets is None:
            values = self._source.values(self._base + mark.start, mark.count, dtype)
        else:
            start, phase = self._walk.run_start(self._slot.step)
            values = self._source.values(
                start + self._slot.offsets[phase], member.length or 1, dtype
            )
        if member.type == "bool":
            return pa.array(values != 0)
        return pa.array(values.astype(dtype.newbyteorder("="), copy=False))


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


def _wide_text(all_units: Array, counts: Ints) -> Read:
    """Each UTF-16 unit of a wstring takes four bytes."""
    texts, damaged = [], []
    for start, end in pairwise(offsets_of(counts)):
        units = all_units[start:end]
        narrow = np.where(units > 0xFFFF, 0xFFFD, units).astype("<u2").tobytes()
        texts.append(narrow.decode("utf-16-le", "replace"))
        damaged.append(texts[-1].count("\ufffd") != np.count_nonzero(units == 0xFFFD))
    faults = faults_where(np.array(damaged, bool), Fault.INVALID_UTF8)
    return Read(pa.array(texts, pa.string()), faults)
