"""Merge each day's small files into large ones. The rows and their order stay as they are.

example:
  thadam compact ~/.ros/thadam

rules:
  - The columns' ids and the files' metadata stay as they were too. Only neighbouring files with the
    same recording, settings and upload state are merged. The result is named after its first part
    and its last, is as old as its newest part, and is not announced on ~/segments.
  - A reader that lists a folder sees the old files or the new, and never both, even after a crash.
    One that has listed the old files fails when it opens them, and must try again.
  - It takes a file system with hard links that can exchange two folders, such as ext4, XFS or
    Btrfs. It is refused on others, and for days that lie in a container image's own layers.
  - Iceberg may refer to a portable sink's files, so those need `--portable-too`. Files that
    `iceberg` has registered are never merged.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from thadam_ros.cli.terminal import controlled, say
from thadam_ros.model.errors import INCOMPLETE, INTERRUPTED

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument(
        "--portable-too", action="store_true", help="also merge files that Iceberg may refer to"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.housekeeping.commands import compact

    with controlled() as control:
        done = compact(args.data_dir, args.portable_too, control)
    say(f"merged {done.before:,} files into {done.after:,}")
    for problem in done.problems:
        log.warning("%s", problem)
    if control.stop.is_set():
        return INTERRUPTED
    return INCOMPLETE if done.problems else 0
