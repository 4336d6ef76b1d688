"""`find` and its bags, summaries, comparisons, and several sources at once."""

import gc
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from rosbags.highlevel import AnyReader

import thadam_ros
from demo import errand_robot
from demo.circling_robot import heading, link
from support import SECOND, T0
from support.bags import db3, json_message, message, pose, poses, write_mcap
from support.pipelines import dataset, document, fields, plain, same, save
from thadam_ros.model.errors import UsageError

DIAGNOSTICS = "diagnostic_msgs/msg/DiagnosticArray"
NEAR = "/odom.twist.twist.linear.@norm > 0.3 and /scan.ranges.@min < 0.4"


def spans(source, condition, **options):
    rows = plain(thadam_ros.find(source, condition, **options))
    return [(own["t"], own["duration"], *filter(None, [own["series"]])) for own in rows]


def flags(pattern):
    return [
        json_message("/f", T0 + i * SECOND, {"on": own == "#"}) for i, own in enumerate(pattern)
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(1, 1), (3, 2), (8, 3)]),
        ({"hold": "2s"}, [(3, 2), (8, 3)]),
        ({"merge": "1s"}, [(1, 4), (8, 3)]),
        ({"merge": "1s", "hold": "4s"}, [(1, 4)]),
        ({"start": "4s", "end": "9s"}, [(4, 1), (8, 1)]),
        ({"start": "2s", "hold": "3s", "end": "10s"}, [(8, 2)]),
    ],
)
def test_spans_are_merged_then_held_then_selected(options, expected, recorded):
    assert spans(recorded(flags(".#.##...####")), "/f.on", **options) == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("/diagnostics.level >= ERROR and /odom.twist.twist.linear.x > 0.5", [(12, 4, "motor")]),
        ('/diagnostics{name="motor"}.level > /diagnostics{name="lidar"}.level', [(12, 4)]),
        (
            f"{errand_robot.GOALS}.status_list.status == STATUS_ABORTED",
            [(15, 15, "a1" * 16), (25, 5, "a2" * 16)],
        ),
        ("/rosout.level >= ERROR", [(15, 0, "planner"), (25, 0, "planner")]),
        (
            '/rosout.msg:2s == "No valid path" and /diagnostics{name="motor"}.level > OK',
            [(15, 1, "planner")],
        ),
        ("/scan.ranges < 0.4", [(5.6, 0.9, "2"), (15.6, 0.9, "2")]),
        ("/rosout.@age > 11", [(13, 2)]),
        ("(/cmd_vel.linear.x - tf[odom,base_link].translation.x).@abs < 0.1", [(1.65, 0.4)]),
    ],
)
def test_each_series_has_its_own_spans(condition, expected, errand):
    assert spans(errand.bag, condition) == spans(errand.folder, condition) == expected


def test_an_element_that_leaves_its_list_ends_and_namesakes_are_told_apart(recorded):
    lists = [
        json_message("/l", T0 + i * SECOND, {"v": own})
        for i, own in enumerate([[1, 9], [9], [], [9]])
    ]
    statuses = [{"name": "motor", "hardware_id": side, "level": 2} for side in ("left", "right")]
    source = recorded(
        [
            message("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray", T0, status=statuses),
            *lists,
        ]
    )
    assert spans(source, "/l.v > 5") == [(0, 1, "1"), (1, 1, "0"), (3, 0, "0")]
    assert spans(source, "/diagnostics.level > 1") == [
        (0, 3, "motor (left)"),
        (0, 3, "motor (right)"),
    ]
    with pytest.raises(UsageError, match="a series for each status"):
        spans(source, "/l.v > 5 and /diagnostics.level > 1")


def test_messages_that_share_a_time_are_each_judged(recorded):
    same_time = [json_message("/f", T0 + SECOND, {"on": own}) for own in (True, False, True, False)]
    assert spans(recorded([*flags("."), *same_time]), "/f.on") == [(1, 0), (1, 0)]


def test_sensors_that_take_turns_are_not_mixed(recorded):
    source = recorded([pose(T0 + i * SECOND, i % 2, frame=f"sonar{i % 2}") for i in range(40)])
    with pytest.raises(UsageError, match="a series for each header"):
        spans(source, "/pose.pose.position.x > 0.5")
    assert spans(source, '/pose{header.frame_id="sonar1"}.pose.position.x > 0.5') == [(1, 38)]


