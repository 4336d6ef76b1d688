"""A bag as one recording, whatever its storage and splits."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import xxhash

from thadam_ros.bags.compression import inflate_messages
from thadam_ros.bags.copies import Copies, journals_of, readable_copy
from thadam_ros.bags.discovery import (
    BagFile,
    BagFiles,
)
from thadam_ros.bags.mcap_reader import McapSplit
from thadam_ros.bags.ros1_reader import Ros1Split
from thadam_ros.bags.rosbag2_reader import Rosbag2Split
from thadam_ros.bags.split import BATCH_BYTES, EVERYTHING, BagContents, Needs, Report, Split
from thadam_ros.bags.sqlite_reader import SqliteSplit, is_in_wal_mode, torn_bytes
from thadam_ros.model.batch import SPLIT_SHIFT, START, MessageBatch, RecordingId
from thadam_ros.model.errors import UnreadableError, unread
from thadam_ros.model.times import LATEST
from thadam_ros.system.disk import Closing

MAX_SPLITS = 2 ** (63 - SPLIT_SHIFT)
MAX_PROBLEMS = 100
_NOT_THE_BAGS_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENOMEM)
_SAMPLES = 16
_SAMPLE_BYTES = 16_384


class Bag(Closing):
    """Reads a bag and never writes into it. Close it to free any decompressed copy.

    It can still be read after that, and remembers what it has learnt.
    """

    def __init__(self, files: BagFiles, reader: str = "auto") -> None:
        self.files = files
        folder = files.files[0].path.parent if files.files else files.path
        self.problems = [unread(folder / name, "this split is missing") for name in files.missing]
        if files.problem:
            self.problems.append(unread(files.path, files.problem))
        self.reader = reader
        self._copies = Copies()
        self._reading: tuple[int, Split] | None = None
        if len(files.files) > MAX_SPLITS:
            self.problems.append(
                unread(files.path, f"only its first {MAX_SPLITS:,} splits are read")
            )

    def close(self) -> None:
        """Remove the scratch copy, if there is one."""
        self._copies.close()
        self._reading = None

    @cached_property
    def split_fingerprints(self) -> list[str]:
        """For each file with content, a hash of its size and of evenly spaced samples."""
        fingerprints: list[str] = []
        for file in self.files.files:
            with self._reporting(file):
                if file.path.stat().st_size:
                    fingerprints += map(_fingerprint, (file.path, *journals_of(file.path)))
        return fingerprints

    @cached_property
    def id(self) -> RecordingId:
        """The bag's title, and an epoch that depends on its content and not on its path."""
        epoch = xxhash.xxh3_128_digest("".join(self.split_fingerprints).encode())
        title = os.fsencode(self.files.title).decode(errors="replace")
        return RecordingId(title, epoch)

    @cached_property
    def distro(self) -> str | None:
        """The ROS distro that metadata.yaml or the first readable split names."""
        if self.files.distro:
            return self.files.distro
        for file in self.files.files:
            with self._reporting(file) as report:
                return self._open(file, report).distro()
        return None

    @cached_property
    def contents(self) -> BagContents:
        """The channels, message counts and time range of all the splits together."""
        contents = BagContents()
        for file in self.files.files:
            with self._reporting(file) as report:
                contents.add(self._open(file, report).read_contents())
        return contents

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""
        if self._reading is None:
            return 0.0
        number, split = self._reading
        return (number + split.progress) / len(self.files.files)

    def position_at(self, share: float) -> int:
        """A position with about this share of the bag's bytes up to it."""
        files = self.files.files[:MAX_SPLITS]
        sizes = [file.path.stat().st_size for file in files]
        before = share * sum(sizes)
        for number, (file, size) in enumerate(zip(files, sizes, strict=True)):
            if before < size:
                with self._reporting(file) as report:
                    inside = self._open(file, report).position_at(before / size)
                    return (number << SPLIT_SHIFT) + inside
            before -= size
        return START

    def batches(
        self,
        after: int = START,
        needs: Needs = EVERYTHING,
        batch_bytes: int = BATCH_BYTES,
        until: int = LATEST,
    ) -> Iterator[MessageBatch]:
        """The messages past position `after`, up to `until`. Unwanted ones may be left out."""
        for number, file in enumerate(self.files.files[:MAX_SPLITS]):
            first = number << SPLIT_SHIFT
            if after + 1 >> SPLIT_SHIFT > number or until < first:
                continue
            with self._reporting(file) as report:
                split = self._open(file, report)
                self._reading = number, split
                last = until - first
                for read in split.batches(max(after - first, START), needs, batch_bytes, last):
                    batch = read.keep(read.position <= last)
                    if not len(batch):
                        continue
                    if batch.position[-1] >> SPLIT_SHIFT:
                        raise UnreadableError("only its first 8,388,608 chunks are read")
                    placed = replace(batch, position=batch.position + first) if first else batch
                    yield from inflate_messages(placed, batch_bytes)

    @contextmanager
    def _reporting(self, file: BagFile) -> Iterator[Report]:
        """Turn whatever stops one split into a problem, so that the others are still read."""

        def report(what: str) -> None:
            problem = unread(file.path, what)
            if len(self.problems) >= MAX_PROBLEMS:
                problem = unread(self.files.path, "there is more damage than is listed here")
            if problem not in self.problems:
                self.problems.append(problem)

        try:
            yield report
        except UnreadableError as error:
            report(str(error))
        except OSError as error:
            if error.errno in _NOT_THE_BAGS_FAULT:
                raise
            report(f"it cannot be read ({error.strerror})")

    def _open(self, file: BagFile, report: Report) -> Split:
        if not file.path.stat().st_size:
            raise UnreadableError("it is empty: the recorder stopped before it wrote anything")
        if file.storage == "ros1":
            return Ros1Split(self._readable(file, report), report)
        native = file.storage in ("mcap", "sqlite3")
        if not native and self.reader == "native":
            raise UnreadableError(f"its storage is {file.storage!r}; set reader: rosbag2_py")
        path = self._readable(file, report)
        if not native or self.reader == "rosbag2_py":
            return Rosbag2Split(path, file.storage, report)
        if file.storage == "mcap":
            return McapSplit(path, report)
        return SqliteSplit(path, report)

    def _readable(self, file: BagFile, report: Report) -> Path:
        """The file itself, or a scratch copy where reading it would mean changing it."""
        is_database = file.storage == "sqlite3"
        if not (file.compressed or (is_database and self._needs_copy(file.path))):
            return file.path
        return readable_copy(file, self._copies, report)

    def _needs_copy(self, database: Path) -> bool:
        """Whether a database needs repair, or reading it would make files beside it."""
        with database.open("rb") as stream:
            # rosbag2 makes lock files beside a database that is in SQLite's WAL mode.
            gets_locks = self.reader == "rosbag2_py" and is_in_wal_mode(stream)
        return gets_locks or bool(journals_of(database) or torn_bytes(database))


def _fingerprint(path: Path) -> str:
    """A hash of a file's size and of evenly spaced samples. Event IDs depend on it."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        digest = xxhash.xxh3_128(size.to_bytes(8, "little"))
        for sample in range(_SAMPLES + 1):
            offset = max(size - _SAMPLE_BYTES, 0) * sample // _SAMPLES
            digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
