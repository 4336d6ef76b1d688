"""Showing an answer: as a table on a terminal, as CSV in a pipe, or as a line on its file."""

from __future__ import annotations

import math
import sys
from typing import Any

import pyarrow as pa

from thadam_ros.cli.progress import hide
from thadam_ros.cli.terminal import print_table, say
from thadam_ros.questions.output import (
    Delivery,
    Rows,
    Writer,
    as_text_column,
    write_csv,
    write_parquet,
)
from thadam_ros.signals.calls import holds_numbers

_SHOWN_ROWS = 40
_CELL_WIDTH = 60


class Printer(Delivery):
    """A command's output, which is printed unless it has a path."""

    @property
    def returns_table(self) -> bool:
        return False

    def is_text(self, writer: Writer | None) -> bool:
        return writer is not write_parquet

    def deliver(self, rows: Rows, writer: Writer | None) -> None:
        if writer:
            super().deliver(rows, writer)
        elif sys.stdout.isatty():
            _show(rows)
        else:
            sys.stdout.flush()
            if not sys.stdout.seekable():  # What reads the pipe may print at any moment.
                hide(math.inf)
            write_csv(rows, sys.stdout.buffer, self.raw_text, is_pipe=True)

    def tell(self, written: str) -> None:
        say(f"{self.path}: {written}")


def _show(rows: Rows) -> None:
    lines: list[Any] = []
    total = 0
    for batch in rows.batches:
        lines += zip(*map(_cells, batch[: _SHOWN_ROWS - len(lines)].columns), strict=True)
        total += len(batch)
    print_table(rows.schema.names, lines)
    if total > len(lines):
        say(f"and {total - len(lines):,} more rows; -o or a pipe gets them all")


def _cells(column: pa.Array) -> list[Any]:
    shown = column if holds_numbers(column.type) else as_text_column(column)
    return list(map(_cell, shown.to_pylist()))


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and len(value) > _CELL_WIDTH:
        return value[: _CELL_WIDTH - 3] + "..."
    return "" if value is None else value
