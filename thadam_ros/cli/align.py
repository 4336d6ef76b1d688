"""Join datasets into one wide Parquet table on a common time base.

examples:
  thadam align out --on joint_states --with imu_data odom -o wide.parquet
  thadam align out --on odom --with imu --rate 50 --method linear --tolerance 100ms -o wide.parquet
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument(
        "--on", required=True, metavar="A", help="the dataset whose rows or span is used"
    )
    parser.add_argument(
        "--with",
        dest="others",
        nargs="+",
        action="extend",
        default=[],
        metavar="B",
        help="the datasets to match to it",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="a Parquet file"
    )
    parser.add_argument(
        "--clock",
        choices=("header", "publish", "log", "event"),
        help="the default is event time if the domains agree, and else log time",
    )
    parser.add_argument("--method", choices=("previous", "nearest", "linear"), default="previous")
    parser.add_argument("--tolerance", metavar="DURATION", help="samples further away give nulls")
    parser.add_argument(
        "--rate", type=float, metavar="HZ", help="use a fixed rate instead of A's rows"
    )
    parser.add_argument(
        "--drop-bad", action="store_true", help="leave out rows whose quality is bad"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.analysis.alignment import align
    from thadam_ros.analysis.tables import open_file

    align(**vars(args))
    written = open_file(args.output).metadata
    say(f"{args.output}: {written.num_rows:,} rows, {written.num_columns} columns")
    return 0
