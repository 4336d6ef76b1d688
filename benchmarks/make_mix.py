"""Write the reference workload, a synthetic mobile manipulator, as one MCAP file.

It has /imu at 1 kHz, /joint_states with seven joints at 500 Hz, and /robot_pose, /odom and /tf at
100 Hz each: 1,800 messages a second. /tf carries 1, 3 or 8 transforms, with frame names of
differing lengths. Values are noisy, so they compress as sensor data does. The same arguments give
the same file.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from bag_files import MILLISECOND, SECOND, START, Cdr, Message, write_mcap
from common import MIX_TYPES

PARTS = ["base", "shoulder", "upper", "elbow", "fore", "wrist", "tool"]
JOINTS = [f"arm_{part}_joint" for part in PARTS]
COVARIANCE_3 = np.diag([0.01] * 3).ravel()
COVARIANCE_6 = np.diag([0.05] * 6).ravel()
# Nanoseconds from a message's header stamp.
PUBLISH_DELAY = 150_000
LOG_DELAY = 400_000


def imu(stamp: int, noise: np.ndarray, rotation: np.ndarray) -> Cdr:
    cdr = Cdr().header(stamp, "imu_link")
    return cdr.arrays(rotation, COVARIANCE_3, noise[4:7], COVARIANCE_3, noise[7:10], COVARIANCE_3)


def joint_state(stamp: int, noise: np.ndarray) -> Cdr:
    cdr = Cdr().header(stamp, "").uint32(len(JOINTS))
    for name in JOINTS:
        cdr.string(name)
    return cdr.sequence(noise[10:17]).sequence(noise[17:24]).sequence(noise[24:31])


def pose(stamp: int, noise: np.ndarray, rotation: np.ndarray) -> Cdr:
    return Cdr().header(stamp, "map").arrays(noise[31:34], rotation)


def odometry(stamp: int, noise: np.ndarray, rotation: np.ndarray) -> Cdr:
    cdr = Cdr().header(stamp, "odom").string("base_link")
    return cdr.arrays(noise[34:37], rotation, COVARIANCE_6, noise[37:43], COVARIANCE_6)


def transforms(stamp: int, noise: np.ndarray, rotation: np.ndarray, count: int) -> Cdr:
    """A chain of `count` frames from odom."""
    cdr = Cdr().uint32(count)
    parent = "odom"
    for link in range(count):
        child = "link" + "_x" * link
        translation = noise[40 + 3 * link : 43 + 3 * link]
        cdr.header(stamp, parent).string(child).arrays(translation, rotation)
        parent = child
    return cdr


def ticks(seconds: int) -> Iterator[list[Message]]:
    """The messages of each millisecond."""
    rng = np.random.default_rng(7)
    for second in range(seconds):
        noises = rng.normal(size=(1000, 64))
        heading = (0, 0, np.sin(second / 60), np.cos(second / 60))
        rotations = noises[:, :4] * 0.01 + heading
        rotations /= np.linalg.norm(rotations, axis=1, keepdims=True)
        for tick, (noise, rotation) in enumerate(zip(noises, rotations, strict=True)):
            stamp = START + second * SECOND + tick * MILLISECOND
            due = {"/imu": imu(stamp, noise, rotation)}
            if tick % 2 == 0:
                due["/joint_states"] = joint_state(stamp, noise)
            if tick % 10 == 0:
                due["/robot_pose"] = pose(stamp, noise, rotation)
                due["/odom"] = odometry(stamp, noise, rotation)
                due["/tf"] = transforms(stamp, noise, rotation, count=(1, 3, 8)[tick // 10 % 3])
            log_time = stamp + LOG_DELAY
            publish_time = stamp + PUBLISH_DELAY
            yield [
                Message(topic, MIX_TYPES[topic], log_time, publish_time, cdr.payload())
                for topic, cdr in due.items()
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the MCAP file to write")
    parser.add_argument("seconds", type=int, nargs="?", default=600, help="600 by default")
    args = parser.parse_args()
    messages = (message for tick in ticks(args.seconds) for message in tick)
    write_mcap(args.out, messages, declared=MIX_TYPES)


if __name__ == "__main__":
    main()
