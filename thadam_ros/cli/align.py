"""Join datasets into one wide table on a common time base.

examples:
  thadam align out --on joint_states --with imu_data odom:linear:50ms -o wide.parquet
  thadam align my_bag --on /odom --with /imu --rate 50 --method linear -o wide.csv

rules:
  - `linear` needs a sample within the tolerance on each side, and never extrapolates. It blends
    floats, and lists of floats whose lengths and joint names agree. Columns `x`, `y`, `z` and `w`
    under one prefix turn as a quaternion (slerp), in lists too. Other columns, and the age, are
    those of the earlier sample. Between samples in different frames it gives nulls, and it refuses
    a /tf that has several frames.
  - Of several samples with one time, `previous` takes the last. Of two that are equally close,
    `nearest` takes the earlier.
  - A column for one joint, such as `--joints-by-name` makes, is matched on the rows that have it.
  - Rows never match across recordings, runs, or the robots that identity levels tell apart. A table
    with fewer levels than the `--on` table is shared by those robots, and one with more is refused.
  - An output whose extension is not known gets Parquet. Values wait in scratch files, and are
    fetched about 16 MiB at a time.
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser, "data_dir")
    parser.add_argument(
        "--on",
        required=True,
        metavar="A",
        help="the dataset that gives the rows, or with --rate the span of time",
    )
    parser.add_argument(
        "--with",
        dest="others",
        nargs="+",
        action="extend",
        default=[],
        metavar="B",
        help="the datasets to match to it; each may end in a :METHOD:TOLERANCE of its own",
    )
    options.add_join_options(parser)
    options.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    return options.ask("align", args)
