"""Protobuf against Google's library, and Foxglove's schemas in the questions."""

import json
import random

import numpy as np
import pyarrow.parquet as pq
import pymap3d
import pytest
from google.protobuf import descriptor_pb2, text_format
from mcap.reader import make_reader
from PIL import Image

import thadam_ros
from demo.messages import definition
from support import SECOND, T0
from support.bags import POSE, TF, message, pose
from support.pipelines import column, plain, same, stored
from support.protobuf import TIMES, Raw, classes_in, foxglove, google_value, packed, write_raw
from support.ros1 import NOETIC, as_ros1
from thadam_ros.messages.paths import leaves_of
from thadam_ros.messages.protobuf import protobuf_of

Field = descriptor_pb2.FieldDescriptorProto
SCALARS = [n for n in Field.Type.values() if n not in (Field.TYPE_GROUP, Field.TYPE_MESSAGE)]
IMPORTS = [f"google/protobuf/{own}.proto" for own in ("timestamp", "duration", "struct")]


def random_file(rng):
    """Each message may hold those before it, and itself."""
    is_proto2 = rng.random() < 0.3
    syntax = "proto2" if is_proto2 else "proto3"
    file = descriptor_pb2.FileDescriptorProto(name="r.proto", syntax=syntax, dependency=IMPORTS)
    file.enum_type.add(name="E", value=[{"name": f"V{abs(n)}", "number": n} for n in (0, 3, -2)])
    file.message_type.add(name="Nothing")

    def typed(field, owner):
        field.type = rng.choice([*SCALARS, *[Field.TYPE_MESSAGE] * 8])
        if field.type == Field.TYPE_MESSAGE:
            others = [
                own.name for own in file.message_type if owner or own is not file.message_type[-1]
            ]
            field.type_name = "." + rng.choice([*others, *TIMES])
        elif field.type == Field.TYPE_ENUM:
            field.type_name = ".E"

    for count in range(rng.randint(1, 3)):
        message = file.message_type.add(name=f"M{count}")
        for number in rng.sample(range(1, 3000), rng.randint(1, 7)):
            field = message.field.add(name=f"f{number}", number=number, label=Field.LABEL_OPTIONAL)
            form = rng.choice(["plain", "plain", "repeated", "map", "oneof"])
            if form == "map":
                entry = message.nested_type.add(name=f"F{number}Entry", options={"map_entry": True})
                entry.field.add(name="key", number=1, label=1, type=Field.TYPE_UINT32)
                typed(entry.field.add(name="value", number=2, label=1), None)
                field.type, field.type_name = Field.TYPE_MESSAGE, f".M{count}.F{number}Entry"
            else:
                typed(field, message)
            if form in ("map", "repeated"):
                field.label = Field.LABEL_REPEATED
            elif form == "oneof":
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"o{number}")
            elif is_proto2 and field.type in (Field.TYPE_SINT32, Field.TYPE_STRING):
                field.default_value = "-5"
    return file


def random_value(rng, field, depth):
    if field.message_type and field.message_type.full_name in TIMES:
        return {"seconds": rng.randint(-(2**32), 2**32), "nanos": rng.randrange(SECOND)}
    if field.message_type:
        return random_fields(rng, field.message_type, depth + 1)
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    bits = {1: 31, 2: 63, 3: 32, 4: 64}.get(field.cpp_type)
    if bits:
        return rng.choice([0, rng.randrange(-(2**bits) * (bits % 2), 2**bits)])
    others = {8: rng.random() < 0.5, 9: rng.choice(["", "é\0", "word"]), 12: rng.randbytes(3)}
    return others.get(field.type, rng.choice([0.0, float("nan"), rng.gauss(0, 1e9)]))


def random_fields(rng, kind, depth=0):
    values = {}
    for field in (own for own in kind.fields if depth < 4 and rng.random() < 0.75):
        count = rng.randint(0, 3)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value = field.message_type.fields_by_name["value"]
            values[field.name] = {rng.randrange(9): random_value(rng, value, depth)}
        elif field.is_repeated:
            values[field.name] = [random_value(rng, field, depth) for _ in range(count)]
        else:
            values[field.name] = random_value(rng, field, depth)
    return values


