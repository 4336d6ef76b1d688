"""Telling the files that a recording had at some moment from those that it has got since."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path

from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.times import LATEST
from thadam_ros.store.footers import numbers_in, recording_in_name
from thadam_ros.store.records import QUARANTINE, TAGS, Checkpoint
from thadam_ros.store.tree import CompactedError


class CountedFiles:
    """Those of one data folder. A table numbers each recording's files from 0, across versions."""

    def __init__(self, root: Path) -> None:
        self.overtaken: set[bytes] = set()
        """The keys of the recordings that have been seen to have newer files."""
        self._depth = len(root.parts)
        self._counts: dict[bytes, dict[str, int]] = {}

    def count(
        self, id: RecordingId, checkpoints: Iterable[Checkpoint], tag_files: int = LATEST
    ) -> None:
        """From now on, pass over a recording's files that came after these checkpoints."""
        counts = self._counts[id.key] = {TAGS: tag_files}
        for own in checkpoints:
            counts[own.key.table] = own.counts.files
            counts[f"{QUARANTINE}/{own.key.table}"] = own.counts.quarantine_files

    def among(self, paths: list[Path]) -> list[Path]:
        """These, less the newer ones."""
        return list(filterfalse(self._is_newer, paths)) if self._counts else paths

    def _is_newer(self, path: Path) -> bool:
        id = recording_in_name(path)
        if not id or id.key not in self._counts:
            return False
        folder = "/".join(path.parts[self._depth : -1]).partition(f"/{PARTITION}=")[0]
        count = self._counts[id.key].get(folder.partition(".")[0], 0)
        numbers = numbers_in(path.name)
        if numbers.start < count < numbers.stop:
            raise CompactedError(path.parent)
        if numbers.start >= count:
            self.overtaken.add(id.key)
        return numbers.start >= count
