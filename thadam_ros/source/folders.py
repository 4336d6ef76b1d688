"""Finding the data folders under a path, and reading several as one.

Each robot generates its own field IDs, so across folders the columns are united by name.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles, find_by_name, identify
from thadam_ros.bags.recordings import bags_of_splits, find_bags
from thadam_ros.conversion.identity import BagIdentity, RecordingIndex
from thadam_ros.model.columns import FIRST_FIELD_ID, field_id, unit_of
from thadam_ros.model.errors import Problem, UsageError
from thadam_ros.model.findings import some_of
from thadam_ros.source.uploads import UploadReader
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.footers import recording_in_name, recording_of
from thadam_ros.store.reader import TABLE_FILES, FolderReader, RecordingInfo, oldest_first
from thadam_ros.store.records import INCIDENT_FOLDER, INCIDENTS, MANIFESTS
from thadam_ros.store.tables import StoredTable, with_id

log = logging.getLogger(__name__)

_DEEPEST = 3
"""How many folders down data folders are looked for."""


class Found(NamedTuple):
    """What a path has."""

    folders: list[FolderReader]
    has_bags: bool
    """Whether there are bags beside the data folders or, with none, may be any at all."""


def is_data_folder(path: Path) -> bool:
    """Whether `path` has a catalog, or at least manifests or tables."""
    marks = (path / CATALOG, path / MANIFESTS)
    return path.is_dir() and (any(map(Path.exists, marks)) or any(path.glob(TABLE_FILES)))


def _reader_of(root: Path) -> FolderReader:
    is_upload = (root / MANIFESTS).is_dir() and not (root / CATALOG).exists()
    return UploadReader(root) if is_upload else FolderReader(root)


def look_under(path: Path) -> Found:
    """`path` if it is a data folder, and else those under it."""
    if is_data_folder(path):
        return Found([_reader_of(path)], has_bags=False)
    found: dict[Path, Path] = {}
    with_incidents_alone = []
    bags: list[Path] = []
    for parent, children, names in os.walk(path, followlinks=True):
        folder = Path(parent)
        if is_data_folder(folder):
            found.setdefault(folder.resolve(), folder)
            children.clear()
        elif any(folder.glob(INCIDENT_FOLDER)):  # An upload that has not come to its tables.
            with_incidents_alone.append(folder)
            children.remove(INCIDENTS)
        elif not bags:
            bags = [folder / name for name in names if name[0] != "." and identify(folder / name)]
        is_deepest = len(folder.relative_to(path).parts) >= _DEEPEST
        children[:] = [] if is_deepest else sorted(name for name in children if name[0] != ".")
    roots = [*found.values(), *with_incidents_alone] if found else []
    return Found(list(map(_reader_of, roots)), bool(bags or not found))


def holds_recordings(path: Path) -> bool:
    """Whether there is a bag or a data folder at or under a path."""
    with suppress(UsageError):
        return bool(look_under(path).folders or find_by_name(path))
    return False


def look_under_all(paths: Sequence[Path]) -> tuple[list[FolderReader], list[Path]]:
    """The data folders at some paths, and those paths that may have bags.

    A shell's `runs/*` also gives notes and plots, which are passed over as in a folder of bags.
    """
    others = (
        [own for own in paths if own.exists() and not holds_recordings(own)] if paths[1:] else []
    )
    if others == list(paths):
        raise UsageError(f"none of {some_of(list(map(str, paths)))} is a bag or a data folder")
    if others:
        log.info("no recording is in %s", some_of(list(map(str, others))))
    found = {path: look_under(path) for path in paths if path not in others}
    folders = {own.root.resolve(): own for each in found.values() for own in each.folders}
    return list(folders.values()), [path for path, own in found.items() if own.has_bags]


def bags_at(paths: Sequence[Path]) -> list[BagFiles]:
    """Those under several paths, each once. A file that is also in a folder's bag is left to it."""
    found = [bag for path in paths for bag in bags_under(path)] + bags_of_splits(paths)
    bags = list({bag.path.resolve(): bag for bag in found}.values())
    splits = {file.path for bag in bags for file in bag.files if file.path != bag.path}
    return [bag for bag in bags if not (paths[1:] and bag.path in splits)]


def bags_under(path: Path) -> list[BagFiles]:
    """The bags at a path, other than the incidents and snapshots of data folders under it."""
    top = Path(os.path.abspath(path))

    def is_kept_by_a_folder(bag: BagFiles) -> bool:
        return any(
            folder.name in (INCIDENTS, "snapshots") and is_data_folder(folder.parent)
            for folder in bag.path.parents
            if folder.parent.is_relative_to(top)
        )

    return [bag for bag in find_bags(path) if not is_kept_by_a_folder(bag)]


