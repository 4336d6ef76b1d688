"""Registering finished files in Iceberg tables where they lie, with our field IDs."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from thadam_ros.analysis.tables import StoredTable, VersionFolder, find_tables
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.system.extras import import_extra

REQUIREMENT = "pyiceberg[sql-sqlite]"
_WIDENINGS = (("int", "long"), ("float", "double"))
"""Iceberg widens these, and nothing else that we write."""
_HOW_TO_GET_PORTABLE = (
    "its files were not written portable, and Iceberg has no nanoseconds or unsigned types; "
    "run `thadam convert --portable --overwrite`, or set portable: true on the sink"
)


@dataclass
class Registered:
    """What `register` added, and what it could not."""

    added: dict[str, int] = field(default_factory=dict)
    """How many new files each Iceberg table got."""
    problems: list[str] = field(default_factory=list)


def register(
    data_dir: Path, catalog_name: str, namespace: str, sink: str | None = None
) -> Registered:
    """Add the files that are not in their table yet. Each table changes in one commit."""
    catalogs = import_extra("pyiceberg.catalog", REQUIREMENT, "iceberg")
    # It warns of each column that has no statistics, and we keep them only where they prune.
    logging.getLogger("pyiceberg.io.pyarrow").setLevel(logging.ERROR)
    tables = [table for table in find_tables(data_dir.absolute()) if sink in (None, table.sink)]
    if not tables:
        where = f" in the sink {sink}" if sink else ""
        raise UsageError(f"{data_dir} has no finished files{where}")
    portable = {table.name: _portable_versions(table) for table in tables}
    sinks = sorted({table.sink for table in tables if portable[table.name]})
    if not sinks:
        raise UsageError(f"{data_dir}: {_HOW_TO_GET_PORTABLE}")
    if len(sinks) > 1:
        raise UsageError(f"{' and '.join(sinks)} are all portable; choose one with --sink")

    result = Registered()
    try:
        catalog = catalogs.load_catalog(catalog_name)
        catalog.create_namespace_if_not_exists(namespace)
    except Exception as error:  # Each kind of catalog raises its own client's errors.
        raise ThadamError(f"the Iceberg catalog {catalog_name} cannot be used: {error}") from error
    for table in tables:
        if table.sink != sinks[0]:
            continue
        versions = portable[table.name]
        for version in table.versions:
            if version not in versions:
                result.problems.append(f"{version.folder}: {_HOW_TO_GET_PORTABLE}")
        if versions:
            try:
                added = _register(catalog, namespace, table, versions)
                result.added[f"{namespace}.{table.dataset}"] = added
            except Exception as error:
                result.problems.append(f"{table.name} was not registered: {error}")
    return result


def _portable_versions(table: StoredTable) -> list[VersionFolder]:
    return [version for version in table.versions if _is_portable(version.schema)]


def _is_portable(schema: pa.Schema) -> bool:
    has_micros = schema.field(0).type.unit == "us"
    has_unsigned = any("uint" in str(kind) for kind in schema.types)
    has_dots = any("." in name for name in schema.names)
    return has_micros and not has_unsigned and not has_dots


def _register(
    catalog: Any, namespace: str, stored: StoredTable, versions: list[VersionFolder]
) -> int:
    from pyiceberg.io.pyarrow import pyarrow_to_schema
    from pyiceberg.schema import Schema

    # Creating a table renumbers its fields, so it is created empty and given our schema after.
    table = catalog.create_table_if_not_exists((*namespace.split("."), stored.dataset), Schema())
    known = {task.file.file_path for task in table.scan().plan_files()}
    schemas = [pyarrow_to_schema(version.schema) for version in versions]
    new_files = [_unknown_files(version, known) for version in versions]
    if not any(new_files):
        return 0
    for older in (table.schema(), *schemas):
        _check_follows(older, schemas[-1])
    with table.transaction() as transaction:
        for schema, paths in zip(schemas, new_files, strict=True):
            if paths:
                # PyIceberg finds a file's columns by the current schema's names.
                _make_current(transaction, schema)
                transaction.add_files(paths, check_duplicate_files=False)
        _make_current(transaction, schemas[-1])
    return sum(map(len, new_files))


def _unknown_files(version: VersionFolder, known: set[str]) -> list[str]:
    return [str(path) for path in version.files if str(path) not in known]


def _make_current(transaction: Any, schema: Any) -> None:
    from pyiceberg.table.update import AddSchemaUpdate, SetCurrentSchemaUpdate

    metadata = transaction.table_metadata
    same = [
        known.schema_id for known in metadata.schemas if known.as_struct() == schema.as_struct()
    ]
    if metadata.current_schema_id in same:
        return
    updates = []
    if same:
        schema_id = same[0]
    else:
        schema_id = max(known.schema_id for known in metadata.schemas) + 1
        updates.append(AddSchemaUpdate(schema=schema.model_copy(update={"schema_id": schema_id})))
    transaction._apply((*updates, SetCurrentSchemaUpdate(schema_id=schema_id)))


def _check_follows(old: Any, new: Any) -> None:
    """Raise if Iceberg could not read files of the `old` schema with the `new` one."""
    for field_id in set(old.field_ids) & set(new.field_ids):
        before = old.find_type(field_id)
        after = new.find_type(field_id)
        has_changed = (before.is_primitive or after.is_primitive) and before != after
        if has_changed and (str(before), str(after)) not in _WIDENINGS:
            name = new.find_column_name(field_id)
            raise ThadamError(
                f"Iceberg cannot read {name} as {after} where it was {before}; "
                "give the column a new id, or use another namespace"
            )
