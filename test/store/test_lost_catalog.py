"""A catalog that is corrupt or gone is rebuilt, and no row is written twice."""

import shutil
import threading

import pytest

from support import eventually, remove_in_use
from support.bags import poses, write_mcap
from support.capture import VALUES, capturing, live, put
from support.folders import problems
from support.pipelines import assert_files_listed, column, dataset, fields, sink, stored
from thadam_ros import ThadamError
from thadam_ros.store.status import ERROR


def lose(root, how):
    catalog = root / "state/catalog.sqlite"
    if how == "removed":
        catalog.unlink()
    elif how == "header":
        catalog.write_bytes(b"garbage " * 1000)
    else:
        data = catalog.read_bytes()
        catalog.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("how", ["removed", "header", "pages"])
def test_live_capture_goes_on_after_recover(how, portable, tmp_path, thadam):
    root = tmp_path / "data"
    columns = dataset(fields(v="u32", a__b="list<u8>"))
    content = live(columns, wal={"retain_for": "1h"}, sinks=[sink(portable=portable)])
    with capturing(content, root, crash=True) as capture:
        put(capture, [0, 1])
        capture.flush()
        put(capture, [2])
    lose(root, how)
    with pytest.raises(ThadamError, match="thadam recover"), capturing(content, root):
        pass
    if how != "removed":
        assert "thadam recover" in problems(thadam, root)[0]
    status, _, errors = thadam("recover", root)
    assert (status, "was rebuilt" in errors, column(stored(root), "v")) == (3, True, [0, 1, 2])
    with capturing(content, root) as capture:
        put(capture, [3])
    assert column(stored(root), "v") == [0, 1, 2, 3]
    assert len(set(column(stored(root), "_event_id"))) == 4
    assert_files_listed(root)


def test_without_its_settings_the_wal_is_set_aside_and_named(tmp_path, thadam):
    root = tmp_path / "data"
    with capturing(live(wal={"retain_for": "1h"}), root) as capture:
        put(capture, [0])
    shutil.rmtree(root / "state")
    status, _, errors = thadam("recover", root)
    (aside,) = (root / "wal").iterdir()
    assert (status, str(aside) in errors, len(list(aside.iterdir()))) == (3, True, 1)
    with capturing(live(), root) as capture:
        put(capture, [1])
    assert sorted(column(stored(root), "v")) == [0, 1]


def test_a_bag_is_not_converted_twice_for_want_of_a_catalog(tmp_path, thadam):
    command = ("convert", write_mcap(tmp_path / "a.mcap", poses(5)), "-o", tmp_path / "out")
    thadam(*command)
    lose(tmp_path / "out", "removed")
    steps = [command, ("recover", tmp_path / "out"), command, (*command, "--overwrite"), command]
    assert [thadam(*step)[0] for step in steps] == [1, 3, 2, 0, 0]
    assert len(stored(tmp_path / "out", "pose")) == 5


@pytest.mark.parametrize("part", ["", "wal"])
def test_capture_stops_when_its_folder_is_removed(part, tmp_path, caplog):
    stop = threading.Event()
    content = live(VALUES, sinks=[sink(rotation={"max_age": "100ms"})])
    with capturing(content, tmp_path / "data", crash=True) as capture:
        capture.start(stop)
        remove_in_use(tmp_path / "data" / part)
        assert stop.wait(30)
        assert capture.stop() == 1
    assert "[disk.removed]" in caplog.text


def test_a_table_thread_that_keeps_failing_is_an_error_and_waits(tmp_path, monkeypatch):
    turns = []
    with capturing(live(sinks=[sink(rotation={"max_age": "1ms"})]), tmp_path / "data") as capture:
        monkeypatch.setattr(capture.builder, "step", lambda: turns.append(0) or 1 / 0)
        capture.start(threading.Event())
        eventually(lambda: capture.health.conditions()[1].level == ERROR)
        for value in range(20):
            put(capture, [value], padding=2**19)
        assert len(turns) <= 3
