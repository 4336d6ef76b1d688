"""Write a bag of some shape: make_bags.py SHAPE SIZE OUT. `sqlite3` copies the MCAP named SIZE."""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mcap.reader import make_reader
from mcap.writer import Writer
from rosbags.typesys import Stores, get_typestore

START = 1_780_000_000 * 10**9
Messages = Iterator[tuple[str, str, bytes]]
"""Topic, type, and the payload's body."""
rng = np.random.default_rng(1)


def text(body: bytes, value: bytes) -> bytes:
    return counted(body, value + b"\0", 1)


def counted(body: bytes, data: bytes, width: int) -> bytes:
    body += bytes(-len(body) % 4) + struct.pack("<I", len(data) // width)
    return body + bytes(-len(body) % width if data else 0) + data


def header(number: int) -> bytes:
    return text(struct.pack("<iI", *divmod(START + number * 10**6, 10**9)), b"map")


def strings(count: int) -> Messages:
    words = [rng.integers(97, 123, rng.integers(2, 10), np.uint8).tobytes() for _ in range(5000)]
    corpus = b" ".join(words[i] for i in rng.integers(0, 5000, 2_000_000))
    for at, length in zip(
        rng.integers(0, len(corpus) - 4000, count), rng.integers(200, 4000, count), strict=True
    ):
        yield "/log", "std_msgs/msg/String", text(b"", corpus[at : at + length])


def arrays(count: int) -> Messages:
    for length in rng.integers(0, 100, count):
        yield (
            "/values",
            "std_msgs/msg/Float64MultiArray",
            counted(bytes(8), rng.random(length).tobytes(), 8),
        )


def scans(count: int) -> Messages:
    for number in range(count):
        ranges, intensities = rng.random((2, 2000), np.float32)
        body = counted(header(number) + bytes(28), ranges.tobytes(), 4)
        yield "/scan", "sensor_msgs/msg/LaserScan", counted(body, intensities.tobytes(), 4)


def topics(count: int, many: int) -> Messages:
    for number in range(count):
        body = header(number) + rng.random(3).tobytes() + struct.pack("<4d", 0, 0, 0, 1)
        yield f"/robot{number % many}/pose", "geometry_msgs/msg/PoseStamped", body


def paths(count: int) -> Messages:
    for number in range(count):
        poses = np.zeros((5000, 9))
        poses[:, :2] = np.frombuffer(header(number), "<f8")
        poses[:, 2:4], poses[:, 8] = rng.random((5000, 2)), 1
        first = header(number) + struct.pack("<I", 5000) + header(number) + bytes(4)
        yield "/plan", "nav_msgs/msg/Path", first + poses.tobytes()[16:]


def blobs(count: int) -> Messages:
    pixels = rng.integers(0, 4, 8 * 2**20, np.uint8).tobytes()
    for number in range(count):
        size = header(number) + struct.pack("<II", 2048, 4096)
        if number % 2:
            yield (
                "/image",
                "sensor_msgs/msg/Image",
                counted(text(size, b"mono8") + bytes(6), pixels, 1),
            )
        else:
            yield (
                "/cloud",
                "sensor_msgs/msg/PointCloud2",
                counted(size + bytes(16), pixels, 1) + b"\1",
            )


def write_mcap(path: Path, messages: Messages) -> None:
    store, channels = get_typestore(Stores.ROS2_JAZZY), {}
    with path.open("wb") as stream:
        writer = Writer(stream, chunk_size=768 * 1024)
        writer.start(profile="ros2")
        for number, (topic, kind, body) in enumerate(messages):
            if topic not in channels:
                definition = store.generate_msgdef(kind, ros_version=2)[0].encode()
                schema = writer.register_schema(kind, "ros2msg", definition)
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            time = START + number * 10**6
            writer.add_message(channels[topic], time, b"\0\1\0\0" + body, time)
        writer.finish()


def copy_to_sqlite(source: Path, folder: Path) -> None:
    from rosbags.rosbag2 import Writer as Rosbag2Writer

    store = get_typestore(Stores.ROS2_JAZZY)
    with source.open("rb") as stream, Rosbag2Writer(folder, version=8) as writer:
        links = {}
        for schema, channel, record in make_reader(stream).iter_messages(log_time_order=False):
            if channel.id not in links:
                links[channel.id] = writer.add_connection(
                    channel.topic, schema.name, typestore=store
                )
            writer.write(links[channel.id], record.log_time, record.data)


SHAPES = {
    "strings": strings,
    "arrays": arrays,
    "scans": scans,
    "200 topics": lambda count: topics(count, 200),
    "500 topics": lambda count: topics(count, 500),
    "paths": paths,
    "blobs": blobs,
}

if __name__ == "__main__":
    shape, size, out = sys.argv[1:]
    if shape == "sqlite3":
        copy_to_sqlite(Path(size), Path(out))
    else:
        write_mcap(Path(out), SHAPES[shape](int(size)))
