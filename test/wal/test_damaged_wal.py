"""A WAL that is damaged, or whose disk fails a sync, loses no more than it must, and says so."""

import errno
import os
import random
import shutil

import pytest
from mcap.reader import NonSeekingReader

from support import T0
from support.capture import STREAM, capturing, live, put, received, wal_payloads
from support.folders import flip, problems
from support.pipelines import column, stored
from thadam_ros import read_bag
from thadam_ros.model.batch import RECORD_BITS, START, Channel, Message
from thadam_ros.model.counts import TopicCounts
from thadam_ros.system import disk
from thadam_ros.system.disk import Room
from thadam_ros.wal.bag_folder import write_bag
from thadam_ros.wal.log import Wal
from thadam_ros.wal.logs import Ring
from thadam_ros.wal.options import WalOptions
from thadam_ros.wal.reader import WalReader, list_files
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.wal_file import WalFileWriter


def read(wal):
    """Each message's topic and payload by its position, and what was reported."""
    reports = []
    reader = WalReader(lambda problem: reports.append(problem.message))
    found = {
        int(batch.position[row]): (batch.channels[batch.channel[row]].topic, batch.payload(row))
        for batch in reader.batches(wal.files, START, 2**20)
        for row in range(len(batch))
    }
    return found, reports


def open_wal(folder):
    return Wal(folder, WalOptions(), Room(folder), START)


@pytest.mark.parametrize("is_sealed", [False, True])
def test_any_one_changed_byte_costs_at_most_its_frame_and_is_reported(is_sealed, tmp_path, sweep):
    wal = open_wal(tmp_path / "whole")
    late = Stream(Channel("/late", "p/msg/T", "cdr", "ros2msg", b"uint8 n"))
    ends = []
    for frame in range(6):
        others = [Received.of(late, [b"\0\1\0\0\7"], [T0])] if frame in (2, 3, 5) else []
        wal.append(Received.concat([received([frame, frame + 10]), *others]))
        ends.append(wal.size)
    if is_sealed:
        wal.roll()
    expected, _ = read(wal)
    (path,) = wal.folder.iterdir()
    for at, bits in sweep(
        [(at, bits) for at in range(path.stat().st_size) for bits in (1, 255)], 400
    ):
        shutil.rmtree(tmp_path / "wal", ignore_errors=True)
        shutil.copytree(wal.folder, tmp_path / "wal")
        flip(tmp_path / "wal" / path.name, at, bits)
        reopened = open_wal(tmp_path / "wal")
        found, reports = read(reopened)
        lost = {position >> RECORD_BITS for position in expected.keys() - found.keys()}
        assert found.items() <= expected.items(), at
        assert lost <= {sum(at >= end for end in ends)}, at
        assert reports or not lost, at
        assert reopened.end == wal.end, at


def test_frames_keep_their_numbers_after_several_are_lost(tmp_path):
    wal = open_wal(tmp_path)
    ends = []
    for frame in range(6):
        wal.append(received([frame]))
        ends.append(wal.size)
    expected, _ = read(wal)
    with wal.files[0].path.open("r+b") as stream:
        stream.seek(ends[0] + 3)
        stream.write(bytes(ends[3] - ends[0] - 5))
    found, (report,) = read(open_wal(tmp_path))
    assert found == {at: value for at, value in expected.items() if at >> RECORD_BITS in (0, 4, 5)}
    assert "3 frame(s) are lost" in report


def test_recovery_says_what_was_lost_and_keeps_the_original(tmp_path, thadam):
    root = tmp_path / "data"
    with capturing(live(), root, crash=True) as capture:
        for value in range(10):
            put(capture, [value])
    (path,) = (root / "wal").iterdir()
    flip(path, path.read_bytes().index(b'{"v": 0'))
    damaged = path.read_bytes()
    status, _, errors = thadam("recover", root)
    assert (status, column(stored(root), "v")) == (3, list(range(1, 10)))
    assert "1 frame(s) are lost" in errors
    assert (root / "wal/damaged" / path.name).read_bytes() == damaged
    with capturing(live(), root) as capture:
        put(capture, [10])
    assert (len(stored(root)), len(problems(thadam, root))) == (10, 1)


