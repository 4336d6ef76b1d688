"""Whatever is wrong with a bag, all that can be read is saved and the rest is named."""

import random
import shutil
import struct
import tracemalloc

import pytest
import zstandard
from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType

from support.bags import db3, poses, write_db3, write_mcap
from support.pipelines import column, stored
from thadam_ros.bags.bag import Bag
from thadam_ros.bags.recordings import find_bags

LAYOUTS = {
    "zstd": {"chunk_size": 300},
    "lz4": {"chunk_size": 300, "compression": CompressionType.LZ4},
    "plain": {"chunk_size": 300, "compression": CompressionType.NONE, "enable_crcs": False},
    "bare": {"chunk_size": 300, "index_types": IndexType.NONE, "use_statistics": False},
    "unchunked": {"use_chunking": False},
}
MESSAGES = poses(8)


def read(path):
    """The payloads and the problems. The count that `inspect` shows must agree with them."""
    with Bag(find_bags(path)[0]) as bag:
        listed = bag.contents.counts.total()
        found = [batch.payload(i) for batch in bag.batches() for i in range(len(batch))]
        # A summary may list messages that damage has taken, but then that is reported.
        assert listed == len(found) or (listed > len(found) and bag.problems)
        return found, list(map(str, bag.problems))


def flipped(data, at, bits):
    return data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]


