"""A folder that has only part of its data says so, whatever it is asked."""

import json
import threading

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import poses, write_mcap
from support.capture import capturing, live, put
from support.pipelines import dataset, document, fields, save, sink


def commands(root, table, column, tmp_path):
    return [
        ("sql", root, f"SELECT count(*) FROM {table}"),
        ("export", root, f"{table}.{column}"),
        ("align", root, "--on", table),
        ("tf", root),
        ("inspect", root),
        ("report", root, "-o", tmp_path / "report.html"),
        ("check", root, "--init"),
        ("compact", root),
        ("upload", root, f"file://{tmp_path}/copy"),
    ]


def assert_all_say(thadam, asked, remedy):
    for command in asked:
        status, _, errors = thadam(*command)
        assert (command[0], status, remedy in errors) == (command[0], 3, True)
    status, output, _ = thadam("check", asked[0][1], "--json")
    assert (status, json.loads(output)["findings"][0]["code"]) == (4, "unfinished")


@pytest.mark.parametrize("earlier_run", [True, False])
def test_a_crashed_nodes_folder_until_it_is_recovered(earlier_run, tmp_path, thadam):
    root = tmp_path / "data"
    with capturing(live(), root) as capture:
        put(capture, range(3) if earlier_run else ())
    with capturing(live(), root, crash=True) as capture:
        put(capture, range(3, 8))
    for command in commands(root, "d", "v", tmp_path):
        status, _, errors = thadam(*command)
        needs_files = command[0] in ("inspect", "compact", "upload")
        assert (status == 3, f"thadam recover {root}" in errors) == (needs_files, needs_files)

    assert thadam("recover", root)[0] == 0
    status, output, _ = thadam("sql", root, "SELECT count(*) FROM d")
    assert (status, int(output.split()[-1])) == (0, 5 + 3 * earlier_run)
    assert [thadam("check", root)[0], thadam("upload", root, f"file://{tmp_path}/copy")[0]] == [
        0,
        0,
    ]


def test_a_node_that_had_to_leave_a_backlog(tmp_path, thadam):
    with capturing(live(sinks=[sink(max_disk=1)]), tmp_path) as capture:
        put(capture, range(3))
    status, _, errors = thadam("inspect", tmp_path)
    assert (status, "thadam recover" in errors) == (3, True)
    assert thadam_ros.sql(tmp_path, "SELECT v FROM d")["v"].to_pylist() == [0, 1, 2]


def test_a_running_node_and_a_table_that_was_retired_leave_nothing_unfinished(tmp_path, thadam):
    both = [dataset(fields(v="i32"), id=id) for id in "de"]
    with capturing(live(both), tmp_path) as capture:
        put(capture, [0])
    with capturing(live(both, sinks=[sink(datasets=["d"]), sink("other")]), tmp_path) as capture:
        put(capture, [1])
        assert thadam("inspect", tmp_path)[::2] == (0, "")
    assert thadam("inspect", tmp_path)[::2] == (0, "")


@pytest.mark.parametrize("tags", [{}, {"site": "lab"}])
def test_an_interrupted_conversion_until_it_is_resumed(tags, tmp_path, thadam):
    for number in range(3):
        write_mcap(tmp_path / f"in/{number}.mcap", poses(100, start=T0 + 10 * number * SECOND))
    columns = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")
    config = save(tmp_path / "p.yaml", document(columns, pipeline={"tags": tags}))
    stop = threading.Event()
    control = thadam_ros.Control(stop, lambda share, _: share > 0.4 and stop.set())
    root = tmp_path / "out"
    assert thadam_ros.convert(tmp_path / "in", root, config=config, control=control).interrupted
    assert_all_say(thadam, commands(root, "d", "pose.position.x", tmp_path), "same command again")
    assert thadam("sql", root, "SELECT 1", "--recording", "0")[0] == (3 if tags else 0)

    thadam_ros.convert(tmp_path / "in", root, config=config)
    status, output, _ = thadam("sql", root, "SELECT count(*) FROM d")
    assert (status, int(output.split()[-1]), thadam("check", root, "--strict")[0]) == (0, 300, 0)


def test_a_file_that_is_cut_short_is_damaged_and_is_not_uploaded(tmp_path, thadam):
    with capturing(live(), root := tmp_path / "data") as capture:
        for value in range(3):
            put(capture, [value])
            capture.flush()
    first = min(root.glob("parquet/d/*/*"))
    first.write_bytes(first.read_bytes()[:-100])
    status, output, _ = thadam("check", root, "--json")
    found = json.loads(output)["findings"][0]
    assert (status, found["code"], first.name in found["message"]) == (4, "damaged", True)
    status, _, errors = thadam("upload", root, f"file://{tmp_path}/copy")
    sent = {path.name for path in tmp_path.glob("copy/**/*.parquet")}
    assert (status, "upload.damaged" in errors, len(sent), first.name in sent) == (
        3,
        True,
        2,
        False,
    )


def test_a_wal_with_no_catalog_may_hold_more(tmp_path, thadam):
    with capturing(live(), tmp_path, crash=True) as capture:
        put(capture, [0])
        capture.flush()
        put(capture, [1])
    (tmp_path / "state/catalog.sqlite").unlink()
    status, _, errors = thadam("sql", tmp_path, "SELECT count(*) FROM d")
    assert (status, "thadam recover" in errors) == (3, True)


def test_remove_says_what_has_not_been_uploaded(tmp_path, thadam):
    for value in range(2):
        with capturing(live(), root := tmp_path / "data") as capture:
            put(capture, [value])
        if not value:
            thadam("upload", root, f"file://{tmp_path}/copy")
    assert "1 of these have not been uploaded" in thadam("remove", root, "test")[1]


def test_a_bag_that_has_grown_since_its_conversion_was_cut_short(tmp_path, thadam):
    for name, start in (("a", T0), ("b", T0 + 99 * SECOND)):
        write_mcap(tmp_path / f"in/{name}.mcap", poses(300, start=start))
    stop = threading.Event()
    control = thadam_ros.Control(stop, lambda *_: stop.set())
    assert thadam_ros.convert(tmp_path / "in", tmp_path / "out", control=control).interrupted
    write_mcap(tmp_path / "in/b.mcap", poses(600, start=T0 + 99 * SECOND))
    assert thadam("convert", tmp_path / "in", "-o", tmp_path / "out")[0] == 0
    status, output, _ = thadam("sql", tmp_path / "out", "SELECT count(*) FROM pose")
    assert (status, output.split()[-1]) == (0, "900")
