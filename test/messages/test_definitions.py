import json
import os
from contextlib import closing
from pathlib import Path

import pytest

from support import T0, require_module
from support.bags import Message, write_db3
from thadam_ros import read_bag
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.dialects import ROS2
from thadam_ros.messages.idl_text import parse_idl
from thadam_ros.messages.msg_text import parse_interface, render_bundle
from thadam_ros.messages.paths import leaves_of
from thadam_ros.messages.types import (
    SEQUENCE,
    Constant,
    DefinitionError,
    FieldDeclaration,
    full_name,
)
from thadam_ros.model.batch import Channel

RULE = "\n" + "=" * 80 + "\nMSG: "


def resolved(name, text="", **options):
    return Definitions(**options).of(Channel("/t", name, "cdr", "ros2msg", text.encode()))


def installed(pattern):
    require_module("rosidl_adapter")
    prefixes = os.environ["AMENT_PREFIX_PATH"].split(os.pathsep)
    files = [path for prefix in prefixes for path in Path(prefix).glob(f"share/*/{pattern}")]
    assert files
    return [("/".join((*path.parts[-3:-1], path.stem)), path) for path in files]


def constants_first(declared):
    return sorted(declared, key=lambda own: not isinstance(own, Constant))


def test_every_installed_msg_file_reads_as_rosidl_adapter_reads_it():
    files = installed("msg/*.msg")
    from rosidl_adapter.parser import parse_message_file

    for name, path in files:
        parsed = parse_message_file(name.split("/")[0], str(path))
        expected = [Constant(own.name, own.type, own.value) for own in parsed.constants]
        for field in parsed.fields:
            kind = field.type
            length = (
                kind.array_size
                if kind.is_fixed_size_array()
                else SEQUENCE
                if kind.is_array
                else None
            )
            expected.append(
                FieldDeclaration(field.name, full_name(kind.type, kind.pkg_name or ""), length)
            )
        assert constants_first(parse_interface(name, path.read_text())[name]) == expected


@pytest.mark.parametrize("kind", ["msg", "srv", "action"])
def test_every_installed_idl_file_agrees_with_its_source(kind):
    def normal(types):
        return {
            name: [
                (
                    f.name,
                    {"char": "uint8"}.get(f.type, f.type),
                    getattr(f, "length", None),
                    getattr(f, "value", None),
                )
                for f in constants_first(fields)
                if "at_least_one" not in f.name
            ]
            for name, fields in types.items()
        }

    for name, path in installed(f"{kind}/*.{kind}"):
        if (idl := path.with_suffix(".idl")).exists():
            assert normal(parse_idl(name, idl.read_text())) == normal(
                parse_interface(name, path.read_text())
            )


def test_constants_defaults_and_bounds():
    text = 'int32 A=1\r\nstring B = "x # y"\nstring<=5[<=2]\tnames ["a=b"] # note\nwstring w\nP[2] p\ntime t\n'
    assert parse_interface("pkg/msg/T", text)["pkg/msg/T"] == [
        Constant("A", "int32", 1),
        Constant("B", "string", '"x'),  # As in ROS, a comment may begin within quotes.
        FieldDeclaration("names", "string", SEQUENCE),
        FieldDeclaration("w", "wstring"),
        FieldDeclaration("p", "pkg/msg/P", 2),
        FieldDeclaration("t", "builtin_interfaces/msg/Time"),
    ]


def test_a_type_is_resolved_by_package_and_name():
    text = f"a/Point first\nb/Point second{RULE}a/Point\nint8 x{RULE}b/msg/Point\nstring y"
    kind = resolved("c/T", text)
    assert [m.type.members[0].type for m in kind.members] == ["int8", "string"]
    assert render_bundle(resolved("c/T", render_bundle(kind))) == render_bundle(kind)


def test_service_and_action_events_are_derived(no_workspace):
    event = resolved("p/srv/Add_Event", "int64 a\n---\nint64 sum")
    assert [m.name for m in event.members] == ["info", "request", "response"]
    result = resolved("p/action/Go_GetResult_Event", "int8 a\n---\nint16 b\n---\nint32 c")
    assert result.by_name["response"].type.by_name["result"].type.members[0].type == "int16"


