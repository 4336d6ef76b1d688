"""Publish the reference workload on live topics, then print the counts sent as JSON.

The topics and values are those of make_mix.py, less /tf. It waits until every topic has its
subscribers. Header stamps are the wall clock and unique on each topic, so a reader can count losses
and duplicates. Discovery is confined to this host. SIGUSR1 makes it finish early.
"""

from __future__ import annotations

import argparse
import json
import signal
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection
from itertools import chain, cycle, islice

import rclpy
from bag_files import MILLISECOND, SECOND, START, Message
from common import CAMERA_TOPIC, LIVE_TYPES, keep_to_loopback
from make_camera import with_camera
from make_mix import ticks
from rclpy.publisher import Publisher

from thadam_ros.ros.take import message_class

DEPTH = 4000
CAMERA_DEPTH = 30
LOOP_SECONDS = 10
"""This much of the workload is made beforehand, and repeated."""
PATIENCE_SECONDS = 30


def wait_for_subscribers(publishers: Collection[Publisher], count: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(publisher.get_subscription_count() < count for publisher in publishers):
        if time.monotonic() > deadline:
            sys.exit(f"a topic has fewer than {count} subscriber(s) after {PATIENCE_SECONDS} s")
        time.sleep(0.05)
    time.sleep(1)  # The other side of a match may complete a little later.


def workload() -> list[list[Message]]:
    """The messages of each millisecond."""
    return [
        [message for message in tick if message.topic in LIVE_TYPES] for tick in ticks(LOOP_SECONDS)
    ]


def robot() -> list[list[Message]]:
    """Forty topics at 10 Hz, ten of each of the workload's types, spread evenly in time."""
    loop: list[list[Message]] = [[] for _ in range(1000 * LOOP_SECONDS)]
    for number, tick in enumerate(workload()[::10]):
        for place, message in enumerate(tick):
            topic = f"/part{number % 10}{message.topic}"
            loop[10 * number + 5 * place // 2].append(message._replace(topic=topic))
    return loop


def camera() -> list[list[Message]]:
    """The workload, with uncompressed 720p images at 30 Hz. A tenth of a second is repeated."""
    loop: list[list[Message]] = [[] for _ in range(100)]
    for message in with_camera(chain.from_iterable(workload()[: len(loop)])):
        loop[(message.log_time - START) // MILLISECOND].append(message)
    return loop


def publish(loop: list[list[Message]], seconds: float, speed: float, subscribers: int) -> None:
    types = {message.topic: message.type for tick in loop for message in tick}
    finish = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: finish.set())
    rclpy.init()
    node = rclpy.create_node("mix_publisher")
    publishers = {
        topic: node.create_publisher(
            message_class(type_name), topic, CAMERA_DEPTH if topic == CAMERA_TOPIC else DEPTH
        )
        for topic, type_name in types.items()
    }
    wait_for_subscribers(publishers.values(), subscribers)
    print("publishing", file=sys.stderr, flush=True)

    sent: Counter[str] = Counter()
    tick_rate = 1000 * speed
    start = time.monotonic()
    for number, tick in enumerate(islice(cycle(loop), int(seconds * tick_rate))):
        if finish.is_set():
            break
        wait = start + number / tick_rate - time.monotonic()
        if wait > 0:
            time.sleep(wait)
        stamp = struct.pack("<iI", *divmod(time.time_ns(), SECOND))
        for message in tick:
            # In each of these types the stamp comes first, after the four bytes of CDR's header.
            publishers[message.topic].publish(message.payload[:4] + stamp + message.payload[12:])
            sent[message.topic] += 1
    elapsed = time.monotonic() - start
    time.sleep(1)  # What is not delivered when the process ends is lost.
    print(json.dumps({"seconds": round(elapsed, 2), "sent": sent}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("speed", type=float, nargs="?", default=1, help="1 is 1,700 msg/s")
    parser.add_argument("--subscribers", type=int, default=1, help="how many to wait for")
    parser.add_argument("--robot", action="store_true", help="40 topics at 10 Hz instead")
    parser.add_argument("--camera", action="store_true", help="with 720p images at 30 Hz")
    args = parser.parse_args()
    keep_to_loopback()
    load = robot if args.robot else camera if args.camera else workload
    publish(load(), args.seconds, args.speed, args.subscribers)


if __name__ == "__main__":
    main()
