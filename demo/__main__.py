"""Capture the simulated robot live, or from a generated bag if there is no rclpy, and show it."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import thadam_ros
from demo import faulty_robot as robot
from demo.messages import write_bag
from thadam_ros.cli.terminal import print_table

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "demo_data"
CONFIG = DATA / "capture.yaml"
QUEUE_DEPTH = 100
SUBSCRIBE_SECONDS = 30
TRIGGERS = """
triggers:
  - { id: estop, when: { signal: /estop.data, eq: true }, before: 2s, after: 1s }
"""


def capture_live() -> None:
    """Run the capture node, and publish the robot's messages to it over DDS."""
    os.environ.update(
        ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST", ROS_LOCALHOST_ONLY="1", ROS_DOMAIN_ID="72"
    )
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)
    import rclpy

    from thadam_ros.ros.take import message_class

    print("Capturing a simulated robot live for 5 s, over DDS on this host only.", flush=True)
    parameters = ["-p", f"config:={CONFIG}", "-p", f"data_dir:={DATA}"]
    capture = subprocess.Popen([sys.executable, "-m", "thadam_ros.ros", "--ros-args", *parameters])
    try:
        rclpy.init()
        node = rclpy.create_node("demo_robot")
        publishers = {
            topic: node.create_publisher(message_class(kind), topic, QUEUE_DEPTH)
            for topic, kind in robot.TOPICS.items()
        }
        wait_for_subscriptions(publishers, capture)
        for tick in range(robot.TICKS):
            for message in robot.at_tick(tick, time.time_ns()):
                publishers[message.topic].publish(message.data)
            time.sleep(1 / robot.RATE)
        time.sleep(0.2)
        node.destroy_node()
        rclpy.shutdown()
    finally:
        capture.send_signal(signal.SIGINT)
        capture.wait()


def wait_for_subscriptions(publishers: dict[str, Any], capture: subprocess.Popen[bytes]) -> None:
    """Return once the capture node listens to every topic, or exit if it does not."""
    deadline = time.monotonic() + SUBSCRIBE_SECONDS
    while not all(publisher.get_subscription_count() for publisher in publishers.values()):
        if capture.poll() is not None or time.monotonic() > deadline:
            sys.exit("the capture node did not subscribe; see its messages above")
        time.sleep(0.1)
    time.sleep(0.5)


def convert_generated_bag() -> None:
    """Write the robot's messages to a bag, and convert that."""
    print("There is no rclpy here, so the simulated robot's messages come from a generated bag.")
    bag = write_bag(DATA / "robot.mcap", robot.recording(time.time_ns()))
    thadam_ros.convert(bag, DATA, config=CONFIG)


def cell(value: object) -> str:
    """A value as short text for a table."""
    if isinstance(value, list):
        return "[" + ", ".join(map(cell, value)) + "]"
    if isinstance(value, float):
        return f"{value:.2f}"
    return str(value or "")


def show(dataset: str, columns: list[str]) -> None:
    """Print a dataset's first two rows, and those that were flagged."""
    table = thadam_ros.open_dataset(DATA, dataset).to_table()
    names = [*columns, "_quality_status", "_quality_reason"]
    rows = list(enumerate(table.select(names).to_pylist()))
    flagged = [(number, row) for number, row in rows if row["_quality_reason"]]
    lines = [[number, *map(cell, row.values())] for number, row in rows[:2] + flagged]
    print(
        f"\n{DATA.name}/parquet/{dataset}: {len(rows)} rows. The first two, then the flagged ones:"
    )
    print_table(["row", *names], lines, "  ")


def show_incident() -> None:
    """Print the bag that the emergency stop has left."""
    (bag,) = (DATA / "incidents").iterdir()
    incident = json.loads((bag / "incident.json").read_text())
    whole = "all" if incident["complete"] else "part"
    print(f"\nThe trigger {incident['trigger']} kept {whole} of the 3 s around it as a bag:")
    print(f"  ros2 bag play {bag.relative_to(ROOT)}")
    counts = [[topic, len(table)] for topic, table in thadam_ros.read_bag(bag).items()]
    print_table(["topic", "messages"], counts, "  ")


def main() -> None:
    """Capture the robot into a fresh demo_data folder, and show what was written."""
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    shipped = (ROOT / "config/capture.yaml").read_text()
    changed = shipped.replace("1GiB", "1MiB").replace("name: capture", "node_id: demo")
    CONFIG.write_text(changed + TRIGGERS)
    if importlib.util.find_spec("rclpy"):
        capture_live()
    else:
        convert_generated_bag()
    show("pose", ["header.frame_id", "pose.position.x", "pose.orientation.w"])
    show("joints", ["name", "position"])
    show_incident()
    print(f"\nNext: .venv/bin/thadam inspect {DATA.name}")


if __name__ == "__main__":
    main()
