"""Turn what a crash left in the write-ahead log (WAL) into Parquet.

The node does this by itself when it starts. This command needs no ROS and no pipeline file.

example:
  thadam recover ~/.ros/thadam
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.terminal import conclude


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument(
        "--close-windows",
        action="store_true",
        help="also write the open windows of window steps, as partial",
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.capture.recovery import recover

    return conclude(recover(args.data_dir, args.close_windows), can_overwrite=False)
