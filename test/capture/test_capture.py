"""Live capture from the WAL on: crashes, changed settings, budgets and damage."""

import errno
import json
import os
import sqlite3
import threading
from contextlib import closing

import pyarrow.parquet as pq
import pytest
from mcap.reader import make_reader

from support import T0, eventually
from support.bags import json_message, write_mcap
from support.capture import VALUES, capturing, live, put
from support.pipelines import (
    assert_adds_up,
    column,
    dataset,
    fields,
    parse,
    save,
    sink,
    stored,
)
from thadam_ros import open_dataset
from thadam_ros.capture.capture import Capture
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import ConfigError
from thadam_ros.store import catalog_file
from thadam_ros.store.status import ERROR, OK
from thadam_ros.system import disk
from thadam_ros.wal.received import Received, Stream

WINDOW = {"kind": "window", "size": "10s", "aggregates": [{"field": "v", "fn": "sum", "as": "v"}]}


def test_open_windows_go_on_after_a_stop_until_recover_closes_them(tmp_path, thadam):
    for values in (range(5), range(5, 13)):
        with capturing(live(steps=[WINDOW]), tmp_path) as capture:
            put(capture, values)
    assert column(stored(tmp_path), "v") == [45]
    assert thadam("recover", tmp_path, "--close-windows")[0] == 0
    assert [(row["v"], row["_quality_reason"]) for row in stored(tmp_path)] == [
        (45, None),
        (33, "window_partial"),
    ]
    assert not any((tmp_path / "wal").iterdir())


def test_a_changed_pipeline_finishes_its_backlog_under_the_old_settings(tmp_path):
    root, table = tmp_path / "data", tmp_path / "t.csv"
    table.write_text("v,label\n" + "".join(f"{v},old\n" for v in range(30)))
    enrich = {
        "kind": "enrich",
        "dataset": "e",
        "file": "t.csv",
        "key": {"field": "v"},
        "add": [{"name": "label", "type": "str"}],
    }
    datasets, every_other = (
        [VALUES, dataset(fields(v="i32"), id="e")],
        {"kind": "sample", "every_n": 2},
    )
    with capturing(live(datasets, [every_other, WINDOW, enrich]), root, crash=True) as capture:
        put(capture, range(13))
    table.write_text(table.read_text().replace("old", "new"))
    with capturing(
        live([*datasets, dataset([], id="added")], [every_other, WINDOW | {"size": "5s"}, enrich]),
        root,
    ) as capture:
        put(capture, range(13, 21))
    sums = [(row["v"], row["_quality_reason"]) for row in stored(root)]
    assert sums == [(20, None), (22, "window_partial"), (14, None), (34, None)]
    assert column(stored(root, "e"), "label") == ["old"] * 13 + ["new"] * 8
    assert len(stored(root, "added")) == 8
    with pytest.raises(ConfigError, match="narrowing"):
        Capture.open(parse(live(dataset(fields(v="i8"), id="e"))), root)


def test_files_appear_by_age_and_a_silent_table_does_not_pin_the_wal(tmp_path):
    content = live(
        [VALUES, dataset([], "/silent", "s")],
        sinks=[sink(rotation={"max_age": 0.1})],
        wal={"segment_bytes": 1},
    )
    with capturing(content, tmp_path) as capture:
        capture.start(threading.Event())
        put(capture, range(3))
        eventually(lambda: len(stored(tmp_path)) == 3 and not capture.wal.files)


def test_the_retained_wal_is_plain_mcap_and_replays_to_the_same_rows(tmp_path, thadam):
    root, content = tmp_path / "data", live(wal={"retain_for": "1h", "segment_bytes": 1000})
    with capturing(content, root) as capture:
        for value in range(40):
            put(capture, [value])
    values = []
    for path in sorted((root / "wal").iterdir()):
        with path.open("rb") as stream:
            reader = make_reader(stream, validate_crcs=True)
            own = [json.loads(m.data)["v"] for _, _, m in reader.iter_messages()]
            assert reader.get_summary().statistics.message_count == len(own) < 40
        values += own
    assert values == list(range(40))
    assert (
        thadam(
            "replay", root, "--config", save(tmp_path / "p.yaml", content), "-o", tmp_path / "again"
        )[0]
        == 0
    )
    assert stored(tmp_path / "again") == stored(root)


