"""What a data folder has: its recordings, tables, files, tags and incidents.

The catalog knows the most, but a copy of the files alone will do, as in a bucket. Nothing here
writes or locks, so a node may be running.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow.fs import FileType

from thadam_ros.model.batch import START, RecordingId
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import (
    LEAVING_OUT,
    Code,
    Problem,
    ThadamError,
    UsageError,
    unread,
)
from thadam_ros.store.attachments import TAG_SCHEMA, Incident, read_tags
from thadam_ros.store.catalog import Catalog, CatalogDamagedError, reading_catalog
from thadam_ros.store.counted_files import CountedFiles
from thadam_ros.store.folder import RESERVED
from thadam_ros.store.footers import (
    NODE_KEY,
    log_time_range,
    numbers_in,
    recording_in_name,
    recording_of,
    without_merged_parts,
)
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import (
    FACTS_FILE,
    INCIDENTS,
    QUARANTINE,
    TAGS,
    Checkpoint,
    FileEntry,
    LiveProgress,
    NodeRun,
    Pause,
    RecordingEntry,
    TableKey,
    matched_messages,
)
from thadam_ros.store.tables import StoredTable, VersionFolder
from thadam_ros.store.tree import FileTree, StoreError
from thadam_ros.store.unfinished import (
    Unfinished,
    has_uncut_incidents,
    recovery_needed,
    slowest_cursor,
    unfinished_work,
)
from thadam_ros.system import disk
from thadam_ros.timing.survey import Survey

log = logging.getLogger(__name__)

T = TypeVar("T")

_DAY_FILES = f"{PARTITION}=*/[!._]*.parquet"
TABLE_FILES = f"*/*/{_DAY_FILES}"
_VERSION_FOLDER = re.compile(r"(?P<dataset>[^.]+)(?:\.v(?P<number>[0-9]+))?")


@dataclass
class RecordingInfo:
    """One recording, and the folder that holds it. The times are log times."""

    id: RecordingId
    folder: FolderReader
    start: int | None = None
    end: int | None = None
    path: Path | None = None
    node_id: str | None = None
    messages: int | None = None
    problems: list[Problem] = field(default_factory=list)
    empty_topics: Sequence[str] = ()
    whole_until: tuple[int, int] | None = None
    """The position and the log time up to which it is read, as some tables have got no further."""
    is_unfinished: bool = False
    """Whether its folder has yet to put some of it into tables."""

    @property
    def name(self) -> str:
        """What its rows have in `_recording`."""
        return self.id.name

    @property
    def epoch(self) -> str:
        """What the catalog knows it by. If it is not in one, this is only the start of that."""
        return self.id.epoch.hex()

    @property
    def left_out(self) -> dict[str, Problem]:
        """The topics that should have rows and have none, each with why."""
        return {own.topic: own for own in self.problems if own.topic and own.code in LEAVING_OUT}

    @property
    def latched_topics(self) -> Collection[str]:
        """Those that the catalog knows to be latched."""
        entry = self.folder.entries.get(self.epoch)
        return entry.latched_topics if entry else ()

    @cached_property
    def node_run_starts(self) -> list[int]:
        """The first position of each of its node runs."""
        return [] if self.path else self.folder.node_run_starts(self)

    def is_named(self, name: str) -> bool:
        """Whether this is its name, its title or its bag's path."""
        is_its_path = self.path is not None and self.path.resolve() == Path(name).resolve()
        return is_its_path or name in (self.name, self.id.title)

    def widen(self, start: int, end: int) -> None:
        """Take in more of its span."""
        self.start = start if self.start is None else min(self.start, start)
        self.end = end if self.end is None else max(self.end, end)


@dataclass
class Accounts:
    """One recording's part of the catalog. A copy of the tables alone has an empty one."""

    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    """By the table's name."""
    files: list[FileEntry] = field(default_factory=list)
    expired_until: int | None = None
    node_runs: list[NodeRun] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    topics: Mapping[str, TopicCount] = field(default_factory=dict)
    extents: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    """For a node run's place from 1, the steady times that its rows are known to reach."""
    slowest_cursor: int | None = None
    """How far the slowest table has got, if some have not committed all that others have."""


