"""Progress and tables on the terminal. Text from bags and configs is never treated as markup."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from thadam_ros.model.errors import printable
from thadam_ros.system.process import stop_on_signals

if TYPE_CHECKING:
    from thadam_ros.engine.offline.conversion import Result
    from thadam_ros.engine.offline.recording import Control

log = logging.getLogger(__name__)


def say(text: str = "") -> None:
    print(printable(text))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Columns of whole numbers are aligned to the right."""
    numeric = [any(type(row[i]) is int for row in rows) for i in range(len(header))]
    cells = [
        [
            f"{cell:,}" if type(cell) is int else printable(str(cell)).replace("\n", "\\n")
            for cell in row
        ]
        for row in (header, *rows)
    ]
    widths = [max(len(row[i]) for row in cells) for i in range(len(header))]
    for row in cells:
        padded = (
            c.rjust(w) if right else c.ljust(w)
            for c, w, right in zip(row, widths, numeric, strict=True)
        )
        print(indent + "  ".join(padded).rstrip())


@contextmanager
def controlled() -> Iterator[Control]:
    """Show progress if there is a terminal, and let Ctrl-C stop the work cleanly."""
    from thadam_ros.engine.offline.recording import Control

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
        with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task, began, read = bar.add_task("reading", total=None), time.monotonic(), 0

            def advance(share: float, messages: int) -> None:
                nonlocal read
                read += messages
                rate = f"{read / (time.monotonic() - began):,.0f} msg/s"
                bar.update(task, total=1, completed=share, description=rate)

            yield Control(stop, advance)


def conclude(result: Result, strict: bool = False) -> int:
    """Print the closing table and what could not be read, and return the exit status."""
    rows = [
        (name, t.written, t.uncertain + t.bad, t.rejected + t.rows_rejected, t.files)
        for name, t in result.tables.items()
        if t.matched > t.skipped
    ]
    if rows:
        print_table(("table", "rows", "flagged", "rejected", "files"), rows)
    if unfed := [name for name, t in result.tables.items() if t.matched == t.skipped]:
        hint = "" if rows else "; check the topics and the time range with `thadam inspect BAG`"
        log.info("this input has no messages for %s%s", ", ".join(unfed), hint)
    if filled := [row for row in rows if row[4]]:
        folder = str(result.data_dir / max(filled, key=lambda row: row[1])[0])
        say(f"\nOpen one with:  import pandas as pd; df = pd.read_parquet({folder!r})")
        if not result.added_rows and not result.interrupted:
            log.info("these rows were there already; --overwrite would make them again")
    for problem in result.problems:
        log.warning("%s", problem)
    if result.interrupted:
        log.warning("interrupted; run the same command again to resume")
    return result.exit_status(strict)
