"""Working through what waits for one URL, and noticing rows that it has under another name.

A table numbers its files for each recording, across its schema versions. `--overwrite` begins those
numbers again, and compaction names one file after several. So two files with one number hold the
same messages, and a reader of both would count them twice.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, starmap
from pathlib import Path, PurePosixPath

from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import UsageError
from thadam_ros.store.footers import FILE_NAME, damage_of, numbers_in, share_a_number
from thadam_ros.store.inventory import Backlog, Inventory
from thadam_ros.store.records import FACTS_FILE, MANIFESTS, UploadState
from thadam_ros.upload.destinations import SendError, destination_of
from thadam_ros.upload.manifests import Manifests
from thadam_ros.upload.options import UploadOptions

log = logging.getLogger(__name__)

_FILES_PER_STEP = 32
_STEP_SECONDS = 2.0
"""After this long it looks again at what is most urgent."""
_LAST_IN_A_BAG = ("metadata.yaml", FACTS_FILE)
_TRIES = 3
"""After this many failures, while the store answers otherwise, a file waits behind the others."""
_MAX_SET_ASIDE_IN_A_ROW = 3
"""More failing files than this are more likely the fault of the store, or of the keys."""
_FIRST_RETRY_SECONDS = 30.0
_LAST_RETRY_SECONDS = 3600.0
_OWN_URL = "give each robot and each conversion a URL of its own [upload.conflict]"
_REFUSALS = {
    "conflict": f"is at {{url}} already with other content, which is not replaced; {_OWN_URL}",
    "overlap": f"has rows that are at {{url}} already, under another name; {_OWN_URL}",
    "unreadable": "is at {url} already, and cannot be read back to be compared [upload.unproven]",
    "altered": "was not stored at {url} as it was sent, and is deleted there [upload.unproven]",
}
_KEPT_LISTINGS = 4096


def check_not_inside(options: UploadOptions, root: Path) -> None:
    """Refuse to upload a data folder into itself, where each file would seem to be sent."""
    scheme, _, path = options.url.partition("://")
    if scheme == "file" and Path(path).resolve().is_relative_to(root.resolve()):
        raise UsageError(f"{options.url} is in the data folder; upload to a folder outside it")


class Uploader:
    """Sends the files of `areas`, each area before the next and oldest first.

    A file is recorded as tried before it is sent, and as sent once the store is seen to have it. So
    after a crash it is either found there whole or sent again, and compaction has left it alone
    meanwhile.

    With `is_one_pass`, it first looks there for all that counts as sent. Otherwise it looks for the
    last file alone, and for the rest only if that is missing.
    """

    def __init__(
        self,
        inventory: Inventory,
        options: UploadOptions,
        areas: Sequence[str],
        stop: threading.Event,
        is_one_pass: bool = False,
    ) -> None:
        self.options = options
        self.sent = Backlog()
        """The files and the bytes that this object has sent."""
        self.problems: dict[str, str] = {}
        """Why some files cannot be sent, by their paths."""
        self._folder = inventory.folder
        self._outbox = inventory.outbox
        self._url = options.target
        self._areas = areas
        self._stop = stop
        self._is_one_pass = is_one_pass
        self._destination = destination_of(options)
        self._earlier = EarlierUploads(self._destination.sizes_in)
        self._manifests = Manifests(inventory, self._url, self._destination, stop)
        self._describe_at = 0.0
        self._is_prepared = False
        self._has_looked = False
        self._is_doubted = is_one_pass
        self._last_arrived: str | None = None
        """The file that was sent last, whose absence shows that the drive has been swapped."""
        self._failures = Counter[str]()
        self._set_aside_in_a_row = 0
        self._retry_at = math.inf
        self._retry_seconds = _FIRST_RETRY_SECONDS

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
        self._destination.check()
        self._look_for_sent()
        paths = self._claim()
        self._describe(paths)
        deadline = time.monotonic() + _STEP_SECONDS
        states = {}
        try:
            for path in paths:
                states[path] = self._try(path)
                if self._set_aside_in_a_row > _MAX_SET_ASIDE_IN_A_ROW and path in self.problems:
                    raise SendError(self.problems[path])
                if time.monotonic() > deadline or self._stop.is_set():
                    break
        finally:
            with self._folder.lock:
                if not self._stop.is_set():
                    self._outbox.mark(self._url, states)
        return bool(paths)

    def _look_for_sent(self) -> None:
        """Have what the URL lacks sent again, if there is reason to think that it lacks some."""
        self._is_doubted |= self._is_swapped()
        if self._has_looked and not self._is_doubted:
            return
        self._earlier.forget()
        self._manifests.forget()
        if missing := self._missing() if self._is_doubted or self._missing(count=1) else []:
            log.warning(
                "%s lacks %d files that were sent to it before, so they are sent again",
                self.options.url,
                len(missing),
            )
        with self._folder.lock:
            if self._stop.is_set():
                return
            self._outbox.send_again(self._url, missing)
            # One that was merged meanwhile has passed on to another file that it was sent.
            self._is_doubted = not all(map(self._outbox.states, missing))
            newest = self._outbox.last_sent(self._url, self._areas, 1)
        self._last_arrived = next(filter(self._earlier.has_some_of, newest), None)
        self._has_looked = True

    def _is_swapped(self) -> bool:
        if not (self._destination.can_be_swapped and self._last_arrived):
            return False
        return not EarlierUploads(self._destination.sizes_in).has_some_of(self._last_arrived)

    def _missing(self, count: int = -1) -> list[str]:
        """Which of the newest files that count as sent, and are still here, the URL lacks."""
        root = self._folder.root
        with self._folder.lock:
            if self._stop.is_set():
                return []
            self.prepare()
            paths = self._outbox.last_sent(self._url, self._areas, count)
        missing = []
        for path in sorted(paths):
            with suppress(FileNotFoundError):
                sizes = {name: (root / name).stat().st_size for name in _files_of(root, path)}
                if not all(starmap(self._earlier.holds, sizes.items())):
                    missing.append(path)
        return missing

    def _claim(self) -> list[str]:
        with self._folder.lock:
            if self._stop.is_set():
                return []
            if time.monotonic() > self._retry_at:
                self._retry_set_aside()
            for area in self._areas:
                if paths := self._outbox.oldest(self._url, area, _FILES_PER_STEP):
                    self._outbox.mark(self._url, dict.fromkeys(paths, UploadState.TRIED))
                    return paths
        self._set_aside_in_a_row = 0
        return []

    def _describe(self, paths: Sequence[str]) -> None:
        """Keep the manifests up to date. If the store refuses only those, the files still go."""
        if time.monotonic() < self._describe_at:
            return
        try:
            self._manifests.before(set(map(self._epoch_of, paths)))
            self.problems.pop(MANIFESTS, None)
        except SendError as error:
            self._destination.sizes_in(self._areas[0])  # If this fails too, the store is at fault.
            self._failures[MANIFESTS] += 1
            if self._failures[MANIFESTS] < _TRIES:
                raise
            if MANIFESTS not in self.problems:
                log.warning("%s cannot be written: %s", MANIFESTS, error)
            self.problems[MANIFESTS] = f"{MANIFESTS} cannot be written: {error}"
            self._describe_at = time.monotonic() + _FIRST_RETRY_SECONDS
        else:
            self._failures.pop(MANIFESTS, None)

    def _epoch_of(self, path: str) -> str:
        """That of the recording which a file or an incident is of."""
        with self._folder.lock:
            if self._stop.is_set():
                return ""
            file = self._folder.catalog.file(path)
            own = file.key if file else self._folder.catalog.attachment(path)
        return own.epoch if own else ""

    def _retry_set_aside(self) -> None:
        self._outbox.retry_stuck(self._url)
        self._earlier.forget()
        self._retry_at = math.inf
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        waiting = (
            own
            for own in self.problems
            if own == MANIFESTS or self._url in self._outbox.states(own)
        )
        self.problems = {path: self.problems[path] for path in waiting}

    def _try(self, path: str) -> UploadState:
        try:
            state = self._send(path)
        except SendError as error:
            self._destination.sizes_in(self._areas[0])  # If this fails too, the store is at fault.
            self._failures[path] += 1
            if self._failures[path] < _TRIES and not self._set_aside_in_a_row:
                raise
            self._set_aside_in_a_row += 1
            state = self._give_up(path, f"cannot be sent: {error}")
        self._failures.pop(path, None)
        if state is UploadState.SENT:
            self._set_aside_in_a_row = 0
            self.problems.pop(path, None)
            if not self.problems:
                self._retry_seconds = _FIRST_RETRY_SECONDS
        return state

    def _send(self, path: str) -> UploadState:
        root = self._folder.root
        names = _files_of(root, path)
        try:
            sizes = {name: (root / name).stat().st_size for name in names}
            damage = self._damage_of(path, sum(sizes.values()))
        except OSError:
            damage = None
            sizes = {}
        if not (sizes and all(os.access(root / name, os.R_OK) for name in names)):
            return self._give_up(path, "is gone or unreadable, and cannot be uploaded")
        if damage:
            return self._give_up(path, f"is damaged, and is not sent: {damage} [upload.damaged]")
        url = self.options.url
        for name, size in sizes.items():
            overlaps = self._earlier.overlaps(name)
            outcome = "overlap" if overlaps else self._destination.send(root / name, name)
            if outcome in ("conflict", "overlap"):
                self._manifests.note_conflict(self._epoch_of(path))
            if outcome in _REFUSALS:
                return self._give_up(path, _REFUSALS[outcome].format(url=url))
            self._last_arrived = name
            if outcome == "sent":
                self.sent = Backlog(self.sent.files + 1, self.sent.size + size)
        return UploadState.SENT

    def _damage_of(self, path: str, size: int) -> str | None:
        with self._folder.lock:
            if self._stop.is_set():
                return None
            file = self._folder.catalog.file(path)
            attachment = self._folder.catalog.attachment(path)
        if attachment and size < attachment.size:
            return f"it has {size:,} bytes, and was written with {attachment.size:,}"
        return damage_of(self._folder.root, file) if file else None

    def _give_up(self, path: str, why: str) -> UploadState:
        with self._folder.lock:
            # If it is no longer listed, it was deleted for room, and counted then.
            if not self._stop.is_set() and self._url in self._outbox.states(path):
                if path not in self.problems:
                    log.warning("%s %s", path, why)
                self.problems[path] = f"{path} {why}"
        if not self._is_one_pass:
            self._retry_at = min(self._retry_at, time.monotonic() + self._retry_seconds)
        return UploadState.STUCK


def _files_of(root: Path, path: str) -> list[str]:
    """A file itself, or an incident's files. Those that make it a bag go last."""
    inner = [file for file in (root / path).rglob("*") if file.is_file()]
    inner.sort(key=lambda file: (file.name in _LAST_IN_A_BAG, file.name == FACTS_FILE, file))
    return [str(file.relative_to(root)) for file in inner] or [path]


