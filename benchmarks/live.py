"""Live capture beside `ros2 bag record` and a take loop: live.py [mix] [fast] [idle] [soak]."""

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
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from common import ROOT, SCRATCH, THADAM, Command, workload_script

TOPICS = ["/imu", "/joint_states", "/robot_pose", "/odom"]
OUT = SCRATCH / f"live-{os.getpid()}"
PARTS = [sys.executable, str(Path(__file__).with_name("live_parts.py"))]


def node(edit: tuple[str, str] = ("", ""), text: str | None = None) -> Command:
    config = OUT.with_suffix(".yaml")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(
        text or (ROOT / "config/capture.yaml").read_text().replace("1GiB", "64MiB").replace(*edit)
    )
    return [
        *THADAM[:2],
        "thadam_ros.ros",
        "--ros-args",
        "-p",
        f"config:={config}",
        "-p",
        f"data_dir:={OUT}",
    ]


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
    return sum(process.cpu_times()[:2])


def publish(seconds: float, speed: int) -> subprocess.Popen[str]:
    """Returns once the messages have begun."""
    command = [sys.executable, workload_script("publish_mix.py"), str(seconds), str(speed)]
    publisher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    next(line for line in publisher.stderr or () if line.startswith("publishing"))
    return publisher


def kept() -> int | None:
    if not OUT.exists():
        return None
    summary = json.loads(subprocess.check_output([*THADAM, "inspect", OUT, "--json"]))
    if "tables" in summary:
        return sum(table["rows"] for table in summary["tables"])
    return sum(topic["messages"] for topic in summary["bags"][0]["topics"])


def record(command: Command, seconds: float, speed: int) -> tuple[float, float, float]:
    """The share of a core from the first message to the last, peak MB, and the share kept."""
    shutil.rmtree(OUT, ignore_errors=True)
    with running(command) as process:
        publisher = publish(seconds, speed)
        before = cpu_seconds(process)
        result = json.loads(publisher.communicate()[0])
        used = cpu_seconds(process) - before
        status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    count = kept()
    return (
        used / result["seconds"],
        peak,
        float("nan") if count is None else count / sum(result["sent"].values()),
    )


def side_by_side(args: argparse.Namespace, speed: int) -> None:
    commands = {"thadam_capture": node(), "bare take loop": [*PARTS, "take"]}
    if shutil.which("ros2"):
        commands["ros2 bag record"] = ["ros2", "bag", "record", "-o", OUT, "--topics", *TOPICS]
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in commands}
    for _ in range(args.runs):
        for name, command in commands.items():
            results[name].append(record(command, args.seconds, speed))
    print(f"\n{1700 * speed:,} msg/s for {args.seconds:g} s, median of {args.runs}")
    for name, own in results.items():
        least = min(result[2] for result in own)
        worst = f", kept at worst {least:.3%}" if least == least else ""
        share, peak, _ = map(statistics.median, zip(*own, strict=True))
        print(
            f"{name:18}{share:7.1%} of a core {peak:5.0f} MB{worst}",
            flush=True,
        )


def mix(args: argparse.Namespace) -> None:
    side_by_side(args, 1)


def fast(args: argparse.Namespace) -> None:
    side_by_side(args, 10)


def idle(args: argparse.Namespace) -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    source = {"id": "robot", "kind": "ros2_live", "config": {"auto_datasets": True}}
    text = json.dumps({"version": 1, "pipeline": {"min_free_disk": 0}, "sources": [source]})
    with running([*PARTS, "silent"]), running(node(text=text)) as process:
        time.sleep(8)
        shares = []
        for _ in range(args.runs):
            before = cpu_seconds(process)
            time.sleep(args.seconds)
            shares.append((cpu_seconds(process) - before) / args.seconds)
    print(f"\n100 silent topics: {statistics.median(shares):.1%} of a core")


def soak(args: argparse.Namespace) -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    print("\nsoak at 1,700 msg/s with 5 s rotation\nminute  resident MB  threads  open files")
    with running(node(("max_age: 5m", "max_age: 5s"))) as process:
        publisher = publish(60 * args.minutes + 5, 1)
        for minute in range(1, args.minutes + 1):
            time.sleep(60)
            resident = process.memory_info().rss / 1e6
            print(
                f"{minute:6}{resident:13.1f}{process.num_threads():9}{process.num_fds():12}",
                flush=True,
            )
        sent = sum(json.loads(publisher.communicate()[0])["sent"].values())
    print(f"kept {kept():,} of {sent:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["mix", "fast", "idle"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--domain", default="71")
    options = parser.parse_args()
    os.environ.update(
        ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST",
        ROS_LOCALHOST_ONLY="1",
        ROS_DOMAIN_ID=options.domain,
    )
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)
    for part in options.parts:
        {"mix": mix, "fast": fast, "idle": idle, "soak": soak}[part](options)
    shutil.rmtree(OUT, ignore_errors=True)
