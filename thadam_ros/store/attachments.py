"""What a recording has beside its tables: tags, and what each incident says of itself.

The `tags` table has a row for each change of a tag, in small files that are never rewritten. An
incident's facts are kept in its bag, so a copy has them too.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, TypeAdapter

from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.folder import STAGING, Folder
from thadam_ros.store.footers import file_name, numbers_in
from thadam_ros.store.records import FACTS_FILE, TAGS, Attachment, Changes
from thadam_ros.store.tree import FileTree
from thadam_ros.system import disk

TAG_SCHEMA = pa.schema(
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


def next_tag_file(folder: Folder, epoch: str) -> int:
    """The number that a recording's next file of tags gets."""
    known = [*folder.catalog.attachments_of(epoch), *folder.pending_attachments()]
    numbers = [numbers_in(Path(own.path).name).stop for own in known if own.epoch == epoch]
    return max(numbers, default=0)


def stage_tags(folder: Folder, recording: RecordingId, changes: Sequence[TagChange]) -> None:
    """Have the folder's next commit add these rows."""
    epoch = recording.epoch.hex()
    columns = [*zip(*changes, strict=True), [recording.name] * len(changes)]
    staged = f"{STAGING}/{uuid.uuid4().hex}.staged"
    path = folder.root / staged
    try:
        pq.write_table(pa.table(columns, schema=TAG_SCHEMA), path)
        if not folder.is_scratch:
            disk.sync(path)
    except OSError:
        disk.discard(path)
        raise
    final = f"{TAGS}/{file_name(recording, next_tag_file(folder, epoch))}"
    folder.add(Changes(attachments={staged: Attachment(final, epoch, path.stat().st_size)}))


def read_tags(tree: FileTree, paths: Iterable[Path]) -> pa.Table:
    """The rows of these files. Raises ThadamError if one is damaged."""
    parts = [TAG_SCHEMA.empty_table()]
    for path in paths:
        try:
            parts.append(tree.open(path).read().cast(TAG_SCHEMA))
        except (pa.ArrowException, ValueError) as error:
            raise ThadamError(f"{path} cannot be read: {error}") from error
    return pa.concat_tables(parts)


def changes_in(rows: pa.Table) -> list[TagChange]:
    """The changes that rows of the table stand for."""
    columns = [rows["key"], rows["value"], rows["_log_time"].cast(pa.int64()), rows["_position"]]
    return [TagChange(*row) for row in zip(*(c.to_pylist() for c in columns), strict=True)]


@dataclass(frozen=True)
class Incident:
    """One incident. Its times are log times in nanoseconds, and its window includes both ends."""

    trigger: str
    fired: int
    start: int
    end: int
    complete: bool
    """Whether all of its window is known to be in it."""
    recording: Annotated[str, Field(pattern=r"-([0-9a-f]{2})+$")]
    key: str
    """A hash of what it was cut for."""
    tags: dict[str, str] | None = None
    """Those that were in force at its end. Releases up to 0.2 did not record them."""
    released: int | None = None
    """If it is an episode, when its condition ceased to hold."""

    @classmethod
    def decode(cls, content: bytes) -> Incident:
        """The one that a `FACTS_FILE` describes. Raises ValueError."""
        return _adapter().validate_json(content)

    def encode(self) -> bytes:
        """The content of its `FACTS_FILE`."""
        return json.dumps(asdict(self), indent=2).encode()


@cache
def _adapter() -> TypeAdapter[Incident]:
    return TypeAdapter(Incident)


def incident_at(bag: Path | None) -> Incident | None:
    """What a bag, or one split of it, says of itself if it is an incident. Raises ThadamError."""
    if bag is None or not (path := (bag if bag.is_dir() else bag.parent) / FACTS_FILE).exists():
        return None
    try:
        return Incident.decode(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ThadamError(f"{path} cannot be read") from error
