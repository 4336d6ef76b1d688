"""What the benchmarks share: places, the workload's topics, and how a process is measured."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
SCRATCH = Path(os.environ.get("THADAM_BENCH_DIR", ROOT / "build" / "bench"))
PEERS_BIN = Path(os.environ.get("THADAM_PEERS_BIN", Path(sys.executable).parent))
THADAM = [sys.executable, "-m", "thadam_ros"]
DOMAIN_ID = "71"

LIVE_TYPES = {
    "/imu": "sensor_msgs/msg/Imu",
    "/joint_states": "sensor_msgs/msg/JointState",
    "/robot_pose": "geometry_msgs/msg/PoseStamped",
    "/odom": "nav_msgs/msg/Odometry",
}
"""The workload's topics that are published live. The rclpy wheels have no tf2_msgs."""
CAMERA_TOPIC = "/camera/image_raw"
MIX_TYPES = LIVE_TYPES | {"/tf": "tf2_msgs/msg/TFMessage"}

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    """What one run of a command took. Times are in seconds."""

    wall: float
    cpu: float
    peak_mb: float
    output_mb: float

    def __str__(self) -> str:
        return f"{self.wall:7.2f} {self.cpu:7.2f} {self.peak_mb:8.0f} {self.output_mb:10.1f}"


def script(name: str, *arguments: str | Path) -> Command:
    """The command that runs another file of this folder."""
    return [sys.executable, HERE / name, *arguments]


def shipped_config() -> str:
    """The text of config/capture.yaml, changed to run on a disk with little room."""
    return (ROOT / "config/capture.yaml").read_text().replace("1GiB", "64MiB")


def keep_to_loopback() -> None:
    """Keep DDS on this host, here and in child processes. Call it before `rclpy.init`."""
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ["ROS_LOCALHOST_ONLY"] = "1"  # Humble's switch
    os.environ.setdefault("ROS_DOMAIN_ID", DOMAIN_ID)
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)  # for the rclpy wheels


def peak_of_workers(process: psutil.Process) -> float:
    """The most megabytes that a process and its children had at once. Shared pages count once."""
    peak = 0
    while process.status() != psutil.STATUS_ZOMBIE:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.01)
    return peak / 1e6


def measure(command: Command, output: Path, weigh: bool = False) -> Cost:
    """The cost of a command that writes into the folder `output`.

    With `weigh`, the memory of all its processes is watched, which slows it.
    """
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    os.sync()
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    with ThreadPoolExecutor(1) as pool:
        workers_mb = pool.submit(peak_of_workers, psutil.Process(process.pid)) if weigh else None
        errors = process.stderr.read() if process.stderr else b""
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - began
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.decode()}")
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return Cost(
        wall=wall,
        cpu=usage.ru_utime + usage.ru_stime,
        peak_mb=max(usage.ru_maxrss * 1024 / 1e6, workers_mb.result() if workers_mb else 0),
        output_mb=size / 1e6,
    )


def compare(
    title: str, commands: Mapping[str, Command], output: Path, runs: int, against: str = ""
) -> None:
    """Run the commands in turn, so that a busy moment hits them all, and print their medians.

    Each wall time is also given as a ratio to that of the command named `against`.
    """
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            costs[name].append(measure(command, output))
    medians = {
        name: Cost(*map(statistics.median, zip(*map(astuple, own), strict=True)))
        for name, own in costs.items()
    }
    print(f"\n{title}, median of {runs}\n{'':28} wall s   CPU s  peak MB  output MB")
    for name, median in medians.items():
        peak_mb = measure(commands[name], output, weigh=True).peak_mb
        ratio = f"{median.wall / medians[against].wall:7.2f} times" if against else ""
        print(f"{name:28}{replace(median, peak_mb=peak_mb)}{ratio}", flush=True)
