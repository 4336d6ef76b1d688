"""ROS 1's container: whole, killed, cut, damaged and split."""

import bz2
import resource
import shutil
import struct
import subprocess
import sys

import lz4.frame
import numpy as np
import pytest

import thadam_ros
from support import ROOT, SECOND, T0, require
from support.bags import POSE, STRING, poses
from support.pipelines import column, plain, stored
from support.ros1 import as_ros1, ros1_message, write_ros1
from thadam_ros.bags import frames
from thadam_ros.bags.bag import Bag
from thadam_ros.bags.recordings import find_bags

COMPRESSIONS = [None, "bz2", "lz4"]


def read(path):
    (files,) = find_bags(path)
    with Bag(files) as bag:
        found = [
            (m.channel.topic, m.log_time, m.payload) for b in bag.batches() for m in b.messages()
        ]
        assert bag.contents.counts.total() >= len(found)
        return found, list(map(str, bag.problems))


def expected(messages):
    return [(own.topic, own.time, own.data) for own in messages]


def chatter(count=300, start=T0):
    both = zip(as_ros1(poses(count, start=start)), range(count), strict=True)
    words = [(own, ros1_message("/say", STRING, own.time, data=f"word {n}")) for own, n in both]
    return [own for pair in words for own in pair]


def record(fields, data=b"", length=None):
    header = b"".join(
        struct.pack("<I", len(k) + len(v) + 1) + k + b"=" + v for k, v in fields.items()
    )
    size = len(data) if length is None else length
    return struct.pack("<I", len(header)) + header + struct.pack("<I", size) + data


def records_in(data, at=0):
    """The offset, the op and the bounds of the data of each record, as far as their heads go."""
    while at + 4 <= len(data) and (start := at + struct.unpack_from("<I", data, at)[0] + 8) <= len(
        data
    ):
        end = start + struct.unpack_from("<I", data, start - 4)[0]
        yield at, data[data.index(b"op=", at) + 3], start, end
        at = end


