"""All access that a reader has to a data folder's files."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileInfo, FileSelector, FileSystem, LocalFileSystem

from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.footers import day_of, share_a_number

log = logging.getLogger(__name__)


class StoreError(ThadamError):
    """A bucket cannot be read now. No file is to blame."""


class CompactedError(ThadamError):
    """Files that were to be read have been merged into others."""

    def __init__(self, day: Path) -> None:
        super().__init__(f"{day} was compacted as it was read; try again")


class FileTree:
    """Lists and opens files on one of Arrow's file systems, by default this machine's."""

    def __init__(self, filesystem: FileSystem | None = None) -> None:
        self.is_local = filesystem is None
        self.filesystem = filesystem or LocalFileSystem()

    def place(self, path: Path) -> str:
        """A path as its file system takes it."""
        return str(path.absolute() if self.is_local else path)

    def address(self, path: Path) -> str:
        """A path as a user would give it to a command, from any folder."""
        return str(path.absolute())

    def info(self, path: Path) -> FileInfo:
        """What is at a path, if anything."""
        return self.filesystem.get_file_info(self.place(path))

    def glob(self, folder: Path, pattern: str, is_strict: bool = False) -> list[Path]:
        """The paths under a folder that match a shell's pattern, in order.

        A folder that may not be read, such as lost+found, is passed over unless it `is_strict`.
        """
        level, _, deeper = pattern.partition("/")
        try:
            found = [folder / name for name in self.names(folder) if fnmatchcase(name, level)]
        except PermissionError:
            if is_strict:
                raise ThadamError(f"{folder} may not be read; check its permissions") from None
            return []
        if not deeper:
            return found
        return [own for path in found for own in self.glob(path, deeper, is_strict)]

    def names(self, folder: Path) -> list[str]:
        """What is right under a folder, in order."""
        names = []
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in self.filesystem.get_file_info(FileSelector(self.place(folder))):
                try:
                    names.append(entry.base_name)
                except UnicodeDecodeError:
                    log.warning("a name in %s is not UTF-8, and is ignored; rename it", folder)
        return sorted(names)

    def list_ahead(self, folders: Sequence[Path], is_deep: bool = False) -> None:
        """Learn that these will be listed, and if it `is_deep`, the folders under them too."""

    def read_ahead(self, paths: Sequence[Path], columns: Collection[str] = ()) -> Iterator[Path]:
        """These files in turn, of which these columns are about to be read."""
        return iter(paths)

    def local_copy(self, path: Path) -> str | None:
        """Where the whole of a file can be opened on this machine, if it can."""
        return self.place(path)

    def read(self, path: Path) -> bytes:
        """A small file's content."""
        with self.filesystem.open_input_stream(self.place(path)) as stream:
            return bytes(stream.read())

    def read_all(self, paths: Sequence[Path]) -> list[bytes]:
        """The content of each of these small files."""
        return list(map(self.read, paths))

    def is_lasting(self, path: Path) -> bool:
        """Whether a file is at its own path, where it can be read once this reader has gone."""
        return True

    def dataset(self, paths: Sequence[Path], schema: pa.Schema) -> Any:
        """Lasting files of one table as an Arrow dataset. `schema` may have the day too."""
        import pyarrow.dataset as ds

        form = ds.ParquetFileFormat()
        fragments = [
            form.make_fragment(
                FileTree.place(self, path),
                self.filesystem,
                ds.field(PARTITION) == day_of(path) if PARTITION in schema.names else None,
                file_size=self.known_size(path),
            )
            for path in paths
        ]
        return ds.FileSystemDataset(fragments, schema, form, self.filesystem)

    def known_size(self, path: Path) -> int | None:
        """A file's bytes, if a listing has told them."""
        return None

    def open(self, path: Path, **options: Any) -> pq.ParquetFile:
        """Open a Parquet file. Raises ThadamError if it is damaged."""
        try:
            return self._parquet_file(path, options)
        except pa.ArrowException as error:
            raise ThadamError(f"{path} cannot be read: {error}") from error
        except FileNotFoundError:
            # If its rows are in another file now, they must not be left out.
            if any(share_a_number(path.name, other) for other in self.names(path.parent)):
                raise CompactedError(path.parent) from None
            raise

    def _parquet_file(self, path: Path, options: dict[str, Any]) -> pq.ParquetFile:
        return pq.ParquetFile(self.place(path), filesystem=self.filesystem, **options)
