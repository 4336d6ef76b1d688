"""A ROS 1 bag answers as its conversion to ROS 2 does."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from mcap.reader import make_reader

import thadam_ros
from support import SECOND, T0, teleop
from support.bags import POSE, STRING, TF, message, poses, write_mcap
from support.faults import FAULTS, robot_messages
from support.incidents import incidents
from support.pipelines import dataset, document, fields, plain, same, save
from support.ros1 import as_ros1, ros1_message, write_ros1

LOG = "rosgraph_msgs/msg/Log"


def converted(bag, folder):
    program = Path(sys.executable).with_name("rosbags-convert")
    subprocess.run([program, "--src", bag, "--dst", folder], check=True, capture_output=True)
    return folder


def answers(source, signals, frames):
    def rows(table):
        return plain(table.drop_columns([n for n in ("_recording",) if n in table.schema.names]))

    findings = [
        (own.code, own.severity, own.topic, own.message, own.start)
        for own in thadam_ros.check(source)
    ]
    tf = (
        [thadam_ros.tf_tree(source), thadam_ros.lookup_transform(source, *frames)] if frames else []
    )
    return findings, *map(rows, (thadam_ros.export(source, signals), *tf))


def faulty_robot():
    times = dict.fromkeys(set(FAULTS) - {"tf_two_parents"}, 20)
    messages = list(as_ros1(robot_messages(**times)))
    messages += [
        ros1_message("/rosout", LOG, T0 + level * SECOND, level=level, name=f"n{level}", msg="m")
        for level in (1, 2, 4, 8, 16)
    ]
    older = (
        own._replace(type="tf/msg/tfMessage") if own.topic == "/tf" else own for own in messages
    )
    return sorted(older, key=lambda own: own.time)


@pytest.mark.parametrize("order", ["by time", "by topic", "chunks shuffled"])
def test_export_tf_and_check_agree_with_the_conversion(order, tmp_path):
    messages = faulty_robot()
    if order == "by topic":
        messages.sort(key=lambda own: own.topic)
    if order == "chunks shuffled":
        chunks = [messages[at : at + 400] for at in range(0, len(messages), 400)]
        messages = [own for chunk in random.Random(1).sample(chunks, len(chunks)) for own in chunk]
    bag = write_ros1(
        tmp_path / "a.bag", messages, "lz4", latched=["/tf_static", "/robot_description"]
    )
    signals = [
        "/joint_states.position[elbow]",
        "/odom.pose.pose.position.x",
        "/fix.@east",
        "/rosout.level",
    ]
    ours, theirs = (
        answers(own, signals, ("map", "lidar")) for own in (bag, converted(bag, tmp_path / "b"))
    )
    assert ours[0] == theirs[0]
    assert (same(ours, theirs), min(map(len, ours)) > 2) == (True, True)
    logged = [re.sub(" message.*", "", own[3]) for own in ours[0] if own[0] == "log_error"]
    assert logged == ["n8 logs 1 ERROR", "n16 logs 1 FATAL"]


@pytest.mark.parametrize(
    ("name", "signals", "frames"),
    [
        ("turtles-bz2", ["/turtle1/pose.x", "/turtle2/cmd_vel.linear.x"], ("turtle1", "turtle2")),
        ("twist-and-log", ["/turtle1/cmd_vel.linear.x", "/rosout.level.@label"], None),
        ("unsorted-chunks", ["foo.data"], None),
    ],
)
def test_real_bags_agree_with_their_conversions(name, signals, frames, shared, tmp_path):
    bag = shared / f"other-formats/{name}.bag"
    ours, theirs = (answers(own, signals, frames) for own in (bag, converted(bag, tmp_path / "b")))
    assert (same(ours, theirs), len(ours[1]) > 2) == (True, True)


def test_a_simulators_clock_and_its_reset(tmp_path):
    messages = []
    for tick in range(400):
        time, shown = T0 + tick * SECOND // 10, (tick % 200 + 1) * SECOND // 5
        messages.append(ros1_message("/clock", "rosgraph_msgs/msg/Clock", time, clock=shown))
        messages.append(ros1_message("/pose", POSE, time + 1, header={"stamp": shown, "seq": 7}))
    bag = write_ros1(tmp_path / "a.bag", messages)
    ours, theirs = (
        plain(thadam_ros.export(own, ["/pose.pose.position.x"], clock="sim"))
        for own in (bag, converted(bag, tmp_path / "b"))
    )
    assert (ours, {own["_run"] for own in ours}) == (theirs, {1, 2})


def test_a_cut_and_an_incident_hold_ros1_messages_and_the_latched_ones(tmp_path, thadam):
    def mount(child):
        link = {
            "header": {"frame_id": "base"},
            "child_frame_id": child,
            "transform": {"rotation": {"w": 1}},
        }
        return ros1_message(f"/tf_static#{child}", TF, T0, transforms=[link])

    latched = [mount("lidar"), mount("camera"), ros1_message("/map", STRING, T0, data="m")]
    moves = list(as_ros1(poses(60, SECOND)))
    bag = write_ros1(tmp_path / "a.bag", [*latched, *moves], latched=[own.topic for own in latched])
    condition = "/pose.pose.position.x >= 58"
    assert thadam("find", bag, condition, "--cut", tmp_path / "cuts")[0] == 0
    table = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")
    trigger = {"id": "far", "when": condition, "before": "0s", "after": "1s", "topics": ["#"]}
    config = save(tmp_path / "p.yaml", document([table], triggers=[trigger]))
    assert thadam("run", config, "--bag", bag, "--data-dir", tmp_path / "out")[0] == 0

    for folder in (next((tmp_path / "cuts").iterdir()), incidents(tmp_path / "out")[0]["bag"]):
        (path,) = folder.rglob("*.mcap")
        with path.open("rb") as stream:
            reader = make_reader(stream)
            found = [(s.encoding, c.message_encoding, m.data) for s, c, m in reader.iter_messages()]
            assert reader.get_header().profile == "ros1"
        assert sorted(found) == sorted(
            ("ros1msg", "ros1", own.data) for own in (*latched, *moves[58:])
        )
        assert sorted(thadam_ros.tf_tree(folder)["child"].to_pylist()) == ["camera", "lidar"]
        assert thadam_ros.export(folder, ["x=/pose.pose.position.x"])["x"].to_pylist() == [58, 59]


def test_ros1_and_ros2_recordings_share_their_tables(tmp_path):
    write_ros1(tmp_path / "in/a.bag", as_ros1(poses(3)))
    write_mcap(tmp_path / "in/a.mcap", poses(2, start=T0 + 100 * SECOND))
    thadam_ros.convert(tmp_path / "in", tmp_path / "out")
    query = 'SELECT count(*), count("header.seq") FROM pose'
    assert [own[0].as_py() for own in thadam_ros.sql(tmp_path / "out", query).columns] == [5, 3]


def test_a_training_set_and_its_images(tmp_path):
    messages = teleop.robot()
    bag = write_ros1(tmp_path / "a.bag", as_ros1(messages))
    thadam_ros.lerobot(bag, teleop.CONFIG, tmp_path / "set")
    teleop.Dataset(tmp_path / "set").assert_episode(1, messages, teleop.frame_times(4, 7))
    thadam_ros.extract(bag, "/front", output=tmp_path / "images")
    assert len(list(tmp_path.glob("images/*.jpg"))) == sum(
        own.topic == "/front" for own in messages
    )


def test_one_question_serves_a_bag_its_conversion_and_a_ros2_bag(tmp_path):
    status = [{"name": "motor", "level": 2}]
    modern = [
        message("/info", "sensor_msgs/msg/CameraInfo", T0, k=[1.0 + n for n in range(9)]),
        message("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray", T0, status=status),
    ]
    old = write_ros1(
        tmp_path / "old.bag", (own._replace(time=T0 + 9 * SECOND) for own in as_ros1(modern))
    )
    new = write_mcap(tmp_path / "new.mcap", modern)
    for source in (old, new, converted(old, tmp_path / "converted")):
        table = thadam_ros.export(source, ["a=/info.k[4]", "b=/info.K[4]"])
        assert (table["a"].to_pylist(), table["b"].to_pylist()) == ([5], [5])
    assert len(thadam_ros.find([old, new], "/diagnostics.level >= ERROR")) == 2
    assert "sensor_msgs/CameraInfo" not in str(thadam_ros.compare(old, new))