def chunks(path):
    with path.open("rb") as stream:
        return make_reader(stream).get_summary().chunk_indexes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_mcap_cut_at_any_byte_gives_its_first_messages_and_says_so(layout, tmp_path, sweep):
    path = write_mcap(tmp_path / "a.mcap", MESSAGES, **LAYOUTS[layout])
    whole, expected, most = path.read_bytes(), [m.data for m in MESSAGES], 0
    for cut in sweep(range(len(whole) + 1), 300):
        path.write_bytes(whole[:cut])
        found, problems = read(path)
        assert found == expected[: len(found)]
        assert len(found) >= most
        assert problems or found == expected
        most = len(found)
    assert (found, problems) == (expected, [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_mcap_with_any_byte_changed_loses_nothing_silently(layout, tmp_path, sweep):
    path = write_mcap(tmp_path / "a.mcap", MESSAGES, **LAYOUTS[layout])
    whole = path.read_bytes()
    expected = [m.data for m in MESSAGES]
    rng = random.Random(1)
    changes = [(at, rng.choice([1, 0x20, 0x80, 0xFF])) for at in range(len(whole))]
    tracemalloc.start()
    try:
        for at, bits in sweep(changes, 200):
            path.write_bytes(flipped(whole, at, bits))
            found, problems = read(path)
            assert problems or len(found) == len(expected) or layout == "bare", at
            if layout in ("zstd", "lz4", "bare"):
                assert set(found) <= set(expected), at
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", ["plain", "unchunked"])
def test_converting_a_changed_mcap_never_ends_in_a_traceback(layout, tmp_path, thadam, sweep):
    path = write_mcap(tmp_path / "a.mcap", MESSAGES, **LAYOUTS[layout])
    whole = path.read_bytes()
    rng = random.Random(2)
    changes = [(at, rng.randrange(1, 256)) for at in rng.sample(range(len(whole)), 150)]
    statuses = set()
    for at, bits in sweep(changes, 40):
        path.write_bytes(flipped(whole, at, bits))
        statuses.add(thadam("convert", path, "-o", tmp_path / f"out{at}")[0])
    assert statuses == {0, 3}


@pytest.mark.parametrize("offset", [0, 3, 30, 60], ids=["opcode", "length", "size", "data"])
def test_a_damaged_chunk_costs_only_its_own_messages(offset, tmp_path, thadam):
    path = write_mcap(tmp_path / "a.mcap", poses(100), chunk_size=2000)
    chunk, data = chunks(path)[2], bytearray(path.read_bytes())
    data[chunk.chunk_start_offset + offset] ^= 0x55
    path.write_bytes(data)
    status, _, errors = thadam("convert", path, "-o", tmp_path / "out")
    assert status == 3
    assert str(path) in errors
    kept = [
        m.time
        for m in poses(100)
        if not chunk.message_start_time <= m.time <= chunk.message_end_time
    ]
    assert column(stored(tmp_path / "out", "pose"), "_log_time") == kept
    assert thadam("convert", path, "-o", tmp_path / "out")[0] == 3


@pytest.mark.parametrize(
    ("claim", "words"), [(2**30, "cannot be decompressed"), (2**30 + 1, "limit of 1 GiB")]
)
def test_a_chunk_that_claims_a_huge_size_gets_no_memory(claim, words, tmp_path):
    path = write_mcap(tmp_path / "a.mcap", MESSAGES)
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, chunks(path)[0].chunk_start_offset + 25, claim)
    path.write_bytes(data)
    tracemalloc.start()
    (_, problems), peak = read(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words in problems[0]
    assert peak < 64 * 2**20


@pytest.mark.parametrize("name", ["run_{}.mcap", "{}_run_2026_01_02-03_04_05.mcap", "run_{}.bin"])
def test_splits_are_read_in_numeric_order_whatever_their_names(name, tmp_path):
    messages = poses(12)
    for number, one in enumerate(messages):
        write_mcap(tmp_path / "run" / name.format(number), [one])
    (tmp_path / "run" / "metadata.yaml").write_text("{ not: [yaml")
    assert read(tmp_path / "run") == ([m.data for m in messages], [])


def test_a_bad_split_and_a_missing_one_are_named(tmp_path):
    write_mcap(tmp_path / "b_0.mcap", MESSAGES[:3])
    (tmp_path / "b_1.mcap").write_bytes(bytes(5000))
    db3(tmp_path / "b_3.mcap", MESSAGES[3:])
    listed = ", ".join(f"b_{n}.mcap" for n in range(4))
    (tmp_path / "metadata.yaml").write_text(
        f"rosbag2_bagfile_information: {{relative_file_paths: [{listed}]}}"
    )
    found, problems = read(tmp_path)
    assert found == [m.data for m in MESSAGES]
    assert ["b_2.mcap" in problems[0], "b_1.mcap" in problems[1], len(problems)] == [True, True, 2]


def test_a_killed_recorders_journal_is_read_and_left_alone(tmp_path):
    db = write_db3(tmp_path / "open" / "a.db3", poses(50), journal="WAL")
    bag = shutil.copytree(tmp_path / "open", tmp_path / "killed")
    db.close()
    before = {path: path.read_bytes() for path in bag.iterdir()}
    assert read(bag) == ([m.data for m in poses(50)], [])
    assert {path: path.read_bytes() for path in bag.iterdir()} == before


def test_a_damaged_database_gives_the_rows_on_its_sound_pages(tmp_path):
    expected = [m.data for m in poses(1000)]
    path = db3(tmp_path / "a.db3", poses(1000))
    whole = path.read_bytes()
    path.write_bytes(whole[: 10 * 4096] + bytes(4096) + whole[11 * 4096 :])
    found, problems = read(path)
    assert 940 < len(found) < 1000
    assert found == [data for data in expected if data in set(found)]
    assert "damaged" in problems[0]
    path.write_bytes(whole[: len(whole) // 2])
    found, problems = read(path)
    assert len(found) > 400
    assert found == expected[: len(found)]
    assert problems


def test_a_compressed_file_that_was_cut_short(tmp_path):
    whole = write_mcap(tmp_path / "a.mcap", poses(5000), use_chunking=False).read_bytes()
    packed = zstandard.compress(whole)
    (tmp_path / "b.mcap.zstd").write_bytes(packed[: len(packed) * 3 // 4])
    found, problems = read(tmp_path / "b.mcap.zstd")
    assert 2000 < len(found) < 5000
    assert "cut short" in problems[0]


def test_a_compressed_bag_is_not_unpacked_or_converted_into_its_own_folder(tmp_path, thadam):
    bag = tmp_path / "bag"
    bag.mkdir()
    database = db3(tmp_path / "a.db3", MESSAGES)
    (bag / "a.db3.zstd").write_bytes(zstandard.compress(database.read_bytes()))
    (bag / "metadata.yaml").write_text(
        "rosbag2_bagfile_information: {relative_file_paths: [a.db3.zstd]}"
    )

    def times_changed():
        return {path: path.stat().st_mtime_ns for path in (bag, *bag.iterdir())}

    before = times_changed()
    assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 0
    assert len(stored(tmp_path / "out", "pose")) == len(MESSAGES)
    assert thadam("convert", bag, "-o", bag / "out")[0] == 2
    assert times_changed() == before


def test_what_is_not_a_bag_is_named(tmp_path, thadam):
    (tmp_path / "notes.txt").write_text("hello")
    for path, words in (
        (tmp_path / "gone", "does not exist"),
        (tmp_path / "notes.txt", "not a bag"),
        (tmp_path, "holds no bag"),
    ):
        status, _, errors = thadam("convert", path, "-o", tmp_path / "out")
        assert (status, words in errors) == (2, True)
    (tmp_path / "old.bag").write_bytes(b"#ROSRECORD V1.2\n")
    status, _, errors = thadam("convert", tmp_path / "old.bag", "-o", tmp_path / "out")
    assert (status, "ROS 1 bag of format 1.2" in errors) == (3, True)
