"""Conversion beside its peers: convert.py [PART...]."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from common import HERE, PEERS_BIN, SCRATCH, THADAM, Command, compare, script, shipped_config

OUT = SCRATCH / "out"
LIBRARIES = "numpy, pyarrow.parquet, pyarrow.compute"


def made(name: str, command: Command) -> Path:
    """A file or folder that is kept between runs. `command` writes it where `{}` stands."""
    path = SCRATCH / name
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        subprocess.run([path if word == "{}" else word for word in command], check=True)
    return path


def mix_bag() -> Path:
    return made("mix.mcap", script("make_mix.py", "{}", "600"))


def shaped(shape: str, size: int) -> Path:
    return made(f"{shape}-{size}.mcap", script("make_bags.py", shape, str(size), "{}"))


def ours(bag: Path, *flags: str | Path) -> Command:
    return [*THADAM, "convert", bag, "-o", OUT, *flags]


def peer(name: str, bag: Path) -> Command:
    return [PEERS_BIN / "python", HERE / "peers.py", name, bag, OUT]


def rerun_own(bag: Path) -> Command:
    """Rerun's command, which writes its own Arrow format and not Parquet."""
    options = ["-d", "ros2_reflection", "-o", OUT / "a.rrd"]
    return [PEERS_BIN / "rerun", "mcap", "convert", bag, *options]


def mix(runs: int) -> None:
    bag = mix_bag()
    config = SCRATCH / "capture.yaml"
    config.write_text(shipped_config())
    converted = made("converted", [*THADAM, "convert", bag, "-o", "{}"])
    tables = made("tables", script("floor.py", converted, "{}"))
    commands = {
        "thadam convert": ours(bag),
        "thadam convert --jobs 1": ours(bag, "--jobs", "1"),
        "thadam run capture.yaml": [*THADAM, "run", config, "--bag", bag, "--data-dir", OUT],
        "floor": script("floor.py", bag, tables, OUT),
        "rerun mcap convert": rerun_own(bag),
        "peers.py rerun": peer("rerun", bag),
        "peers.py roboto": peer("roboto", bag),
    }
    compare(f"600 s mix, {bag.stat().st_size / 1e6:.1f} MB", commands, OUT, runs, "peers.py rerun")


def sqlite3(runs: int) -> None:
    bag = made("mix_sqlite3", script("make_bags.py", "sqlite3", mix_bag(), "{}"))
    commands = {"thadam convert": ours(bag), "rosbags": peer("rosbags", bag)}
    compare("600 s mix as sqlite3", commands, OUT, runs)


def encoded(form: str, compression: str) -> Path:
    name = f"mix_{form}_{compression}.{'bag' if form == 'ros1' else 'mcap'}"
    return made(name, script("make_encoded.py", form, compression, mix_bag(), "{}"))


def ros1(runs: int) -> None:
    for compression in ("none", "lz4"):
        commands = {
            "thadam convert, ROS 1": ours(encoded("ros1", compression)),
            "thadam convert, MCAP": ours(encoded("cdr", compression)),
        }
        compare(f"600 s mix, compression {compression}", commands, OUT, runs)


def protobuf(runs: int) -> None:
    bag = encoded("protobuf", "zstd")
    commands = {"thadam convert": ours(bag), "peers.py rerun": peer("rerun", bag)}
    compare("600 s mix as protobuf", commands, OUT, runs)


def camera(runs: int) -> None:
    """A minute of the workload, with and without 5 GB of images whose bytes go into no table."""
    minute = made("mix_60.mcap", script("make_mix.py", "{}", "60"))
    as_sqlite = made("mix_60_sqlite3", script("make_bags.py", "sqlite3", minute, "{}"))
    commands = {
        "MCAP": ours(minute),
        "MCAP with images": ours(made("camera.mcap", script("make_camera.py", minute, "{}"))),
        "sqlite3": ours(as_sqlite),
        "sqlite3 with images": ours(made("camera_sqlite3", script("make_camera.py", minute, "{}"))),
        "the middle of 600 s": ours(mix_bag(), "--start", "270s", "--end", "330s"),
    }
    compare("60 s of the mix", commands, OUT, runs)


def shapes(runs: int) -> None:
    sizes = {"strings": 150_000, "arrays": 400_000, "scans": 15_000, "200 topics": 200_000}
    for shape, size in sizes.items():
        bag = shaped(shape, size)
        commands = {
            "thadam convert": ours(bag),
            "rerun mcap convert": rerun_own(bag),
            "peers.py rerun": peer("rerun", bag),
        }
        compare(f"{shape}, {size:,} messages", commands, OUT, runs, "peers.py rerun")


def startup(runs: int) -> None:
    samples = made("samples", [sys.executable, "-m", "demo.sample_bags", "{}"])
    commands = {
        "thadam convert": ours(samples / "bags/monday.mcap"),
        "importing the libraries": [sys.executable, "-c", f"import {LIBRARIES}"],
        "thadam --help": [*THADAM, "--help"],
    }
    compare("a small bag", commands, OUT, 3 * runs, "importing the libraries")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (mix, sqlite3, ros1, protobuf, camera, shapes, startup)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.runs)
