"""Holding a pipeline's tables against the schema history of a data folder."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa

from thadam_ros.config.tables import TablePlan
from thadam_ros.generate.proposals import History
from thadam_ros.model.columns import TIME_COLUMNS
from thadam_ros.model.errors import ConfigError, Mistake
from thadam_ros.store.folder import Folder
from thadam_ros.store.history import Feed, SchemaVersion, conflicts, doubts, folder_name
from thadam_ros.store.layout import Layout

log = logging.getLogger(__name__)


def check_schemas(
    root: Path, history: History, tables: Sequence[TablePlan], fresh: Collection[str] = ()
) -> None:
    """Raise ConfigError if a table cannot follow its earlier files. Those in `fresh` have none."""
    by_folded_name = {name.lower(): name for name in history}
    problems = []
    for table in tables:
        versions = [] if table.name in fresh else _history(history, table)
        if found := list(conflicts(versions, table.columns)):
            more = f", and {len(found) - 1} more columns conflict" if found[1:] else ""
            remedy = "put it back, give it a new id, or use another data folder"
            message = f"{table.name}: {found[0].message}{more}; {remedy}"
            problems.append(Mistake((), found[0].code, message, str(root)))
        other = by_folded_name.get(table.name.lower(), table.name)
        if other != table.name:
            message = (
                f"{table.name} differs from the existing {other} by letter case alone; rename it"
            )
            problems.append(Mistake((), "config.duplicate", message, str(root)))
    if problems:
        raise ConfigError(problems)


def register_schemas(
    folder: Folder, tables: Sequence[TablePlan], fresh: Collection[str] = ()
) -> dict[str, str]:
    """Record the tables' schemas for the next commit, and return the folder that each one gets."""
    check_schemas(folder.root, folder.schemas, tables, fresh)
    for table in tables:
        if table.name in fresh:
            folder.set_schemas(table.name, [])
    return {table.name: _register(folder, table) for table in tables}


def resume_schemas(folder: Folder, tables: Sequence[TablePlan]) -> dict[str, str]:
    """The folders of tables that go on with a backlog. Each keeps its version, even if old."""
    check_can_resume(folder, tables)
    folders = {}
    for table in tables:
        own = _own_versions(folder.schemas, table)
        folders[table.name] = folder_name(table.name, own[-1]) if own else _register(folder, table)
    return folders


def check_can_resume(folder: Folder, tables: Sequence[TablePlan]) -> None:
    """Raise ConfigError if a step, as its package is now, gives columns that cannot follow."""
    changed = [table for table in tables if not _own_versions(folder.schemas, table)]
    check_schemas(folder.root, folder.schemas, changed)


def _own_versions(history: History, table: TablePlan) -> list[int]:
    current = _version_of(table)
    return [number for number, own in enumerate(_history(history, table), 1) if own == current]


def _history(history: History, table: TablePlan) -> list[SchemaVersion]:
    """A table's versions. One that was rebuilt from files is known by what its files show."""
    current = _version_of(table)
    versions = history.get(table.name, [])
    return [current if not old.feed and _looks_alike(old, current) else old for old in versions]


def _looks_alike(old: SchemaVersion, new: SchemaVersion) -> bool:
    def file_schema(version: SchemaVersion) -> pa.Schema:
        return Layout((TIME_COLUMNS[0], *version.columns), version.dialect).schema

    return bool(file_schema(old).equals(file_schema(new), check_metadata=True))


def _version_of(table: TablePlan) -> SchemaVersion:
    feed = Feed(table.match.topic, table.dataset.options.decode, table.match.types or [])
    return SchemaVersion.of(table.columns, table.sink.config.dialect, feed)


def _register(folder: Folder, table: TablePlan) -> str:
    versions = _history(folder.schemas, table)
    current = _version_of(table)
    if versions and (doubt := next(doubts(versions[-1], current), None)):
        log.warning("%s: %s", table.name, doubt)
    if versions and versions[-1] == current:
        if folder.schemas[table.name][-1].plain() != current.plain():
            folder.set_schemas(table.name, [*versions[:-1], current])
        return folder_name(table.name, len(versions))
    folder.set_schemas(table.name, [*versions, current])
    name = folder_name(table.name, len(versions) + 1)
    if versions:
        log.warning("the columns of %s changed, so new files go to %s", table.id, name)
    return name