def test_a_wall_clock_that_leaps_from_1970_to_today(tmp_path):
    with capturing(
        live(
            [VALUES, dataset(fields(v="i32"), id="w")], [WINDOW | {"dataset": "w", "slide": "10ms"}]
        ),
        tmp_path,
    ) as capture:
        put(capture, [1], start=0)
        put(capture, [2])
    assert sorted(path.name[-10:] for path in (tmp_path / "parquet/d").iterdir()) == [
        "1970-01-01",
        "2026-05-28",
    ]
    assert column(stored(tmp_path, "w"), "v") == [1] * 1000


def fill(capture, count=300):
    """Far more than the WAL holds, at a pace that the tables can follow."""
    for value in range(count):
        put(capture, [value], padding=1000)
        capture.step()


def tally(capture, number=0):
    counts = list(capture.builder.tables)[number].checkpoint.counts
    assert_adds_up(counts.plain())
    return counts


def test_a_small_wal_commits_early_and_gives_up_what_it_merely_retains(tmp_path):
    with capturing(live(wal={"max_disk": "64KiB", "retain_for": "1h"}), tmp_path) as capture:
        fill(capture)
    assert column(stored(tmp_path), "v") == list(range(300))
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "wal").iterdir()) <= 65_536


def test_a_failed_table_is_skipped_forward_and_harms_no_other(tmp_path):
    (tmp_path / "parquet").mkdir()
    (tmp_path / "parquet/broken").write_text("a file where its folder should be")
    with capturing(
        live([VALUES, dataset(fields(v="i32"), id="broken")], wal={"max_disk": "64KiB"}), tmp_path
    ) as capture:
        fill(capture)
        assert ["parquet/broken" in error for error in capture.flush()] == [True]
        assert capture.health.conditions()[1].level == ERROR
        (tmp_path / "parquet/broken").unlink()
        assert capture.flush() == []
        assert capture.health.conditions()[1].level == OK
    assert column(stored(tmp_path), "v") == list(range(300))
    assert 0 < (skipped := tally(capture, 1).skipped) < 300
    assert column(stored(tmp_path, "broken"), "v") == list(range(skipped, 300))


@pytest.mark.parametrize("policy", ["block", "drop_oldest"])
def test_a_full_sink_blocks_and_the_wal_policy_decides_what_is_lost(policy, tmp_path):
    content = live(sinks=[sink(max_disk="20KiB")], wal={"max_disk": "64KiB", "on_full": policy})
    with capturing(content, tmp_path) as capture:
        fill(capture, 500)
        assert "sink.full" in capture.flush()[0]
        before = column(stored(tmp_path), "v")
        assert (
            sum(status.st_size for _, status in disk.files_under(tmp_path / "parquet")) <= 20 * 1024
        )
        for path in tmp_path.glob("parquet/d/*/*"):
            path.unlink()
        assert capture.flush() == []
        counts, kept = capture.topics["/t"], before + column(stored(tmp_path), "v")
    assert (
        len(kept) + counts.dropped + tally(capture).skipped == counts.summary()["received"] == 500
    )
    if policy == "block":
        assert (kept, tally(capture).skipped) == (list(range(500 - counts.dropped)), 0)
    else:
        assert (kept[-1], counts.dropped) == (499, 0)
    assert len(kept) < 500


def test_finished_files_are_deleted_only_under_drop_oldest(tmp_path):
    with capturing(
        live(sinks=[sink(max_disk="20KiB", on_full="drop_oldest")]), tmp_path
    ) as capture:
        for value in range(10):
            put(capture, [value])
            assert capture.flush() == []
    kept = column(stored(tmp_path), "v")
    assert 0 < len(kept) < 10
    assert kept == list(range(10 - len(kept), 10))


def test_a_damaged_wal_chunk_is_named_and_the_rest_is_recovered(tmp_path, thadam):
    with capturing(live(), tmp_path, crash=True) as capture:
        for value in range(5):
            put(capture, [value])
    (path,) = (tmp_path / "wal").iterdir()
    path.write_bytes(path.read_bytes().replace(b'"v": 2', b'"v": 7') + b"\6torn")
    status, _, errors = thadam("recover", tmp_path)
    assert (status, "are damaged" in errors, column(stored(tmp_path), "v")) == (
        3,
        True,
        [0, 1, 3, 4],
    )


