"""Questions see the rows that are only in the WAL, as they will be once they are in files."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from itertools import count

import pytest

import thadam_ros
from demo import errand_robot
from demo.messages import message
from support import SECOND, T0, crashes, eventually
from support.capture import automatic, capturing, live, put, put_messages
from support.folders import flip
from support.integers import INT32, numbers, send, values
from support.pipelines import plain, sink, stored
from thadam_ros.housekeeping.compaction import Compactor
from thadam_ros.source import tail
from thadam_ros.store import view
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.folder import DataFolder

COMPACTING = sink(rotation={"max_age": "300ms"}, compact_after="0s")
QUESTIONS = [
    ("sql", "SELECT * FROM odom JOIN scan USING (_log_time) ORDER BY 1"),
    ("sql", "SELECT * FROM tags, recordings"),
    ("sql",),
    ("export", "/odom.pose.pose.position.x", "/cmd_vel.linear.x", "--last", "10s"),
    ("export", "/cmd_vel.linear.x", "--tag", "leg=back"),
    ("export", "/fix.@east", "/battery.current.@integral"),
    ("export", "/tf_static.transform.translation.z", "--last", "1s"),
    ("align", "--on", "scan", "--with", "odom"),
    ("find", "/scan.ranges.@min < 0.5"),
    ("tf", "odom", "laser", "--rate", "1"),
    ("extract", "/scan", "--last", "1s"),
    ("check", "--json"),
]


def contents(root):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }


def ordered(root, **options):
    return thadam_ros.sql(root, "SELECT v FROM d ORDER BY 1", **options)["v"].to_pylist()


@pytest.mark.parametrize("committed", [0, 0.4])
def test_every_answer_on_a_crashed_folder_is_the_one_after_recover(committed, tmp_path, thadam):
    messages = list(errand_robot.recording(T0, 0.6))
    first, second = int(committed * len(messages)), int(0.7 * len(messages))
    with capturing(automatic(), root := tmp_path / "data", crash=True) as capture:
        put_messages(capture, messages[:first])
        capture.flush()
        put_messages(capture, messages[first:second])
        capture.set_tags({"leg": "back"}, messages[second].time)
        put_messages(capture, messages[second:])
    files = contents(root)
    before = [thadam(name, root, *rest) for name, *rest in QUESTIONS]
    assert contents(root) == files
    assert [status for status, _, _ in before] == [0] * len(QUESTIONS)
    rows = {own["table"]: own["rows"] for own in thadam_ros.inspect(root)["tables"]}
    odom = thadam_ros.open_dataset(root, "/odom").to_table()

    assert thadam("recover", root)[0] == 0
    assert [thadam(name, root, *rest) for name, *rest in QUESTIONS] == before
    assert {own["table"]: own["rows"] for own in thadam_ros.inspect(root)["tables"]} == rows
    assert thadam_ros.open_dataset(root, "/odom").to_table() == odom
    assert len(odom) == errand_robot.TICKS


@pytest.mark.parametrize("committed", range(3))
def test_tables_that_have_committed_at_different_moments(committed, tmp_path, thadam):
    messages = [
        message(topic, INT32, T0 + v * SECOND // 10, data=v)
        for v in range(200)
        for topic in ("/a", "/b", "/c")[: 1 + (v >= 40) * 2]
    ]
    with capturing(automatic(), root := tmp_path / "data", crash=True) as capture:
        put_messages(capture, messages[:300])
        capture.step()
        capture.builder.follower.commit([list(capture.builder.tables)[committed]])
        put_messages(capture, messages[300:])
    before = [thadam("export", root, f"/{name}.data") for name in "abc"]
    assert thadam("recover", root)[0] == 0
    assert [thadam("export", root, f"/{name}.data") for name in "abc"] == before


def test_a_file_that_is_gone_from_the_middle_of_the_wal(tmp_path, thadam):
    with capturing(live(), root := tmp_path / "data", crash=True) as capture:
        for value in range(3):
            put(capture, [value])
            capture.wal.roll()
    sorted(root.glob("wal/*.mcap"))[1].unlink()
    for command in (("sql", root, "FROM d"), ("recover", root)):
        status, _, errors = thadam(*command)
        assert (status, "the WAL before it is missing" in errors) == (3, True)


def test_steps_go_on_from_their_committed_state(tmp_path):
    def asked():
        queries = (
            f"FROM {name}.d ORDER BY _position, _log_time" for name in ("parquet", "windows")
        )
        return [plain(thadam_ros.sql(root, query)) for query in queries]

    frames = crashes.frames()
    with capturing(crashes.PIPELINE, root := tmp_path / "data") as capture:
        for number, frame in enumerate(frames):
            capture.queue.put(frame)
            assert capture.queue.wait(30)
            if number % 3 == 0:
                capture.step()
            if number % 4 == 3:
                early = asked()
                capture.flush()
                assert early == asked()
    assert len(early[0]) > 5


def test_a_reset_on_a_topic_that_is_not_asked_about(tmp_path, thadam):
    ticks = [
        message("/clock", "rosgraph_msgs/msg/Clock", T0 + n * SECOND // 10, clock=n % 100 * 10**8)
        for n in range(200)
    ]
    counts = [message("/n", INT32, T0 + n * SECOND, data=n) for n in range(0, 20, 4)]
    with capturing(automatic(), tmp_path, crash=True) as capture:
        put_messages(capture, sorted([*ticks, *counts], key=lambda own: own.time))
    assert thadam_ros.export(tmp_path, "/n.data")["_run"].to_pylist() == [1, 1, 1, 2, 2]
    assert "did you mean '/clock'" in thadam("export", tmp_path, "/clok.clock")[2]


def test_the_node_commits_compacts_and_trims_at_every_point_of_a_question(tmp_path, monkeypatch):
    content = live(wal={"segment_bytes": 500}, sinks=[sink(max_disk=None)])
    sent = count()
    turns = count()

    def work():
        for _ in range(2):
            put(capture, [next(sent)])
            capture.wal.roll()
            capture.flush()
        with Compactor(capture.builder.inventory, capture.wal.room, threading.Event()) as compactor:
            for day in capture.builder.inventory.loose_days("parquet"):
                compactor.compact(day, capture.pipeline.sinks[0].config)
        put(capture, [next(sent)])

    def interrupted(owner, name):
        real = getattr(owner, name)

        def call(*arguments):
            if next(turns) == chosen:
                work()
            return real(*arguments)

        monkeypatch.setattr(owner, name, call)

    monkeypatch.setattr("thadam_ros.housekeeping.compaction.LISTING_SECONDS", 0)
    for owner, name in [
        *((view.HeldTree, name) for name in ("hold", "names", "place")),
        (view, "wal_paths"),
    ]:
        interrupted(owner, name)
    with capturing(content, tmp_path) as capture:
        work()
        for chosen in count():
            turns = count()
            put(capture, [newest := next(sent)])
            answer = ordered(tmp_path)
            assert answer == list(range(max(len(answer), newest + 1))), chosen
            if next(turns) <= chosen:
                break
    assert chosen > 10


def test_a_crash_between_a_commit_and_its_renames(tmp_path, thadam, monkeypatch):
    with capturing(live(), tmp_path, crash=True) as capture:
        put(capture, range(3))
        capture.set_tags({"k": "v"}, T0 + 3 * SECOND)
        put(capture, [3])
        monkeypatch.setattr(DataFolder, "make_moves", lambda _: None)
        capture.flush()
        put(capture, [4])
    assert not stored(tmp_path)
    assert thadam("sql", tmp_path, "SELECT sum(v) FROM d", "--tag", "k")[::2] == (0, "")
    assert (ordered(tmp_path), ordered(tmp_path, tag="k")) == ([0, 1, 2, 3, 4], [3, 4])


HALF_WRITTEN = """import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.execute("DELETE FROM checkpoints")
db.execute("INSERT INTO moves VALUES ('x', zeroblob(1000000))")
os._exit(0)"""


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to mount")
def test_a_read_only_folder_whose_catalog_was_being_written(tmp_path):
    with capturing(live(), root := tmp_path / "data", crash=True) as capture:
        put(capture, range(3))
        capture.flush()
        put(capture, [3])
    subprocess.run([sys.executable, "-c", HALF_WRITTEN, root / "state/catalog.sqlite"], check=True)
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        sqlite3.connect(f"file:{root}/state/catalog.sqlite?mode=ro", uri=True).execute(
            "SELECT * FROM moves"
        )
    files = contents(root)
    assert (ordered(root), contents(root)) == ([0, 1, 2, 3], files)
    script = 'mount -o bind,ro "$1" "$1" || exit 77; "$0" -m thadam_ros sql "$1" "$2"'
    command = ["unshare", "-m", "sh", "-c", script, sys.executable, root, "SELECT sum(v) FROM d"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 77 or done.stderr.startswith("unshare"):
        pytest.skip("mounting is not allowed")
    assert (done.returncode, done.stdout.split()[-1], done.stderr) == (0, "6", "")


def test_what_cannot_be_read_of_the_wal_is_said(tmp_path, thadam):
    with capturing(live(), root := tmp_path / "data", crash=True) as capture:
        for value in range(9):
            put(capture, [value], padding=200)
    (path,) = root.glob("wal/*")
    flip(path, path.stat().st_size // 2)
    status, output, errors = thadam("sql", root, "SELECT count(*) FROM d")
    assert (status, output.split()[-1], f"{path}: bytes" in errors) == (3, "8", True)
    assert list(root.glob("wal/*")) == [path]
    path.write_bytes(path.read_bytes().replace(b"wal/1", b"wal/9"))
    status, _, errors = thadam("sql", root, "SELECT count(*) FROM d")
    assert (status, "upgrade thadam_ros" in errors) == (3, True)


def test_an_incident_that_a_crash_left_uncut(tmp_path, thadam):
    triggers = [{"id": "high", "when": {"signal": "/t.v", "gt": 2}, "after": "1m"}]
    with capturing(live(triggers=triggers), tmp_path, crash=True) as capture:
        put(capture, range(5))
    assert thadam("sql", tmp_path, "FROM d")[0] == 0
    status, _, errors = thadam("sql", tmp_path, "FROM incidents")
    assert (status, "thadam recover" in errors) == (3, True)


def test_the_wal_is_left_alone_by_a_question_that_cannot_reach_it(tmp_path, monkeypatch):
    now = time.time_ns()
    yesterday = now - 24 * 3600 * SECOND
    with capturing(live(), tmp_path) as capture:
        put(capture, range(3), start=yesterday)
    listed = []
    monkeypatch.setattr(view, "wal_paths", lambda folder: listed.append(folder) or [])
    with capturing(live(), tmp_path) as capture:
        put(capture, [3], start=now - 4 * SECOND)
        capture.flush()
        assert (ordered(tmp_path, end=yesterday + 3600 * SECOND), listed) == ([0, 1, 2], [])
        assert (len(ordered(tmp_path, end=now)), bool(listed)) == (4, True)


def test_a_simulators_early_times_may_be_in_the_wal(tmp_path):
    with capturing(live(), tmp_path) as capture:
        put(capture, range(100, 110), start=0)
        capture.flush()
        put(capture, range(1, 10), start=0)
        assert ordered(tmp_path, end=5 * SECOND) == [1, 2, 3, 4, 5]


def test_a_folder_that_was_stopped_builds_no_pipeline(tmp_path, monkeypatch):
    with capturing(live(), tmp_path) as capture:
        put(capture, range(3))
    monkeypatch.delattr(tail, "_Tail")
    assert ordered(tmp_path) == [0, 1, 2]


@pytest.mark.live
def test_sql_in_a_loop_while_a_node_commits_and_compacts(robot, exhaustive):
    node = robot.capture(numbers(sinks=[COMPACTING], wal={"segment_bytes": "4KiB"}))
    publisher = robot.publisher(INT32, "/n")
    total = 30_000 if exhaustive else 8_000

    def publish():
        for start in range(0, total, 10):
            send(publisher, range(start, start + 10))
            time.sleep(0.01)

    def asked():
        return thadam_ros.sql(robot.data, "SELECT data FROM d ORDER BY 1")["data"].to_pylist()

    sender = threading.Thread(target=publish)
    sender.start()
    eventually(lambda: any(robot.data.glob("wal/*")))
    lengths = []
    while sender.is_alive():
        answer = asked()
        assert answer == list(range(len(answer)))
        lengths.append(len(answer))
    eventually(lambda: len(asked()) == total)
    assert robot.stop(node) == 0
    assert values(robot) == list(range(total))
    assert (lengths == sorted(lengths), len(set(lengths)) > 5) == (True, True)
    with Catalog(robot.data, writable=False) as catalog:
        assert catalog.files_where("parts > 1")
