"""A simulated arm that is seen from above. It has two joints and a gripper, and a cube to move."""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Iterator
from pathlib import Path
from time import time_ns

import numpy as np

from demo.messages import SECOND, Message, message, write_bag

RATE = 60
JOINTS = ["shoulder", "elbow", "gripper"]
HOME = 0.3j
GOAL = -0.3 + 0.35j
"""Places are complex numbers: metres to the right of the shoulder, and ahead of it."""

_LINK = 0.3
_FOLLOWING = 0.25
_GRIP = 0.05
_WIDTH, _HEIGHT = 160, 120
_RIGHT, _AHEAD = np.meshgrid(np.linspace(-0.6, 0.6, _WIDTH), np.linspace(0.75, -0.15, _HEIGHT))
_PIXELS = _RIGHT + 1j * _AHEAD
_NUMBERS = "std_msgs/msg/Float64MultiArray"


class Arm:
    """Whoever drives it sets `target`, `is_closed` and `is_active`."""

    def __init__(self, cube: complex = 0.3 + 0.35j) -> None:
        self.target = HOME
        self.is_closed = False
        self.is_active = False
        """Whether a demonstration is being given."""
        self.cube = cube
        self._angles = _angles_to(HOME)
        self._ticks = 0

    @property
    def elbow(self) -> complex:
        return complex(_LINK * np.exp(1j * self._angles[0]))

    @property
    def hand(self) -> complex:
        return self.elbow + complex(_LINK * np.exp(1j * self._angles.sum()))

    def step(self, time: int) -> Iterator[Message]:
        """Move for one tick, and give what its drivers would publish."""
        commands = _angles_to(self.target)
        is_holding = self.is_closed and abs(self.hand - self.cube) < _GRIP
        self._angles += _FOLLOWING * (commands - self._angles)
        self.cube = self.hand if is_holding else self.cube
        header = {"stamp": time, "frame_id": "base"}
        state = {"header": header, "name": JOINTS, "position": [*self._angles, self.is_closed]}
        yield message("/joint_states", "sensor_msgs/msg/JointState", time, **state)
        yield message("/arm/commands", _NUMBERS, time, data=[*commands, self.is_closed])
        yield message("/teleop/active", "std_msgs/msg/Bool", time, data=self.is_active)
        if self._ticks % 2 == 0:
            image = {"height": _HEIGHT, "width": _WIDTH, "step": 3 * _WIDTH, "encoding": "rgb8"}
            image |= {"header": header, "data": self._picture().ravel()}
            yield message("/camera/top/image_raw", "sensor_msgs/msg/Image", time, **image)
        self._ticks += 1

    def _picture(self) -> np.ndarray:
        picture = np.full((_HEIGHT, _WIDTH, 3), 230, np.uint8)
        picture[abs(_PIXELS - GOAL) < 0.08] = 120, 200, 120
        for start, end in ((0, self.elbow), (self.elbow, self.hand)):
            along = (_PIXELS - start) / (end - start)
            picture[abs(along - along.real.clip(0, 1)) < 0.07] = 60, 70, 90
        picture[abs(_PIXELS - self.hand) < (0.035 if self.is_closed else 0.05)] = 40, 90, 220
        off = _PIXELS - self.cube
        picture[np.maximum(abs(off.real), abs(off.imag)) < 0.022] = 220, 40, 40
        return picture


def _angles_to(place: complex) -> np.ndarray:
    bend = math.acos(min(abs(place) / (2 * _LINK), 1))
    return np.array([math.atan2(place.imag, place.real) - bend, 2 * bend])


def demonstrate(arm: Arm, count: int) -> Iterator[None]:
    """Put the cube on its goal so many times, with pauses. It yields once for each tick."""
    places = random.Random(0)

    def move(place: complex, seconds: float) -> Iterator[None]:
        for target in np.linspace(arm.target, place, round(seconds * RATE)):
            arm.target = complex(target)
            yield

    for _ in range(count):
        arm.cube = complex(places.uniform(0.2, 0.35), places.uniform(0.25, 0.4))
        yield from move(HOME, 1)
        arm.is_active = True
        for place, closes in ((arm.cube, True), (GOAL, False)):
            yield from move(place, 1.25)
            yield from move(place, 0.25)
            arm.is_closed = closes
        yield from move(GOAL, 0.5)
        arm.is_active = False
    yield from move(HOME, 1)


def recording(start: int, count: int = 3) -> Iterator[Message]:
    """All the messages of so many demonstrations."""
    arm = Arm()
    for tick, _ in enumerate(demonstrate(arm, count)):
        yield from arm.step(start + tick * SECOND // RATE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m demo.arm", description=__doc__)
    parser.add_argument("bag", type=Path, metavar="BAG", help="the .mcap file to write")
    write_bag(parser.parse_args().bag, recording(time_ns()))
