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
from typing import TYPE_CHECKING, Any, NamedTuple

from thadam_ros.cli.options import add_generation_options
from thadam_ros.cli.progress import hide
from thadam_ros.model.errors import INCOMPLETE, ThadamError, UsageError, Warnings

if TYPE_CHECKING:
    from thadam_ros.config.sources import BagConfig
    from thadam_ros.generate.sampling import TopicSample

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "bag", nargs="?", type=Path, metavar="BAG", help="a bag, or a folder of bags"
    )
    source.add_argument(
        "--live", action="store_true", help="listen to the live topics for a moment"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write; the default is standard output",
    )
    parser.add_argument(
        "--update", action="store_true", help="add what is new to FILE, and keep your edits"
    )
    add_generation_options(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.config.document import read_options
    from thadam_ros.config.pipeline import Pipeline, read_pipeline_text
    from thadam_ros.conversion.generated import draft_pipeline
    from thadam_ros.conversion.sources import bag_config
    from thadam_ros.generate.pipeline_file import new_file
    from thadam_ros.generate.proposals import GenerationOptions, read_history
    from thadam_ros.system.disk import default_data_dir, replace_file

    if args.update and not args.output:
        raise UsageError("--update needs the file to update; name it with -o")
    if args.output and args.output.exists() and not args.update:
        raise UsageError(f"{args.output} exists; add --update to keep its edits, or remove it")
    path = args.output or Path("pipeline.yaml")
    config = bag_config(
        topics=args.topics, exclude=args.exclude, msg_dirs=args.msg_dirs, distro=args.distro
    )
    found = _listen(config, args.with_blobs) if args.live else _read_bag(args.bag, config, path)

    exists = args.update and path.exists()
    text = read_pipeline_text(path) if exists else new_file({"data_dir": "./data"}, found.source)
    generation = GenerationOptions(args.with_blobs, args.joints_by_name)
    data_dir = read_options(text, str(path)).pipeline.data_dir
    history = read_history(path.absolute().parent / data_dir if data_dir else default_data_dir())
    draft = draft_pipeline(found.samples, generation, text, path, history)
    warn = Warnings()
    for problem in draft.problems:
        warn(problem)
    if not draft.proposals and not exists:
        raise ThadamError("no topic with readable messages was found, so there is nothing to write")
    datasets = len(Pipeline.parse(draft.text, path).datasets)
    if args.output:
        replace_file(path.resolve(), draft.text.encode())
        log.info("%s has %d datasets; run it with: thadam run %s", path, datasets, path)
    else:
        hide()
        sys.stdout.write(draft.text)
    return INCOMPLETE if found.is_incomplete or draft.problems else 0


class _Found(NamedTuple):
    """The source to write, its topics, and whether some of it could not be read."""

    source: dict[str, Any]
    samples: list[TopicSample]
    is_incomplete: bool


def _listen(config: BagConfig, with_blobs: bool) -> _Found:
    try:
        from thadam_ros.ros.main import sample_live
    except ImportError as error:
        raise ThadamError(f"--live needs ROS 2 ({error}); source its setup file") from error
    source: dict[str, Any] = {"id": "robot", "kind": "ros2_live"}
    if config.msg_dirs:
        source["config"] = {"msg_dirs": config.msg_dirs}
    return _Found(source, *sample_live(config, with_blobs))


def _read_bag(bag: Path, config: BagConfig, pipeline_file: Path) -> _Found:
    from thadam_ros.bags.bag import Bag
    from thadam_ros.bags.recordings import find_bags
    from thadam_ros.conversion.generated import bag_source
    from thadam_ros.conversion.sources import sample_bags

    samples = sample_bags(map(Bag, find_bags(bag)), config, Path())
    for problem in samples.problems:
        log.warning("%s", problem)
    listed = str(bag) if bag.is_absolute() else os.path.relpath(bag, pipeline_file.resolve().parent)
    return _Found(bag_source("bag", [listed], config), samples.topics, bool(samples.problems))
