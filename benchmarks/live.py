"""Live capture beside `ros2 bag record` and a take loop: live.py [PART...]."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from common import (
    CAMERA_TOPIC,
    DOMAIN_ID,
    LIVE_TYPES,
    ROOT,
    SCRATCH,
    THADAM,
    Command,
    keep_to_loopback,
    script,
    shipped_config,
)

from thadam_ros.model.columns import TIMESTAMP

OUT = SCRATCH / f"live-{os.getpid()}"
SOURCE = {"id": "robot", "kind": "ros2_live", "config": {"auto_datasets": True}}
AUTOMATIC = json.dumps({"version": 1, "pipeline": {"min_free_disk": 0}, "sources": [SOURCE]})
"""What the node does with no config, on a disk with any room."""
LOADS = {
    "1,700 msg/s": ["1"],
    "17,000 msg/s": ["10"],
    "40 topics at 10 Hz": ["--robot"],
    "a 720p camera too": ["--camera"],
}
"""The arguments of publish_mix.py for each load."""
KEEPS_THE_CAMERA = f"""
incidents: {{ ring_max_disk: 8GiB }}
triggers:
  - id: ended
    when: {{ topic: /imu, silent_for: 2s }}
    before: 1m
    after: 0s
    cooldown: 2m
    topics: [{CAMERA_TOPIC}]
"""
"""The images go into the ring. After the measurement they become an incident, to be counted."""


@dataclass(frozen=True)
class Run:
    """What a recorder took and kept, from the workload's first message to its last."""

    core_share: float
    peak_mb: float
    kept_share: float | None
    """None for a program that stores nothing."""


def node(config_text: str, name: str = "capture", folder: Path = OUT) -> Command:
    config = OUT.with_suffix(f".{name}.yaml")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(config_text)
    parameters = ["-p", f"config:={config}", "-p", f"data_dir:={folder}"]
    return [sys.executable, "-m", "thadam_ros.ros", "--ros-args", *parameters]


@contextmanager
def running(command: Command) -> Iterator[psutil.Popen]:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = psutil.Popen(list(map(str, command)), **quiet)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(30)


def cpu_seconds(process: psutil.Popen) -> float:
    times = process.cpu_times()
    return times.user + times.system


def peak_mb(process: psutil.Popen) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    kibibytes = status.partition("VmHWM:")[2].split()[0]
    return int(kibibytes) * 1024 / 1e6


def publish(seconds: float, load: str) -> subprocess.Popen[str]:
    """Returns once the messages have begun."""
    command = script("publish_mix.py", str(seconds), *LOADS[load])
    publisher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    errors = ""
    for line in publisher.stderr or ():
        if line.startswith("publishing"):
            return publisher
        errors += line
    sys.exit(f"publish_mix.py failed:\n{errors}")


def inspected(source: Path) -> dict[str, Any]:
    return json.loads(subprocess.check_output([*THADAM, "inspect", source, "--json"]))


def messages_in(bag: Path, topics: Collection[str]) -> int:
    return sum(
        own["messages"] for own in inspected(bag)["bags"][0]["topics"] if own["topic"] in topics
    )


def kept() -> int | None:
    """How many messages the last run stored, as a bag or as tables and an incident."""
    if not OUT.exists():
        return None
    if (OUT / "metadata.yaml").exists():
        return messages_in(OUT, [*LIVE_TYPES, CAMERA_TOPIC])
    rows = sum(
        table["rows"]
        for table in inspected(OUT)["tables"]
        if not any(own in table["table"] for own in ("rosout", "parameter_events"))
    )
    return rows + sum(messages_in(own, [CAMERA_TOPIC]) for own in OUT.glob("incidents/*"))


def wait_for_incident() -> None:
    deadline = time.monotonic() + 60
    while not any(OUT.glob("incidents/*")) and time.monotonic() < deadline:
        time.sleep(0.5)


def record(command: Command, seconds: float, load: str) -> Run:
    shutil.rmtree(OUT, ignore_errors=True)
    os.sync()
    with running(command) as process:
        publisher = publish(seconds, load)
        before = cpu_seconds(process)
        published = json.loads(publisher.communicate()[0])
        used = cpu_seconds(process) - before
        peak = peak_mb(process)
        if (OUT / "state/ring").exists() and CAMERA_TOPIC in published["sent"]:
            wait_for_incident()
    count = kept()
    sent = sum(published["sent"].values())
    return Run(
        core_share=used / published["seconds"],
        peak_mb=peak,
        kept_share=None if count is None else count / sent,
    )


def recorder(*topics: str) -> dict[str, Command]:
    """rosbag2's with its default settings, where it is installed."""
    command = ["ros2", "bag", "record", "-o", OUT, "--topics", *topics]
    return {"ros2 bag record": command} if shutil.which("ros2") else {}


def peers() -> dict[str, Command]:
    ours = {
        "thadam_capture": node(shipped_config()),
        "bare take loop": script("live_parts.py", "take"),
    }
    return ours | recorder(*LIVE_TYPES)


