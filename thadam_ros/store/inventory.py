"""A data folder's files as its catalog lists them: their room, their age, and their uploads."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import filterfalse, islice
from typing import NamedTuple

from thadam_ros.store.folder import DataFolder, committed_files
from thadam_ros.store.footers import EPOCH_DIGITS, FILE_NAME, read_entry
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.records import (
    Attachment,
    Changes,
    FileEntry,
    FileState,
    TableKey,
    UploadState,
    UploadUpdate,
)
from thadam_ros.system.process import Rest

_KEPT_SHARE = 0.1
"""This much of a sink's budget is divided among its datasets, to keep their newest files."""
FILES_PER_STEP = 200
_PAGE = 500
_RESTS_PER_AUDIT = 100
"""Looking for files that were moved away takes at most this small a share of the time."""
_IS_THERE = f"state != '{FileState.GONE.value}'"
_STUCK = UploadState.STUCK.value


class Inventory:
    """Answers without listing any folder. An area is a top folder, such as a sink's.

    Only live capture sets `targets` and `is_kept`. Use it under the folder's lock.
    """

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        self.outbox = Outbox(folder)
        self.targets: Mapping[str, Sequence[str]] = {}
        """The URLs that each area goes to. An area is a sink, `INCIDENTS` or `TAGS`."""
        self.is_kept: Callable[[FileEntry], bool] = lambda file: False
        """Whether a file has one of the last messages of a latched topic."""
        self.is_complete = folder.catalog.lists_all_files()
        """False after a migration from format 1, which did not list its files, until they are."""
        self._catalog = folder.catalog
        self._older_files = _committed_before(folder)
        self._audit_rests: defaultdict[str, Rest] = defaultdict(lambda: Rest(_RESTS_PER_AUDIT))

    def add_older_files(self) -> None:
        """Have the next commit list a few more files from before a migration.

        It can be interrupted at any point, since it passes over what is listed already.
        """
        if self.is_complete or self.folder.has_pending:
            return
        files = list(islice(self._older_files, FILES_PER_STEP))
        self.is_complete = len(files) < FILES_PER_STEP
        changes = Changes(completes_listing=self.is_complete)
        for path, key in files:
            if not (self._catalog.file(path) or path in self.folder.stuck):
                with suppress(FileNotFoundError):
                    changes.found_files.append(read_entry(self.folder.root, path, key))
        self.folder.add(changes)

    def complete(self) -> None:
        """List and commit all the rest. Not for live capture, whose commits need the WAL synced."""
        while not self.is_complete:
            self.add_older_files()
            self.folder.commit()

    def sent_files(self, sink: str, min_age: int = 0) -> Iterator[FileEntry]:
        """Those of a sink that are uploaded, this old and not to be kept, oldest first."""
        urls = self.targets.get(sink, ())
        if self.outbox.tracks(sink, urls):
            yield from filterfalse(self.is_kept, self.oldest_first(sink, min_age, urls))

    def present_files(self, sink: str) -> Iterator[FileEntry]:
        """Those of a sink that take room, oldest first."""
        return (f for f in self.oldest_first(sink) if f.state is not FileState.GONE)

    def expendable(self, sink: SinkOptions, budget: int, growing: str = "") -> Iterator[FileEntry]:
        """What a full sink may delete: uploaded files and then, under `drop_oldest`, any others.

        A file may come twice. `growing` is the dataset that needs the room, if only one does.
        """
        yield from (f for f in self.sent_files(sink.id) if f.state is not FileState.GONE)
        if sink.config.on_full == "drop_oldest":
            newest = cache(partial(self._newest, sink.id, budget, growing))
            for file in self.present_files(sink.id):
                if file.path not in newest(file.key.dataset) and not self.is_kept(file):
                    yield file

    def _newest(self, sink: str, budget: int, growing: str, dataset: str) -> set[str]:
        """A dataset's newest few files.

        A topic such as /tf_static is written once, and all that comes later needs it. Only the
        dataset that is `growing` can do without its newest file.
        """
        room = budget * _KEPT_SHARE / max(len(self.datasets(sink)), 1)
        kept: set[str] = set()
        for file in self.newest_first(sink, dataset):
            room -= file.size
            if room < 0 and (kept or dataset == growing):
                break
            kept.add(file.path)
        return kept

    def is_sent(self, file: FileEntry | Attachment) -> bool:
        """Whether it goes to any URL, and has reached all that it goes to."""
        urls = self.targets.get(file.area, ())
        is_tracked = self.outbox.tracks(file.area, urls)
        return is_tracked and self.outbox.states(file.path).keys().isdisjoint(urls)

    def is_waiting(self, file: FileEntry | Attachment) -> bool:
        """Whether it has yet to be sent somewhere."""
        return bool(self.targets.get(file.area)) and not self.is_sent(file)

    def usage(self, area: str, limit: int) -> int:
        """An area's bytes. If they seem to pass `limit`, files that are gone are looked for."""
        if self.listed_bytes(area) > limit and self._audit_rests[area].is_over:
            self._audit(area)
        return self.listed_bytes(area)

    def total_bytes(self) -> int:
        """Those of all tables, rejects, incidents and tags."""
        query = "SELECT (SELECT total(bytes) FROM usage) + (SELECT total(bytes) FROM attachments)"
        return int(self._catalog.select(query)[0][0])

    def listed_bytes(self, area: str) -> int:
        """An area's bytes, by the catalog alone."""
        rows = self._catalog.select("SELECT bytes FROM usage WHERE area = ?", area)
        return int(rows[0][0]) if rows else 0

    def _audit(self, area: str) -> None:
        query = f"SELECT path FROM files WHERE area = ? AND {_IS_THERE}"
        with self._audit_rests[area].after():
            paths = {path for (path,) in self._catalog.select(query, area)} - set(self.folder.stuck)
            gone = [path for path in paths if not os.path.exists(f"{self.folder.root}/{path}")]
        if gone:
            self.folder.commit_apart(Changes(gone_files=gone))

    def oldest_first(
        self, area: str, min_age: int = 0, sent_to: Sequence[str] = ()
    ) -> Iterator[FileEntry]:
        """An area's files that are in place, are this old, and wait for none of these URLs."""
        until = self._catalog.clock.now() - min_age
        urls = ", ".join("?" * len(sent_to))
        waiting = f"SELECT 1 FROM outbox WHERE outbox.path = files.path AND url IN ({urls})"
        condition = f"area = ? AND written <= ? AND NOT EXISTS ({waiting})"
        files = self._pages(f"{condition} ORDER BY written, rowid", area, until, *sent_to)
        return (file for file in files if file.path not in self.folder.stuck)

    def newest_first(self, sink: str, dataset: str) -> Iterator[FileEntry]:
        """The files of one table, less its quarantine."""
        condition = f"sink = ? AND dataset = ? AND +area = sink AND {_IS_THERE}"
        return self._pages(f"{condition} ORDER BY written DESC, rowid DESC", sink, dataset)

    def newest_path(self, key: TableKey) -> str | None:
        """The last file of one table of one recording, less its quarantine."""
        condition = f"sink = ? AND dataset = ? AND epoch = ? AND +area = sink AND {_IS_THERE}"
        order = "written DESC, last_position DESC"
        files = self._catalog.files_where(f"{condition} ORDER BY {order} LIMIT 1", *key)
        return files[0].path if files else None

    def _pages(self, condition: str, *values: object) -> Iterator[FileEntry]:
        """Commit nothing while reading these. Each page is as long as all before it."""
        done = 0
        while page := self._catalog.files_where(
            f"{condition} LIMIT ? OFFSET ?", *values, max(done, _PAGE), done
        ):
            yield from page
            done += len(page)

    def datasets(self, sink: str) -> list[str]:
        """Those that a sink has ever had."""
        query = "SELECT DISTINCT dataset FROM checkpoints WHERE sink = ?"
        return [dataset for (dataset,) in self._catalog.select(query, sink)]

    def loose_days(self, sink: str, min_age: int = 0) -> list[str]:
        """The day folders that have been written to since they were last compacted."""
        until = self._catalog.clock.now() - min_age
        query = "SELECT folder FROM loose_days WHERE sink = ? AND written <= ? ORDER BY written"
        return [folder for (folder,) in self._catalog.select(query, sink, until)]

    def all_days(self, sink: str) -> list[str]:
        """Every day folder of a sink and of its quarantine. It reads all their entries."""
        rows = self._catalog.select("SELECT path FROM files WHERE sink = ?", sink)
        return sorted({path.rpartition("/")[0] for (path,) in rows})


