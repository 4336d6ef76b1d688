"""A simulated month of 40 tables: its files, and how fast a node starts, commits and stops on it.

One day is captured, with a file for every 5 minutes. Its files are then committed again as each
further day's, by hard links, while the folder's clock is moved on. Housekeeping runs each hour.
"""

from __future__ import annotations

import os
import shutil
import statistics
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

from common import SCRATCH, script
from convert import made
from make_day import PIPELINE, append_seconds

from thadam_ros.capture.capture import Capture
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.model.times import DAY, format_time
from thadam_ros.store import age
from thadam_ros.store.footers import numbers_in
from thadam_ros.store.records import Changes, FileEntry

DAYS = 30
FILES_A_DAY = 288
FILES_AN_HOUR = 12
BUDGETS = "keep_for: 90d, max_disk: 1TiB"


def pipeline(root: Path, keys: str) -> Pipeline:
    text = f"{PIPELINE}sinks: [{{ id: parquet, config: {{ {keys} }} }}]\n"
    return Pipeline.parse(text, root / "month.yaml")


def again(file: FileEntry, day: int) -> FileEntry:
    """A file of the first day, as a later one's."""
    path = Path(file.path)
    number = numbers_in(path.name).start + day * FILES_A_DAY
    date = format_time(file.start + day * DAY).partition("T")[0]
    name = f"{path.name.rpartition('-')[0]}-{number:06d}.parquet"
    return replace(file, path=f"{path.parents[1]}/ingest_date={date}/{name}", age=0)


def simulate(root: Path, keys: str) -> int:
    """Returns the most files that there ever were."""
    first_day = made("day", script("make_day.py", "{}"))
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(first_day, root)
    skipped = [0]
    uptime = age.uptime
    age.uptime = lambda: uptime() + skipped[0]
    capture = Capture.open(pipeline(root, keys), root)
    catalog = capture.folder.catalog
    files = catalog.files_where("rows > 0")
    most = 0
    for day in range(1, DAYS):
        for hour in range(24):
            skipped[0] += DAY // 24
            own = [f for f in files if numbers_in(Path(f.path).name).start // FILES_AN_HOUR == hour]
            for file in own:
                (target := root / again(file, day).path).parent.mkdir(exist_ok=True)
                os.link(first_day / file.path, target)
            capture.folder.commit_apart(Changes(found_files=[again(file, day) for file in own]))
            most = max(most, catalog.select("SELECT count(*) FROM files")[0][0])
            for task in capture.housekeeping.tasks.values():
                task.turn()
    capture.stop()
    age.uptime = uptime
    return most


def timings(root: Path, keys: str) -> tuple[float, float, float]:
    """The seconds that it takes to start, to commit a file to each table, and to stop."""
    began = time.perf_counter()
    capture = Capture.open(pipeline(root, keys), root)
    capture.start(threading.Event())
    capture.flush()
    started = time.perf_counter()
    append_seconds(capture, time.time_ns(), 10, 5)
    appended = time.perf_counter()
    assert capture.flush() == []
    committed = time.perf_counter()
    assert capture.stop() == 0
    return started - began, committed - appended, time.perf_counter() - committed


def main(runs: int) -> None:
    folders = {
        "no files": BUDGETS,
        "a month, compacted": f"{BUDGETS}, compact_after: 1d",
        "a month, not compacted": BUDGETS,
    }
    print(f"{'':24} most files  start s  commit s  stop s   (median of {runs})")
    for name, keys in folders.items():
        root = SCRATCH / "month"
        shutil.rmtree(root, ignore_errors=True)
        most = simulate(root, keys) if "month" in name else 0
        os.sync()
        timings(root, keys)
        columns = zip(*(timings(root, keys) for _ in range(runs)), strict=True)
        start, commit, stop = map(statistics.median, columns)
        print(f"{name:24}{most:11,}{start:9.2f}{commit:10.2f}{stop:8.2f}", flush=True)
        shutil.rmtree(root)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
