"""TF lookups, a signal, `find` and a summary, and memory on a long bag: questions.py [RUNS]."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import ROOT, SCRATCH, THADAM, compare, script
from convert import made, mix_bag

from thadam_ros.model.arrays import timestamps
from thadam_ros.signals.shapes import POSE_COLUMNS
from thadam_ros.tf.buffer import TfBuffer
from thadam_ros.tf.lookup import OK, Chain, Lookups, Reach, lookup
from thadam_ros.tf.series import BATCH_ROWS
from thadam_ros.timing.timeline import Run

OUT = SCRATCH / "out"
SIGNAL = "/odom.twist.twist.linear.x"
MAXIMUM = 'SELECT max("twist.twist.linear.x") FROM odom'
LOOKUPS = 1_000_000
SAMPLES = 60_000
PERIOD = 10**7


def chain_of_five(folder: Path) -> TfBuffer:
    """Five moving edges, each at 100 Hz for 600 s."""
    rng = np.random.default_rng(1)
    buffer = TfBuffer(folder, Run(1, 0, SAMPLES * PERIOD))
    times = np.arange(SAMPLES) * PERIOD
    for edge in range(5):
        poses = rng.normal(size=(7, SAMPLES))
        poses[3:] /= np.linalg.norm(poses[3:], axis=0)
        columns = dict(zip(POSE_COLUMNS, poses, strict=True))
        columns |= {"parent": [f"f{edge}"] * SAMPLES, "child": [f"f{edge + 1}"] * SAMPLES}
        columns |= {"_header_time": timestamps(times)}
        buffer.add(pa.RecordBatch.from_pydict(columns), times, is_static=False)
    buffer.finish()
    return buffer


def tf_lookups() -> None:
    times = np.linspace(1, (SAMPLES - 1) * PERIOD, LOOKUPS).astype(np.int64)
    with tempfile.TemporaryDirectory() as scratch:
        chain = Chain(chain_of_five(Path(scratch, "tf")), "f0", "f5", Reach())
        began = time.process_time()
        for start in range(0, LOOKUPS, BATCH_ROWS):
            _, errors = lookup(chain, Lookups(times[start : start + BATCH_ROWS]))
            assert (errors == OK).all()
        print(
            f"a million TF lookups through five edges: {time.process_time() - began:.2f} s of CPU"
        )


def one_signal(runs: int) -> None:
    bag = mix_bag()
    export = [*THADAM, "export", bag, SIGNAL, "-o", OUT / "x.parquet"]
    commands = {
        "convert": [*THADAM, "convert", bag, "-o", OUT],
        "export one signal": export,
        "export 10 s of it": [*export, "--start", "295s", "--end", "305s"],
        "sql for its maximum": [*THADAM, "sql", bag, MAXIMUM],
    }
    compare("600 s mix", commands, OUT, runs, "convert")


def find_and_export(runs: int) -> None:
    speed = "/odom.twist.twist.linear.@norm"
    shock = "/imu.linear_acceleration.@norm"
    output = ["-o", OUT / "x.parquet"]
    condition = f"{speed} > 2 and {shock} > 2"
    for name, bag, count in (("600", mix_bag(), runs), ("6,000", long_bag(), 1)):
        commands = {
            "export two signals": [*THADAM, "export", bag, speed, shock, *output],
            "find by the same two": [*THADAM, "find", bag, condition, *output],
        }
        compare(f"{name} s mix", commands, OUT, count)


def summary_of_many() -> None:
    """Each bag is the odometry of the sample robot's errand, logged at an hour of its own."""
    sys.path.insert(0, str(ROOT))
    from demo import errand_robot
    from demo.messages import SECOND, write_bag

    messages = [
        own for own in errand_robot.recording(1_780_000_000 * SECOND, 0.6) if own.topic == "/odom"
    ]
    for count in (100, 1000):
        folder = SCRATCH / f"errands_{count}"
        for hour in () if folder.exists() else range(count):
            moved = (own._replace(time=own.time + hour * 3600 * SECOND) for own in messages)
            write_bag(folder / f"run{hour}.mcap", moved)
        command = [*THADAM, "export", folder, SIGNAL, "--summary", "-o", OUT / "x.parquet"]
        compare(f"{count:,} bags", {"export --summary": command}, OUT, 1)


def long_bag() -> Path:
    return made("mix_6000.mcap", script("make_mix.py", "{}", "6000"))


def long_recording() -> None:
    bag = long_bag()
    output = ["-o", OUT / "x.parquet"]
    signals = ["/imu.orientation.@yaw.@unwrap", f"{SIGNAL}:linear"]
    commands = {
        "sql": [*THADAM, "sql", bag, "SELECT * FROM imu", *output],
        "export": [*THADAM, "export", bag, *signals, *output],
        "tf": [*THADAM, "tf", bag, "odom", "link_x_x_x_x", *output],
    }
    compare("6,000 s mix", commands, OUT, 1)


if __name__ == "__main__":
    tf_lookups()
    one_signal(int(sys.argv[1]) if sys.argv[1:] else 5)
    find_and_export(int(sys.argv[1]) if sys.argv[1:] else 5)
    summary_of_many()
    long_recording()
