"""What a conversion is asked for, which rows it would replace, and whether that is safe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from thadam_ros.config.tables import TablePlan
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import format_time
from thadam_ros.store.records import REBUILT, Checkpoint, RecordingEntry, TableKey

_MAX_COMPLAINTS = 10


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
    return f"{new.path} seems to be the recording that was converted from {old.path}, but {change}"
