"""Join datasets into one wide table on a common time base.

examples:
  thadam align out --on joint_states --with imu_data odom:linear:50ms -o wide.parquet
  thadam align my_bag --on /odom --with /imu --rate 50 --method linear -o wide.csv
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
