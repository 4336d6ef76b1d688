"""Files for other tools, each opened by a reader that is not ours."""

import json
import math
import re

import geojson
import numpy as np
import pytest
from evo.tools.file_interface import read_tum_trajectory_file
from pypcd4 import PointCloud

import thadam_ros
from demo.circling_robot import link
from support import SECOND, T0
from support.bags import message, pose, write_mcap
from support.pipelines import plain, same
from support.sensors import cloud


@pytest.mark.parametrize("signal", ["/odom", "/odom.pose.pose", "tf[odom,base_link]"])
def test_evo_reads_a_trajectory(signal, errand, tmp_path):
    thadam_ros.export(errand.folder, signal, output=tmp_path / "a.tum")
    read = read_tum_trajectory_file(tmp_path / "a.tum")
    assert read.check()[0]
    assert (read.num_poses, read.timestamps[0]) == (601, T0 / SECOND)
    assert read.path_length == pytest.approx(0.6 * 29)


def test_a_trajectory_has_only_valid_poses_of_one_thing(tmp_path, thadam):
    bag = write_mcap(
        tmp_path / "a.mcap",
        [pose(T0 + i * SECOND, x, w) for i, (x, w) in enumerate([(1, 1), (math.nan, 1), (3, 0)])],
    )
    assert "1 pose; 2 rows had none" in thadam("export", bag, "/pose", "-o", tmp_path / "a.tum")[1]
    assert thadam("export", bag, "/pose", "--start", "1s", "-o", tmp_path / "b.tum")[0] == 1
    assert thadam("export", bag, "/pose.pose.position", "-o", tmp_path / "b.tum")[0] == 2
    assert not (tmp_path / "b.tum").exists()


def test_a_track_is_geojson_and_breaks_where_the_fix_is_lost(recorded, tmp_path):
    places = [
        (0, 0, 0),
        (48, 179.9, 5),
        (48.1, 179.95, 6),
        (48.2, -179.9, 7),
        (1, 1, 1),
        (49, 11, math.nan),
        (49.1, 11, math.nan),
    ]
    fixes = [
        message(
            "/fix",
            "sensor_msgs/msg/NavSatFix",
            T0 + i * SECOND,
            latitude=a,
            longitude=o,
            altitude=h,
            status={"status": -(i == 4)},
        )
        for i, (a, o, h) in enumerate(places)
    ]
    thadam_ros.export(recorded(fixes), "/fix", output=tmp_path / "a.geojson")
    track = geojson.loads((tmp_path / "a.geojson").read_text())
    assert track.is_valid
    assert [(own.geometry.type, own.geometry.coordinates) for own in track.features] == [
        ("LineString", [[179.9, 48, 5], [179.95, 48.1, 6]]),
        ("Point", [-179.9, 48.2, 7]),
        ("LineString", [[11, 49], [11, 49.1]]),
    ]


def test_a_scan_gives_a_point_for_each_valid_beam(recorded, tmp_path):
    beams = {"angle_min": 0.0, "angle_increment": math.pi / 2, "range_min": 0.1, "range_max": 9}
    scans = [
        message(
            "/scan",
            "sensor_msgs/msg/LaserScan",
            T0,
            ranges=[1, 0, 2, math.inf, 10],
            intensities=[5, 6, 7, 8, 9],
            **beams,
        ),
        message("/scan", "sensor_msgs/msg/LaserScan", T0 + SECOND, ranges=[math.nan, 3], **beams),
    ]
    source = recorded(scans)
    rows = [list(own.values())[3:] for own in plain(thadam_ros.extract(source, "/scan"))]
    assert same(rows, [[0, 1, 0, 0, 5], [0, -2, 0, 0, 7], [1, 0, 3, 0, None]], 1e-6)
    thadam_ros.extract(source, "/scan", tmp_path / "a.pcd")
    read = PointCloud.from_path(tmp_path / "a.pcd")
    assert read.fields == ("x", "y", "z", "intensity")
    np.testing.assert_allclose(
        read.numpy(), [[1, 0, 0, 5], [-2, 0, 0, 7], [0, 3, 0, math.nan]], atol=1e-6
    )


