"""Capture the simulated robot live, or from a generated bag if there is no rclpy, and show it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import robot

import thadam_ros
from thadam_ros.cli.terminal import print_table

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "demo_data"
CONFIG = DATA / "capture.yaml"
TICKS = 5 * robot.RATE


def capture_live() -> None:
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
            t: node.create_publisher(message_class(kind), t, 100)
            for t, kind in robot.TOPICS.items()
        }
        deadline = time.monotonic() + 30
        while not all(publisher.get_subscription_count() for publisher in publishers.values()):
            if capture.poll() is not None or time.monotonic() > deadline:
                sys.exit("the capture node did not subscribe; see its messages above")
            time.sleep(0.1)
        time.sleep(0.5)
        for tick in range(TICKS):
            for topic, payload in robot.messages(tick, time.time_ns()):
                publishers[topic].publish(payload)
            time.sleep(1 / robot.RATE)
        time.sleep(0.2)
        node.destroy_node()
        rclpy.shutdown()
    finally:
        capture.send_signal(signal.SIGINT)
        capture.wait()


def convert_generated_bag() -> None:
    from mcap.writer import Writer

    print("There is no rclpy here, so the simulated robot's messages come from a generated bag.")
    with (bag := DATA / "robot.mcap").open("wb") as stream:
        writer, channels = Writer(stream), {}
        writer.start(profile="ros2")
        for topic, kind in robot.TOPICS.items():
            definition = robot.STORE.generate_msgdef(kind, ros_version=2)[0].encode()
            channels[topic] = writer.register_channel(
                topic, "cdr", writer.register_schema(kind, "ros2msg", definition)
            )
        start = time.time_ns()
        for tick in range(TICKS):
            now = start + tick * 10**9 // robot.RATE
            for topic, payload in robot.messages(tick, now):
                writer.add_message(channels[topic], now, payload, now)
        writer.finish()
    thadam_ros.convert(bag, DATA, config=CONFIG)


def show(dataset: str, columns: list[str]) -> None:
    def cell(value: object) -> str:
        if isinstance(value, list):
            return "[" + ", ".join(map(cell, value)) + "]"
        return f"{value:.2f}" if isinstance(value, float) else str(value or "")

    table = thadam_ros.open_dataset(DATA, dataset).to_table()
    names = [*columns, "_quality_status", "_quality_reason"]
    rows = list(enumerate(table.select(names).to_pylist()))
    shown = rows[:2] + [(number, row) for number, row in rows if row["_quality_reason"]]
    print(
        f"\n{DATA.name}/parquet/{dataset}: {len(rows)} rows. The first two, then the flagged ones:"
    )
    print_table(
        ["row", *names], [[number, *map(cell, row.values())] for number, row in shown], "  "
    )


if __name__ == "__main__":
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    shipped = (ROOT / "config/capture.yaml").read_text()
    CONFIG.write_text(shipped.replace("1GiB", "1MiB").replace("name: capture", "node_id: demo"))
    (capture_live if importlib.util.find_spec("rclpy") else convert_generated_bag)()
    show("pose", ["header.frame_id", "pose.position.x", "pose.orientation.w"])
    show("joints", ["name", "position"])
    print(f"\nNext: .venv/bin/thadam inspect {DATA.name}")
