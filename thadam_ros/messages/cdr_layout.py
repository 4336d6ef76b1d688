"""Finding where each field lies in a batch of CDR payloads, without reading the fields.

A type is planned once as a list of steps. A walk takes all payloads through each step
together. Positions count from the end of the 4-byte header, as alignment does, and only ever
grow: a payload that has overrun stays overrun, so one comparison at the end finds it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from thadam_ros.messages.cdr_bytes import Bytes
from thadam_ros.messages.types import PRIMITIVES, SEQUENCE, Member
from thadam_ros.model.arrays import Ints, offsets_of, ranks_of

_FEW_MESSAGES = 16
_LONG_SEQUENCE = 256


def dtype_code(primitive: str) -> str:
    """The NumPy type, less its byte order, of a fixed-size primitive."""
    base = PRIMITIVES[primitive]
    return "u1" if base == "bool" else f"{base[0]}{int(base[1:]) // 8}"


@dataclass(slots=True)
class Mark:
    """Where one step's data starts and ends in each payload, and how many items it has."""

    start: Ints
    end: Ints
    count: Ints
    items: Ints | None = None


_NO_COUNT = np.zeros(0, np.int64)


class Fixed:
    """A run of fixed-size fields. Its padding depends only on its start modulo 8."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.sizes = np.zeros(8, np.int64)

    @property
    def least(self) -> int:
        return int(self.sizes.min())

    def add(self, width: int, count: int) -> Ints:
        """Append `count` values; returns their offset in the run for each start modulo 8."""
        offsets: Ints = self.sizes + -(np.arange(8) + self.sizes) % width
        self.sizes = offsets + width * count
        self._size_list: list[int] = self.sizes.tolist()
        return offsets

    def walk(self, source: Bytes, base: Ints, at: Ints, size: Ints) -> Mark:
        return Mark(at, at + self.sizes[at & 7], _NO_COUNT)

    def skip(self, source: Bytes, base: int, at: int, size: int) -> int:
        return at + self._size_list[at & 7]


@dataclass
class Counted:
    """A count and then that many values of `width` bytes: a string or a primitive sequence."""

    label: str
    width: int
    least = 4

    def walk(self, source: Bytes, base: Ints, at: Ints, size: Ints) -> Mark:
        start = (at + 7) & -4
        count = source.counts(base + start - 4)
        if self.width == 8:
            start = start + (start & 4) * (count > 0)
        return Mark(start, start + (count if self.width == 1 else count * self.width), count)

    def skip(self, source: Bytes, base: int, at: int, size: int) -> int:
        at = (at + 7) & -4
        if at > size or not (count := source.count(base + at - 4)):
            return at
        return at + (at & 4 if self.width == 8 else 0) + count * self.width


@dataclass
class Repeated:
    """An array or a sequence of strings or messages."""

    label: str
    element: Plan
    length: int

    @property
    def least(self) -> int:
        return 4 if self.length == SEQUENCE else self.length * self.element.least

    def walk(self, source: Bytes, base: Ints, at: Ints, size: Ints) -> Mark:
        if self.length == SEQUENCE:
            at = (at + 7) & -4
            count = source.counts(base + at - 4)
        else:
            count = np.full(len(at), self.length, np.int64)
        # A count is only a claim: nothing is allocated for one that the payload cannot hold.
        fits = count <= (size - at) // self.element.least
        if not fits.all():
            at, count = np.where(fits, at, np.maximum(at, size + 1)), count * fits
        if self.element.run is not None:
            second, stride = self._stride(at)
            return Mark(at, np.where(count > 0, second + (count - 1) * stride, at), count)
        items, end = self._find_items(source, base, at, size, count)
        return Mark(at, end, count, items)

    def item_starts(self, mark: Mark) -> Ints:
        if mark.items is not None:
            return mark.items
        second, stride = self._stride(mark.start)
        rank = ranks_of(mark.count)
        later = np.repeat(second - stride, mark.count) + rank * np.repeat(stride, mark.count)
        return np.where(rank > 0, later, np.repeat(mark.start, mark.count))

    def _stride(self, at: Ints) -> tuple[Ints, Ints]:
        """Fixed-size elements: only the first can be padded differently from the rest."""
        assert self.element.run is not None
        second = at + self.element.run.sizes[at & 7]
        return second, self.element.run.sizes[second & 7]

    def _find_items(
        self, source: Bytes, base: Ints, at: Ints, size: Ints, count: Ints
    ) -> tuple[Ints, Ints]:
        """Step all payloads by element index; finish the last few, or long ones, one by one."""
        offsets = offsets_of(count)
        items, end = np.zeros(offsets[-1], np.int64), at.copy()
        active = np.flatnonzero(count)
        base, at, size = base[active], at[active], size[active]
        slot, stop = offsets[active], offsets[active + 1]
        long = self.element.is_flat and len(items) > _LONG_SEQUENCE * len(active)
        while len(active) >= _FEW_MESSAGES and not long:
            items[slot] = at
            at, slot = self.element.end(source, base, at, size), slot + 1
            going = (slot < stop) & (at <= size)
            if not going.all():
                end[active] = at
                active, base, at, size, slot, stop = (
                    array[going] for array in (active, base, at, size, slot, stop)
                )
        for i, message in enumerate(active):
            own = items[slot[i] : stop[i]]
            end[message] = self._follow(source, int(base[i]), int(at[i]), int(size[i]), own)
        return items, end

    def _follow(self, source: Bytes, base: int, at: int, size: int, items: Ints) -> int:
        """Fill `items` for one payload. Where elements keep one size, leap over them."""
        done, singly, skip = 0, 2, self.element.skip
        while done < len(items) and at <= size:
            starts = []
            for _ in range(min(singly, len(items) - done)):
                starts.append(at)
                at = skip(source, base, at, size)
            items[done : done + len(starts)] = starts
            done, singly = done + len(starts), _LONG_SEQUENCE
            ahead = min(len(items) - done, 32 * _LONG_SEQUENCE)
            if self.element.is_flat and ahead >= 32 and at <= size:
                guess = at + np.arange(ahead) * (at - starts[-1])
                ends = self.element.end(source, np.array([base]), guess, np.array([size]))
                wrong = np.flatnonzero(ends[:-1] != guess[1:])
                right = int(wrong[0]) + 1 if len(wrong) else ahead
                items[done : done + right] = guess[:right]
                done, at = done + right, int(ends[right - 1])
                singly = 2 if right > _LONG_SEQUENCE else singly
        return at

    def skip(self, source: Bytes, base: int, at: int, size: int) -> int:
        count = self.length
        if count == SEQUENCE:
            at = (at + 7) & -4
            count = source.count(base + at - 4) if at <= size else 0
        if at + count * self.element.least > size:
            return max(at, size + 1)
        if self.element.run is not None and count:
            second = self.element.skip(source, base, at, size)
            return second + (count - 1) * (self.element.skip(source, base, second, size) - second)
        return self._follow(source, base, at, size, np.empty(count, np.int64))


@dataclass
class Slot:
    """A member's place in a plan: its step and, within a fixed run, its offsets."""

    member: Member
    step: int = -1
    offsets: Ints | None = None
    children: dict[str, Slot] = field(default_factory=dict)


