"""A question decodes only the values that it needs of a bag, and its answer does not show that."""

import random

import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import JOINTS, message, write_mcap
from thadam_ros.conversion import runner
from thadam_ros.datasets.fields import FieldReader
from thadam_ros.join import sorting

TICK = SECOND // 10
TICKS = 120
CLOCKS = {
    "plain": lambda tick: (T0 + tick * TICK,) * 2,
    "set back": lambda tick: (T0 + tick % 70 * TICK,) * 2,
    "set forward": lambda tick: (T0 + tick * TICK + 200_000 * SECOND * (tick >= 30),) * 2,
    "simulator reset": lambda tick: (T0 + tick * TICK, SECOND + tick % 45 * TICK),
}
"""The log time and the stamp of each tick."""
SIGNALS = [
    ["/odom.twist.twist.linear.x"],
    ["/odom.twist.twist.linear.@norm", "/odom.pose.covariance.@max"],
    ["/odom.twist.twist.linear.y.@delta"],
    ["/scan.ranges.@min"],
    ["/scan.ranges[2]"],
    ["/scan.intensities[*]"],
    ["/imu.angular_velocity.z"],
    ["/imu.angular_velocity_covariance"],
    ["/joints.position[knee]"],
    ["/scan.ranges.@max", "/imu.angular_velocity.z:linear", "/joints.effort[hip]"],
    ["/odom.twist.twist.linear.x - /imu.angular_velocity.z"],
    ["/odom"],
]
QUERIES = [
    'SELECT "twist.twist.linear.x", _quality_status, _event_id, _position FROM odom',
    'select RANGES, range_max, _position from "scan" where range_min > 0;',
    "SELECT * FROM imu",
    "SELECT COLUMNS('vel.*z'), _position FROM imu",
    "SELECT #14, _position FROM imu",
    "SELECT to_json(scan)::JSON -> 'ranges', _position FROM scan",
    "SELECT to_json(s)::JSON -> 'ranges', _position FROM scan s",
    "FROM joints",
    "SELECT a, _position FROM (FROM scan) AS t(l, p, h, e, s, f, a)",
]


