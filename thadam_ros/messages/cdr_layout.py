"""Finding where each field lies in a batch of CDR payloads, without reading the fields.

A type is planned once as a list of steps. A walk takes all payloads through each step
together. Positions count from the end of the 4-byte header, as alignment does, and only ever
grow: a payload that has overrun stays overrun, so one comparison at the end finds it.

Every step has a `walk`, which takes arrays with an entry for each payload, and a `skip`, which
takes one payload and returns only where the step ends. In both, `base` is where the payload's
body begins in the buffer, `at` is the position reached, and `size` is the length of the body.
A step's `min_size` is the fewest bytes that it can take.

The alignment arithmetic is written out, because `skip` runs once for each element:
`at & 7` is the position modulo 8, and `(at + 7) & -4` is the end of the next aligned 4-byte count.
ROS 1's encoding is the same with no alignment, so there a count ends at `at + 4`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from thadam_ros.messages.cdr_bytes import PayloadBytes
from thadam_ros.messages.types import PRIMITIVES, SEQUENCE, Member
from thadam_ros.model.arrays import Ints, offsets_of, ranks_of

_FEW_MESSAGES = 16
"""Fewer payloads than this are quicker to follow one by one than to step together."""
_LONG_SEQUENCE = 256
"""A sequence of more elements than this is worth following alone, in leaps."""
_SKIPS_BEFORE_LEAP = 2
"""The first element may be padded differently, so it is the second that gives the stride."""
_MAX_EMPTY_ELEMENTS = 2**16
"""ROS 1 gives a message with no fields no bytes, so no payload limits an array of those."""
_MIN_LEAP = 32
_MAX_LEAP = 32 * _LONG_SEQUENCE


def dtype_code(primitive: str) -> str:
    """The NumPy type, less its byte order, of a fixed-size primitive."""
    base = PRIMITIVES[primitive]
    return "u1" if base == "bool" else f"{base[0]}{int(base[1:]) // 8}"


@dataclass(slots=True)
class Span:
    """Where one step's data starts and ends in each payload, and how many items it has."""

    start: Ints
    end: Ints
    count: Ints
    items: Ints | None = None
    """Where each item starts, for items of varying size."""


_NO_COUNT = np.zeros(0, np.int64)


class Fixed:
    """A run of fixed-size fields. Its padding depends only on its start modulo 8."""

    def __init__(self, label: str, is_aligned: bool) -> None:
        self.label = label
        self._is_aligned = is_aligned
        self.sizes = np.zeros(8, np.int64)

    @property
    def min_size(self) -> int:
        """The bytes that the run takes with the least padding."""
        return int(self.sizes.min())

    def add(self, width: int, count: int) -> Ints:
        """Append `count` values; returns their offset in the run for each start modulo 8."""
        padding = -(np.arange(8) + self.sizes) % width * self._is_aligned
        offsets: Ints = self.sizes + padding
        self.sizes = offsets + width * count
        self._size_list: list[int] = self.sizes.tolist()
        return offsets

    def walk(self, source: PayloadBytes, base: Ints, at: Ints, size: Ints) -> Span:
        """Locate the run in every payload."""
        return Span(at, at + self.sizes[at & 7], _NO_COUNT)

    def skip(self, source: PayloadBytes, base: int, at: int, size: int) -> int:
        """Where the run ends in one payload."""
        return at + self._size_list[at & 7]


@dataclass
class Counted:
    """A count and then that many values of `width` bytes: a string or a primitive sequence."""

    label: str
    width: int
    is_aligned: bool
    min_size = 4

    def walk(self, source: PayloadBytes, base: Ints, at: Ints, size: Ints) -> Span:
        """Locate the values in every payload."""
        start = (at + 7) & -4 if self.is_aligned else at + 4
        count = source.counts(base + start - 4)
        if self.width == 8 and self.is_aligned:
            # 8-byte values may need padding after the count, but an empty sequence has none.
            start = start + (start & 4) * (count > 0)
        length = count if self.width == 1 else count * self.width
        return Span(start, start + length, count)

    def skip(self, source: PayloadBytes, base: int, at: int, size: int) -> int:
        """Where the values end in one payload."""
        at = (at + 7) & -4 if self.is_aligned else at + 4
        if at > size:
            return at
        count = source.count(base + at - 4)
        if self.width == 8 and count and self.is_aligned:
            at += at & 4
        return at + count * self.width


