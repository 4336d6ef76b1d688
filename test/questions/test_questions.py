"""Selection, the writers, SQL, export, extract and remove."""

import csv
import io
import json
import math
import sqlite3
import struct
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

import thadam_ros
from demo.circling_robot import heading, jpeg, recording
from demo.messages import write_bag
from support import SECOND, T0
from support.bags import (
    JOINTS,
    STRING,
    Message,
    db3,
    json_message,
    message,
    pose,
    poses,
    write_mcap,
)
from support.pipelines import (
    assert_files_listed,
    column,
    dataset,
    document,
    fields,
    plain,
    same,
    save,
    stored,
)
from thadam_ros.join import join
from thadam_ros.join.database import keeps_nanoseconds
from thadam_ros.questions.plot import Line

X = "/pose.pose.position.x"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    write_bag(folder / "monday.mcap", recording(T0, speed=0.5))
    write_bag(folder / "tuesday.mcap", recording(T0 + 86_400 * SECOND, speed=0.8))
    return folder


@pytest.fixture
def bag(tmp_path):
    return write_mcap(tmp_path / "a.mcap", poses(10, step=SECOND))


@pytest.mark.parametrize(
    ("selection", "kept"),
    [
        ({"start": "7s"}, [7, 8, 9]),
        ({"start": timedelta(seconds=1), "end": "2000ms"}, [1, 2]),
        ({"start": "1780000007.5"}, [8, 9]),
        ({"end": T0 + SECOND}, [0, 1]),
        ({"end": "2026-05-28T20:26:41Z"}, [0, 1]),
        ({"last": 1.5}, [8, 9]),
    ],
)
def test_every_command_takes_the_same_times(selection, kept, bag, tmp_path):
    assert thadam_ros.export(bag, f"x={X}", **selection)["x"].to_pylist() == kept
    query = 'SELECT "pose.position.x" AS x FROM pose ORDER BY x'
    assert thadam_ros.sql(bag, query, **selection)["x"].to_pylist() == kept
    assert thadam_ros.align(bag, "pose", **selection)["pose.pose.position.x"].to_pylist() == kept
    if "last" not in selection:
        assert thadam_ros.read_bag(bag, **selection)["/pose"]["pose.position.x"].to_pylist() == kept
        thadam_ros.convert(bag, tmp_path / "out", **selection)
        assert column(stored(tmp_path / "out", "pose"), "pose.position.x") == kept


@pytest.mark.parametrize("number", ["10", "10.5"])
def test_a_bare_number_is_a_time_since_1970_and_is_remarked_on(number, bag, tmp_path, thadam):
    for command in (("export", bag, X), ("convert", bag, "-o", tmp_path / "out")):
        assert f"for an offset into it, write {number}s" in thadam(*command, "--start", number)[2]


def test_recordings_are_chosen_by_name_or_path_and_never_mixed(fleet, tmp_path):
    thadam_ros.convert(fleet, tmp_path / "out")
    for source in (fleet, tmp_path / "out"):
        both = plain(thadam_ros.export(source, "v=/cmd_vel.linear.x", end="0s"))
        assert [(row["_recording"][:3], row["t"], row["v"]) for row in both] == [
            ("mon", 0, 0.5),
            ("tue", 0, 0.8),
        ]
        for name in ("tuesday", fleet / "tuesday.mcap"):
            one = thadam_ros.export(source, "v=/cmd_vel.linear.x", end="0s", recording=name)
            assert (one.column_names, one["v"].to_pylist()) == (["time", "t", "v"], [0.8])
            assert plain(
                thadam_ros.sql(source, "SELECT count(*) AS n FROM odom", recording=name)
            ) == [{"n": 201}]


def test_a_bag_is_left_as_it_was_and_only_what_is_needed_can_fail(
    tmp_path, thadam, monkeypatch, no_workspace
):
    bag = db3(tmp_path / "in/a.db3", [pose(T0), Message("/odd", "p/msg/Absent", T0, b"")])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert [thadam("export", bag, signal)[0] for signal in (X, "/odd.x")] == [0, 3]
    assert sorted(tmp_path.rglob("*")) == [bag.parent, bag]
    whole = write_mcap(tmp_path / "cut.mcap", poses(50), chunk_size=500)
    whole.write_bytes(whole.read_bytes()[:2500])
    assert thadam("export", whole, X)[0] == 3