def whole_messages(data, compression):
    """How many there are in the bytes of a bag that is cut short."""
    count = 0
    for _, op, start, end in records_in(data, 13):
        if op == 5:
            inflater = {"bz2": bz2.BZ2Decompressor, "lz4": lz4.frame.LZ4FrameDecompressor}
            content = data[start:end]
            content = inflater[compression]().decompress(content) if compression else content
            count += sum(op == 2 and end <= len(content) for _, op, _, end in records_in(content))
    return count


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_bag_cut_at_every_thousandth_byte_gives_its_whole_messages(compression, tmp_path, thadam):
    messages = chatter(200)
    data = write_ros1(tmp_path / "a.bag", messages, compression, 8000).read_bytes()
    assert read(tmp_path / "a.bag") == (expected(messages), [])
    counts = set()
    for size in (*range(0, len(data), 1000), len(data) - 1):
        (cut := tmp_path / f"cut{size}.bag").write_bytes(data[:size])
        whole = messages[: whole_messages(data[:size], compression)]
        counts.add(len(whole))
        assert read(cut)[0] == expected(whole), size
        assert thadam("convert", cut, "-o", tmp_path / f"out{size}")[0] == 3
        said = stored(tmp_path / f"out{size}", "say") if len(whole) > 1 else []
        assert column(said, "data") == [f"word {n}" for n in range(len(whole) // 2)]
    assert len(counts) > 5


WRITER = """
import os, sys, rosbag, rospy, std_msgs.msg
bag = rosbag.Bag(sys.argv[1], "w", sys.argv[2], chunk_threshold=2000)
for n in range(500):
    bag.write("say", std_msgs.msg.String(f"word {n}"), rospy.Time(100 + n))
bag._file.flush()
os._exit(0) if sys.argv[1].endswith("active") else bag.close()
"""


@pytest.mark.parametrize("compression", ["none", "bz2", "lz4"])
def test_what_the_real_rosbag_writes_and_what_it_leaves_when_killed(compression, tmp_path, thadam):
    def run(script, *arguments):
        command = ["/usr/bin/python3", "-I", "-c", script, *arguments]
        return subprocess.run(command, check=False, capture_output=True).returncode

    require(shutil.which("/usr/bin/python3") and not run("import rosbag"), "there is no rosbag")
    for name, status in (("a.bag", 0), ("b.bag.active", 3)):
        assert run(WRITER, tmp_path / name, compression) == 0
        assert thadam("convert", tmp_path / name, "-o", tmp_path / name[0])[0] == status
        rows = stored(tmp_path / name[0], "say")
        # A compressor had not yet given any of the last chunk.
        assert len(rows) > 460 if status and compression != "none" else len(rows) == 500
        assert column(rows, "data") == [f"word {n}" for n in range(len(rows))]
        assert {own["_topic"] for own in rows} == {"/say"}
        assert rows[0]["_recording"].startswith(f"{name[0]}-")


def without_index(data):
    at = data.index(b"index_pos=") + 10
    return data[:at] + bytes(8) + data[at + 8 : int.from_bytes(data[at : at + 8], "little")]


@pytest.mark.parametrize("is_indexed", [True, False])
def test_junk_between_records_and_wrong_lengths_of_indexes_cost_nothing(is_indexed, tmp_path):
    messages = chatter()
    data = bytearray(write_ros1(tmp_path / "a.bag", messages, chunk_bytes=8000).read_bytes())
    indexes = [own for own in records_in(bytes(data), 13) if own[1] == 4]
    for _, _, start, _ in indexes:
        data[start - 4 : start] = struct.pack("<I", 7)
    at, _, _, end = indexes[3]
    data[at:end] = b"\xab" * (end - at)
    (tmp_path / "a.bag").write_bytes(data if is_indexed else without_index(bytes(data)))
    found, problems = read(tmp_path / "a.bag")
    assert (found, bool(problems)) == (expected(messages), not is_indexed)


@pytest.mark.parametrize("compression", ["bz2", "lz4"])
@pytest.mark.parametrize("is_indexed", [True, False])
def test_a_damaged_chunk_costs_only_its_own_messages(compression, is_indexed, tmp_path):
    messages = chatter()
    data = bytearray(write_ros1(tmp_path / "a.bag", messages, compression, 8000).read_bytes())
    _, _, start, end = [own for own in records_in(bytes(data), 13) if own[1] == 5][2]
    before, through = (whole_messages(bytes(data[:own]), compression) for own in (start - 4, end))
    data[start + 20 : end - 20] = bytes(end - start - 40)
    (tmp_path / "a.bag").write_bytes(data if is_indexed else without_index(bytes(data)))
    found, problems = read(tmp_path / "a.bag")
    assert found == expected(messages[:before] + messages[through:])
    assert any("its messages are lost" in own for own in problems)


def test_a_message_that_runs_into_the_zeros_of_a_power_cut_is_dropped(tmp_path):
    messages = chatter(20)
    data = write_ros1(tmp_path / "a.bag", messages).read_bytes()
    at = data.index(b"word 10") + 2
    (tmp_path / "a.bag").write_bytes(data[:at] + bytes(len(data) - at))
    assert read(tmp_path / "a.bag")[0] == expected(messages[:21])


def bomb(path, claimed, stored_bytes):
    fields = {b"op": b"\5", b"compression": b"bz2", b"size": struct.pack("<I", claimed)}
    path.write_bytes(b"#ROSBAG V2.0\n" + record(fields, stored_bytes) * 20)
    return path


@pytest.mark.parametrize(
    ("claimed", "words"), [(2**30 + 1, "limit of 1 GiB"), (1000, "stated size"), (2**30, "records")]
)
def test_a_chunk_that_inflates_too_far_is_refused_unread(
    claimed, words, tmp_path, monkeypatch, thadam
):
    inflated = []
    real_read = bz2.BZ2File.read1
    monkeypatch.setattr(bz2.BZ2File, "read1", lambda s, n: inflated.append(n) or real_read(s, n))
    bag = bomb(tmp_path / "a.bag", claimed, bz2.compress(bytes(2**23)) * 256)
    status, _, errors = thadam("convert", bag, "-o", tmp_path / "out")
    assert (status, words in errors, sum(inflated) < 2**23) == (3, True, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["ros1", "protobuf", "definitions"])
def test_mutated_files_give_no_traceback_and_no_hang(form, tmp_path, exhaustive):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))

    command = [
        sys.executable,
        "-m",
        "support.mutations",
        form,
        tmp_path,
        str(100 if exhaustive else 30),
    ]
    done = subprocess.run(
        command, cwd=ROOT / "test", preexec_fn=limit, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr[-3000:]


def test_an_encrypted_bag_is_named(tmp_path):
    header = record({b"op": b"\3", b"encryptor": b"rosbag/AesCbcEncryptor"})
    (tmp_path / "a.bag").write_bytes(b"#ROSBAG V2.0\n" + header)
    assert "it is encrypted" in read(tmp_path / "a.bag")[1][0]


def test_a_topic_is_latched_if_all_its_publishers_are(tmp_path):
    sources = ("/map#a", "map#b", "/cmd#a", "/cmd#b")
    messages = [ros1_message(own, STRING, T0 + n, data=own) for n, own in enumerate(sources)]
    bag = write_ros1(tmp_path / "a.bag", messages, latched=sources[:3])
    with Bag(find_bags(bag)[0]) as opened:
        counts = {(own.topic, own.is_latched): n for own, n in opened.contents.counts.items()}
    assert counts == {("/map", True): 2, ("/cmd", False): 2}


DATED = "run_2026-05-01-10-00-{:02}_{}.bag".format


@pytest.mark.parametrize(
    ("starts", "groups"),
    [
        ({"run_0.bag": 0, "run_1.bag": 20, "run_2.bag.active": 40}, [3]),
        ({DATED(0, 0): 0, DATED(20, 1): 20, DATED(45, 0): 45, DATED(59, 1): 65}, [2, 2]),
        ({"2026-05-01-10-00-00_9.bag": 0, "2026-05-01-10-00-20_10.bag": 20}, [2]),
        ({"trial_1.bag": 0, "trial_2.bag": 25}, [1, 1]),
        ({"sim_1.bag": 0, "sim_2.bag": 0}, [1, 1]),
        ({"drive_0001.bag": 0, "drive_0002.bag": 20}, [1, 1]),
    ],
)
def test_splits_are_one_recording_and_numbered_runs_are_not(starts, groups, tmp_path):
    for name, start in starts.items():
        write_ros1(tmp_path / name, as_ros1(poses(20, SECOND, T0 + start * SECOND)))
    found = find_bags(tmp_path)
    assert [(len(own.files), own.missing) for own in found] == [(count, ()) for count in groups]


def test_the_splits_of_a_bag_answer_as_one_and_a_missing_one_is_named(tmp_path, thadam):
    for number in range(4):
        write_ros1(
            tmp_path / f"in/run_{number}.bag", as_ros1(poses(20, SECOND, T0 + 20 * number * SECOND))
        )
    splits = sorted((tmp_path / "in").iterdir())
    thadam_ros.convert(tmp_path / "in", tmp_path / "out")
    for source in (tmp_path / "in", splits, tmp_path / "out"):
        table = thadam_ros.sql(source, "SELECT count(*), count(DISTINCT _recording) FROM pose")
        assert [own[0].as_py() for own in table.columns] == [80, 1]
    assert thadam("convert", *splits, "-o", tmp_path / "out")[0] == 0
    assert len(stored(tmp_path / "out", "pose")) == 80
    assert (
        thadam("find", tmp_path / "out", "/pose.pose.position.x > 18", "--cut", tmp_path / "c")[0]
        == 0
    )
    splits[2].unlink()
    status, _, errors = thadam("convert", tmp_path / "in", "-o", tmp_path / "other")
    assert (status, "run_2.bag: this split is missing" in errors) == (3, True)


def test_the_pixels_of_a_plain_bag_are_passed_over_unless_they_are_wanted(tmp_path, monkeypatch):
    pixels = np.random.default_rng(1).integers(0, 256, (5, 400_000), np.uint8)
    messages = []
    for number, own in enumerate(pixels):
        header = {"stamp": T0 + number * SECOND}
        values = {"header": header, "width": number, "data": own}
        messages.append(ros1_message("/image", "sensor_msgs/msg/Image", header["stamp"], **values))
        messages.append(ros1_message("/pose", POSE, header["stamp"], header=header))
    bag = write_ros1(tmp_path / "a.bag", messages)
    skips = []
    monkeypatch.setattr(
        "thadam_ros.bags.ros1_reader.read_around",
        lambda *arguments: skips.extend(arguments[2]) or frames.read_around(*arguments),
    )
    whole = plain(thadam_ros.read_bag(bag, with_blobs=True)["/image"])
    assert (column(whole, "data"), skips) == ([own.tobytes() for own in pixels], [])
    lean = plain(thadam_ros.read_bag(bag)["/image"])
    assert lean == [{name: row[name] for name in lean[0]} for row in whole]
    assert frames.unread_bytes(skips) > 0.8 * pixels.size
