"""Which recordings, and which span of each, a question is about: by name, time and tag."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.conversion.sources import bag_config
from thadam_ros.model.arrays import Ints, Mask, group_rows, nanoseconds, to_numpy
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.options import DurationLike, Moment, MomentLike, listed, optional_duration
from thadam_ros.model.times import LATEST
from thadam_ros.store.attachments import TagChange, changes_in
from thadam_ros.store.naming import recordings_named
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.timing.moments import check_moments, stretches_of
from thadam_ros.timing.timeline import Run, Stretches, Timeline, intersection, places_in

log = logging.getLogger(__name__)


ALL_TIME = [(-LATEST, LATEST)]
TagsLike = str | Sequence[str] | Mapping[str, str] | None


class Span(NamedTuple):
    """A recording's timeline, and the steady times that are selected of it."""

    timeline: Timeline
    stretches: Stretches

    @property
    def recorded(self) -> Stretches:
        """The parts of its stretches that lie within the recording."""
        return intersection(self.stretches, [(self.timeline.start, self.timeline.end)])

    @property
    def bounds(self) -> tuple[int, int]:
        """The first and the last steady time of the recording that are selected."""
        parts = self.recorded or [(self.timeline.start,) * 2]
        return parts[0][0], parts[-1][1]

    @property
    def runs(self) -> list[Run]:
        """Those that have some selected time."""
        timeline = self.timeline
        return [
            own for own in timeline.runs if intersection(self.stretches, [timeline.stretch_of(own)])
        ]

    def holds(self, steady_times: Ints) -> Mask:
        """Which of these times are selected."""
        return places_in(self.stretches, steady_times) >= 0

    def steady_times(self, rows: pa.RecordBatch, topic_column: str = "_topic") -> Ints:
        """Those of rows that have `_log_time`, `_position` and a topic."""
        times = nanoseconds(rows["_log_time"])
        if self.timeline.is_plain or not len(rows):
            return times
        positions = to_numpy(rows["_position"])
        steady = np.empty_like(times)
        for (topic,), own in group_rows(rows, [topic_column]):
            steady[own] = self.timeline.steady(topic, positions[own], times[own])
        return steady


@dataclass(frozen=True)
class Selection:
    """The user's choice. What is left out selects everything."""

    recordings: Sequence[str] = ()
    start: Moment | None = None
    end: Moment | None = None
    last: int | None = None
    tags: Sequence[str] = ()
    """Each is `KEY=VALUE`, or `KEY` for any value."""
    runs: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        recording: str | Sequence[str] | None = None,
        start: MomentLike | None = None,
        end: MomentLike | None = None,
        last: DurationLike | None = None,
        tag: TagsLike = None,
        run: int | Sequence[int] | None = None,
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
        runs = sorted({run} if isinstance(run, int) else set(run or ()))
        if any(not isinstance(number, int) or number < 1 for number in runs):
            raise UsageError("runs are numbered from 1, as `thadam inspect` lists them")
        duration = optional_duration("last", last)
        return cls(list(map(str, names)), times.start, times.end, duration, tags, runs)

    @property
    def limits_time(self) -> bool:
        """Whether it takes only a part of each recording."""
        return bool(self.tags or self.runs) or (self.start, self.end, self.last) != (
            None,
            None,
            None,
        )

    @property
    def limits_recordings(self) -> bool:
        """Whether it may leave some recordings out."""
        return bool(self.recordings or self.tags or self.runs)

    def has_tags(self, tags: Mapping[str, str]) -> bool:
        """Whether what has these tags is selected by its own."""
        wanted = _values_by_key(self.tags).items()
        return all(key in tags and values & {"", tags[key]} for key, values in wanted)

    def chosen(self, recordings: Sequence[RecordingInfo]) -> list[RecordingInfo]:
        """The recordings that it names, or all."""
        named = {
            info.name for name in self.recordings for info in recordings_named(recordings, name)
        }
        return [info for info in recordings if info.name in named or not self.recordings]

    def may_choose(self, info: RecordingInfo) -> bool:
        """Whether it would choose this recording, if there were no other."""
        for name in self.recordings:
            with suppress(UsageError):
                return bool(recordings_named([info], name))
        return not self.recordings

    def check(self, timelines: Collection[Timeline]) -> None:
        """Refuse a time or a run that none of the recordings can have."""
        spans = [
            (own.log_time(run.start), own.log_time(run.end))
            for own in timelines
            for run in own.runs
        ]
        check_moments(self.start, self.end, spans)
        most = max((len(own.runs) for own in timelines), default=LATEST)
        if self.runs and self.runs[-1] > most:
            known = "only one" if most == 1 else f"runs 1 to {most}, which `thadam inspect` lists"
            raise UsageError(f"there is no run {self.runs[-1]}; this has {known}")

    def span_of(self, timeline: Timeline, until: int = LATEST) -> Span:
        """What it selects of one recording up to a steady time, if tags are left aside."""
        runs = [timeline.stretch_of(run) for run in timeline.runs if run.number in self.runs]
        within = intersection(runs if self.runs else ALL_TIME, [(-LATEST, until)])
        return Span(timeline, stretches_of(timeline, self.start, self.end, self.last, within))


