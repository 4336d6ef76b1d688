"""`format_1` is a data folder as release 0.1 left it after a crash. It is never regenerated.

Its pipeline is below. It captured v = 0..7 and stopped; then it got 7..11 and died with those in
the WAL alone, and a torn chunk after them. Each was logged at `T0` + v seconds.
"""

import json
import shutil
from pathlib import Path

from support import SECOND, T0
from support.pipelines import column, dataset, document, fields, parse, plain
from thadam_ros import open_dataset
from thadam_ros.engine.live.capture import Capture
from thadam_ros.model.batch import Channel
from thadam_ros.wal.wal_file import Stream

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


def entries(values):
    stream = Stream(Channel("/r1/t", "", "json"))
    return [(T0 + v * SECOND, 0, 0, json.dumps({"v": v}).encode(), stream, False) for v in values]


def tables(root):
    rows = {
        name: plain(open_dataset(root, f"{name}/d").to_table())
        for name in ("sampled", "changes", "sums")
    }
    assert {row["site"] for own in rows.values() for row in own} == {"north"}
    return {name: column(own, "v") for name, own in rows.items()}


def copy(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "data")


def test_it_recovers_with_its_own_settings_and_state(tmp_path, thadam):
    root = copy(tmp_path)
    assert tables(root) == {"sampled": [0, 3, 6], "changes": [0, 5], "sums": [10]}
    assert thadam("recover", root, "--close-windows")[0] == 0
    assert tables(root) == {"sampled": [0, 3, 6, 9], "changes": [0, 5, 10], "sums": [10, 35, 21]}


def test_capture_goes_on_in_it_as_if_nothing_had_changed(tmp_path):
    (tmp_path / "labels.csv").write_text(LABELS)
    capture = Capture(parse(PIPELINE, tmp_path), root := copy(tmp_path))
    capture.intake.put(entries(range(11, 16)))
    assert capture.stop() == 0
    assert tables(root) == {
        "sampled": [0, 3, 6, 9, 12, 15],
        "changes": [0, 5, 10, 15],
        "sums": [10, 35, 60],
    }