def robot(rng, clock):
    def numbers(count):
        return [rng.uniform(0, 10) for _ in range(count)]

    for tick in range(TICKS):
        time, stamp = CLOCKS[clock](tick)
        header = {"stamp": stamp, "frame_id": "base"}
        twist = {"twist": {"linear": dict(zip("xyz", numbers(3), strict=True))}}
        pose = {"pose": {"orientation": {"w": rng.choice([1, 1, 2])}}, "covariance": numbers(36)}
        yield message("/odom", "nav_msgs/msg/Odometry", time, header=header, pose=pose, twist=twist)
        turn = {
            "angular_velocity": {"z": rng.random()},
            "angular_velocity_covariance": [rng.choice([-1, 0, 1]), *[0] * 8],
        }
        yield message("/imu", "sensor_msgs/msg/Imu", time, header=header, **turn)
        beams = {"ranges": numbers(rng.randint(1, 5)), "intensities": numbers(tick // 30)}
        limits = {"range_min": 1, "range_max": 9}
        yield message("/scan", "sensor_msgs/msg/LaserScan", time, header=header, **beams, **limits)
        names = rng.sample(["hip", "knee"], rng.randint(1, 2))
        joints = {"name": names, "position": numbers(len(names)), "effort": numbers(len(names))}
        yield message("/joints", JOINTS, time, header=header, **joints)


def some_selection(rng):
    """Its keywords, and the first and the last second that they take. No message is at either."""
    first, last = sorted(rng.randrange(TICKS + 10) / 10 + 0.05 for _ in range(2))
    length = (TICKS - 1) / 10
    return rng.choice(
        [
            ({"start": f"{first:.2f}s", "end": f"{last:.2f}s"}, first, last),
            ({"start": f"{first:.2f}s"}, first, length + 1),
            ({"end": f"{last:.2f}s"}, -1, last),
            ({"last": f"{first:.2f}s"}, length - first, length + 1),
        ]
    )


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(runner, "BATCH_BYTES", 8000)


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_selection_of_a_bag_is_the_whole_answer_of_its_folder_filtered(clock, tmp_path):
    rng = random.Random(clock)
    bag = write_mcap(tmp_path / "a.mcap", robot(rng, clock), chunk_size=4000)
    folder = tmp_path / "out"
    thadam_ros.convert(bag, folder)
    for signals in SIGNALS:
        selection, first, last = some_selection(rng)
        options = {"drop_bad": rng.random() < 0.3}
        whole = thadam_ros.export(folder, signals, **options).to_pylist()
        part = thadam_ros.export(bag, signals, **options, **selection).to_pylist()
        assert whole
        assert part == [row for row in whole if first < row["t"] < last], (signals, selection)

    for query in QUERIES:
        selection, first, last = some_selection(rng)
        whole = thadam_ros.sql(folder, query).sort_by("_position").to_pylist()
        part = thadam_ros.sql(bag, query, **selection).sort_by("_position").to_pylist()
        assert len(whole) == TICKS
        assert thadam_ros.sql(bag, query).sort_by("_position").to_pylist() == whole, query
        assert part == [row for tick, row in enumerate(whole) if first < tick / 10 < last], query


@pytest.fixture
def decoded(monkeypatch):
    """How many values of each field have been decoded."""
    counts = {}
    read = FieldReader.read

    def counting(reader, view):
        counts[reader.column.name] = counts.get(reader.column.name, 0) + len(view)
        return read(reader, view)

    monkeypatch.setattr(FieldReader, "read", counting)
    return counts


@pytest.mark.parametrize(
    "ask",
    [
        lambda bag, **selection: thadam_ros.export(bag, "/scan.ranges.@min", **selection),
        lambda bag, **selection: thadam_ros.sql(bag, "SELECT ranges FROM scan", **selection),
    ],
    ids=["export", "sql"],
)
def test_other_columns_and_other_times_are_not_decoded(ask, decoded, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", robot(random.Random(1), "plain"), chunk_size=4000)
    assert len(ask(bag, start="5s", end="6s")) == 11
    assert 11 <= decoded["ranges"] < 30
    assert "intensities" not in decoded


def test_a_reset_before_a_selection_numbers_its_run(tmp_path):
    """This is why the stamps outside a selection are read too."""
    messages = robot(random.Random(1), "simulator reset")
    bag = write_mcap(tmp_path / "a.mcap", messages, chunk_size=4000)
    answer = thadam_ros.export(bag, "/scan.ranges.@max", start="10s", end="11s")
    assert answer["_run"].to_pylist() == [3] * 11


def test_the_images_of_a_selection_are_whole(tmp_path):
    def image(tick):
        header = {"stamp": T0 + tick * TICK}
        fields = {"header": header, "format": "png", "data": [tick] * 3000}
        return message("/cam", "sensor_msgs/msg/CompressedImage", T0 + tick * TICK, **fields)

    bag = write_mcap(tmp_path / "a.mcap", map(image, range(40)), chunk_size=4000)
    thadam_ros.extract(bag, "/cam", output=tmp_path / "frames", start="2s", end="2.2s")
    files = pq.read_table(tmp_path / "frames/index.parquet")["file"].to_pylist()
    pictures = [(tmp_path / "frames" / name).read_bytes() for name in files]
    assert pictures == [bytes([tick]) * 3000 for tick in (20, 21, 22)]


def test_rows_are_sorted_alike_in_memory_and_on_disk(tmp_path, monkeypatch):
    bag = write_mcap(tmp_path / "a.mcap", robot(random.Random(1), "simulator reset"))
    signals = ["/scan.ranges.@max", "/imu.angular_velocity.z"]

    def answers():
        return (
            thadam_ros.export(bag, signals),
            thadam_ros.export(bag, signals, summary=True),
            thadam_ros.find(bag, "/joints.position > 5"),
        )

    in_memory = answers()
    monkeypatch.setattr(sorting, "_FEW_BYTES", 100)
    assert answers() == in_memory
    assert all(in_memory)
