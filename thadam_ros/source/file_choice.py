"""Choosing the files of an upload by their days and names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.times import LATEST, date_of
from thadam_ros.source.needs import Beyond, Needed
from thadam_ros.source.selection import Selection
from thadam_ros.store.footers import day_of
from thadam_ros.store.manifest import Manifest
from thadam_ros.timing.timeline import Timeline

Files = dict[str, list[Path]]
"""One recording's, by their table and in the order written."""


class Days(NamedTuple):
    """The first and the last of some dates, as folders spell them. By default, that is all."""

    first: str = ""
    last: str = "~"

    def holds(self, day: str) -> bool:
        """Whether a day is one of them."""
        return self.first <= day <= self.last

    def overlap(self, other: Days) -> bool:
        """Whether they have a day in common."""
        return max(self.first, other.first) <= min(self.last, other.last)


NO_DAYS = Days("~", "")


def needs_span(selection: Selection, needed: Needed) -> bool:
    """Whether an answer depends on a recording's ends, which only its manifest or all rows tell."""
    has_offset = isinstance(selection.start, str) or isinstance(selection.end, str)
    return needed.with_span or has_offset or any((selection.last, selection.runs, selection.tags))


def selected_days(
    selection: Selection, needed: Needed, manifest: Manifest | None, until: int = LATEST
) -> Days:
    """Those on which a chosen recording may have rows that are selected, up to a log time."""
    if manifest is None:
        if needs_span(selection, needed):
            return Days()
        first, last = (date_of(int(own)) if own else "" for own in (selection.start, selection.end))
        return Days(first, last or Days().last)
    entry = manifest.recording
    if not manifest.is_plain or selection.runs or entry.start is None:
        return Days()
    selected = selection.span_of(Timeline.between(entry.start, entry.end), until).recorded
    if not selected:
        return NO_DAYS
    if entry.path or needed.beyond is Beyond.ALL:
        return Days()
    return Days(date_of(selected[0][0]), date_of(selected[-1][1]))


def reaches_past(selection: Selection, manifest: Manifest) -> bool:
    """Whether rows that come after all those of a manifest may be selected."""
    entry = manifest.recording
    if not manifest.is_plain or entry.end is None:
        return True
    stretches = selection.span_of(Timeline.between(entry.start, entry.end)).stretches
    return any(last > entry.end for _, last in stretches)


def asks_for_later(selection: Selection, manifest: Manifest, until: int) -> bool:
    """Whether it starts or ends after a log time, and selects some of what was recorded since."""
    entry = manifest.recording
    bounded = replace(selection, last=None)
    selected = bounded.span_of(Timeline.between(entry.start, entry.end)).recorded
    return any(first > until or (selection.end and last > until) for first, last in selected)


def files_for(paths: Sequence[Path], days: Days, beyond: Beyond, is_sparse: bool) -> list[Path]:
    """Of one recording's files of a table, in order, those that an answer on these days needs."""
    if days == NO_DAYS:
        return []
    earlier = [path for path in paths if day_of(path) < days.first]
    later = [path for path in paths if day_of(path) > days.last]
    chosen = [path for path in paths if days.holds(day_of(path))]
    chosen += earlier if is_sparse and beyond >= Beyond.LATCHED else []
    return chosen + (earlier[-1:] + later[:1] if beyond >= Beyond.NEIGHBOURS else [])
