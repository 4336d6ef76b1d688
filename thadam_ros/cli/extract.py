"""Write a topic's images as a folder of files or as a video, or its clouds or scans as points.

examples:
  thadam extract my_bag /camera/image_raw -o frames
  thadam extract my_bag /camera/image_raw -o clip.mp4
  thadam extract my_bag /points --last 1s -o points.parquet
  thadam extract my_bag /scan --frame map -o map.pcd

rules:
  - Images get an index.parquet, with their log, publish and header times, `frame_id` and `file`.
  - A CompressedImage is written byte for byte. One of `compressedDepth` is decoded, to a 16-bit PNG
    of millimetres, or for 32FC1 to an .npy of metres.
  - An Image of rgb8, bgr8, rgba8, bgra8, mono8, 8UC1, 8UC3, mono16 or 16UC1 becomes a PNG, and 8UC3
    is taken as BGR. Other encodings become NumPy's .npy. One with no plain pixels, such as nv12, is
    saved as all of its bytes, in rows of `step` if they divide evenly.
  - A video takes the encodings that `lerobot` does. Each frame is at its stamp, or at its log time
    if the stamps stand still or jump, so a dropout shows as a still picture. Runs and recordings
    follow one another, scaled to the size of the first image. Depth is shown in grey, and near is
    bright.
  - A cloud gives a row for each point, with the three times, `cloud` (the message's number in its
    recording, from 0), and each field under its own name and type. In CSV and JSON, a packed `rgb`
    or `rgba` is the integer 0xAARRGGBB.
  - A scan gives `x`, `y`, `z` and `intensity` for each beam that has a valid range.
  - `--frame` also turns normals. A message whose lookup fails is counted and left out.
  - A .pcd file is binary. Its places have 32 bits, unless moved points are over 16 km out.
  - A wrong `step` or `row_step` does no harm if the bytes fit the size in only one way. An image or
    a cloud whose bytes do not fit is named and left out.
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
