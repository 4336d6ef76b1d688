"""Keeping the manifests at a URL in step with the files that are sent there.

A reader passes over the files that a manifest does not count. So one is put there before its
recording's first file, and is then replaced only once the files that it counts have arrived.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Collection

from thadam_ros.store.inventory import Inventory
from thadam_ros.store.manifest import Manifest, manifests_of
from thadam_ros.store.records import MANIFESTS
from thadam_ros.upload.destinations import Destination

_PATIENCE_SECONDS = 60
"""An upload that never catches up says this often how far it has got."""


class Manifests:
    """Those of one URL. Its methods raise SendError, and can then be called again."""

    def __init__(
        self, inventory: Inventory, url: str, destination: Destination, stop: threading.Event
    ) -> None:
        self._in_conflict: set[str] = set()
        self._inventory = inventory
        self._url = url
        self._destination = destination
        self._stop = stop
        self._sizes: dict[str, int | None] | None = None
        self._begun: set[str] = set()
        self._due: set[str] = set()
        self._caught_up_at = time.monotonic()

    def forget(self) -> None:
        """Look at what the URL has again."""
        self._sizes = None
        self._begun.clear()

    def note_conflict(self, epoch: str) -> None:
        """Learn that the URL has other files of a recording. A bag's manifest stays with those."""
        self._in_conflict.add(epoch)

    def before(self, epochs: Collection[str]) -> None:
        """Call before files of these recordings are sent, and with none when nothing waits."""
        if self._sizes is None:
            self._look()
        is_caught_up = not epochs
        is_overdue = time.monotonic() - self._caught_up_at > _PATIENCE_SECONDS
        is_new = not self._begun.issuperset(epochs)
        self._due.update(epochs)
        for manifest in self._made(self._due) if is_caught_up or is_overdue or is_new else ():
            if is_caught_up or (is_overdue and manifest.is_live) or self._size_of(manifest) is None:
                self._put(manifest)
        self._begun.update(epochs)
        if is_caught_up:
            self._due.clear()
        if is_caught_up or is_overdue:
            self._caught_up_at = time.monotonic()

    def _look(self) -> None:
        """A node may have ended between a file and its manifest, or have had no file to send."""
        listed = self._destination.sizes_in(MANIFESTS)
        self._sizes = {f"{MANIFESTS}/{name}": size for name, size in listed.items()}
        for manifest in self._made(None):
            if manifest.node_runs or self._size_of(manifest) != len(manifest.encode()):
                self._due.add(manifest.recording.epoch)

    def _made(self, epochs: Collection[str] | None) -> list[Manifest]:
        inventory = self._inventory
        with inventory.folder.lock:
            if self._stop.is_set() or epochs == set():
                return []
            unsent = inventory.outbox.unsent_tables(self._url)
            return list(manifests_of(inventory.folder.catalog, epochs, self._goes_there, unsent))

    def _goes_there(self, area: str) -> bool:
        return self._url in self._inventory.outbox.urls_of(area)

    def _size_of(self, manifest: Manifest) -> int | None:
        return (self._sizes or {}).get(manifest.path)

    def _put(self, manifest: Manifest) -> None:
        entry = manifest.recording
        if not (entry.path and entry.epoch in self._in_conflict) and self._sizes is not None:
            text = manifest.encode()
            self._destination.replace(manifest.path, text)
            self._sizes[manifest.path] = len(text)
