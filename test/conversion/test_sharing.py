"""One bag on several cores gives what one process gives, also after an interruption or a kill."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0, eventually
from support.bags import db3, json_message, pose, write_mcap
from support.folders import flip
from support.pipelines import assert_files_listed, dataset, document, fields, save, sink, stored
from thadam_ros import Control
from thadam_ros.bags import copies
from thadam_ros.conversion import pipeline as bag_runs
from thadam_ros.conversion import runner, shares
from thadam_ros.model.errors import ThadamError

COUNT = 3000
# The test runner has threads of its own, and these bags are too small to be worth sharing.
EAGER = {
    (bag_runs, "usable_cores"): lambda wanted: wanted or 3,
    (shares, "_MIN_SHARE_SECONDS"): 1e-9,
    (shares, "_TABLE_SECONDS"): 1e-9,
    (runner, "BATCH_BYTES"): 20_000,
}


@pytest.fixture
def divided(monkeypatch):
    """The shares of each bag that was divided."""
    seen = []
    run_shares = bag_runs.run_shares
    for (module, name), value in EAGER.items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(bag_runs, "run_shares", lambda *a: seen.append(a[2]) or run_shares(*a))
    return seen


def messages():
    found = []
    for number in range(COUNT):
        time = T0 + number * SECOND // 100
        own = pose(time, float(number), topic=f"/r{number % 3}/pose")
        found.append(own._replace(data=own.data[:30]) if number % 500 == 7 else own)
    return found


def splits(folder):
    own = messages()
    for number in range(4):
        part = own[number * COUNT // 4 : (number + 1) * COUNT // 4]
        write_mcap(folder / "bag" / f"bag_{number}.mcap", part, chunk_size=4000)
    return folder / "bag"


BAGS = {
    "mcap": lambda folder: write_mcap(folder / "a.mcap", messages(), chunk_size=4000),
    "db3": lambda folder: db3(folder / "a.db3", messages()),
    "splits": splits,
}


def contents(root):
    folders = {path.parents[1] for path in root.glob("**/ingest_date=*/*")}
    assert_files_listed(root)
    return {str(folder.relative_to(root)): stored(folder, "", "") for folder in folders}


def counts(result):
    return {
        name: {key: value for key, value in own.plain().items() if not key.endswith("files")}
        for name, own in result.tables.items()
    }


def pipeline(folder, steps=(), **rotation):
    columns = fields(x={"type": "f64", "from": "/pose/position/x"})
    datasets = [dataset(columns, f"/r{n}/pose", f"d{n}", "ros2") for n in range(3)]
    return save(folder / "p.yaml", document(datasets, steps, sinks=[sink(rotation=rotation)]))


def assert_as_serial(bag, folder, result, **options):
    serial = thadam_ros.convert(bag, folder / "serial", jobs=1, **options)
    assert contents(folder / "out") == contents(folder / "serial")
    assert (counts(result), result.problems) == (counts(serial), serial.problems)
    assert not any((folder / "out/state/staging").iterdir())
    assert thadam_ros.convert(bag, folder / "out", **options).added_rows == 0


@pytest.mark.parametrize("storage", BAGS)
def test_ranges_give_the_rows_ids_and_rejects_of_one_process(storage, divided, tmp_path):
    bag = BAGS[storage](tmp_path)
    result = thadam_ros.convert(bag, tmp_path / "out")
    assert len({share.until for share in divided[0]}) == 3
    assert result.added_rows == COUNT - 6
    assert_as_serial(bag, tmp_path, result)


@pytest.mark.parametrize(
    "step",
    [
        {"kind": "sample", "every_n": 7},
        {"kind": "window", "size": "4s", "aggregates": [{"field": "x", "fn": "sum"}]},
    ],
    ids=lambda step: step["kind"],
)
def test_a_table_with_state_is_left_whole(step, divided, tmp_path):
    bag = BAGS["mcap"](tmp_path)
    config = pipeline(tmp_path, [step])
    result = thadam_ros.convert(bag, tmp_path / "out", config=config)
    tables = [[start.key.dataset for start in share.starts] for share in divided[0]]
    assert tables == [["d1", "d2"], ["d1", "d2"], ["d0"]]
    assert_as_serial(bag, tmp_path, result, config=config)


def test_max_rows_stays_exact(divided, tmp_path):
    bag = BAGS["mcap"](tmp_path)
    config = pipeline(tmp_path, max_rows=300)
    result = thadam_ros.convert(bag, tmp_path / "out", config=config)
    files = sorted((tmp_path / "out/parquet/d0").glob("*/*"))
    assert [pq.read_metadata(path).num_rows for path in files] == [300, 300, 300, 98]
    assert len(divided[0]) == 3
    assert_as_serial(bag, tmp_path, result, config=config)


@pytest.mark.parametrize("storage", BAGS)
@pytest.mark.parametrize("resumed_with", [None, 1, 2])
def test_an_interrupted_run_resumes_with_any_number_of_workers(
    storage, resumed_with, divided, tmp_path
):
    bag = BAGS[storage](tmp_path)
    config = pipeline(tmp_path, max_bytes="8KiB")
    stop = threading.Event()
    control = Control(stop, lambda *_: stop.set())
    assert thadam_ros.convert(bag, tmp_path / "out", config=config, control=control).interrupted
    result = thadam_ros.convert(bag, tmp_path / "out", config=config, jobs=resumed_with)
    assert_as_serial(bag, tmp_path, result, config=config)


def test_a_dead_worker_is_an_error_and_the_next_run_finishes(divided, tmp_path):
    bag = BAGS["mcap"](tmp_path)

    def kill(*_):
        for worker in multiprocessing.active_children():
            worker.kill()

    with pytest.raises(ThadamError, match="a worker process died"):
        thadam_ros.convert(bag, tmp_path / "out", control=Control(progress=kill))
    assert_as_serial(bag, tmp_path, thadam_ros.convert(bag, tmp_path / "out"))


def test_damage_in_a_late_range_is_reported_as_one_process_reports_it(divided, tmp_path):
    bag = BAGS["mcap"](tmp_path)
    flip(bag, bag.read_bytes().rfind(b"zstd", 0, bag.stat().st_size * 3 // 4) + 60)
    result = thadam_ros.convert(bag, tmp_path / "out")
    assert divided
    assert "the chunk at byte" in result.problems[0]
    assert_as_serial(bag, tmp_path, result)


def test_a_topic_is_wholly_rejected_only_if_every_range_rejects_it(divided, tmp_path):
    own = [json_message("/t", T0 + n, {"x": "text" if n < 2500 else n}) for n in range(COUNT)]
    bag = write_mcap(tmp_path / "a.mcap", own, chunk_size=1000)
    config = save(tmp_path / "p.yaml", document(dataset(fields(x="i32"), "/t")))
    result = thadam_ros.convert(bag, tmp_path / "out", config=config)
    assert (len(divided[0]), result.problems, result.added_rows) == (3, [], 500)
    assert_as_serial(bag, tmp_path, result, config=config)


SCRIPT = """
import json, multiprocessing, os, signal, sys
import thadam_ros
from thadam_ros.conversion import shares
from thadam_ros.conversion import runner

