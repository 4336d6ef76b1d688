"""What a caller gives to a run in order to steer it, and what it gets back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import INCOMPLETE, INTERRUPTED
from thadam_ros.model.problems import Problem


def _ignore_progress(share: float, messages: int) -> None:
    pass


@dataclass(frozen=True)
class Control:
    """Lets the caller follow a conversion, and stop it."""

    stop: threading.Event = field(default_factory=threading.Event)
    """Set it, from any thread, to stop. The same call resumes later."""
    progress: Callable[[float, int], None] = _ignore_progress
    """It is called with the share that is done, from 0 to 1, and the messages just read."""

    def for_part(self, number: int, parts: int) -> Control:
        """The control of one of several equal parts of the run, counted from 0."""

        def progress(share: float, messages: int) -> None:
            self.progress((number + share) / parts, messages)

        return Control(self.stop, progress)


@dataclass
class Result:
    """What a data folder now holds for the recordings that were asked for."""

    data_dir: Path
    """The data folder."""
    tables: dict[str, TableCounts] = field(default_factory=dict)
    """Each table's counts, by its folder in `data_dir`. They include `written`, `flagged`,
    `quarantined`, `files`, and all that `thadam inspect` shows."""
    problems: list[str] = field(default_factory=list)
    """Input that could not be read."""
    added_rows: int = 0
    """How many rows this run added."""
    interrupted: bool = False
    """Whether it was stopped before the end."""
    missing_files: int = 0
    """How many of the tables' files have been moved away or deleted since they were written."""

    def add_problems(self, problems: Iterable[Problem | str]) -> None:
        """List these too, each once."""
        self.problems = list(dict.fromkeys([*self.problems, *map(str, problems)]))

    def exit_status(self, strict: bool = False) -> int:
        """The status that the command exits with. With `strict`, any reject counts as a problem."""
        if self.interrupted:
            return INTERRUPTED
        has_rejects = any(counts.quarantined for counts in self.tables.values())
        return INCOMPLETE if self.problems or (strict and has_rejects) else 0