def test_csv_json_lines_and_parquet_keep_every_digit_and_text_stays_text(tmp_path, thadam):
    texts = ["=1+1", 'a,"b"\nc', "-5", "@x", ""]
    messages = [
        json_message("/t", T0 + 123456789 + i, {"s": s, "v": 0.1 + 0.2, "l": [1.5]})
        for i, s in enumerate(texts)
    ]
    command = ("export", write_mcap(tmp_path / "a.mcap", messages), "s=/t.s", "v=/t.v", "l=/t.l")
    for flags, first in (((), "'=1+1"), (("--raw-text",), "=1+1")):
        rows = list(csv.DictReader(io.StringIO(thadam(*command, *flags)[1])))
        assert column(rows, "s")[:3] == [first, *texts[1:3]]
    assert (rows[0]["time"], float(rows[0]["v"]), rows[0]["l"]) == (
        "2026-05-28T20:26:40.123456789Z",
        0.1 + 0.2,
        "[1.5]",
    )
    for name in ("o.csv", "o.jsonl", "o.parquet"):
        assert thadam(*command, "-o", tmp_path / name)[0] == 0
    assert pd.read_csv(tmp_path / "o.csv", parse_dates=["time"])["time"][0].value == T0 + 123456789
    assert [
        json.loads(line)["s"] for line in (tmp_path / "o.jsonl").read_text().splitlines()
    ] == texts
    assert pq.read_table(tmp_path / "o.parquet")["s"].to_pylist() == texts
    assert [thadam(*command, "-o", tmp_path / name)[0] for name in ("o.xyz", "a.mcap")] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ("export", "/odm.pose"),
            "at character 1: there is no topic or dataset '/odm' with rows; did you mean '/odom'?",
        ),
        (
            ("export", "/odom.twist.twist.lineer.x"),
            "at character 19: there is no 'lineer' here; did you mean 'linear'?",
        ),
        (("export", "/joint_states.position[elbo]"), "no row has 'elbo'; did you mean 'elbow'?"),
        (("export", '/diagnostics{name="motor: lft"}.level'), "did you mean 'motor: left'?"),
        (("export", "tf[map,base].translation.x"), "there is no frame 'base'"),
        (("export", "/odom.pose", "/cmd_vel.linear.x:prevous"), "did you mean 'previous'?"),
        (
            ("export", "/odom.pose", "/tf.transform.translation.x:linear"),
            'tf{child_frame_id="base_link"}',
        ),
        (("sql", "SELECT * FROM odm"), "did you mean 'odom'?"),
        (("sql", "SELECT chld_frame_id FROM odom"), '"child_frame_id"'),
        (("sql", "SELEC 1"), "SELEC"),
        (("sql", "INSTALL httpfs"), "one query that only reads"),
        (("extract", "/odom"), "is not an Image"),
        (("export", "/odom.pose", "--recording", "mondy"), "use one of monday-"),
    ],
)
def test_mistakes_get_the_place_and_the_nearest_name(arguments, words, fleet, thadam):
    status, _, errors = thadam(arguments[0], fleet / "monday.mcap", *arguments[1:])
    assert (status, words in errors) == (2, True), errors


