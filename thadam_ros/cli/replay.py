"""Run a data folder's recent messages through another pipeline.

They are read from its write-ahead log (WAL), which keeps them for as long as wal.retain_for says.

example:
  thadam replay ~/.ros/thadam --config other.yaml -o replayed
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.options import add_overwrite_option
from thadam_ros.cli.terminal import conclude, controlled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder to read")
    parser.add_argument(
        "--config", type=Path, required=True, metavar="FILE", help="the pipeline file"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR2", help="the data folder to write"
    )
    add_overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.config.pipeline import Pipeline
    from thadam_ros.conversion.replay import replay

    pipeline = Pipeline.load(args.config)
    with controlled() as control:
        result = replay(args.data_dir, pipeline, args.output, args.overwrite, control)
    return conclude(result)
