"""Registering finished files in Iceberg tables where they lie, with our field IDs."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from thadam_ros.analysis.tables import StoredTable, Version, find_tables
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.system.extras import import_extra

REQUIREMENT = "pyiceberg[sql-sqlite]"
_HOW_TO_GET_PORTABLE = (
    "its files were not written portable, and Iceberg has no nanoseconds or unsigned types; "
    "run `thadam convert --portable --overwrite`, or set portable: true on the sink"
)


@dataclass
class Registered:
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
        raise UsageError(
            f"{data_dir} has no finished files" + (f" in the sink {sink}" if sink else "")
        )
    usable = {table.name: [v for v in table.versions if _is_portable(v.schema)] for table in tables}
    sinks = sorted({table.sink for table in tables if usable[table.name]})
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
    for table in (table for table in tables if table.sink == sinks[0]):
        versions = usable[table.name]
        result.problems += [
            f"{v.folder}: {_HOW_TO_GET_PORTABLE}" for v in table.versions if v not in versions
        ]
        if versions:
            try:
                result.added[f"{namespace}.{table.dataset}"] = _register(
                    catalog, namespace, table, versions
                )
            except Exception as error:
                result.problems.append(f"{table.name} was not registered: {error}")
    return result


def _is_portable(schema: pa.Schema) -> bool:
    unsigned = any("uint" in str(kind) for kind in schema.types)
    return schema.field(0).type.unit == "us" and not unsigned and "." not in "".join(schema.names)


def _register(catalog: Any, namespace: str, stored: StoredTable, versions: list[Version]) -> int:
    from pyiceberg.io.pyarrow import pyarrow_to_schema
    from pyiceberg.schema import Schema

    # Creating a table renumbers its fields, so it is created empty and given our schema after.
    table = catalog.create_table_if_not_exists((*namespace.split("."), stored.dataset), Schema())
    known = {task.file.file_path for task in table.scan().plan_files()}
    schemas = [pyarrow_to_schema(version.schema) for version in versions]
    fresh = [[str(path) for path in v.files if str(path) not in known] for v in versions]
    if not any(fresh):
        return 0
    for older in (table.schema(), *schemas):
        _check_follows(older, schemas[-1])
    with table.transaction() as change:
        for schema, paths in zip(schemas, fresh, strict=True):
            if paths:
                # PyIceberg finds a file's columns by the current schema's names.
                _make_current(change, schema)
                change.add_files(paths, check_duplicate_files=False)
        _make_current(change, schemas[-1])
    return sum(map(len, fresh))


def _make_current(change: Any, schema: Any) -> None:
    from pyiceberg.table.update import AddSchemaUpdate, SetCurrentSchemaUpdate

    metadata = change.table_metadata
    same = [
        known.schema_id for known in metadata.schemas if known.as_struct() == schema.as_struct()
    ]
    if metadata.current_schema_id in same:
        return
    number = same[0] if same else max(known.schema_id for known in metadata.schemas) + 1
    added = (
        () if same else (AddSchemaUpdate(schema=schema.model_copy(update={"schema_id": number})),)
    )
    change._apply((*added, SetCurrentSchemaUpdate(schema_id=number)))


def _check_follows(old: Any, new: Any) -> None:
    """Iceberg widens int to long and float to double, and nothing else that we write."""
    for id in set(old.field_ids) & set(new.field_ids):
        before, after = (schema.find_type(id) for schema in (old, new))
        change = (str(before), str(after))
        if (
            (before.is_primitive or after.is_primitive)
            and before != after
            and change not in (("int", "long"), ("float", "double"))
        ):
            raise ThadamError(
                f"Iceberg cannot read {new.find_column_name(id)} as {after} where it was {before}; "
                "give the column a new id, or use another namespace"
            )
