"""Rows a second through each step, and messages a second through the JSON decoder."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import Dataset, DatasetContext
from thadam_ros.datasets.event_ids import Deduplicator, key_ids
from thadam_ros.datasets.options import Dedup
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import to_numpy
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.counts import TableCounts
from thadam_ros.transforms.base import StepContext

COUNT = 200_000
BATCH = 20_000
ROBOTS = 10
RUNS = 5
FLAT = {"seq": "u32", "mode": "str", "ok": "bool", "temp": "f32", "volts": "f64", "amps": "f64"}
POSE = [f"pose.position.{a}" for a in "xyz"] + [f"pose.orientation.{a}" for a in "xyzw"]
WIDE = FLAT | dict.fromkeys(POSE, "f64") | {"name": "list<str>", "position": "list<f64>"}
FUNCTIONS = [
    "count",
    "sum",
    "min",
    "max",
    "mean",
    "first",
    "last",
    "stddev",
    "range",
    "delta",
    "rms",
]
WINDOW = {
    "kind": "window",
    "size": "1s",
    "aggregates": [{"field": "temp", "fn": fn} for fn in FUNCTIONS],
}
STEPS: dict[str, dict[str, Any]] = {
    "validate": {
        "kind": "validate",
        "rules": [{"field": "temp", "max": 2}, {"field": "position", "min": -3}],
    },
    "filter": {
        "kind": "filter",
        "where": {"any": [{"field": "mode", "eq": "run"}, {"field": "temp", "gt": 0}]},
    },
    "enrich": {
        "kind": "enrich",
        "file": "t.csv",
        "key": {"field": "robot"},
        "add": [{"name": "site", "type": "str"}],
    },
    "rename": {"kind": "rename", "fields": {"temp": "t"}},
    "project": {"kind": "project", "fields": ["temp"]},
    "cast": {"kind": "cast", "fields": {"temp": "f64", "seq": "u64"}},
    "pose": {"kind": "pose", "frame_field": "mode"},
    "joint_state": {"kind": "joint_state"},
    "sample": {"kind": "sample", "every_n": 2, "min_interval": "50ms"},
    "on_change": {
        "kind": "on_change",
        "fields": ["mode", {"field": "temp", "deadband": 2}],
        "heartbeat": "1s",
    },
    "window, tumbling": WINDOW,
    "window, sliding event time": WINDOW
    | {"slide": "200ms", "time": "event", "allowed_lateness": "1s", "idle_close": "5s"},
}


def table(types: dict[str, str], steps: list[dict[str, Any]], folder: Path) -> TablePlan:
    dataset = {
        "id": "d",
        "match": {"source": "s", "topic": "/+/t"},
        "decode": "json",
        "identity": {"robot": {"id": 100, "template": "{topic.1}"}},
        "fields": [
            {"id": id, "name": name, "type": kind}
            for id, (name, kind) in enumerate(types.items(), 1000)
        ],
    }
    transforms = [step | {"dataset": "d"} for step in steps]
    content = {
        "version": 1,
        "sources": [{"id": "s", "kind": "mcap"}],
        "datasets": [dataset],
        "transforms": transforms,
    }
    return Pipeline.parse(json.dumps(content), folder / "p.yaml").tables[0]


def batches(types: dict[str, str]) -> list[MessageBatch]:
    """JSON messages with these fields, from each robot in turn and a millisecond apart."""
    rng = np.random.default_rng(1)
    payloads = []
    for seq, noise in enumerate(rng.normal(size=(COUNT, 7)).tolist()):
        special = {
            "seq": seq,
            "mode": "run" if seq % 500 else "stop",
            "ok": True,
            "name": [f"joint{j + seq % 2}" for j in range(7)],
            "position": noise,
        }
        values = {name: special.get(name, noise[i % 7]) for i, name in enumerate(types)}
        payloads.append(json.dumps(values).encode())
    channels = [Channel(f"/r{i}/t", "", "json") for i in range(ROBOTS)]
    positions = np.arange(COUNT)
    robots = positions % ROBOTS
    log_times = positions * 10**6
    cuts = [slice(start, start + BATCH) for start in range(0, COUNT, BATCH)]
    return [
        MessageBatch.of(channels, robots[cut], payloads[cut], log_times[cut], positions[cut])
        for cut in cuts
    ]


def report(name: str, make: Callable[[], Callable[[Any], object]], inputs: list[Any]) -> None:
    """Time the function that `make` gives over the inputs, with fresh state in each run."""
    seconds = []
    for _ in range(RUNS):
        work = make()
        began = time.perf_counter()
        for one in inputs:
            work(one)
        seconds.append(time.perf_counter() - began)
    rate = COUNT / statistics.median(seconds)
    print(f"{name:30}{rate / 1e6:8.2f} million a second", flush=True)


def main(folder: Path) -> None:
    sites = "".join(f"r{i},s{i}\n" for i in range(ROBOTS))
    (folder / "t.csv").write_text(f"robot,site\n{sites}")
    context = DatasetContext(RecordingId("r", bytes(16)), "n", Definitions(), print)

    def decoder(types: dict[str, str]) -> Callable[[MessageBatch], Any]:
        dataset = Dataset(table(types, [], folder).dataset, context)
        return lambda batch: dataset.process(batch, TableCounts())[0]

    def step(options: dict[str, Any]) -> Callable[[Any], object]:
        (built,) = table(WIDE, [options], folder).new_steps()
        return lambda rows: built.apply(rows, StepContext(TableCounts()))

    def dedup() -> Callable[[Any], object]:
        seen = Deduplicator(Dedup.model_validate({"window": "1m"}))
        valid = np.ones(BATCH, bool)
        return lambda rows: seen.duplicates(
            key_ids([rows["seq"], rows["mode"]]), to_numpy(rows["_log_time"]), valid
        )

    report("flat JSON, 6 fields", partial(decoder, FLAT), batches(FLAT))
    rows = list(map(decoder(WIDE), batches(WIDE)))
    report("dedup, with key hashing", dedup, rows)
    for name, options in STEPS.items():
        report(name, partial(step, options), rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
