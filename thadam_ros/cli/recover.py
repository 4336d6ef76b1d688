"""Turn what a crash left in the write-ahead log (WAL) into Parquet.

The node does this by itself when it starts. This command needs no ROS and no pipeline file.

example:
  thadam recover ~/.ros/thadam

rules:
  - A catalog that is corrupt or missing is rebuilt from the Parquet files and state/live.json, and
    the exit status is then 3. Without that file, the WAL is moved to a folder that the message
    names.
  - A rebuild loses the counts of dropped and filtered messages, open windows, the keys by which
    duplicates are known, and perhaps incidents that were not yet written. Tags keep their rows.
  - It does not know of files that you had moved away, so any of their messages that the WAL still
    has are written again. It forgets what was uploaded, so each file is compared with its copy. A
    bag that was converted into the folder needs `--overwrite` the next time.
  - What a slow disk left in the spool is appended first. If the WAL has no room for it, the command
    fails and keeps it. The node instead counts it as dropped, and starts.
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
