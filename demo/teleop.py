"""Drive the simulated arm with the keyboard, and publish its topics: python -m demo.teleop."""

from __future__ import annotations

import argparse
import curses
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import rclpy
from rclpy.signals import SignalHandlerOptions

from demo.arm import GOAL, HOME, RATE, Arm, demonstrate
from thadam_ros.ros.take import message_class

_HELP = "arrows: move   space: grip   enter: start or end a demonstration   r: reset   q: quit"
_STEP = 0.02
_MOVES = {curses.KEY_LEFT: -1, curses.KEY_RIGHT: 1, curses.KEY_UP: 1j, curses.KEY_DOWN: -1j}
_CONNECTING_SECONDS = 3


def by_keyboard(screen: Any, arm: Arm) -> Iterator[None]:
    """Obey the keys and draw the arm. It yields once for each tick."""
    screen.nodelay(True)
    while (key := screen.getch()) != ord("q"):
        target = arm.target + _STEP * _MOVES.get(key, 0)
        arm.target = target if 0.1 < abs(target) < 0.6 and target.imag > 0 else arm.target
        arm.is_closed ^= key == ord(" ")
        arm.is_active ^= key == ord("\n")
        if key == ord("r"):
            arm.target = HOME
            arm.cube = -GOAL.conjugate()
        _draw(screen, arm)
        yield


def _draw(screen: Any, arm: Arm) -> None:
    screen.erase()
    lines = [_HELP, "RECORDING: put the cube # on the goal G" if arm.is_active else "waiting"]
    hand = "><" if arm.is_closed else "()"
    marks = [(0j, "O"), (arm.elbow, "o"), (GOAL, "G"), (arm.hand, hand), (arm.cube, "#")]
    with suppress(curses.error):  # The window is too small.
        screen.addstr("\n".join(lines))
        for place, mark in marks:
            screen.addstr(18 - round(25 * place.imag), 32 + round(50 * place.real), mark)


def publish(arm: Arm, ticks: Iterable[None]) -> None:
    """Simulate the arm in real time, for as long as there are ticks."""
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node("arm")
    publishers = {
        own.topic: node.create_publisher(message_class(own.type), own.topic, RATE)
        for own in Arm().step(0)
    }
    due = time.monotonic() + _CONNECTING_SECONDS
    for _ in ticks:
        time.sleep(max(due - time.monotonic(), 0))
        due += 1 / RATE
        for own in arm.step(time.time_ns()):
            publishers[own.topic].publish(own.data)
    node.destroy_node()


def main() -> None:
    parser = argparse.ArgumentParser("python -m demo.teleop", description=__doc__)
    parser.add_argument("--auto", type=int, metavar="N", help="give N demonstrations by itself")
    count = parser.parse_args().auto
    arm = Arm()
    with suppress(KeyboardInterrupt):
        if count:
            publish(arm, demonstrate(arm, count))
        else:
            curses.wrapper(lambda screen: publish(arm, by_keyboard(screen, arm)))


if __name__ == "__main__":
    main()
