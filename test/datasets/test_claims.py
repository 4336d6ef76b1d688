"""`good` and exit 0 are said of all ordinary data, and of nothing else."""

import json
import struct

import pytest
from mcap.writer import CompressionType
from rosbags.typesys import Stores, get_typestore

import thadam_ros
from demo.messages import build
from support import SECOND, T0, require_module
from support.bags import (
    JOINTS,
    POSE,
    TF,
    Message,
    db3,
    json_message,
    message,
    pose,
    write_mcap,
)
from support.folders import problems
from support.pipelines import (
    Outcome,
    column,
    dataset,
    document,
    fields,
    mistakes,
    parse,
    plain,
    stored,
)
from thadam_ros.datasets.fields import FieldReader
from thadam_ros.model.times import TimeFormat
from thadam_ros.transforms.sample import Sample


def rows_of(tmp_path, messages, **options):
    bag = write_mcap(tmp_path / "a.mcap", messages, **options)
    return plain(thadam_ros.read_bag(bag)[messages[0].topic])


def test_each_row_is_labelled_by_its_own_stamp(tmp_path):
    stamps = [T0, 12 * SECOND, T0 + 9 * 86_400 * SECOND, 0, T0]
    rows = rows_of(tmp_path, [pose(T0, stamp=stamp) for stamp in stamps])
    assert column(rows, "_time_domain") == ["utc", "sim", "unknown", "utc", "utc"]
    assert column(rows, "_quality_reason") == [None, None, None, "missing_time", None]


def test_a_simulation_may_begin_at_zero(tmp_path):
    rows = rows_of(tmp_path, [pose(time, stamp=time) for time in (0, SECOND)])
    assert [(r["_event_time"], r["_time_domain"], r["_quality_status"]) for r in rows] == [
        (0, "sim", "good"),
        (SECOND, "sim", "good"),
    ]


