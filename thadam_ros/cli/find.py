"""List the spans in which a condition holds, and cut them out as bags.

examples:
  thadam find my_bag '/scan.ranges.@min < 0.4 and not /bumper.data'
  thadam find runs/* '/diagnostics.level >= ERROR' --hold 2s --cut faults --before 5s --after 5s

rules:
  - Each span has its `recording`, its `start` and `end` in log time, its start `t` and its
    `duration` in seconds, and its `series` and its `run` if there are several.
  - Spans are merged first, then dropped by `--hold`, and then cut at the ends of a selection.
  - The exit status is 0 whether or not there are any spans.
  - `--cut` adds each bag's path as the column `bag`. A data folder can be cut only while its bags
    are still in place.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli import options
from thadam_ros.model.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser, is_several=True)
    parser.add_argument(
        "condition",
        nargs="+",
        metavar="CONDITION",
        help="one condition in quotes, such as '/estop.data'",
    )
    parser.add_argument("--hold", metavar="DURATION", help="leave out spans that are shorter")
    parser.add_argument(
        "--merge",
        metavar="DURATION",
        help="first join a series' spans that are at most this far apart",
    )
    options.add_namespace_option(parser)
    group = parser.add_argument_group("cutting the spans out")
    group.add_argument(
        "--cut", type=Path, metavar="DIR", help="write each as a bag in this new folder"
    )
    group.add_argument("--before", metavar="DURATION", help="begin each bag this much earlier")
    group.add_argument("--after", metavar="DURATION", help="end each bag this much later")
    options.add_filter_option(group, "--topics", "only these topics, and those that are latched")
    options.add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    args.source, (args.condition, *rest) = options.split_sources(args.source, args.condition)
    if rest:
        raise UsageError(
            f"{args.condition} is no source, and a condition is one argument; put it in quotes"
        )
    return options.ask("find", args)