def test_the_order_of_sources(tmp_path, monkeypatch):
    for place, text in (
        ("mine/src/any_folder", "int8 mine"),
        ("ws/share/std_msgs", "int8 workspace"),
    ):
        (tmp_path / place / "msg").mkdir(parents=True)
        (tmp_path / place / "msg" / "String.msg").write_text(text)
    (tmp_path / "mine/src/any_folder/package.xml").write_text(
        "<package><name>std_msgs</name></package>"
    )
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path / "ws"))

    def first(text="", **options):
        return resolved("std_msgs/msg/String", text, **options).members[0].name

    both = {"msg_dirs": [tmp_path / "mine"], "distro": "jazzy"}
    assert [first("int8 own", **both), first(**both), first(distro="jazzy"), first()] == [
        "own",
        "mine",
        "data",
        "workspace",
    ]


def test_the_recording_distro_decides_a_standard_type(no_workspace):
    assert "variance" not in resolved("sensor_msgs/msg/Range", distro="humble").by_name
    assert "variance" in resolved("sensor_msgs/msg/Range", distro="jazzy").by_name


def chain(depth, line="T{next} a"):
    parts = [line.format(next=i + 1) for i in range(depth - 1)] + ["int8 x"]
    return parts[0] + "".join(f"{RULE}p/T{i}\n{part}" for i, part in enumerate(parts[1:], 1))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("T0 again", "contains itself"),
        (chain(33), "deeper than 32"),
        (chain(30, "T{next} a\nT{next} b"), "65,536 fields"),
        ("float64[99999999999] x", "larger than 1 GiB"),
        ("int8[0] x", "length 0"),
        ("int8 x\nint8 x", "two fields"),
        ("int8 x\n???", "line 2"),
        ("other/Thing x", "--msg-dir"),
        ("#" * (4 * 2**20 + 1), "4 MiB"),
    ],
    ids=range(9),
)
def test_bad_definitions_are_refused_with_the_cause(text, words):
    with pytest.raises(DefinitionError, match=words):
        resolved("p/msg/T0", text)


def test_the_deepest_nesting_allowed():
    assert resolved("p/msg/T0", chain(32)).nesting == 32


def test_a_type_name_cannot_reach_outside_the_folders(tmp_path, monkeypatch):
    (tmp_path / "share").mkdir()
    (tmp_path / "msg").mkdir()
    (tmp_path / "msg" / "Secret.msg").write_text("int8 x")
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path))
    with pytest.raises(DefinitionError):
        resolved("../msg/Secret")


def layout(kind):
    """Each leaf's name and type."""
    return {leaf.name: str(leaf.type) for leaf in leaves_of(kind)}


BAR = "=" * 80
POINT = {"a": "i32", "p.x": "f64"}


@pytest.mark.parametrize(
    "text",
    [
        f"P p\nint32 a\n{BAR}\nMSG: q/P\nfloat64 x",
        f"P p\nint32 a{BAR}\nMSG: q/P\nfloat64 x",
        f"P p\nint32 a # note{BAR}\nMSG: q/P\nfloat64 x{BAR}",
        f"P p\nint32 a\n{BAR}MSG: q/msg/P\nfloat64 x\n{BAR}\n",
        f"\ufeffP p\r\nint32 a\r\n{BAR}\r\n\r\nMSG:q/P \r\nfloat64 x\0",
        f"P p\rint32 a\r{BAR}\rMSG: q/P\rfloat64 x",
        f"# made by a tool\n{BAR}\nMSG: q/P\nfloat64 x\n{BAR}\nMSG: q/T\nP p\nint32 a",
        f"P p\nint32 a\n{BAR}\nMSG: fastdds/P\nfloat64 x",
        f"m::P p\nint32 a\n{BAR}\nMSG: fastdds/m::P\nfloat64 x",
        f"q/msg/P p\nint32 a\n{BAR}\nMSG: fastdds/q/msg/P\nfloat64 x",
        f"P p\nint32 a\n{BAR}\nMSG: q/P\nfloat64 x\n{BAR}\nMSG: q/P\nfloat64 x # again",
        f"P p\nint32 a\n{BAR}\nMSG: q/P\n\n{BAR}\nIDL: q/P\nmodule q {{ module msg {{ struct P {{ double x; }}; }}; }};",
    ],
    ids=range(12),
)
def test_the_parts_of_a_schema_however_they_are_joined(text):
    assert layout(resolved("q/msg/T", text)) == POINT


