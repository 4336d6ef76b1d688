"""Registering finished files in Iceberg tables where they lie, with our field IDs.

Our schemas are fitted into a table's, which other data folders may share.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from thadam_ros.housekeeping.compaction import note_registered
from thadam_ros.model.errors import IncompleteError, ThadamError, UsageError
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.folder import STATE
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.tables import StoredTable, VersionFolder
from thadam_ros.system.process import import_extra

REQUIREMENT = "pyiceberg[sql-sqlite]"
_HOW_TO_GET_PORTABLE = (
    "its files were not written portable, and Iceberg has no nanoseconds or unsigned types; "
    "run `thadam convert --portable --overwrite`, or set portable: true on the sink"
)
_WIDENINGS = (("int", "long"), ("float", "double"))
"""Iceberg widens these, and nothing else that we write."""


class Registered(NamedTuple):
    """What `register` added, and what it could not."""

    added: dict[str, int]
    """How many new files each Iceberg table got."""
    problems: list[str]


def register(
    data_dir: Path, catalog_name: str, namespace: str, sink: str | None = None
) -> Registered:
    """Bring each Iceberg table in step with the folder's files, in one commit."""
    catalogs = import_extra("pyiceberg.catalog", REQUIREMENT, "iceberg")
    # It warns of each column that has no statistics, and we keep them only where they prune.
    logging.getLogger("pyiceberg.io.pyarrow").setLevel(logging.ERROR)
    tables = [own for own in FolderReader(data_dir.resolve()).tables() if sink in (None, own.sink)]
    unfinished = [str(own.problem) for own in FolderReader(data_dir).unfinished()]
    if not tables and unfinished:
        raise IncompleteError(*unfinished)
    if not tables:
        where = f" in the sink {sink}" if sink else ""
        raise UsageError(f"{data_dir} has no finished files{where}")
    portable = {table.name: _portable_versions(table) for table in tables}
    sinks = sorted({table.sink for table in tables if portable[table.name]})
    if not sinks:
        raise UsageError(f"{data_dir}: {_HOW_TO_GET_PORTABLE}")
    if len(sinks) > 1:
        raise UsageError(f"{' and '.join(sinks)} are all portable; choose one with --sink")

    result = Registered({}, unfinished)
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
                _keep_from_compaction(data_dir.resolve(), versions)
                added = _register(catalog, namespace, table, versions)
                result.added[f"{namespace}.{table.dataset}"] = added
            except Exception as error:
                result.problems.append(f"{table.name} was not registered: {error}")
    return result


def _keep_from_compaction(root: Path, versions: list[VersionFolder]) -> None:
    """A folder with no catalog, or one that is only to be read, is never compacted."""
    if (root / CATALOG).exists() and os.access(root / STATE, os.W_OK):
        note_registered(root, (path for version in versions for path in version.files))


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
    known, outdated = _registered_files(table, stored)
    schemas = [pyarrow_to_schema(version.schema) for version in versions]
    new_files = [
        [str(path) for path in version.files if path.resolve() not in known] for version in versions
    ]
    if not (any(new_files) or outdated):
        return 0
    final = joint_schema(table, schemas) if known else schemas[-1]
    with table.transaction() as transaction:
        if outdated:
            with transaction.update_snapshot().overwrite() as update:
                for file in outdated:
                    update.delete_data_file(file)
        for schema, paths in zip(schemas, new_files, strict=True):
            if paths:
                # PyIceberg finds a file's columns by the current schema's names.
                make_current(transaction, schema)
                transaction.add_files(paths, check_duplicate_files=False)
        make_current(transaction, final)
    return sum(map(len, new_files))


def _registered_files(table: Any, stored: StoredTable) -> tuple[set[Path], list[Any]]:
    """The real paths that a table has, and its entries for files of ours that no longer hold."""
    sink_folder = stored.versions[0].folder.parent.resolve()
    names = {path.name for path in stored.files}
    known: set[Path] = set()
    outdated = []
    current = table.current_snapshot()
    added_at = {snapshot.snapshot_id: snapshot.timestamp_ms for snapshot in table.snapshots()}
    for manifest in current.manifests(table.io) if current else ():
        for entry in manifest.fetch_manifest_entry(table.io, discard_deleted=True):
            file = entry.data_file
            path = Path(file.file_path).resolve()
            is_ours = Path(file.file_path).is_absolute() and path.is_relative_to(sink_folder)
            if path.name in names and not is_ours:
                if path.exists():
                    raise ThadamError(f"its rows are registered already, from {path}")
                is_ours = True  # The folder has been moved since.
            since = added_at.get(entry.snapshot_id, math.inf)
            if is_ours and (path in known or _has_changed(path, file.file_size_in_bytes, since)):
                outdated.append(file)
            else:
                known.add(path)
    return known, outdated


def _has_changed(path: Path, size: int, since_ms: float) -> bool:
    """Whether a file is gone, or was written again as `--overwrite` does."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return True
    return status.st_size != size or status.st_mtime_ns // 10**6 > since_ms


def joint_schema(table: Any, ours: Sequence[Any]) -> Any:
    """Our newest schema, and the table's columns from other folders. Raises if they clash."""
    from pyiceberg.schema import Schema

    current = table.schema()
    newest = ours[-1]
    our_columns = {(field.field_id, field.name) for schema in ours for field in schema.fields}
    our_ids = {id for id, _ in our_columns}
    ever = {(f.field_id, f.name) for schema in table.schemas().values() for f in schema.fields}
    shared_ids = {id for id, _ in our_columns & ever}
    foreign = []
    for field in current.fields:
        if field.field_id in our_ids - shared_ids:
            name = next(name for id, name in sorted(our_columns) if id == field.field_id)
            raise _clash(f"id {field.field_id} is {field.name} there and {name} here")
        if field.field_id not in our_ids:
            if field.name in newest.column_names:
                raise _clash(f"{field.name} has another id there than here")
            foreign.append(field)
    for older in (current, *ours):
        _check_follows(older, newest)
    return Schema(*newest.fields, *foreign)


def _clash(what: str) -> ThadamError:
    return ThadamError(
        f"{what}, so values would appear under the wrong column; "
        "convert with one pipeline file for all folders, or use another namespace"
    )


def make_current(transaction: Any, schema: Any) -> None:
    """Have the table use this schema, with our field IDs."""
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
