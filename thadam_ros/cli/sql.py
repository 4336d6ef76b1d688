"""Run a SQL query in DuckDB, in which each topic is a table. With no query, list the tables.

examples:
  thadam sql my_bag 'SELECT max("twist.twist.linear.x") FROM odom'
  thadam sql all_bags/ 'SELECT * FROM recordings' -o recordings.csv

rules:
  - A table includes all of its schema versions. If it is in several sinks, call it `sink.table`.
  - If a table of your own is called `recordings`, `tags` or `incidents`, write `thadam.tags` and so
    on for the built-in one.
  - A statement that could write a file is refused, however it is wrapped, and no extension is ever
    downloaded.
  - An interval in the result is given in seconds, and columns with the same name are numbered. A
    warning names any recording that has no rows in a table of the query.
  - Times keep their nanoseconds with DuckDB 2.0 and later. Python 3.10 has only an older version,
    so there times are cut to microseconds, and a note says so.
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options
from thadam_ros.model.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser, is_several=True)
    parser.add_argument(
        "query", nargs="*", default=[], metavar="QUERY", help="one query that only reads"
    )
    options.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    args.source, rest = options.split_sources(args.source, args.query, fewest=0)
    if len(rest) > 1:
        raise UsageError(f"{rest[0]} is no source, and a query is one argument; put it in quotes")
    args.query = next(iter(rest), None)
    return options.ask("sql", args)
