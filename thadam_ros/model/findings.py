"""What a check finds, and how repeats of one fault are merged."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.finding_codes import ERRORS, NOTES
from thadam_ros.model.times import LATEST, SECOND

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
"""The gravest first."""

MAX_SPANS = 100
"""How many repeats of one finding are kept for drawing. All of them are counted."""
_JOINED_WITHIN = 3 * SECOND // 2
"""Enough to join the reports of a topic that is published once a second."""


_MAX_NAMED = 4

EvidenceKind = Literal[
    "intervals", "stamps", "stamp steps", "offsets", "latency", "fields", "quality", "levels",
    "edge", "signal", "condition", "tree", "log time",
]  # fmt: skip


class Evidence(NamedTuple):
    """What shows a finding to be true, for the report to draw."""

    kind: EvidenceKind
    table: str | None = None
    series: Mapping[str, str] = {}
    """What the rows that it is about have in some columns."""
    names: Sequence[str] = ()
    """The columns of `fields`, the text of a `signal` or a `condition`, or more topics."""
    limit: float | None = None


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a recording."""

    code: str
    """Its kind, such as `gap` or `expect.min_rate`."""
    severity: Severity
    """`error`, `warning` or `note`."""
    topic: str | None
    """The topic, if it is about one."""
    start: int | None
    """When it began, as a log time in nanoseconds."""
    end: int | None
    """When its last repeat ended."""
    message: str
    """What happened, in words."""
    recording: str | None = None
    """The name of the recording."""
    spans: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    """The start and the end of its first repeats."""

    evidence: Evidence | None = field(default=None, repr=False, compare=False)

    def retimed(self, move: Callable[[int], int]) -> Finding:
        """The finding with its times on another clock."""
        if self.start is None or self.end is None:
            return self
        spans = tuple((move(start), move(end)) for start, end in self.spans)
        return replace(self, start=move(self.start), end=move(self.end), spans=spans)

    def plain(self) -> dict[str, Any]:
        """The finding as `check --json` prints it."""
        keys = ("code", "severity", "recording", "topic", "start", "end", "message")
        return {key: getattr(self, key) for key in keys}


def finding(
    code: str,
    topic: str | None,
    message: str,
    when: Episodes | None = None,
    severity: Severity | None = None,
    evidence: Evidence | None = None,
) -> Finding:
    """A finding with its code's usual severity, unless another is given."""
    severity = severity or ("error" if code in ERRORS else "note" if code in NOTES else "warning")
    start, end, spans = (when.start, when.end, tuple(when.spans)) if when else (None, None, ())
    return Finding(code, severity, topic, start, end, message, spans=spans, evidence=evidence)


def tally(findings: Iterable[Finding]) -> tuple[int, ...]:
    """How many there are of each of the `SEVERITIES`."""
    return tuple(map([found.severity for found in findings].count, SEVERITIES))


class Episodes:
    """The repeats of one fault, in bounded memory. It is false until it has one."""

    def __init__(self) -> None:
        self.count = 0
        self.start = LATEST
        self.end = -LATEST
        self.longest = 0
        self.spans: list[tuple[int, int]] = []

    def __bool__(self) -> bool:
        return self.count > 0

    @classmethod
    def of(cls, start: int, end: int) -> Episodes:
        """A fault that happened once."""
        episodes = cls()
        episodes.add(np.array([start]), np.array([end]))
        return episodes

    def add(self, starts: Ints, ends: Ints | None = None) -> None:
        """Take in more repeats, in order. Those that are close together are drawn as one."""
        if not len(starts):
            return
        ends = starts if ends is None else ends
        self.count += len(starts)
        self.start = min(self.start, int(starts.min()))
        self.end = max(self.end, int(ends.max()))
        self.longest = max(self.longest, int((ends - starts).max()))
        cuts = np.flatnonzero(starts[1:] - ends[:-1] > _JOINED_WITHIN)[:MAX_SPANS]
        firsts = starts[np.append(0, cuts + 1)].tolist()
        lasts = ends[np.append(cuts, -1)].tolist()
        for start, end in zip(firsts, lasts, strict=True):
            if self.spans and self.spans[-1][0] <= start <= self.spans[-1][1] + _JOINED_WITHIN:
                self.spans[-1] = (self.spans[-1][0], max(end, self.spans[-1][1]))
            elif len(self.spans) < MAX_SPANS:
                self.spans.append((start, end))


def counted(count: int, noun: str) -> str:
    """Such as `1 message` or `1,200 messages`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[str], most: int = _MAX_NAMED) -> str:
    """Such as `a, b and 3 more`."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def format_rate(hertz: float) -> str:
    """A rate for people to read, such as `40 Hz` or `0.52 Hz`."""
    return f"{hertz:,.0f} Hz" if hertz >= 100 else f"{hertz:.3g} Hz"


def format_span(nanoseconds: float) -> str:
    """A duration for people to read, such as `52 ms` or `14.1 s`."""
    for unit, size, limit in (("ms", 1e6, 0.9995e9), ("s", 1e9, 6e11), ("min", 6e10, 3.6e13)):
        if abs(nanoseconds) < limit:
            return f"{nanoseconds / size:.3g} {unit}"
    return f"{nanoseconds / 3.6e12:,.1f} h"
