"""Check a pipeline file, and show the tables that it makes.

examples:
  thadam validate capture.yaml
  thadam validate capture.yaml --bag my_bag
  thadam validate capture.yaml --data-dir ~/.ros/thadam
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from thadam_ros.cli.terminal import print_table, say
from thadam_ros.model.errors import Checks, UsageError

if TYPE_CHECKING:
    from thadam_ros.config.pipeline import Pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the pipeline file")
    parser.add_argument(
        "--bag",
        type=Path,
        help="check that this bag has the fields, keys and constants that are read",
    )
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="check that the node would start on this folder",
    )
    parser.add_argument("--verbose", action="store_true", help="list each table's columns")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.config.pipeline import Pipeline
    from thadam_ros.conversion.sources import check_against_bag, memory_estimate
    from thadam_ros.evaluation.validation import check_expressions
    from thadam_ros.model.options import format_size
    from thadam_ros.transforms.assets import MAX_ASSETS

    def more_checks(pipeline: Pipeline, checks: Checks) -> None:
        if args.bag:
            check_against_bag(args.bag, pipeline, checks)
        check_expressions(args.bag, pipeline, checks)

    for_capture = bool(args.data_dir or not args.bag)
    pipeline = Pipeline.load(args.config, more_checks, for_capture)
    if for_capture and (args.data_dir or (pipeline.is_live and pipeline.options.pipeline.data_dir)):
        _check_as_the_node_does(pipeline, args.data_dir or pipeline.data_dir)
    for table in pipeline.tables:
        say(f"{table.name}  <-  {table.match.topic}  ({len(table.columns)} columns)")
        if not args.verbose:
            continue
        rows = [(str(c.id), name, c.type, c.unit or "") for c, name in table.layout.columns]
        print_table(("id", "column", "type", "unit"), rows, indent="  ")
        say()
    if pipeline.is_automatic:
        say(f"each {'other ' if pipeline.tables else ''}topic gets a generated table")
    for name in dict.fromkeys(step.dataset for step in pipeline.steps_on_generated):
        say(f"the steps of {name} are checked wherever that table has been generated")
    say(f"config hash: {pipeline.config_hash}")
    estimate = memory_estimate(pipeline)
    say(f"memory estimate: {format_size(estimate)}")
    if each := sum(table.bytes_per_asset for table in pipeline.tables):
        most = format_size(estimate + MAX_ASSETS * each)
        say(f"  and up to {format_size(each)} more for each asset that its steps follow:")
        say(f"  {most} in all at the limit of {MAX_ASSETS:,} assets")
    say(f"{args.config} has no mistakes")
    return 0


def _check_as_the_node_does(pipeline: Pipeline, data_dir: Path) -> None:
    from thadam_ros.capture.metrics import check_metrics
    from thadam_ros.generate.proposals import read_history
    from thadam_ros.mqtt.source import check_mqtt_sources
    from thadam_ros.store.folder import check_catalog_exists
    from thadam_ros.tables.live import check_can_start

    if data_dir.exists() and not data_dir.is_dir():
        raise UsageError(f"{data_dir} is not a folder")
    check_catalog_exists(data_dir)
    check_can_start(pipeline, data_dir, read_history(data_dir))
    check_mqtt_sources(pipeline)
    check_metrics(pipeline.options.metrics)
