"""Add a 720p camera at 30 Hz to a bag, stored as `ros2 bag record` would: with no compression.

Most real bags look like this: nearly all of the bytes belong to a topic that makes no table.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from bag_files import SECOND, Message, image, read_mcap, write_mcap, write_sqlite
from common import CAMERA_TOPIC
from mcap.writer import CompressionType

PERIOD = SECOND // 30


def with_camera(messages: Iterable[Message]) -> Iterator[Message]:
    """The messages with images among them. Each is published when it is logged."""
    pixels = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)
    due = None
    for message in messages:
        if due is None:
            due = message.log_time
        if message.log_time >= due:
            payload = image(due, "cam", "rgb8", pixels)
            yield Message(CAMERA_TOPIC, "sensor_msgs/msg/Image", due, due, payload)
            due += PERIOD
        yield message._replace(publish_time=message.log_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="an MCAP file")
    parser.add_argument("out", type=Path, help="a name ending in .mcap, or a folder for sqlite3")
    args = parser.parse_args()
    messages = with_camera(read_mcap(args.source))
    if args.out.suffix == ".mcap":
        write_mcap(args.out, messages, compression=CompressionType.NONE, enable_crcs=False)
    else:
        write_sqlite(args.out, messages)


if __name__ == "__main__":
    main()