def _values_by_key(wanted: Sequence[str]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for text in wanted:
        key, _, value = text.partition("=")
        values.setdefault(key.strip(), set()).add(value.strip())
    return values


def changes_by_recording(tags: pa.Table) -> defaultdict[bytes, list[TagChange]]:
    """The changes in a table of tags, by the key of their recording."""
    changes = defaultdict[bytes, list[TagChange]](list)
    for name, change in zip(tags["_recording"].to_pylist(), changes_in(tags), strict=True):
        changes[RecordingId.named(name).key].append(change)
    return changes


def steady_time_of(change: TagChange, timeline: Timeline) -> int:
    """From when a change holds. One that labels a whole recording has always held."""
    return -LATEST if change.position <= 0 else timeline.steady_at(change.position, change.log_time)


def tagged_stretches(
    tags: pa.Table, timelines: Mapping[str, Timeline], wanted: Sequence[str]
) -> dict[str, Stretches]:
    """For each recording that ever had all the wanted tags, when it did.

    Several values for one key mean any of them. Raises UsageError if no recording did.
    """
    values = _values_by_key(wanted)
    changes = changes_by_recording(tags)
    found: dict[str, Stretches] = {}
    for name, timeline in timelines.items():
        own = changes[RecordingId.named(name).key]
        each = [
            _holding(name, timeline, [change for change in own if change.key == key], values[key])
            for key in values
        ]
        if intersection(stretches := reduce(intersection, each), [(timeline.start, timeline.end)]):
            found[name] = stretches
    if not found:
        known = sorted({f"{c.key}={c.value}" for own in changes.values() for c in own if c.value})
        unknown = next((text for text in wanted if text not in known), None)
        remedy = suggest(unknown, known) if unknown else "no rows have them all at once"
        remedy = remedy if known else "this source has no tags"
        raise UsageError(f"nothing is tagged {' and '.join(wanted)}; {remedy}")
    return found


def _holding(
    name: str, timeline: Timeline, changes: list[TagChange], values: set[str]
) -> list[tuple[int, int]]:
    """When one key had any of these values. An empty one stands for every value."""
    # Releases up to 0.2 repeated a tag's value where the clock went back.
    turns = [next(same) for _, same in groupby(changes, attrgetter("value"))]
    starts = [steady_time_of(own, timeline) for own in turns]
    if starts != sorted(starts):
        raise UsageError(
            f"the clock of {name} went back between two values of the tag {turns[0].key}, with too "
            "few messages to show where; in `thadam sql`, join its rows to the tags by _position"
        )
    ends = [*(start - 1 for start in starts[1:]), LATEST]
    return [
        (start, end)
        for change, start, end in zip(turns, starts, ends, strict=False)
        if change.value and values & {"", change.value} and start <= end
    ]