def test_formats_from_a_newer_release_are_refused_untouched(tmp_path, thadam):
    with capturing(live(), tmp_path, crash=True) as capture:
        put(capture, [1])
    (path,) = (tmp_path / "wal").iterdir()
    path.write_bytes(newer := path.read_bytes().replace(b"wal/1", b"wal/2"))
    status, _, errors = thadam("recover", tmp_path)
    assert (status, "WAL format 2" in errors, path.read_bytes()) == (2, True, newer)
    with closing(sqlite3.connect(tmp_path / "state/catalog.sqlite")) as db:
        db.execute("PRAGMA user_version = 4")
    assert [
        "upgrade thadam_ros" in thadam(verb, tmp_path)[2] for verb in ("recover", "inspect")
    ] == [True, True]


def test_a_table_in_error_keeps_its_backlog_when_a_new_channel_appears(tmp_path):
    (tmp_path / "parquet").mkdir()
    (tmp_path / "parquet/t").write_text("a file where its folder should be")
    with capturing(live([], source={"auto_datasets": True}), tmp_path) as capture:
        put(capture, range(5))
        assert capture.flush()
        with (tmp_path / "pipeline.yaml").open("a") as stream:
            stream.write("# an edit\n")
        newer = Stream(Channel("/t", "newer", "json"))
        capture.queue.put(Received.of(newer, [b'{"v": 5, "w": 1}'], [T0]))
        assert capture.queue.wait(30)
        capture.step()
        (tmp_path / "parquet/t").unlink()
    assert open_dataset(tmp_path, "t").to_table()["v"].to_pylist() == list(range(6))
    assert "# an edit" in (tmp_path / "pipeline.yaml").read_text()


def test_a_full_sinks_backlog_still_gets_the_old_settings(tmp_path):
    both = [VALUES, dataset(fields(v="i32"), id="e")]
    with capturing(
        live(both, sinks=[sink(max_disk=1, rotation={"max_rows": 4})]), tmp_path
    ) as capture:
        put(capture, range(10))
    with capturing(live(VALUES, [{"kind": "filter", "where": {"field": "v", "ge": 8}}]), tmp_path):
        pass
    assert [column(stored(tmp_path, name), "v") for name in "de"] == [list(range(10))] * 2


def test_a_backlog_keeps_its_schema_version_when_a_bag_brings_a_newer(tmp_path, thadam):
    with capturing(live(), tmp_path, crash=True) as capture:
        put(capture, [1])
    wider = save(tmp_path / "p.yaml", live(dataset(fields(v="i64"))))
    bag = write_mcap(tmp_path / "a.mcap", [json_message("/t", T0, {"v": 2})])
    assert (
        thadam("run", wider, "--bag", bag, "--data-dir", tmp_path)[0]
        == thadam("recover", tmp_path)[0]
        == 0
    )
    assert [column(stored(tmp_path, name), "v") for name in ("d", "d.v2")] == [[1], [2]]


def test_an_unchanged_table_carries_the_new_config_hash(tmp_path):
    for content in (live(), live([VALUES, dataset([], id="e")])):
        with capturing(content, tmp_path) as capture:
            put(capture, [1])
        footer = pq.read_metadata(max(tmp_path.glob("parquet/d/*/*"))).metadata
        assert footer[b"thadam.config_hash"].decode() == parse(content).config_hash


def test_a_catalog_that_cannot_be_written_costs_no_stored_message(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog_file, "BUSY_SECONDS", 0)
    with capturing(live(wal={"max_disk": "64KiB"}), tmp_path) as capture:  # noqa: SIM117
        with closing(sqlite3.connect(tmp_path / "state/catalog.sqlite")) as other:
            other.execute("BEGIN EXCLUSIVE")
            fill(capture, 80)
    dropped = capture.topics["/t"].dropped
    assert (column(stored(tmp_path), "v"), dropped > 0) == (list(range(80 - dropped)), True)


def test_a_disk_that_turns_read_only_and_back(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with capturing(live(), tmp_path) as capture:
        put(capture, [0])
        with monkeypatch.context() as broken:
            for name in ("write_all", "sync"):
                broken.setattr(disk, name, refuse)
            put(capture, [1, 2])
            assert "Read-only" in capture.flush()[0]
        put(capture, [3])
    assert (column(stored(tmp_path), "v"), capture.topics["/t"].dropped) == ([0, 3], 2)
