"""A bag as one recording, whatever its storage, compression and number of splits."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import xxhash

from thadam_ros.bags.compression import inflate_file, inflate_messages
from thadam_ros.bags.discovery import BagFile, BagFiles
from thadam_ros.bags.mcap_reader import McapSplit
from thadam_ros.bags.needs import EVERYTHING, Needs
from thadam_ros.bags.rosbag2_reader import Rosbag2Split
from thadam_ros.bags.split import BATCH_BYTES, BagContents, Report, Split
from thadam_ros.bags.sqlite_reader import SqliteSplit, apply_journal, is_in_wal_mode, torn_bytes
from thadam_ros.model.batch import START, MessageBatch, RecordingId
from thadam_ros.model.errors import UnreadableError
from thadam_ros.system.scratch import scratch_folder

SPLIT_SHIFT = 49
"""A position in a bag is `split << SPLIT_SHIFT | position in the split`."""
MAX_SPLITS = 2 ** (63 - SPLIT_SHIFT)
MAX_PROBLEMS = 100
_NOT_THE_BAGS_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENOMEM)
_SAMPLES = 16
_SAMPLE_BYTES = 16_384


class Bag:
    """Reads a bag and never writes into it. Close it to free any decompressed copy."""

    def __init__(self, files: BagFiles, reader: str = "auto") -> None:
        self.files = files
        folder = files.files[0].path.parent if files.files else files.path
        self.problems = [f"{folder / name}: this split is missing" for name in files.missing]
        if files.problem:
            self.problems.append(f"{files.path}: {files.problem}")
        self._reader = reader
        self._cleanup = ExitStack()
        self._scratch: Path | None = None
        self._copied: Path | None = None
        self._reading: tuple[int, Split] | None = None
        if len(files.files) > MAX_SPLITS:
            self.problems.append(f"{files.path}: only its first {MAX_SPLITS:,} splits are read")

    def __enter__(self) -> Bag:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the scratch copy, if there is one."""
        self._cleanup.close()
        self._scratch = None
        self._copied = None

    @cached_property
    def split_fingerprints(self) -> list[str]:
        """For each file with content, a hash of its size and of evenly spaced samples."""
        fingerprints: list[str] = []
        for file in self.files.files:
            with self._reporting(file):
                if file.path.stat().st_size:
                    fingerprints += map(_fingerprint, (file.path, *_journals(file.path)))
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

    def batches(
        self, after: int = START, needs: Needs = EVERYTHING, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[MessageBatch]:
        """The messages past position `after`, split by split. Unwanted ones may be left out."""
        for number, file in enumerate(self.files.files[:MAX_SPLITS]):
            first = number << SPLIT_SHIFT
            if after >> SPLIT_SHIFT > number:
                continue
            with self._reporting(file) as report:
                split = self._open(file, report)
                self._reading = number, split
                for batch in split.batches(max(after - first, START), needs, batch_bytes):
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
            problem = f"{file.path}: {what}"
            if len(self.problems) >= MAX_PROBLEMS:
                problem = f"{self.files.path}: there is more damage than is listed here"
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
            raise UnreadableError("it is a ROS 1 bag; convert it with rosbags-convert first")
        native = file.storage in ("mcap", "sqlite3")
        if not native and self._reader == "native":
            raise UnreadableError(f"its storage is {file.storage!r}; set reader: rosbag2_py")
        path = self._readable(file, report)
        if not native or self._reader == "rosbag2_py":
            return Rosbag2Split(path, file.storage, report)
        if file.storage == "mcap":
            return McapSplit(path, report)
        return SqliteSplit(path, report)

    def _readable(self, file: BagFile, report: Report) -> Path:
        """The file itself, or a scratch copy where reading it would mean changing it."""
        is_database = file.storage == "sqlite3"
        if not (file.compressed or (is_database and self._needs_copy(file.path))):
            return file.path
        if self._copied != file.path or not self._scratch:
            self.close()
            self._scratch = self._cleanup.enter_context(scratch_folder())
        copy = self._scratch / ("split.db3" if is_database else "split.mcap")
        if self._copied != file.path:
            _copy_and_repair(file, copy, report)
            self._copied = file.path
        return copy

    def _needs_copy(self, database: Path) -> bool:
        """Whether a database needs repair, or reading it would make files beside it."""
        with database.open("rb") as stream:
            # rosbag2 makes lock files beside a database that is in SQLite's WAL mode.
            gets_locks = self._reader == "rosbag2_py" and is_in_wal_mode(stream)
        return gets_locks or bool(_journals(database) or torn_bytes(database))


def _copy_and_repair(file: BagFile, copy: Path, report: Report) -> None:
    """Write a decompressed copy of `file`, with no torn page and with its journal applied."""
    if file.compressed:
        inflate_file(file.path, copy, report)
    else:
        for source in (file.path, *_journals(file.path)):
            suffix = source.name.removeprefix(file.path.name)
            shutil.copyfile(source, f"{copy}{suffix}")
    if file.storage == "sqlite3":
        torn = torn_bytes(copy)
        if torn:
            os.truncate(copy, copy.stat().st_size - torn)
            report("it is cut short in the middle of a page")
    if _journals(copy):
        apply_journal(copy)


def _journals(path: Path) -> list[Path]:
    """The SQLite journals beside `path` that are not empty."""
    sidecars = (Path(f"{path}{suffix}") for suffix in ("-wal", "-journal"))
    return [sidecar for sidecar in sidecars if sidecar.is_file() and sidecar.stat().st_size]


def _fingerprint(path: Path) -> str:
    """A hash of a file's size and of evenly spaced samples. Event IDs depend on it."""
    with path.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        digest = xxhash.xxh3_128(size.to_bytes(8, "little"))
        for sample in range(_SAMPLES + 1):
            offset = max(size - _SAMPLE_BYTES, 0) * sample // _SAMPLES
            digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
