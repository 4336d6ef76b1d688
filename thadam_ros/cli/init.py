"""Write a pipeline file with a dataset for each topic of a bag, or of the running robot.

examples:
  thadam init my_bag -o pipeline.yaml
  thadam init --live -o pipeline.yaml --update
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
from pathlib import Path

from thadam_ros.cli.bag_options import add_generation_options
from thadam_ros.model.errors import ThadamError, UsageError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "bag", nargs="?", type=Path, metavar="BAG", help="a bag, or a folder of bags"
    )
    source.add_argument(
        "--live", action="store_true", help="listen to the live topics for a moment"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the default is stdout")
    parser.add_argument(
        "--update", action="store_true", help="add what is new to FILE, keeping edits"
    )
    add_generation_options(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api import bag_overrides
    from thadam_ros.bags.discovery import find_bags
    from thadam_ros.config.pipeline import Pipeline, read_pipeline_text
    from thadam_ros.config.sources import BagConfig
    from thadam_ros.engine.offline.bag_runs import bag_source, draft_pipeline, sample_bags
    from thadam_ros.generate.pipeline_file import new_file
    from thadam_ros.generate.proposals import GenerationOptions
    from thadam_ros.system.disk import replace_file

    if args.update and not args.output:
        raise UsageError("--update needs the file to update; name it with -o")
    if args.output and args.output.exists() and not args.update:
        raise UsageError(f"{args.output} exists; add --update to keep its edits, or remove it")
    path = args.output or Path("pipeline.yaml")
    overrides = bag_overrides(args.topics, args.exclude, None, None, args.msg_dirs, args.distro)
    config = BagConfig().model_copy(update=overrides)
    problems, incomplete = list[str](), False
    if args.live:
        try:
            from thadam_ros.ros.listen import sample_live
        except ImportError as error:
            raise ThadamError(f"--live needs ROS 2 ({error}); source its setup file") from error
        samples, incomplete = sample_live(config, args.with_blobs)
        source = {"id": "robot", "kind": "ros2_live"} | (
            {"config": {"msg_dirs": config.msg_dirs}} if config.msg_dirs else {}
        )
    else:
        samples, problems = sample_bags(find_bags(args.bag), config, Path())
        given = (
            args.bag if args.bag.is_absolute() else os.path.relpath(args.bag, path.resolve().parent)
        )
        source = bag_source("bag", [str(given)], config)

    exists = args.update and path.exists()
    text = read_pipeline_text(path) if exists else new_file({"data_dir": "./data"}, source)
    draft = draft_pipeline(
        samples, GenerationOptions(args.with_blobs, args.joints_by_name), text, path
    )
    for problem in (*problems, *draft.problems):
        log.warning("%s", problem)
    if not draft.proposals and not exists:
        raise ThadamError("no topic with readable messages was found, so there is nothing to write")
    datasets = len(Pipeline.parse(draft.text, path).datasets)
    if args.output:
        replace_file(path.resolve(), draft.text.encode())
        log.info("%s has %d datasets; run it with: thadam run %s", path, datasets, path)
    else:
        sys.stdout.write(draft.text)
    return 3 if incomplete or problems or draft.problems else 0
