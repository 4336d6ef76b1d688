"""What the benchmarks share: where the reference workload is, and how a process is measured."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORKLOAD = Path(os.environ.get("THADAM_SHARED", ROOT.parent / "shared")) / "bench"
SCRATCH = Path(os.environ.get("THADAM_BENCH_DIR", ROOT / "build" / "bench"))
PEERS_BIN = Path(os.environ.get("THADAM_PEERS_BIN", Path(sys.executable).parent))
THADAM = [sys.executable, "-m", "thadam_ros"]

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    peak_mb: float
    output_mb: float

    def __str__(self) -> str:
        return f"{self.wall:7.2f} {self.cpu:7.2f} {self.peak_mb:8.0f} {self.output_mb:10.1f}"


def workload_script(name: str) -> Path:
    if not (WORKLOAD / name).exists():
        sys.exit(f"{WORKLOAD / name} is missing; set THADAM_SHARED to the reference material")
    return WORKLOAD / name


def measure(command: Command, output: Path) -> Cost:
    """The cost of a whole process that writes into the folder `output`."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    os.sync()
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read() if process.stderr else b""
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - began
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.decode()}")
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, size / 1e6)


def compare(title: str, commands: Mapping[str, Command], output: Path, runs: int) -> None:
    """Run the commands in turn, so that a busy moment hits them all, and print their medians."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            costs[name].append(measure(command, output))
    print(f"\n{title}, median of {runs}\n{'':28} wall s   CPU s  peak MB  output MB")
    for name, own in costs.items():
        medians = map(statistics.median, zip(*map(astuple, own), strict=True))
        print(f"{name:28}{Cost(*medians)}", flush=True)
