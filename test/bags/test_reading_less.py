"""What readers pass over changes no row. Small and checksummed messages, read whole, say so."""

import random
import struct

import pytest
from mcap.reader import make_reader
from mcap.writer import CompressionType

import thadam_ros
from support import SECOND, T0
from support.bags import db3, message, pose, write_mcap
from support.pipelines import dataset, document, fields, plain, save, stored
from thadam_ros.bags import compression, frames, sqlite_reader
from thadam_ros.bags.bag import Bag
from thadam_ros.bags.recordings import find_bags
from thadam_ros.bags.split import PARTIAL_FROM, Part

IMAGE = "sensor_msgs/msg/Image"
CLOUD = "sensor_msgs/msg/PointCloud2"
PLAIN = {"compression": CompressionType.NONE, "enable_crcs": False, "chunk_size": 700_000}


def messages():
    rng = random.Random(1)
    found = []
    for number in range(24):
        time = T0 + number * SECOND
        data = list(rng.randbytes(PARTIAL_FROM + number if number % 6 else 10))
        # The last images are large because of their text, which must then be read after all.
        encoding = "x" * 70_000 if number > 20 else "rgb8"
        header = {"stamp": time, "frame_id": f"f{number}"}
        image = message(
            "/image", IMAGE, time, number % 2, header=header, encoding=encoding, data=data
        )
        found += [
            pose(time, number),
            image._replace(data=image.data[:-20]) if number == 7 else image,
            message("/cloud", CLOUD, time + 1, header=header, data=data, is_dense=number % 3 == 0),
        ]
    return found


@pytest.fixture(scope="module")
def bags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    own = messages()
    return {
        "whole": write_mcap(folder / "whole.mcap", own, **PLAIN | {"enable_crcs": True}),
        "mcap": write_mcap(folder / "plain.mcap", own, **PLAIN),
        "db3": db3(folder / "plain.db3", own),
    }


def tables(bag, out, **options):
    thadam_ros.convert(bag, out, **options)
    differing = ("_recording", "_position", "_event_id", "_publish_time")
    return {
        str(folder.relative_to(out)): [
            {name: value for name, value in row.items() if name not in differing}
            for row in stored(folder, "", "")
        ]
        for folder in {path.parents[1] for path in out.glob("**/ingest_date=*/*")}
    }


@pytest.mark.parametrize("storage", ["mcap", "db3"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"with_blobs": True},
        {"topics": "/pose"},
        {"exclude": "/image", "start": "5s", "end": "9s"},
    ],
    ids=str,
)
def test_rows_and_rejects_are_those_of_reading_everything(storage, options, bags, tmp_path):
    expected = tables(bags["whole"], tmp_path / "whole", **options)
    assert tables(bags[storage], tmp_path / "less", **options) == expected
    assert len(expected["parquet/pose"]) == (5 if "start" in options else 24)
    if not options:
        assert len(expected["quarantine/parquet/image"][0]["raw"]) == 65_536


@pytest.mark.parametrize("storage", ["mcap", "db3"])
def test_a_field_in_the_middle_of_the_array_is_read(storage, bags, tmp_path):
    middle = fields(byte={"type": "u8", "from": "/data/100000"})
    config = save(tmp_path / "p.yaml", document(dataset(middle, "/cloud", decode="ros2")))
    expected = tables(bags["whole"], tmp_path / "whole", config=config)
    assert tables(bags[storage], tmp_path / "less", config=config) == expected
    assert len({row["byte"] for row in expected["parquet/d"]}) > 10


def test_the_middles_really_are_passed_over(bags, monkeypatch):
    hollows, parts = [], []
    read_around, read = frames.read_around, sqlite_reader.BlobReader.read
    monkeypatch.setattr(
        "thadam_ros.bags.mcap_reader.read_around",
        lambda *arguments: hollows.extend(arguments[2]) or read_around(*arguments),
    )
    monkeypatch.setattr(
        sqlite_reader.BlobReader,
        "read",
        lambda *arguments: parts.append(arguments[2]) or read(*arguments),
    )
    thadam_ros.read_bag(bags["whole"], "/cloud")
    assert not hollows
    thadam_ros.read_bag(bags["mcap"], "/cloud")
    thadam_ros.read_bag(bags["db3"], "/cloud")
    assert (len(hollows) >= 36, parts) == (True, [Part.ENDS] * 20)


def test_chunks_are_skipped_by_time_only_if_their_head_and_index_agree(tmp_path, monkeypatch):
    poses = [pose(T0 + number * SECOND, number) for number in range(600)]
    bag = write_mcap(tmp_path / "a.mcap", poses, chunk_size=1000)
    inflated = []
    into = compression.Inflater.into
    monkeypatch.setattr(compression.Inflater, "into", lambda *own: inflated.append(1) or into(*own))

    def read(**span):
        inflated.clear()
        return [row["pose.position.x"] for row in plain(thadam_ros.read_bag(bag, **span)["/pose"])]

    read()
    all_chunks = len(inflated)
    assert read(start="300s", end="310s") == list(range(300, 311))
    assert len(inflated) < all_chunks - 50
    data = bag.read_bytes()
    for number in range(
        300, 311
    ):  # The first time that each appears is in a chunk's head, if at all.
        time = (T0 + number * SECOND).to_bytes(8, "little")
        bag.write_bytes(data.replace(time, (T0 + 599 * SECOND).to_bytes(8, "little"), 1))
        assert read(start="300s", end="310s") == list(range(300, 311))


def test_an_end_alone_keeps_the_messages_logged_before_1970(tmp_path, thadam):
    times = [-5, -1, 0, 3, 9]
    bag = db3(tmp_path / "a.db3", [pose(time, stamp=T0) for time in times], distro="humble")
    assert thadam("convert", bag, "-o", tmp_path / "out", "--end", "5")[0] == 0
    assert sorted(row["_log_time"] for row in stored(tmp_path / "out", "pose")) == times[:-1]


def test_one_huge_chunk_comes_in_batches_of_the_size_asked_for(tmp_path):
    poses = [pose(T0 + number, number) for number in range(1000)]
    with Bag(find_bags(write_mcap(tmp_path / "a.mcap", poses, chunk_size=2**30))[0]) as bag:
        batches = list(bag.batches(batch_bytes=10_000))
    assert max(batch.size.sum() for batch in batches) < 10_000
    assert [own.payload for batch in batches for own in batch.messages()] == [p.data for p in poses]


@pytest.mark.parametrize("has_crc", [True, False])
def test_an_index_that_disagrees_with_the_summary_hides_no_message(has_crc, tmp_path):
    own = [pose(T0 + n, n, topic="/rare" if n % 100 == 50 else "/pose") for n in range(300)]
    bag = write_mcap(tmp_path / "a.mcap", own, chunk_size=1000, enable_crcs=has_crc)
    with bag.open("rb") as stream:
        indexes = make_reader(stream).get_summary().chunk_indexes
    offset = next(i.message_index_offsets[2] for i in indexes if 2 in i.message_index_offsets)
    entry = struct.pack("<HQ", 2, offset)
    data = bag.read_bytes()
    assert data.count(entry) == 1
    bag.write_bytes(data.replace(entry, struct.pack("<HQ", 1, offset)))
    rows = thadam_ros.read_bag(bag, "/rare")["/rare"]
    assert rows["pose.position.x"].to_pylist() == [50, 150, 250]
