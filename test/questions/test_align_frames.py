"""`align` never mixes frames, and judges each recording's clocks alone."""

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import TF, message, pose, write_mcap
from support.pipelines import column, plain


def converted(tmp_path, messages, name="a"):
    thadam_ros.convert(write_mcap(tmp_path / f"{name}.mcap", messages), tmp_path / "out")
    return tmp_path / "out"


def transform(time, child, x):
    place = {"translation": {"x": x}, "rotation": {"w": 1}}
    link = {
        "header": {"stamp": time, "frame_id": "map"},
        "child_frame_id": child,
        "transform": place,
    }
    return message("/tf", TF, time, transforms=[link])


def test_linear_takes_tf_with_one_frame_and_refuses_more(tmp_path):
    out = converted(
        tmp_path, [transform(T0, "a", 0), pose(T0, stamp=T0 + 1), transform(T0 + 2, "a", 4)]
    )
    wide = thadam_ros.align(out, "pose", "tf", method="linear")
    assert wide["tf.transform.translation.x"].to_pylist() == [2]
    converted(tmp_path, [transform(T0 + 5, "a", 0), transform(T0 + 7, "b", 99)], "b")
    with pytest.raises(thadam_ros.UsageError, match="would blend"):
        thadam_ros.align(out, "pose", "tf", method="linear")


def test_linear_gives_nothing_between_poses_in_different_frames(tmp_path):
    others = [pose(T0 + 2 * i, 10 * i, frame=frame, topic="/b") for i, frame in enumerate("aab")]
    out = converted(tmp_path, [*others, pose(T0 + 1), pose(T0 + 2), pose(T0 + 3)])
    wide = thadam_ros.align(out, "pose", "b", method="linear")
    assert wide["b.pose.position.x"].to_pylist() == [5, 10, None]


def test_adding_a_bag_changes_nothing_for_another(tmp_path):
    def both(stamp):
        return [pose(T0, topic=topic, stamp=stamp) for topic in ("/a", "/b")]

    out = converted(tmp_path, both(T0 - SECOND))
    before = plain(thadam_ros.align(out, "a", "b"))
    converted(tmp_path, both(5 * SECOND), "b")
    after = plain(thadam_ros.align(out, "a", "b"))
    assert (after[:1], column(after, "time")) == (before, [T0 - SECOND, 5 * SECOND])
