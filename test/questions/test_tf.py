"""TF lookups against a real tf2, and the rules in which ours is ROS 2's and Debian's is not."""

import json
import subprocess
from collections import Counter

import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

import thadam_ros
from demo.circling_robot import link, recording
from demo.messages import STORE
from support import ROOT, SECOND, T0
from support.bags import TF, message, write_mcap
from support.pipelines import column, plain
from support.sensors import cloud
from thadam_ros.signals.shapes import POSE_COLUMNS

DEBIAN_PYTHON = "/usr/bin/python3"
BEGIN = 10 * SECOND
"""Debian's tf2 interpolates on stamps as floats, which at today's date are 200 ns apart."""


@pytest.fixture(scope="module")
def tf2():
    probe = ["/usr/bin/env", "-i", DEBIAN_PYTHON, "-c", "import tf2_py, rospy, geometry_msgs.msg"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip(
            "Debian's python3-tf2, python3-rospy and python3-geometry-msgs are not installed"
        )

    def ask(transforms, lookups):
        request = json.dumps({"transforms": transforms, "lookups": lookups})
        command = [DEBIAN_PYTHON, ROOT / "test/support/real_tf2.py"]
        return json.loads(
            subprocess.run(
                command, input=request, env={}, text=True, capture_output=True, check=True
            ).stdout
        )

    return ask


def compare(tf2, source, transforms, pairs, times):
    """Returns how many lookups had each outcome."""
    expected = iter(tf2(transforms, [(*pair, time) for pair in pairs for time in times]))
    outcomes = Counter()
    for pair in pairs:
        for row in plain(thadam_ros.lookup_transform(source, *pair, times)):
            theirs = next(expected)
            outcomes[row["error"]] += 1
            if isinstance(theirs, str):
                assert row["error"] == theirs, (pair, row)
                continue
            ours = np.array([row[name] for name in POSE_COLUMNS], float)
            ours[3:] *= np.sign(ours[3:] @ theirs[3:])
            assert np.abs(ours - theirs).max() < 1e-9, (pair, row)
    assert outcomes.total() == len(pairs) * len(times)
    return outcomes


def random_tree(rng):
    """Frames only ever hang below lower numbers, so there is no loop. 0 and 1 are roots."""
    transforms = []
    for child in range(2, 10):
        is_static = rng.random() < 0.25
        first, last = rng.integers(0, 200), rng.integers(800, 1000)
        ticks = (
            [first]
            if is_static
            else np.unique(rng.integers(first, last, rng.choice([1, 8, 60, 60])))
        )
        parent = int(rng.integers(0, child))
        for tick in ticks:
            if rng.random() < 0.05:
                parent = int(rng.integers(0, child))
            pose = [*rng.normal(size=3) * 5, *Rotation.random(random_state=rng).as_quat()]
            transforms.append(
                [BEGIN + int(tick) * 10**7, f"f{parent}", f"f{child}", pose, bool(is_static)]
            )
    return [transforms[i] for i in rng.permutation(len(transforms))]


def transform_message(time, transform):
    stamp, parent, child, pose, is_static = transform
    made = link(stamp, parent, child, dict(zip("xyz", pose[:3], strict=True)))
    made["transform"]["rotation"] = dict(zip("xyzw", pose[3:], strict=True))
    return message("/tf_static" if is_static else "/tf", TF, time, transforms=[made])


def write_transforms(path, transforms):
    return write_mcap(path, [transform_message(T0 + i, own) for i, own in enumerate(transforms)])


def test_points_are_moved_as_tf2_moves_them(tf2, tmp_path, caplog):
    """Each cloud is logged well after its stamp. The first is from before TF began."""
    rng = np.random.default_rng(1)

    def any_pose():
        return [*rng.normal(size=3) * 5, *Rotation.random(random_state=rng).as_quat()]

    moving = [[BEGIN + i * SECOND // 10, "map", "base", any_pose(), False] for i in range(50)]
    transforms = [[BEGIN, "base", side, any_pose(), True] for side in ("left", "right")] + moving
    names = ["x", "y", "z", "normal_x", "normal_y", "normal_z"]
    stamps = [BEGIN - SECOND // 2, *(BEGIN + np.sort(rng.integers(0, 4 * SECOND, 9))).tolist()]
    clouds = rng.normal(size=(10, 20, 6)).astype("f4")
    frames = ["left", "right"] * 5
    messages = [transform_message(max(own[0], BEGIN), own) for own in transforms] + [
        cloud(stamp + SECOND // 3, own.view([(name, "f4") for name in names])[:, 0], frame, stamp)
        for stamp, own, frame in zip(stamps, clouds, frames, strict=True)
    ]
    bag = write_mcap(tmp_path / "a.mcap", sorted(messages, key=lambda own: own.time))
    moved = thadam_ros.extract(bag, "/points", frame="map")
    failed, *theirs = tf2(transforms, [("map", *pair) for pair in zip(frames, stamps, strict=True)])
    expected = [
        np.hstack([turn.apply(own[:, :3]) + pose[:3], turn.apply(own[:, 3:])])
        for own, pose in zip(clouds[1:].astype(float), theirs, strict=True)
        if (turn := Rotation.from_quat(pose[3:])) is not None
    ]
    ours = np.column_stack([moved[name].to_numpy() for name in names])
    np.testing.assert_allclose(ours, np.vstack(expected), atol=1e-6)
    assert f"1 lookup failed with {failed}" in caplog.text


def test_random_trees_equal_tf2(tf2, tmp_path, sweep):
    outcomes = Counter()
    for seed in sweep(range(25), 5):
        rng = np.random.default_rng(seed)
        transforms = random_tree(rng)
        thadam_ros.convert(
            write_transforms(tmp_path / f"{seed}.mcap", transforms), tmp_path / str(seed)
        )
        frames = sorted({name for _, *names, _, _ in transforms for name in names})
        pairs = [tuple(map(str, rng.choice(frames, 2))) for _ in range(12)]
        times = [
            *(BEGIN + rng.integers(-SECOND, 11 * SECOND, 100)).tolist(),
            *(t[0] for t in transforms[:60]),
        ]
        outcomes += compare(tf2, tmp_path / str(seed), transforms, pairs, times)
    assert min(outcomes[kind] for kind in (None, "extrapolation", "not_connected")) > 100


def test_a_real_bag_equals_tf2(tf2, shared, tmp_path):
    bag = shared / "bags/turtlebot3-gazebo"
    transforms = []
    with AnyReader([bag], default_typestore=STORE) as reader:
        wanted = [one for one in reader.connections if one.topic in ("/tf", "/tf_static")]
        for connection, _, data in reader.messages(wanted):
            for made in reader.deserialize(data, TF).transforms:
                shift, turn = made.transform.translation, made.transform.rotation
                stamp = made.header.stamp.sec * SECOND + made.header.stamp.nanosec
                pose = [shift.x, shift.y, shift.z, turn.x, turn.y, turn.z, turn.w]
                transforms.append(
                    [
                        stamp,
                        made.header.frame_id,
                        made.child_frame_id,
                        pose,
                        connection.topic == "/tf_static",
                    ]
                )
    stamps = [stamp for stamp, *_, is_static in transforms if not is_static]
    times = [
        *np.linspace(min(stamps) - SECOND, max(stamps) + SECOND, 400).astype(int).tolist(),
        *stamps[::20],
    ]
    pairs = [
        ("odom", "base_scan"),
        ("wheel_left_link", "odom"),
        ("wheel_left_link", "wheel_right_link"),
        ("imu_link", "base_scan"),
    ]
    outcomes = compare(tf2, bag, transforms, pairs, [time for time in times if time > 0])
    assert min(outcomes[None], outcomes["extrapolation"]) > 10


def moving(stamp, x, parent="a", child="b", rotation=(0, 0, 0, 1)):
    return [stamp, parent, child, [x, 0, 0, *rotation], False]


def test_repeats_time_zero_slashes_gaps_and_invalid_transforms(tmp_path, caplog):
    invalid = [
        moving(5, 9, parent=""),
        moving(5, 9, parent="b"),
        moving(5, np.nan),
        moving(5, 9, rotation=(0, 0, 0, 1.01)),
    ]
    transforms = [moving(0, 9), moving(0, 0), moving(10, 1, "/a", "/b"), moving(110, 2), *invalid]
    bag = write_transforms(tmp_path / "a.mcap", transforms)
    rows = plain(
        thadam_ros.lookup_transform(bag, "a", "/b", [0, 5, 10, 60, 110, 111], max_gap="50ns")
    )
    assert column(rows, "translation.x") == [0, 0.5, 1, None, 2, None]
    assert column(rows, "error") == [None, None, None, "gap", None, "extrapolation"]
    assert "4 invalid transforms" in caplog.text


def test_a_loop_and_an_unknown_frame_are_errors(tmp_path, thadam):
    transforms = [moving(1, 0), moving(1, 0, "b", "a"), moving(1, 0, "world", "other")]
    bag = write_transforms(tmp_path / "a.mcap", transforms)
    assert "has a loop" in thadam("tf", bag, "world", "b")[2]
    status, _, errors = thadam("tf", bag, "wrold", "b")
    assert (status, "did you mean 'world'" in errors) == (2, True)


def test_a_namespace_a_rate_and_a_static_transform_from_before_the_start(tmp_path):
    messages = [message("/r1/tf_static", TF, T0, transforms=[link(0, "b", "c", {"y": 1})])]
    messages += [
        message(
            "/r1/tf", TF, T0 + i * SECOND, transforms=[link(T0 + i * SECOND, "a", "b", {"x": i})]
        )
        for i in range(4)
    ]
    bag = write_mcap(tmp_path / "a.mcap", messages)
    rows = plain(thadam_ros.lookup_transform(bag, "a", "c", rate=2, namespace="r1", start="2s"))
    assert [(r["t"], r["translation.x"], r["translation.y"]) for r in rows] == [
        (2, 2, 1),
        (2.5, 2.5, 1),
        (3, 3, 1),
    ]


def test_evo_reads_the_trajectory(tmp_path, thadam, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # evo writes its settings there.
    from evo.tools.file_interface import read_tum_trajectory_file

    bag = write_mcap(tmp_path / "a.mcap", recording(T0, speed=0.5))
    assert thadam("tf", bag, "odom", "base_link", "-o", tmp_path / "a.tum")[0] == 0
    trajectory = read_tum_trajectory_file(tmp_path / "a.tum")
    assert (trajectory.num_poses, trajectory.check()[0]) == (201, True)
    assert trajectory.path_length == pytest.approx(10, abs=1e-3)
