"""Jobs at two sizes, one ten times the other: growth.py [PART...]."""

from __future__ import annotations

import argparse
import json
import subprocess

from common import SCRATCH, THADAM, compare
from convert import OUT, ours, shaped

WINDOWS = {"rare assets": "60s", "assets": "10s"}
"""The size of the window over each shape. In the second, every slide has a row of every asset."""
WINDOW_PIPELINE = {
    "version": 1,
    "pipeline": {"min_free_disk": "64MiB"},
    "sources": [{"id": "bag", "kind": "rosbag2"}],
    "datasets": [
        {
            "id": "heat",
            "match": {"source": "bag", "topic": "/heat"},
            "decode": "ros2",
            "fields": [
                {"id": 1000, "name": "header.frame_id", "type": "str"},
                {"id": 1001, "name": "temperature", "type": "f64"},
            ],
        }
    ],
    "transforms": [
        {
            "kind": "window",
            "dataset": "heat",
            "by": ["header.frame_id"],
            "size": "SIZE",
            "slide": "1s",
            "aggregates": [{"field": "temperature", "fn": "mean"}],
        }
    ],
}
SIZES = {
    "namespaces": ("bags", 10, 100),
    "one chunk": ("poses", 200_000, 2_000_000),
    "grids": ("cells a side", 2530, 8000),
    "json": ("messages", 50_000, 500_000),
    "blobs": ("messages", 30, 300),
    "paths": ("messages", 500, 5000),
    "500 topics": ("messages", 500_000, 5_000_000),
}


def shape(name: str, runs: int) -> None:
    unit, *sizes = SIZES[name]
    commands = {f"{size:,} {unit}": ours(shaped(name, size), "--with-blobs") for size in sizes}
    compare(name, commands, OUT, runs)


def window(name: str, runs: int) -> None:
    config = SCRATCH / "window.yaml"
    config.write_text(json.dumps(WINDOW_PIPELINE).replace("SIZE", WINDOWS[name]))
    run = [*THADAM, "run", config, "--data-dir", OUT, "--bag"]
    commands = {f"{size:,} assets": [*run, shaped(name, size)] for size in (10_000, 100_000)}
    compare(f"a window of {WINDOWS[name]} that slides by 1s over {name}", commands, OUT, runs)
    subprocess.run([*THADAM, "validate", config], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SIZES, *WINDOWS])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        if part in WINDOWS:
            window(part, args.runs)
        else:
            shape(part, args.runs)
