"""Show a recording's TF tree, or one frame's pose in another over time.

examples:
  thadam tf my_bag
  thadam tf my_bag map base_link -o pose.csv
  thadam tf my_bag map camera --on /camera/image_raw -o camera.tum
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options
from thadam_ros.model.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    parser.add_argument("target", nargs="?", metavar="TARGET", help="the frame that the pose is in")
    parser.add_argument("frame", nargs="?", metavar="FRAME", help="the frame whose pose is wanted")
    parser.add_argument("--on", metavar="TOPIC", help="look up at this topic's header stamps")
    parser.add_argument("--rate", type=float, metavar="HZ", help="look up at this fixed rate")
    parser.add_argument(
        "--max-gap",
        metavar="DURATION",
        help="fail a lookup between samples further apart than this; the default is 10s, and "
        "`none` sets no limit",
    )
    options.add_namespace_option(parser)
    options.add_output_options(parser, ", or a trajectory for evo as .tum")


def run(args: argparse.Namespace) -> int:
    if args.frame is not None:
        return options.ask("lookup_transform", args)
    if args.target or args.on or args.rate or args.max_gap:
        raise UsageError("name two frames, as in `map base_link`, or none to see the tree")
    return options.ask("tf_tree", args, unused=("target", "frame", "on", "rate", "max_gap"))
