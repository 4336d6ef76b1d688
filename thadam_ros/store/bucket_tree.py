"""The files in a bucket, read with few requests.

Each folder is listed once, and that gives the sizes too. What is fetched of a file is kept in a
scratch copy, which has holes for the rest, so no byte is asked for twice.
"""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

from thadam_ros.model.errors import ThadamError
from thadam_ros.store.tree import FileTree, StoreError
from thadam_ros.timing.timeline import Stretches, intersection

T = TypeVar("T")

_AT_ONCE = 16
_FOOTER_BYTES = 64 * 2**10
_WORTH_A_REQUEST = 128 * 2**10
"""Fewer bytes than this are fetched, though nobody wants them, if that saves a request."""
_MOST_BYTES = 8 * 2**20
_DETAIL_LENGTH = 200
_CAUSES = {
    ("NO_SUCH_BUCKET", "NoSuchBucket"): "there is no such bucket; check its name",
    ("OAuth2",): "there are no keys for Google Cloud; set GOOGLE_APPLICATION_CREDENTIALS",
    ("region", "Redirect"): "the bucket is in another region; give it with --region",
    ("SIGNATURE", "INVALID_ACCESS_KEY", "ACCESS_DENIED", "PERMISSION_DENIED", "UNAUTHENTICATED"): (
        "the keys are wrong, or may not read it; check them"
    ),
    ("NETWORK_CONNECTION", "UNAVAILABLE", "TIMEOUT"): (
        "the server does not answer; check --endpoint and the network"
    ),
}


class BucketTree(FileTree):
    """A path is the bucket's name and then a key. Any thread may use it."""

    def __init__(self, filesystem: FileSystem, scheme: str, scratch: Path) -> None:
        super().__init__(filesystem)
        self._scheme = scheme
        self._scratch = scratch
        self._entries: dict[Path, dict[str, int | None]] = {}
        """What each folder has, with the size of each file."""
        self._copies: dict[Path, _Copy] = {}
        self._lock = threading.Lock()

    def address(self, path: Path) -> str:
        return f"{self._scheme}://{path}"

    @contextmanager
    def _asking(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            said = " ".join(str(error).split())
            code = said.rpartition("AWS Error")[2]  # What is before that has the user's own names.
            causes = (why for signs, why in _CAUSES.items() if any(own in code for own in signs))
            detail = shorten(said.rpartition("operation: ")[2], _DETAIL_LENGTH)
            why = next((f"{cause} ({detail})" for cause in causes), said)
            raise StoreError(f"{self.address(path)} cannot be read: {why}") from error

    def info(self, path: Path) -> FileInfo:
        if self._entries.get(path):
            return FileInfo(str(path), FileType.Directory)
        if (size := self.known_size(path)) is not None:
            return FileInfo(str(path), FileType.File, size=size)
        with self._asking(path):
            return super().info(path)

    def known_size(self, path: Path) -> int | None:
        return self._entries.get(path.parent, {}).get(path.name)

    def names(self, folder: Path) -> list[str]:
        self._list(False, folder)
        return sorted(self._entries[folder])

    def list_ahead(self, folders: Sequence[Path], is_deep: bool = False) -> None:
        _side_by_side(partial(self._list, is_deep), folders)

    def _list(self, is_deep: bool, folder: Path) -> None:
        if folder in self._entries:
            return
        entries: dict[Path, dict[str, int | None]] = {folder: {}}
        siblings = self._entries.get(folder.parent)
        is_absent = siblings is not None and siblings.get(folder.name, 0) is not None
        # Of Google's store, Arrow lists only objects, so folders show only in the names under them.
        is_deep |= self._scheme == "gs"
        selector = FileSelector(str(folder), allow_not_found=True, recursive=is_deep)
        with self._asking(folder):
            found = [] if is_absent else self.filesystem.get_file_info(selector)
        for info in found:
            parts = Path(info.path).parts[len(folder.parts) :]
            for depth, name in enumerate(() if ".." in parts else parts, 1):
                size = info.size if depth == len(parts) else None
                entries.setdefault(folder.joinpath(*parts[: depth - 1]), {})[name] = size
        self._entries |= entries

    def _copy_of(self, path: Path) -> _Copy:
        with self._lock:
            if path not in self._copies:
                size = self.known_size(path)
                if size is None:
                    raise FileNotFoundError(self.address(path))
                place = self._scratch / str(len(self._copies))
                self._copies[path] = _Copy(place, size, self._fetcher(path))
            return self._copies[path]

    def _fetcher(self, path: Path) -> Callable[[int, int], bytes]:
        """Opening costs a request and holds no connection, so it is done once."""
        opened = cache(partial(self.filesystem.open_input_file, str(path)))

        def fetch(start: int, end: int) -> bytes:
            with self._asking(path):
                if opened().size() != self.known_size(path):
                    raise OSError("it has changed since it was listed; try again")
                return bytes(opened().read_at(end - start, start))

        return fetch

    def read(self, path: Path) -> bytes:
        self._list(False, path.parent)
        if self.known_size(path) is None:
            raise FileNotFoundError(self.address(path))
        with self._asking(path):
            return super().read(path)

    def read_all(self, paths: Sequence[Path]) -> list[bytes]:
        return _side_by_side(self.read, paths)

    def local_copy(self, path: Path) -> str | None:
        copy = self._copy_of(path)
        return str(copy.place) if copy.is_whole else None

    def download(self, targets: Mapping[Path, Path]) -> None:
        """Copy each of these files to its place on this machine."""

        def one(path: Path) -> None:
            size = self.known_size(path) or 0
            targets[path].parent.mkdir(parents=True, exist_ok=True)
            _Copy(targets[path], size, self._fetcher(path)).fill([(0, size)])

        _side_by_side(one, list(targets))

    def _parquet_file(self, path: Path, options: dict[str, Any]) -> pq.ParquetFile:
        copy = self._copy_of(path)
        copy.fill([(copy.size - _FOOTER_BYTES if copy.size > _WORTH_A_REQUEST else 0, copy.size)])
        file = copy.place if copy.is_whole else _CopyReader(copy)
        return pq.ParquetFile(file, **options | {"pre_buffer": False})

    def read_ahead(self, paths: Sequence[Path], columns: Collection[str] = ()) -> Iterator[Path]:
        for start in range(0, len(paths), _AT_ONCE):
            _side_by_side(partial(self._fetch_columns, columns), paths[start : start + _AT_ONCE])
            yield from paths[start : start + _AT_ONCE]

    def _fetch_columns(self, columns: Collection[str], path: Path) -> None:
        """Each of our columns is one chunk in each row group. Damage is met again by the reader."""
        try:
            file = self.open(path)
        except StoreError:
            raise
        except (ThadamError, OSError):
            return
        places = [place for place, name in enumerate(file.schema_arrow.names) if name in columns]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(place) for group in groups for place in places]
        starts = [own.dictionary_page_offset or own.data_page_offset for own in chunks]
        ends = [
            start + own.total_compressed_size for start, own in zip(starts, chunks, strict=True)
        ]
        self._copy_of(path).fill(zip(starts, ends, strict=True))


