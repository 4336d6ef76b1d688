"""Holding a pipeline's tables against the schema history of a data folder."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence

from thadam_ros.config.tables import TablePlan
from thadam_ros.model.errors import ConfigError, Problem
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.history import SchemaVersion, conflicts, folder_name

log = logging.getLogger(__name__)


def check_schemas(
    folder: DataFolder, tables: Sequence[TablePlan], fresh: Collection[str] = ()
) -> None:
    """Raise ConfigError if a table cannot follow its earlier files. Those in `fresh` have none."""
    by_folded_name = {name.lower(): name for name in folder.schemas}
    problems = []
    for table in tables:
        versions = [] if table.name in fresh else folder.schemas.get(table.name, [])
        for code, message in conflicts(versions, table.columns):
            problems.append(Problem((), code, f"{table.name}: {message}", str(folder.root)))
        other = by_folded_name.get(table.name.lower(), table.name)
        if other != table.name:
            message = (
                f"{table.name} differs from the existing {other} by letter case alone; rename it"
            )
            problems.append(Problem((), "config.duplicate", message, str(folder.root)))
    if problems:
        raise ConfigError(problems)


def register_schemas(
    folder: DataFolder, tables: Sequence[TablePlan], fresh: Collection[str] = ()
) -> dict[str, str]:
    """Record the tables' schemas for the next commit, and return the folder that each one gets."""
    check_schemas(folder, tables, fresh)
    for table in tables:
        if table.name in fresh:
            folder.set_schemas(table.name, [])
    return {table.name: _register(folder, table) for table in tables}


def resume_schemas(folder: DataFolder, tables: Sequence[TablePlan]) -> dict[str, str]:
    """The folders of tables that go on with a backlog. Each keeps its version, even if old."""
    folders = {}
    for table in tables:
        versions = enumerate(folder.schemas.get(table.name, []), 1)
        own = [number for number, version in versions if version == _version_of(table)]
        folders[table.name] = folder_name(table.name, own[-1]) if own else _register(folder, table)
    return folders


def _version_of(table: TablePlan) -> SchemaVersion:
    return SchemaVersion.of(table.columns, table.sink.config.dialect)


def _register(folder: DataFolder, table: TablePlan) -> str:
    versions = folder.schemas.get(table.name, [])
    current = _version_of(table)
    if versions and versions[-1] == current:
        return folder_name(table.name, len(versions))
    folder.set_schemas(table.name, [*versions, current])
    name = folder_name(table.name, len(versions) + 1)
    if versions:
        log.warning("the columns of %s changed, so new files go to %s", table.id, name)
    return name
