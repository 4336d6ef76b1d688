"""Progress and tables on the terminal. Text from bags and configs is never treated as markup."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from thadam_ros.model.errors import Warnings, printable
from thadam_ros.system.process import stop_on_signals

if TYPE_CHECKING:
    from thadam_ros.model.counts import Control, Result

log = logging.getLogger(__name__)


def say(text: str = "") -> None:
    """Print a line of results."""
    print(printable(text))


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
        print(indent + "  ".join(padded).rstrip())


def _cell(value: object) -> str:
    return f"{value:,}" if type(value) is int else printable(str(value)).replace("\n", "\\n")


@contextmanager
def controlled() -> Iterator[Control]:
    """Show progress if there is a terminal, and let Ctrl-C stop the work cleanly."""
    from thadam_ros.model.counts import Control

    stop = threading.Event()
    with stop_on_signals(stop):
        if not sys.stderr.isatty():
            yield Control(stop)
            return
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.description}"),
            bars.TimeRemainingColumn(),
            bars.TextColumn("left"),
        )
        # It has no thread to refresh it, because a process with threads cannot fork its workers.
        console = Console(stderr=True)
        with bars.Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
            task = bar.add_task("reading", total=None)
            began = time.monotonic()
            read = 0

            def advance(share: float, messages: int) -> None:
                nonlocal read
                read += messages
                rate = f"{read / (time.monotonic() - began):,.0f} msg/s"
                bar.update(task, total=1, completed=share, description=rate, refresh=True)

            yield Control(stop, advance)


def conclude(result: Result, strict: bool = False) -> int:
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
            log.info("these rows were there already; --overwrite would make them again")
    warn = Warnings()
    for problem in result.problems:
        warn(problem)
    if result.interrupted:
        log.warning("interrupted; run the same command again to resume")
    return result.exit_status(strict)
