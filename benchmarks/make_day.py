"""A data folder as a day of live capture leaves it: make_day.py FOLDER [HZ].

It has 40 topics of stamped vectors, each with a file for every 5 minutes.
"""

from __future__ import annotations

import struct
import sys
from pathlib import Path

import numpy as np

from thadam_ros.capture.capture import Capture
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.model.batch import Channel
from thadam_ros.wal.received import Received, Stream

TOPICS = 40
SECOND = 10**9
FILE_SECONDS = 300
MIDNIGHT = 20_600 * 86_400 * SECOND
PIPELINE = """
version: 1
pipeline: { node_id: robot, min_free_disk: 64MiB }
sources: [{ id: robot, kind: ros2_live, config: { auto_datasets: true } }]
wal: { fsync: never }
"""
DEFINITION = b"""std_msgs/Header header
float64 x
float64 y
float64 z
===
MSG: std_msgs/Header
builtin_interfaces/Time stamp
string frame_id
"""
VECTOR = struct.Struct("<4siII12s3d")


STREAMS = [
    Stream(Channel(f"/sensor_{number}", "robot_msgs/msg/Vector", "cdr", "ros2msg", DEFINITION))
    for number in range(TOPICS)
]


def append_seconds(capture: Capture, start: int, seconds: int, hertz: int) -> None:
    rng = np.random.default_rng(start)
    stamps = range(start, start + seconds * SECOND, SECOND // hertz)
    payloads = [
        VECTOR.pack(b"\0\1\0\0", *divmod(stamp, SECOND), 10, b"base_link", *rng.normal(size=3))
        for stamp in stamps
    ]
    parts = []
    for stream in STREAMS:
        times = np.array(stamps) + rng.integers(10**6, 3 * 10**6, len(stamps))
        parts.append(Received.of(stream, payloads, times.tolist()))
    capture.wal.append(Received.merge(parts))


def main(root: Path, hertz: int) -> None:
    capture = Capture.open(Pipeline.parse(PIPELINE, root / "day.yaml"), root)
    for start in range(MIDNIGHT, MIDNIGHT + 86_400 * SECOND, FILE_SECONDS * SECOND):
        append_seconds(capture, start, FILE_SECONDS, hertz)
        capture.flush()
    capture.stop()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 5)