@pytest.mark.parametrize("seed", range(60))
def test_random_types_and_values_come_back(seed, tmp_path):
    rng = random.Random(seed)
    file = random_file(rng)
    kind = classes_in(file)(file.message_type[-1].name)
    messages = [
        packed("/t", T0 + n, kind(**random_fields(rng, kind.DESCRIPTOR))) for n in range(30)
    ]
    table = thadam_ros.read_bag(write_raw(tmp_path / "a.mcap", messages), with_blobs=True)["/t"]
    table.validate(full=True)
    rows = plain(table)
    assert column(rows, "_quality_status") == ["good"] * 30
    leaves = list(leaves_of(protobuf_of(messages[0].type, messages[0].schema).message))
    assert {own.tokens[0] for own in leaves} == set(kind.DESCRIPTOR.fields_by_name)
    for leaf in (own for own in leaves if own.type.depth <= 4):
        values = [google_value(kind.FromString(own.data), leaf.tokens) for own in messages]
        assert same(column(rows, leaf.name), values), leaf.name


def kind_of(*fields, more=""):
    lines = "".join(f"field {{ number: {n} {own} }}" for n, own in enumerate(fields, 1))
    text = f'name: "t.proto" syntax: "proto3" message_type {{ name: "T" {lines} }} {more}'
    file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto(dependency=IMPORTS))
    return classes_in(file)("T")


STAMP = 'type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp"'


@pytest.mark.parametrize("bad", [b"\x0a\x7f", b"\x08", b"\x0a" + b"\xff" * 9 + b"\1", b"\0"])
def test_one_bad_payload_is_quarantined_and_the_rest_are_kept(bad, tmp_path, thadam):
    kind = kind_of('name: "s" type: TYPE_STRING')
    messages = [packed("/t", T0 + n, kind(s=str(n))) for n in range(50)]
    messages[7] = messages[7]._replace(data=bad)
    messages[9] = messages[9]._replace(data=b"\x0a\1\xff")
    thadam("convert", write_raw(tmp_path / "a.mcap", messages), "-o", tmp_path / "out")
    rows = stored(tmp_path / "out", "t")
    assert column(rows, "s") == ["\ufffd" if n == 9 else str(n) for n in range(50) if n != 7]
    assert [own["_quality_reason"] for own in rows if own["_quality_reason"]] == ["invalid_utf8"]
    (path,) = (tmp_path / "out").glob("**/*quarantine*/**/*.parquet")
    assert pq.read_table(path)["raw"].to_pylist() == [bad]


