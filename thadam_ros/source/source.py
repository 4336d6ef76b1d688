"""What every reading command reads: a bag, a data folder, or a folder of either.

The topics that are needed of a bag are converted into a scratch data folder. So there is one way to
answer each question, and a bag cannot give another answer than its converted folder.

Each robot generates its own field IDs, so across folders the columns are united by name.
"""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from thadam_ros.bags.bag import Bag, find_bags
from thadam_ros.bags.copies import keeping_copies
from thadam_ros.bags.discovery import BagFiles, identify
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.generated import convert_to_scratch
from thadam_ros.generate.proposals import GenerationOptions, dataset_stem
from thadam_ros.model.arrays import Mask, keep_rows, nanoseconds
from thadam_ros.model.errors import Code, IncompleteError, Problem, UsageError, suggest
from thadam_ros.source.selection import Selection, Span, tagged_stretches
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.footers import recording_in_name, recording_of
from thadam_ros.store.reader import TABLE_FILES, FolderReader, RecordingInfo, oldest_first
from thadam_ros.store.records import INCIDENTS
from thadam_ros.store.status import is_node_running
from thadam_ros.store.tables import StoredTable, field_id, matching_tables, only_table, with_id
from thadam_ros.store.unfinished import Unfinished
from thadam_ros.system.disk import Closing, scratch_folder

log = logging.getLogger(__name__)

_ID_SUFFIX = r"(_[0-9a-f]{4}|_[A-Z]\w*)*"
"""What a generated id has after its topic's name, if that name was taken or its type changed."""

TopicTest = Callable[[str], bool]
_DEEPEST = 3


