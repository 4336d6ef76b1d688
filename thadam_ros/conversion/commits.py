"""Converting recordings into a data folder: what is to do or to replace, and committing it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.model.counts import Result, TableCounts
from thadam_ros.model.errors import Problem, UsageError, unread
from thadam_ros.model.times import format_time
from thadam_ros.store.committer import Committer
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.records import REBUILT, Changes, Checkpoint, RecordingEntry, TableKey
from thadam_ros.tables.schemas import register_schemas
from thadam_ros.tables.table_set import fed_by

log = logging.getLogger(__name__)

_MAX_COMPLAINTS = 10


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
                    entry = replace(entry, latched_topics=known.latched_topics)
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


class Replacement:
    """The checkpoints that stand in the way of some requests. It is false if there are none."""

    def __init__(
        self, requests: Sequence[Request], stored: Mapping[TableKey, Checkpoint], overwrite: bool
    ) -> None:
        """Raises UsageError if rows would be replaced, and `overwrite` does not allow it."""
        self.old: dict[TableKey, Checkpoint] = {}
        self._keys_by_epoch: dict[str, set[TableKey]] = {}
        asked = {request.recording.epoch for request in requests}
        complaints = []
        for request in requests:
            for key, complaint in _in_the_way(request, stored, overwrite, asked):
                self.old[key] = stored[key]
                self._keys_by_epoch.setdefault(request.recording.epoch, set()).add(key)
                complaints.append(complaint)
        if complaints and not overwrite:
            distinct = list(dict.fromkeys(complaints))
            lines = distinct[:_MAX_COMPLAINTS]
            if len(distinct) > len(lines):
                lines.append(f"and {len(distinct) - len(lines):,} more like these")
            raise UsageError("\n".join([*lines, self._remedy()]))

    def __bool__(self) -> bool:
        return bool(self.old)

    def _remedy(self) -> str:
        counts = sum((checkpoint.counts for checkpoint in self.old.values()), TableCounts())
        tables = sorted({key.table for key in self.old})
        listed = ", ".join(tables) if len(tables) <= _MAX_COMPLAINTS else f"{len(tables)} tables"
        return (
            f"add --overwrite to delete those {counts.written:,} rows ({counts.files:,} files of "
            f"{listed}) once the new ones are written, or write to another folder"
        )

    def objections(
        self,
        recordings: Iterable[RecordingEntry],
        former: Mapping[str, RecordingEntry],
        new: Iterable[Checkpoint],
        unfinished: Iterable[str],
    ) -> Iterator[str]:
        """Why the old rows must stay: a bag is unfinished, or has new faults and gives less."""
        by_epoch: dict[str, list[Checkpoint]] = {}
        for checkpoint in new:
            by_epoch.setdefault(checkpoint.key.epoch, []).append(checkpoint)
        for recording in recordings:
            old = [self.old[key] for key in self._keys_by_epoch.get(recording.epoch, ())]
            tables = {checkpoint.key.table for checkpoint in old}
            made = [c for c in by_epoch.get(recording.epoch, ()) if c.key.table in tables]
            known_faults = _faults([former[c.key.epoch] for c in old], old)
            is_worse = _faults([recording], made) - known_faults and _accepted(made) < _accepted(
                old
            )
            if old and recording.epoch in unfinished:
                yield f"nothing was replaced, because {recording.path} was not converted"
            elif is_worse:
                yield (
                    f"nothing was replaced, because {recording.path} now gives only "
                    f"{_accepted(made):,} of the {_accepted(old):,} messages that it gave before; "
                    "mend it, leave it out, or write to another folder"
                )


def _accepted(checkpoints: Iterable[Checkpoint]) -> int:
    return sum(checkpoint.counts.accepted for checkpoint in checkpoints)


def _faults(recordings: Iterable[RecordingEntry], checkpoints: Iterable[Checkpoint]) -> set[object]:
    faults: set[object] = {topic for checkpoint in checkpoints for topic in checkpoint.left_out}
    return faults.union(*({*entry.problems, *entry.left_out} for entry in recordings))


def _in_the_way(
    request: Request, stored: Mapping[TableKey, Checkpoint], overwrite: bool, asked: set[str]
) -> Iterator[tuple[TableKey, str]]:
    """Each table of a recording that the request would replace, and what has changed."""
    for table, settings in request.settings.items():
        own = stored.get(request.key(table))
        if own and (overwrite or own.settings != settings):
            yield own.key, f"the settings or time range of {table.name} have changed"
        for earlier in request.earlier if overwrite or not own else ():
            key = request.key(table)._replace(epoch=earlier.epoch)
            if key in stored and earlier.epoch not in asked:
                yield key, _what_changed(request.recording, earlier, stored[key])


def _what_changed(new: RecordingEntry, old: RecordingEntry, checkpoint: Checkpoint) -> str:
    if checkpoint.settings == REBUILT:
        return f"{new.path} was converted before the catalog was rebuilt, perhaps only in part"
    if len(new.splits) != len(old.splits):
        change = f"it has {len(new.splits)} file(s) where that had {len(old.splits)}"
    elif new.end is not None and old.end is not None and new.end != old.end:
        change = f"it ends at {format_time(new.end)} where that ended at {format_time(old.end)}"
    else:
        change = "its bytes have changed"
    if new.start is not None and old.start is not None and new.start > old.start:
        change += f", and it lacks the rows from before {format_time(new.start)}"
    return f"{new.path} seems to be the recording that was converted from {old.path}, but {change}"
