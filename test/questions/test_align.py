import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mcap.writer import Writer
from scipy.spatial.transform import Rotation, Slerp

import thadam_ros
from demo.messages import definition
from support import SECOND, T0
from support.bags import JOINTS, json_message, message, write_mcap
from support.pipelines import column, dataset, document, fields, plain, same, save, stored

IMU = "sensor_msgs/msg/Imu"
MS = 10**6


def jittery_times(rng, start, period, count):
    """Rows of header, publish and log times, each clock with its own jitter.

    They are multiples of a quarter of a millisecond, so that two topics have equal times and ties.
    """
    jitter = rng.integers(0, 8, (count, 3)) * MS // 4
    return (start + np.arange(count)[:, None] * period + jitter.cumsum(axis=1)).tolist()


def write_jittery_bag(path):
    """Joints at 50 Hz, and a tumbling IMU that starts later, has an outage and ends earlier."""
    rng = np.random.default_rng(3)
    records = []
    for stamp, published, logged in jittery_times(rng, T0, 20 * MS, 200):
        values = {"name": ["left", "right"], "position": rng.normal(size=2)}
        made = message("/joint_states", JOINTS, logged, header={"stamp": stamp}, **values)
        records.append((made, published))
    rotation = Rotation.identity()
    imu_times = jittery_times(rng, T0 + 100 * MS, 9 * MS, 400)
    del imu_times[150:180]
    for stamp, published, logged in imu_times:
        rotation *= Rotation.from_rotvec(rng.normal(scale=0.2, size=3))
        quaternion = rotation.as_quat() * rng.choice([-1, 1])  # Either sign is the same rotation.
        values = {
            "orientation": dict(zip("xyzw", quaternion, strict=True)),
            "angular_velocity": {"z": rng.normal()},
            "linear_acceleration": {"x": rng.normal()},
        }
        made = message("/imu/data", IMU, logged, header={"stamp": stamp}, **values)
        records.append((made, published))
    with path.open("wb") as stream:
        writer = Writer(stream)
        writer.start(profile="ros2")
        channels = {}
        for topic, kind in (("/joint_states", JOINTS), ("/imu/data", IMU)):
            schema = writer.register_schema(kind, "ros2msg", definition(kind).encode())
            channels[topic] = writer.register_channel(topic, "cdr", schema)
        for made, published in sorted(records, key=lambda record: record[0].time):
            writer.add_message(channels[made.topic], made.time, made.data, published)
        writer.finish()
    return path