shares._MIN_SHARE_SECONDS = shares._TABLE_SECONDS = 1e-9
runner.BATCH_BYTES = 20_000
bag, out, config, kill_at = sys.argv[1:]

def progress(share, messages):
    print(json.dumps([child.pid for child in multiprocessing.active_children()]), flush=True)
    if share > float(kill_at):
        os.kill(os.getpid(), signal.SIGKILL)

print("began", flush=True)
thadam_ros.convert(bag, out, config=config, jobs=3, control=thadam_ros.Control(progress=progress))
"""


@pytest.mark.parametrize("kill_at", [0.1, 0.6, 0.95, 2])
def test_a_script_with_no_main_guard_runs_once_and_may_be_killed(kill_at, tmp_path):
    bag = BAGS["mcap"](tmp_path)
    config = pipeline(tmp_path, max_bytes="8KiB")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", bag, tmp_path / "out", config, str(kill_at)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    began, first, *_ = lines = run.stdout.splitlines()
    assert (run.returncode, lines.count(began)) == (0 if kill_at > 1 else -9, 1)
    workers = json.loads(first)
    assert len(workers) == 3
    eventually(lambda: not any(map(is_running, workers)))
    result = thadam_ros.convert(bag, tmp_path / "out", config=config)
    assert_as_serial(bag, tmp_path, result, config=config)


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_each_compressed_split_is_inflated_once(divided, tmp_path, monkeypatch):
    bag = splits(tmp_path)
    for path in bag.iterdir():
        with pa.output_stream(f"{path}.zstd", compression="zstd") as stream:
            stream.write(path.read_bytes())
        path.unlink()
    inflate = copies.inflate_file
    log = tmp_path / "inflated"

    def logged(path, *others):
        with log.open("a") as stream:
            print(path.name, file=stream)
        inflate(path, *others)

    monkeypatch.setattr(copies, "inflate_file", logged)
    assert thadam_ros.convert(bag, tmp_path / "out").added_rows == COUNT - 6
    assert divided
    assert sorted(log.read_text().split()) == sorted(os.listdir(bag))