def read_by_rosbags(path):
    with AnyReader([path]) as reader:
        found = [(own.topic, time, bytes(data)) for own, time, data in reader.messages()]
        assert all(reader.deserialize(data, own.msgtype) for own, _, data in reader.messages())
    return found


@pytest.mark.parametrize("write", [write_mcap, db3])
@pytest.mark.parametrize("topics", [None, ["/scan", "/rosout"]])
def test_a_cut_bag_has_just_its_windows_messages(write, topics, tmp_path):
    messages = list(errand_robot.recording(T0, 0.6))
    bag = write(tmp_path / ("a.db3" if write is db3 else "a.mcap"), messages)
    found = plain(
        thadam_ros.find(bag, NEAR, cut=tmp_path / "cut", before="1s", after=2, topics=topics)
    )
    assert sorted(str(path) for path in (tmp_path / "cut").iterdir()) == [
        own["bag"] for own in found
    ]
    assert len(found) == 2
    for span in found:
        start, end = span["start"] - SECOND, span["end"] + 2 * SECOND
        inside = [
            own
            for own in messages
            if start <= own.time <= end and own.topic in (topics or [own.topic])
        ]
        expected = [
            ("/tf_static", start, messages[0].data),
            *((own.topic, own.time, own.data) for own in inside),
        ]
        assert read_by_rosbags(tmp_path / span["bag"]) == expected


def test_a_cut_keeps_to_its_run_and_to_a_new_folder(tmp_path):
    first, second = poses(1000), [pose(own.time, 1000.0 + i) for i, own in enumerate(poses(1000))]
    bag = write_mcap(tmp_path / "a.mcap", [*first, *second])
    condition = "/pose.pose.position.x >= 1100 and /pose.pose.position.x < 1200"
    (span,) = plain(thadam_ros.find(bag, condition, cut=tmp_path / "cut", before="5s"))
    assert [own[2] for own in read_by_rosbags(tmp_path / span["bag"])] == [
        own.data for own in second[:201]
    ]
    with pytest.raises(UsageError, match="is not written over"):
        thadam_ros.find(bag, condition, cut=tmp_path / "cut")
    thadam_ros.convert(bag, tmp_path / "out")
    bag.unlink()
    with pytest.raises(UsageError, match="not at hand"):
        thadam_ros.find(tmp_path / "out", condition, cut=tmp_path / "other")


def test_a_summary_equals_pandas_on_each_signals_own_samples(tmp_path):
    rng = random.Random(1)
    expected = []
    for number, count in enumerate((70_000, 3, 1)):
        values = [
            rng.choice([None, 1e9 + rng.gauss(0, 1), 1e9 + rng.random()]) for _ in range(count - 1)
        ] + [1e9]
        start = T0 + number * 1000 * SECOND
        messages = [
            json_message("/v", start + i * 10**6, {"x": own}) for i, own in enumerate(values)
        ]
        write_mcap(tmp_path / f"bags/run{number}.mcap", [pose(start), *messages])
        own = pd.Series(values).dropna()
        rms = np.sqrt((own**2).mean())
        std = own.std() if len(own) > 1 else None
        expected.append(
            [len(own), own.min(), own.max(), own.mean(), std, rms, *own.quantile([0.5, 0.95, 0.99])]
        )
    write_mcap(tmp_path / "bags/run3.mcap", [pose(T0 + 5000 * SECOND)])
    rows = plain(
        thadam_ros.export(tmp_path / "bags", ["/pose.pose.position.x", "/v.x"], summary=True)
    )
    ours = [list(own.values())[2:] for own in rows if own["signal"] == "/v.x"]
    for one, other in zip(ours, [*expected, [0, *[None] * 8]], strict=True):
        assert same(one.pop(4), other.pop(4), 1e-6) and same(one, other, 1e-14)
    assert [own["count"] for own in rows if own["signal"] != "/v.x"] == [1] * 4


