"""What is deleted, when, and what never is."""

import os
import time

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, json_message, message, static, write_mcap
from support.capture import STREAM, VALUES, capturing, live, put
from support.incidents import Streams
from support.pipelines import assert_files_listed, column, dataset, fields, save, sink, stored
from thadam_ros.model.times import DAY
from thadam_ros.store import age
from thadam_ros.system import disk, process
from thadam_ros.wal.received import Received


def copy_to(folder, **config):
    return {"id": "cloud", "kind": "object_store", "config": {"url": f"file://{folder}", **config}}


def add_files(capture, values):
    for value in values:
        put(capture, [value])
        capture.flush()


def send_all(capture):
    while capture.housekeeping.uploaders["cloud"].step():
        pass


def left(capture):
    capture.step()
    return column(stored(capture.folder.root), "v")


def test_age_is_since_writing_and_a_leap_is_none(tmp_path, elapse, monkeypatch):
    content = live(sinks=[sink(keep_for="2d")])
    root = tmp_path / "data"
    with capturing(content, root) as capture:
        put(capture, [0], start=0)
        add_files(capture, [1])
        elapse(DAY)
        add_files(capture, [2])
        later = time.time_ns() + 4000 * DAY
        monkeypatch.setattr(time, "time_ns", lambda: later)
        assert left(capture) == [0, 1, 2]
    with capturing(content, root) as capture:
        assert left(capture) == [0, 1, 2]
        elapse(DAY + SECOND)
        assert left(capture) == [2]
    assert len(list(root.glob("parquet/d/*"))) == 1
    assert_files_listed(root)


@pytest.mark.parametrize(
    ("saved_wall", "counted"),
    [(-3 * DAY, 3 * DAY), (-400 * DAY, 0), (DAY, 0), (SECOND - time.time_ns(), 0)],
    ids=["power off", "leap", "set back", "unset"],
)
def test_time_between_two_boots_counts_only_if_it_can_be_believed(saved_wall, counted):
    clock = age.FolderClock(age.Reading(50 * DAY, "another boot", 5, time.time_ns() + saved_wall))
    assert clock.now() == pytest.approx(50 * DAY + counted, abs=60 * SECOND)


def test_tags_and_the_last_latched_messages_never_expire(tmp_path, elapse):
    texts = dataset(fields(data="str"), "/description", id="e", decode="ros2")
    content = live([dataset(fields(v="i32"), "/t"), texts], sinks=[sink(keep_for="1h")])
    root = tmp_path / "data"
    streams = Streams(latched=["/description"])
    with capturing(content, root) as capture:
        capture.set_tags({"mission": "m1"}, T0)
        for number in range(34):
            capture.put(streams([message("/description", STRING, T0, data=str(number))]))
            add_files(capture, [number])
    elapse(DAY)
    with capturing(content, root) as capture:
        assert left(capture) == []
    assert column(stored(root, "e"), "data") == [str(number) for number in range(2, 34)]
    assert thadam_ros.sql(root, "SELECT value FROM tags").to_pylist() == [{"value": "m1"}]


@pytest.mark.parametrize(
    ("steps", "texts", "kept"),
    [
        ([], "a" + "b" * 34, "abb"),
        ([{"kind": "on_change", "fields": ["data"]}], "a" * 34, "a"),
        (
            [{"kind": "filter", "where": {"field": "data", "eq": "a"}}],
            ["a", *map(str, range(33))],
            "a",
        ),
    ],
    ids=["repeats", "on_change", "filter"],
)
def test_later_messages_cost_a_latched_topic_no_last_row(steps, texts, kept, tmp_path, elapse):
    table = dataset(fields(data="str"), "/description", decode="ros2")
    content = live(table, steps, sinks=[sink(keep_for="1h")])
    streams = Streams(latched=["/description"])
    with capturing(content, root := tmp_path / "data") as capture:
        for text in texts:
            capture.put(streams([message("/description", STRING, T0, data=text)]))
            capture.flush()
        elapse(DAY)
        capture.step()
    assert "".join(column(stored(root), "data")) == kept


def test_the_only_row_of_a_static_frame_outlasts_those_of_another(tmp_path, elapse):
    table = dataset(fields(child_frame_id="str"), "/tf_static", decode="ros2")
    content = live(table | {"explode": {"path": "/transforms"}}, sinks=[sink(keep_for="1h")])
    streams = Streams(latched=["/tf_static"])
    with capturing(content, root := tmp_path / "data") as capture:
        for number, frame in enumerate("a" + "b" * 34):
            capture.put(streams([static(T0 + number, frame)]))
            capture.flush()
    elapse(DAY)
    with capturing(content, root) as capture:
        capture.step()
    assert "".join(column(stored(root), "child_frame_id")) == "a" + "b" * 32


