import json
import os
import subprocess
import sys

from pyiceberg.catalog import load_catalog

import thadam_ros
from support import T0
from support.bags import json_message, write_mcap
from support.pipelines import dataset, document, fields, save, sink


def test_files_are_registered_once_and_read_as_one_table_across_changes(tmp_path):
    settings = {
        "uri": f"sqlite:///{tmp_path}/catalog.db",
        "warehouse": f"file://{tmp_path}/warehouse",
    }
    environment = os.environ | {
        f"PYICEBERG_CATALOG__LAKE__{key.upper()}": value for key, value in settings.items()
    }

    def register():
        command = [
            sys.executable,
            "-m",
            "thadam_ros",
            "iceberg",
            tmp_path / "out",
            "--catalog",
            "lake",
            "--namespace",
            "robots",
        ]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout.split()[-1] if done.stdout else done.stderr

    def convert(number, portable=True, **columns):
        config = save(
            tmp_path / "p.yaml",
            document(dataset(fields(**columns)), sinks=[sink(portable=portable)]),
        )
        bag = write_mcap(
            tmp_path / f"{number}.mcap",
            [json_message("/t", T0 + number * 1000, {"v": number, "l": [0.5], "u": 2**64 - 1})],
        )
        thadam_ros.convert(bag, tmp_path / "out", config=config, overwrite=True)

    convert(1, portable=False, v="i32", l="list<f32>")
    assert "--portable" in register()[1]
    convert(1, v="i32", l="list<f32>")
    assert register() == (0, "1")
    convert(2, v="i32", l="list<f32>")
    convert(3, new__name={"type": "i64", "from": "/v"}, l="list<f64>", u="u64")
    files = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.parquet")}
    assert [register(), register()] == [(0, "2"), (0, "0")]

    table = load_catalog("lake", **settings).load_table("robots.d")
    rows = table.scan().to_arrow().sort_by("_log_time").select(["new_name", "l", "u"]).to_pylist()
    assert json.loads(json.dumps(rows, default=int)) == [
        {"new_name": n, "l": [0.5], "u": 2**64 - 1 if n == 3 else None} for n in (1, 2, 3)
    ]
    assert [
        table.schema().find_field(name).field_id for name in ("_log_time", "new_name", "l.element")
    ] == [1, 1000, 1001 + 8_388_608]
    assert {task.file.file_path for task in table.scan().plan_files()} == set(map(str, files))
    assert all(path.read_bytes() == content for path, content in files.items())
