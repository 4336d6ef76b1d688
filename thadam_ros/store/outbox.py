"""Which files have yet to be sent to which URL."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import Changes, FileState, UploadState, UploadUpdate

_STUCK = UploadState.STUCK.value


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