class Source(Closing):
    """A source and a selection of it. Call `load` once, and close it when the answer is written."""

    def __init__(
        self,
        path: Path,
        selection: Selection,
        definitions: BagConfig,
        scratch_in: Path | None = None,
    ) -> None:
        self.path = path
        self.selection = selection
        self.folders: list[FolderReader] = []
        """The data folders that hold its tables."""
        self.is_bags = False
        self.tables: list[StoredTable] = []
        self.recordings: list[RecordingInfo] = []
        self.spans: dict[str, Span] = {}
        """What is selected of each selected recording, by its name."""
        self.problems: list[Problem] = []
        """What it needed and could not read."""
        self.unfinished: list[Problem] = []
        """Those of `problems` that finishing some work would cure."""
        self.unconverted: list[RecordingInfo] = []
        """The bags that gave no table at all."""
        self._definitions = definitions
        self._scratch_in = scratch_in
        self._topics: list[str] = []
        self._left_out: dict[str, Problem] = {}
        self._names: dict[bytes, str] = {}
        """That of each recording whose key no other has."""
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    @cached_property
    def scratch(self) -> Path:
        """A folder that is removed when the source is closed."""
        return self._cleanup.enter_context(scratch_folder(self._scratch_in))

    def load(self, is_needed: TopicTest, with_blobs: bool = False, is_judged: bool = False) -> None:
        """Find its tables and recordings. Of a bag, only the needed topics get tables.

        If it `is_judged`, a damaged file is one more problem, where it would be an error.
        """
        self.folders = data_folders(self.path)
        # Before the files are listed, so that work which ends meanwhile is not taken as seen.
        left = [own for folder in self.folders for own in folder.unfinished()]
        damaged = self.problems if is_judged and self.folders else None
        if not self.folders:
            self._convert(is_needed, with_blobs)
        self.tables = united_tables(self.folders, is_needed, damaged=damaged)
        recordings = recordings_in(self.folders, self.tables)
        keys = Counter(info.id.key for info in recordings)
        self._names = {info.id.key: info.name for info in recordings if keys[info.id.key] == 1}
        self.recordings = self.selection.chosen(recordings)
        self._note_unfinished(left)
        epochs = {info.epoch for info in self.recordings}
        self.unconverted = [info for info in self.unconverted if info.epoch not in epochs]
        self.spans = {info.name: self.selection.span_of(info) for info in self.recordings}
        if self.selection.tags:
            tagged = tagged_stretches(self.tags(), self.recordings, self.selection.tags)
            self.spans = {
                name: self.spans[name]._replace(tagged=own) for name, own in tagged.items()
            }
            self.recordings = [info for info in self.recordings if info.name in tagged]
        for info in self.recordings:
            self.problems += [own for own in info.problems if own.code is Code.UNREAD]
        if self.selection.limits_recordings:
            self.tables = [self._narrowed(table) for table in self.tables]
        self._left_out = {
            topic: why for info in self.recordings for topic, why in info.left_out.items()
        } | self._left_out
        self.problems += [why for topic, why in self._left_out.items() if is_needed(topic)]

    def _note_unfinished(self, left: Sequence[Unfinished]) -> None:
        epochs = {info.epoch for info in self.recordings}
        self.unfinished = [own.problem for own in left if own.epoch is None or own.epoch in epochs]
        self.problems += self.unfinished
        for info in self.recordings:
            info.is_unfinished = any(own.epoch == info.epoch for own in left)
        for root in filter(is_node_running, (folder.root for folder in self.folders)):
            log.info("a node is writing to %s; its last minutes are not in files yet", root)

    @keeping_copies()
    def _convert(self, is_needed: TopicTest, with_blobs: bool) -> None:
        folder = FolderReader(self.scratch / "tables")
        folder.root.mkdir()
        self.folders = [folder]
        self.is_bags = True
        found = [Bag(files) for files in find_bags(self.path) if not self._is_kept(files)]
        infos = {bag: RecordingInfo(bag.id, folder, path=bag.files.path) for bag in found}
        chosen = {info.name for info in self.selection.chosen(list(infos.values()))}
        bags = [bag for bag in found if bag.id.name in chosen]
        for bag in bags:
            with bag:
                self.unconverted.append(_with_contents(infos[bag], bag))
            self.problems += bag.problems
        self._topics = sorted({channel.topic for bag in bags for channel in bag.contents.counts})
        # Topics that share an id go together, so that each gets the id that it always gets.
        stems = {dataset_stem(topic).lower() for topic in self._topics if is_needed(topic)}
        needed = [topic for topic in self._topics if dataset_stem(topic).lower() in stems]
        if not needed:
            return
        only = {} if needed == self._topics else {"topics": needed}
        config = self._definitions.model_copy(update=only)
        samples = convert_to_scratch(bags, folder.root, GenerationOptions(with_blobs), config)
        self.problems += samples.problems
        for bag, info in zip(bags, self.unconverted, strict=True):
            left_out = samples.left_out.get(bag.files, {})
            info.problems += left_out.values()
            self._left_out |= left_out

    def _is_kept(self, bag: BagFiles) -> bool:
        """Whether a bag is an incident or a snapshot of some data folder under the source."""
        top = Path(os.path.abspath(self.path))
        return any(
            folder.name in (INCIDENTS, "snapshots") and is_data_folder(folder.parent)
            for folder in bag.path.parents
            if folder.parent.is_relative_to(top)
        )

    def _files(self, table: StoredTable) -> Iterator[tuple[str, int, Path]]:
        """Each file, after the name of its recording and the place of its version."""
        for place, version in enumerate(table.versions):
            for path in version.files:
                known = (id := recording_in_name(path)) and self._names.get(id.key)
                with suppress(FileNotFoundError):
                    yield known or recording_of(table.open(path).metadata).name, place, path

    def _narrowed(self, table: StoredTable) -> StoredTable:
        """A table with only the selected recordings' files, and still with its newest schema."""
        files: dict[int, list[Path]] = {}
        for name, place, path in self._files(table):
            if name in self.spans:
                files.setdefault(place, []).append(path)
        return table.with_files(files)

    def tables_by_recording(self) -> dict[str, list[StoredTable]]:
        """Each selected recording's files, as tables of their own."""
        found: dict[str, list[StoredTable]] = {info.name: [] for info in self.recordings}
        for table in self.tables:
            files: dict[str, dict[int, list[Path]]] = {}
            for name, place, path in self._files(table):
                files.setdefault(name, {}).setdefault(place, []).append(path)
            for name in files.keys() & found.keys():
                found[name].append(table.with_files(files[name]))
        return found

    def tags(self) -> pa.Table:
        """Every change of a tag, selected or not, with each recording's in order."""
        return pa.concat_tables(folder.tags() for folder in self.folders)

    @property
    def recording_fields(self) -> list[tuple[str, pa.DataType]]:
        """The column that tells an answer's recordings apart, if several are selected."""
        return [("_recording", pa.string())] if len(self.spans) > 1 else []

    def load_named(self, names: Collection[str], with_blobs: bool = False) -> None:
        """`load` what these topics and dataset ids name."""
        self.load(lambda topic: any(names_topic(name, topic) for name in names), with_blobs)

    def table(self, name: str) -> StoredTable:
        """The table of a topic or a dataset id. Raises, with the nearest name, if there is none."""
        if found := matching_tables(self.tables, name):
            return only_table(found, name)
        for topic, why in self._left_out.items():
            if names_topic(name, topic):
                raise IncompleteError(why)
        if not (self.tables or self._topics) and self.problems:
            raise IncompleteError(*self.problems)
        raise UsageError(f"there is no topic or dataset {name!r} with rows; {self.nearest(name)}")

    def nearest(self, name: str) -> str:
        """A remedy for a name that is no topic's and no dataset's."""
        if name.startswith("/"):
            topics = {topic for table in self.tables for topic in table.first_topics}
            return suggest(name, sorted({*topics, *self._topics}))
        ids = {table.dataset for table in self.tables}
        return suggest(name, sorted({*ids, *map(dataset_stem, self._topics)}))

    def is_selected(self, rows: pa.RecordBatch) -> Mask:
        """Which rows are in the selection. They must all be of one recording, as a file's are."""
        span = self.spans.get(rows["_recording"][0].as_py()) if len(rows) else None
        if span is None:
            return np.zeros(len(rows), bool)
        return span.holds(nanoseconds(rows["_log_time"]))

    def selected_rows(self, table: StoredTable, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of a table's selected rows, with `_recording` and `_log_time`."""
        for rows in table.batches(list(dict.fromkeys([*names, "_recording", "_log_time"]))):
            if len(selected := keep_rows(rows, self.is_selected(rows))):
                yield selected


def _with_contents(info: RecordingInfo, bag: Bag) -> RecordingInfo:
    contents = bag.contents
    info = replace(info, start=contents.start, end=contents.end, messages=contents.counts.total())
    return replace(info, problems=list(bag.problems), empty_topics=contents.empty_topics)


def names_topic(name: str, topic: str) -> bool:
    """Whether a name may be a topic's, or that of a dataset generated for it."""
    stem = dataset_stem(topic).lower()
    id = name.lower().removeprefix("parquet/")
    suffix = name.removeprefix("parquet/")[len(stem) :] if id.startswith(stem) else "/"
    return dataset_stem(name).lower() == stem or bool(re.fullmatch(_ID_SUFFIX, suffix))


def is_data_folder(path: Path) -> bool:
    """Whether `path` has a catalog, or at least tables."""
    return path.is_dir() and ((path / CATALOG).exists() or any(path.glob(TABLE_FILES)))


def data_folders(path: Path) -> list[FolderReader]:
    """`path` if it is a data folder. Else those under it, unless there are bags beside them."""
    if is_data_folder(path):
        return [FolderReader(path)]
    found: dict[Path, Path] = {}
    with_incidents_alone = []
    bags: list[Path] = []
    for parent, children, names in os.walk(path, followlinks=True):
        folder = Path(parent)
        if is_data_folder(folder):
            found.setdefault(folder.resolve(), folder)
            children.clear()
        elif any(folder.glob(f"{INCIDENTS}/*T*Z*_*")):  # An upload that has not come to its tables.
            with_incidents_alone.append(folder)
            children.remove(INCIDENTS)
        elif not bags:
            bags = [folder / name for name in names if name[0] != "." and identify(folder / name)]
        is_deepest = len(folder.relative_to(path).parts) >= _DEEPEST
        children[:] = [] if is_deepest else sorted(name for name in children if name[0] != ".")
    if found and bags:
        example = next(iter(found.values()))
        log.warning("%s has bags, so data folders in it, such as %s, are not read", path, example)
    roots = [*found.values(), *with_incidents_alone] if found and not bags else []
    return list(map(FolderReader, roots))


def united_tables(
    folders: Sequence[FolderReader],
    is_needed: Callable[[str], bool],
    dataset: str = "",
    damaged: list[Problem] | None = None,
) -> list[StoredTable]:
    """The tables of these folders, or just those of one dataset.

    One whose columns clash is refused if its id or a topic of it is needed, and else left out.
    With `damaged`, each file that cannot be opened is left out, and gets a problem there.
    """
    by_name: dict[str, dict[Path, StoredTable]] = {}
    for folder in folders:
        for table in folder.tables(dataset, damaged):
            by_name.setdefault(table.name, {})[folder.root] = table
    tables = []
    for parts in by_name.values():
        first, *others = parts.values()
        try:
            tables.append(_united(parts) if others else first)
        except UsageError:
            if any(map(is_needed, (first.dataset, *first.first_topics))):
                raise
    return tables


def recordings_in(
    folders: Sequence[FolderReader], tables: Sequence[StoredTable]
) -> list[RecordingInfo]:
    """Those of several data folders, oldest first. One that two folders hold is refused."""
    found: dict[str, RecordingInfo] = {}
    for info in (info for folder in folders for info in folder.recordings(tables)):
        if (other := found.setdefault(info.name, info)) is not info:
            raise UsageError(
                f"{other.folder.root} and {info.folder.root} both hold the recording {info.name}, "
                "whose rows would count twice; read one of them"
            )
    return oldest_first(found.values())


def _united(parts: Mapping[Path, StoredTable]) -> StoredTable:
    fields: dict[str, pa.Field] = {}
    owners: dict[str, Path] = {}
    versions = []
    for root, table in parts.items():
        for field in table.schema:
            known = fields.setdefault(field.name, with_id(field, len(fields) + 1))
            owner = owners.setdefault(field.name, root)
            if known.type != field.type or _unit(known) != _unit(field):
                raise UsageError(
                    f"{table.name}: {field.name} is {_describe(known)} in {owner}, and "
                    f"{_describe(field)} in {root}; read those folders one at a time"
                )
        new_ids = {field_id(field): field_id(fields[field.name]) for field in table.schema}
        versions += [replace(version, new_ids=new_ids) for version in table.versions]
    return replace(table, versions=versions, united=pa.schema(fields.values()))


def _unit(field: pa.Field) -> str:
    unit: bytes = field.metadata.get(b"unit", b"")
    return unit.decode()


def _describe(field: pa.Field) -> str:
    return f"{field.type} in {_unit(field)}" if _unit(field) else str(field.type)