@dataclass
class Repeated:
    """An array or a sequence of strings or messages."""

    label: str
    element: WalkPlan
    length: int

    @property
    def min_size(self) -> int:
        """The bytes of an empty sequence's count, or of an array of the smallest elements."""
        return 4 if self.length == SEQUENCE else self.length * self.element.min_size

    def walk(self, source: PayloadBytes, base: Ints, at: Ints, size: Ints) -> Span:
        """Locate the elements in every payload."""
        if self.length == SEQUENCE:
            at = (at + 7) & -4 if self.element.is_aligned else at + 4
            count = source.counts(base + at - 4)
        else:
            count = np.full(len(at), self.length, np.int64)
        # A count is only a claim: nothing is allocated for one that the payload cannot hold.
        least = self.element.min_size
        fits = count <= ((size - at) // least if least else _MAX_EMPTY_ELEMENTS)
        if not fits.all():
            at = np.where(fits, at, np.maximum(at, size + 1))
            count = np.where(fits, count, 0)
        if self.element.run is not None:
            second, stride = self._stride(at)
            end = np.where(count > 0, second + (count - 1) * stride, at)
            return Span(at, end, count)
        items, end = self._find_items(source, base, at, size, count)
        return Span(at, end, count, items)

    def item_starts(self, span: Span) -> Ints:
        """Where each element starts, for all payloads in turn."""
        if span.items is not None:
            return span.items
        second, stride = self._stride(span.start)
        rank = ranks_of(span.count)
        later = np.repeat(second - stride, span.count) + rank * np.repeat(stride, span.count)
        return np.where(rank > 0, later, np.repeat(span.start, span.count))

    def _stride(self, at: Ints) -> tuple[Ints, Ints]:
        """Where the second fixed-size element starts, and the size of each from there on.

        Only the first can be padded differently from the rest.
        """
        assert self.element.run is not None
        second = at + self.element.run.sizes[at & 7]
        return second, self.element.run.sizes[second & 7]

    def _find_items(
        self, source: PayloadBytes, base: Ints, at: Ints, size: Ints, count: Ints
    ) -> tuple[Ints, Ints]:
        """Where each element of varying size starts, and where each payload's last one ends.

        Step all payloads by element index; finish the last few, or long ones, one by one.
        """
        offsets = offsets_of(count)
        items = np.zeros(offsets[-1], np.int64)
        end = at.copy()
        active = np.flatnonzero(count)
        base = base[active]
        at = at[active]
        size = size[active]
        next_item = offsets[active]
        stop = offsets[active + 1]
        are_long = self.element.is_flat and len(items) > _LONG_SEQUENCE * len(active)
        while len(active) >= _FEW_MESSAGES and not are_long:
            items[next_item] = at
            at = self.element.end(source, base, at, size)
            next_item = next_item + 1
            going = (next_item < stop) & (at <= size)
            if not going.all():
                end[active] = at
                active, base, at, size, next_item, stop = (
                    array[going] for array in (active, base, at, size, next_item, stop)
                )
        for i, message in enumerate(active):
            remaining = items[next_item[i] : stop[i]]
            end[message] = self._follow(source, int(base[i]), int(at[i]), int(size[i]), remaining)
        return items, end

    def _follow(self, source: PayloadBytes, base: int, at: int, size: int, items: Ints) -> int:
        """Fill `items` for one payload, and return where they end.

        Where elements keep one size, leap over them: guess that the next ones are as long as the
        last, walk all the guesses at once, and keep them as far as each ends where the next starts.
        """
        skip = self.element.skip
        done = 0
        skips = _SKIPS_BEFORE_LEAP
        while done < len(items) and at <= size:
            starts = []
            for _ in range(min(skips, len(items) - done)):
                starts.append(at)
                at = skip(source, base, at, size)
            items[done : done + len(starts)] = starts
            done += len(starts)
            skips = _LONG_SEQUENCE
            ahead = min(len(items) - done, _MAX_LEAP)
            if self.element.is_flat and ahead >= _MIN_LEAP and at <= size:
                guess = at + np.arange(ahead) * (at - starts[-1])
                ends = self.element.end(source, np.array([base]), guess, np.array([size]))
                wrong = np.flatnonzero(ends[:-1] != guess[1:])
                right = int(wrong[0]) + 1 if len(wrong) else ahead
                items[done : done + right] = guess[:right]
                done += right
                at = int(ends[right - 1])
                if right > _LONG_SEQUENCE:
                    skips = _SKIPS_BEFORE_LEAP
        return at

    def skip(self, source: PayloadBytes, base: int, at: int, size: int) -> int:
        """Where the elements end in one payload."""
        count = self.length
        if count == SEQUENCE:
            at = (at + 7) & -4 if self.element.is_aligned else at + 4
            count = source.count(base + at - 4) if at <= size else 0
        if at + count * self.element.min_size > size:
            return max(at, size + 1)
        if self.element.run is not None and count:
            second = self.element.skip(source, base, at, size)
            stride = self.element.skip(source, base, second, size) - second
            return second + (count - 1) * stride
        return self._follow(source, base, at, size, np.empty(count, np.int64))


@dataclass
class Slot:
    """A member's place in a plan: its step and, within a fixed run, its offsets."""

    member: Member
    step: int = -1
    offsets: Ints | None = None
    children: dict[str, Slot] = field(default_factory=dict)


class WalkPlan:
    """The steps over one value. Nested messages are inlined; array elements have their own."""

    def __init__(self, member: Member, is_aligned: bool) -> None:
        self.is_aligned = is_aligned
        self.steps: list[Fixed | Counted | Repeated] = []
        self.root = self._place(member, "")
        self.min_size: int = sum(step.min_size for step in self.steps)
        self.is_flat = not any(isinstance(step, Repeated) for step in self.steps)
        first = self.steps[0]
        self.run = first if len(self.steps) == 1 and isinstance(first, Fixed) else None
        """The only step, if the whole value is of fixed size."""

    def _place(self, member: Member, label: str) -> Slot:
        """Add the steps of `member`, and return its place among them."""
        kind = member.type
        length = member.length
        if isinstance(kind, str) and PRIMITIVES[kind] != "str":
            width = int(dtype_code(kind)[1])
            if length != SEQUENCE:
                offsets = self._open_run(label).add(width, length or 1)
                return Slot(member, len(self.steps) - 1, offsets)
            self.steps.append(Counted(label, width, self.is_aligned))
        elif length is not None:
            self.steps.append(Repeated(label, WalkPlan(member.element, self.is_aligned), length))
        elif isinstance(kind, str):
            self.steps.append(Counted(label, 4 if kind == "wstring" else 1, self.is_aligned))
        else:
            if not kind.members:
                # A message with no fields still takes one byte in CDR.
                self._open_run(label).add(1, int(self.is_aligned))
            children = {
                child.name: self._place(child, f"{label}/{child.name}") for child in kind.members
            }
            return Slot(member, children=children)
        return Slot(member, len(self.steps) - 1)

    def _open_run(self, label: str) -> Fixed:
        """The fixed run at the end of the plan, which is begun if there is none."""
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Fixed):
            return last
        run = Fixed(label, self.is_aligned)
        self.steps.append(run)
        return run

    def walk(self, source: PayloadBytes, base: Ints, at: Ints, size: Ints) -> list[Span]:
        """Locate every step in every payload."""
        spans = []
        for step in self.steps:
            span = step.walk(source, base, at, size)
            spans.append(span)
            at = span.end
        return spans

    def end(self, source: PayloadBytes, base: Ints, at: Ints, size: Ints) -> Ints:
        """Where the value ends in every payload."""
        return self.walk(source, base, at, size)[-1].end

    def skip(self, source: PayloadBytes, base: int, at: int, size: int) -> int:
        """Where the value ends in one payload."""
        for step in self.steps:
            at = step.skip(source, base, at, size)
        return at
