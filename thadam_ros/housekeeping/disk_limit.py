"""Applying `on_full: drop_oldest` when the disk fills before a sink does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from thadam_ros.housekeeping import expiry
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.warnings import Warnings
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.records import INCIDENTS
from thadam_ros.system import disk
from thadam_ros.system.disk import Room

_MAX_HEADROOM = 64 * 2**20
_SMALL_SHARE = 8
"""Neither the headroom nor the WAL may take more than this small a part of what the node has."""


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
        excess -= expiry.drop_oldest(self._inventory, self._sinks, excess) if excess > 0 else 0
        excess -= self._drop_incidents(excess)
        usage = sum(self._inventory.listed_bytes(sink.id) for sink in self._sinks)
        room.overdraft = usage + self._incident_bytes() if excess <= 0 else 0

    def _incident_bytes(self) -> int:
        return sum(own.size for own in self._inventory.folder.catalog.attachments(INCIDENTS))

    def _drop_incidents(self, wanted: int) -> int:
        """They go only once they take half of the room, or the tables have nothing left to give."""
        if wanted <= 0:
            return 0
        return expiry.limit_incidents(self._inventory, self._incident_bytes() - wanted)
