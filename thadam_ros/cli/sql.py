"""Run a SQL query in DuckDB, in which each topic is a table. With no query, list the tables.

examples:
  thadam sql my_bag 'SELECT max("twist.twist.linear.x") FROM odom'
  thadam sql all_bags/ 'SELECT * FROM recordings' -o recordings.csv
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_source_options(parser)
    parser.add_argument("query", nargs="?", metavar="QUERY", help="one query that only reads")
    reading.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.questions.sql import answer_sql

    writer = reading.chosen_writer(args)
    with reading.source_of(args, args.source) as source, answer_sql(source, args.query) as rows:
        return reading.deliver(rows, source, args, writer)
