"""A crash at each write, sync, rename and transaction, also with all that was unsynced lost."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = [
    pytest.mark.parametrize("mode", ["kill", "power", "power_names"]),
]

COMMIT = {"parquet", "fsync", "rename", "in transaction", "after transaction"}


@pytest.fixture
def crash(mode, exhaustive, tmp_path):
    def run(scenario, is_long=False):
        """Of a long scenario's operations, the two kinds of power cut take half each."""
        path = os.pathsep.join([str(ROOT / "test"), os.environ["PYTHONPATH"]])
        half = {"power": "even", "power_names": "odd"}.get(mode) if is_long else None
        share = (half or "all") if exhaustive else "sample"
        done = subprocess.run(
            [sys.executable, "-m", "support.crashes", tmp_path, scenario, mode, share],
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_at_every_operation_of_capture_and_its_recovery(crash):
    report = crash("capture")
    assert set(report["deaths"]) == COMMIT | {"write", "unlink", "ftruncate"}
    assert set(report["in_recovery"]) >= COMMIT - {"parquet"}
    assert len(report["rows"]) == 4


def test_at_every_operation_of_a_migration(crash):
    report = crash("migration")
    assert set(report["deaths"]) >= COMMIT
    assert report["rows"] == {"sampled/d": 4, "changes/d": 3, "sums/d": 3}


def test_at_every_operation_of_incidents_reload_compaction_expiry_and_upload(crash):
    report = crash("unattended", is_long=True)
    assert set(report["deaths"]) >= COMMIT | {"exchange", "unlink"}
    both = {f"{place}/{name}": 2 for place in ("data", "bucket") for name in ("incidents", "tags")}
    assert report["rows"] == {"bucket/parquet/d": 90, "data/kept/d": 68, **both}
