"""Holding a pipeline's tables against the schema history of a data folder."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence

from thadam_ros.config.tables import TablePlan
from thadam_ros.model.errors import ConfigError, Problem
from thadam_ros.store import history
from thadam_ros.store.folder import DataFolder

log = logging.getLogger(__name__)

SCHEMAS = "schemas"


def check_schemas(
    folder: DataFolder, tables: Sequence[TablePlan], fresh: Collection[str] = ()
) -> None:
    """Raise ConfigError if a table cannot follow its earlier files. Those in `fresh` have none."""
    known: dict[str, history.Versions] = folder.note(SCHEMAS) or {}
    problems = [
        Problem((), code, f"{table.name}: {message}", str(folder.root))
        for table in tables
        if table.name not in fresh
        for code, message in history.objections(known.get(table.name, []), table.columns)
    ]
    folded = {name.lower(): name for name in known}
    for table in tables:
        if (other := folded.get(table.name.lower(), table.name)) != table.name:
            message = (
                f"{table.name} differs from the existing {other} by letter case alone; rename it"
            )
            problems.append(Problem((), "config.duplicate", message, str(folder.root)))
    if problems:
        raise ConfigError(problems)


def register_schemas(
    folder: DataFolder,
    tables: Sequence[TablePlan],
    fresh: Collection[str] = (),
    resuming: bool = False,
) -> dict[str, str]:
    """Record the tables' schemas for the next commit, and return the folder that each one gets.

    Tables that are `resuming` a backlog keep the version that they had, even if there is a newer.
    """
    check_schemas(folder, () if resuming else tables, fresh)
    known: dict[str, history.Versions] = dict(folder.note(SCHEMAS) or {})
    folders = {}
    for table in tables:
        versions = [] if table.name in fresh else known.get(table.name, [])
        current = history.describe(table.columns, table.sink.config.dialect)
        while resuming and current in versions[:-1] and current != versions[-1]:
            versions = versions[:-1]
        if is_new := current not in versions[-1:]:
            versions = known[table.name] = [*versions, current]
            folder.set_note(SCHEMAS, known)
        folders[table.name] = history.folder_name(table.name, len(versions))
        if is_new and len(versions) > 1:
            log.warning(
                "the columns of %s changed, so new files go to %s", table.id, folders[table.name]
            )
    return folders
