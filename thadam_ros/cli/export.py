"""Put signals side by side, as a table or a plot.

examples:
  thadam export my_bag /cmd_vel.linear.x /odom.twist.twist.linear.x --start 10s --end 20s -o v.csv
  thadam export out yaw=/imu.orientation.@yaw.@degrees '/joint_states.position[elbow]' -o plot.html
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    parser.add_argument(
        "signals",
        nargs="+",
        metavar="SIGNAL",
        help="a topic and a field, such as /odom.twist.twist.linear.x; the first gives the rows",
    )
    parser.add_argument(
        "--on", metavar="TOPIC", help="make a row for each of this topic's messages"
    )
    options.add_join_options(parser)
    parser.add_argument("--namespace", help="for tf[...], read this namespace's tf and tf_static")
    options.add_output_options(parser, ", or a plot as .html")


def run(args: argparse.Namespace) -> int:
    return options.ask("export", args)
