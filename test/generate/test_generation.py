import json

import pytest
import yaml

import thadam_ros
from support import SECOND, T0
from support.bags import (
    JOINTS,
    STRING,
    TF,
    Message,
    db3,
    json_message,
    message,
    pose,
    poses,
    write_mcap,
)
from support.pipelines import column, plain, stored
from thadam_ros import read_bag
from thadam_ros.config.pipeline import Pipeline


def generated(tmp_path, thadam, messages, *flags, **options):
    status, text, _ = thadam("init", write_mcap(tmp_path / "a.mcap", messages, **options), *flags)
    assert status == 0
    return yaml.safe_load(text)


@pytest.mark.parametrize(
    ("stamps", "rule"),
    [([0, 12 * SECOND], {"field": "/header.stamp"}), ([0, 0], {"attr": "mcap.log_time"})],
)
def test_the_time_rule_takes_the_stamp_if_any_is_set(stamps, rule, tmp_path, thadam):
    content = generated(tmp_path, thadam, [pose(T0, stamp=stamp) for stamp in stamps])
    assert content["datasets"][0]["time"] == rule | {"unit": "ns", "domain": "auto"}
    assert content["transforms"] == [{"kind": "pose", "dataset": "pose"}]


def test_arrays_that_are_exploded_lose_nothing(tmp_path):
    status = {"name": "motor", "values": [{"key": "k", "value": "v"}]}
    messages = [
        message(
            "/tf",
            TF,
            T0,
            transforms=[{"header": {"stamp": T0, "frame_id": "a"}, "child_frame_id": "b"}],
        ),
        message(
            "/d",
            "diagnostic_msgs/msg/DiagnosticArray",
            T0,
            header={"stamp": T0 - 1, "frame_id": "f"},
            status=[status] * 2,
        ),
    ]
    tables = read_bag(write_mcap(tmp_path / "a.mcap", messages))
    assert [(r["child_frame_id"], r["_quality_reason"]) for r in plain(tables["/tf"])] == [
        ("b", "quaternion_not_unit")
    ]
    rows = [
        (r["index"], r["header.frame_id"], r["values.key"], r["_event_time"])
        for r in plain(tables["/d"])
    ]
    assert rows == [(0, "f", ["k"], T0 - 1), (1, "f", ["k"], T0 - 1)]


def test_blobs_and_joint_columns_are_a_choice(tmp_path, thadam):
    messages = [
        message("/i", "sensor_msgs/msg/Image", T0, data=[1, 2]),
        message("/j", JOINTS, T0, name=["1st joint", "b"], position=[1.0, 2.0]),
    ]
    bag = write_mcap(tmp_path / "a.mcap", messages)
    assert "--with-blobs keeps them" in thadam("convert", bag, "-o", tmp_path / "lean")[2]
    assert "data" not in stored(tmp_path / "lean", "i")[0]
    thadam("convert", bag, "-o", tmp_path / "full", "--with-blobs", "--joints-by-name")
    assert column(stored(tmp_path / "full", "i"), "data") == [b"\1\2"]
    (row,) = stored(tmp_path / "full", "j")
    assert (row["position.x1st_joint"], row["position.b"], row["effort.b"]) == (1.0, 2.0, None)


def test_awkward_topic_names_stay_text_and_stay_inside(tmp_path, thadam):
    topics = [
        "/a/b",
        "/a_b",
        "/A_B",
        "../../x",
        'q": [\n',
        "${env:HOME}",
        "~/t",
        "no",
        "é\x1b[2J",
        "/",
    ]
    bag = write_mcap(
        tmp_path / "a.mcap", [message(topic, STRING, T0, data=topic) for topic in topics]
    )
    status, out, errors = thadam("convert", bag, "-o", tmp_path / "out")
    assert (status, "\x1b" in out + errors + thadam("inspect", bag)[1]) == (0, False)
    folders = list((tmp_path / "out/parquet").iterdir())
    assert len({folder.name.lower() for folder in folders}) == len(topics)
    rows = [row for folder in folders for row in stored(tmp_path / "out", folder.name)]
    assert sorted((row["_topic"], row["data"]) for row in rows) == sorted((t, t) for t in topics)


