"""What a data folder's files take up and which are oldest, without listing any folder."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from thadam_ros.store.catalog import Catalog
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import Changes, FileEntry, FileState, TableKey
from thadam_ros.system.rest import Rest

_PAGE = 500
_RESTS_PER_AUDIT = 100
"""Looking for files that were moved away takes at most this small a share of the time."""
_IS_THERE = f"state != '{FileState.GONE.value}'"


class Inventory:
    """Answers from the catalog. An area is a top folder: a sink's, or the quarantine."""

    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._catalog: Catalog = folder.catalog
        self._audit_rests: defaultdict[str, Rest] = defaultdict(lambda: Rest(_RESTS_PER_AUDIT))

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
            paths = {path for (path,) in self._catalog.select(query, area)} - set(
                self._folder.stuck
            )
            gone = [path for path in paths if not os.path.exists(f"{self._folder.root}/{path}")]
        if gone:
            self._folder.commit_apart(Changes(gone_files=gone))

    def oldest_first(
        self, area: str, min_age: int = 0, sent_to: Sequence[str] = ()
    ) -> Iterator[FileEntry]:
        """An area's files that are in place, are this old, and wait for none of these URLs."""
        until = self._catalog.clock.now() - min_age
        urls = ", ".join("?" * len(sent_to))
        waiting = f"SELECT 1 FROM outbox WHERE outbox.path = files.path AND url IN ({urls})"
        condition = f"area = ? AND written <= ? AND NOT EXISTS ({waiting})"
        files = self._pages(f"{condition} ORDER BY written, rowid", area, until, *sent_to)
        return (file for file in files if file.path not in self._folder.stuck)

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

    def files_in(self, day: str) -> list[FileEntry]:
        """The files of one day folder."""
        return self._catalog.files_where("path > ? AND path < ?", f"{day}/", f"{day}0")