@pytest.mark.parametrize("pages_are_lost", [False, True])
def test_after_a_failed_sync_the_file_is_written_again_and_checked(
    pages_are_lost, tmp_path, monkeypatch
):
    wal = open_wal(tmp_path)
    wal.append(received([1]))
    path = wal.files[0].path
    content = path.read_bytes()

    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(OSError, match="Input/output"):
            wal.sync()
    if pages_are_lost:
        content = bytes(len(content))
        path.write_bytes(content)
    written = []
    write_all = disk.write_all
    monkeypatch.setattr(
        disk, "write_all", lambda fd, data: (written.append(data), write_all(fd, data))
    )
    wal.sync()
    assert any(data.startswith(content) for data in written)
    assert wal.losses == pages_are_lost


def test_a_snapshot_keeps_json_apart_from_what_rosbag2_plays(tmp_path):
    ros = Stream(Channel("/n", "p/msg/T", "cdr", "ros2msg", b"uint8 n"))
    with capturing(live(wal={"retain_for": "1h"}), tmp_path / "data") as capture:
        capture.queue.put(Received.concat([received([1]), Received.of(ros, [b"\0\1\0\0\7"], [T0])]))
        snapshot = capture.snapshot()
    assert "json" not in (snapshot / "metadata.yaml").read_text()
    assert [list(read_bag(path)) for path in snapshot.glob("*.mcap")] == [["/n"]]
    assert sorted(read_bag(snapshot)) == ["/n", STREAM.channel.topic]


def test_an_incident_keeps_only_what_came_from_mqtt_apart(tmp_path):
    channels = [Channel("/file", "", "json"), Channel("/broker", "", "json", origin="in")]
    write_bag(tmp_path / "a", "a", [Message(T0, own, b"1") for own in channels])
    parts = (tmp_path / "a/a_0.mcap", tmp_path / "a/mqtt")
    assert [list(read_bag(own)) for own in parts] == [["/file"], ["/broker"]]


def test_snapshots_that_overlap_are_both_converted_with_a_warning(tmp_path, thadam):
    with capturing(live(wal={"retain_for": "1h"}), tmp_path / "data") as capture:
        for value in (1, 2):
            put(capture, [value])
            capture.snapshot()
    status, _, errors = thadam("convert", tmp_path / "data/snapshots", "-o", tmp_path / "out")
    assert (status, errors.count(" overlaps "), len(stored(tmp_path / "out", "t"))) == (0, 1, 3)


@pytest.mark.parametrize("seed", range(4))
def test_many_frames_are_walked_as_the_mcap_library_reads_them(seed, tmp_path):
    rng = random.Random(seed)
    streams = [Stream(Channel(f"/t{number}", "", "json")) for number in range(5)]
    (tmp_path / "wal").mkdir()
    writer = WalFileWriter(path := tmp_path / "wal/000000000000.mcap")
    gaps = []
    for _ in range(400):
        count = rng.randint(1, 30)
        payloads = [rng.randbytes(rng.choice([0, 1, 9, 200])) for _ in range(count)]
        frame = Received.of(rng.choice(streams), payloads, range(count))
        frame.after_gap = [rng.random() < 0.005 for _ in range(count)]
        gaps += frame.after_gap
        writer.append(frame)
    writer.seal()
    (batch,) = WalReader(pytest.fail).batches(list_files(path.parent), START, 2**23)
    assert [own.payload for own in batch.messages()] == list(wal_payloads(tmp_path, None))
    assert batch.after_gap.tolist() == gaps


def test_frames_of_large_messages_are_read_by_another_reader_with_their_checksums(tmp_path):
    payloads = [random.Random(size).randbytes(size) for size in (2**20, 5, 2**18)]
    wal = open_wal(tmp_path)
    for _ in range(2):
        wal.append(Received.of(STREAM, payloads, [T0] * 3))
    size = wal.size
    (path,) = tmp_path.iterdir()
    assert path.stat().st_size == size
    wal.roll()
    with path.open("rb") as file:
        found = NonSeekingReader(file, validate_crcs=True).iter_messages(log_time_order=False)
        assert [message.data for _, _, message in found] == payloads * 2


def test_a_ring_syncs_its_folders_and_its_files(tmp_path, monkeypatch):
    (tmp_path / "state").mkdir()
    ring = Ring(tmp_path, 2**24, open_wal(tmp_path / "wal"), TopicCounts({}))
    ring.append(received([1]))
    synced = set()
    monkeypatch.setattr(disk, "sync", synced.add)
    ring.sync()
    assert synced == {ring.folder.parent, ring.folder, ring.files[0].path}
