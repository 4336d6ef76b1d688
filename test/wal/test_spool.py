"""What waits for a stalled disk: bounded, and kept through a crash."""

import errno
import itertools
import json
import os
import shutil
import threading
from queue import SimpleQueue

import pytest
from mcap.reader import make_reader

from support import T0
from support.capture import capturing, live, put, received, spool_of
from support.disks import tmpfs
from support.pipelines import column, stored
from thadam_ros.model.batch import START, Channel
from thadam_ros.store.status import ERROR, OK, WARN
from thadam_ros.system import disk
from thadam_ros.system.disk import Room
from thadam_ros.wal import queue, spool, wal_file
from thadam_ros.wal.log import Wal
from thadam_ros.wal.options import WalOptions
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.scan import read_messages


@pytest.fixture(autouse=True)
def shared_memory(tmp_path_factory, monkeypatch):
    """A folder of the test's own, on a disk that may be more than half full."""
    monkeypatch.setattr(spool, "SHARED_MEMORY", folder := tmp_path_factory.mktemp("shm"))
    monkeypatch.setattr(spool, "_LEFT_FREE", 0)
    return folder


class Stall:
    """Holds the WAL's thread at its write number `at`, with `share` of that write done."""

    def __init__(self, monkeypatch, at=0, share=0.0):
        self.held, self.moving = threading.Event(), threading.Event()
        write, numbers = disk.write_all, itertools.count()

        def stalling(fd, data):
            cut = 0
            if threading.current_thread().name == "thadam-wal-write" and next(numbers) == at:
                write(fd, data[: (cut := int(len(data) * share))])
                self.held.set()
                self.moving.wait()
            write(fd, data[cut:])

        monkeypatch.setattr(disk, "write_all", stalling)


def crash_while_stalled(root, monkeypatch, content=None, at=0, share=0.0):
    stall = Stall(monkeypatch, at, share)
    with capturing(content or live(), root, crash=True) as capture:
        for start in range(0, 8, 2):
            capture.queue.put(received([start, start + 1], padding=100))
        assert stall.held.wait(30)


def health(capture):
    return capture.health.conditions()[0]


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("at", [0, 2, 3])
def test_what_was_put_is_recovered_once_wherever_the_writer_died(
    at, share, tmp_path, monkeypatch, thadam, shared_memory
):
    crash_while_stalled(tmp_path, monkeypatch, at=at, share=share)
    assert thadam("recover", tmp_path)[0] == 0
    assert column(stored(tmp_path), "v") == list(range(8))
    assert not any(shared_memory.iterdir())


def test_a_writer_that_catches_up_part_of_the_way_and_then_dies(tmp_path, monkeypatch, thadam):
    second, first = Stall(monkeypatch, at=3, share=1.0), Stall(monkeypatch)
    with capturing(live(), tmp_path, crash=True) as capture:
        for value in range(5):
            capture.queue.put(received([value]))
        first.moving.set()
        assert second.held.wait(30)
    assert thadam("recover", tmp_path)[0] == 0
    assert column(stored(tmp_path), "v") == list(range(5))


class Died(BaseException):
    pass


def test_a_crash_at_every_operation_of_taking_in_the_spool(tmp_path, monkeypatch, thadam):
    for limit in itertools.count():
        crash_while_stalled(root := tmp_path / str(limit), monkeypatch)
        steps, where = itertools.count(), spool_of(root)

        def mortal(operation, steps=steps, limit=limit, where=where):
            def run(*arguments):
                if where.exists() and next(steps) == limit:
                    raise Died
                return operation(*arguments)

            return run

        with monkeypatch.context() as dying:
            for owner, name in (
                (spool.Path, "rename"),
                (spool.Path, "unlink"),
                (disk, "write_all"),
            ):
                dying.setattr(owner, name, mortal(getattr(owner, name)))
            try:
                thadam("recover", root)
                break
            except Died:
                pass
        assert thadam("recover", root)[0] == 0
        assert column(stored(root), "v") == list(range(8))
    assert limit == 12


def test_a_copy_keeps_all_that_a_message_has(tmp_path):
    typed = Stream(Channel("/a", "p/msg/A", "cdr", "ros2msg", b"int8 a"), latched=True)
    plain = Stream(Channel("b/c", "", "json", origin="broker"))
    given = Received(
        [typed, plain], [b"\0\1\0\0\5", b""], [T0, 3], [T0 - 1, 0], [7, 0], [False, True]
    )
    wal_file.write_whole(path := tmp_path / "copy.mcap", given)
    known = {(stream.channel, stream.latched): stream for stream in given.stream}
    assert read_messages(path, known) == given
    whole, found = path.read_bytes(), []
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        found.append(read_messages(path, known))
    assert [own for own, _ in itertools.groupby(found)] == [Received(), given]


def test_a_repaired_file_still_says_which_topics_are_latched(tmp_path):
    streams = [Stream(Channel(topic, "", "json"), topic == "/a") for topic in ("/a", "/b")]
    writer = wal_file.WalFileWriter(path := tmp_path / "000000000000.mcap")
    writer.append(Received.concat([received([0], stream=stream) for stream in streams]))
    Wal(tmp_path, WalOptions(), Room(tmp_path), START)
    with path.open("rb") as stream:
        channels = make_reader(stream).get_summary().channels.values()
    offered = {channel.topic: channel.metadata["offered_qos_profiles"] for channel in channels}
    assert offered == {"/a": wal_file.LATCHED_QOS, "/b": ""}


