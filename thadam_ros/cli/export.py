"""Put signals side by side, as a table, a summary or a plot.

examples:
  thadam export my_bag /cmd_vel.linear.x /odom.twist.twist.linear.x --start 10s --end 20s -o v.csv
  thadam export out yaw=/imu.orientation.@yaw.@degrees '/joint_states.position[elbow]' -o plot.html
  thadam export runs/* 'error=/cmd_vel.linear.x - /odom.twist.twist.linear.x' --summary

rules:
  - The columns are `time`, `t`, `_recording` and `_run` if there are several, any identity levels,
    and then the signals. If the first signal has a `[*]`, each message of its topic gives a row.
  - Summaries and plots take each signal at its own samples, unless you give `--on` or `--rate`.
  - In a summary, every finite number counts once, in a list too. `std` is that of a sample, and
    percentiles are exact and interpolated, both as in pandas. A direction that keeps within half a
    turn across its wrap is counted from 0 to a whole turn, so a heading near 180 degrees has a mean
    near that.
  - In a plot, signals share a panel if they have one name, or names that agree up to a `_`. So do
    unnamed signals of like fields, such as two `voltage`s, the axes of any `linear`, or all joints.
    Recordings are laid over each other, on `t`, and no line is drawn across a gap.
  - A .tum file leaves out, and counts, the rows with no valid pose.
  - A .geojson file has a feature for each unbroken stretch of a NavSatFix, with its `start` and
    `end`. One ends at a gap, where the fix is lost, and at the date line.
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser, is_several=True)
    parser.add_argument(
        "signals",
        nargs="+",
        metavar="SIGNAL",
        help="a topic and a field such as /cmd_vel.linear.x, or an expression of those in quotes; "
        "the first gives the rows",
    )
    parser.add_argument(
        "--on", metavar="TOPIC", help="make a row for each of this topic's messages"
    )
    options.add_join_options(parser)
    options.add_namespace_option(parser)
    parser.add_argument(
        "--summary", action="store_true", help="give each signal's statistics in each recording"
    )
    parser.add_argument(
        "--xy", action="store_true", help="plot the signals in pairs against each other, as paths"
    )
    options.add_output_options(parser, ", a plot as .html, poses as .tum, or fixes as .geojson")


def run(args: argparse.Namespace) -> int:
    args.source, args.signals = options.split_sources(args.source, args.signals)
    return options.ask("export", args)
