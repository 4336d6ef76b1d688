"""Which recordings, and which span of each, a question is about."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.analysis.recordings import RecordingInfo, recordings_named
from thadam_ros.analysis.tagged import Stretches, intersection
from thadam_ros.engine.offline.options import bag_config
from thadam_ros.model.arrays import Ints, Mask, keep_rows, nanoseconds
from thadam_ros.model.errors import UsageError
from thadam_ros.model.instants import (
    DurationLike,
    Moment,
    MomentLike,
    duration_of,
    log_time_of,
    mistaken_offset,
)
from thadam_ros.model.times import LATEST

log = logging.getLogger(__name__)


TagsLike = str | Sequence[str] | Mapping[str, str] | None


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
        names = [recording] if isinstance(recording, (str, PathLike)) else recording or []
        pairs = (
            [f"{key}={value}" for key, value in tag.items()] if isinstance(tag, Mapping) else tag
        )
        tags = [pairs] if isinstance(pairs, str) else list(pairs or ())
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