@pytest.fixture(scope="module", params=["generated", "real"])
def converted(request, tmp_path_factory):
    """A data folder with the datasets `joint_states` and `imu_data`."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "real":
        bag = request.getfixturevalue("shared") / "bags/abitobot-jazzy"
    else:
        bag = write_jittery_bag(folder / "a.mcap")
    thadam_ros.convert(bag, folder / "out")
    return folder / "out"


def frame(data_dir, name, key):
    return pd.DataFrame(stored(data_dir, name)).sort_values(key, kind="stable")


@pytest.mark.parametrize("clock", ["header", "publish", "log"])
@pytest.mark.parametrize(
    ("method", "direction"), [("previous", "backward"), ("nearest", "nearest")]
)
@pytest.mark.parametrize("reach", [None, 3_000_000])
def test_a_bag_equals_pandas_merge_asof(clock, method, direction, reach, converted):
    key = f"_{clock}_time"
    joints = frame(converted, "joint_states", key)
    imu = frame(converted, "imu_data", key)
    expected = pd.merge_asof(
        joints[[key, "position"]], imu, on=key, direction=direction, tolerance=reach
    )
    rows = plain(
        thadam_ros.align(
            converted,
            "/joint_states",
            "/imu/data",
            clock=clock,
            method=method,
            tolerance=f"{reach}ns" if reach else "none",
        )
    )
    assert column(rows, "time") == expected[key].tolist()
    assert same(column(rows, "joint_states.position"), expected["position"].tolist())
    for name in ("orientation.w", "angular_velocity.z", "linear_acceleration.x"):
        np.testing.assert_array_equal(
            np.array(column(rows, f"imu_data.{name}"), float), expected[name]
        )


def test_linear_equals_scipy_slerp_and_numpy_interp(converted):
    imu = frame(converted, "imu_data", "_log_time")
    start = imu["_log_time"].iloc[0]
    known = (imu["_log_time"] - start).to_numpy()
    aligned = thadam_ros.align(
        converted, "joint_states", ["imu_data"], clock="log", method="linear", tolerance="none"
    )
    times = aligned["time"].cast(pa.int64()).to_numpy() - start
    inside = (times >= 0) & (times <= known[-1])
    assert aligned["imu_data._age"].is_valid().to_pylist() == inside.tolist()
    aligned, axes = aligned.filter(inside), [f"orientation.{axis}" for axis in "xyzw"]
    expected = Slerp(known, Rotation.from_quat(imu[axes].to_numpy().copy()))(times[inside])
    found = Rotation.from_quat(
        np.stack([aligned[f"imu_data.{name}"].to_numpy() for name in axes], axis=1)
    )
    assert (
        (found * expected.inv()).magnitude().max()
        < 1e-9
        < (expected[1:] * expected[:-1].inv()).magnitude().max()
    )
    np.testing.assert_allclose(
        aligned["imu_data.angular_velocity.z"],
        np.interp(times[inside], known, imu["angular_velocity.z"]),
        atol=1e-12,
    )


@pytest.fixture
def folder(tmp_path):
    """Makes datasets `a` and `b` from bags of (topic, seconds, value)."""

    def make(*bags, b=None):
        columns = fields(
            v="f64", name="list<str>", l="list<f32>", x="f64", y="f64", z="f64", w="f64"
        )
        robot = {"identity": {"robot": {"id": 100, "template": "{topic.1}"}}}
        datasets = [
            dataset(columns, "/+/a", "a", **robot),
            dataset(columns, "/+/b", "b", **(robot | (b or {}))),
        ]
        config = save(
            tmp_path / "p.yaml",
            document(
                datasets,
                [{"kind": "validate", "dataset": "b", "rules": [{"field": "v", "max": 100}]}],
            ),
        )
        for number, bag in enumerate(bags):
            messages = [
                json_message(t, T0 + int(s * SECOND), v if isinstance(v, dict) else {"v": v})
                for t, s, v in bag
            ]
            thadam_ros.convert(
                write_mcap(tmp_path / f"bag{number}.mcap", messages),
                tmp_path / "out",
                config=config,
            )
        return tmp_path / "out"

    return make


def test_rows_never_match_across_robots_or_recordings(folder):
    out = folder([("/r1/b", 0, 1), ("/r1/a", 2, 0), ("/r2/a", 2, 0)], [("/r1/a", 3, 0)])
    rows = plain(thadam_ros.align(out, "a", "b"))
    assert [(r["robot"], r["b.v"], r["b._age"]) for r in rows] == [
        ("r1", 1, 2),
        ("r2", None, None),
        ("r1", None, None),
    ]


def test_bad_rows_can_be_left_out_and_stale_ones_are_null(folder):
    out = folder([("/r/b", 0, 1), ("/r/b", 1, 999), ("/r/a", 2, 0)])
    options = [
        {},
        {"drop_bad": True},
        {"drop_bad": True, "tolerance": "2s"},
        {"drop_bad": True, "tolerance": "1999ms"},
    ]
    assert [thadam_ros.align(out, "a", "b", **o)["b.v"][0].as_py() for o in options] == [
        999,
        1,
        1,
        None,
    ]


def test_a_fixed_rate_blends_numbers_lists_and_rotations(folder, thadam, tmp_path):
    def state(v, names, z, w):
        return {"v": v, "name": names, "l": [v, -v], "x": 0, "y": 0, "z": z, "w": w}

    samples = [
        state(0, ["p", "q"], 0, 1),
        state(2, ["p", "q"], -0.6, -0.8),
        state(4, ["q", "p"], 0.6, 0.8),
    ]
    out = folder(
        [("/r/a", -0.2, 0), *(("/r/b", i, s) for i, s in enumerate(samples)), ("/r/a", 2.7, 0)]
    )
    status, _, errors = thadam(
        "align",
        out,
        "--on",
        "a",
        "--with",
        "b",
        "--rate",
        "2",
        "--method",
        "linear",
        "-o",
        tmp_path / "w.parquet",
    )
    assert (status, "event time" in errors) == (0, True)
    rows = plain(pq.read_table(tmp_path / "w.parquet"))
    assert column(rows, "time") == [T0 + i * SECOND // 2 for i in range(6)]
    assert column(rows, "b.v") == [0, 1, 2, 3, 4, None]
    assert column(rows, "b.l") == [[0, 0], [1, -1], [2, -2], [2, -2], [4, -4], None]
    assert same([rows[1]["b.z"], rows[1]["b.w"]], [0.1**0.5, 0.9**0.5], 1e-12)


def test_two_different_clocks_are_never_compared(folder, thadam, tmp_path):
    out = folder(
        [("/r/b", 0, 1), ("/r/a", 1, 0)], b={"time": {"field": "/v", "unit": "s", "domain": "sim"}}
    )
    command = ("align", out, "--on", "a", "--with", "b", "-o", tmp_path / "w.parquet")
    assert "aligning on log time" in thadam(*command)[2]
    for clock, words in (("event", "different clocks"), ("header", "has no header time")):
        status, _, errors = thadam(*command, "--clock", clock)
        assert (status, words in errors) == (2, True)