def leave_out_converted(folders: Sequence[FolderReader], bags: Sequence[Bag]) -> dict[bytes, str]:
    """Have folders pass over what they have of these bags, which may have more, even by now.

    Returns the name of each one's bag, by its key in the folder.
    """
    names = {bag.id.key: bag.id.name for bag in bags}
    known = {epoch: entry for folder in folders for epoch, entry in folder.entries.items()}
    index = RecordingIndex(entry for entry in known.values() if entry.path)
    for bag in bags if known else ():
        identity = BagIdentity.of(bag, known, is_compared=True)
        for entry in index.sharing_with(identity):
            if not identity.differs_from_converted(entry):
                if (entry.end or 0) > (identity.contents.end or 0):
                    raise UsageError(
                        f"{bag.files.path} is a part of the recording {entry.id.name}, whose rows "
                        "would count twice; read the bag or the data folder"
                    )
                names[entry.id.key] = bag.id.name
    for folder in folders:
        folder.passed_over = set(names)
    return names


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
    by_name: dict[str, dict[str, StoredTable]] = {}
    for folder in folders:
        for table in folder.tables(dataset, damaged):
            by_name.setdefault(table.name, {})[folder.label] = table
    tables = []
    for every in by_name.values():
        parts = {label: own for label, own in every.items() if own.files} or every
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
                f"{other.folder.label} and {info.folder.label} both hold the recording "
                f"{info.name}, whose rows would count twice; read one of them"
            )
    return oldest_first(found.values())


def _united(parts: Mapping[str, StoredTable]) -> StoredTable:
    fields: dict[str, pa.Field] = {}
    owners: dict[str, str] = {}
    versions = []
    for label, table in parts.items():
        for field in table.schema:
            if field.name not in fields:
                fields[field.name] = with_id(field, _free_id(field, fields.values()))
            known = fields[field.name]
            owner = owners.setdefault(field.name, label)
            if known.type != field.type or unit_of(known) != unit_of(field):
                raise UsageError(
                    f"{table.name}: {field.name} is {_describe(known)} in {owner}, and "
                    f"{_describe(field)} in {label}; read those one at a time"
                )
        new_ids = {field_id(field): field_id(fields[field.name]) for field in table.schema}
        versions += [replace(version, new_ids=new_ids) for version in table.versions]
    return replace(table, versions=versions, united=pa.schema(fields.values()))


def _free_id(field: pa.Field, others: Collection[pa.Field]) -> int:
    """An ID below those of fields says what kind of column it is, and so must stay of that kind."""
    if field_id(field) >= FIRST_FIELD_ID:
        return FIRST_FIELD_ID + len(others)
    taken = set(map(field_id, others))
    return next(id for id in count(field_id(field)) if id not in taken)


def _describe(field: pa.Field) -> str:
    return f"{field.type} in {unit_of(field)}" if unit_of(field) else str(field.type)


class RecordingFiles:
    """Divides tables by the recording that each file is of."""

    def __init__(self, recordings: Iterable[RecordingInfo]) -> None:
        """`recordings` are all that the tables have."""
        names: dict[bytes, list[str]] = {}
        for info in recordings:
            names.setdefault(info.id.key, []).append(info.name)
        # A file's name has only the key, so its footer tells apart those that share one.
        self._names = {key: own[0] for key, own in names.items() if len(own) == 1}

    def _files(self, table: StoredTable) -> Iterator[tuple[str, int, Path]]:
        """Each file, after the name of its recording and the place of its version."""
        for place, version in enumerate(table.versions):
            for path in version.files:
                known = (id := recording_in_name(path)) and self._names.get(id.key)
                with suppress(FileNotFoundError):
                    yield known or recording_of(table.open(path).metadata).name, place, path

    def narrowed(self, table: StoredTable, names: Collection[str]) -> StoredTable:
        """A table with only these recordings' files, and still with its newest schema."""
        files: dict[int, list[Path]] = {}
        for name, place, path in self._files(table):
            if name in names:
                files.setdefault(place, []).append(path)
        return table.with_files(files)

    def divide(
        self, table: StoredTable, recordings: Iterable[RecordingInfo]
    ) -> dict[str, StoredTable]:
        """A table for each of these recordings that has files in this one, in their order."""
        files: dict[str, dict[int, list[Path]]] = {}
        for name, place, path in self._files(table):
            files.setdefault(name, {}).setdefault(place, []).append(path)
        return {
            own.name: table.with_files(files[own.name]) for own in recordings if own.name in files
        }

    def divide_all(
        self, tables: Iterable[StoredTable], recordings: Sequence[RecordingInfo]
    ) -> dict[str, list[StoredTable]]:
        """Each of these recordings' files, as tables of their own."""
        found: dict[str, list[StoredTable]] = {info.name: [] for info in recordings}
        for table in tables:
            for name, own in self.divide(table, recordings).items():
                found[name].append(own)
        return found
