"""A recording that is to be converted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from thadam_ros.config.tables import TablePlan
from thadam_ros.store.records import RecordingEntry, TableKey


@dataclass(frozen=True)
class Request:
    """One recording to convert, and the tables that want it."""

    recording: RecordingEntry
    settings: Mapping[TablePlan, str]
    """For each table, a hash of all that decides its rows from this recording."""
    earlier: Sequence[RecordingEntry] = ()
    """The folder's recordings that are this one as it was before."""

    def key(self, table: TablePlan) -> TableKey:
        """The catalog's name for this recording's part of a table."""
        return TableKey(table.sink.id, table.id, self.recording.epoch)