def test_a_time_that_nanoseconds_cannot_hold_is_null(tmp_path):
    kind = kind_of(f'name: "timestamp" {STAMP}', f'name: "due" {STAMP}')
    seconds = [5, -62_135_596_800, 253_402_300_799]
    stamp = {"seconds": T0 // SECOND}
    messages = [packed("/t", T0, kind(timestamp=stamp, due={"seconds": own})) for own in seconds]
    messages.append(packed("/t", T0, kind(timestamp={"seconds": seconds[1]})))
    rows = plain(thadam_ros.read_bag(write_raw(tmp_path / "a.mcap", messages))["/t"])
    assert column(rows, "due") == [5 * SECOND, None, None, None]
    assert column(rows, "_header_time") == [T0, T0, T0, None]
    assert column(rows, "_quality_reason") == [None, None, "time_out_of_range", "missing_time"]


def test_each_enum_has_its_own_labels(recorded, tmp_path):
    enums = "".join(
        f'enum_type {{ name: "{name}" value {{ name: "{off}" number: 0 }} value {{ name: "{on}" number: 1 }} }}'
        for name, off, on in (("A", "IDLE", "BUSY"), ("B", "SHUT", "OPEN"))
    )
    fields = (f'name: "{n.lower()}" type: TYPE_ENUM type_name: ".{n}"' for n in "AB")
    kind = kind_of(*fields, more=enums)
    messages = [packed("/t", T0 + n * SECOND, kind(a=n % 2, b=1 - n % 2)) for n in range(2)]
    source = recorded(write_raw(tmp_path / "a.mcap", messages))
    table = thadam_ros.export(source, ["a=/t.a.@label", "b=/t.b.@label", "c=/t.b == OPEN"])
    assert [table[n].to_pylist() for n in "abc"] == [
        ["IDLE", "BUSY"],
        ["OPEN", "SHUT"],
        [True, False],
    ]


def test_a_type_that_holds_itself_keeps_the_inner_one_as_bytes(tmp_path):
    kind = kind_of('name: "s" type: TYPE_MESSAGE type_name: ".google.protobuf.Struct"')
    value = kind(s={"inner": {"n": 1}})
    bag = write_raw(tmp_path / "a.mcap", [packed("/t", T0, value)])
    (row,) = plain(thadam_ros.read_bag(bag)["/t"])
    assert row["s.fields.value.struct_value"] == [value.s["inner"].SerializeToString()]


def test_a_schema_may_lack_googles_files_and_one_that_cannot_be_read_is_named(tmp_path, thadam):
    good = packed("/good", T0, kind_of(f'name: "timestamp" {STAMP}')())
    files = descriptor_pb2.FileDescriptorSet.FromString(good.schema)
    del files.file[1:]
    good = good._replace(schema=files.SerializeToString())
    files.file[0].message_type[0].field[0].number = 2**29 - 1
    messages = {
        "field numbers": good._replace(topic="/far", schema=files.SerializeToString()),
        "no FileDescriptorSet": good._replace(topic="/junk", schema=b"\xff\xff"),
        "U cannot be read": good._replace(topic="/other", type="U"),
        "'flatbuffer'": good._replace(topic="/flat", encoding="flatbuffer"),
    }
    bag = write_raw(tmp_path / "a.mcap", [good, *messages.values()])
    status, _, errors = thadam("convert", bag, "-o", tmp_path / "out")
    assert (status, [own for own in messages if own not in errors]) == (3, [])
    assert len(stored(tmp_path / "out", "good")) == 1


def test_a_file_of_all_encodings_converts_whole_and_is_cut_whole(tmp_path, thadam):
    messages = []
    for number in range(10):
        own = pose(time := T0 + number * SECOND, float(number))
        text = NOETIC.generate_msgdef(POSE)[0].encode()
        place = {"position": {"x": number}}
        messages += [
            Raw("/a", time, POSE, definition(POSE).encode(), own.data, "cdr", "ros2msg"),
            Raw(
                "/b",
                time,
                "geometry_msgs/PoseStamped",
                text,
                next(as_ros1([own])).data,
                "ros1",
                "ros1msg",
            ),
            foxglove("/c", "PoseInFrame", time, stamp=time - 1000, pose=place),
            Raw("/d", time, "J", b"{}", json.dumps({"pose": place}).encode(), "json", "jsonschema"),
        ]
    bag = write_raw(tmp_path / "a.mcap", messages)
    assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 0
    for name in "abcd":
        rows = stored(tmp_path / "out", name)
        assert column(rows, "pose.position.x") == list(range(10))
        assert name == "d" or column(rows, "_header_time") == [
            own["_log_time"] - 1000 for own in rows
        ]

    assert thadam("find", bag, "/c.pose.position.x > 6", "--cut", tmp_path / "cuts")[0] == 0
    (cut,) = (tmp_path / "cuts").rglob("*.mcap")
    with cut.open("rb") as stream:
        found = [
            Raw(c.topic, m.log_time, s.name, s.data, m.data, c.message_encoding, s.encoding)
            for s, c, m in make_reader(stream).iter_messages()
        ]
    assert found == messages[28:]


def link(parent, child, x=None, **more):
    place = {} if x is None else {"translation": {"x": x}, "rotation": {"w": 1}}
    return {"parent_frame_id": parent, "child_frame_id": child, **place, **more}


@pytest.fixture
def rover(tmp_path):
    """Its lidar is placed once, and its base moves at 1 m/s."""
    points = np.array([(1, 2, 3, 200)], [*((n, "f4") for n in "xyz"), ("ring", "u1")])
    fields = [
        {"name": n, "offset": 4 * i, "type": 7 if i < 3 else 1}
        for i, n in enumerate(points.dtype.names)
    ]
    turned = {"position": {"z": 10}, "orientation": {"z": 1}}
    messages = [
        foxglove("/mounts", "FrameTransform", T0, **link("base", "lidar", 0.5)),
        foxglove("/mounts", "FrameTransform", T0, **link("base", "camera")),
    ]
    for number in range(50):
        time = T0 + number * SECOND // 10
        stamp = dict(zip(("seconds", "nanos"), divmod(time, SECOND), strict=True))
        links = [link("map", "base", number / 10, timestamp=stamp)]
        messages.append(foxglove("tf", "FrameTransforms", time, transforms=links))
        place = {"latitude": 10, "longitude": 20 + number * 1e-5} if number else {}
        messages.append(foxglove("/gps", "LocationFix", time, time, frame_id="base", **place))
    time = T0 + 49 * SECOND // 10
    cloud = {"point_stride": 13, "fields": fields, "data": points.tobytes(), "pose": turned}
    image = {"width": 2, "height": 1, "step": 6, "encoding": "bgr8", "data": bytes(range(6))}
    messages += [
        foxglove("/points", "PointCloud", time, time - SECOND // 10, frame_id="lidar", **cloud),
        foxglove("/image", "RawImage", time, frame_id="camera", **image),
        foxglove("/log", "Log", time, level=2, name="driver", message="all is well"),
    ]
    return messages


def test_foxgloves_schemas_answer_as_those_of_ros_do(rover, recorded, tmp_path):
    source = recorded(write_raw(tmp_path / "rover.mcap", rover))
    assert sorted(thadam_ros.tf_tree(source)["child"].to_pylist()) == ["base", "camera", "lidar"]
    for frame, ahead in (("lidar", 0.5), ("camera", 0)):
        found = thadam_ros.lookup_transform(source, "map", frame, times=[T0 + 35 * SECOND // 20])
        assert found["translation.x"].to_pylist() == pytest.approx([1.75 + ahead])

    names = ("x", "y", "z", "ring")
    for frame, x in ((None, -1), ("map", 4.3)):
        (point,) = thadam_ros.extract(source, "/points", frame=frame).select(names).to_pylist()
        assert list(point.values()) == pytest.approx([x, -2, 13, 200])

    thadam_ros.extract(source, "/image", output=tmp_path / "images")
    assert np.asarray(Image.open(tmp_path / "images/000000.png")).tolist() == [
        [[2, 1, 0], [5, 4, 3]]
    ]
    assert pq.read_table(tmp_path / "images/index.parquet")["frame_id"].to_pylist() == ["camera"]

    east = thadam_ros.export(source, ["e=/gps.@east"], start="2s")["e"].to_pylist()
    assert east[-1] == pytest.approx(pymap3d.geodetic2enu(10, 20.00049, 0, 10, 20.00001, 0)[0])
    assert thadam_ros.export(source, ["n=/gps.latitude"])["n"].to_pylist()[:2] == [None, 10]
    assert [own.code for own in thadam_ros.check(source) if own.severity == "error"] == []


def test_foxgloves_log_has_levels_of_its_own(tmp_path):
    lines = [
        foxglove("/log", "Log", T0 + n, level=n, name=f"n{n}", message="m") for n in range(1, 6)
    ]
    found = thadam_ros.check(write_raw(tmp_path / "a.mcap", lines))
    assert [own.message.split(" message")[0] for own in found] == [
        "n4 logs 1 ERROR",
        "n5 logs 1 FATAL",
    ]


def test_a_field_that_the_schema_lacks_or_has_otherwise_is_flagged(tmp_path):
    sent = kind_of('name: "v" type: TYPE_DOUBLE', 'name: "w" type: TYPE_INT32')
    schema = packed("/t", T0, kind_of('name: "v" type: TYPE_FLOAT')()).schema
    values = [sent(), sent(v=3.5), sent(w=1), sent()]
    bag = write_raw(
        tmp_path / "a.mcap", [packed("/t", T0, own)._replace(schema=schema) for own in values]
    )
    reasons = thadam_ros.read_bag(bag)["/t"]["_quality_reason"].to_pylist()
    assert reasons == [None, "trailing_bytes", "trailing_bytes", None]


@pytest.mark.parametrize(("key", "first", "second"), [("STRING", "left", "right"), ("INT32", 3, 0)])
def test_a_map_is_looked_up_by_its_keys(key, first, second, tmp_path):
    file = text_format.Parse(
        f"""name: "m.proto" syntax: "proto3"
        message_type {{ name: "Motor"
          field {{ number: 1 name: "name" type: TYPE_STRING }} field {{ number: 2 name: "heat" type: TYPE_DOUBLE }} }}
        message_type {{ name: "T"
          field {{ number: 1 name: "m" label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".T.MEntry" }}
          nested_type {{ name: "MEntry" options {{ map_entry: true }}
            field {{ number: 1 name: "key" type: TYPE_{key} }}
            field {{ number: 2 name: "value" type: TYPE_MESSAGE type_name: ".Motor" }} }} }}""",
        descriptor_pb2.FileDescriptorProto(),
    )
    kind = classes_in(file)("T")
    entries = [
        packed("/t", T0, kind(m={own: {"heat": n}})) for own, n in ((first, 10), (second, 90))
    ]
    one, other = (own.data for own in entries)
    orders = (one + other, other + one)
    messages = [entries[0]._replace(time=T0 + n * SECOND, data=own) for n, own in enumerate(orders)]
    bag = write_raw(tmp_path / "a.mcap", messages)
    assert thadam_ros.export(bag, [f"h=/t.m.value.heat[{first}]"])["h"].to_pylist() == [10, 10]
    every = thadam_ros.export(bag, ["/t.m.value.heat[*]"])
    assert [own.to_pylist() for own in every.columns[-2:]] == [[10, 10], [90, 90]]
    assert len(thadam_ros.find(bag, "/t.m.value.heat > 50")) == 1


def moving(topic, parent="map", child="base", offset=0.0, seconds=range(100), is_list=False):
    for tick in seconds:
        time = T0 + tick * SECOND // 10
        own = link(parent, child, offset + tick / 10)
        stamp = dict(zip(("seconds", "nanos"), divmod(time, SECOND), strict=True))
        if is_list:
            yield foxglove(topic, "FrameTransforms", time, transforms=[own | {"timestamp": stamp}])
        else:
            yield foxglove(topic, "FrameTransform", time, time, **own)


def bag_of(folder, *feeds):
    messages = sorted((own for feed in feeds for own in feed), key=lambda own: own.time)
    return write_raw(folder / "a.mcap", messages)


def test_transforms_of_several_types_on_one_topic_are_all_read(recorded, tmp_path):
    place = {
        "header": {"stamp": T0, "frame_id": "tool"},
        "child_frame_id": "tip",
        "transform": {"rotation": {"w": 1}},
    }
    ros = message("/tf", TF, T0, transforms=[place])
    feeds = (
        moving("/tf"),
        moving("/tf", "base", "tool", is_list=True),
        [Raw("/tf", T0, TF, definition(TF).encode(), ros.data, "cdr", "ros2msg")],
    )
    tree = thadam_ros.tf_tree(recorded(bag_of(tmp_path, *feeds)))
    assert sorted(tree["child"].to_pylist()) == ["base", "tip", "tool"]


@pytest.mark.parametrize(
    ("other", "codes"),
    [
        ({"topic": "/b"}, []),
        ({"topic": "/b", "offset": 5}, ["tf_two_publishers"]),
        ({"topic": "/a", "offset": 5}, ["tf_two_publishers"]),
        ({"topic": "/b", "parent": "odom"}, ["tf_two_parents"]),
        ({"topic": "/b", "parent": "x", "child": "y"}, ["tf_disconnected"]),
        ({"topic": "/b", "parent": "base", "child": "y", "seconds": range(30)}, ["tf_gap"]),
    ],
)
def test_check_judges_transforms_on_any_topic(other, codes, tmp_path):
    found = thadam_ros.check(bag := bag_of(tmp_path, moving("/a"), moving(**other)))
    assert {own.code for own in found} - {"stamp_repeated"} == set(codes)
    thadam_ros.report(bag, tmp_path / "r.html")


@pytest.mark.parametrize(
    ("topic", "stamp"), [("/mount", None), ("/mount", 0), ("/tf", T0), ("/tf", 0)]
)
def test_a_transform_that_never_changes_is_static_everywhere(topic, stamp, tmp_path, thadam):
    times = (T0 + tick * SECOND // 10 for tick in range(30))
    mounts = (
        foxglove(topic, "FrameTransform", own, stamp, **link("base", "lidar", 1)) for own in times
    )
    bag = bag_of(tmp_path, moving("/tf"), mounts)
    rules = {"expect": [{"tf": ["map", "lidar"], "max_gap": "1s"}]}
    assert [own.message for own in thadam_ros.check(bag, rules)] == []
    thadam_ros.convert(bag, tmp_path / "late", start="8s")
    assert thadam("find", bag, "tf[map,base].translation.x > 8", "--cut", tmp_path / "cuts")[0] == 0
    for source in (bag, tmp_path / "late", tmp_path / "cuts"):
        found = thadam_ros.lookup_transform(source, "map", "lidar", times=[T0 + 9 * SECOND])
        assert found["translation.x"].to_pylist() == pytest.approx([10])


def test_a_pose_moves_whole_numbers_flat_clouds_and_scans(tmp_path):
    pose = {"position": {"x": 0.5, "y": -5}}
    fields = [{"name": name, "offset": 2 * n, "type": 3} for n, name in enumerate("xy")]
    cloud = {"point_stride": 4, "fields": fields, "data": np.array([1, 2], "<u2").tobytes()}
    scan = {"start_angle": 0, "end_angle": np.pi / 2, "ranges": [1, np.nan, 2]}
    messages = [
        foxglove("/cloud", "PointCloud", T0, pose=pose, **cloud),
        foxglove("/scan", "LaserScan", T0, pose=pose, **scan),
    ]
    bag = write_raw(tmp_path / "a.mcap", messages)
    for topic, points in (("/cloud", [[1.5, -3, 0]]), ("/scan", [[1.5, -5, 0], [0.5, -3, 0]])):
        found = thadam_ros.extract(bag, topic).select(list("xyz"))
        assert pytest.approx(np.array(points), abs=1e-6) == np.array(found.columns).T


def test_a_header_of_another_kind_is_not_one_without_stamps(tmp_path):
    more = """message_type { name: "H"
      field { number: 1 name: "timestamp_sec" type: TYPE_DOUBLE } field { number: 2 name: "frame_id" type: TYPE_STRING } }"""
    kind = kind_of('name: "header" type: TYPE_MESSAGE type_name: ".H"', more=more)
    headers = ({"timestamp_sec": 1 + n / 10, "frame_id": "a"} for n in range(100))
    messages = [
        packed("/t", T0 + n * SECOND // 10, kind(header=own)) for n, own in enumerate(headers)
    ]
    assert list(thadam_ros.check(write_raw(tmp_path / "a.mcap", messages))) == []
