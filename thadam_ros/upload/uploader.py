"""Working through what waits for one URL."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from thadam_ros.model.errors import UsageError
from thadam_ros.store.incidents import FACTS_FILE
from thadam_ros.store.outbox import Backlog
from thadam_ros.store.records import UploadState
from thadam_ros.store.stock import Stock
from thadam_ros.upload.destinations import destination_of
from thadam_ros.upload.earlier import EarlierUploads
from thadam_ros.upload.options import UploadOptions

log = logging.getLogger(__name__)

_FILES_PER_STEP = 32
_STEP_SECONDS = 2.0
"""After this long it looks again at what is most urgent."""
_LAST_IN_A_BAG = ("metadata.yaml", FACTS_FILE)


def check_not_inside(options: UploadOptions, root: Path) -> None:
    """Refuse to upload a data folder into itself, where each file would seem to be sent."""
    scheme, _, path = options.url.partition("://")
    if scheme == "file" and Path(path).resolve().is_relative_to(root.resolve()):
        raise UsageError(f"{options.url} is in the data folder; upload to a folder outside it")


class Uploader:
    """Sends the files of `areas`, each area before the next and oldest first.

    A file is recorded as tried before it is sent, and as sent afterwards. So after a crash it is
    either found there whole or sent again, and compaction has left it alone meanwhile.
    """

    def __init__(
        self, stock: Stock, options: UploadOptions, areas: Sequence[str], stop: threading.Event
    ) -> None:
        self.options = options
        self.sent = Backlog()
        """The files and the bytes that this object has sent."""
        self.problems: dict[str, str] = {}
        """Why some files cannot be sent, by their paths."""
        self._folder = stock.folder
        self._outbox = stock.outbox
        self._url = options.target
        self._areas = areas
        self._stop = stop
        self._destination = destination_of(options)
        self._earlier = EarlierUploads(self._destination.names_in)
        self._is_prepared = False

    def close(self) -> None:
        """Give up the file in hand. Any thread may call it."""
        self._destination.close()

    def backlog(self) -> Backlog:
        """What is still to be sent. Hold the folder's lock."""
        return self._outbox.backlog(self._url, self._areas)

    def prepare(self) -> None:
        """Have the catalog keep track of this URL, if it does not. Hold the folder's lock."""
        if not self._is_prepared:
            self._outbox.register(self._url, self._areas)
            self._outbox.retry_stuck(self._url)
            self._is_prepared = True

    def step(self) -> bool:
        """Send the next few files, and say whether there were any. Raises SendError."""
        paths = self._claim()
        deadline = time.monotonic() + _STEP_SECONDS
        states = {}
        try:
            for path in paths:
                states[path] = self._send(path)
                if time.monotonic() > deadline or self._stop.is_set():
                    break
        finally:
            with self._folder.lock:
                if not self._stop.is_set():
                    self._outbox.mark(self._url, states)
        return bool(paths)

    def _claim(self) -> list[str]:
        with self._folder.lock:
            if self._stop.is_set() or self._folder.has_pending_moves:
                return []
            self.prepare()
            for area in self._areas:
                if paths := self._outbox.oldest(self._url, area, _FILES_PER_STEP):
                    self._outbox.mark(self._url, dict.fromkeys(paths, UploadState.TRIED))
                    return paths
        return []

    def _send(self, path: str) -> UploadState:
        root = self._folder.root
        for name in _files_of(root, path):
            if not os.access(root / name, os.R_OK):
                return self._give_up(path, "is gone or unreadable, and cannot be uploaded")
            size = (root / name).stat().st_size
            if self._earlier.overlaps(name):
                what = f"has rows that are at {self.options.url} already, under another name"
                return self._give_up(path, f"{what} [upload.conflict]")
            outcome = self._destination.send(root / name, name)
            if outcome == "conflict":
                what = f"is at {self.options.url} already with other content, which is not replaced"
                return self._give_up(path, f"{what} [upload.conflict]")
            if outcome == "sent":
                self.sent = Backlog(self.sent.files + 1, self.sent.size + size)
        return UploadState.SENT

    def _give_up(self, path: str, why: str) -> UploadState:
        with self._folder.lock:
            # If it is no longer listed, it was deleted for room, and counted then.
            if not self._stop.is_set() and self._url in self._outbox.states(path):
                self.problems[path] = f"{path} {why}"
                log.warning("%s", self.problems[path])
        return UploadState.STUCK


def _files_of(root: Path, path: str) -> list[str]:
    """A file itself, or an incident's files. Those that make it a bag go last."""
    inner = [file for file in (root / path).rglob("*") if file.is_file()]
    inner.sort(key=lambda file: (file.name in _LAST_IN_A_BAG, file.name == FACTS_FILE, file))
    return [str(file.relative_to(root)) for file in inner] or [path]
