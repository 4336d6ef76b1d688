"""Merging finished Parquet files into one, with their rows, schema and lineage unchanged."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.errors import ThadamError
from thadam_ros.store.parquet_writer import (
    DROPS_ROWS_KEY,
    FILE_NAME,
    RANGE_KEY,
    OpenFile,
    numbers_in,
)
from thadam_ros.store.records import FileEntry


def footer_of(path: Path) -> dict[str, str]:
    """Our own keys in a file's footer."""
    pairs = (pq.read_metadata(path).metadata or {}).items()
    return {key.decode(): value.decode() for key, value in pairs if key.startswith(b"thadam.")}


def lineage_of(footer: dict[str, str]) -> tuple[object, ...]:
    """What must be equal in files that are merged: the recording, the schema and the settings."""
    others = {key: value for key, value in footer.items() if key not in (RANGE_KEY, DROPS_ROWS_KEY)}
    return footer[RANGE_KEY].rpartition(":")[0], *sorted(others.items())


def merged_entry(files: Sequence[FileEntry]) -> FileEntry:
    """The entry of the file that these make, less its size. It is as young as the youngest."""
    day, _, name = files[0].path.rpartition("/")
    first = FILE_NAME.fullmatch(name)
    assert first is not None
    last = numbers_in(Path(files[-1].path).name)[-1]
    return replace(
        files[0],
        path=f"{day}/{first['stem']}-{first['number']}_{last:06d}.parquet",
        rows=sum(file.rows for file in files),
        start=min(file.start for file in files),
        end=max(file.end for file in files),
        first_position=min(file.first_position for file in files),
        last_position=max(file.last_position for file in files),
        parts=sum(file.parts for file in files),
        age=min(file.age for file in files),
    )


def merge_files(
    sources: Sequence[Path],
    target: Path,
    entry: FileEntry,
    group_bytes: int,
    check: Callable[[], None],
) -> FileEntry:
    """Write the rows of `sources` in turn, and return `entry` with the new file's size.

    `check` is called between row groups, and raises if the work must stop.
    """
    largest = pq.ParquetFile(max(sources, key=lambda path: path.stat().st_size))
    schema = largest.schema_arrow.remove_metadata()
    footer = footer_of(sources[0]) | footer_of(sources[-1])
    recording = footer[RANGE_KEY].rpartition(":")[0]
    footer[RANGE_KEY] = f"{recording}:{entry.first_position}-{entry.last_position}"
    file = OpenFile(target, 0, schema, _options_like(largest.metadata.row_group(0)))
    try:
        for group in _row_groups(sources, group_bytes):
            check()
            file.write(group)
        if file.rows != entry.rows:
            raise ThadamError(f"its files have {file.rows:,} rows, and {entry.rows:,} were written")
        file.close(schema, footer)
    except BaseException:
        file.abandon()
        raise
    return replace(entry, size=file.size)


def _row_groups(sources: Sequence[Path], group_bytes: int) -> Iterator[pa.Table]:
    parts: list[pa.Table] = []
    size = 0
    for path in sources:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            for number in range(file.num_row_groups):
                part = file.read_row_group(number, use_threads=False)
                if parts and size + part.nbytes > group_bytes:
                    yield pa.concat_tables(parts)
                    parts = []
                    size = 0
                parts.append(part.replace_schema_metadata())
                size += part.nbytes
    yield pa.concat_tables(parts)


def _options_like(group: pq.RowGroupMetaData) -> dict[str, Any]:
    """The writer's options that give each column the dictionary and the codec that it had."""
    columns = {group.column(i).path_in_schema: group.column(i) for i in range(group.num_columns)}
    codecs = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}
    return {
        "use_dictionary": [path for path, column in columns.items() if column.has_dictionary_page],
        "write_statistics": [path for path, column in columns.items() if column.is_stats_set],
        "compression": {
            path: codecs.get(c.compression, c.compression) for path, c in columns.items()
        },
    }
