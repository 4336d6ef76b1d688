"""Finding a data folder's tables, and uniting their schema versions by field ID.

Only the Parquet files are consulted, so this works on a copy that has no catalog.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.store.folder import RESERVED
from thadam_ros.store.layout import FIELD_ID
from thadam_ros.store.parquet_writer import FILE_NAME
from thadam_ros.system.disk import check_utf8
from thadam_ros.version import PARQUET_FORMAT

if TYPE_CHECKING:
    import pyarrow.dataset as ds

log = logging.getLogger(__name__)

TABLE_FILES = f"*/*/{PARTITION}=*/[!._]*.parquet"
_BATCH_ROWS = 32_768
_VERSION_FOLDER = re.compile(r"(?P<dataset>[^.]+)(?:\.v(?P<number>[0-9]+))?")


def field_id(field: pa.Field) -> int:
    """The Parquet field ID of a stored column."""
    return int(field.metadata[FIELD_ID])


@dataclass(frozen=True)
class VersionFolder:
    """One folder of a table, whose files all have one schema."""

    folder: Path
    files: list[Path]
    example: Path | None = None
    """A file to take the schema from, if `files` are only some of the folder's."""

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of its files. Raises if they are not ours, or are of a newer format."""
        path = self.example or self.files[0]
        schema = open_file(path).schema_arrow
        format_version = (schema.metadata or {}).get(b"thadam.format_version", b"")
        if not format_version.isdigit():
            raise ThadamError(f"{path} was not written by thadam_ros; move it elsewhere")
        if int(format_version) > PARQUET_FORMAT:
            raise UsageError(f"{path} is from a newer release; upgrade thadam_ros")
        return schema.remove_metadata()


@dataclass(frozen=True)
class StoredTable:
    """A table as it is on disk: its schema versions, oldest first."""

    sink: str
    dataset: str
    versions: list[VersionFolder]

    @property
    def name(self) -> str:
        """Its full name, `sink/dataset`."""
        return f"{self.sink}/{self.dataset}"

    @property
    def schema(self) -> pa.Schema:
        """The schema of its newest version."""
        return self.versions[-1].schema

    @property
    def files(self) -> list[Path]:
        """The files of all its versions."""
        return [path for version in self.versions for path in version.files]

    @cached_property
    def first_topics(self) -> set[str]:
        """The topics of its first rows."""
        version = self.versions[0]
        batches = _read_in_parts(open_file(version.example or version.files[0]), ["_topic"])
        first = next(batches, None)
        return set(first["_topic"].unique().to_pylist()) if first else set()

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of the newest schema, from every version in turn, a little at a time."""
        schema = self.schema
        wanted = pa.schema([schema.field(name) for name in names])
        for version in self.versions:
            old_names = old_names_of(version.schema, wanted)
            columns = [name for name in old_names if name]
            for path in version.files:
                with suppress(FileNotFoundError):  # A node may be making room as we read.
                    for batch in _read_in_parts(open_file(path), columns):
                        yield _reconciled(batch, old_names, wanted)


def _read_in_parts(file: pq.ParquetFile, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """A row group at a time, since only those are bounded in bytes."""
    for group in range(file.num_row_groups):
        yield from file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)


def open_file(path: Path, **options: Any) -> pq.ParquetFile:
    """Open a Parquet file. Raises ThadamError if it is damaged."""
    try:
        return pq.ParquetFile(path, **options)
    except pa.ArrowException as error:
        raise ThadamError(f"{path} cannot be read: {error}") from error


def old_names_of(old: pa.Schema, new: pa.Schema) -> list[str | None]:
    """For each new column, its name in the old schema."""
    names = {field_id(field): field.name for field in old}
    return [names.get(field_id(field)) for field in new]


