"""Lines and tables on the terminal. Text from bags and configs is never treated as markup."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from thadam_ros.cli.progress import hide, showing_progress
from thadam_ros.model.errors import Warnings, printable
from thadam_ros.model.progress import WATCHER
from thadam_ros.system.process import stop_on_signals

if TYPE_CHECKING:
    from thadam_ros.model.counts import Control, Result

log = logging.getLogger(__name__)


def say(text: str = "") -> None:
    """Print a line of results."""
    hide()
    print(printable(text))


def print_json(data: object) -> None:
    """Print results for a program."""
    hide()
    print(json.dumps(data, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Print rows under a header. Columns of whole numbers are aligned to the right."""
    columns = range(len(header))
    aligners = [
        str.rjust if any(type(row[i]) is int for row in rows) else str.ljust for i in columns
    ]
    lines = [list(map(_cell, row)) for row in (header, *rows)]
    widths = [max(len(cells[i]) for cells in lines) for i in columns]
    for cells in lines:
        padded = [aligners[i](cells[i], widths[i]) for i in columns]
        say(indent + "  ".join(padded).rstrip())


def _cell(value: object) -> str:
    return f"{value:,}" if type(value) is int else printable(str(value)).replace("\n", "\\n")


@contextmanager
def controlled() -> Iterator[Control]:
    """Follow the progress of work that Ctrl-C stops cleanly."""
    from thadam_ros.model.counts import Control

    stop = threading.Event()
    with stop_on_signals(stop), showing_progress("working"):
        yield Control(stop, WATCHER.get())


def conclude(result: Result, strict: bool = False, can_overwrite: bool = True) -> int:
    """Print the closing table and what could not be read, and return the exit status."""
    fed = {name: own for name, own in result.tables.items() if own.matched > own.skipped}
    if fed:
        rows = [(name, c.written, c.flagged, c.quarantined, c.files) for name, c in fed.items()]
        print_table(("table", "rows", "flagged", "rejected", "files"), rows)
    if unfed := [name for name in result.tables if name not in fed]:
        hint = "" if fed else "; check the topics and the time range with `thadam inspect BAG`"
        log.info("this input has no messages for %s%s", ", ".join(unfed), hint)
    if with_files := [name for name, counts in fed.items() if counts.files]:
        largest = max(with_files, key=lambda name: fed[name].written)
        folder = str(result.data_dir / largest)
        say(f"\nOpen one with:  import pandas as pd; df = pd.read_parquet({folder!r})")
        if result.missing_files:
            log.warning(
                "%d of these files have been moved or deleted; --overwrite makes them again",
                result.missing_files,
            )
        elif not result.added_rows and not result.interrupted:
            hint = "; --overwrite would make them again" * can_overwrite
            log.info("these rows were there already%s", hint)
    warn = Warnings()
    for problem in result.problems:
        warn(problem)
    if result.interrupted:
        log.warning("interrupted; run the same command again to resume")
    return result.exit_status(strict)
