"""What the commands that ask a source something share: its options, and showing the answer."""

from __future__ import annotations

import argparse
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from thadam_ros.cli.bag_options import add_definition_options, add_time_options
from thadam_ros.cli.terminal import print_table, say
from thadam_ros.model.errors import INCOMPLETE

if TYPE_CHECKING:
    from thadam_ros.questions.output import Rows, Writer
    from thadam_ros.source.source import Source

_SHOWN_ROWS = 40
_CELL_WIDTH = 60


def add_source_options(parser: argparse.ArgumentParser, dest: str = "source") -> None:
    """Add SOURCE, and the options that select from it."""
    parser.add_argument(
        dest, type=Path, metavar="SOURCE", help="a bag, a data folder, or a folder of either"
    )
    group = parser.add_argument_group("selecting from the source")
    group.add_argument(
        "--recording",
        action="append",
        help="only this recording: its name, the start of that, or its bag; may be repeated",
    )
    add_time_options(group)
    group.add_argument(
        "--last", metavar="DURATION", help="only this much of the end of each recording"
    )
    group.add_argument(
        "--tag",
        action="append",
        metavar="KEY=VALUE",
        help="only what was recorded under this tag; may be repeated",
    )
    add_definition_options(parser)


def add_output_options(parser: argparse.ArgumentParser, more: str = "") -> None:
    """Add `-o` and `--raw-text`."""
    formats = f"a .csv, .parquet or .jsonl file{more}"
    otherwise = "without it, a terminal gets a table and a pipe gets CSV"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=f"{formats}; {otherwise}")
    parser.add_argument(
        "--raw-text",
        action="store_true",
        help="in CSV, leave as it is text that a spreadsheet or a terminal would run",
    )


def add_rules_option(parser: argparse.ArgumentParser) -> None:
    """Add `--rules`."""
    about = "also judge by the expect and ignore lists of this file, which may be a pipeline file"
    parser.add_argument("--rules", type=Path, metavar="FILE", help=about)


def add_join_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how series are matched in time."""
    parser.add_argument(
        "--clock",
        choices=("header", "publish", "log", "event", "sim"),
        help="which time to match on; the default is event time if all of it is on one clock, "
        "and else log time",
    )
    parser.add_argument(
        "--method",
        choices=("previous", "nearest", "linear"),
        default="previous",
        help="which sample a row gets; the default is previous",
    )
    parser.add_argument(
        "--tolerance", metavar="DURATION", help="a sample further from a row than this gives nulls"
    )
    parser.add_argument("--rate", type=float, metavar="HZ", help="make rows at this fixed rate")


def source_of(
    args: argparse.Namespace, path: Path, warns: bool = True
) -> AbstractContextManager[Source]:
    """The source that the command line names."""
    from thadam_ros.api.questions import SourceOptions, open_source

    options: Any = {name: getattr(args, name) for name in SourceOptions.__annotations__}
    return open_source(path, args.output, options, warns)


def chosen_writer(args: argparse.Namespace, **others: Writer) -> Writer | None:
    """The writer of `-o`, which is checked before any work is done."""
    from thadam_ros.questions.output import writer_for

    return writer_for(args.output, args.raw_text, **others) if args.output else None


def deliver(rows: Rows, source: Source, args: argparse.Namespace, writer: Writer | None) -> int:
    """Write or show an answer, and return the exit status."""
    from thadam_ros.questions.output import save_rows, write_csv

    if writer:
        count = save_rows(rows, args.output, writer)
        say(f"{args.output}: {count:,} rows, {len(rows.schema)} columns")
    elif sys.stdout.isatty():
        _show(rows)
    else:
        sys.stdout.flush()
        write_csv(rows, sys.stdout.buffer, args.raw_text, is_pipe=True)
    return INCOMPLETE if source.problems else 0


def _show(rows: Rows) -> None:
    lines: list[Any] = []
    total = 0
    for batch in rows.batches:
        lines += zip(*map(_cells, batch[: _SHOWN_ROWS - len(lines)].columns), strict=True)
        total += len(batch)
    print_table(rows.schema.names, lines)
    if total > len(lines):
        say(f"and {total - len(lines):,} more rows; -o or a pipe gets them all")


def _cells(column: Any) -> list[Any]:
    from thadam_ros.questions.output import as_text_column
    from thadam_ros.signals.functions import holds_numbers

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.6g}"
        if isinstance(value, str) and len(value) > _CELL_WIDTH:
            return value[: _CELL_WIDTH - 3] + "..."
        return "" if value is None else value

    shown = column if holds_numbers(column.type) else as_text_column(column)
    return list(map(cell, shown.to_pylist()))