def test_a_copy_of_the_data_folder_leaves_the_spool_to_the_original(tmp_path, monkeypatch, thadam):
    crash_while_stalled(root := tmp_path / "data", monkeypatch)
    copy = shutil.copytree(root, tmp_path / "copy")
    assert thadam("recover", copy)[0] == thadam("recover", root)[0] == 0
    assert (stored(copy), column(stored(root), "v")) == ([], list(range(8)))


def test_tables_commit_early_to_make_room_for_the_spool(tmp_path, monkeypatch, thadam):
    crash_while_stalled(tmp_path, monkeypatch, live(wal={"max_disk": 1200}))
    assert thadam("recover", tmp_path)[0] == 0
    assert column(stored(tmp_path), "v") == list(range(8))


def test_with_no_room_recover_keeps_the_spool_and_the_node_counts_it(tmp_path, monkeypatch, thadam):
    for name in "ab":
        crash_while_stalled(tmp_path / name, monkeypatch)
    with monkeypatch.context() as full:
        full.setattr(disk, "free_bytes", lambda _: 0)
        status, _, errors = thadam("recover", tmp_path / "a")
        with capturing(live(), tmp_path / "b"):
            pass
    assert (status, "disk.low" in errors, thadam("recover", tmp_path / "a")[0]) == (1, True, 0)
    assert [column(stored(tmp_path / name), "v") for name in "ab"] == [list(range(8)), []]
    counts = json.loads(thadam("inspect", tmp_path / "b", "--json")[1])["topics"]["/t"]
    assert (counts["received"], counts["dropped"]) == (8, 8)


def test_a_put_after_the_stop_is_counted_and_disturbs_no_copy(tmp_path, monkeypatch, thadam):
    stall = Stall(monkeypatch)
    with capturing(live(), tmp_path, crash=True) as capture:
        for value in range(4):
            capture.queue.put(received([value]))
        assert stall.held.wait(30)
        assert not capture.queue.close(0)
        capture.queue.put(received([100]))
        assert capture.topics["/t"].dropped == 1
    assert thadam("recover", tmp_path)[0] == 0
    assert column(stored(tmp_path), "v") == [0, 1, 2, 3]


def test_what_is_recovered_has_no_hole_where_a_copy_did_not_fit(tmp_path, monkeypatch, thadam):
    monkeypatch.setattr(spool, "MAX_BYTES", 20_000)
    stall = Stall(monkeypatch)
    with capturing(live(), tmp_path, crash=True) as capture:
        for value, padding in enumerate([0, 30_000, 0]):
            capture.queue.put(received([value], padding))
        assert stall.held.wait(30)
    assert thadam("recover", tmp_path)[0] == 0
    assert column(stored(tmp_path), "v") == [0]


def test_a_sender_learns_that_only_the_sync_is_left_to_do(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    told = SimpleQueue()
    with capturing(live(), tmp_path) as capture:
        with monkeypatch.context() as broken:
            broken.setattr(disk, "sync", refuse)
            capture.queue.put(received([1]), told.put)
            assert told.get() is queue.WriteResult.WRITTEN
        capture.queue.put(Received(), told.put)
        assert told.get() is queue.WriteResult.SYNCED
    assert column(stored(tmp_path), "v") == [1]


def test_a_spool_that_someone_else_put_there_is_neither_read_nor_written(tmp_path, monkeypatch):
    crash_while_stalled(root := tmp_path / "data", monkeypatch)
    spool_of(root).symlink_to(shutil.move(spool_of(root), other := tmp_path / "other"))
    before, stall = sorted(os.listdir(other)), Stall(monkeypatch)
    with capturing(live(), root) as capture:
        capture.queue.put(received([9]))
        assert "belongs to someone else" in health(capture).message
        stall.moving.set()
    assert (column(stored(root), "v"), sorted(os.listdir(other))) == ([9], before)


def test_half_of_shared_memory_is_left_to_dds(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(spool, "SHARED_MEMORY", small := tmp_path / "shm")
    with tmpfs(small, "1m"), capturing(live(), root := tmp_path / "data") as capture:
        stall = Stall(monkeypatch)
        for value in range(100):
            capture.queue.put(received([value], padding=10_000))
        assert 0.45 < shutil.disk_usage(small).free / 2**20 < 0.55
        assert (health(capture).level, "a crash would lose" in health(capture).message) == (
            WARN,
            True,
        )
        stall.moving.set()
        put(capture, [100])
        assert (health(capture).level, os.listdir(small)) == (OK, [])
    assert column(stored(root), "v") == list(range(101))


def test_a_stalled_disk_costs_messages_and_not_memory(tmp_path, monkeypatch, shared_memory):
    monkeypatch.setattr(queue, "MAX_QUEUED_BYTES", 10_000)
    monkeypatch.setattr(spool, "MAX_BYTES", 20_000)
    stall = Stall(monkeypatch)
    with capturing(live(), tmp_path) as capture:
        for value in range(200):
            capture.queue.put(received([value]))
        assert (health(capture).level, "wal.stalled" in health(capture).message) == (ERROR, True)
        assert len(list(shared_memory.glob("*/*"))) == 5
        stall.moving.set()
        assert capture.queue.wait(30)
        put(capture, [200])
    kept = column(stored(tmp_path), "v")
    assert (len(kept) + capture.topics["/t"].dropped, kept[-1]) == (201, 200)
    assert len(kept) < 50


def test_a_large_drain_becomes_frames_of_about_a_mebibyte(tmp_path):
    with capturing(live(), tmp_path) as capture:
        put(capture, range(30), padding=100_000)
        assert capture.wal.next_frame == 3
    assert column(stored(tmp_path), "v") == list(range(30))
