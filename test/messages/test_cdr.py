"""The decoder against bytes from real rclpy and from rosbags."""

import array
import random
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demo.messages import STORE, definition
from support import require_module
from support.bags import JOINTS, POSE, STRING, TF, message, reference_value
from support.pipelines import plain, same
from thadam_ros.messages import cdr
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.paths import leaves_of
from thadam_ros.messages.types import PRIMITIVES, SEQUENCE
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import INTEGER_RANGES
from thadam_ros.model.times import TimeFormat

TEST_MSGS = "Arrays BasicTypes BoundedPlainSequences BoundedSequences Builtins Constants Defaults Empty MultiNested Nested Strings UnboundedSequences WStrings"


def type_of(name, text=None):
    schema = (definition(name) if text is None else text).encode()
    return Definitions().of(Channel("/t", name, "cdr", "ros2msg", schema))


def decode(kind, payloads):
    """Every leaf of each payload, or its error code."""
    zeros = [0] * len(payloads)
    decoded = cdr.decode_cdr(kind, MessageBatch.of([], zeros, payloads, zeros, zeros))
    results = {int(row): code for rows, code, _ in decoded.failures for row in rows}
    for rows, view in decoded.views:
        table = pa.table(
            {"": rows}
            | {f.name: view.read(f.tokens, f.type, TimeFormat()).values for f in leaves_of(kind)}
        )
        table.validate(full=True)
        results |= {values.pop(""): values for values in plain(table)}
    return [results[row] for row in range(len(payloads))]


def by_rosbags(name, payload):
    value = STORE.deserialize_cdr(payload, name)
    return {leaf.name: reference_value(value, leaf.tokens) for leaf in leaves_of(type_of(name))}


def values_of(kind):
    """Nested dicts for a test_msgs type. Its bounds are 3 elements and 22 characters."""
    if not isinstance(kind, str):
        return st.fixed_dictionaries({m.name: member_values(m) for m in kind.members})
    base = PRIMITIVES[kind]
    if base in INTEGER_RANGES:
        return st.integers(*INTEGER_RANGES[base])
    letters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff\ufffe")
    others = {"bool": st.booleans(), "str": st.text(letters, max_size=5)}
    return (
        others[base]
        if base in others
        else st.floats(width=int(base[1:]), allow_infinity=False, allow_nan=False)
    )


def member_values(member):
    element = values_of(member.type)
    if member.length is None:
        return element
    low, high = (0, 3) if member.length == SEQUENCE else (member.length, member.length)
    if not isinstance(member.type, str) and member.type.total_members > 20:
        # Drawing each of these afresh would pass what hypothesis allows one example.
        return st.tuples(element, st.integers(low, high)).map(lambda pair: [pair[0]] * pair[1])
    return st.lists(element, min_size=low, max_size=high)


def to_rclpy(kind, values):
    from thadam_ros.ros.take import message_class

    if isinstance(kind, str):
        return bytes([values]) if kind == "byte" else values
    made = message_class(kind.name)()
    for member in kind.members:
        value = values[member.name]
        value = (
            to_rclpy(member.type, value)
            if member.length is None
            else [to_rclpy(member.type, v) for v in value]
        )
        current = getattr(made, member.name)
        if isinstance(current, np.ndarray):
            value = np.array(value, current.dtype)
        elif isinstance(current, array.array):
            value = array.array(current.typecode, value)
        setattr(made, member.name, value)
    return made


def pick(value, leaf, tokens):
    if tokens and tokens[0] == "*":
        return [pick(item, leaf, tokens[1:]) for item in value]
    if tokens:
        return pick(value[tokens[0]], leaf, tokens[1:])
    if isinstance(value, dict):
        return value["sec"] * 10**9 + value["nanosec"]
    return bytes(value) if leaf.type.base == "bytes" else value


@pytest.mark.parametrize("name", TEST_MSGS.split())
def test_every_test_msgs_type_from_rclpy_decodes_to_its_own_values(name, monkeypatch):
    require_module("test_msgs")
    from rclpy.serialization import serialize_message

    kind = Definitions().of(Channel("/t", f"test_msgs/msg/{name}"))
    payloads, expected = [], []

    @settings(max_examples=6 if name == "MultiNested" else 25)
    @given(values_of(kind))
    def draw(values):
        payloads.append(serialize_message(to_rclpy(kind, values)))
        expected.append({leaf.name: pick(values, leaf, leaf.tokens) for leaf in leaves_of(kind)})

    draw()
    assert [decode(kind, [payload])[0] for payload in payloads] == expected
    assert decode(kind, payloads * 4) == expected * 4
    monkeypatch.setattr(cdr, "_SHARED_MESSAGES", 2)
    for payload, values in zip(payloads, expected, strict=True):
        assert decode(kind, [payload] * 3) == [values] * 3


def transforms(rng, count, names=("a", "bc", "defgh", "")):
    items = [
        {"child_frame_id": rng.choice(names), "transform": {"translation": {"x": rng.random()}}}
        for _ in range(count)
    ]
    return message("/tf", TF, 0, little_endian=rng.random() < 0.7, transforms=items).data


