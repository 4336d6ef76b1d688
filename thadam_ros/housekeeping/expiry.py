"""Deleting finished files and incidents: for their age, once sent, or for room."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from thadam_ros.model.options import format_size
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.records import (
    INCIDENTS,
    QUARANTINE,
    Attachment,
    Changes,
    FileEntry,
    FileState,
)

log = logging.getLogger(__name__)

FILES_PER_COMMIT = 2000


def expire_old(inventory: Inventory, sink: str, keep_for: int) -> int:
    """Delete some of a sink's files and rejects that are this old, and return how many."""
    rejects = (f for f in inventory.oldest_first(QUARANTINE, keep_for) if f.key.sink == sink)
    if inventory.targets.get(sink):
        return _delete(inventory, chain(inventory.sent_files(sink, keep_for), rejects))
    old = (file for file in inventory.oldest_first(sink, keep_for) if not inventory.is_kept(file))
    return _delete(inventory, chain(old, rejects))


def expire_sent(inventory: Inventory, sink: str, keep_for: int) -> int:
    """Delete some of a sink's files that are this old and uploaded, and return how many."""
    return _delete(inventory, inventory.sent_files(sink, keep_for))


def _delete(inventory: Inventory, files: Iterable[FileEntry]) -> int:
    changes = Changes()
    changes.expire([file.path for file in islice(files, FILES_PER_COMMIT)])
    if changes:
        inventory.folder.commit_apart(changes)
    return len(changes.deleted_files)


def free_room(inventory: Inventory, sinks: Sequence[str], wanted: int) -> None:
    """Delete the oldest of what has been uploaded, until `wanted` bytes are freed."""
    changes = Changes()
    freed = 0
    for file in islice(_sent(inventory, sinks), FILES_PER_COMMIT):
        if freed >= wanted:
            break
        changes.expire([file.path])
        freed += file.size
    if changes:
        inventory.folder.commit_apart(changes)
        log.info("the disk is nearly full: %s that was uploaded is deleted", format_size(freed))


def _sent(inventory: Inventory, sinks: Sequence[str]) -> Iterator[FileEntry | Attachment]:
    for sink in sinks:
        yield from (file for file in inventory.sent_files(sink) if file.state is not FileState.GONE)
    yield from filter(inventory.is_sent, inventory.folder.catalog.attachments(INCIDENTS)[:-1])


def drop_oldest(inventory: Inventory, sinks: Sequence[SinkOptions], wanted: int) -> int:
    """Free `wanted` bytes if these sinks can spare them, the largest first. Returns how many."""
    usage = {sink.id: inventory.listed_bytes(sink.id) for sink in sinks}
    largest_first = sorted(sinks, key=lambda sink: -usage[sink.id])
    chosen: dict[str, FileEntry] = {}
    freed = 0
    for file in chain.from_iterable(inventory.expendable(s, usage[s.id]) for s in largest_first):
        if freed >= wanted:
            break
        freed += 0 if file.path in chosen else file.size
        chosen[file.path] = file
    changes = Changes(deleted_unsent=sum(map(inventory.is_waiting, chosen.values())))
    changes.expire(list(chosen))
    if changes:
        inventory.folder.commit_apart(changes)
        log.info("the disk is full: the %d oldest files were deleted", len(chosen))
    if changes.deleted_unsent:
        log.warning("%d of them had not been uploaded [upload.dropped]", changes.deleted_unsent)
    return freed


def limit_incidents(inventory: Inventory, max_disk: int) -> int:
    """Past `max_disk`, delete the oldest incidents: sent ones first, and never the newest.

    Returns the bytes that were freed.
    """
    folder = inventory.folder
    listed = folder.catalog.attachments(INCIDENTS)
    if sum(incident.size for incident in listed) <= max_disk:
        return 0
    listed = [incident for incident in listed if incident.path not in folder.stuck]
    present = [incident for incident in listed if (folder.root / incident.path).exists()]
    changes = Changes(deleted_files=[own.path for own in set(listed) - set(present)])
    excess = sum(incident.size for incident in present) - max_disk
    notes = []
    freed = 0
    for incident in sorted(present[:-1], key=inventory.is_waiting):
        if freed >= excess:
            break
        freed += incident.size
        changes.deleted_files.append(incident.path)
        is_unsent = inventory.is_waiting(incident)
        changes.deleted_unsent += is_unsent
        notes.append((incident.path, ", and had not been uploaded [upload.dropped]" * is_unsent))
    if changes:
        folder.commit_apart(changes)
    for path, remark in notes:
        log.warning(
            "incidents are at their max_disk or fill the disk, so %s was deleted%s", path, remark
        )
    return freed
