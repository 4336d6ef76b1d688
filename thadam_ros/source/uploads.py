"""Reading an upload, in a bucket or on a drive. Its manifests stand in for the catalog.

Files are chosen before any is opened. Their numbers show which have not arrived, and those that a
manifest does not count yet are left for a later question.
"""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from thadam_ros.model.batch import RecordingId
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import Code, Problem, ThadamError
from thadam_ros.model.findings import counted, some_of
from thadam_ros.model.times import LATEST, format_time
from thadam_ros.model.topics import CLOCK_TOPIC, has_wildcard
from thadam_ros.source.file_choice import (
    NO_DAYS,
    Days,
    Files,
    asks_for_later,
    files_for,
    needs_span,
    reaches_past,
    selected_days,
)
from thadam_ros.source.missing_files import has_expired, lacks_tags, missing_files
from thadam_ros.source.needs import Needed
from thadam_ros.source.selection import Selection
from thadam_ros.store.footers import day_of, entry_of, numbers_in, recording_in_name
from thadam_ros.store.manifest import Manifest, TableFacts
from thadam_ros.store.reader import Accounts, FolderReader, RecordingInfo
from thadam_ros.store.records import (
    INCIDENT_FOLDER,
    MANIFESTS,
    Checkpoint,
    FileEntry,
    RecordingEntry,
)
from thadam_ros.store.tables import StoredTable
from thadam_ros.store.tree import FileTree
from thadam_ros.store.unfinished import Unfinished
from thadam_ros.timing.survey import SURVEYED_COLUMNS, Survey

log = logging.getLogger(__name__)


