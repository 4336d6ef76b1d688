"""Turn bags into Parquet tables. A second run resumes, and adds no row twice.

examples:
  thadam convert my_bag -o out
  thadam convert all_bags/ -o out --topics /odom '/imu/#' --jobs 4
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.options import (
    add_generation_options,
    add_overwrite_option,
    add_strict_option,
    add_time_options,
)
from thadam_ros.cli.terminal import conclude, controlled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bags", nargs="+", type=Path, metavar="BAG", help="a bag, or a folder of bags"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the data folder to write"
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="use this pipeline file, instead of generating DIR/pipeline.yaml",
    )
    add_generation_options(parser)
    add_time_options(parser)
    parser.add_argument(
        "--portable", action="store_true", help="write files that Spark, Athena and Iceberg read"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="use N processes, each with a bag of its own if there are several; "
        "by default, bags are converted in turn and a large one uses up to eight cores",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="convert on this Dask cluster")
    parser.add_argument(
        "--tag",
        dest="tags",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="label the bags, so that --tag can select them later; may be repeated",
    )
    add_overwrite_option(parser)
    add_strict_option(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.bags import convert
    from thadam_ros.config.triggers import parse_tags

    options = {name: value for name, value in vars(args).items() if name != "strict"}
    options["tags"] = parse_tags(args.tags)
    with controlled() as control:
        result = convert(**options, control=control)
    return conclude(result, args.strict)
