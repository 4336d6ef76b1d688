"""Show a recording's TF tree, or one frame's pose in another over time.

examples:
  thadam tf my_bag
  thadam tf my_bag map base_link -o pose.csv
  thadam tf my_bag map camera --on /camera/image_raw -o camera.tum
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import reading
from thadam_ros.model.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_source_options(parser)
    parser.add_argument("target", nargs="?", metavar="TARGET", help="the frame that the pose is in")
    parser.add_argument("frame", nargs="?", metavar="FRAME", help="the frame whose pose is wanted")
    parser.add_argument("--on", metavar="TOPIC", help="look up at this topic's header stamps")
    parser.add_argument("--rate", type=float, metavar="HZ", help="look up at this fixed rate")
    parser.add_argument(
        "--max-gap",
        metavar="DURATION",
        help="fail a lookup between samples further apart than this",
    )
    parser.add_argument("--namespace", help="read this namespace's tf and tf_static")
    reading.add_output_options(parser, ", or a trajectory for evo as .tum")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.questions.tf import TfQuestion, answer_poses, answer_tree, write_tum
    from thadam_ros.source.selection import optional_duration

    if args.frame is None and (args.target or args.on or args.rate or args.max_gap):
        raise UsageError("name two frames, as in `map base_link`, or none to see the tree")
    with reading.source_of(args, args.source) as source:
        if args.frame is None:
            writer = reading.chosen_writer(args)
            return reading.deliver(answer_tree(source, args.namespace), source, args, writer)
        writer = reading.chosen_writer(args, tum=write_tum)
        gap = optional_duration("--max-gap", args.max_gap)
        question = TfQuestion(
            args.target, args.frame, args.on, args.rate, None, gap, args.namespace
        )
        return reading.deliver(answer_poses(source, question), source, args, writer)
