"""Write a bag of some shape: make_bags.py SHAPE SIZE OUT. `sqlite3` copies the MCAP named SIZE."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from bag_files import (
    JSON,
    MILLISECOND,
    SECOND,
    START,
    Cdr,
    Message,
    image,
    read_mcap,
    write_mcap,
    write_sqlite,
)

NO_ROTATION = np.array([0.0, 0.0, 0.0, 1.0])
POSES_IN_A_PATH = 5000
rng = np.random.default_rng(1)


def time_of(number: int) -> int:
    return START + number * MILLISECOND


def stamped(number: int) -> Cdr:
    return Cdr().header(time_of(number), "map")


def message(number: int, topic: str, type_name: str, payload: bytes) -> Message:
    return Message(topic, type_name, time_of(number), time_of(number), payload)


def random_word() -> str:
    length = rng.integers(2, 10)
    return rng.integers(ord("a"), ord("z") + 1, length, np.uint8).tobytes().decode()


def strings(count: int) -> Iterator[Message]:
    words = [random_word() for _ in range(5000)]
    corpus = " ".join(words[i] for i in rng.integers(0, len(words), 2_000_000))
    starts = rng.integers(0, len(corpus) - 4000, count)
    lengths = rng.integers(200, 4000, count)
    for number, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        cdr = Cdr().string(corpus[start : start + length])
        yield message(number, "/log", "std_msgs/msg/String", cdr.payload())


def arrays(count: int) -> Iterator[Message]:
    for number, length in enumerate(rng.integers(0, 100, count)):
        cdr = Cdr().raw(bytes(8))  # an empty layout
        cdr.sequence(rng.random(length))
        yield message(number, "/values", "std_msgs/msg/Float64MultiArray", cdr.payload())


def scans(count: int) -> Iterator[Message]:
    for number in range(count):
        ranges, intensities = rng.random((2, 2000), np.float32)
        cdr = stamped(number).arrays(np.zeros(7, np.float32))  # angles, times and limits
        cdr.sequence(ranges).sequence(intensities)
        yield message(number, "/scan", "sensor_msgs/msg/LaserScan", cdr.payload())


def poses(count: int, topics: int) -> Iterator[Message]:
    for number in range(count):
        topic = f"/robot{number % topics}/pose"
        cdr = stamped(number).arrays(rng.random(3), NO_ROTATION)
        yield message(number, topic, "geometry_msgs/msg/PoseStamped", cdr.payload())


def paths(count: int) -> Iterator[Message]:
    for number in range(count):
        # A row is one PoseStamped, whose header fills as many bytes as two doubles.
        rows = np.zeros((POSES_IN_A_PATH, 9))
        rows[:, :2] = np.frombuffer(stamped(number).payload(), "<f8", offset=4)
        rows[:, 2:4] = rng.random((POSES_IN_A_PATH, 2))
        rows[:, 5:] = NO_ROTATION
        # Only the first pose has padding after its header.
        cdr = stamped(number).uint32(POSES_IN_A_PATH).header(time_of(number), "map")
        cdr.arrays(rows.ravel()[2:])
        yield message(number, "/plan", "nav_msgs/msg/Path", cdr.payload())


def blobs(count: int) -> Iterator[Message]:
    height = 2048
    width = 4096
    pixels = rng.integers(0, 4, (height, width), np.uint8)
    for number in range(count):
        if number % 2:
            payload = image(time_of(number), "map", "mono8", pixels)
            yield message(number, "/image", "sensor_msgs/msg/Image", payload)
        else:
            cdr = stamped(number).uint32(height).uint32(width)
            cdr.raw(bytes(16))  # no fields, little-endian, and no steps
            cdr.sequence(pixels.ravel())
            cdr.raw(b"\1")  # is_dense
            yield message(number, "/cloud", "sensor_msgs/msg/PointCloud2", cdr.payload())


def grids(side: int) -> Iterator[Message]:
    cells = rng.choice(np.array([-1, 0, 100], np.int8), side * side, p=[0.5, 0.49, 0.01])
    for number in range(3):
        cdr = stamped(number).raw(bytes(12))  # the map's load time and resolution
        cdr.uint32(side).uint32(side).arrays(np.zeros(3), NO_ROTATION).sequence(cells)
        yield message(number, "/map", "nav_msgs/msg/OccupancyGrid", cdr.payload())


def assets(count: int, readings: int) -> Iterator[Message]:
    """Some readings from each of so many sensors, one every second."""
    for number in range(readings * count):
        time = START + number * SECOND // count
        cdr = Cdr().header(time, f"sensor{number % count}").arrays(rng.random(2))
        yield Message("/heat", "sensor_msgs/msg/Temperature", time, time, cdr.payload())


def json_lines(count: int) -> Iterator[Message]:
    for number, values in enumerate(rng.random((count, 8))):
        content = {"number": number, "mode": "run", "cells": [{"volts": v} for v in values]}
        yield message(number, "/battery", JSON, json.dumps(content).encode())


def write_namespaces(folder: Path, count: int) -> None:
    """A bag for each of so many robots, with ten topics under the robot's own name."""
    folder.mkdir()
    for robot in range(count):
        own = (
            each._replace(
                topic=f"/fleet{robot}{each.topic}", log_time=each.log_time + robot * SECOND
            )
            for each in poses(1000, topics=10)
        )
        write_mcap(folder / f"fleet{robot}x.mcap", own)


SHAPES = {
    "grids": grids,
    "rare assets": partial(assets, readings=1),
    "assets": partial(assets, readings=10),
    "json": json_lines,
    "strings": strings,
    "arrays": arrays,
    "scans": scans,
    "200 topics": partial(poses, topics=200),
    "500 topics": partial(poses, topics=500),
    "paths": paths,
    "blobs": blobs,
}

if __name__ == "__main__":
    shape, size, out = sys.argv[1:]
    if shape == "sqlite3":
        write_sqlite(Path(out), read_mcap(Path(size)))
    elif shape == "namespaces":
        write_namespaces(Path(out), int(size))
    elif shape == "one chunk":
        write_mcap(Path(out), poses(int(size), topics=1), chunk_size=2**31)
    else:
        write_mcap(Path(out), SHAPES[shape](int(size)))
