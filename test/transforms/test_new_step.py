"""A transform is added with one module and one line, and all the rest knows what to do with it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from support import SECOND, T0
from support.bags import json_message, write_mcap
from support.package_copy import copy_with_step
from support.pipelines import assert_adds_up, column, dataset, document, fields, save, stored

CONVERT_A_BATCH_AT_A_TIME = """
import thadam_ros
from thadam_ros.conversion import runner

runner.BATCH_BYTES = 100
for runs in range(100):
    control = thadam_ros.Control(progress=lambda *_: control.stop.set())
    if not thadam_ros.convert("a.mcap", "out", config="p.yaml", control=control).interrupted:
        break
assert runs > 5
"""


def test_a_step_with_its_own_reason_that_holds_rows_back(tmp_path, thadam):
    package = copy_with_step(tmp_path, '    "lookahead:Lookahead",\n')
    shutil.copy(Path(__file__).with_name("new_step.py"), package / "transforms/lookahead.py")

    messages = [json_message("/t", T0 + v * SECOND, {"v": v}) for v in range(20)]
    write_mcap(tmp_path / "a.mcap", messages, chunk_size=80)
    (tmp_path / "known.csv").write_text("v\n" + "".join(f"{v}\n" for v in range(20) if v % 8))
    lookup = {"file": "known.csv", "key": {"field": "v"}, "on_miss": "reject"}
    steps = [
        {"kind": "lookahead", "field": "v", "rows": 12},
        {"kind": "enrich", "add": [{"name": "again", "column": "v", "type": "i32"}], **lookup},
    ]
    save(tmp_path / "p.yaml", document(dataset(fields(v="i32")), steps))
    done = subprocess.run(
        [sys.executable, "-c", CONVERT_A_BATCH_AT_A_TIME],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "flagged unconfirmed; record for longer" in done.stderr

    rows = stored(tmp_path / "out")
    assert column(rows, "v") == [2, 4, 6, 10, 12, 14, 18]
    assert column(rows, "_quality_reason") == [None] * 3 + ["unconfirmed"] * 4
    rejects = stored(tmp_path / "out", "d", "quarantine/parquet")
    assert [(row["_log_time"], row["raw"], row["type"], row["error_code"]) for row in rejects] == [
        (message.time, message.data, "json", "lookahead.odd" if v % 2 else "enrich.miss")
        for v, message in enumerate(messages)
        if v % 2 or v % 8 == 0
    ]
    (table,) = json.loads(thadam("inspect", tmp_path / "out", "--json")[1])["tables"]
    assert_adds_up(table["accounting"])
