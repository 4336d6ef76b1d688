"""Finding a data folder's tables, and uniting their schema versions by field ID.

Only the Parquet files are consulted, so this works on a copy that has no catalog.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.store.folder import RESERVED
from thadam_ros.store.layout import FIELD_ID
from thadam_ros.store.parquet_writer import FILE_NAME, numbers_in
from thadam_ros.system.disk import check_utf8
from thadam_ros.version import PARQUET_FORMAT

log = logging.getLogger(__name__)

_DAY_FILES = f"{PARTITION}=*/[!._]*.parquet"
TABLE_FILES = f"*/*/{_DAY_FILES}"
_BATCH_ROWS = 32_768
_VERSION_FOLDER = re.compile(r"(?P<dataset>[^.]+)(?:\.v(?P<number>[0-9]+))?")


def field_id(field: pa.Field) -> int:
    """The Parquet field ID of a stored column."""
    return int(field.metadata[FIELD_ID])


def with_id(field: pa.Field, id: int) -> pa.Field:
    """A stored column under another field ID."""
    return field.with_metadata({**field.metadata, FIELD_ID: str(id)})


@dataclass(frozen=True)
class VersionFolder:
    """One folder of a table, whose files all have one schema."""

    folder: Path
    files: list[Path]
    example: Path | None = None
    """A file to take the schema from, if `files` are only some of the folder's."""
    new_ids: Mapping[int, int] | None = None
    """What its columns are known by in a table that several data folders make up."""

    def with_files(self, files: list[Path]) -> VersionFolder:
        """This version with only some of its files."""
        return replace(self, files=files, example=self.example or self.files[0])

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
                        yield reconciled(batch, old_names, wanted)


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
    except FileNotFoundError:
        if _has_been_merged(path):
            raise ThadamError(f"{path.parent} was compacted as it was read; try again") from None
        raise


def _has_been_merged(path: Path) -> bool:
    """Whether the rows of a file that is gone are in another now, and so must not be left out."""
    name = FILE_NAME.fullmatch(path.name)
    others = path.parent.glob(f"{name['stem']}-*_*.parquet") if name else ()
    return any(numbers_in(path.name).start in numbers_in(other.name) for other in others)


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


def find_tables(
    data_dir: Path, dataset: str = "", damaged: list[str] | None = None
) -> list[StoredTable]:
    """The tables that have files, or just those of one dataset.

    With `damaged`, each file that cannot be opened is left out, and gets a line there.
    """
    if not data_dir.is_dir():
        raise UsageError(f"{data_dir} is not a folder")
    check_utf8(data_dir)
    found: dict[tuple[str, str], dict[int, VersionFolder]] = {}
    folders = [dataset, f"{dataset}.v*"] if dataset else ["*"]
    patterns = [f"*/{folder}/{_DAY_FILES}" for folder in folders]
    for path in sorted(path for pattern in patterns for path in data_dir.glob(pattern)):
        folder = path.parents[1]
        sink = folder.parent.name
        match = _VERSION_FOLDER.fullmatch(folder.name)
        if match and sink not in RESERVED and _is_ours(path) and _is_sound(path, damaged):
            versions = found.setdefault((sink, match["dataset"]), {})
            number = int(match["number"] or 1)
            versions.setdefault(number, VersionFolder(folder, [])).files.append(path)
    tables = []
    for (sink, dataset), versions in found.items():
        oldest_first = [versions[number] for number in sorted(versions)]
        tables.append(StoredTable(sink, dataset, oldest_first))
    return tables


def _is_sound(path: Path, damaged: list[str] | None) -> bool:
    if damaged is not None:
        try:
            pq.read_metadata(path)
        except FileNotFoundError:
            pass
        except (pa.ArrowException, OSError) as error:
            damaged.append(f"{path} cannot be read: {error}")
            return False
    return True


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
