"""Several robots' data folders as one source.

Each robot generates its own field IDs, so across folders the columns are united by name.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from thadam_ros.bags.discovery import identify
from thadam_ros.model.errors import UsageError
from thadam_ros.model.problems import Problem
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.reader import TABLE_FILES, FolderReader, RecordingInfo, oldest_first
from thadam_ros.store.records import INCIDENTS
from thadam_ros.store.tables import StoredTable, field_id, with_id

log = logging.getLogger(__name__)

_DEEPEST = 3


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
