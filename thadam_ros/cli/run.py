"""Run a pipeline file: bags to their end, and live sources until stopped.

examples:
  thadam run capture.yaml
  thadam run capture.yaml --bag my_bag --data-dir out
"""

from __future__ import annotations

import argparse
import threading
from pathlib import Path

from thadam_ros.cli.bag_options import add_overwrite_option
from thadam_ros.cli.terminal import conclude, controlled
from thadam_ros.model.errors import ThadamError
from thadam_ros.system.process import stop_on_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the pipeline file")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="write here instead")
    parser.add_argument("--bag", type=Path, help="read this bag in place of the ROS source")
    add_overwrite_option(parser)
    parser.add_argument("--strict", action="store_true", help="exit 3 if any message is rejected")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.config.pipeline import Pipeline
    from thadam_ros.engine.offline.bag_runs import Run, run_bags

    pipeline = Pipeline.load(args.config)
    data_dir, status = args.data_dir or pipeline.data_dir, 0
    if args.bag or pipeline.has_bags:
        with controlled() as control:
            bags = [args.bag] if args.bag else []
            result = run_bags(
                pipeline, data_dir, bags, Run(overwrite=args.overwrite, control=control)
            )
        status = conclude(result, args.strict)
        if args.bag or result.interrupted or not pipeline.is_live:
            return status

    if pipeline.ros_source:
        try:
            from thadam_ros.ros.main import capture_live
        except ImportError as error:
            raise ThadamError(
                f"live capture needs ROS 2 ({error}); source its setup file, or give --bag"
            ) from error
    else:
        from thadam_ros.mqtt.source import capture_live
    with stop_on_signals(stop := threading.Event()):
        return capture_live(pipeline, data_dir, stop) or status
