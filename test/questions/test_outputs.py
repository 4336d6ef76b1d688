"""Files for other tools, each opened by a reader that is not ours."""

import math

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
