"""Run a SQL query in DuckDB, in which each topic is a table. With no query, list the tables.

examples:
  thadam sql my_bag 'SELECT max("twist.twist.linear.x") FROM odom'
  thadam sql all_bags/ 'SELECT * FROM recordings' -o recordings.csv
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    parser.add_argument("query", nargs="?", metavar="QUERY", help="one query that only reads")
    options.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    return options.ask("sql", args)