class EarlierUploads:
    """What a URL held when its folders were listed. Each is listed only once."""

    def __init__(self, sizes_in: Callable[[str], Mapping[str, int | None]]) -> None:
        self._sizes_in = lru_cache(_KEPT_LISTINGS)(sizes_in)

    def forget(self) -> None:
        """List each folder again when it is next asked about."""
        self._sizes_in.cache_clear()

    def has_some_of(self, path: str) -> bool:
        """Whether a file or an incident is there, or any part of it."""
        folder, _, name = path.rpartition("/")
        return any(name == other or share_a_number(name, other) for other in self._sizes_in(folder))

    def holds(self, path: str, size: int) -> bool:
        """Whether a file is there at this size or, if it was merged since, as all of its parts."""
        own = PurePosixPath(path)
        there = self._sizes_in(str(own.parent))
        if own.name in there or not FILE_NAME.fullmatch(own.name):
            return there.get(own.name) == size
        parts = [numbers_in(name) for name in there if share_a_number(own.name, name)]
        return set(numbers_in(own.name)) <= set(chain.from_iterable(parts))

    def overlaps(self, path: str) -> bool:
        """Whether some other file there stands for any of this one's rows."""
        own = PurePosixPath(path)
        if not (FILE_NAME.fullmatch(own.name) and own.parent.name.startswith(PARTITION)):
            return False
        others = (other for other in self._files_of_day(own.parent) if other != own)
        return any(share_a_number(own.name, other.name) for other in others)

    def _files_of_day(self, day: PurePosixPath) -> Iterator[PurePosixPath]:
        """Those in the folder of one day, in every version of its table."""
        sink = day.parents[1]
        dataset = day.parent.name.partition(".")[0]
        for version in {*self._sizes_in(str(sink)), day.parent.name}:  # Google lists no folders.
            if version.partition(".")[0] == dataset:
                folder = sink / version / day.name
                yield from (folder / name for name in self._sizes_in(str(folder)))