@pytest.mark.parametrize(
    ("messages", "longest", "names"),
    [
        (60, 5, "ab"),
        (2, 700, ["same"]),
        (20, 900, ["one"] * 300 + ["a longer one"]),
        (3, 400, ["", "longer than 8"]),
    ],
)
def test_sequences_of_any_length_in_both_byte_orders(messages, longest, names):
    rng = random.Random(messages)
    payloads = [transforms(rng, rng.randint(0, longest), names) for _ in range(messages)]
    assert decode(type_of(TF), payloads) == [by_rosbags(TF, payload) for payload in payloads]


def test_payloads_of_one_size_need_not_share_a_layout_or_their_strings():
    rng = random.Random(1)

    def joints(*names):
        return message("/j", JOINTS, 0, name=names, position=[1.0, rng.random()]).data

    for kinds in (
        [("abc", "defghij"), ("abcdefg", "hij")],
        [("abc", "def"), ("ghi", "jkl")],
        [("a", "b")],
    ):
        payloads = [joints(*names) for names in kinds] * 1100
        assert len(set(map(len, payloads))) == 1
        assert decode(type_of(JOINTS), payloads) == [by_rosbags(JOINTS, p) for p in payloads]


def test_a_payload_cut_anywhere_is_rejected_and_its_neighbours_are_not():
    whole = transforms(random.Random(1), 3)
    payloads = [part for cut in range(len(whole)) for part in (whole[:cut], whole)]
    results = decode(type_of(TF), payloads)
    assert set(results[::2]) == {"decode.invalid_payload"}
    assert results[1::2] == [by_rosbags(TF, whole)] * len(whole)


@pytest.mark.parametrize("name", [TF, JOINTS, "visualization_msgs/msg/MarkerArray"])
def test_a_corrupt_payload_decodes_as_it_would_alone(name):
    rng = random.Random(2)
    marker = {"ns": "n", "points": [{"x": 1.0}] * 2, "text": "t"}
    whole = {
        TF: transforms(rng, 40),
        JOINTS: message("/j", JOINTS, 0, name=["a", "bc"], position=[1.0, 2.0]).data,
    }.get(name) or message("/m", name, 0, markers=[marker] * 3).data
    payloads = []
    for _ in range(150):
        damaged = bytearray(whole)
        at = rng.randrange(len(whole))
        damaged[at : at + 4] = rng.choice([rng.randbytes(4), b"\xff" * 4, b"\x03\0\0\0"])
        payloads += [bytes(damaged), whole]
    kind = type_of(name)
    results = decode(kind, payloads)
    assert same(results[1::2], [by_rosbags(name, whole)] * 150)
    assert same(results[:80:2], [decode(kind, [payload])[0] for payload in payloads[:80:2]])
    assert "decode.invalid_payload" in results


@pytest.mark.parametrize("count", [2**18, 2**32 - 1])
@pytest.mark.parametrize(
    ("name", "before"),
    [(TF, b""), (STRING, b""), ("std_msgs/msg/Float64MultiArray", bytes(8)), (JOINTS, bytes(12))],
    ids=["messages", "characters", "numbers", "strings"],
)
def test_a_count_that_is_only_a_claim_allocates_nothing(name, before, count):
    """One byte for each element that is claimed would be 12 MiB or more. NumPy's are traced."""
    kind = type_of(name)
    claim = b"\0\1\0\0" + before + struct.pack("<I", count) + bytes(64)
    decode(kind, [b""])  # The first call imports modules, which is not what is measured.
    tracemalloc.start()
    try:
        results = decode(kind, [claim] * 50)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert results == ["decode.invalid_payload"] * 50
    assert peak < 2**20


def test_other_encodings_are_refused_by_name():
    body = message("/p", POSE, 0).data[2:]
    results = decode(type_of(POSE), [b"\0\7" + body, b"\0\3" + body, b"\x28\xb5" + body])
    assert results == ["decode.unsupported_encoding"] * 2 + ["decode.invalid_payload"]


def test_a_string_keeps_its_last_byte_if_that_is_no_terminator():
    payloads = [b"\0\1\0\0\2\0\0\0ab", b"\0\1\0\0\0\0\0\0", b"\0\1\0\0\3\0\0\0a\xff\0"]
    assert decode(type_of(STRING), payloads) == [{"data": "ab"}, {"data": ""}, {"data": "a\ufffd"}]


def test_fixed_elements_are_padded_by_where_they_start():
    text = (
        "uint8 lead\nItem[] items\nuint8 tail\n"
        + "=" * 80
        + "\nMSG: p/Item\nuint8 a\nfloat64 b\nuint8 c\n"
    )
    body = struct.pack("<B3xIB7xdBB6xdBB", 1, 2, 3, 4.5, 6, 7, 8.5, 9, 10)
    expected = {"lead": 1, "items.a": [3, 7], "items.b": [4.5, 8.5], "items.c": [6, 9], "tail": 10}
    assert decode(type_of("p/msg/T", text), [b"\0\1\0\0" + body]) == [expected]
