"""Reading one recording's part of a table, in batches that are large however small its files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from thadam_ros.model.arrays import concat_rows
from thadam_ros.source.source import Source
from thadam_ros.store.parquet_writer import EPOCH_DIGITS, numbers_in
from thadam_ros.store.reader import epoch_in_name, recording_of
from thadam_ros.store.tables import StoredTable, VersionFolder, open_file

_BATCH_ROWS = 65_536
_BATCH_BYTES = 16 * 2**20
_MAX_PARTS = 256


def split_by_recording(source: Source) -> dict[str, list[StoredTable]]:
    """Each selected recording's files, as tables of their own. One sink stands for the others."""
    by_epoch = Counter(info.name[-8:] for info in source.recordings)
    names = {
        info.epoch[:EPOCH_DIGITS]: info.name
        for info in source.recordings
        if by_epoch[info.name[-8:]] == 1 and not source.selection.limits_recordings
    }
    found: dict[str, list[StoredTable]] = {info.name: [] for info in source.recordings}
    for table in source.tables:
        files: dict[str, dict[int, list[Path]]] = {}
        for number, version in enumerate(table.versions):
            for path in version.files:
                with suppress(FileNotFoundError):
                    name = names.get(epoch_in_name(path) or "?") or _recording_in(path)
                    files.setdefault(name, {}).setdefault(number, []).append(path)
        for name in files.keys() & found.keys():
            versions = [
                v.with_files(files[name].get(number, [])) for number, v in enumerate(table.versions)
            ]
            found[name].append(replace(table, versions=versions))
    return found


def _recording_in(path: Path) -> str:
    return recording_of(open_file(path).metadata)


def large_batches(table: StoredTable, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """These columns of a table's rows, in the order written. Text may come as dictionaries."""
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
        if rows >= _BATCH_ROWS or size >= _BATCH_BYTES or len(parts) >= _MAX_PARTS:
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


def _read_as_they_are(version: VersionFolder, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    labels = [name for name in names if version.schema.field(name).type == pa.string()]
    for path in sorted(version.files, key=lambda path: numbers_in(path.name).start):
        with suppress(FileNotFoundError):  # A node may be making room as we read.
            file = open_file(path, read_dictionary=labels, pre_buffer=False)
            for group in range(file.num_row_groups):
                yield from file.read_row_group(group, names, use_threads=False).to_batches()
