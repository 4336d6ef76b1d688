"""Write an image topic as a folder of files, or a point cloud topic as a table of points.

examples:
  thadam extract my_bag /camera/image_raw -o frames
  thadam extract my_bag /points --last 1s -o points.parquet
"""

from __future__ import annotations

import argparse

from thadam_ros.cli import reading
from thadam_ros.cli.terminal import say
from thadam_ros.model.errors import INCOMPLETE, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_source_options(parser)
    parser.add_argument(
        "topic", metavar="TOPIC", help="a topic of Image, CompressedImage or PointCloud2"
    )
    reading.add_output_options(parser, " for points, or a new folder for images")


def run(args: argparse.Namespace) -> int:
    from thadam_ros.questions.extract import answer_points, find_bulky, write_images
    from thadam_ros.questions.output import write_parquet

    with reading.source_of(args, args.source) as source:
        table, is_cloud = find_bulky(source, args.topic)
        if is_cloud:
            writer = reading.chosen_writer(args)
            points = answer_points(source, table, for_text=writer is not write_parquet)
            return reading.deliver(points, source, args, writer)
        if args.output is None:
            raise UsageError(f"{args.topic} holds images; name the folder to write them to with -o")
        say(f"{args.output}: {write_images(source, table, args.output):,} images and index.parquet")
        return INCOMPLETE if source.problems else 0
