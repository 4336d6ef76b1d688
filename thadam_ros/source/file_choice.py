"""Choosing the files of an upload by their days and names, and finding those that it lacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.times import DAY, date_of
from thadam_ros.source.needs import Beyond, Needed
from thadam_ros.source.selection import Selection
from thadam_ros.store.footers import day_of, numbers_in
from thadam_ros.store.manifest import Manifest, TableFacts
from thadam_ros.timing.timeline import Timeline


class Days(NamedTuple):
    """The first and the last of some dates, as folders spell them. By default, that is all."""

    first: str = ""
    last: str = "~"

    def overlap(self, other: Days) -> bool:
        """Whether they have a day in common."""
        return max(self.first, other.first) <= min(self.last, other.last)


NO_DAYS = Days("~", "")


def needs_span(selection: Selection, needed: Needed) -> bool:
    """Whether an answer depends on a recording's ends, which only its manifest or all rows tell."""
    has_offset = isinstance(selection.start, str) or isinstance(selection.end, str)
    return needed.with_span or has_offset or any((selection.last, selection.runs, selection.tags))


def selected_days(selection: Selection, needed: Needed, manifest: Manifest | None) -> Days:
    """Those on which a chosen recording may have rows that are selected."""
    if manifest is None:
        if needs_span(selection, needed):
            return Days()
        first, last = (date_of(int(own)) if own else "" for own in (selection.start, selection.end))
        return Days(first, last or Days().last)
    entry = manifest.recording
    if not manifest.is_plain or selection.runs or entry.start is None:
        return Days()
    selected = selection.span_of(Timeline.between(entry.start, entry.end)).recorded
    if not selected:
        return NO_DAYS
    if entry.path or needed.beyond is Beyond.ALL:
        return Days()
    # The last part of a recording may turn out to end earlier, with its slowest table.
    is_ragged = len({own.whole_until for own in manifest.tables.values()} - {None}) > 1
    margin = DAY if is_ragged and selection.last else 0
    return Days(date_of(selected[0][0] - margin), date_of(selected[-1][1]))


def reaches_past(selection: Selection, manifest: Manifest) -> bool:
    """Whether rows that come after all those of a manifest may be selected."""
    entry = manifest.recording
    if not manifest.is_plain or entry.end is None:
        return True
    stretches = selection.span_of(Timeline.between(entry.start, entry.end)).stretches
    return any(last > entry.end for _, last in stretches)


def files_for(paths: Sequence[Path], days: Days, beyond: Beyond, is_sparse: bool) -> list[Path]:
    """Of one recording's files of a table, in order, those that an answer on these days needs."""
    if days == NO_DAYS:
        return []
    earlier = [path for path in paths if day_of(path) < days.first]
    later = [path for path in paths if day_of(path) > days.last]
    chosen = [path for path in paths if days.first <= day_of(path) <= days.last]
    chosen += earlier if is_sparse and beyond >= Beyond.LATCHED else []
    return chosen + (earlier[-1:] + later[:1] if beyond >= Beyond.NEIGHBOURS else [])


def missing_files(paths: Sequence[Path], facts: TableFacts) -> Iterator[tuple[int, Days]]:
    """How many of the same files are missing at each place, and the days that they may be of.

    A bucket may expire its oldest files, so those are missed only while some wait to be sent.
    """
    total = facts.checkpoint.counts.files
    expected = 0
    day = Days().first
    for path in paths:
        numbers = numbers_in(path.name)
        if numbers.start > expected and (expected or not facts.is_sent):
            yield numbers.start - expected, Days(day, day_of(path))
        expected = max(expected, numbers.stop)
        day = day_of(path)
    if total > expected and (expected or not facts.is_sent):
        yield total - expected, Days(day)
