"""Finding a data folder's tables, and uniting their schema versions by field ID.

Only the Parquet files are consulted, so this works on a copy that has no catalog.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.store.folder import RESERVED
from thadam_ros.store.layout import FIELD_ID
from thadam_ros.version import PARQUET_FORMAT

if TYPE_CHECKING:
    import pyarrow.dataset as ds

_BATCH_ROWS = 32_768


def field_id(field: pa.Field) -> int:
    return int(field.metadata[FIELD_ID])


@dataclass(frozen=True)
class Version:
    """One folder, whose files all have one schema."""

    folder: Path
    files: list[Path]

    @property
    def schema(self) -> pa.Schema:
        schema = open_file(self.files[0]).schema_arrow
        mark = (schema.metadata or {}).get(b"thadam.format_version", b"")
        if not mark.isdigit():
            raise ThadamError(f"{self.files[0]} was not written by thadam_ros; move it elsewhere")
        if int(mark) > PARQUET_FORMAT:
            raise UsageError(f"{self.files[0]} is from a newer release; upgrade thadam_ros")
        return schema.remove_metadata()


@dataclass(frozen=True)
class StoredTable:
    sink: str
    dataset: str
    versions: list[Version]

    @property
    def name(self) -> str:
        return f"{self.sink}/{self.dataset}"

    @property
    def schema(self) -> pa.Schema:
        return self.versions[-1].schema

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of the newest schema, from every version in turn, a little at a time."""
        schema = self.schema
        wanted = pa.schema([schema.field(name) for name in names])
        for version in self.versions:
            sources = _sources(version.schema, wanted)
            columns = [name for name in sources if name]
            for path in version.files:
                for batch in open_file(path).iter_batches(_BATCH_ROWS, columns=columns):
                    yield _reconciled(batch, sources, wanted)


def open_file(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path)
    except pa.ArrowException as error:
        raise ThadamError(f"{path} cannot be read: {error}") from error


def _sources(old: pa.Schema, new: pa.Schema) -> list[str | None]:
    """For each new column, its name in the old schema."""
    names = {field_id(field): field.name for field in old}
    return [names.get(field_id(field)) for field in new]


def _reconciled(
    batch: pa.RecordBatch, sources: list[str | None], schema: pa.Schema
) -> pa.RecordBatch:
    arrays = [
        batch[name].cast(field.type, safe=False) if name else pa.nulls(len(batch), field.type)
        for name, field in zip(sources, schema, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def find_tables(data_dir: Path) -> list[StoredTable]:
    """The tables that have files."""
    if not data_dir.is_dir():
        raise UsageError(f"{data_dir} is not a folder")
    found: dict[tuple[str, str], dict[int, Version]] = {}
    for path in sorted(data_dir.glob(f"*/*/{PARTITION}=*/[!._]*.parquet")):
        folder = path.parents[1]
        match = re.fullmatch(r"([^.]+)(?:\.v([0-9]+))?", folder.name)
        if match and folder.parent.name not in RESERVED:
            versions = found.setdefault((folder.parent.name, match[1]), {})
            versions.setdefault(int(match[2] or 1), Version(folder, [])).files.append(path)
    return [StoredTable(*key, [v[n] for n in sorted(v)]) for key, v in found.items()]


def find_table(tables: Sequence[StoredTable], name: str) -> StoredTable:
    """By dataset id, by `sink/dataset`, or by the topic that a generated id comes from."""
    spellings = (name, name.strip("/").replace("/", "_"))
    for wanted in spellings:
        found = [table for table in tables if wanted in (table.dataset, table.name)]
        if len(found) > 1:
            raise UsageError(
                f"several sinks have {wanted}; write {found[0].name} or {found[1].name}"
            )
        if found:
            return found[0]
    if not tables:
        raise UsageError("there are no tables in that folder; give the data folder, above parquet/")
    raise UsageError(
        f"there is no dataset {name!r} with rows; {suggest(name, (t.dataset for t in tables))}"
    )


def open_dataset(data_dir: str | os.PathLike[str], dataset: str) -> ds.Dataset:
    """A dataset's finished files, with older schema versions given the newest one's columns.

    Arrow can add, drop and widen columns as it scans, but not rename them, so a version from
    before a rename is held in memory.
    """
    import pyarrow.dataset as ds

    table = find_table(find_tables(Path(data_dir)), dataset)
    newest, day = table.schema, pa.field(PARTITION, pa.string())
    partitioning = ds.partitioning(pa.schema([day]), flavor="hive")
    parts = []
    for version in table.versions:
        old, files = version.schema, [str(path) for path in version.files]
        sources = _sources(old, newest)
        same_names = all(
            s == f.name if s else f.name not in old.names
            for s, f in zip(sources, newest, strict=True)
        )
        lazy = same_names and old.field(0).type == newest.field(0).type
        part = ds.dataset(
            files,
            (newest if lazy else old).append(day),
            "parquet",
            partitioning=partitioning,
            partition_base_dir=str(version.folder),
        )
        if not lazy:
            whole = newest.append(day)
            batches = [_reconciled(b, [*sources, PARTITION], whole) for b in part.to_batches()]
            part = ds.InMemoryDataset(batches, whole)
        parts.append(part)
    return parts[0] if len(parts) == 1 else ds.dataset(parts)