def _reconciled(
    batch: pa.RecordBatch, old_names: list[str | None], schema: pa.Schema
) -> pa.RecordBatch:
    """Rows of an older version, given the columns of `schema`."""
    arrays = [
        batch[name].cast(field.type, safe=False) if name else pa.nulls(len(batch), field.type)
        for name, field in zip(old_names, schema, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def find_tables(data_dir: Path) -> list[StoredTable]:
    """The tables that have files."""
    if not data_dir.is_dir():
        raise UsageError(f"{data_dir} is not a folder")
    check_utf8(data_dir)
    found: dict[tuple[str, str], dict[int, VersionFolder]] = {}
    for path in sorted(data_dir.glob(TABLE_FILES)):
        folder = path.parents[1]
        sink = folder.parent.name
        match = _VERSION_FOLDER.fullmatch(folder.name)
        if match and sink not in RESERVED and _is_ours(path):
            versions = found.setdefault((sink, match["dataset"]), {})
            number = int(match["number"] or 1)
            versions.setdefault(number, VersionFolder(folder, [])).files.append(path)
    tables = []
    for (sink, dataset), versions in found.items():
        oldest_first = [versions[number] for number in sorted(versions)]
        tables.append(StoredTable(sink, dataset, oldest_first))
    return tables


def _is_ours(path: Path) -> bool:
    """Whether we wrote a file. One that has been renamed is known by its footer."""
    if FILE_NAME.fullmatch(path.name):
        return True
    with suppress(OSError, ValueError):
        if b"thadam.wal_range" in (pq.read_metadata(path).metadata or {}):
            return True
    log.warning("%s was not written by thadam_ros, and is ignored; move it elsewhere", path)
    return False


def matching_tables(tables: Sequence[StoredTable], name: str) -> list[StoredTable]:
    """The tables with this dataset id or `sink/dataset`, or else those that hold this topic."""
    found = [table for table in tables if name in (table.dataset, table.name)]
    return found or _tables_of_topic(tables, name)


def only_table(found: Sequence[StoredTable], name: str) -> StoredTable:
    """The one table that a name matches. Raises, with the list, if there are more."""
    if len(found) > 1:
        choices = ", ".join(table.name for table in found)
        raise UsageError(f"several tables have {name}; write one of {choices}")
    return found[0]


def find_table(tables: Sequence[StoredTable], name: str) -> StoredTable:
    """The one table that a dataset id or a topic names."""
    if found := matching_tables(tables, name):
        return only_table(found, name)
    if not tables:
        raise UsageError("there are no tables in that folder; give the data folder, above parquet/")
    remedy = suggest(name, (table.dataset for table in tables))
    raise UsageError(f"there is no dataset {name!r} with rows; {remedy}")


def _tables_of_topic(tables: Sequence[StoredTable], topic: str) -> list[StoredTable]:
    """Those that hold just this topic, or else those that hold it and are named after it."""
    topics = {table.name: table.first_topics for table in tables}
    id = topic.strip("/").replace("/", "_")
    for spelling in (topic, "/" + topic.strip("/")):
        holders = [table for table in tables if spelling in topics[table.name]]
        named = [table for table in holders if table.dataset == id]
        if found := [table for table in holders if len(topics[table.name]) == 1] or named:
            return found
    return []


def open_dataset(data_dir: str | os.PathLike[str], dataset: str) -> ds.Dataset:
    """A dataset's finished files, with older schema versions given the newest one's columns.

    Arrow can add, drop and widen columns as it scans, but not rename them, so a version from
    before a rename is held in memory.
    """
    import pyarrow.dataset as ds

    table = find_table(find_tables(Path(data_dir)), dataset)
    newest = table.schema
    parts = [_open_version(version, newest) for version in table.versions]
    return parts[0] if len(parts) == 1 else ds.dataset(parts)


def _open_version(version: VersionFolder, newest: pa.Schema) -> ds.Dataset:
    import pyarrow.dataset as ds

    day = pa.field(PARTITION, pa.string())

    def scan(schema: pa.Schema) -> ds.Dataset:
        return ds.dataset(
            [str(path) for path in version.files],
            schema.append(day),
            "parquet",
            partitioning=ds.partitioning(pa.schema([day]), flavor="hive"),
            partition_base_dir=str(version.folder),
        )

    old = version.schema
    if _can_scan_as(old, newest):
        return scan(newest)
    old_names = [*old_names_of(old, newest), PARTITION]
    schema = newest.append(day)
    batches = [_reconciled(batch, old_names, schema) for batch in scan(old).to_batches()]
    return ds.InMemoryDataset(batches, schema)


def _can_scan_as(old: pa.Schema, new: pa.Schema) -> bool:
    """Whether Arrow, which matches columns by name, reads `old` files rightly as `new`."""
    for old_name, field in zip(old_names_of(old, new), new, strict=True):
        is_renamed = old_name and old_name != field.name
        reuses_a_name = not old_name and field.name in old.names
        if is_renamed or reuses_a_name:
            return False
    same_time_unit: bool = old.field(0).type == new.field(0).type
    return same_time_unit
