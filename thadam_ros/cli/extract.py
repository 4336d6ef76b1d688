"""Write an image topic as a folder of files, or a point cloud topic as a table of points.

examples:
  thadam extract my_bag /camera/image_raw -o frames
  thadam extract my_bag /points --last 1s -o points.parquet
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    parser.add_argument(
        "topic", metavar="TOPIC", help="a topic of Image, CompressedImage or PointCloud2"
    )
    options.add_output_options(parser, " for points, or a new folder for images")


def run(args: argparse.Namespace) -> int:
    return options.ask("extract", args)