class Plan:
    """The steps over one value. Nested messages are inlined; array elements have their own."""

    def __init__(self, member: Member) -> None:
        self.steps: list[Fixed | Counted | Repeated] = []
        self.root = self._place(member, "")
        self.least: int = sum(step.least for step in self.steps)
        self.is_flat = not any(isinstance(step, Repeated) for step in self.steps)
        first = self.steps[0]
        self.run = first if len(self.steps) == 1 and isinstance(first, Fixed) else None

    def _place(self, member: Member, label: str) -> Slot:
        kind, length = member.type, member.length
        if isinstance(kind, str) and PRIMITIVES[kind] != "str":
            width = int(dtype_code(kind)[1])
            if length != SEQUENCE:
                offsets = self._run(label).add(width, length or 1)
                return Slot(member, len(self.steps) - 1, offsets)
            self.steps.append(Counted(label, width))
        elif length is not None:
            self.steps.append(Repeated(label, Plan(member.element), length))
        elif isinstance(kind, str):
            self.steps.append(Counted(label, 4 if kind == "wstring" else 1))
        else:
            if not kind.members:
                self._run(label).add(1, 1)
            children = {m.name: self._place(m, f"{label}/{m.name}") for m in kind.members}
            return Slot(member, children=children)
        return Slot(member, len(self.steps) - 1)

    def _run(self, label: str) -> Fixed:
        if self.steps and isinstance(last := self.steps[-1], Fixed):
            return last
        self.steps.append(run := Fixed(label))
        return run

    def walk(self, source: Bytes, base: Ints, at: Ints, size: Ints) -> list[Mark]:
        marks = []
        for step in self.steps:
            marks.append(mark := step.walk(source, base, at, size))
            at = mark.end
        return marks

    def end(self, source: Bytes, base: Ints, at: Ints, size: Ints) -> Ints:
        return self.walk(source, base, at, size)[-1].end

    def skip(self, source: Bytes, base: int, at: int, size: int) -> int:
        for step in self.steps:
            at = step.skip(source, base, at, size)
        return at