def side_by_side(args: argparse.Namespace, load: str, commands: dict[str, Command]) -> None:
    results: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(args.runs):
        for name, command in commands.items():
            results[name].append(record(command, args.seconds, load))
    print(f"\n{load} for {args.seconds:g} s, median of {args.runs}")
    for name, runs in results.items():
        share = statistics.median(run.core_share for run in runs)
        peak = statistics.median(run.peak_mb for run in runs)
        line = f"{name:18}{share:7.1%} of a core {peak:5.0f} MB"
        kept_shares = [run.kept_share for run in runs if run.kept_share is not None]
        if kept_shares:
            line += f", kept at worst {min(kept_shares):.3%}"
        print(line, flush=True)


def mix(args: argparse.Namespace) -> None:
    side_by_side(args, "1,700 msg/s", peers())


def fast(args: argparse.Namespace) -> None:
    side_by_side(args, "17,000 msg/s", peers())


def camera(args: argparse.Namespace) -> None:
    ours = {"thadam_capture": node(shipped_config() + KEEPS_THE_CAMERA)}
    side_by_side(args, "a 720p camera too", ours | recorder(*LIVE_TYPES, CAMERA_TOPIC))


def robot(args: argparse.Namespace) -> None:
    """Many slow topics, with no config."""
    commands = {
        "thadam_capture": node(AUTOMATIC),
        "bare take loop": script("live_parts.py", "take_robot"),
    }
    if args.against:
        commands[args.against.name] = ["env", "-C", args.against, *node(AUTOMATIC)]
    side_by_side(args, "40 topics at 10 Hz", commands)


def unattended(args: argparse.Namespace) -> None:
    """config/robot.yaml, uploading to a folder."""
    text = (ROOT / "config/robot.yaml").read_text().replace("1GiB", "64MiB")
    text = text.replace("s3://fleet/robot-07", f"file://{OUT}.copy").replace("endpoint:", "# ")
    configs = {"capture.yaml": node(shipped_config()), "robot.yaml": node(text, "robot")}
    side_by_side(args, "1,700 msg/s", configs)
    shutil.rmtree(f"{OUT}.copy", ignore_errors=True)


def idle(args: argparse.Namespace) -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    with running(script("live_parts.py", "silent")), running(node(AUTOMATIC)) as process:
        time.sleep(8)  # Start-up and discovery are not counted.
        shares = []
        for _ in range(args.runs):
            before = cpu_seconds(process)
            time.sleep(args.seconds)
            shares.append((cpu_seconds(process) - before) / args.seconds)
    print(f"\n100 silent topics: {statistics.median(shares):.1%} of a core")


def newest(args: argparse.Namespace) -> None:
    """Ask for the last 10 s while five minutes are in the WAL, and again once they are in files."""
    question = [*THADAM, "export", OUT, "/odom.twist.twist.linear.x", "--last", "10s"]

    def ask() -> tuple[float, float]:
        began = time.time()
        last_row = subprocess.check_output(question, text=True).splitlines()[-1]
        seconds = time.time() - began
        return seconds, began - pa.scalar(last_row.partition(",")[0]).cast(TIMESTAMP).value / 1e9

    shutil.rmtree(OUT, ignore_errors=True)
    rotation = [{"id": "parquet", "config": {"rotation": {"max_age": "1h"}}}]
    with running(node(json.dumps(json.loads(AUTOMATIC) | {"sinks": rotation}))):
        publisher = publish(320, "1,700 msg/s")
        time.sleep(300)
        early, ages = zip(*(ask() for _ in range(5)), strict=True)
        publisher.communicate()
    with running(node(AUTOMATIC, "busy", OUT.with_suffix(".busy"))):
        publisher = publish(20, "1,700 msg/s")
        late, _ = zip(*(ask() for _ in range(5)), strict=True)
        publisher.communicate()
    shutil.rmtree(OUT.with_suffix(".busy"))
    print(
        f"from the WAL {statistics.median(early):.2f} s, from files {statistics.median(late):.2f} s"
    )
    print(f"the last row was at most {max(ages):.2f} s old when the command started")


def soak(args: argparse.Namespace) -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    print("\nsoak at 1,700 msg/s with 5 s rotation\nminute  resident MB  threads  open files")
    text = shipped_config().replace("max_age: 5m", "max_age: 5s")
    with running(node(text)) as process:
        publisher = publish(60 * args.minutes + 5, "1,700 msg/s")
        for minute in range(1, args.minutes + 1):
            time.sleep(60)
            resident = process.memory_info().rss / 1e6
            print(
                f"{minute:6}{resident:13.1f}{process.num_threads():9}{process.num_fds():12}",
                flush=True,
            )
        published = json.loads(publisher.communicate()[0])
    sent = sum(published["sent"].values())
    print(f"kept {kept():,} of {sent:,}")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (mix, fast, camera, robot, unattended, idle, newest, soak)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[name for name in parts if name != "soak"])
    parser.add_argument("--against", type=Path, help="another checkout, to run `robot` in too")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--domain", default=DOMAIN_ID)
    options = parser.parse_args()
    os.environ["ROS_DOMAIN_ID"] = options.domain
    keep_to_loopback()
    for name in options.parts:
        parts[name](options)
    shutil.rmtree(OUT, ignore_errors=True)
