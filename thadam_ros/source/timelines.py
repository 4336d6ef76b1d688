"""The timeline of a recording in a data folder, from the times in all of its tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import DAY, LATEST, YEAR_2000
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.store.tables import StoredTable, read_columns
from thadam_ros.timing.survey import Survey, surveyed_columns
from thadam_ros.timing.timeline import Timeline


def timeline_of(info: RecordingInfo, tables: Sequence[StoredTable]) -> Timeline:
    """`tables` have that recording's files alone."""
    entry = info.folder.entries.get(info.epoch)
    is_bag = info.path is not None

    def made_from(saved: Mapping[Path, str]) -> Timeline | None:
        survey = _survey(tables, saved)
        return Timeline(survey, is_bag, entry.leaps if entry else ()) if survey.log_times else None

    timeline = made_from(info.folder.file_surveys)
    if timeline and timeline.has_strays:  # Only the rows show where those belong.
        timeline = made_from({})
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


def _survey(tables: Sequence[StoredTable], saved: Mapping[Path, str]) -> Survey:
    """Of several tables that have a topic, the one with most of it stands for the others."""
    whole = Survey()
    for table in tables:
        own = Survey()
        for version in table.versions:
            for path in version.files:
                if path in saved:
                    own.load(saved[path])
                    continue
                # What cannot be read is reported by whoever needs its values.
                with suppress(OSError, ThadamError, pa.ArrowException):
                    for rows in read_columns(version, path, surveyed_columns(version.schema)):
                        own.add_rows(rows)
        whole.take_fuller(own)
    return whole
