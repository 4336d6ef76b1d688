"""Making a new catalog from the files' footers, when the old one is corrupt or gone."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import FIELD_ID, INDEX_FIELD_ID, Column, FieldType
from thadam_ros.model.counts import TableCounts
from thadam_ros.store.catalog import CATALOG, Catalog, CatalogDamagedError
from thadam_ros.store.folder import (
    LIVE_SETTINGS,
    STATE,
    check_catalog_exists,
    committed_files,
    lock_folder,
)
from thadam_ros.store.footers import FILE_NAME, numbers_in, read_entry, recording_in_name
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.options import Dialect
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.records import (
    REBUILT,
    Attachment,
    Changes,
    Checkpoint,
    FileEntry,
    FileState,
    LiveSettings,
    RecordingEntry,
    TableKey,
)
from thadam_ros.system import disk

_DRAFT = f"{STATE}/catalog.new"
_ENVELOPE_IDS = range(1, INDEX_FIELD_ID)
_COUNTS_LOST = (
    "the catalog was rebuilt from the files: it counts only the rows that were there, and open "
    "windows and what dedup, sample and on_change remembered are lost"
)


def rebuild_if_damaged(root: Path) -> list[str]:
    """Replace a catalog that cannot be used, and return a line for each thing that is lost."""
    try:
        check_catalog_exists(root)
        with Catalog(root, writable=False) as catalog:
            catalog.check()
        return []
    except CatalogDamagedError:
        (root / STATE).mkdir(exist_ok=True)
    with ExitStack() as cleanup:
        lock_folder(root, cleanup)
        changes = _changes_from_files(root)
        damaged = [file for file in changes.found_files if file.state is FileState.UNREADABLE]
        notes = [
            _COUNTS_LOST,
            *(f"{root / file.path} is damaged; move it away" for file in damaged),
        ]
        if any(not _is_live(changes, epoch) for epoch in changes.recordings):
            notes.append("bags that were converted here must be converted again with --overwrite")
        if not changes.live_settings and any(root.glob("wal/*.mcap")):
            notes.append(_set_wal_aside(root))
        _replace_catalog(root, changes)
    return notes


def _is_live(changes: Changes, epoch: str) -> bool:
    return changes.live_settings is not None and changes.live_settings.epoch == epoch


def _changes_from_files(root: Path) -> Changes:
    changes = Changes(live_settings=_saved_live_settings(root))
    live_epoch = changes.live_settings.epoch if changes.live_settings else ""
    versions: dict[str, dict[int, SchemaVersion]] = defaultdict(dict)
    for path, _ in sorted(committed_files(root)):
        name = FILE_NAME.fullmatch(path.name)
        assert name is not None
        # A name has only the start of its epoch, which is enough to know the bag again.
        epoch = live_epoch if live_epoch.startswith(name["epoch"]) else name["epoch"].ljust(32, "0")
        dataset, _, version = path.parents[1].name.partition(".v")
        key = TableKey(path.parents[2].name, dataset, epoch)
        file = read_entry(root, str(path.relative_to(root)), key)
        changes.found_files.append(file)
        earlier = changes.checkpoints.get(key, Checkpoint(key, REBUILT))
        changes.checkpoints[key] = _with_file(earlier, file, numbers_in(path.name)[-1])
        title = path.name[: name.start("epoch") - 1]
        changes.recordings.setdefault(epoch, RecordingEntry(epoch, title))
        number = int(version) if version.isdigit() else 1
        if file.rows and not file.is_quarantine and number not in versions[key.table]:
            versions[key.table][number] = _version_of(pq.read_schema(path))
    for attachment in _attachments_on_disk(root, changes.recordings, live_epoch):
        changes.attachments[attachment.path] = attachment
    for key in changes.checkpoints:
        found = versions[key.table]
        unknown = SchemaVersion((), Dialect())
        changes.schemas[key.table] = [
            found.get(n + 1, unknown) for n in range(max(found, default=0))
        ]
    return changes


def _attachments_on_disk(
    root: Path, epochs: Iterable[str], live_epoch: str
) -> Iterator[Attachment]:
    """The files of tags, and the incidents. Each names its recording by the start of its epoch."""
    folder = FolderReader(root)
    by_key = {RecordingId("", bytes.fromhex(epoch)).key: epoch for epoch in (*epochs, live_epoch)}
    for path in folder.tag_files():
        if id := recording_in_name(path):
            yield Attachment(
                str(path.relative_to(root)), by_key.get(id.key, ""), path.stat().st_size
            )
    for path, incident in folder.incidents([]).items():
        epoch = by_key.get(RecordingId.named(incident.recording).key, "")
        size = disk.bytes_under(path, "")
        yield Attachment(str(path.relative_to(root)), epoch, size, incident.key)


def _saved_live_settings(root: Path) -> LiveSettings | None:
    with suppress(OSError, ValueError, TypeError):
        return LiveSettings(**json.loads((root / LIVE_SETTINGS).read_bytes()))
    return None


def _with_file(checkpoint: Checkpoint, file: FileEntry, number: int) -> Checkpoint:
    rows = file.rows
    if file.is_quarantine:
        counts = checkpoint.counts + TableCounts(matched=rows, rejected=rows)
        counts.quarantine_files = max(counts.quarantine_files, number + 1)
        # Rejects are committed before the rows around them, so they prove nothing about those.
        return replace(checkpoint, counts=counts)
    counts = checkpoint.counts + TableCounts(matched=rows, accepted=rows, rows=rows, written=rows)
    counts.files = max(counts.files, number + 1)
    cursor = max(checkpoint.cursor, file.last_position) if rows else checkpoint.cursor
    return replace(checkpoint, cursor=cursor, counts=counts)


def _version_of(schema: pa.Schema) -> SchemaVersion:
    is_portable = schema.field(0).type.unit == "us"
    columns = []
    for field in schema:
        id = int(field.metadata[FIELD_ID])
        if id not in _ENVELOPE_IDS:
            unit = field.metadata.get(b"unit")
            columns.append(Column(id, field.name, FieldType.of(field.type), unit and unit.decode()))
    return SchemaVersion(tuple(columns), Dialect(is_portable, is_portable, is_portable))


def _set_wal_aside(root: Path) -> str:
    aside = root / "wal" / f"unclaimed-{int(time.time())}"
    aside.mkdir()
    for path in root.glob("wal/*.mcap"):
        path.rename(aside / path.name)
    return (
        f"the settings of live capture are lost, so the WAL was moved to {aside}; it may hold "
        "messages that no table has, and `thadam convert` reads it into another folder"
    )


def _replace_catalog(root: Path, changes: Changes) -> None:
    """The old catalog is kept under another name, and the new one takes its place whole."""
    for suffix in ("", "-journal"):
        disk.discard(root / f"{_DRAFT}{suffix}")
    with disk.replacing(root / CATALOG, root / _DRAFT):
        with Catalog(root, writable=True, name=_DRAFT) as catalog:
            catalog.write(changes, {})
        disk.discard(root / f"{_DRAFT}-journal")
        if (root / CATALOG).exists():
            disk.link_or_copy(root / CATALOG, root / f"{CATALOG}.damaged-{int(time.time())}")
        disk.discard(root / f"{CATALOG}-journal")