class UploadReader(FolderReader):
    """Once it has been told what to `choose`, it has only the tables and the files that matter."""

    def __init__(self, root: Path, tree: FileTree | None = None) -> None:
        super().__init__(root, tree)
        self._is_wanted: Callable[[str], bool] = lambda _: True
        self._tables: list[StoredTable] | None = None
        self._chosen: dict[bytes, Files] = {}
        self._left: list[Unfinished] = []
        self._of_other_days: list[Path] = []
        self._whole_until: dict[bytes, tuple[int, int]] = {}
        self._oldest_left: set[Path] = set()
        """The first file of each table whose earlier ones are gone."""

    @cached_property
    def _manifests(self) -> dict[bytes, Manifest]:
        """By each recording's key. They are read before any table is listed."""
        paths = self.tree.glob(self.root / MANIFESTS, "[!.]*.json", is_strict=True)
        found: dict[bytes, Manifest] = {}
        decoded = map(self._decoded, paths, self.tree.read_all(paths))
        for own in sorted(decoded, key=lambda own: -len(own.tables)):
            key = own.recording.id.key
            found[key] = found.get(key, own).united(own)
        return found

    def _decoded(self, path: Path, data: bytes) -> Manifest:
        """One that was replaced as it was read may have been cut to its former size."""
        with suppress(ThadamError):
            return Manifest.decode(data, "")
        return Manifest.decode(self.tree.read(path), self.tree.address(path))

    def choose(self, selection: Selection, needed: Needed) -> None:
        """Find the files that a question needs, and fetch what gives their times."""
        for own in self._manifests.values():
            self.counted.count(own.recording.id, own.checkpoints.values())
        unchosen = {
            key
            for key, own in self._manifests.items()
            if not selection.may_choose(self._described(own.recording))
        }
        tables = self._listed(selection, needed.of_uploads, unchosen)
        listed = _by_recording(tables)
        for key in {*listed, *self._manifests} - unchosen:
            files = listed.get(key, {})
            manifest = self._manifests.get(key)
            days = selected_days(selection, needed, manifest)
            if manifest and days != NO_DAYS:
                until = self._end_with_slowest(manifest, selection)
                days = selected_days(selection, needed, manifest, until)
            self._chosen[key] = self._choose_of(key, files, days, needed)
            if manifest and not files and has_expired(manifest, self._is_wanted):
                del self._manifests[key]
            elif manifest:
                for line in self._lacks(manifest, files, days, selection, needed):
                    self._note(manifest, line)
        paths = [path for own in self._chosen.values() for each in own.values() for path in each]
        chosen = set(paths)
        self._tables = [_narrowed(table, chosen) for table in tables]
        deque(self.tree.read_ahead(paths, SURVEYED_COLUMNS) if needed.with_rows else (), 0)

    def _listed(
        self, selection: Selection, needed: Needed, unchosen: Collection[bytes]
    ) -> list[StoredTable]:
        """The tables that are needed, or all of them where only that can give the timeline."""
        names = {
            name
            for manifest in self._manifests.values()
            for name, own in manifest.tables.items()
            if own.topic == CLOCK_TOPIC or needed.takes_table(name, own.topic, own.has_fix)
        }
        if all(own.is_plain or key in unchosen for key, own in self._manifests.items()):
            self._is_wanted = lambda name: name in names or needed.takes_table(name, "", False)
        tables = super().tables()
        is_described = self._manifests and _by_recording(tables).keys() <= self._manifests.keys()
        if needs_span(selection, needed) and not is_described:
            self._is_wanted = lambda _: True
            return super().tables()
        return tables

    def _version_folders(self, dataset: str) -> Iterator[tuple[tuple[str, str], int, Path]]:
        found = [
            (name, number, folder)
            for name, number, folder in super()._version_folders(dataset)
            if self._is_wanted("/".join(name)) and not folder.match(INCIDENT_FOLDER)
        ]
        self.tree.list_ahead([folder for _, _, folder in found], is_deep=True)
        return iter(found)

    def _choose_of(self, key: bytes, files: Files, days: Days, needed: Needed) -> Files:
        self._oldest_left |= {own[0] for own in files.values() if numbers_in(own[0].name).start}
        if key in self._manifests:
            paths = chain.from_iterable(files.values())
            self._of_other_days += [own for own in paths if not days.holds(day_of(own))]
        sparse = {name for name, facts in self._facts(key).items() if facts.is_sparse}
        return {
            name: files_for(paths, days, needed.beyond, name in sparse)
            for name, paths in files.items()
        }

    def _facts(self, key: bytes) -> Mapping[str, TableFacts]:
        return self._manifests[key].tables if key in self._manifests else {}

    @cached_property
    def file_surveys(self) -> dict[Path, str]:
        """A few rows from long before the selection would be taken for ones with a wrong time."""
        return dict.fromkeys(self._of_other_days, Survey().save() or "")

    def _end_with_slowest(self, manifest: Manifest, selection: Selection) -> int:
        """The log time up to which all the wanted tables are there."""
        if not (reach := manifest.slowest(self._is_wanted)):
            return LATEST
        entry = manifest.recording
        if not reach.last:
            self._note(manifest, f"some tables of {entry.id.name} have yet to reach {self.label}")
            return LATEST
        self._whole_until[entry.id.key] = reach.last
        until = reach.last[1]
        told = f"{self.label} has all that is asked of {entry.id.name} up to {format_time(until)}"
        if asks_for_later(selection, manifest, until):
            self._note(manifest, f"{told}; ask again later, or select an earlier time")
        else:
            log.info("%s", told)
        return until

    def _lacks(
        self, manifest: Manifest, files: Files, days: Days, selection: Selection, needed: Needed
    ) -> Iterator[str]:
        """A line on each way in which an answer about a recording would not be whole."""
        id = manifest.recording.id
        missing = missing_files(manifest, files, days)
        if lacking := {name: count for name, count in missing.items() if self._is_wanted(name)}:
            yield (
                f"{self.label} lacks {counted(sum(lacking.values()), 'file')} of {id.name}, in "
                f"{some_of([*lacking])}; ask again once they are uploaded, or select another time"
            )
        if manifest.recording.is_unfinished and days != NO_DAYS:
            yield f"{self.label} has {id.name} from an unfinished conversion"
        if id.key in self.counted.overtaken and reaches_past(selection, manifest):
            message = f"more of {id.name} is arriving at {self.label}, and is left out"
            yield f"{message}; ask again, or give an earlier end"
        if (selection.tags or needed.with_tags) and lacks_tags(manifest, self.tag_files):
            yield f"{self.label} lacks some tags of {id.name}"

    def _note(self, manifest: Manifest, message: str) -> None:
        self._left.append(Unfinished(manifest.recording.epoch, Problem(Code.UNFINISHED, message)))

    def tables(self, dataset: str = "", damaged: list[Problem] | None = None) -> list[StoredTable]:
        if self._tables is None:
            return super().tables(dataset, damaged)
        tables = [own for own in self._tables if dataset in ("", own.dataset)]
        if self.passed_over:
            tables = _with_files(tables, self._is_ours)
        if damaged is None:
            return tables
        return _with_files(tables, partial(self._opens, damaged=damaged))

    def unfinished(self) -> list[Unfinished]:
        return self._left

    @cached_property
    def entries(self) -> dict[str, RecordingEntry]:
        return {own.recording.epoch: own.recording for own in self._manifests.values()}

    @cached_property
    def checkpoints(self) -> dict[str, dict[str, Checkpoint]]:
        return {own.recording.epoch: own.checkpoints for own in self._manifests.values()}

    @property
    def unread_topics(self) -> set[str]:
        topics = {own.topic for key in self._manifests for own in self._facts(key).values()}
        return {topic for topic in topics if not has_wildcard(topic)}

    def live_topics(self) -> Mapping[str, TopicCount]:
        live = [own for own in self._manifests.values() if own.node_runs]
        return max(live, key=lambda own: own.node_runs[-1].end).topics if live else {}

    def matched(self, epoch: str) -> Counter[str]:
        manifest = self._manifests.get(RecordingId("", bytes.fromhex(epoch)).key)
        return Counter(manifest.matched if manifest else {})

    def node_run_starts(self, info: RecordingInfo) -> list[int]:
        manifest = self._manifests.get(info.id.key)
        return [run.first_position for run in manifest.node_runs] if manifest else []

    def _known_recordings(self) -> dict[str, RecordingInfo]:
        found = {}
        for key, manifest in self._manifests.items():
            info = self._described(manifest.recording)
            info.node_id = info.id.title if manifest.is_live else None
            info.whole_until = self._whole_until.get(key)
            found[info.name] = info
        return found

    def _entries_of(self, key: bytes) -> Iterator[FileEntry]:
        """Those of a recording's chosen files that can be read."""
        for name, facts in self._facts(key).items():
            for path in self._chosen.get(key, {}).get(name, ()):
                if self._opens(path, []):
                    footer = self.tree.open(path).metadata
                    yield entry_of(
                        footer, str(path.relative_to(self.root)), facts.checkpoint.key, 0
                    )

    def accounts(self, info: RecordingInfo) -> Accounts:
        manifest = self._manifests.get(info.id.key)
        if manifest is None:
            return Accounts()
        files = list(self._entries_of(info.id.key))
        starts = [file.start for file in files if self.root / file.path in self._oldest_left]
        return Accounts(
            manifest.checkpoints,
            files,
            max(starts, default=None),
            manifest.node_runs,
            manifest.pauses,
            manifest.topics,
            manifest.extents if manifest.is_plain else {},
        )


def _by_recording(tables: Iterable[StoredTable]) -> dict[bytes, Files]:
    """Their files, by the key of the recording that each is named for."""
    found: dict[bytes, Files] = {}
    for table in tables:
        for path in sorted(table.files, key=lambda path: numbers_in(path.name).start):
            id = recording_in_name(path)
            found.setdefault(id.key if id else b"", {}).setdefault(table.name, []).append(path)
    return found


def _with_files(tables: list[StoredTable], is_kept: Callable[[Path], bool]) -> list[StoredTable]:
    """Those of some tables that have such files, with only those."""
    kept = {path for own in tables for path in own.files if is_kept(path)}
    return [_narrowed(own, kept) for own in tables if not kept.isdisjoint(own.files)]


def _narrowed(table: StoredTable, chosen: Collection[Path]) -> StoredTable:
    """A table with only these files. Its newest version stays in any case, for its columns."""
    versions = []
    for own in table.versions:
        files = [path for path in own.files if path in chosen]
        if files or own is table.versions[-1]:
            example = files[0] if files else own.example or own.files[0]
            versions.append(replace(own, files=files, example=example))
    return replace(table, versions=versions)
