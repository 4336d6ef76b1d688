"""Tables as they are stored, with their schema versions united by field ID.

Only the Parquet files are consulted, so this works on a copy that has no catalog.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.arrays import concat_rows
from thadam_ros.model.columns import FIELD_ID, field_id
from thadam_ros.model.constants import Constants
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.store.footers import CONSTANTS_KEY, numbers_in
from thadam_ros.store.tree import FileTree
from thadam_ros.version import PARQUET_FORMAT

_BATCH_ROWS = 32_768
_LARGE_ROWS = 65_536
_LARGE_BYTES = 16 * 2**20
_MAX_PARTS = 256


def with_id(field: pa.Field, id: int) -> pa.Field:
    """A stored column under another field ID."""
    return field.with_metadata({**field.metadata, FIELD_ID: str(id)})


@dataclass(frozen=True)
class VersionFolder:
    """One folder of a table, whose files all have one schema."""

    tree: FileTree
    folder: Path
    files: list[Path]
    example: Path | None = None
    """A file to take the schema from, if `files` are only some of the folder's."""
    new_ids: Mapping[int, int] | None = None
    """What its columns are known by in a table that several data folders make up."""

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of its files. Raises if they are not ours, or are of a newer format."""
        path = self.example or self.files[0]
        schema = self.tree.open(path).schema_arrow
        format_version = (schema.metadata or {}).get(b"thadam.format_version", b"")
        if not format_version.isdigit():
            raise ThadamError(f"{path} was not written by thadam_ros; move it elsewhere")
        if int(format_version) > PARQUET_FORMAT:
            raise UsageError(f"{path} is from a newer release; upgrade thadam_ros")
        if self.new_ids is None:
            return schema.remove_metadata()
        return pa.schema([with_id(own, self.new_ids.get(field_id(own), 0)) for own in schema])


@dataclass(frozen=True)
class StoredTable:
    """A table as it is on disk: its schema versions, oldest first."""

    sink: str
    dataset: str
    versions: list[VersionFolder]
    united: pa.Schema | None = None
    """All its columns, if its versions are of several data folders."""

    @property
    def name(self) -> str:
        """Its full name, `sink/dataset`."""
        return f"{self.sink}/{self.dataset}"

    @property
    def schema(self) -> pa.Schema:
        """The schema that its rows are read in: that of its newest version, unless it is united."""
        return self.united or self.versions[-1].schema

    @property
    def files(self) -> list[Path]:
        """The files of all its versions."""
        return [path for version in self.versions for path in version.files]

    def with_files(self, files: Mapping[int, list[Path]]) -> StoredTable:
        """This table with only these files, by their version's place. It keeps its schemas."""
        versions = [
            replace(own, files=files.get(place, []), example=own.example or own.files[0])
            for place, own in enumerate(self.versions)
        ]
        return replace(self, versions=versions)

    def open(self, path: Path) -> pq.ParquetFile:
        """Open one of its files."""
        return self.versions[0].tree.open(path)

    @cached_property
    def first_topics(self) -> set[str]:
        """The topics of its first rows."""
        version = self.versions[0]
        batches = _read_in_parts(version.tree.open(version.example or version.files[0]), ["_topic"])
        first = next(batches, None)
        return set(first["_topic"].unique().to_pylist()) if first else set()

    @cached_property
    def constants(self) -> Constants:
        """Those that any of its files has."""
        constants = Constants()
        for version in self.versions:
            texts = set()
            for path in version.files:
                with suppress(FileNotFoundError):
                    texts.add(self.open(path).metadata.metadata.get(CONSTANTS_KEY.encode(), b""))
            for text in sorted(texts):
                constants.add(Constants.decode(text), version.new_ids)
        return constants

    def first_row(self, names: Sequence[str]) -> pa.RecordBatch | None:
        """These columns of its first row, if it has one."""
        return next(self.batches(names, 1), None)

    def batches(self, names: Sequence[str], rows: int = _BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        """These columns of the newest schema, from every version in turn, a little at a time."""
        schema = self.schema
        wanted = pa.schema([schema.field(name) for name in names])
        for version in self.versions:
            old_names = old_names_of(version.schema, wanted)
            columns = [name for name in old_names if name]
            for path in version.tree.read_ahead(version.files, columns):
                with suppress(FileNotFoundError):  # A node may be making room as we read.
                    for batch in _read_in_parts(version.tree.open(path), columns, rows):
                        yield reconciled(batch, old_names, wanted)


def _read_in_parts(
    file: pq.ParquetFile, columns: list[str], rows: int = _BATCH_ROWS
) -> Iterator[pa.RecordBatch]:
    """A row group at a time, since only those are bounded in bytes."""
    for group in range(file.num_row_groups):
        yield from file.iter_batches(rows, [group], columns, use_threads=False)


def old_names_of(old: pa.Schema, new: pa.Schema) -> list[str | None]:
    """For each new column, its name in the old schema."""
    names = {field_id(field): field.name for field in old}
    return [names.get(field_id(field)) for field in new]


def reconciled(
    batch: pa.RecordBatch, old_names: list[str | None], schema: pa.Schema
) -> pa.RecordBatch:
    """Rows of an older version, given the columns of `schema`."""
    arrays = [
        batch[name].cast(field.type, safe=False) if name else pa.nulls(len(batch), field.type)
        for name, field in zip(old_names, schema, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def matching_tables(tables: Sequence[StoredTable], name: str) -> list[StoredTable]:
    """The tables with this dataset id or `sink/dataset`, or else those that hold this topic."""
    found = [table for table in tables if name in (table.dataset, table.name)]
    return found or _tables_of_topic(tables, name)


def only_table(found: Sequence[StoredTable], name: str) -> StoredTable:
    """The one table that a name matches. Raises, with the list, if several have files."""
    filled = [table for table in found if table.files] or found
    if len(filled) > 1:
        choices = ", ".join(table.name for table in filled)
        raise UsageError(f"several tables have {name}; write one of {choices}")
    return filled[0]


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


def large_batches(table: StoredTable, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """These columns of one recording's rows, in the order written, however small its files.

    Text may come as dictionaries.
    """
    parts: list[pa.RecordBatch] = []
    rows = 0
    size = 0
    for part in _row_groups(table, names):
        if parts and part.schema != parts[0].schema:
            yield concat_rows(parts)
            parts = []
        parts.append(part)
        rows += len(part)
        size += part.get_total_buffer_size()
        if rows >= _LARGE_ROWS or size >= _LARGE_BYTES or len(parts) >= _MAX_PARTS:
            yield concat_rows(parts)
            parts = []
            rows = 0
            size = 0
    if parts:
        yield concat_rows(parts)


def _row_groups(table: StoredTable, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for version in table.versions:
        if version.files and version.schema.equals(table.schema, check_metadata=True):
            yield from _read_as_they_are(version, names)
        elif version.files:
            yield from replace(table, versions=[version], united=table.schema).batches(names)


def read_columns(
    version: VersionFolder, path: Path, names: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """These columns of one file as it has them, a row group at a time. Text is in dictionaries."""
    labels = [name for name in names if version.schema.field(name).type == pa.string()]
    file = version.tree.open(path, read_dictionary=labels, pre_buffer=False)
    for group in range(file.num_row_groups):
        yield from file.read_row_group(group, names, use_threads=False).to_batches()


def _read_as_they_are(version: VersionFolder, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    in_order = sorted(version.files, key=lambda path: numbers_in(path.name).start)
    for path in version.tree.read_ahead(in_order, names):
        with suppress(FileNotFoundError):  # A node may be making room as we read.
            yield from read_columns(version, path, names)