def _side_by_side(work: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE, "thadam-fetch") as pool:
        return list(pool.map(work, paths))


class _Copy:
    """A local file that has the parts of a remote one which have been asked for."""

    def __init__(self, place: Path, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.place = place
        self.size = size
        self._fetch = fetch
        self._missing: Stretches = [(0, size - 1)] if size else []
        self._lock = threading.Lock()
        place.touch()

    @property
    def is_whole(self) -> bool:
        return not self._missing

    def fill(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch what it lacks of these. Each is a start and the offset after its end."""
        with self._lock:
            wanted = intersection(self._missing, _joined((a, b - 1) for a, b in ranges))
            for first, last in _joined(wanted, _WORTH_A_REQUEST):
                with self.place.open("r+b") as stream:
                    stream.seek(first)
                    for start in range(first, last + 1, _MOST_BYTES):
                        stream.write(self._fetch(start, min(start + _MOST_BYTES, last + 1)))
                self._missing = intersection(
                    self._missing, [(-1, first - 1), (last + 1, self.size)]
                )


def _joined(stretches: Iterable[tuple[int, int]], reach: int = 1) -> Stretches:
    """These in order, with those that are within `reach` of each other made one."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(stretches):
        if joined and first - joined[-1][1] <= reach:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return joined


class _CopyReader(io.RawIOBase):
    """Reads a copy as if it were whole. It holds no file open."""

    def __init__(self, copy: _Copy) -> None:
        self._copy = copy
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._copy.size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        self._copy.fill([(self._offset, self._offset + size)])
        with self._copy.place.open("rb") as stream:
            stream.seek(self._offset)
            data = stream.read(size)
        self._offset += len(data)
        return data
