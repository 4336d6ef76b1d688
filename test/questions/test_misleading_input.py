"""Recordings that invite a wrong answer get the right one, or a warning."""

import json

import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import JOINTS, message, pose, poses, write_mcap

X = "/pose.pose.position.x"


@pytest.mark.parametrize("portable", [[], ["--portable"]])
@pytest.mark.parametrize(
    ("kind", "names", "values"),
    [
        (JOINTS, "name", "position"),
        ("sensor_msgs/msg/MultiDOFJointState", "joint_names", "twist"),
    ],
)
def test_linear_never_blends_one_joint_with_another(
    kind, names, values, portable, tmp_path, thadam
):
    def state(second, **joints):
        own = [v if kind == JOINTS else {"linear": {"x": v}} for v in joints.values()]
        time = T0 + second * SECOND
        return message("/j", kind, time, header={"stamp": time}, **{names: [*joints], values: own})

    states = [state(0, arm=1.0, grip=9.0), state(1, grip=9.0, arm=1.0), state(2, grip=7.0, arm=3.0)]
    thadam("convert", write_mcap(tmp_path / "a.mcap", states), "-o", tmp_path / "out", *portable)
    signal = "v=/j.position" if kind == JOINTS else "v=/j.twist.linear.x"
    table = thadam_ros.export(tmp_path / "out", signal, rate=2, method="linear")
    assert table["v"].to_pylist() == [[1, 9], [1, 9], [9, 1], [8, 2], [7, 3]]


def test_quaternions_in_lists_turn_as_single_ones_do(tmp_path):
    turns = [[{"w": 1.0}, {"w": 1.0}], [{"w": -1.0}, {"w": 0.0, "z": 1.0}], [{"w": 1.0}]]
    messages = [
        message("/p", "geometry_msgs/msg/PoseArray", T0 + i * SECOND, poses=listed)
        for i, listed in enumerate([{"orientation": q} for q in own] for own in turns)
    ]
    bag = write_mcap(tmp_path / "a.mcap", messages)
    rows = thadam_ros.export(bag, "q=/p.poses.orientation", rate=2, method="linear").to_pylist()
    assert rows[1]["q.w"] == pytest.approx([1, 0.5**0.5])
    assert rows[1]["q.z"] == pytest.approx([0, 0.5**0.5])
    assert (rows[3]["q.w"], rows[3]["q.z"]) == ([-1, 0], [0, 1])


def test_samples_with_no_stamp_are_counted(tmp_path, thadam):
    commands = [pose(T0 + i * SECOND, topic="/cmd", stamp=None if i < 4 else 0) for i in range(6)]
    bag = write_mcap(tmp_path / "a.mcap", [*poses(6, step=SECOND), *commands])
    question = ("export", bag, X, "/cmd.pose.position.x")
    assert "cmd has 2 sample(s) with no time" in thadam(*question)[2]
    assert "warning" not in thadam(*question, "--clock", "log")[2]


def test_sql_refuses_one_of_a_topics_types_and_says_how_to_ask_for_each(tmp_path, thadam):
    write_mcap(tmp_path / "in/a.mcap", [message("/v", "std_msgs/msg/Int32", T0, data=1)])
    write_mcap(
        tmp_path / "in/b.mcap", [message("/v", "std_msgs/msg/Float64", T0 + SECOND, data=2.0)]
    )
    status, _, errors = thadam("sql", tmp_path / "in", "FROM v")
    assert (status, "parquet.v for the one and v_Float64 for the rest" in errors) == (2, True)
    both = "SELECT data FROM parquet.v UNION ALL SELECT data FROM v_Float64 ORDER BY 1"
    assert thadam("sql", tmp_path / "in", both)[1:] == ("data\n1\n2\n", "")


def test_every_column_of_a_query_is_written(tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", [pose(T0 + 123)])
    query = """SELECT 1 AS a, 2 AS a, INTERVAL 5 MILLISECONDS AS wait, {t: t, l: [t]} AS pair,
        map([t], [1]) AS counts, array_value(t) AS fixed
        FROM (SELECT make_timestamp_ns(1780000000000000123) AS t FROM pose)"""
    for name in ("o.jsonl", "o.csv", "o.parquet"):
        assert thadam("sql", bag, query, "-o", tmp_path / name)[0] == 0
    time = "2026-05-28T20:26:40.000000123Z"
    row = json.loads((tmp_path / "o.jsonl").read_text())
    assert list(row.values()) == [
        1,
        2,
        0.005,
        {"t": time, "l": [time]},
        [{"key": time, "value": 1}],
        [time],
    ]
    assert pq.read_table(tmp_path / "o.parquet").column_names == list(row)
    assert (tmp_path / "o.csv").read_text().count(time) == 4