def test_a_cloud_keeps_its_fields_and_far_points_their_digits(tmp_path):
    points = np.array(
        [(1, 2, 3, 7, 0.5), (4, 5, 6, 65_535, 1.5)],
        [*((axis, "<f4") for axis in "xyz"), ("ring", "<u2"), ("time", "<f8")],
    )
    static = message(
        "/tf_static",
        "tf2_msgs/msg/TFMessage",
        T0,
        transforms=[link(0, "utm", "lidar", {"x": 500_000.001})],
    )
    bag = write_mcap(tmp_path / "a.mcap", [static, cloud(T0, points, "lidar")])
    thadam_ros.extract(bag, "/points", tmp_path / "own.pcd")
    assert PointCloud.from_path(tmp_path / "own.pcd").pc_data.tolist() == points.tolist()
    thadam_ros.extract(bag, "/points", tmp_path / "far.pcd", frame="utm")
    assert PointCloud.from_path(tmp_path / "far.pcd").pc_data["x"].tolist() == [
        500_001.001,
        500_004.001,
    ]


def test_a_track_breaks_at_an_outage_and_keeps_receivers_apart(recorded, tmp_path):
    def fix(seconds, frame, latitude):
        time = T0 + round(seconds * SECOND)
        header = {"stamp": time, "frame_id": frame}
        place = {"latitude": latitude, "longitude": 11}
        return message("/fix", "sensor_msgs/msg/NavSatFix", time, header=header, **place)

    fixes = [fix(t, "front", 48) for t in (*range(30), *range(300, 320))]
    fixes += [fix(t + 0.5, "rear", 49 if t else 95) for t in range(30)]
    source = recorded(sorted(fixes, key=lambda own: own.time))
    thadam_ros.export(source, "/fix", output=tmp_path / "a.geojson")
    lines = geojson.loads((tmp_path / "a.geojson").read_text()).features
    assert [
        (own.properties["header.frame_id"], len(own.geometry.coordinates)) for own in lines
    ] == [*(("front", 30), ("front", 20), ("rear", 29))]


def test_a_trajectory_does_not_mix_frames(recorded, tmp_path):
    source = recorded([pose(T0 + i * SECOND, frame="ab"[i % 2]) for i in range(30)])
    with pytest.raises(thadam_ros.UsageError, match=r"choose it with \{header\.frame_id"):
        thadam_ros.export(source, "/pose", output=tmp_path / "a.tum")


def test_points_in_several_frames_and_in_an_unknown_one(recorded, caplog):
    beams = {"range_min": 0.1, "range_max": 9, "ranges": [1]}
    scans = [
        message(
            "/scan", "sensor_msgs/msg/LaserScan", t, header={"stamp": t, "frame_id": own}, **beams
        )
        for t, own in ((T0 + SECOND, "laser"), (T0 + 2 * SECOND, ""))
    ]
    edges = [link(T0, "base", "laser", {"x": 1.0})]
    source = recorded(
        [message("/tf_static", "tf2_msgs/msg/TFMessage", T0, transforms=edges), *scans]
    )
    assert len(thadam_ros.extract(source, "/scan")) == 2
    assert "in several frames" in caplog.text
    assert len(thadam_ros.extract(source, "/scan", frame="laser")) == 1
    assert "1 message in '', which TF lacks" in caplog.text
    with pytest.raises(thadam_ros.ThadamError, match="which TF lacks"):
        thadam_ros.extract(source, "/scan", frame="laser", start="1500ms")


def test_a_plot_has_each_signals_own_samples_at_their_moments(recorded, tmp_path):
    """The fast topic's stamps are from a computer whose clock is 100 s behind."""
    slow = [pose(T0 + i * SECOND, topic="/slow") for i in range(4)]
    times = [T0 + i * SECOND // 10 for i in range(31)]
    fast = [pose(t, 9.0 * (i == 15), stamp=t - 100 * SECOND) for i, t in enumerate(times)]
    source = recorded(sorted([*slow, *fast], key=lambda own: own.time))
    signals = ["a=/slow.pose.position.x", "b=/pose.pose.position.x"]
    thadam_ros.export(source, signals, output=tmp_path / "a.html")
    data = re.search('"application/json">(.*?)</script>', (tmp_path / "a.html").read_text())
    (line,) = json.loads(data[1])["panels"][1]["rows"]
    assert line["x"][line["y"].index(9)] == pytest.approx(1.5, abs=0.001)
