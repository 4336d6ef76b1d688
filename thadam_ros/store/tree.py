"""All access that a reader has to a data folder's files."""

from __future__ import annotations

import logging
from collections.abc import Sequence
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

    def read(self, path: Path) -> bytes:
        """A small file's content."""
        with self.filesystem.open_input_stream(self.place(path)) as stream:
            return bytes(stream.read())

    def is_lasting(self, path: Path) -> bool:
        """Whether a file is at its own path, where it can be read once this reader has gone."""
        return True

    def dataset(self, paths: Sequence[Path], schema: pa.Schema) -> Any:
        """Lasting files of one table as an Arrow dataset, in which each knows its day."""
        import pyarrow.dataset as ds

        form = ds.ParquetFileFormat()
        fragments = [
            form.make_fragment(
                FileTree.place(self, path),
                self.filesystem,
                ds.field(PARTITION) == day_of(path),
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
            return pq.ParquetFile(self.place(path), filesystem=self.filesystem, **options)
        except pa.ArrowException as error:
            raise ThadamError(f"{path} cannot be read: {error}") from error
        except FileNotFoundError:
            # If its rows are in another file now, they must not be left out.
            if any(share_a_number(path.name, other) for other in self.names(path.parent)):
                raise CompactedError(path.parent) from None
            raise
