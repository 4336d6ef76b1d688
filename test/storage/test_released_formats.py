"""Data folders as each catalog format left them. They are never regenerated.

`format_1` and `format_2` have the pipeline below. Each captured v = 0..7 and stopped; then it got
7..11 and died with those in the WAL alone, and a torn chunk after them. Each message was logged at
`T0` + v seconds.

`format_1_bags` is release 0.1's `convert --portable` of the two bags that lie in its `bags`, from
/bags. `whole.mcap` has three poses and a message that is cut short, and `cut.mcap` lacks its end.

`format_2_bags` is release 0.2's `convert --topics /pose` of the three in its `bags`, from /bags. It
was killed after `a.mcap`. `b.mcap` has three poses too, and `c.mcap` only another topic.
"""

import json
import shutil
import threading
from pathlib import Path

import pytest

import thadam_ros
from support import T0, eventually
from support.capture import capturing, received
from support.pipelines import (
    assert_files_listed,
    column,
    dataset,
    document,
    fields,
    parse,
    plain,
    save,
    stored,
)
from thadam_ros import open_dataset
from thadam_ros.capture.capture import Capture
from thadam_ros.model.batch import Channel
from thadam_ros.store import inventory
from thadam_ros.wal.received import Stream

LABELS = "robot,site\nr1,north\n"
PIPELINE = document(
    dataset(
        fields(v="i32"),
        "/+/t",
        identity={"robot": {"id": 100, "template": "{topic.1}"}},
        event_id={"key": ["v"]},
        dedup={"window": "1m"},
    ),
    [
        {"kind": "sample", "every_n": 3, "sinks": ["sampled"]},
        {"kind": "on_change", "fields": [{"field": "v", "deadband": 4}], "sinks": ["changes"]},
        {
            "kind": "window",
            "size": "5s",
            "aggregates": [{"field": "v", "fn": "sum", "as": "v"}],
            "sinks": ["sums"],
        },
        {
            "kind": "enrich",
            "file": "labels.csv",
            "key": {"field": "robot"},
            "add": [{"name": "site", "type": "str"}],
        },
    ],
    kind="ros2_live",
    sinks=[{"id": name} for name in ("sampled", "changes", "sums")],
)


LIVE_FORMATS = pytest.mark.parametrize("name", ["format_1", "format_2"])


def tables(root):
    rows = {
        name: plain(open_dataset(root, f"{name}/d").to_table())
        for name in ("sampled", "changes", "sums")
    }
    assert {row["site"] for own in rows.values() for row in own} == {"north"}
    return {name: column(own, "v") for name, own in rows.items()}


def copy(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "data")


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@LIVE_FORMATS
def test_it_recovers_with_its_own_settings_and_state(name, tmp_path, thadam):
    root = copy(name, tmp_path)
    assert tables(root) == {"sampled": [0, 3, 6, 9], "changes": [0, 5, 10], "sums": [10, 35]}
    assert thadam("recover", root, "--close-windows")[0] == 0
    assert tables(root) == {"sampled": [0, 3, 6, 9], "changes": [0, 5, 10], "sums": [10, 35, 21]}
    assert json.loads(thadam("inspect", root, "--json")[1])["topics"]["/r1/t"]["stored"] == 13
    assert_files_listed(root)


@LIVE_FORMATS
def test_commands_that_only_read_leave_it_as_it_is(name, tmp_path, thadam):
    root = copy(name, tmp_path)
    before = contents(root)
    summary = json.loads(thadam("inspect", root, "--json")[1])
    assert [table["accounting"]["matched"] for table in summary["tables"]] == [13, 13, 13]
    assert summary["topics"]["/r1/t"]["stored"] == 13
    (tmp_path / "labels.csv").write_text(LABELS)
    config = save(tmp_path / "p.yaml", PIPELINE)
    assert thadam("replay", root, "--config", config, "-o", tmp_path / "again")[0] == 0
    assert tables(tmp_path / "again")["sampled"] == [7, 10]
    assert contents(root) == before


def test_capture_starts_before_the_old_files_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "FILES_PER_STEP", 1)
    (tmp_path / "labels.csv").write_text(LABELS)
    root = copy("format_1", tmp_path)
    for _ in range(2):  # A listing that is cut short goes on at the next start.
        with capturing(PIPELINE, root) as capture:
            assert not capture.folder.catalog.lists_all_files()
            capture.step()
    with capturing(PIPELINE, root) as capture:
        capture.start(threading.Event())
        eventually(lambda: capture.builder.inventory.is_complete)
    assert_files_listed(root)


def test_converted_bags_are_still_known_and_can_be_replaced(tmp_path, thadam):
    root = copy("format_1_bags", tmp_path)
    bags = shutil.move(root / "bags", tmp_path)
    problems = json.loads(thadam("inspect", root, "--json")[1])["problems"]
    assert ["/bags/cut.mcap: it is cut short" in problem for problem in problems] == [True]
    files = contents(root / "parquet") | contents(root / "quarantine")
    assert len(files) == 3

    result = thadam_ros.convert(bags, root, portable=True)
    assert (result.added_rows, result.tables["parquet/pose"].written) == (0, 5)
    assert contents(root / "parquet") | contents(root / "quarantine") == files
    assert_files_listed(root)

    thadam_ros.convert(Path(bags, "whole.mcap"), root, portable=True, end=T0, overwrite=True)
    assert sorted(column(stored(root, "pose"), "pose_position_x")) == [0, 0, 1]
    assert not stored(root, "pose", "quarantine/parquet")
    assert_files_listed(root)


@LIVE_FORMATS
def test_capture_goes_on_in_it_as_if_nothing_had_changed(name, tmp_path):
    (tmp_path / "labels.csv").write_text(LABELS)
    capture = Capture.open(parse(PIPELINE, tmp_path), root := copy(name, tmp_path))
    capture.queue.put(received(range(11, 16), stream=Stream(Channel("/r1/t", "", "json"))))
    assert capture.stop() == 0
    assert tables(root) == {
        "sampled": [0, 3, 6, 9, 12, 15],
        "changes": [0, 5, 10, 15],
        "sums": [10, 35, 60],
    }


def test_a_conversion_that_was_interrupted_is_known_to_be_and_goes_on(tmp_path, thadam):
    root = copy("format_2_bags", tmp_path)
    bags = shutil.move(root / "bags", tmp_path)
    status, output, _ = thadam("inspect", root, "--json")
    assert (status, ["b.mcap" in line for line in json.loads(output)["unfinished"]]) == (3, [True])
    assert thadam_ros.convert(bags, root, topics=["/pose"]).added_rows == 3
    assert (thadam("inspect", root)[0], len(stored(root, "pose"))) == (0, 6)
