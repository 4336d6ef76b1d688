"""Check a pipeline file, and show the tables that it makes.

examples:
  thadam validate capture.yaml
  thadam validate capture.yaml --bag my_bag
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from thadam_ros.cli.terminal import print_table, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="the pipeline file")
    parser.add_argument("--bag", type=Path, help="check the pointers against this bag's types")
    parser.add_argument("--verbose", action="store_true", help="list each table's columns")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.config.pipeline import Pipeline
    from thadam_ros.engine.offline.preflight import check_against_bag, memory_estimate
    from thadam_ros.model.options import format_size

    pipeline = Pipeline.load(
        args.config, partial(check_against_bag, args.bag) if args.bag else None
    )
    for table in pipeline.tables:
        say(f"{table.name}  <-  {table.match.topic}  ({len(table.columns)} columns)")
        if not args.verbose:
            continue
        rows = [(str(c.id), name, c.type, c.unit or "") for c, name in table.layout.columns]
        print_table(("id", "column", "type", "unit"), rows, indent="  ")
        say()
    say(f"config hash: {pipeline.config_hash}")
    say(f"memory estimate: {format_size(memory_estimate(pipeline))}")
    return 0
