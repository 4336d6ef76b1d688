"""Converting recordings into a data folder: what is still to do, and committing what is done."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.replacement import Replacement, Request
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.problems import Problem, unread
from thadam_ros.model.result import Result
from thadam_ros.store.committer import Committer
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import Changes, Checkpoint, RecordingEntry, TableKey
from thadam_ros.tables.routing import fed_by
from thadam_ros.tables.schemas import register_schemas

log = logging.getLogger(__name__)


class Conversion:
    """Keeps a data folder's catalog in step with the conversion of some recordings.

    Building one checks everything and commits nothing. If it replaces any rows, all its files wait
    in staging until `finish`, which swaps the new for the old in one commit or not at all.
    """

    def __init__(
        self, pipeline: Pipeline, folder: DataFolder, requests: Sequence[Request], overwrite: bool
    ) -> None:
        self._folder = folder
        self._requests = requests
        self._committer = Committer(Inventory(folder), pipeline.sinks)
        self._former = folder.catalog.recordings()
        self._recordings = dict(self._former)
        stored = folder.catalog.checkpoints()
        self._replacement = Replacement(requests, stored, overwrite)
        self._checkpoints = {k: c for k, c in stored.items() if k not in self._replacement.old}
        self._held = Changes()
        self._running = Counter[str]()
        """How many jobs each recording has that are not finished."""
        self._added_rows = 0
        self.problems: list[Problem] = []
        """What the requested recordings lack, once it has finished."""

        tables = list(dict.fromkeys(table for request in requests for table in request.settings))
        fresh = {table.name for table in tables} - {key.table for key in self._checkpoints}
        self.folders = register_schemas(folder, tables, fresh)
        """Where each table's files go, by the table's name."""

    def begin(self) -> None:
        """Record the recordings and the tables' schemas."""
        begun = {key.epoch for key in self._checkpoints}
        in_use = {key.epoch for key in self._folder.catalog.checkpoints()}
        in_use |= {request.recording.epoch for request in self._requests}
        for request in self._requests:
            entry = request.recording
            if entry.epoch in begun:
                # A recording keeps its first name, even if the bag has been renamed since.
                known = self._recordings[entry.epoch]
                entry = replace(entry, title=known.title, problems=known.problems)
                if entry.topics is None:
                    entry = replace(entry, topics=known.topics, empty_topics=known.empty_topics)
            self.record(entry)
            # What was known of the bag as it was before, and got no rows, would stay unfinished.
            stale = {old.epoch for old in request.earlier if old.is_unfinished} - in_use
            self._folder.forget((), stale)
            if not self.has_all_rows(request):
                self._folder.add(Changes(unfinished={entry.epoch: True}))
        if not self._replacement:
            self._folder.commit()

    def record(self, recording: RecordingEntry) -> None:
        """Save what is now known of a recording with the next commit."""
        self._recordings[recording.epoch] = recording
        self._folder.add(Changes(recordings={recording.epoch: recording}))

    def recording(self, request: Request) -> RecordingEntry:
        """What the catalog has, or is about to have, on a requested recording."""
        return self._recordings[request.recording.epoch]

    def _stored(self, request: Request) -> Iterator[tuple[TablePlan, Checkpoint | None]]:
        """Each table that the recording may have rows for, and how far it has got."""
        topics = self.recording(request).topics
        tables = list(request.settings)
        for table in tables if topics is None else fed_by(tables, topics):
            yield table, self._checkpoints.get(request.key(table))

    def start(self, request: Request) -> list[Checkpoint]:
        """Where each table starts that the recording may still have rows for."""
        starts = []
        for table, stored in self._stored(request):
            if stored is None:
                starts.append(Checkpoint(request.key(table), request.settings[table]))
            elif not stored.finished:
                starts.append(self._folder.catalog.with_states(stored))
        self._running[request.recording.epoch] += bool(starts)
        return starts

    def commit(self, recording: RecordingEntry, checkpoints: Sequence[Checkpoint]) -> None:
        """Make these checkpoints' files visible, unless they must wait for `finish`; or raise."""
        self.record(recording)
        if all(checkpoint.finished for checkpoint in checkpoints):
            self._running[recording.epoch] -= 1
        if not self._replacement:
            self._commit(checkpoints)
            return
        for checkpoint in checkpoints:
            self._held.add_checkpoint(checkpoint)

    def has_all_rows(self, request: Request) -> bool:
        """Whether every table has been committed to the end of the recording."""
        return all(own and own.finished for _, own in self._stored(request))

    def _commit(self, checkpoints: Sequence[Checkpoint]) -> None:
        result = self._committer.commit(checkpoints, all_or_none=bool(self._replacement))
        for error in result.refused.values():
            raise error
        for checkpoint in checkpoints:
            before = self._checkpoints.get(checkpoint.key)
            self._added_rows += checkpoint.counts.written - (before.counts.written if before else 0)
            self._checkpoints[checkpoint.key] = replace(checkpoint, states={}, files=())

    def finish(self, interrupted: bool) -> Result:
        """Replace what is to be replaced if that is safe, and say what the folder now holds."""
        objections = self._replace(interrupted) if self._replacement else []
        result = Result(self._folder.root, added_rows=self._added_rows, interrupted=interrupted)
        for request in self._requests:
            self.problems += [*self.recording(request).problems, *self._topics_left_out(request)]
            for table in request.settings:
                name = self.folders[table.name]
                if name not in result.tables:
                    result.tables[name] = TableCounts()
                if checkpoint := self._checkpoints.get(request.key(table)):
                    result.tables[name] += checkpoint.counts
                    result.missing_files += self._missing_files(checkpoint.key)
        self.problems += [unread(None, line) for line in objections]
        self.problems += self._folder.stuck_problems()
        result.add_problems(self.problems)
        self._folder.drop_pending()  # What a refused replacement has left must not be saved.
        return result

    def _replace(self, interrupted: bool) -> list[str]:
        old = self._replacement.old
        new = list(self._held.checkpoints.values())
        recordings = map(self.recording, self._requests)
        objections = ["nothing was replaced, because the run was interrupted"]
        if not interrupted:
            found = self._replacement.objections(recordings, self._former, new, +self._running)
            objections = list(found)
        if objections:
            self._checkpoints |= old
            return objections
        staying = {
            *(own.recording.epoch for own in self._requests),
            *(key.epoch for key in self._checkpoints),
        }
        self._folder.forget(list(old), {key.epoch for key in old} - staying)
        self._commit(new)
        before = sum(checkpoint.counts.matched for checkpoint in old.values())
        after = sum(checkpoint.counts.matched for checkpoint in new)
        if after < before:
            log.warning("the rows of %d messages were replaced by those of only %d", before, after)
        return []

    def _missing_files(self, key: TableKey) -> int:
        """How many of a table's committed files have since been moved or deleted."""
        files = [file for file in self._folder.catalog.files(key) if not file.is_quarantine]
        present = sum(file.parts for file in files if (self._folder.root / file.path).exists())
        return max(self._checkpoints[key].counts.files - present, 0)

    def _topics_left_out(self, request: Request) -> Iterator[Problem]:
        checkpoints = {
            table: self._checkpoints[key]
            for table in request.settings
            if (key := request.key(table)) in self._checkpoints
        }
        # Release 0.1 gave a topic that is both CDR and JSON to the datasets of both.
        taken = {table.match.topic for table, own in checkpoints.items() if own.counts.accepted}
        for table, checkpoint in checkpoints.items():
            for name, why in checkpoint.left_out.items():
                topic = name if checkpoint.unreadable else table.match.topic
                if not (table.siblings and checkpoint.counts.skipped and topic in taken):
                    message = f"{topic} is left out of {table.id}: {why}, and add --overwrite"
                    yield Problem(why.code, message, topic, request.recording.path)
