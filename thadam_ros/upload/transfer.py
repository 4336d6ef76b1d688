"""Putting one file into a store at a rate, unless it is there already, and proving it arrived."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import pyarrow.fs

_LARGEST_BLOCK = 2**20
_BLOCKS_PER_SECOND = 20
_CREDIT_SECONDS = 0.5
"""How far it may catch up after a wait, such as for a server's answer."""
Outcome = Literal["sent", "there", "conflict", "unreadable", "altered"]
PART_BYTES = 10 * 2**20
"""Arrow sends a larger file to S3 in parts of this size."""


class Pace:
    """Gives files' bytes no faster than `rate` a second. With None, as fast as they are read."""

    def __init__(self, rate: int | None) -> None:
        self._rate = rate
        self._due = time.monotonic()

    def blocks(self, stream: BinaryIO) -> Iterator[bytes]:
        """The rest of a file. Each block waits for its own time before it is given."""
        rate = self._rate
        size = min(rate // _BLOCKS_PER_SECOND + 1, _LARGEST_BLOCK) if rate else _LARGEST_BLOCK
        while block := stream.read(size):
            if rate:
                now = time.monotonic()
                self._due = max(self._due, now - _CREDIT_SECONDS) + len(block) / rate
                time.sleep(max(self._due - now, 0))
            yield block


Writer = Callable[[BinaryIO, str, Pace], None]
"""How a kind of store is given a new object, which must appear whole or not at all."""


def sizes_in(store: pyarrow.fs.FileSystem, folder: str) -> dict[str, int | None]:
    """What is right under a key, by name. A folder has no size."""
    found = store.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
    return {entry.base_name: entry.size for entry in found}


def transfer(
    store: pyarrow.fs.FileSystem, write: Writer, path: Path, key: str, pace: Pace
) -> Outcome:
    """Send a file, unless its key is taken. What the store has made of it otherwise is deleted."""
    with path.open("rb") as source:
        own = store.get_file_info(key)
        if own.type != pyarrow.fs.FileType.NotFound:
            try:
                return "there" if _equal(store, own, source) else "conflict"
            except OSError:
                store.get_file_info(key)  # If this fails too, the store is at fault.
                return "unreadable"
        write(source, own.path, pace)
        if _equal(store, store.get_file_info(key), source):
            return "sent"
    with suppress(OSError):
        store.delete_file(key)
    return "altered"


def _equal(store: pyarrow.fs.FileSystem, found: pyarrow.fs.FileInfo, source: BinaryIO) -> bool:
    """An ETag that fits proves it. One that does not may be no hash, so the object is then read."""
    if found.size != os.fstat(source.fileno()).st_size:
        return False
    with store.open_input_file(found.path) as theirs:
        etag = theirs.metadata().get("ETag", b"").decode().strip('"')
        if etag and etag == _etag_of(source, in_parts="-" in etag):
            return True
        source.seek(0)
        while block := source.read(PART_BYTES):
            if theirs.read(len(block)) != block:
                return False
    return True


def _etag_of(source: BinaryIO, in_parts: bool) -> str:
    """As S3 makes it: the MD5 of the file, or that of its parts' MD5s with their number."""
    md5 = partial(hashlib.md5, usedforsecurity=False)
    whole = md5()
    parts = 0
    source.seek(0)
    while block := source.read(PART_BYTES):
        whole.update(md5(block).digest() if in_parts else block)
        parts += 1
    return f"{whole.hexdigest()}-{parts}" if in_parts else whole.hexdigest()
