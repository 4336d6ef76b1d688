"""Write a topic's images as a folder of files or as a video, or its clouds or scans as points.

examples:
  thadam extract my_bag /camera/image_raw -o frames
  thadam extract my_bag /camera/image_raw -o clip.mp4
  thadam extract my_bag /points --last 1s -o points.parquet
  thadam extract my_bag /scan --frame map -o map.pcd
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    parser.add_argument(
        "topic", metavar="TOPIC", help="a topic of Image, CompressedImage, PointCloud2 or LaserScan"
    )
    parser.add_argument(
        "--frame", help="move the points into this TF frame, at each message's stamp"
    )
    options.add_namespace_option(parser)
    options.add_output_options(
        parser, " for points, which may also be .pcd, or for images a new folder or an .mp4"
    )


def run(args: argparse.Namespace) -> int:
    return options.ask("extract", args)
