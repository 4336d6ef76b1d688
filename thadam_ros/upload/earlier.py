"""Noticing that a URL has a file's rows already, perhaps under another name.

A table numbers its files for each recording, across its schema versions. `--overwrite` begins those
numbers again, and compaction names one file after several. So two files with one number hold the
same messages, and a reader of both would count them twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from pathlib import PurePosixPath

from thadam_ros.model.columns import PARTITION
from thadam_ros.store.parquet_writer import FILE_NAME, numbers_in, share_a_number

_KEPT_LISTINGS = 4096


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
        for version in self._sizes_in(str(sink)):
            if version.partition(".")[0] == dataset:
                folder = sink / version / day.name
                yield from (folder / name for name in self._sizes_in(str(folder)))
