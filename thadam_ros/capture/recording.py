"""The live recording's entry in the catalog."""

from __future__ import annotations

from dataclasses import replace

from thadam_ros.model.batch import RecordingId
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.records import RecordingEntry
from thadam_ros.system.machine import Machine

_MAX_PROBLEMS = 100


class LiveRecording:
    """Keeps the entry's title and problems up to date, as of the folder's next commit."""

    def __init__(self, folder: DataFolder, epoch: str, machine: Machine | None) -> None:
        self.epoch = epoch
        self.machine = machine
        self.new_problems: list[str] = []
        """Those that this process has met."""
        self._folder = folder
        self._entry = folder.catalog.recordings().get(epoch) or RecordingEntry(epoch, "")

    @property
    def id(self) -> RecordingId:
        """The name and the epoch that its rows carry."""
        return self._entry.id

    def set_title(self, title: str) -> None:
        """Name it after the node."""
        self._save(replace(self._entry, title=title))

    def add_problem(self, problem: str) -> None:
        """Record for `inspect` and the report that some input is in no table."""
        if problem not in self.new_problems:
            self.new_problems.append(problem)
            entry = self._entry.with_problems([problem])
            self._save(replace(entry, problems=entry.problems[-_MAX_PROBLEMS:]))

    def _save(self, entry: RecordingEntry) -> None:
        self._entry = entry
        self._folder.pending.recordings[self.epoch] = entry
