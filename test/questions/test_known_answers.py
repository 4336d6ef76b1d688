"""Small outside recordings, each of which invites one wrong answer."""

import math

import numpy as np
import pytest
from PIL import Image
from pytest import approx

import thadam_ros
from support.flows import BASE, A, B, columns, exported


@pytest.fixture
def case(shared, recorded):
    return lambda name: recorded(shared / f"cases/answers/{name}.mcap")


def test_a_second_computer(case):
    found = exported(case("second-computer-5s-behind"), A, B)
    assert found["b"][found["a"].index(10)] == 10


def test_a_dead_topic(case):
    found = exported(case("dead-topic-is-not-held"), A, B, "mode=/mode.data")
    assert 9.9 < max(a for a, b in zip(found["a"], found["b"], strict=True) if b is not None) < 10.3
    assert found["mode"][-1] == 2


@pytest.mark.parametrize("tolerance", [None, "1s"])
def test_a_hole_in_tf(case, tolerance):
    found = exported(case("hole-in-tf"), A, BASE, tolerance=tolerance)
    pairs = list(zip(found["a"], found["b"], strict=True))
    assert {b for a, b in pairs if 5.1 < a < 54.9} == {None}
    assert all(b == approx(a) for a, b in pairs if a < 4.8 or 55.1 < a < 59.8)


def test_t_with_a_start(case):
    source = case("t-does-not-depend-on-start")
    whole, part = exported(source, A), exported(source, A, start="10s")
    assert (part["a"][0], part["t"]) == (10, whole["t"][-len(part["t"]) :])


def test_a_simulator_that_is_reset(case):
    source = case("simulator-reset")
    found = exported(source, A, B)
    assert found["b"] == found["a"]
    runs = columns(thadam_ros.lookup_transform(source, "odom", "base"))["_run"]
    assert runs == [1] * 99 + [2] * 99


def test_convert_with_a_start(shared, tmp_path):
    bag = shared / "cases/answers/convert-start-keeps-static-tf.mcap"
    thadam_ros.convert(bag, tmp_path / "out", start="10s")
    poses = thadam_ros.lookup_transform(tmp_path / "out", "odom", "camera")
    assert columns(poses)["error"] == [None] * 100


def test_a_static_transform_that_changes(case):
    poses = thadam_ros.lookup_transform(case("static-transform-republished"), "odom", "camera")
    assert {(row["t"] >= 30, row["translation.x"]) for row in poses.to_pylist()} == {
        (False, 1),
        (True, 2),
    }


def test_a_message_logged_at_zero(case):
    t = exported(case("one-message-logged-at-zero"), A, start="5s")["t"]
    assert (len(t), t[0]) == (150, 5)


def test_a_grid_of_30_hertz(case):
    assert exported(case("rate-30-does-not-drift"), A, rate=30)["a"] == list(range(300))


@pytest.mark.parametrize(
    ("name", "signal", "right"),
    [
        ("yaw-rate-across-the-wrap", "/imu.orientation.@yaw.@derivative", {None, 2}),
        ("imu-without-orientation", "/imu.orientation.@yaw", {None}),
        ("scan-minimum-skips-invalid-returns", "/scan.ranges.@min", {1.5}),
        ("bad-rows-are-not-used", "/pose.pose.orientation.@yaw", {None, 0}),
        ("joint-index-when-names-are-reordered", "/joint_states.position[0]", {1}),
        ("dynamic-joint-state-by-name", "/joints.interface_values.values[knee][position]", {2}),
    ],
)
def test_what_a_value_means(case, name, signal, right):
    assert {v and round(v, 6) for v in exported(case(name), f"v={signal}")["v"]} == right


def test_the_gps_origin(case):
    found = exported(case("two-antennas-share-an-origin"), "a=/left.@east", "b=/right.@east")
    assert math.dist(found["a"][-1:], found["b"][-1:]) == approx(1, abs=0.01)
    assert exported(case("first-fix-at-zero-zero"), "v=/fix.@east")["v"][:2] == [None, 0]


def test_two_edges(case, thadam):
    status, _, errors = thadam(
        "export", case("tf-column-is-one-edge"), "/tf.transform.translation.x"
    )
    assert (status, "{child_frame_id=" in errors) == (2, True)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("compressed-depth", [1000, 1001, 1002]),
        ("opencv-8uc3-is-bgr", [3, 2, 1]),
        ("image-with-step-zero", [1, 2, 3]),
    ],
)
def test_images(case, name, first, tmp_path):
    thadam_ros.extract(case(name), "/cam", tmp_path / "frames")
    assert np.asarray(Image.open(tmp_path / "frames/000000.png")).ravel()[:3].tolist() == first


def test_every_lookup_fails(case, thadam, tmp_path):
    question = ("odom", "base", "--on", "/pose", "-o", tmp_path / "x.tum")
    status, _, errors = thadam("tf", case("tum-counts-what-it-wrote"), *question)
    assert (status, "has no pose" in errors, (tmp_path / "x.tum").exists()) == (1, True, False)