def _committed_before(folder: DataFolder) -> Iterator[tuple[str, TableKey]]:
    """Each file that is named as one of a known table and recording is."""
    keys = {(key.table, key.epoch[:EPOCH_DIGITS]): key for key in folder.catalog.checkpoints()}
    for path, table in committed_files(folder.root):
        name = FILE_NAME.fullmatch(path.name)
        if name and (key := keys.get((table, name["epoch"]))):
            yield str(path.relative_to(folder.root)), key


class Backlog(NamedTuple):
    """What waits for one URL. `age` is the oldest file's, in nanoseconds."""

    files: int = 0
    size: int = 0
    age: int = 0


class Outbox:
    """The catalog's record of uploads. Use it under the folder's lock."""

    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._catalog = folder.catalog
        rows = self._catalog.select("SELECT url, area FROM upload_targets")
        self._registered = {(url, area) for url, area in rows}

    def register(self, url: str, areas: Collection[str]) -> None:
        """Have all that these areas hold, and all that they will, wait for a URL."""
        if new := [(url, area) for area in areas if (url, area) not in self._registered]:
            self._folder.commit_apart(Changes(upload_targets=new))
            self._registered.update(new)

    def tracks(self, area: str, urls: Collection[str]) -> bool:
        """Whether there are such URLs, and it is known what each has been sent of an area."""
        return bool(urls) and all((url, area) in self._registered for url in urls)

    def states(self, path: str) -> dict[str, UploadState]:
        """A file's state for each URL that it has not reached."""
        rows = self._catalog.select("SELECT url, state FROM outbox WHERE path = ?", path)
        return {url: UploadState(state) for url, state in rows}

    def urls_of(self, area: str) -> list[str]:
        """Every URL that an area has ever been sent to."""
        return [url for url, own in self._registered if own == area]

    def oldest(self, url: str, area: str, count: int) -> list[str]:
        """The next files to send, of those that are in place."""
        query = "SELECT path FROM outbox WHERE url = ? AND area = ? AND state != ?"
        moving = self._folder.stuck
        rows = self._catalog.select(
            f"{query} ORDER BY written, rowid LIMIT ?", url, area, _STUCK, count + len(moving)
        )
        return [path for (path,) in rows if path not in moving][:count]

    def unsent_tables(self, url: str) -> set[TableKey]:
        """Those that have files which wait for a URL, or cannot be sent there."""
        query = "SELECT DISTINCT sink, dataset, epoch FROM outbox JOIN files USING (path)"
        return {TableKey(*row) for row in self._catalog.select(f"{query} WHERE url = ?", url)}

    def last_sent(self, url: str, areas: Collection[str], count: int = -1) -> list[str]:
        """The files and the incidents of these areas that count as sent to a URL, newest first."""
        query = f"""SELECT path FROM (
                SELECT path, area, written FROM files WHERE state != '{FileState.GONE.value}'
                UNION ALL SELECT path, area, written FROM attachments) AS own
            WHERE area IN ({", ".join("?" * len(areas))})
            AND NOT EXISTS (SELECT 1 FROM outbox WHERE outbox.path = own.path AND url = ?)
            ORDER BY written DESC LIMIT ?"""
        return [path for (path,) in self._catalog.select(query, *areas, url, count)]

    def send_again(self, url: str, paths: Collection[str]) -> None:
        """Have files that counted as sent wait for a URL again."""
        if paths:
            self._folder.commit_apart(Changes(lost_uploads=[(url, path) for path in paths]))

    def mark(self, url: str, states: Mapping[str, UploadState]) -> None:
        """Record how far these files have got."""
        updates = [
            UploadUpdate(url, path, state)
            for path, state in states.items()
            if self.states(path).get(url, state) is not state
        ]
        if updates:
            self._folder.commit_apart(Changes(uploads=updates))

    def retry_stuck(self, url: str) -> None:
        """Give the files that could not be sent another turn, if they are there."""
        query = "SELECT path FROM outbox WHERE url = ? AND state = ?"
        rows = self._catalog.select(query, url, _STUCK)
        present = [path for (path,) in rows if (self._folder.root / path).exists()]
        self.mark(url, dict.fromkeys(present, UploadState.TRIED))

    def backlog(self, url: str, areas: Collection[str]) -> Backlog:
        """What of these areas waits for a URL, and can be sent."""
        query = """SELECT count(*), total(bytes), min(written) FROM outbox
            WHERE url = ? AND area = ? AND state != ?"""
        totals = [self._catalog.select(query, url, area, _STUCK)[0] for area in areas]
        rows = [row for row in totals if row[0]]
        now = self._catalog.clock.now()
        return Backlog(
            sum(files for files, _, _ in rows),
            int(sum(size for _, size, _ in rows)),
            now - min((written for _, _, written in rows), default=now),
        )

    def deleted_unsent(self) -> int:
        """How many files and incidents have ever been deleted before they were sent."""
        return int(self._catalog.select("SELECT deleted_unsent FROM progress")[0][0])
