"""Putting one file into a store, unless something is there already."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO, Literal, Protocol

import pyarrow.fs

from thadam_ros.upload.pace import Pace

Outcome = Literal["sent", "there", "conflict"]
_COMPARED_BYTES = 8 * 2**20


class Writer(Protocol):
    """How a kind of store is given a new object, which must appear whole or not at all."""

    def __call__(self, source: BinaryIO, key: str, pace: Pace) -> None: ...


def names_in(store: pyarrow.fs.FileSystem, folder: str) -> list[str]:
    """The files and the folders that are right under a key."""
    found = store.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
    return [entry.base_name for entry in found]


def transfer(
    store: pyarrow.fs.FileSystem, write: Writer, path: Path, key: str, pace: Pace
) -> Outcome:
    """Send a file, unless its key is taken."""
    with path.open("rb") as source:
        own = store.get_file_info(key)
        if own.type != pyarrow.fs.FileType.NotFound:
            is_same = own.size == os.fstat(source.fileno()).st_size and _equal(store, own, source)
            return "there" if is_same else "conflict"
        write(source, own.path, pace)
    return "sent"


def _equal(store: pyarrow.fs.FileSystem, found: pyarrow.fs.FileInfo, source: BinaryIO) -> bool:
    with store.open_input_file(found.path) as theirs:
        while block := source.read(_COMPARED_BYTES):
            if theirs.read(len(block)) != block:
                return False
    return True
