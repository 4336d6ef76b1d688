"""A bag of 10 s demonstrations with two JPEG cameras of 640 x 480: make_demos.py OUT EPISODES."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mcap.writer import CompressionType
from PIL import Image

from demo.messages import SECOND, Message, message, write_bag

START = 1_780_000_000 * SECOND
JOINTS = [f"joint{number}" for number in range(6)]
CAMERAS = ("front", "wrist")
FRAMES = 300


def pictures(seed: int) -> list[np.ndarray]:
    """A textured scene that pans back and forth, with a sensor's noise."""
    chance = np.random.default_rng(seed)
    patches = Image.fromarray(chance.integers(0, 256, (40, 60, 3), np.uint8))
    scene = np.asarray(patches.resize((900, 600), Image.BICUBIC), np.int16)
    found = []
    for step in (*range(30), *range(30, 0, -1)):
        view = scene[2 * step :, 5 * step :][:480, :640] + chance.integers(-4, 5, (480, 640, 3))
        Image.fromarray(view.clip(0, 255).astype(np.uint8)).save(stream := io.BytesIO(), "JPEG")
        found.append(np.frombuffer(stream.getvalue(), np.uint8))
    return found


def messages(episodes: int) -> Iterator[Message]:
    """Each demonstration follows a second's pause."""
    films = {name: pictures(seed) for seed, name in enumerate(CAMERAS)}
    for tick in range(episodes * 990 + 30):
        time = START + tick * SECOND // 90
        header = {"stamp": time}
        angles = np.sin(tick / 200 + np.arange(6))
        kind = "sensor_msgs/msg/JointState"
        yield message("/joint_states", kind, time, header=header, name=JOINTS, position=angles)
        yield message("/commands", "std_msgs/msg/Float64MultiArray", time, data=angles)
        if tick % 990 in (0, 90):
            yield message("/active", "std_msgs/msg/Bool", time + 1000, data=tick % 990 == 90)
        for name, film in films.items() if tick % 3 == 0 else ():
            image = {"header": header, "format": "jpeg", "data": film[tick // 3 % len(film)]}
            yield message(f"/{name}", "sensor_msgs/msg/CompressedImage", time, **image)


if __name__ == "__main__":
    options = {"compression": CompressionType.NONE, "enable_crcs": False}
    write_bag(Path(sys.argv[1]), messages(int(sys.argv[2])), **options)
