"""A disk that fills before any budget does."""

import shutil

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import poses, write_mcap
from support.capture import NOISE, STREAM, capturing, health_of, live, noise
from support.disks import fill_up, tmpfs
from support.incidents import incidents, messages_in
from support.pipelines import assert_files_listed, column, sink, stored
from thadam_ros.capture import capture as capture_module
from thadam_ros.store.status import OK, WARN
from thadam_ros.wal.received import Stream

MIB = 2**20
MANUAL = {"id": "manual", "before": "3s", "after": "0s"}


@pytest.fixture
def root(tmp_path):
    with tmpfs(tmp_path / "disk", "24m"):
        yield tmp_path / "disk/data"


def robot(on_full, **sections):
    sinks = [sink(max_disk="100GiB", on_full=on_full), *sections.pop("more_sinks", ())]
    return live(NOISE, pipeline={"min_free_disk": "8MiB"}, sinks=sinks, **sections)


def record(capture, values, flushes=True):
    for value in values:
        noise(capture, [value], 100_000)
        if flushes and value % 3 == 0:
            capture.flush()
        capture.step()


@pytest.mark.parametrize("flushes", [True, False])
def test_drop_oldest_keeps_the_newest_and_their_incident(flushes, root):
    with capturing(robot("drop_oldest", triggers=[MANUAL]), root) as capture:
        capture.builder.feed.begin_at(T0 - SECOND)
        record(capture, range(390), flushes)
        capture.fire("manual", T0 + 389 * SECOND, T0 + 389 * SECOND)
        record(capture, range(390, 400), flushes)
        assert (capture.topics["/t"].dropped, health_of(capture)[0]) == (0, OK)
        assert shutil.disk_usage(root).free >= 8 * MIB
    kept = column(stored(root), "v")
    assert (kept, len(kept) > 70) == (list(range(kept[0], 400)), True)
    (incident,) = incidents(root)
    assert (incident["complete"], len(messages_in(incident["bag"]))) == (True, 4)


def test_nothing_is_given_up_for_another_program(root):
    with capturing(robot("drop_oldest"), root) as capture:
        record(capture, range(100))
        fill_up(root.parent, leaving=3 * MIB)
        record(capture, range(100, 110))
    kept = column(stored(root), "v")
    assert (kept, 0 < kept[0] <= 20) == (list(range(kept[0], 110)), True)


def test_without_the_policy_nothing_is_deleted(root):
    with capturing(robot("block"), root) as capture:
        record(capture, range(200))
        assert capture.topics["/t"].dropped
    assert column(stored(root), "v")[:100] == list(range(100))


def test_deleting_what_was_not_uploaded_is_a_warning_until_the_upload_catches_up(root, tmp_path):
    cloud = {"id": "cloud", "kind": "object_store", "config": {"url": f"file://{tmp_path}/copy"}}
    with capturing(robot("drop_oldest", more_sinks=[cloud]), root) as capture:
        record(capture, range(200))
        level, message = health_of(capture)
        assert (level, "before they were uploaded" in message) == (WARN, True)
        while capture.housekeeping.uploaders["cloud"].step():
            pass
        capture.step()
        assert health_of(capture)[0] == OK


@pytest.mark.parametrize(
    ("config", "warns"),
    [
        ({}, True),
        ({"keep_for": "1h"}, True),
        ({"keep_for": "5m"}, False),
        ({"on_full": "drop_oldest"}, False),
    ],
    ids=str,
)
def test_the_time_that_is_left_is_shown_while_it_is_under_a_day(config, warns, root, monkeypatch):
    clock = capture_module.time.monotonic()
    monkeypatch.setattr(capture_module.time, "monotonic", lambda: clock)
    with capturing(robot("block") | {"sinks": [sink(**config)]}, root) as capture:
        for value in range(25):  # 100 kB every 5 s leaves 16 MiB for about 14 minutes.
            record(capture, [value])
            clock += 5
            capture.tick()
        level, message = health_of(capture)
        assert (level, "disk.filling" in message) == ((WARN, True) if warns else (OK, False))
        left = capture.health.conditions()[0].values.get("disk_time_left_s", 0)
        assert 500 < left < 900 or not warns
        for _ in range(25):
            clock += 5
            capture.tick()
        assert "disk.filling" not in health_of(capture)[1]
        monkeypatch.undo()


def test_a_large_latched_topic_keeps_to_max_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("support.capture.STREAM", Stream(STREAM.channel, latched=True))
    content = live(NOISE, sinks=[sink(max_disk="12MiB", on_full="drop_oldest")])
    with capturing(content, tmp_path) as capture:
        for value in range(40):
            noise(capture, [value], 750_000)
            capture.flush()
    assert sum(path.stat().st_size for path in tmp_path.glob("parquet/d/*/*")) <= 12 * MIB
    assert column(stored(tmp_path), "v")[-1] == 39


def test_upload_and_remove_work_where_not_a_byte_is_free(root, tmp_path, thadam):
    for number in range(40):
        write_mcap(tmp_path / f"in/r{number:02}.mcap", poses(300, start=T0 + 9 * number * SECOND))
    thadam_ros.convert(tmp_path / "in", tmp_path / "out")
    shutil.copytree(tmp_path / "out", root)
    (root / "state/catalog.sqlite-journal").unlink()
    fill_up(root.parent)
    assert thadam("upload", root, f"file://{tmp_path}/copy")[0] == 0
    assert len(stored(tmp_path / "copy", "pose")) == 12_000
    assert thadam("remove", root, *(f"r{number:02}" for number in range(39)), "--yes")[0] == 0
    assert len(stored(root, "pose")) == 300
    assert_files_listed(root)


def test_incidents_do_not_crowd_out_the_recording(root):
    with capturing(robot("drop_oldest", triggers=[MANUAL | {"cooldown": "4s"}]), root) as capture:
        for value in range(0, 400, 5):
            record(capture, range(value, value + 5))
            capture.fire("manual", T0 + (value + 4) * SECOND, T0 + (value + 4) * SECOND)
        assert capture.topics["/t"].dropped == 0
    assert (incidents(root)[-1]["fired"], len(stored(root)) > 30) == (T0 + 399 * SECOND, True)


def test_a_clone_on_a_full_disk_still_starts_and_keeps_its_incident(root, monkeypatch):
    content = robot("drop_oldest", triggers=[MANUAL])
    with capturing(content, root, crash=True) as capture:
        record(capture, range(60))
        capture.fire("manual", T0 + 59 * SECOND, T0 + 59 * SECOND)
        assert capture.queue.wait(30)
    fill_up(root.parent, leaving=6 * MIB)
    monkeypatch.setattr("socket.gethostname", lambda: "another-robot")
    with capturing(content, root):
        assert len(incidents(root)) == 1
