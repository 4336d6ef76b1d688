"""The timeline of a recording in a data folder, from the times in all of its tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import DAY, LATEST, YEAR_2000
from thadam_ros.store.footers import log_time_range
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.store.tables import StoredTable, read_columns
from thadam_ros.timing.survey import Survey, surveyed_columns
from thadam_ros.timing.timeline import Timeline, intersection

_UNREADABLE = (OSError, ThadamError, pa.ArrowException)
"""What cannot be read is reported by whoever needs its values."""


def timeline_of(info: RecordingInfo, tables: Sequence[StoredTable]) -> Timeline:
    """`tables` have that recording's files alone."""
    entry = info.folder.entries.get(info.epoch)
    is_bag = bool(info.path or not info.node_id)  # With no catalog, its path is not known.

    def made_from(saved: Mapping[Path, str], fences: Sequence[int] = ()) -> Timeline | None:
        survey = _survey(tables, saved, fences)
        survey.merge(info.folder.undecoded_times.get(info.epoch, Survey()))
        return Timeline(survey, is_bag, entry.leaps if entry else ()) if survey.log_times else None

    timeline = made_from(info.folder.file_surveys)
    if timeline and timeline.has_strays:  # Only the rows show where those belong.
        timeline = made_from({}, list(_stray_positions(tables, timeline)))
    if timeline is None:
        return Timeline.between(info.start, info.end)
    if info.start is not None and info.end is not None:
        # A bag's topics that are in no table may have had stray times.
        reach = DAY if is_bag else LATEST
        first, last = map(timeline.log_time, (timeline.start, timeline.end))
        is_near = first - info.start < reach and (info.start < YEAR_2000) == (first < YEAR_2000)
        timeline.widen(
            info.start if is_near else first, info.end if info.end - last < reach else last
        )
    return timeline


def _stray_positions(tables: Sequence[StoredTable], timeline: Timeline) -> Iterator[int]:
    """Those of the rows that are in files of their own, as their times are on other days."""
    spans = [(timeline.log_time(run.start), timeline.log_time(run.end)) for run in timeline.runs]
    for version in (own for table in tables for own in table.versions):
        for path in version.files:
            with suppress(*_UNREADABLE):
                if not intersection(spans, [log_time_range(version.tree.open(path).metadata)]):
                    for rows in read_columns(version, path, ["_position"]):
                        yield from rows["_position"].to_pylist()


def _survey(
    tables: Sequence[StoredTable], saved: Mapping[Path, str], fences: Sequence[int]
) -> Survey:
    """Of several tables that have a topic, the one with most of it stands for the others."""
    whole = Survey()
    for table in tables:
        own = Survey(fences)
        for version in table.versions:
            for path in version.files:
                if path in saved:
                    own.load(saved[path])
                    continue
                with suppress(*_UNREADABLE):
                    for rows in read_columns(version, path, surveyed_columns(version.schema)):
                        own.add_rows(rows)
        whole.take_fuller(own)
    return whole
