"""Compaction, against the files as they were before it."""

import errno
import json
import os
import shutil
import threading

import duckdb
import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, message, poses, write_mcap
from support.capture import capturing, live, put
from support.pipelines import assert_files_listed, column, parse, sink, stored
from thadam_ros.capture.capture import Capture
from thadam_ros.housekeeping import compaction
from thadam_ros.housekeeping.compaction import note_registered
from thadam_ros.model.times import DAY
from thadam_ros.store.reader import FolderReader
from thadam_ros.system import disk


@pytest.fixture(autouse=True)
def no_waiting_for_readers(monkeypatch):
    monkeypatch.setattr(compaction, "LISTING_SECONDS", 0)


def fill(root, content=None, values=range(12)):
    with capturing(content or live(), root) as capture:
        for value in values:
            put(capture, [value])
            assert capture.flush() == []
    return root


def names(root):
    return [path.stem.rpartition("-")[2] for path in sorted(root.glob("parquet/d/*/*.parquet"))]


@pytest.mark.parametrize("portable", [False, True])
def test_rows_order_schema_and_lineage_are_unchanged(portable, tmp_path, thadam):
    messages = [*poses(300, step=DAY // 200), message("/s", STRING, T0, data="x")]
    bag = write_mcap(tmp_path / "a.mcap", messages)
    thadam("init", bag, "-o", config := tmp_path / "p.yaml")
    small = sink(portable=portable, rotation={"max_rows": 20})
    config.write_text(f"{config.read_text()}\nsinks: [{json.dumps(small)}]\n")
    thadam_ros.convert(bag, out := tmp_path / "out", config=config)
    old = shutil.copytree(out, tmp_path / "old")
    if portable:
        assert "merged 0 files" in thadam("compact", out)[1]
    assert thadam("compact", out, "--portable-too")[:2] == (0, "merged 16 files into 3\n")
    assert stored(out, "pose") == stored(old, "pose")
    before, after = (min(root.glob("parquet/pose/*/*")) for root in (old, out))
    assert pq.ParquetFile(before).schema.equals(pq.ParquetFile(after).schema)
    facts = "SELECT name, field_id, type, logical_type FROM parquet_schema('{}')"
    assert duckdb.sql(facts.format(before)).fetchall() == duckdb.sql(facts.format(after)).fetchall()
    first, merged = (pq.read_schema(path).metadata for path in (before, after))
    assert {key for key in first if first[key] != merged[key]} == {b"thadam.wal_range"}
    assert_files_listed(out)
    again = thadam_ros.convert(bag, out, config=config)
    assert (again.added_rows, again.missing_files) == (0, 0)
    thadam_ros.convert(bag, out, config=config, overwrite=True)
    assert stored(out, "pose") == stored(old, "pose")
    assert_files_listed(out)


def test_only_alike_neighbours_are_merged_and_other_files_stay(tmp_path, thadam):
    root = fill(tmp_path / "data", values=range(3))
    thadam("upload", root, f"file://{tmp_path}/copy")
    fill(root, values=range(3, 6))
    fill(root, live(steps=[{"kind": "filter", "where": {"field": "v", "ge": 0}}]), range(6, 13))
    day = next(root.glob("parquet/d/*"))
    (day / "notes.txt").write_text("mine")
    note_registered(root, day.glob("*-000009.parquet"))
    assert thadam("compact", root)[0] == 0
    merged = ["000000_000002", "000003_000005", "000006_000008", "000009", "000010_000012"]
    assert (names(root), (day / "notes.txt").read_text()) == (merged, "mine")
    assert thadam("upload", root, f"file://{tmp_path}/copy")[0] == 0
    for folder in (root, tmp_path / "copy"):
        assert column(stored(folder), "v") == list(range(13))


def test_the_node_waits_for_a_quiet_day_and_keeps_to_max_bytes(tmp_path, elapse):
    root = fill(tmp_path / "data")
    size = next(root.glob("parquet/d/*/*")).stat().st_size
    content = live(sinks=[sink(compact_after="1d", rotation={"max_bytes": size * 11 // 2})])
    announced = []
    capture = Capture.open(parse(content), root, announced.append)
    for hours, count in ((23, 12), (2, 3)):
        elapse(hours * 3600 * SECOND)
        capture.housekeeping.tasks[""].turn()
        assert len(names(root)) == count
    assert (capture.stop(), announced) == (0, [])
    assert column(stored(root), "v") == list(range(12))


def test_a_listing_has_the_old_files_or_the_new(tmp_path, thadam, monkeypatch):
    monkeypatch.setattr(compaction, "LISTING_SECONDS", 0.5)
    root = fill(tmp_path / "data")
    day = next(root.glob("parquet/d/*"))
    seen = set()
    done = threading.Event()

    def look():
        while not done.is_set():
            seen.add(len(os.listdir(day)))

    (reader := threading.Thread(target=look)).start()
    (table,) = FolderReader(root).tables()
    thadam("compact", root)
    done.set()
    reader.join()
    assert seen == {12, 1}
    with pytest.raises(thadam_ros.ThadamError, match="was compacted as it was read"):
        list(table.batches(["v"]))


def test_a_damaged_file_is_named_and_the_rest_are_merged(tmp_path, thadam):
    root = fill(tmp_path / "data")
    (damaged := next(root.glob("parquet/d/*/*-000004.parquet"))).write_bytes(b"junk")
    status, _, errors = thadam("compact", root)
    assert (status, str(damaged) in errors) == (3, True)
    assert names(root) == ["000000_000003", "000004", "000005_000011"]


def test_it_refuses_a_busy_folder_and_a_file_system_that_cannot(tmp_path, thadam, monkeypatch):
    root = fill(tmp_path / "data")
    with capturing(live(), root):
        for command in (
            ["compact"],
            ["upload", f"file://{tmp_path}/x"],
            ["remove", "test", "--yes"],
        ):
            status, _, errors = thadam(command[0], root, *command[1:])
            assert (status, "in use by another process" in errors) == (1, True)

    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(disk, "exchange", refuse)
    status, _, errors = thadam("compact", root)
    assert (status, "compact.refused" in errors, len(names(root))) == (1, True, 12)


def test_capture_goes_on_after_compaction_even_with_a_rebuilt_catalog(tmp_path, thadam):
    root = fill(tmp_path / "data", values=range(4))
    thadam("upload", root, url := f"file://{tmp_path}/copy")
    thadam("compact", root)
    (root / "state/catalog.sqlite").unlink()
    thadam("recover", root)
    fill(root, values=[4])
    assert names(root) == ["000000_000003", "000004"]
    assert thadam("upload", root, url)[0] == 3  # What was sent is forgotten, and is not doubled.
    assert column(stored(tmp_path / "copy"), "v") == list(range(5))
