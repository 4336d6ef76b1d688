"""Put signals side by side, as a table or a plot.

examples:
  thadam export my_bag /cmd_vel.linear.x /odom.twist.twist.linear.x --start 10s --end 20s -o v.csv
  thadam export out yaw=/imu.orientation.@yaw.@degrees '/joint_states.position[elbow]' -o plot.html
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_source_options(parser)
    parser.add_argument(
        "signals",
        nargs="+",
        metavar="SIGNAL",
        help="a topic and a field, such as /odom.twist.twist.linear.x; the first gives the rows",
    )
    parser.add_argument(
        "--on", metavar="TOPIC", help="make a row for each of this topic's messages"
    )
    reading.add_join_options(parser)
    parser.add_argument("--namespace", help="for tf[...], read this namespace's tf and tf_static")
    reading.add_output_options(parser, ", or a plot as .html")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.join.inputs import Matching
    from thadam_ros.questions.export import ExportQuestion, answer_export
    from thadam_ros.questions.plot import write_plot
    from thadam_ros.source.selection import optional_duration

    writer = reading.chosen_writer(args, html=write_plot)
    matching = Matching(args.method, optional_duration("tolerance", args.tolerance))
    question = ExportQuestion(
        args.signals, args.on, args.rate, args.clock, matching, args.namespace
    )
    with reading.source_of(args, args.source) as source, answer_export(source, question) as rows:
        return reading.deliver(rows, source, args, writer)
