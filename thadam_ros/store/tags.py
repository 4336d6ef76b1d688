"""The `tags` table: a row for each change of a tag, in small files that are never rewritten."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.store.parquet_writer import file_name, numbers_in
from thadam_ros.store.records import TAGS, Attachment
from thadam_ros.system import disk

SCHEMA = pa.schema(
    [
        ("key", pa.string()),
        ("value", pa.string()),
        ("_log_time", TIMESTAMP),
        ("_position", pa.int64()),
        ("_recording", pa.string()),
    ]
)


class TagChange(NamedTuple):
    """A tag gets a value from this message on. An empty one ends it."""

    key: str
    value: str
    log_time: int
    position: int


def stage_tags(folder: DataFolder, recording: RecordingId, changes: Sequence[TagChange]) -> None:
    """Have the folder's next commit add these rows."""
    epoch = recording.epoch.hex()
    known = [*folder.catalog.attachments_of(epoch), *folder.pending.attachments.values()]
    numbers = [numbers_in(Path(own.path).name).stop for own in known if own.epoch == epoch]
    columns = [*zip(*changes, strict=True), [recording.name] * len(changes)]
    staged = f"{STAGING}/{uuid.uuid4().hex}.staged"
    path = folder.root / staged
    try:
        pq.write_table(pa.table(columns, schema=SCHEMA), path)
        disk.sync(path)
    except OSError:
        disk.discard(path)
        raise
    final = f"{TAGS}/{file_name(recording, max(numbers, default=0))}"
    folder.pending.attachments[staged] = Attachment(final, epoch, path.stat().st_size)


def tag_files(root: Path) -> list[Path]:
    """A folder's files of tags, with each recording's in the order written."""
    paths = root.glob(f"{TAGS}/[!._]*.parquet")
    return sorted(paths, key=lambda path: (numbers_in(path.name).start, path.name))


def read_tags(paths: Iterable[Path]) -> pa.Table:
    """The rows of these files. Raises ThadamError if one is damaged."""
    parts = [SCHEMA.empty_table()]
    for path in paths:
        try:
            parts.append(pq.ParquetFile(path).read().cast(SCHEMA))
        except (pa.ArrowException, ValueError) as error:
            raise ThadamError(f"{path} cannot be read: {error}") from error
    return pa.concat_tables(parts)


def changes_in(rows: pa.Table) -> list[TagChange]:
    """The changes that rows of the table stand for."""
    columns = [rows["key"], rows["value"], rows["_log_time"].cast(pa.int64()), rows["_position"]]
    return [TagChange(*row) for row in zip(*(c.to_pylist() for c in columns), strict=True)]
