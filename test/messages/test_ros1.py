"""The decoder of ROS 1 against random types and values that rosbags writes."""

import random

import numpy as np
import pytest
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import thadam_ros
from demo.messages import build
from support import SECOND, T0
from support.bags import Message, reference_value
from support.pipelines import column, plain, same
from support.ros1 import NOETIC, write_ros1
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.dialects import ROS1
from thadam_ros.messages.paths import leaves_of
from thadam_ros.model.batch import Channel

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
PRIMITIVES = [*INTEGERS, "bool", "byte", "char", "float32", "float64", "string", "time", "duration"]


def random_types(rng):
    """The fields of some types, each of which may hold those before it."""
    types = {"p/Nothing": []}
    for number in range(rng.randint(1, 3)):
        kinds = [*PRIMITIVES, *2 * list(types)]
        types[f"p/T{number}"] = [
            (rng.choice(kinds), rng.choice(["", "", "[]", "[]", "[2]"]), f"f{place}")
            for place in range(rng.randint(1, 6))
        ]
    return types


def random_value(rng, shapes, kind, brackets, types):
    """`shapes` decides each length, so that messages can be given one layout."""
    if brackets:
        length = 2 if brackets == "[2]" else shapes.choice([0, 1, 3])
        return [random_value(rng, shapes, kind, "", types) for _ in range(length)]
    if kind in types:
        return {n: random_value(rng, shapes, own, many, types) for own, many, n in types[kind]}
    if kind in ("time", "duration"):
        return rng.randrange(2**31 * SECOND)
    if kind == "string":
        return "".join(rng.choices("ab\0", k=shapes.randint(0, 4))) + shapes.choice(["", "é"])
    if kind.startswith("float"):
        return float(np.dtype(kind).type(rng.gauss(0, 1e6)))
    if kind == "bool":
        return rng.random() < 0.5
    limits = np.iinfo({"byte": "int8", "char": "uint8"}.get(kind, kind))
    return rng.randint(0 if kind in ("byte", "char") else limits.min, min(limits.max, 2**64 - 1))


@pytest.mark.parametrize("seed", range(40))
def test_random_types_and_values_come_back(seed, tmp_path):
    rng = random.Random(seed)
    types = random_types(rng)
    store = get_typestore(Stores.ROS1_NOETIC)
    for name, fields in types.items():
        text = "\n".join(f"{kind}{brackets} {field}" for kind, brackets, field in fields)
        store.register(get_types_from_msg(text, name))
    root = list(types)[-1]
    kind = root.replace("/", "/msg/")
    is_one_layout = seed % 8 == 0
    payloads = []
    for _ in range(1100 if is_one_layout else 40):
        values = random_value(rng, random.Random(seed) if is_one_layout else rng, root, "", types)
        payloads.append(bytes(store.serialize_ros1(build(kind, values, store), kind)))
    messages = [Message("/t", kind, T0 + number, own) for number, own in enumerate(payloads)]
    bag = write_ros1(tmp_path / "a.bag", messages, rng.choice([None, "bz2", "lz4"]), store=store)

    rows = plain(thadam_ros.read_bag(bag, with_blobs=True)["/t"])
    text, md5sum = store.generate_msgdef(kind)
    message = Definitions().of(Channel("/t", root, "ros1", "ros1msg", text.encode()), ROS1)
    expected = [store.deserialize_ros1(own, kind) for own in payloads]
    assert column(rows, "_quality_status") == ["good"] * len(payloads)
    for leaf in leaves_of(message):
        values = [reference_value(own, leaf.tokens) for own in expected]
        if leaf.member.type == "int8" and leaf.member.length:
            values = _as_lists(values)
        assert same(column(rows, leaf.name), values), leaf.name

    (folder := tmp_path / "p/msg").mkdir(parents=True)
    for name, fields in types.items():
        (folder / f"{name[2:]}.msg").write_text("\n".join(f"{k}{b} {f}" for k, b, f in fields))
    found = Definitions([tmp_path]).version(Channel("/t", root, "ros1"), ROS1)
    assert found.hash == md5sum


def _as_lists(value):
    if isinstance(value, bytes):
        return list(value)
    return list(map(_as_lists, value)) if isinstance(value, list) else value


def test_what_ros1_means_otherwise_than_ros2(tmp_path):
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("byte b\ntime t\nduration d\nstring s", "p/T"))
    payload = b"\xff" + b"\xff\xff\xff\xff\1\0\0\0" + b"\xff\xff\xff\xff" * 2 + b"\2\0\0\0a\0"
    messages = [Message("/t", "p/msg/T", T0, own) for own in (payload, payload + b"\0")]
    rows = plain(thadam_ros.read_bag(write_ros1(tmp_path / "a.bag", messages, store=store))["/t"])
    assert [rows[0][name] for name in "btds"] == [-1, (2**32 - 1) * SECOND + 1, -SECOND - 1, "a\0"]
    assert column(rows, "_quality_reason") == [None, "trailing_bytes"]


def test_the_hash_of_every_standard_type_is_that_of_rosbags():
    for name in NOETIC.fielddefs:
        if not name.startswith("builtin_interfaces"):
            found = Definitions().version(Channel("/t", name, "ros1"), ROS1)
            assert found.hash == NOETIC.generate_msgdef(name)[1], name