@pytest.mark.parametrize(
    "text",
    [
        "int32 a int32 b",
        "int32[] a int32 b",
        "bool a bool b",
        "uint8 A=1 uint8 b",
        "float64 z==== float64 w",
        f"P p int32 a{RULE}q/P\nint8 x",
        f"P p{RULE}q/P float64 x",
        f"P p{RULE}q/P\nint8 x{RULE}q/P\nint8 x\nint8 y",
    ],
    ids=range(8),
)
def test_no_field_is_dropped_in_silence(text):
    with pytest.raises(DefinitionError, match=r"not a field|in two ways"):
        resolved("q/msg/T", text)


DDS = """
module builtin_interfaces { module msg { module dds_ {
  @extensibility(FINAL) struct Time_ { long sec; unsigned long nanosec; };
}; }; };
module q { module msg { module dds_ {
  struct T_;
  struct P_ { double x_; };
  struct Base_ { builtin_interfaces::msg::dds_::Time_ stamp; };
  @extensibility(FINAL) struct T_ : Base_ { q::msg::dds_::P_ p; sequence<P_, 3> more; };
}; }; };"""


def test_idl_as_dds_recorder_writes_it():
    def of(name, text):
        return layout(Definitions().of(Channel("rt/t", name, "cdr", "omgidl", text.encode())))

    assert of("q::msg::dds_::T_", DDS) == {"stamp": "ts", "p.x": "f64", "more.x": "list<f64>"}
    plain = "struct P { double x; }; module m { struct T { long a; P p; }; }; struct U { m::T t; };"
    assert (of("m::T", plain), of("U", plain)) == (POINT, {"t.a": "i32", "t.p.x": "f64"})
    with pytest.raises(DefinitionError, match="@optional"):
        of("T", "struct T { @optional long a; };")


@pytest.mark.parametrize(
    ("topic", "name", "last"),
    [
        ("/add/_service_event", "p/srv/Add", "response"),
        ("/go/_action/feedback", "p/action/Go", "feedback"),
        ("/go/_action/get_result/_service_event", "p/action/Go", "response"),
    ],
)
def test_a_channel_may_be_named_for_its_service_or_action(topic, name, last, no_workspace):
    text = b"int8 a\n---\nint8 b" + b"\n---\nint8 c" * ("action" in name)
    assert Definitions().of(Channel(topic, name, "cdr", "ros2msg", text)).members[-1].name == last


def test_a_database_may_store_a_definition_under_its_service(tmp_path, no_workspace):
    event = b"\0\1\0\0" + bytes(40) + b"\1\0\0\0\7\0\0\0" + bytes(4)
    bag = tmp_path / "a.db3"
    with closing(
        write_db3(bag, [Message("/add/_service_event", "p/srv/Add_Event", T0, event)])
    ) as db:
        db.execute(
            "CREATE TABLE message_definitions(topic_type, encoding, encoded_message_definition)"
        )
        db.execute(
            "INSERT INTO message_definitions VALUES ('p/srv/Add', 'ros2msg', ?)", ["int8 a\n---"]
        )
        db.commit()
    assert read_bag(bag)["/add/_service_event"]["request.a"].to_pylist() == [[7]]


def test_every_installed_type_has_the_hash_that_ros_gave_it():
    described = [json.loads(path.read_text()) for _, path in installed("*/*.json")]
    hashes = {
        h["type_name"]: h["hash_string"] for own in described for h in own.get("type_hashes", ())
    }
    of_messages = {
        name: own for name, own in hashes.items() if "/msg/" in name or name.endswith("_Event")
    }
    assert len(of_messages) > 100
    for definitions in (Definitions(), Definitions(distro="jazzy")):
        found = {name: definitions.version(Channel("/t", name), ROS2) for name in of_messages}
        assert {
            name: own.hash for name, own in found.items() if own.sources
        }.items() - hashes.items() == set()
