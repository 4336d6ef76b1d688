"""Run a pipeline file: bags to their end, and live sources until stopped.

examples:
  thadam run capture.yaml
  thadam run capture.yaml --bag my_bag --data-dir out

rules:
  - With `--bag`, a second run adds only the incidents that are new, and `--overwrite` deletes those
    that the file no longer gives.
  - Where a bag's log time starts again, each run has its own incidents. They are not `complete` if
    the bag is also out of order elsewhere. A bag whose log times go back all the time gets none, so
    sort it first with `ros2 bag convert`.
"""

from __future__ import annotations

import argparse
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from thadam_ros.cli.options import add_overwrite_option, add_strict_option
from thadam_ros.cli.terminal import conclude, controlled
from thadam_ros.model.errors import ThadamError
from thadam_ros.system.process import stop_on_signals

if TYPE_CHECKING:
    from thadam_ros.config.pipeline import Pipeline
    from thadam_ros.model.counts import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the pipeline file")
    parser.add_argument(
        "--data-dir", type=Path, metavar="DIR", help="write here, instead of the file's data_dir"
    )
    parser.add_argument("--bag", type=Path, help="read this bag in place of the ROS source")
    parser.add_argument(
        "--no-fastdds-repair",
        dest="fastdds_repair",
        action="store_false",
        help="leave Fast DDS's shared-memory ports as a crash has left them",
    )
    add_overwrite_option(parser)
    add_strict_option(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.bags import foresee
    from thadam_ros.config.pipeline import Pipeline
    from thadam_ros.conversion.pipeline import run_bags, run_pipeline
    from thadam_ros.conversion.sources import ConvertOptions

    def read() -> tuple[Pipeline, Path]:
        pipeline = Pipeline.load(args.config, for_capture=not args.bag)
        return pipeline, args.data_dir or pipeline.data_dir

    pipeline, data_dir = read()

    def convert(bags: Sequence[Path]) -> Result:
        with controlled() as control:
            options = ConvertOptions(overwrite=args.overwrite, control=control, foresee=foresee)
            return run_bags(pipeline, data_dir, bags, options)

    return run_pipeline(
        pipeline,
        args.bag,
        convert=convert,
        report=partial(conclude, strict=args.strict),
        capture=partial(_capture, pipeline, data_dir, read, args.fastdds_repair),
    )


def _capture(
    pipeline: Pipeline, data_dir: Path, read: Callable[[], tuple[Pipeline, Path]], may_repair: bool
) -> int:
    stop = threading.Event()
    if not pipeline.ros_source:
        from thadam_ros.mqtt import source

        with stop_on_signals(stop):
            return source.capture_live(pipeline, data_dir, stop)
    try:
        from thadam_ros.ros.main import capture_live
    except ImportError as error:
        raise ThadamError(
            f"live capture needs ROS 2 ({error}); source its setup file, or give --bag"
        ) from error
    with stop_on_signals(stop):
        return capture_live(pipeline, data_dir, stop, read, may_repair)