def test_a_stamp_with_a_second_of_nanoseconds_is_uncertain(tmp_path):
    stamps = [{"sec": T0 // SECOND, "nanosec": n} for n in (SECOND - 1, SECOND)]
    rows = rows_of(tmp_path, [pose(T0, stamp=stamp) for stamp in stamps])
    assert column(rows, "_quality_reason") == [None, "malformed_stamp"]
    assert column(rows, "_quality_status") == ["good", "uncertain"]


def test_a_static_transforms_stamp_is_never_flagged(tmp_path):
    def static(stamp):
        header = {"stamp": stamp, "frame_id": "base"}
        link = {"header": header, "child_frame_id": "lidar", "transform": {"rotation": {"w": 1}}}
        return message("/tf_static", TF, T0, transforms=[link])

    rows = rows_of(tmp_path, [static(T0), static(0), static({"sec": 1, "nanosec": 2 * SECOND})])
    assert column(rows, "_quality_status") == ["good"] * 3


def test_a_top_level_stamp_is_the_event_time(tmp_path):
    logs = [message("/rosout", "rcl_interfaces/msg/Log", T0, stamp=stamp) for stamp in (T0 - 9, 0)]
    rows = rows_of(tmp_path, logs)
    assert [(r["_event_time"], r["_quality_status"]) for r in rows] == [
        (T0 - 9, "good"),
        (T0, "good"),
    ]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_message_that_runs_into_zeros_is_not_kept(chunked, tmp_path, thadam):
    messages = [pose(T0 + i, 1.5) for i in range(3)]
    options = {"use_chunking": chunked, "enable_crcs": False, "compression": CompressionType.NONE}
    bag = write_mcap(tmp_path / "a.mcap", messages, **options)
    data = bag.read_bytes()
    cut = data.index(messages[2].data) + 24
    bag.write_bytes(data[:cut].ljust(len(data), b"\0"))
    assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 3
    assert column(stored(tmp_path / "out", "pose"), "pose.position.x") == [1.5, 1.5]


def test_a_topic_that_is_wholly_quarantined_is_a_problem(tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", [pose(T0), Message("/cut", POSE, T0, b"\0\1\0\0\1")])
    for _ in range(2):
        status, _, errors = thadam("convert", bag, "-o", tmp_path / "out")
        assert (status, "/cut is left out of cut: every message" in errors) == (3, True)
    assert len(problems(thadam, tmp_path / "out")) == 1
    topics = json.loads(thadam("inspect", bag, "--json")[1])["bags"][0]["topics"]
    assert [bool(topic["problem"]) for topic in topics] == [True, False]


def test_a_bag_that_names_no_distro_is_read_by_the_one_that_fits(tmp_path, no_workspace):
    kind = "visualization_msgs/msg/Marker"
    foxy = get_typestore(Stores.ROS2_FOXY)
    data = bytes(foxy.serialize_cdr(build(kind, {"text": "hello"}, foxy), kind))
    bag = db3(tmp_path / "a.db3", [Message("/marker", kind, T0, data)])
    assert thadam_ros.read_bag(bag)["/marker"]["text"].to_pylist() == ["hello"]


def test_a_topic_that_is_left_out_is_in_inspect_and_the_report(tmp_path, thadam, no_workspace):
    custom = Message("/arm", "control_msgs/msg/Absent", T0, b"\0\1\0\0\1")
    bag = db3(tmp_path / "a.db3", [pose(T0), custom])
    assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 3
    (problem,) = problems(thadam, tmp_path / "out")
    assert problem.startswith(f"{bag}: /arm ")
    assert f"thadam definitions {bag} --fetch" in problem
    thadam("report", tmp_path / "out", "-o", tmp_path / "r.html")
    assert "Looks good" not in (tmp_path / "r.html").read_text()

    (tmp_path / "control_msgs/msg").mkdir(parents=True)
    (tmp_path / "control_msgs/msg/Absent.msg").write_text("uint8 n")
    assert (
        thadam("convert", bag, "-o", tmp_path / "out", "--msg-dir", tmp_path / "control_msgs")[0]
        == 0
    )
    assert problems(thadam, tmp_path / "out") == []


def test_what_rclpy_leaves_unused_at_the_end_is_no_fault(tmp_path):
    require_module("rclpy")
    from rclpy.serialization import serialize_message
    from sensor_msgs.msg import JointState
    from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

    points = [JointTrajectoryPoint(positions=[1.0]) for _ in range(10)]
    sent = {
        JOINTS: JointState(name=["a"], position=[1.0]),
        "trajectory_msgs/msg/JointTrajectory": JointTrajectory(joint_names=["a"], points=points),
    }
    for kind, value in sent.items():
        data = serialize_message(value)
        messages = [Message("/t", kind, T0, data + extra) for extra in (b"", bytes(400))]
        assert column(rows_of(tmp_path, messages), "_quality_reason") == [None, "trailing_bytes"]


def test_joints_need_no_names_and_advice_for_nan_names_the_field(tmp_path, thadam):
    arrays = [{"position": [1, 2], "effort": [1, 2]}, {"position": [1, 2], "effort": [1]}]
    rows = rows_of(tmp_path, [message("/j", JOINTS, T0, **values) for values in arrays])
    assert column(rows, "_quality_status") == ["good", "bad"]
    bag = write_mcap(tmp_path / "b.mcap", [message("/j", JOINTS, T0, position=[float("nan")])])
    assert "add position to allow_nan" in thadam("convert", bag, "-o", tmp_path / "out")[2]


@pytest.mark.parametrize(
    "heading", ["MSG: fastdds/p/msg/In", "\nMSG:p/In", "MSG: p::msg::dds_::In_"]
)
def test_definitions_are_read_as_other_writers_lay_them_out(heading, tmp_path):
    schemas = {"p/msg/Out": ("ros2msg", f"p/msg/In inner\n{'=' * 80}\n{heading}\nint32 k\n")}
    sent = Message("/t", "p/msg/Out", T0, b"\0\1\0\0" + struct.pack("<i", 3))
    assert column(rows_of(tmp_path, [sent], schemas=schemas), "inner.k") == [3]


@pytest.mark.parametrize("zone", ["+0000", "+00", "Z", "+00:00"])
def test_an_offset_may_be_written_as_other_programs_do(zone):
    assert TimeFormat().parse(f"2026-05-28 20:26:40{zone}") == T0
    assert TimeFormat().parse("2026-05-28T21:56:40+0130") == T0


def test_decibels_are_a_unit_and_one_that_we_lack_is_not_called_invalid():
    parse(document(dataset(fields(v={"type": "f64", "unit": "dB"}))))
    message = mistakes(document(dataset(fields(v={"type": "f64", "unit": "[fth_i]"}))))
    assert "not among the UCUM units that are known here" in message


def test_a_tilde_is_a_home_folder_only_in_a_path(monkeypatch):
    monkeypatch.setenv("HOME", "/home/pilot")
    step = {"kind": "filter", "where": {"field": "v", "eq": "~/cmd"}}
    content = document(dataset(fields(v="str")), [step], pipeline={"data_dir": "~/data"})
    assert Outcome(content, [{"v": "~/cmd"}, {"v": "/home/pilot/cmd"}])["v"] == ["~/cmd"]
    assert str(parse(content).data_dir) == "/home/pilot/data"


def test_hundreds_of_alike_warnings_become_a_few_that_name_the_bag(tmp_path, thadam):
    bag = db3(tmp_path / "a.db3", [Message(f"/t{i}", f"p/msg/T{i}", T0, b"") for i in range(200)])
    lines = thadam("convert", bag, "-o", tmp_path / "out")[2].splitlines()
    assert (len(lines), "more like this are not shown" in lines[-1]) == (8, True)
    assert all(str(bag) in line for line in lines)


def test_a_number_too_large_for_any_type_costs_only_its_message():
    content = document(dataset([], time={"field": "/t", "unit": "s"}))
    huge = [b'{"t": 1.5, "x": 1e9999999999999999999}', b'{"t": 1e9999999999999999999}']
    result = Outcome(content, [{"t": 0.5}, *(json_message("/t", T0, text) for text in huge)])
    assert (result["_event_time"], result.rejects) == (
        [SECOND // 2, 3 * SECOND // 2],
        {2: "decode.invalid_time"},
    )


def test_a_message_that_makes_reading_or_a_step_raise_is_found_and_quarantined(monkeypatch):
    read, apply = FieldReader.read, Sample.apply

    def failing_read(self, view):
        assert {"v": 3} not in view.values
        return read(self, view)

    def failing_apply(self, rows, context):
        kept = apply(self, rows, context)  # Its state has moved on by the time that it raises.
        assert 6 not in rows["v"].to_pylist()
        return kept

    monkeypatch.setattr(FieldReader, "read", failing_read)
    monkeypatch.setattr(Sample, "apply", failing_apply)
    content = document(dataset(fields(v="i8")), [{"kind": "sample", "every_n": 2}])
    result = Outcome(content, [{"v": v} for v in range(10)])
    assert (result["v"], result.rejects) == (
        [0, 2, 5, 8],
        {3: "decode.failed", 6: "table.step_failed"},
    )
