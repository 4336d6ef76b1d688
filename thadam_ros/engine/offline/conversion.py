"""Converting recordings into a data folder: what is still to do, and committing what is done."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.engine.result import Result
from thadam_ros.engine.tables.routing import fed_by
from thadam_ros.engine.tables.schemas import register_schemas
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.store.committer import Committer
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.listing import FileLister
from thadam_ros.store.records import Checkpoint, RecordingEntry, TableKey


@dataclass(frozen=True)
class Request:
    """One recording to convert, and the tables that want it."""

    recording: RecordingEntry
    settings: Mapping[TablePlan, str]
    """For each table, a hash of all that decides its rows from this recording."""

    def key(self, table: TablePlan) -> TableKey:
        """The catalog's name for this recording's part of a table."""
        return TableKey(table.sink.id, table.id, self.recording.epoch)


class Conversion:
    """Keeps a data folder's catalog in step with the conversion of some recordings.

    Building one checks everything and commits nothing. `begin` then clears the way.
    """

    def __init__(
        self, pipeline: Pipeline, folder: DataFolder, requests: Sequence[Request], overwrite: bool
    ) -> None:
        self._folder = folder
        self._requests = requests
        self._committer = Committer(folder, pipeline.options.sinks)
        FileLister(folder).finish()
        self._checkpoints = folder.catalog.checkpoints()
        self._recordings = folder.catalog.recordings()
        self._replaced = self._find_replaced(overwrite)
        self._added_rows = 0

        tables = list(dict.fromkeys(table for request in requests for table in request.settings))
        with_rows = {key.table for key in self._checkpoints if key not in self._replaced}
        fresh = {table.name for table in tables} - with_rows
        self.folders = register_schemas(folder, tables, fresh)
        """Where each table's files go, by the table's name."""

    def _find_replaced(self, overwrite: bool) -> set[TableKey]:
        replaced = set()
        complaints = []
        asked = {request.recording.epoch for request in self._requests}
        others = [entry for epoch, entry in self._recordings.items() if epoch not in asked]
        for request in self._requests:
            new = request.recording
            former = {
                old.epoch
                for old in others
                if old.path == new.path or not set(old.splits).isdisjoint(new.splits)
            }
            if stale := {key for key in self._checkpoints if key.epoch in former}:
                complaints.append(f"{new.path} has changed, or part of it was converted before")
                replaced |= stale
            for table, settings in request.settings.items():
                old = self._checkpoints.get(request.key(table))
                if old and (overwrite or old.settings != settings):
                    complaints.append(f"the settings or time range of {table.name} have changed")
                    replaced.add(old.key)
        if complaints and not overwrite:
            remedy = "add --overwrite to replace those rows, or write to another folder"
            raise UsageError("\n".join([*dict.fromkeys(complaints), remedy]))
        return replaced

    def begin(self) -> None:
        """Delete what is to be replaced, and record the recordings and the tables' schemas."""
        pending = self._folder.pending
        for key in self._replaced:
            pending.forgotten_tables.append(key)
            pending.deleted_files += [file.path for file in self._folder.catalog.files(key)]
            del self._checkpoints[key]
        asked = {request.recording.epoch for request in self._requests}
        pending.forgotten_recordings += {key.epoch for key in self._replaced} - asked
        begun = {key.epoch for key in self._checkpoints}
        for request in self._requests:
            entry = request.recording
            if entry.epoch in begun:
                # A recording keeps its first name, even if the bag has been renamed since.
                known = self._recordings[entry.epoch]
                topics = known.topics if entry.topics is None else entry.topics
                entry = replace(entry, title=known.title, topics=topics, problems=known.problems)
            self.record(entry)
        self._folder.commit()

    def record(self, recording: RecordingEntry) -> None:
        """Save what is now known of a recording with the next commit."""
        self._recordings[recording.epoch] = recording
        self._folder.pending.recordings[recording.epoch] = recording

    def recording(self, request: Request) -> RecordingEntry:
        """What the catalog has, or is about to have, on a requested recording."""
        return self._recordings[request.recording.epoch]

    def unfinished(self, request: Request) -> list[Checkpoint]:
        """Where each table starts that the recording may still have rows for."""
        topics = self.recording(request).topics
        tables = list(request.settings)
        starts = []
        for table in tables if topics is None else fed_by(tables, topics):
            stored = self._checkpoints.get(request.key(table))
            if stored is None:
                starts.append(Checkpoint(request.key(table), request.settings[table]))
            elif not stored.finished:
                starts.append(self._folder.catalog.with_states(stored))
        return starts

    def commit(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Make these checkpoints' files visible, or raise."""
        refused = self._committer.commit(checkpoints).refused
        for error in refused.values():
            raise error
        if self._folder.has_pending_moves:
            raise ThadamError("finished files cannot be put in place; fix that and run again")
        for checkpoint in checkpoints:
            before = self._checkpoints.get(checkpoint.key)
            self._added_rows += checkpoint.counts.written - (before.counts.written if before else 0)
            self._checkpoints[checkpoint.key] = replace(checkpoint, states={}, files=())

    def result(self, interrupted: bool) -> Result:
        """What the folder now holds for the requested recordings."""
        result = Result(self._folder.root, added_rows=self._added_rows, interrupted=interrupted)
        for request in self._requests:
            result.add_problems(self.recording(request).problems)
            result.add_problems(self._topics_left_out(request))
            for table in request.settings:
                name = self.folders[table.name]
                if name not in result.tables:
                    result.tables[name] = TableCounts()
                if checkpoint := self._checkpoints.get(request.key(table)):
                    result.tables[name] += checkpoint.counts
        return result

    def _topics_left_out(self, request: Request) -> Iterator[str]:
        checkpoints = {
            table: self._checkpoints[key]
            for table in request.settings
            if (key := request.key(table)) in self._checkpoints
        }
        # A topic may be CDR in one bag and JSON in another, with a dataset for each.
        taken = {table.match.topic for table, own in checkpoints.items() if not own.unreadable}
        for table, checkpoint in checkpoints.items():
            for topic, why in checkpoint.unreadable.items():
                if topic not in taken:
                    what = f"{request.recording.path}: {topic} is left out of {table.id}"
                    yield f"{what}: {why}, and add --overwrite"
