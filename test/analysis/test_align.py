import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.transform import Rotation, Slerp

import thadam_ros
from support import SECOND, T0
from support.bags import json_message, write_mcap
from support.pipelines import column, dataset, document, fields, plain, same, save, stored


@pytest.fixture
def real(shared, tmp_path):
    thadam_ros.convert(shared / "bags/abitobot-jazzy", tmp_path)
    return [pd.DataFrame(stored(tmp_path, name)) for name in ("joint_states", "imu_data")]


@pytest.mark.parametrize("clock", ["header", "publish", "log"])
@pytest.mark.parametrize(
    ("method", "direction"), [("previous", "backward"), ("nearest", "nearest")]
)
@pytest.mark.parametrize("reach", [None, 3_000_000])
def test_a_real_bag_equals_pandas_merge_asof(clock, method, direction, reach, real, tmp_path):
    key = f"_{clock}_time"
    joints, imu = (frame.sort_values(key, kind="stable") for frame in real)
    expected = pd.merge_asof(
        joints[[key, "position"]], imu, on=key, direction=direction, tolerance=reach
    )
    rows = plain(
        thadam_ros.align(
            tmp_path,
            "/joint_states",
            "/imu/data",
            clock=clock,
            method=method,
            tolerance=reach and f"{reach}ns",
        )
    )
    assert column(rows, "time") == expected[key].tolist()
    assert same(column(rows, "joint_states.position"), expected["position"].tolist())
    for name in ("orientation.w", "angular_velocity.z", "linear_acceleration.x"):
        np.testing.assert_array_equal(
            np.array(column(rows, f"imu_data.{name}"), float), expected[name]
        )


def test_linear_equals_scipy_slerp_and_numpy_interp(real, tmp_path):
    imu = real[1].sort_values("_log_time")
    start = imu["_log_time"].iloc[0]
    known = (imu["_log_time"] - start).to_numpy()
    aligned = thadam_ros.align(tmp_path, "joint_states", ["imu_data"], clock="log", method="linear")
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
