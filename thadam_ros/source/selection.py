"""Which recordings, and which span of each, a question is about: by name, time and tag."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.conversion.sources import bag_config
from thadam_ros.model.arrays import Ints, Mask, keep_rows, nanoseconds
from thadam_ros.model.batch import START, RecordingId
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.options import (
    DurationLike,
    Moment,
    MomentLike,
    duration_of,
    listed,
    log_time_of,
    mistaken_offset,
)
from thadam_ros.model.times import LATEST
from thadam_ros.store.attachments import TagChange, changes_in
from thadam_ros.store.reader import RecordingInfo, recordings_named

log = logging.getLogger(__name__)


TagsLike = str | Sequence[str] | Mapping[str, str] | None
Stretches = Sequence[tuple[int, int]]
"""Spans of log time that include both their ends, in order and apart."""


class Span(NamedTuple):
    """The log times that are selected of a recording, both inclusive, and where it begins."""

    first: int
    last: int
    recording_start: int
    tagged: Stretches | None = None
    """If tags were asked for, when they held. Only those times are selected."""

    @property
    def stretches(self) -> Stretches:
        """The first and the last log time of each part that is selected."""
        parts = [(-LATEST, LATEST)] if self.tagged is None else self.tagged
        return intersection(parts, [(self.first, self.last)])

    @property
    def bounds(self) -> tuple[int, int]:
        """The first and the last log time that are selected."""
        parts = self.stretches or [(self.first, self.last)]
        return parts[0][0], parts[-1][1]

    def holds(self, log_times: Ints) -> Mask:
        """Which of these times are selected."""
        bounds = np.array(self.stretches, np.int64).reshape(-1, 2)
        begun = np.searchsorted(bounds[:, 0], log_times, "right")
        selected: Mask = begun > np.searchsorted(bounds[:, 1], log_times)
        return selected


def within_span(rows: pa.RecordBatch, span: Span) -> pa.RecordBatch:
    """The rows whose log times are in a span."""
    if span.stretches == [(-LATEST, LATEST)]:
        return rows
    return keep_rows(rows, span.holds(nanoseconds(rows["_log_time"])))


@dataclass(frozen=True)
class Selection:
    """The user's choice. What is left out selects everything."""

    recordings: Sequence[str] = ()
    start: Moment | None = None
    end: Moment | None = None
    last: int | None = None
    tags: Sequence[str] = ()
    """Each is `KEY=VALUE`, or `KEY` for any value."""

    @classmethod
    def of(
        cls,
        recording: str | Sequence[str] | None = None,
        start: MomentLike | None = None,
        end: MomentLike | None = None,
        last: DurationLike | None = None,
        tag: TagsLike = None,
    ) -> Selection:
        """A selection from what was typed or passed. Raises UsageError."""
        if last is not None and start is not None:
            raise UsageError("give either a start or the last part of a recording, not both")
        times = bag_config(start=start, end=end)
        names = listed([] if recording is None else recording)
        pairs = (
            [f"{key}={value}" for key, value in tag.items()] if isinstance(tag, Mapping) else tag
        )
        tags = listed(() if pairs is None else pairs)
        return cls(
            list(map(str, names)), times.start, times.end, optional_duration("last", last), tags
        )

    @property
    def limits_time(self) -> bool:
        """Whether it takes only a part of each recording."""
        return bool(self.tags) or (self.start, self.end, self.last) != (None, None, None)

    @property
    def limits_recordings(self) -> bool:
        """Whether it may leave some recordings out."""
        return bool(self.recordings or self.tags)

    def chosen(self, recordings: Sequence[RecordingInfo]) -> list[RecordingInfo]:
        """The recordings that it names, or all."""
        named = {
            info.name for name in self.recordings for info in recordings_named(recordings, name)
        }
        return [info for info in recordings if info.name in named or not self.recordings]

    def span_of(self, info: RecordingInfo) -> Span:
        """What it selects of one recording."""
        for moment in (self.start, self.end):
            if warning := mistaken_offset(moment, info.start, info.end):
                log.warning("%s: %s", info.name, warning)
        first = log_time_of(self.start, info.start)
        last = log_time_of(self.end, info.start)
        if self.last is not None:
            first = min(info.end or 0, LATEST if last is None else last) - self.last
        return Span(
            -LATEST if first is None else first, LATEST if last is None else last, info.start or 0
        )


def optional_duration(what: str, value: DurationLike | None) -> int | None:
    """The nanoseconds of an option, if it was given. Raises UsageError."""
    try:
        return None if value is None else duration_of(value)
    except ValueError as error:
        raise UsageError(f"{what}: {error}") from None


def intersection(first: Stretches, second: Stretches) -> list[tuple[int, int]]:
    """The times that are in both."""
    pairs = ((max(a[0], b[0]), min(a[1], b[1])) for a in first for b in second)
    return [(start, end) for start, end in pairs if start <= end]


def tagged_stretches(
    tags: pa.Table, recordings: Sequence[RecordingInfo], wanted: Sequence[str]
) -> dict[str, Stretches]:
    """For each recording that ever had all the wanted tags, when it did.

    Several values for one key mean any of them. Raises UsageError if no recording did.
    """
    values: dict[str, set[str]] = {}
    for text in wanted:
        key, _, value = text.partition("=")
        values.setdefault(key.strip(), set()).add(value.strip())
    changes: dict[bytes, list[TagChange]] = {}
    for name, change in zip(tags["_recording"].to_pylist(), changes_in(tags), strict=True):
        changes.setdefault(RecordingId.named(name).key, []).append(change)
    found: dict[str, Stretches] = {}
    for info in recordings:
        own = changes.get(info.id.key, [])
        each = [_holding(info, [c for c in own if c.key == key], values[key]) for key in values]
        span = [(info.start or 0, LATEST if info.end is None else info.end)]
        if intersection(stretches := reduce(intersection, each), span):
            found[info.name] = stretches
    if not found:
        known = sorted({f"{c.key}={c.value}" for own in changes.values() for c in own if c.value})
        unknown = next((text for text in wanted if text not in known), None)
        remedy = suggest(unknown, known) if unknown else "no rows have them all at once"
        remedy = remedy if known else "this source has no tags"
        raise UsageError(f"nothing is tagged {' and '.join(wanted)}; {remedy}")
    return found


def _holding(
    info: RecordingInfo, changes: list[TagChange], values: set[str]
) -> list[tuple[int, int]]:
    """When one key had any of these values. An empty one stands for every value."""
    stretches = []
    end = TagChange("", "", LATEST, LATEST)
    # A value that has held since the first message holds whatever the clock did.
    if len({change.value for change in changes}) == 1 and changes[0].position == 0:
        changes = [changes[0]._replace(log_time=min(change.log_time for change in changes))]
    for change, following in pairwise([*changes, end]):
        if following.log_time < change.log_time or following.log_time == 0:
            raise UsageError(
                f"the clock of {info.name} went back, so log times cannot say when it had the tag "
                f"{change.key}; in `thadam sql`, join its rows to the tags by _position"
            )
        start = -LATEST if change.position == START else change.log_time
        if change.value and values & {"", change.value} and start < following.log_time:
            stretches.append((start, following.log_time - (following is not end)))
    return stretches
