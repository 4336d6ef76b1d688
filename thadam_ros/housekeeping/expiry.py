"""Deleting finished files and incidents: for their age, once sent, or when a sink or disk fills."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from thadam_ros.config.triggers import USUAL_INCIDENT_BYTES
from thadam_ros.model.errors import ThadamError, Warnings
from thadam_ros.model.options import format_size
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.records import (
    EPISODE_KEY,
    INCIDENTS,
    QUARANTINE,
    Attachment,
    Changes,
    FileEntry,
    FileState,
)
from thadam_ros.system import disk
from thadam_ros.system.disk import Room

log = logging.getLogger(__name__)

FILES_PER_COMMIT = 2000
_MAX_HEADROOM = 64 * 2**20
_SMALL_SHARE = 8
"""Neither the headroom nor the WAL may take more than this small a part of what the node has."""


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


def limit_incidents(inventory: Inventory, max_disk: int | None) -> int:
    """Past `max_disk`, delete the oldest incidents: sent ones first, and never the newest.

    With no `max_disk`, episodes are left alone. Returns the bytes that were freed.
    """
    folder = inventory.folder
    listed = folder.catalog.attachments(INCIDENTS)
    if max_disk is None:
        max_disk = USUAL_INCIDENT_BYTES
        listed = [incident for incident in listed if not incident.key.startswith(EPISODE_KEY)]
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


class DiskLimit:
    """Deletes old files as the node writes new bytes, once the disk is at its `min_free_disk`.

    If another program has filled the disk, the node keeps the size that it had, and gives up
    nothing for that program's sake. `log_bytes` gives the size of the WAL and the ring.
    """

    def __init__(self, inventory: Inventory, room: Room, log_bytes: Callable[[], int]) -> None:
        self.is_reached = False
        """Whether new bytes cost old files."""
        self.wal_share = math.inf
        """How much the WAL should take in before its tables are committed."""
        self._warn = Warnings()
        self._inventory = inventory
        self._room = room
        self._log_bytes = log_bytes
        self._sinks: Sequence[SinkOptions] = ()
        self._held: int | None = None
        """What the node took up when the disk last had room."""

    def adopt(self, sinks: Sequence[SinkOptions]) -> None:
        """Delete from those of these sinks that allow it."""
        self._sinks = [sink for sink in sinks if sink.config.on_full == "drop_oldest"]
        self._held = None
        self.is_reached = False
        self.wal_share = math.inf
        self._room.overdraft = 0
        self._room.headroom = 0

    def make_room(self, coming: int = 0) -> None:
        """Repay what has been written, and be sure that the disk can hold `coming` bytes more."""
        try:
            if self._sinks:
                self._repay(coming)
        except (OSError, ThadamError) as error:
            self._warn(f"old files cannot be deleted for now: {error}")

    def _repay(self, coming: int) -> None:
        room = self._room
        used = self._inventory.total_bytes() + self._log_bytes()
        free = disk.free_bytes(self._inventory.folder.root)
        share = (used + max(free - room.min_free, 0)) // _SMALL_SHARE
        self.wal_share = share
        room.headroom = min(share, _MAX_HEADROOM)
        self.is_reached = free < room.min_free + 2 * room.headroom
        needed = room.headroom + coming
        if self._held is None or free >= room.min_free + room.headroom:
            self._held = used
        own_excess = min(used - self._held, room.min_free + needed - free)
        # On a disk that is wholly full the node cannot write first and repay afterwards.
        lacking = min(used - self._held + needed, needed - free)
        excess = max(own_excess, lacking)
        excess -= self._drop_incidents(min(excess, self._incident_bytes() - used // 2))
        excess -= drop_oldest(self._inventory, self._sinks, excess) if excess > 0 else 0
        excess -= self._drop_incidents(excess)
        usage = sum(self._inventory.listed_bytes(sink.id) for sink in self._sinks)
        room.overdraft = usage + self._incident_bytes() if excess <= 0 else 0

    def _incident_bytes(self) -> int:
        return sum(own.size for own in self._inventory.folder.catalog.attachments(INCIDENTS))

    def _drop_incidents(self, wanted: int) -> int:
        """They go only once they take half of the room, or the tables have nothing left to give."""
        if wanted <= 0:
            return 0
        return limit_incidents(self._inventory, self._incident_bytes() - wanted)