def test_json_channels_use_their_schema_or_a_sample(tmp_path):
    values = [
        {"n": 1, "big": 2**60, "a.b": "x", "o": {"l": [{"v": True}]}, "z": None},
        {"n": 2.5, "_u": [[1]]},
    ]
    schema = {
        "properties": {
            "n": {"$ref": "#/$defs/n"},
            "unseen": {"type": ["string", "null"]},
            "loop": {"$ref": "#/properties/loop"},
        },
        "$defs": {"n": {"type": "integer"}},
    }
    messages = [
        *(json_message("/sampled", T0, v) for v in values),
        Message("/declared", "T", T0, b'{"n": 1}'),
    ]
    tables = read_bag(
        write_mcap(tmp_path / "a.mcap", messages, {"T": ("jsonschema", json.dumps(schema))})
    )
    own = {
        topic: [{k: v for k, v in row.items() if k[0] != "_"} for row in table.to_pylist()]
        for topic, table in tables.items()
    }
    assert own["/sampled"] == [
        {"n": 1.0, "big": 2**60, "a_b": "x", "o.l.v": [True], "x_u": None},
        {"n": 2.5, "big": None, "a_b": None, "o.l.v": None, "x_u": [[1.0]]},
    ]
    assert (own["/declared"], str(tables["/declared"]["n"].type)) == (
        [{"n": 1, "unseen": None}],
        "int64",
    )


def custom(tmp_path, name, definition, payload):
    messages = [Message("/c", "p/msg/C", T0, b"\0\1\0\0" + payload), *poses(1)]
    return write_mcap(tmp_path / name, messages, {"p/msg/C": ("ros2msg", definition)})


def test_update_adds_what_is_new_and_keeps_every_id_and_edit(tmp_path, thadam):
    path = tmp_path / "p.yaml"
    assert thadam("init", custom(tmp_path, "a.mcap", "int8 a\nint8 b", b"\1\2"), "-o", path)[0] == 0
    assert thadam("init", tmp_path / "a.mcap", "-o", path)[0] == 2
    edited = path.read_text().replace(
        "name: b, type: i8 }", "name: renamed, type: i16, from: /b }  # mine"
    )
    edited = "".join(
        line for line in edited.splitlines(keepends=True) if "header.stamp, type" not in line
    )
    path.write_text(edited)
    thadam("init", tmp_path / "a.mcap", "-o", path, "--update")
    assert path.read_text() == edited

    newer = custom(tmp_path, "b/b_0.mcap", "int8 new\nint8 a\nint8 b", b"\0\1\2")
    write_mcap(tmp_path / "b/b_1.mcap", poses(1, topic="/another"))
    assert thadam("init", newer.parent, "-o", path, "--update")[0] == 0
    kept = iter(path.read_text().splitlines())
    assert all(line in kept for line in edited.splitlines() if "# generated" not in line)
    c, pose_table, another = Pipeline.load(path).tables
    assert [(f.id, f.name) for f in c.columns] == [(1000, "a"), (1001, "renamed"), (1002, "new")]
    assert (len(pose_table.columns), len(another.columns)) == (8, 9)


@pytest.mark.parametrize("style", [True, False])
def test_update_of_a_file_in_any_style(style, tmp_path, thadam):
    path = tmp_path / "p.yaml"
    content = {
        "version": 1,
        "sources": [{"id": "s", "kind": "ros2_live"}],
        "datasets": [{"id": "pose", "match": {"source": "s", "topic": "/x"}, "fields": []}],
    }
    path.write_text(yaml.dump(content, default_flow_style=style))
    assert thadam("init", write_mcap(tmp_path / "a.mcap", poses(1)), "-o", path, "--update")[0] == 0
    assert [len(table.columns) for table in Pipeline.load(path).tables] == [0, 9]