def test_a_latched_row_stays_when_its_repeat_is_dropped_as_a_duplicate(tmp_path, elapse):
    table = dataset(fields(data="str"), "/description", decode="ros2")
    table |= {"event_id": {"key": ["data"]}, "dedup": {"window": "1h"}}
    streams = Streams(latched=["/description"])
    with capturing(live(table, sinks=[sink(keep_for="1h")]), root := tmp_path / "data") as capture:
        for text in "abab":
            capture.put(streams([message("/description", STRING, T0, data=text)]))
            capture.flush()
        elapse(DAY)
        capture.step()
    assert column(stored(root), "data") == ["a", "b"]


@pytest.mark.parametrize(
    ("own", "retention", "at_once", "later"),
    [
        ({"keep_for": "1h"}, "keep_until_pressure", [0, 1, 2], [2]),
        ({}, "keep_until_pressure", [0, 1, 2], [0, 1, 2]),
        ({}, "delete_after_upload", [2], [2]),
        ({}, {"keep_for": "1h"}, [0, 1, 2], [2]),
    ],
    ids=str,
)
def test_no_retention_takes_an_unsent_file(own, retention, at_once, later, tmp_path, elapse):
    content = live(sinks=[sink(**own), copy_to(tmp_path / "copy", local_retention=retention)])
    with capturing(content, tmp_path / "data") as capture:
        add_files(capture, [0, 1])
        send_all(capture)
        add_files(capture, [2])
        assert left(capture) == at_once
        elapse(DAY)
        assert left(capture) == later
        values = capture.health.conditions()[-1].values
        assert (values["cloud backlog_files"], values["cloud backlog_age_s"] // 3600) == (1, 24)


@pytest.mark.parametrize(
    ("on_full", "kept", "unsent"), [("block", [2, 3, 4], 0), ("drop_oldest", [3, 4, 5], 1)]
)
def test_a_full_sink_gives_up_sent_files_first(on_full, kept, unsent, tmp_path, caplog):
    with capturing(live(), tmp_path / "probe") as capture:
        add_files(capture, [0])
    limit = disk.bytes_under(tmp_path / "probe/parquet") * 7 // 2
    content = live(sinks=[sink(max_disk=limit, on_full=on_full), copy_to(tmp_path / "copy")])
    with capturing(content, tmp_path / "data") as capture:
        add_files(capture, [0, 1])
        send_all(capture)
        add_files(capture, [2, 3, 4, 5])
        assert left(capture) == kept
        assert capture.health.conditions()[-1].values["deleted_unsent"] == unsent
    assert caplog.text.count("had not been uploaded") == unsent


def test_a_full_disk_gives_up_only_sent_files(tmp_path, monkeypatch):
    with capturing(live(sinks=[sink(), copy_to(tmp_path / "copy")]), tmp_path / "data") as capture:
        add_files(capture, [0, 1])
        send_all(capture)
        add_files(capture, [2])
        monkeypatch.setattr(disk, "free_bytes", lambda _: 64 * 2**20)
        assert left(capture) == [2]


def test_a_step_by_hand_expires_however_costly_the_last_search_was(tmp_path, monkeypatch, elapse):
    monkeypatch.setattr(process, "_FREE_SECONDS", -60)
    with capturing(live(sinks=[sink(keep_for="1d")]), tmp_path / "data") as capture:
        add_files(capture, [0])
        assert left(capture) == [0]
        elapse(2 * DAY)
        assert left(capture) == []


def test_a_commit_lists_no_folder(tmp_path, monkeypatch):
    options = sink(max_disk="30kB", on_full="drop_oldest", keep_for="1d")
    with capturing(live(sinks=[options, copy_to(tmp_path / "copy")]), tmp_path / "data") as capture:
        with monkeypatch.context() as patch:
            for name in ("scandir", "listdir"):
                patch.delattr(os, name)
            for value in range(12):
                capture.put(Received.of(STREAM, [b'{"v": %d}' % value, b"junk"], [T0, T0]))
                assert capture.flush() == []
                capture.step()
        assert 0 < len(left(capture)) < 12


def test_a_desk_needs_no_variables_and_deletes_and_sends_nothing(tmp_path, thadam, elapse):
    cloud = copy_to("${env:NOT_SET_ANYWHERE}", local_retention="delete_after_upload")
    config = save(tmp_path / "p.yaml", live(VALUES, sinks=[sink(keep_for="1ns"), cloud]))
    for name in "ab":
        bag = write_mcap(tmp_path / f"{name}.mcap", [json_message("/t", T0 + ord(name), {"v": 1})])
        assert thadam("run", config, "--bag", bag, "--data-dir", tmp_path / "out")[0] == 0
        elapse(DAY)
    assert len(stored(tmp_path / "out")) == 2
    assert thadam("validate", config, "--bag", bag)[0] == 0
    assert "NOT_SET_ANYWHERE is not set" in thadam("validate", config)[2]
