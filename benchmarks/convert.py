"""Conversion beside its peers: convert.py [mix] [sqlite3] [shapes] [memory] [startup]."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from common import PEERS_BIN, ROOT, SCRATCH, THADAM, Command, compare, workload_script

HERE = Path(__file__).parent
OUT = SCRATCH / "out"


def made(name: str, *command: str | Path) -> Path:
    """A bag, written by a script that takes its path where `{}` stands."""
    path = SCRATCH / name
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [sys.executable, *(path if word == "{}" else word for word in command)], check=True
        )
    return path


def mix_bag() -> Path:
    return made("mix.mcap", workload_script("make_mix.py"), "{}", "600")


def shaped(shape: str, size: int) -> Path:
    return made(f"{shape}-{size}.mcap", HERE / "make_bags.py", shape, str(size), "{}")


def ours(bag: Path, *flags: str | Path) -> Command:
    return [*THADAM, "convert", bag, "-o", OUT, *flags]


def peer(name: str, bag: Path) -> Command:
    if name == "rerun":
        return [
            PEERS_BIN / "rerun",
            "mcap",
            "convert",
            bag,
            "-d",
            "ros2_reflection",
            "-o",
            OUT / "a.rrd",
        ]
    return [PEERS_BIN / "python", workload_script("peers.py"), name, bag, OUT]


def mix(runs: int) -> None:
    bag, config = mix_bag(), SCRATCH / "capture.yaml"
    config.write_text((ROOT / "config/capture.yaml").read_text().replace("1GiB", "64MiB"))
    converted = made("converted", "-m", "thadam_ros", "convert", bag, "-o", "{}")
    tables = made("tables", HERE / "floor.py", converted, "{}")
    commands = {
        "thadam convert": ours(bag),
        "thadam run capture.yaml": [*THADAM, "run", config, "--bag", bag, "--data-dir", OUT],
        "floor": [sys.executable, HERE / "floor.py", bag, tables, OUT],
        **{name: peer(name, bag) for name in ("rerun", "roboto")},
    }
    compare(f"600 s mix, {bag.stat().st_size / 1e6:.1f} MB", commands, OUT, runs)


def sqlite3(runs: int) -> None:
    bag = made("mix_sqlite3", HERE / "make_bags.py", "sqlite3", mix_bag(), "{}")
    compare(
        "600 s mix as sqlite3",
        {"thadam convert": ours(bag), "rosbags": peer("rosbags", bag)},
        OUT,
        runs,
    )


def shapes(runs: int) -> None:
    for shape, size in (
        ("strings", 150_000),
        ("arrays", 400_000),
        ("scans", 15_000),
        ("200 topics", 200_000),
    ):
        bag = shaped(shape, size)
        commands = {
            "thadam convert": ours(bag),
            **{name: peer(name, bag) for name in ("rerun", "roboto")},
        }
        compare(f"{shape}, {size:,} messages", commands, OUT, runs)


def memory(runs: int) -> None:
    for shape, size in (("blobs", 30), ("paths", 500), ("500 topics", 1_000_000)):
        commands = {
            f"{n:,} messages": ours(shaped(shape, n), "--with-blobs") for n in (size, 10 * size)
        }
        compare(shape, commands, OUT, runs)


def startup(runs: int) -> None:
    compare("start-up", {"thadam --help": [*THADAM, "--help"]}, OUT, runs)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mix, sqlite3, shapes, memory, startup)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.runs)