def test_a_topic_with_no_definition_is_named_and_converts_once_it_has_one(
    tmp_path, thadam, no_workspace
):
    bag = db3(tmp_path / "a.db3", [Message("/c", "p/msg/C", T0, b"\0\1\0\0\7"), *poses(3)])
    status, _, errors = thadam("convert", bag, "-o", tmp_path / "out")
    assert (status, "/c (p/msg/C)" in errors, "--msg-dir" in errors) == (3, True, True)
    (tmp_path / "p/msg").mkdir(parents=True)
    (tmp_path / "p/msg/C.msg").write_text("uint8 v")
    assert thadam("convert", bag, "-o", tmp_path / "out", "--msg-dir", tmp_path / "p")[0] == 0
    assert column(stored(tmp_path / "out", "c"), "v") == [7]
    assert column(stored(tmp_path / "out", "pose"), "_publish_time") == [None] * 3


def test_a_json_key_that_comes_late_gets_its_column(tmp_path):
    messages = [json_message("/t", T0, {"v": n}) for n in range(3000)] + [
        json_message("/t", T0, {"error": "x"})
    ]
    assert read_bag(write_mcap(tmp_path / "a.mcap", messages))["/t"]["error"][-1].as_py() == "x"


def test_a_field_that_has_grown_wider_gets_another_table(tmp_path, thadam):
    thadam("convert", custom(tmp_path, "a.mcap", "float32 lat", bytes(4)), "-o", tmp_path / "out")
    errors = thadam(
        "convert", custom(tmp_path, "b.mcap", "float64 lat", bytes(8)), "-o", tmp_path / "out"
    )[2]
    assert "these messages go to the table c_C" in errors
    assert [len(stored(tmp_path / "out", name)) for name in ("c", "c_C")] == [1, 1]


def test_bags_that_disagree_on_a_topics_encoding_or_clock(tmp_path, thadam):
    write_mcap(tmp_path / "bags/json.mcap", [json_message("/pose", T0, {"v": 1})])
    real = write_mcap(tmp_path / "bags/real.mcap", poses(2))
    simulated = write_mcap(tmp_path / "bags/simulated.mcap", poses(1, stamp=5))
    assert thadam("convert", tmp_path / "bags", "-o", tmp_path / "all")[0] == 0
    names = sorted(path.name for path in (tmp_path / "all/parquet").iterdir())
    assert [column(stored(tmp_path / "all", name), "_time_domain") for name in names] == [
        ["utc", "utc", "sim"],
        ["utc"],
    ]
    thadam("convert", real, "-o", tmp_path / "out")
    file = tmp_path / "out/pipeline.yaml"
    file.write_text(file.read_text().replace("domain: auto", "domain: utc"))
    assert "look sim" in thadam("convert", simulated, "-o", tmp_path / "out")[2]
    assert (
        "no messages for"
        in thadam("convert", real, "-o", tmp_path / "none", "--end", "2001-01-01T00:00:00Z")[2]
    )


@pytest.mark.parametrize("count", [100, 6000])
def test_an_object_that_is_keyed_by_ids_stays_whole_in_one_column(count, tmp_path):
    values = [{"tracks": {f"id{i}": i}, "n": {"a": i}} for i in range(count)]
    bag = write_mcap(
        tmp_path / "a.mcap", [json_message("/j", T0 + i, v) for i, v in enumerate(values)]
    )
    assert thadam_ros.convert(bag, tmp_path / "out").exit_status() == 0
    rows = stored(tmp_path / "out", "j")
    assert [name for name in rows[0] if name[0] != "_"] == ["tracks", "n.a"]
    assert [json.loads(row["tracks"]) for row in rows] == [value["tracks"] for value in values]


def test_json_with_more_fields_than_a_table_holds_is_also_kept_as_text(tmp_path):
    value = {f"g{'x' * group}": {f"k{'y' * key}": key for key in range(70)} for group in range(70)}
    thadam_ros.convert(
        write_mcap(tmp_path / "a.mcap", [json_message("/j", T0, value)]), tmp_path / "out"
    )
    assert json.loads(stored(tmp_path / "out", "j")[0]["value"]) == value