def test_compare_says_what_changed(tmp_path, thadam):
    def run(start, step, lag, silent, extra):
        times = range(start, start + 30 * SECOND, SECOND // 50)
        moving = [
            pose(time, i / 100, stamp=time - lag)
            for i, time in enumerate(times)
            if not 500 < i < 500 + silent
        ]
        return sorted(
            [*moving, *poses(30 * SECOND // step, step, start, topic="/beat"), *extra],
            key=lambda own: own.time,
        )

    later = T0 + 100 * SECOND
    old = [pose(T0, topic="/gone"), message("/cmd", "geometry_msgs/msg/Twist", T0)]
    new = [
        pose(later, topic="/came"),
        message("/cmd", "geometry_msgs/msg/TwistStamped", later, header={"stamp": later}),
    ]
    a = write_mcap(tmp_path / "a.mcap", run(T0, SECOND // 20, 10**6, 0, old))
    b = write_mcap(tmp_path / "b.mcap", run(later, SECOND // 10, 10**8, 50, new))
    status, printed, _ = thadam(
        "compare", a, b, "x=/pose.pose.position.x", "/gone.pose.position.x", "--json"
    )
    found = json.loads(printed)
    assert status == 0
    assert {own["topic"]: own["changes"] for own in found["topics"]} == {
        "/beat": ["rate"],
        "/came": ["new"],
        "/cmd": ["type"],
        "/gone": ["gone"],
        "/pose": ["longest_gap", "latency_median", "latency_p99"],
    }
    assert same(
        [found["topics"][-1]["b"][key] for key in ("longest_gap", "latency_p99")], [1, 0.1], 0.01
    )
    assert ([own["code"] for own in found["findings"]["new"]], found["findings"]["gone"]) == (
        ["gap"],
        [],
    )
    assert [(own["a"]["count"], own["b"] and own["b"]["count"]) for own in found["signals"]] == [
        (1500, 1451),
        (1, None),
    ]
    assert thadam_ros.compare(b, a)["findings"]["gone"] == found["findings"]["new"]

    thadam_ros.convert([a, b], out := tmp_path / "out")
    assert "No topic has changed" in thadam("compare", a, out, "--recording", "a")[1]
    assert thadam("compare", out, out)[0] == thadam("compare", a, b, "/nothing.x")[0] == 2
    a.unlink()
    changes = thadam_ros.compare(out, out, recording=["a", "b"])["topics"]
    assert [own["changes"] for own in changes if own["topic"] == "/cmd"] == [["fields"]]


def test_several_sources_are_read_as_one(tmp_path, thadam, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        write_mcap(tmp_path / f"runs/r{number}.mcap", poses(10, start=T0 + number * 100 * SECOND))
    thadam_ros.convert("runs/r2.mcap", "runs/tables")
    (tmp_path / "runs/r2.mcap").unlink()
    (tmp_path / "runs/notes.txt").write_text("a note")
    (tmp_path / "pose").mkdir()
    given = [*sorted(str(path) for path in tmp_path.glob("runs/*")), "runs/r0.mcap"]
    assert thadam("export", *given, "pose", "/pose.pose.position.x.@abs")[1].count("\n") == 31
    assert thadam("find", *given, "--hold", "1ms", "/pose.pose.position.x > 5")[1].count("\n") == 4
    assert thadam("sql", *given, "SELECT count(*) AS n FROM pose")[1] == "n\n30\n"
    assert "pose.position.x" in thadam("sql", *given)[1]
    assert "in 3 recordings" in thadam("check", *given)[1]
    assert thadam("report", *given, "-o", "r.html")[0] == 0
    assert (tmp_path / "r.html").read_text().count('href="#recording-') == 3
    assert "put it in quotes" in thadam("find", *given, "/pose.pose.position.x", "==", "5")[2]
    assert thadam("check", "runs/r0.mcap", "runs/r9.mcap")[0] == 2


def test_no_rows_wait_for_the_garbage_collector(errand):
    """The program seldom collects, so rows in a cycle would pile up with the recording's length."""
    power = "(/battery.voltage * /battery.current).@integral"
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        thadam_ros.find(errand.bag, f"{NEAR} or {power} > 5")
        thadam_ros.export(errand.bag, [power, NEAR])
        gc.collect()
        assert not [own for own in gc.garbage if isinstance(own, pa.RecordBatch) and len(own)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_frames_age_grows_once_any_edge_above_it_has_died(recorded, thadam):
    def edge(tenths, parent, child):
        time = T0 + tenths * SECOND // 10
        transforms = [link(time, parent, child, {"x": 1.0})]
        return message("/tf", "tf2_msgs/msg/TFMessage", time, transforms=transforms)

    asked = T0 + 15 * SECOND
    edges = [edge(n, "odom", "base") for n in range(201)]
    edges += [edge(n, "map", "odom") for n in range(0, 101, 10)]
    source = recorded(sorted([*edges, pose(asked, stamp=asked)], key=lambda own: own.time))
    assert spans(source, "tf[map,base].@age > 2") == [(12, 8)]
    status, printed, _ = thadam("export", source, "tf[map,base].@age", "--on", "/pose")
    assert (status, printed.strip().rpartition(",")[2]) == (0, "5")


def test_a_heading_near_its_wrap_has_a_mean_near_it(recorded):
    def summary(*degrees):
        turned = [
            message(
                "/q", "geometry_msgs/msg/Quaternion", T0 + i * SECOND, **heading(np.radians(own))
            )
            for i, own in enumerate(degrees)
        ]
        (row,) = plain(thadam_ros.export(recorded(turned), "/q.@yaw.@degrees", summary=True))
        return [round(row[name]) for name in ("min", "mean", "max")]

    assert summary(179, -179, -177) == [179, 181, 183]
    assert summary(-1, 1, 3) == [-1, 1, 3]
    assert summary(-170, -60, 60, 170) == [-170, 0, 170]


def test_compare_sees_a_late_start_a_second_fault_and_a_longer_one(tmp_path):
    def run(name, start, late, faulty, nans):
        moving = [
            pose(start + i * SECOND // 50, np.nan if 1000 <= i < 1000 + nans else i / 100)
            for i in range(late * 50, 1500)
        ]
        statuses = [{"name": own, "level": 2} for own in faulty]
        reports = [
            message("/diagnostics", DIAGNOSTICS, start + i * SECOND, status=statuses)
            for i in range(30)
        ]
        return write_mcap(tmp_path / name, sorted([*moving, *reports], key=lambda own: own.time))

    found = thadam_ros.compare(
        run("a.mcap", T0, 0, ["motor"], 1),
        run("b.mcap", T0 + 99 * SECOND, 15, ["motor", "lidar"], 400),
    )
    assert [own["changes"] for own in found["topics"]] == [[], ["coverage"]]
    assert ['"lidar"' in own["message"] for own in found["findings"]["new"]] == [True]
    assert [own["code"] for own in found["findings"]["longer"]] == ["bad_rows", "not_finite"]


def test_tables_of_several_folders_keep_their_kinds_of_column(errand, tmp_path):
    later = write_mcap(tmp_path / "b.mcap", errand_robot.recording(T0 + 100 * SECOND, 0.6))
    sources = [errand.folder, later]
    assert spans(sources, NEAR) == spans(errand.bag, NEAR) * 2


def test_a_missing_source_and_a_missing_signal_are_named(errand, thadam):
    missing = errand.bag.with_name("b.mcap")
    assert "b.mcap does not exist" in thadam("export", errand.bag, missing, "/odom")[2]
    assert "is a source too" in thadam("export", errand.bag, errand.folder)[2]
    assert "a third recording" in thadam("compare", errand.bag, errand.bag, errand.folder)[2]
    assert "no part of any recording" in thadam("find", errand.bag, NEAR, "--start", "1h")[2]


def test_tables_of_several_folders_keep_their_identity_levels(tmp_path):
    robot = {"identity": {"robot": {"id": 100, "template": "{topic.1}"}}}
    config = save(tmp_path / "p.yaml", document(dataset(fields(x="f64"), "/+/v", id="v", **robot)))
    for day in range(2):
        start = T0 + day * 100 * SECOND
        sent = [json_message(f"/r{n}/v", start + n * SECOND, {"x": 9.0 * n}) for n in (0, 1)]
        bag = write_mcap(tmp_path / f"{day}.mcap", sent)
        thadam_ros.convert(bag, tmp_path / f"out/{day}", config=config)
    assert spans(tmp_path / "out", "v.x > 5") == [(1, 0, "r1")] * 2
