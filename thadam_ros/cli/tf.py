"""Show a recording's TF tree, or one frame's pose in another over time.

examples:
  thadam tf my_bag
  thadam tf my_bag map base_link -o pose.csv
  thadam tf my_bag map camera --on /camera/image_raw -o camera.tum

rules:
  - Each edge is interpolated between its two nearest stamps, and is never extrapolated. Between two
    samples with different parents, the older is used as it is.
  - A static transform holds from its arrival, and a frame's first one also for all earlier time.
  - Of repeated stamps, the last to arrive wins. Time 0 is an ordinary time. One leading `/` is
    dropped from a frame's name. A loop is an error.
  - A transform is left out, and counted, if it has an empty frame, a frame as its own parent, a
    value that is not finite, a quaternion whose squared norm is 0.01 or more from 1, or a stamp
    that is over a minute from its neighbours'.
  - Failed lookups are counted on stderr, and a .tum file leaves them out. If all fail, so does the
    command, and so does a Python call that writes a file.
  - Transforms wait on disk. Only an edge whose stamps arrive out of order takes memory that grows
    with the recording, about 17 bytes a transform while it is sorted.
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