@pytest.mark.parametrize("name", ["header.frame_id", "pose.position.x"])
def test_sql_says_that_a_dotted_name_needs_quotes(name, tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", poses(1))
    status, _, errors = thadam("sql", bag, f"SELECT {name} FROM pose")
    assert (status, f'write it as "{name}"' in errors) == (2, True)


def test_sql_unites_versions_keeps_nanoseconds_and_lists_recordings(tmp_path, thadam):
    out = tmp_path / "it's [odd]"
    for number, (name, kind) in enumerate([("x", "i8"), ("y", "i64")]):
        config = save(
            tmp_path / "p.yaml", document(dataset(fields(**{name: {"type": kind, "from": "/v"}})))
        )
        bag = write_mcap(
            tmp_path / f"{number}.mcap", [json_message("/t", T0 + 7 + number, {"v": number})]
        )
        thadam_ros.convert(bag, out, config=config)
    query = (
        "SELECT y, _log_time, messages, path FROM d JOIN recordings USING (_recording) ORDER BY y"
    )
    is_exact = keeps_nanoseconds()
    assert [tuple(row.values()) for row in plain(thadam_ros.sql(out, query))] == [
        (number, (T0 + 7 + number) if is_exact else T0 // 1000, 1, str(tmp_path / f"{number}.mcap"))
        for number in range(2)
    ]
    assert ("cut to microseconds" in thadam("sql", out, query)[2]) != is_exact
    assert {"view": "d", "column": "y", "type": "BIGINT"} in thadam_ros.sql(out).to_pylist()


def test_each_input_has_its_own_method_and_an_angle_turns_the_short_way(tmp_path):
    def turned(time, yaw):
        return message(
            "/b", "geometry_msgs/msg/Pose", time, position={"x": yaw}, orientation=heading(yaw)
        )

    bag = write_mcap(
        tmp_path / "a.mcap", [turned(T0, 3), pose(T0 + 300, stamp=T0 + 300), turned(T0 + 400, -3)]
    )
    signals = [
        f"{name}=/b.position.x{suffix}"
        for name, suffix in (("p", ""), ("n", ":nearest"), ("l", ":linear"), ("far", ":1ns"))
    ]
    (row,) = plain(thadam_ros.export(bag, [*signals, "yaw=/b.orientation.@yaw:linear"], on="/pose"))
    assert same(
        [row[name] for name in ("p", "n", "l", "far", "yaw")],
        [3, -3, -1.5, None, 3 + 0.75 * (math.tau - 6) - math.tau],
        1e-12,
    )
    assert thadam_ros.align(bag, "pose", "b:nearest:1s")["b.position.x"].to_pylist() == [-3]


def test_clock_sim_puts_unstamped_topics_on_the_recorded_clock(tmp_path):
    messages = []
    for i in range(3):
        time = T0 + i * 2 * SECOND
        messages.append(message("/clock", "rosgraph_msgs/msg/Clock", time, clock=(5 + i) * SECOND))
        messages.append(message("/n", "std_msgs/msg/Int32", time + 1, data=i))
        messages.append(pose(time + 2, 10 * i, stamp=(5 + i) * SECOND))
    rows = plain(
        thadam_ros.export(
            write_mcap(tmp_path / "a.mcap", messages), ["n=/n.data", f"x={X}"], clock="sim"
        )
    )
    assert [(row["time"], row["t"] // 1, row["x"]) for row in rows] == [
        ((5 + i) * SECOND, i, 10 * i) for i in range(3)
    ]


@pytest.mark.parametrize("portable", [False, True])
def test_columns_by_joint_are_matched_on_the_rows_that_have_them(portable, tmp_path):
    states = [
        message("/j", JOINTS, T0 + i, name=[name], position=[i])
        for i, name in enumerate(["arm", "grip", "arm"])
    ]
    bag = write_mcap(
        tmp_path / "a.mcap", [m._replace(time=T0 + i * 1000) for i, m in enumerate(states)]
    )
    thadam_ros.convert(bag, tmp_path / "out", joints_by_name=True, portable=portable)
    rows = plain(thadam_ros.align(tmp_path / "out", "j"))
    dot = "_" if portable else "."
    assert [(row[f"j.position{dot}arm"], row[f"j.position{dot}grip"]) for row in rows] == [
        (0, None),
        (0, 1),
        (2, 1),
    ]


def test_a_dotted_path_finds_a_portable_tables_columns(fleet, tmp_path):
    thadam_ros.convert(fleet / "monday.mcap", tmp_path / "out", portable=True)
    signals = [
        "/odom.pose.pose.orientation.@yaw",
        "/odom.twist.twist.linear",
        "tf[map,lidar].translation.x",
    ]
    found, expected = (
        plain(thadam_ros.export(source, signals))
        for source in (tmp_path / "out", fleet / "monday.mcap")
    )
    assert same(found, expected)


def test_a_large_value_makes_the_batches_smaller(tmp_path, monkeypatch):
    sizes = []
    joined = join.Join._joined
    monkeypatch.setattr(
        join.Join,
        "_joined",
        lambda self, own, batch: sizes.append(len(batch)) or joined(self, own, batch),
    )
    bag = write_mcap(
        tmp_path / "a.mcap", [message("/urdf", STRING, T0, data="x" * 100_000), *poses(1000)]
    )
    thadam_ros.align(bag, "pose", "urdf", clock="log", output=tmp_path / "w.parquet")
    assert (sum(sizes), max(sizes) * 100_000 < 20 * 2**20) == (1000, True)


def test_a_plot_is_one_offline_page_and_thinning_keeps_a_spike(fleet, tmp_path, thadam):
    assert (
        thadam("export", fleet, "<b>v=/odom.twist.twist.linear.x", "-o", tmp_path / "p.html")[0]
        == 0
    )
    page = (tmp_path / "p.html").read_text()
    assert ("<script src" in page, page.count("lt;b&gt;v")) == (False, 2)
    assert "<b>v" not in page
    line = Line(500)
    values = np.zeros(100_000)
    values[[777, 88_888]] = 9, -9
    for part in np.array_split(np.arange(len(values)), 30):
        line.add(part, values[part])
    assert (len(line.x) <= 500, line.x[line.y != 0].tolist()) == (True, [777, 88_888])


@pytest.mark.parametrize(
    ("encoding", "dtype", "channels"),
    [
        ("rgb8", "u1", 3),
        ("bgr8", "u1", 3),
        ("bgra8", "u1", 4),
        ("mono8", "u1", 1),
        ("16UC1", ">u2", 1),
        ("mono16", "<u2", 1),
        ("32FC1", ">f4", 1),
    ],
)
def test_raw_images_honour_step_and_byte_order(encoding, dtype, channels, tmp_path, thadam):
    pixels = (np.arange(2 * 3 * channels).reshape(2, 3, channels) * 10 + 1).astype(dtype)
    data = b"".join(row.tobytes() + b"pad" for row in pixels)
    layout = {
        "height": 2,
        "width": 3,
        "step": len(data) // 2,
        "is_bigendian": int(dtype[0] == ">"),
        "encoding": encoding,
    }
    images = [
        message("/i", "sensor_msgs/msg/Image", T0, data=list(content), **layout)
        for content in (data, data[:4])
    ]
    status, _, errors = thadam(
        "extract", write_mcap(tmp_path / "a.mcap", images), "/i", "-o", tmp_path / "frames"
    )
    assert (status, "image 1 is left out" in errors) == (3, True)
    name, missing = pq.read_table(tmp_path / "frames/index.parquet")["file"].to_pylist()
    found = (
        np.load(tmp_path / "frames" / name)
        if "F" in encoding
        else np.array(Image.open(tmp_path / "frames" / name))
    )
    expected = pixels[..., [2, 1, 0, 3][:channels]] if encoding.startswith("bgr") else pixels
    assert (found.tolist(), missing) == (expected.squeeze().tolist(), None)


@pytest.mark.parametrize(("size", "shape"), [(12, (3, 4)), (14, (14,))])
def test_an_image_keeps_the_planes_that_follow_its_rows(size, shape, tmp_path):
    layout = {"height": 2, "width": 4, "step": 4, "encoding": "nv12"}
    image = message("/i", "sensor_msgs/msg/Image", T0, data=list(range(size)), **layout)
    thadam_ros.extract(write_mcap(tmp_path / "a.mcap", [image]), "/i", tmp_path / "frames")
    found = np.load(tmp_path / "frames/000000.npy")
    assert (found.shape, found.ravel().tolist()) == (shape, list(range(size)))


def test_a_packed_colour_keeps_its_bits_in_every_format(tmp_path, thadam):
    white = struct.pack("<I", 0xFFFFFFFF)
    described = [{"name": "rgb", "offset": 0, "datatype": 7, "count": 1}]
    layout = {"height": 1, "width": 1, "point_step": 4, "row_step": 4, "fields": described}
    cloud = message("/p", "sensor_msgs/msg/PointCloud2", T0, data=list(white), **layout)
    bag = write_mcap(tmp_path / "a.mcap", [cloud])
    assert thadam("extract", bag, "/p")[1].split()[-1].endswith(f",{0xFFFFFFFF}")
    thadam("extract", bag, "/p", "-o", tmp_path / "p.parquet")
    colours = pq.read_table(tmp_path / "p.parquet")["rgb"].to_numpy()
    assert (colours.dtype, colours.tobytes()) == (np.float32, white)


def test_compressed_images_are_kept_byte_for_byte_and_a_folder_needs_their_bytes(
    fleet, tmp_path, thadam
):
    thadam_ros.extract(
        fleet / "monday.mcap", "/camera/compressed", tmp_path / "frames", start="5s", end="10s"
    )
    index = pq.read_table(tmp_path / "frames/index.parquet").to_pylist()
    assert [(tmp_path / "frames" / row["file"]).read_bytes() for row in index] == [
        jpeg(50),
        jpeg(100),
    ]
    assert thadam("extract", fleet, "/camera/compressed", "-o", tmp_path / "frames")[0] == 2
    thadam_ros.convert(fleet, tmp_path / "out")
    assert (
        "--with-blobs"
        in thadam("extract", tmp_path / "out", "/camera/compressed", "-o", tmp_path / "f")[2]
    )


def test_points_honour_steps_counts_and_byte_order(tmp_path):
    described = [
        {"name": "x", "offset": 0, "datatype": 7, "count": 1},
        {"name": "pair", "offset": 6, "datatype": 4, "count": 2},
    ]
    rows = [
        b"".join(struct.pack(">f2x2H2x", 2 * r + c, r, 300 + c) for c in range(2)) + b"pad!"
        for r in range(2)
    ]
    layout = {"height": 2, "width": 2, "point_step": 12, "row_step": 28, "is_bigendian": True}
    cloud = message(
        "/p",
        "sensor_msgs/msg/PointCloud2",
        T0,
        fields=described,
        data=list(b"".join(rows)),
        **layout,
    )
    points = thadam_ros.extract(write_mcap(tmp_path / "a.mcap", [cloud, cloud]), "/p")
    assert (points["x"].to_pylist(), points["cloud"].to_pylist()) == (
        [0, 1, 2, 3] * 2,
        [0] * 4 + [1] * 4,
    )
    assert points["pair"].to_pylist()[:4] == [[0, 300], [0, 301], [1, 300], [1, 301]]
    assert [str(points[name].type) for name in ("x", "pair")] == ["float", "list<item: uint16>"]


def test_inspect_gives_rates_sizes_empty_topics_and_recordings(tmp_path, thadam):
    bag = db3(tmp_path / "a.db3", poses(11))
    with sqlite3.connect(bag) as db:
        db.execute("INSERT INTO topics VALUES (NULL, '/scan', 'sensor_msgs/msg/LaserScan', 'cdr')")
    topics = json.loads(thadam("inspect", bag, "--json")[1])["bags"][0]["topics"]
    size = 11 * len(pose(T0).data)
    assert [(t["topic"], t["messages"], t["rate"], t["bytes"]) for t in topics] == [
        ("/pose", 11, 100, size),
        ("/scan", 0, None, 0),
    ]
    thadam("convert", bag, "-o", tmp_path / "out")
    plain_text, verbose = (
        thadam("inspect", tmp_path / "out", *flags)[1] for flags in ((), ("--verbose",))
    )
    assert (
        str(bag) in plain_text,
        plain_text.count("window_rows"),
        verbose.count("window_rows"),
    ) == (True, 1, 2)


def test_remove_says_what_goes_and_takes_only_that(fleet, tmp_path, thadam):
    out = tmp_path / "out"
    thadam_ros.convert(fleet, out)
    status, _, errors = thadam("remove", out, "monday-", "--yes")
    assert (status, "only the start of monday-" in errors) == (2, True)
    status, shown, errors = thadam("remove", out, "monday")
    assert (status, "monday-" in shown, "--yes" in errors, len(stored(out, "odom"))) == (
        2,
        True,
        True,
        402,
    )
    assert thadam("remove", out, "monday", "--yes")[0] == 0
    assert {name[:7] for name in column(stored(out, "odom"), "_recording")} == {"tuesday"}
    assert_files_listed(out)
    thadam_ros.convert(fleet, out)
    assert len(stored(out, "odom")) == 402


def test_a_notebook_can_complete_the_functions():
    assert {"align", "convert", "export", "extract", "lookup_transform", "sql"} <= set(
        dir(thadam_ros)
    )