class FolderReader:
    """Answers for one data folder, whose files are on this machine unless a `tree` has them."""

    def __init__(self, root: Path, tree: FileTree | None = None) -> None:
        disk.check_utf8(root)
        self.root = root
        self.tree = tree or FileTree()
        self.catalog_problems: list[Problem] = []
        """One, if the catalog has turned out to be damaged."""
        self.label = str(root) if self.tree.is_local else self.tree.address(root)
        """What messages call it. It may be set."""
        self.passed_over: Collection[bytes] = ()
        """The keys of recordings whose rows are read from elsewhere. It may be set."""
        self.counted = CountedFiles(root)
        self.added: set[Path] = set()
        """The files that only this reader has, with rows that it has made from the WAL."""
        self.undecoded_times: dict[str, Survey] = {}
        """By a recording's epoch, the times of messages that are in none of the files."""

    def _ask(self, question: Callable[[Catalog], T], otherwise: T) -> T:
        """The catalog's answer, if there is one that can be read. No upload has any."""
        try:
            with reading_catalog(self.root) if self.tree.is_local else nullcontext() as catalog:
                return question(catalog) if catalog else otherwise
        except CatalogDamagedError as error:
            self.catalog_problems = [unread(None, str(error))]
            return otherwise

    @cached_property
    def entries(self) -> dict[str, RecordingEntry]:
        """The catalog's recordings, by their epochs."""
        return self._ask(Catalog.recordings, {})

    @cached_property
    def checkpoints(self) -> dict[str, dict[str, Checkpoint]]:
        """By the recording's epoch, and then by the table's name."""
        found: dict[str, dict[str, Checkpoint]] = {}
        stored: dict[TableKey, Checkpoint] = self._ask(Catalog.checkpoints, {})
        for key, checkpoint in stored.items():
            found.setdefault(key.epoch, {})[key.table] = checkpoint
        return found

    @cached_property
    def schemas(self) -> dict[str, list[SchemaVersion]]:
        """Each table's schema versions, oldest first."""
        return self._ask(Catalog.schemas, {})

    @property
    def unread_topics(self) -> set[str]:
        """Topics that have rows, though `tables` may lack them, as they were not asked for."""
        return {topic for own in self.undecoded_times.values() for topic in own.log_times}

    def live_topics(self) -> Mapping[str, TopicCount]:
        """The counts of the live recording that goes on."""
        return self._ask(Catalog.live_progress, LiveProgress()).topics

    def unfinished(self) -> list[Unfinished]:
        """All the work that is left. What a running node has in hand does not count."""
        left = self._ask(partial(unfinished_work, self.root), None)
        if left is None and self.tree.glob(self.root, "wal/*.mcap"):
            # With no catalog to say how much of it is in tables, any WAL may hold more.
            return [Unfinished(None, recovery_needed(self.root))]
        return left or []

    def has_uncut_incidents(self) -> bool:
        """Whether a trigger has fired, and its incident is not written yet."""
        return self._ask(has_uncut_incidents, False)

    def tables(self, dataset: str = "", damaged: list[Problem] | None = None) -> list[StoredTable]:
        """The tables that have files, or just those of one dataset.

        With `damaged`, each file that cannot be opened is left out, and gets a problem there.
        """
        if self.tree.info(self.root).type != FileType.Directory:
            raise UsageError(f"{self.root} is not a folder")
        found: dict[tuple[str, str], dict[int, VersionFolder]] = {}
        for name, number, folder in self._version_folders(dataset):
            ours = filter(self._is_ours, self._files(folder, _DAY_FILES))
            if files := [path for path in ours if damaged is None or self._opens(path, damaged)]:
                found.setdefault(name, {})[number] = VersionFolder(self.tree, folder, files)
        return [
            StoredTable(sink, id, [versions[number] for number in sorted(versions)])
            for (sink, id), versions in found.items()
        ]

    def _version_folders(self, dataset: str) -> Iterator[tuple[tuple[str, str], int, Path]]:
        """Each folder that may be a table's, after its sink, its dataset and its version."""
        sinks = [own for own in self.tree.glob(self.root, "*") if own.name not in RESERVED]
        # What the catalog does not know as a sink, such as lost+found, need not be readable.
        known = {name.partition("/")[0] for name in self.schemas} | {"parquet"}
        for sink in sinks:
            for folder in self.tree.glob(sink, f"{dataset}*", sink.name in known):
                match = _VERSION_FOLDER.fullmatch(folder.name)
                if match and dataset in ("", match["dataset"]):
                    yield (sink.name, match["dataset"]), int(match["number"] or 1), folder

    def _files(self, folder: Path, pattern: str) -> list[Path]:
        paths = self.counted.among(self.tree.glob(folder, pattern, is_strict=True))
        return without_merged_parts(paths)

    def _is_ours(self, path: Path) -> bool:
        """Whether a file is one to read. One that has been renamed is known by its footer."""
        with suppress(OSError, ThadamError, LookupError, TypeError):
            id = recording_in_name(path) or recording_of(self.tree.open(path).metadata)
            return id.key not in self.passed_over
        log.warning("%s was not written by thadam_ros, and is ignored; move it elsewhere", path)
        return False

    def _opens(self, path: Path, damaged: list[Problem]) -> bool:
        try:
            with suppress(FileNotFoundError):
                self.tree.open(path)
            return True
        except StoreError:
            raise
        except (ThadamError, OSError) as error:
            damaged.append(unread(None, f"{path} cannot be read: {error.__cause__ or error}"))
            return False

    def recordings(self, tables: Iterable[StoredTable] = ()) -> list[RecordingInfo]:
        """Those of the catalog, and those that its own files among these tables have."""
        found = self._known_recordings()
        with_span = {info.id.key for info in found.values() if info.start is not None}
        opened = set()
        versions = [own for table in tables for own in table.versions if self._has(own)]
        for path in chain.from_iterable(version.files for version in versions):
            named = recording_in_name(path)
            is_known = named is not None and named.key in with_span
            if is_known and named in opened:
                continue
            with suppress(FileNotFoundError, *([ThadamError] if is_known else [])):
                footer = self.tree.open(path).metadata
                id = recording_of(footer)
                info = found.setdefault(id.name, RecordingInfo(id, self))
                node_id = footer.metadata.get(NODE_KEY.encode(), b"").decode()
                info.node_id = info.node_id or node_id or None
                if not is_known:
                    info.widen(*log_time_range(footer))
                opened.add(named)
        return oldest_first(own for own in found.values() if own.id.key not in self.passed_over)

    def _has(self, version: VersionFolder) -> bool:
        return version.tree is self.tree and version.folder.parents[1] == self.root

    def _known_recordings(self) -> dict[str, RecordingInfo]:
        return self._ask(self._listed_recordings, {})

    def _listed_recordings(self, catalog: Catalog) -> dict[str, RecordingInfo]:
        live = catalog.live_recordings()
        found = {}
        for epoch, entry in self.entries.items():
            info = self._described(entry)
            if epoch in live:
                info.node_id = entry.title
                # Up to release 0.2, a renamed node had rows under each name. The footers part them.
                names = {run.node_id for run in catalog.node_runs(epoch)}
                if not (catalog.lists_all_files() and names <= {entry.title}):
                    info.start = info.end = None
            found[info.name] = info
        return found

    def _described(self, entry: RecordingEntry) -> RecordingInfo:
        left_out = {t: Problem(Code.LEFT_OUT, line, t) for t, line in entry.left_out.items()}
        for checkpoint in self.checkpoints.get(entry.epoch, {}).values():
            for topic, why in checkpoint.unreadable.items():
                left_out[topic] = replace(why, message=f"{topic} is left out: {why}")
        info = RecordingInfo(entry.id, self, entry.start, entry.end, entry.path)
        problems = [*entry.problems, *left_out.values()]
        return replace(
            info,
            messages=self.matched(entry.epoch).total(),
            problems=problems,
            empty_topics=entry.empty_topics,
        )

    def matched(self, epoch: str) -> Counter[str]:
        """How many of a recording's messages its tables were given, by their topic filters."""
        return matched_messages(self.checkpoints.get(epoch, {}).values(), self.schemas)

    def accounts(self, info: RecordingInfo) -> Accounts:
        """What the catalog knows of one recording beyond its rows."""
        if info.epoch not in self.entries:
            return Accounts()
        return self._ask(partial(self._accounts, self.entries[info.epoch]), Accounts())

    def _accounts(self, entry: RecordingEntry, catalog: Catalog) -> Accounts:
        accounts = Accounts(
            self.checkpoints.get(entry.epoch, {}), expired_until=entry.expired_until
        )
        if catalog.lists_all_files():
            accounts.files = catalog.files_of_recording(entry.epoch)
        if live := catalog.live_recordings().get(entry.epoch):
            accounts.node_runs = catalog.node_runs(entry.epoch)
            accounts.pauses = catalog.pauses()
            accounts.topics = catalog.topic_counts(entry.epoch)
            slowest = slowest_cursor(live, accounts.checkpoints.values())
            if live == catalog.live_settings() and slowest < catalog.live_progress().cursor:
                accounts.slowest_cursor = slowest
        return accounts

    def node_run_starts(self, info: RecordingInfo) -> list[int]:
        """The first position of each node run of a live recording."""
        runs: list[NodeRun] = self._ask(lambda catalog: catalog.node_runs(info.epoch), [])
        return [run.first_position for run in runs]

    @cached_property
    def file_surveys(self) -> dict[Path, str]:
        """What the catalog has of each file's times, as `Survey.load` takes it."""
        saved: dict[str, str] = self._ask(Catalog.file_surveys, {})
        return {self.root / path: survey for path, survey in saved.items()}

    def quarantine_files(self, info: RecordingInfo, accounts: Accounts) -> list[Path]:
        """The files of one recording's rejects."""
        if accounts.files:
            return sorted(self.root / file.path for file in accounts.files if file.is_quarantine)
        paths = self._files(self.root / QUARANTINE, TABLE_FILES)
        return [path for path in paths if (id := recording_in_name(path)) and id.key == info.id.key]

    def tag_files(self) -> list[Path]:
        """The files of tags, with each recording's in the order written."""
        paths = self._files(self.root / TAGS, "[!._]*.parquet")
        return sorted(paths, key=lambda path: numbers_in(path.name).start)

    def tags(self) -> pa.Table:
        """Every change of a tag, with each recording's in order.

        A bag's tags are written anew whenever it is labelled, and an upload keeps the old too.
        """
        newest_of_bags = {}
        parts = []
        for path in self.tree.read_ahead(self.tag_files()):
            rows = read_tags(self.tree, [path])
            if START in rows["_position"].to_pylist():
                newest_of_bags[rows["_recording"][0].as_py()] = rows
            else:
                parts.append(rows)
        return pa.concat_tables([TAG_SCHEMA.empty_table(), *newest_of_bags.values(), *parts])

    def incidents(self, damaged: list[Problem]) -> dict[Path, Incident]:
        """Those that it has now, by their bags. One that cannot be read goes into `damaged`."""
        found = {}
        self.tree.list_ahead([self.root / INCIDENTS], is_deep=True)
        for path in self.tree.glob(self.root / INCIDENTS, f"*/{FACTS_FILE}", is_strict=True):
            try:
                with suppress(FileNotFoundError):
                    found[path.parent] = Incident.decode(self.tree.read(path))
            except (OSError, ValueError):
                damaged.append(
                    unread(None, f"{path} cannot be read, so its incident is not listed")
                )
        return found


def oldest_first(recordings: Iterable[RecordingInfo]) -> list[RecordingInfo]:
    """These recordings in the order in which they are shown."""
    return sorted(recordings, key=lambda info: (info.start or 0, info.name))
