import math

import pytest
import xxhash

from support import SECOND, T0
from support.bags import JOINTS, STRING, TF, Message, json_message, message, pose
from support.pipelines import Outcome, dataset, document, fields, mistakes, same

MISMATCH, NARROWING = "decode.type_mismatch", "schema.narrowing"


def run(columns, messages, **keys):
    decode = "ros2" if isinstance(messages[0], Message) and messages[0].type != "json" else "json"
    return Outcome(document(dataset(columns, **{"decode": decode, **keys})), messages)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (
            "i8",
            {-128: -128, 127: 127, 3.0: 3},
            [(128, NARROWING), (1.5, MISMATCH), ("1", MISMATCH), (True, MISMATCH)],
        ),
        (
            "u64",
            {2**64 - 1: 2**64 - 1, 0: 0},
            [(2**64, NARROWING), (-1, NARROWING), ([1], MISMATCH)],
        ),
        (
            "i64",
            {2**63 - 1: 2**63 - 1},
            [(2**63, NARROWING), (1e30, NARROWING), (math.nan, MISMATCH)],
        ),
        (
            "f32",
            {0.5: 0.5, 2**24 + 1: 2.0**24, math.inf: math.inf},
            [(1e39, NARROWING), ({}, MISMATCH)],
        ),
        (
            "f64",
            {2**53 + 1: 2.0**53, math.nan: math.nan},
            [(10**400, NARROWING), (False, MISMATCH)],
        ),
        ("bool", {True: True}, [(1, MISMATCH)]),
        ("str", {"é": "é"}, [(1, MISMATCH)]),
        ("bytes", {"AQI=": b"\1\2"}, [("?", MISMATCH), ([256], NARROWING)]),
        ("list<u8>", {(1, None): [1, None], (): []}, [([1, 256], NARROWING), (1, MISMATCH)]),
    ],
)
def test_json_values_fit_their_type_or_reject_only_their_message(kind, good, bad):
    values = [*good, None, *(value for value, _ in bad)]
    for cuts in ((), range(len(values))):
        result = Outcome(
            document(dataset(fields(v=kind))), [{"v": value} for value in values], cuts
        )
        assert same(result["v"], [*good.values(), None])
        assert list(result.rejects.values()) == [code for _, code in bad]


def test_payloads_that_are_not_json_or_not_utf8():
    payloads = [
        b'{"v": "a"}',
        b'{"v": ',
        b"",
        b"[" * 5000,
        b'{"v": "a\xff"}',
        b'\xef\xbb\xbf{"v": "b"}',
    ]
    result = run(fields(v="str"), [json_message("/t", T0, p) for p in payloads])
    assert result["v"] == ["a", "a\ufffd", "b"]
    assert result["_quality_reason"] == [None, "invalid_utf8", None]
    assert result.rejects == dict.fromkeys([1, 2, 3], "decode.invalid_payload")


def test_json_pointers():
    pointers = {
        "literal": "/a.b",
        "nested": "/c.d",
        "escaped": "/e~1f",
        "second": "/g/1/h",
        "past": "/g/5",
    }
    columns = fields(
        **{n: {"type": "i8", "from": p} for n, p in pointers.items()},
        every={"type": "list<i8>", "from": "/g/*/h"},
    )
    (row,) = run(
        columns, [{"a.b": 1, "a": {"b": 0}, "c": {"d": 2}, "e/f": 3, "g": [{"h": 4}, {"h": 5}, {}]}]
    ).rows
    assert [row[name] for name in (*pointers, "every")] == [1, 2, 3, 5, None, [4, 5, None]]


def test_json_inside_a_ros_string():
    messages = [message("/t", STRING, T0, data=text) for text in ('{"v": 1}', "no")]
    result = run(fields(v="i8"), messages, decode="json")
    assert (result["v"], result.rejects) == ([1], {1: "decode.invalid_payload"})


def test_ros_pointers_and_types():
    columns = fields(
        stamp={"type": "ts", "from": "/header/stamp"},
        sec={"type": "i64", "from": "/header.stamp.sec"},
        first={"type": "f32", "from": "/position/0"},
        third={"type": "str", "from": "/name/2"},
        elbow={
            "type": "f64",
            "from": "/position",
            "by_name": "elbow",
            "unit": "rad",
            "convert_to": "deg",
        },
        nothing={"type": "f64", "from": "/positon"},
    )
    states = [
        (["a", "elbow", "c"], [1.0, math.pi, 0.0]),
        (["elbow"], [0.0]),
        (["a"], [2.0]),
        (["elbow", "b"], [1.0]),
        ([], []),
    ]
    result = run(
        columns,
        [
            message("/j", JOINTS, T0, header={"stamp": -SECOND + 5}, name=n, position=p)
            for n, p in states
        ],
    )
    assert (result["stamp"][0], result["sec"][0]) == (-SECOND + 5, -1)
    assert result["first"] == [1.0, 0.0, 2.0, 1.0, None]
    assert result["third"] == ["c", None, None, None, None]
    assert same(result["elbow"], [180.0, 0.0, None, None, None], 1e-12)
    assert result["nothing"] == [None] * 5
    assert "the nearest is /position" in result.warnings[0]


def test_ros_values_that_do_not_fit():
    messages = [pose(T0, x) for x in (1.0, 300.0, 1.5)]
    assert run(fields(pose__position__x="u8"), messages).rejects == {1: NARROWING, 2: MISMATCH}
    assert set(run(fields(pose="f64"), messages).rejects.values()) == {MISMATCH}
    assert set(run(fields(no={"type": "f64", "required": True}), messages).rejects.values()) == {
        "decode.missing_field"
    }


def test_byte_arrays_read_both_ways_and_explode():
    image = [message("/i", "sensor_msgs/msg/Image", T0, data=[1, 2, 255])]
    result = run(fields(data="bytes", wide={"type": "list<i16>", "from": "/data"}), image)
    assert (result["data"], result["wide"]) == ([b"\1\2\xff"], [[1, 2, 255]])
    assert run(fields(v={"type": "u8", "from": ""}), image, explode={"path": "/data"})["v"] == [
        1,
        2,
        255,
    ]


def test_spare_bytes_past_padding_are_flagged():
    good = pose(T0)
    result = run(fields(), [good._replace(data=good.data + bytes(n)) for n in (7, 8)])
    assert (result["_quality_reason"], result["_quality_flags"]) == (
        [None, "trailing_bytes"],
        [0, 128],
    )


def test_a_dataset_over_two_types_keeps_arrival_order():
    joint = message("/b/j", JOINTS, T0 + 1, header={"frame_id": "joint"})
    result = run(
        fields(header__frame_id="str"),
        [pose(T0 + 5, topic="/a/p"), joint, pose(T0, topic="/a/p"), pose(T0, topic="/a/p/deeper")],
        topic="+/+",
        identity={"who": {"id": 100, "template": "{node_id}:{topic.0}"}},
    )
    assert result["header.frame_id"] == ["map", "joint", "map"]
    assert result["who"] == ["test:a", "test:b", "test:a"]
    assert result["_position"] == [0, 1, 2]


def test_explode_gives_each_element_its_stamp_index_and_id():
    def tf(*stamps):
        return message(
            "/tf",
            TF,
            T0,
            transforms=[{"header": {"stamp": s}, "child_frame_id": str(s)} for s in stamps],
        )

    columns = fields(
        child_frame_id="str", first={"type": "str", "from": "^/transforms/0/child_frame_id"}
    )
    result = run(
        columns, [tf(5, 0), tf(), tf(7)], explode={"path": "/transforms", "index_field": "i"}
    )
    assert [(r["i"], r["child_frame_id"], r["first"], r["_header_time"]) for r in result.rows] == [
        (0, "5", "5", 5), (1, "0", "5", None), (0, "7", "7", 7),
    ]  # fmt: skip
    place = xxhash.xxh3_128_digest(bytes(16) + (2).to_bytes(8, "little"))
    assert result["_event_id"][2] == xxhash.xxh3_128_digest(place + bytes(8))
    assert len(set(result["_event_id"])) == result.tally.accepted == 3


def test_explode_through_nested_arrays():
    path = message(
        "/m",
        "visualization_msgs/msg/MarkerArray",
        T0,
        markers=[{"points": [{"x": 1.0}, {"x": 2.0}]}, {"points": [{"x": 3.0}]}],
    )
    nested = {"markers": [{"points": [{"x": 1}, {"x": 2}]}, {"points": [{"x": 3}]}]}
    for source in (path, nested):
        assert (
            run(fields(x="f64"), [source] * 2, explode={"path": "/markers/*/points"})["x"]
            == [1, 2, 3] * 2
        )
        assert (
            run(fields(x="f64"), [source] * 2, explode={"path": "/markers/1/points"})["x"]
            == [3] * 2
        )


def test_one_bad_element_rejects_its_whole_message():
    result = run(
        fields(v={"type": "i8", "from": ""}),
        [{"a": [1, "x"]}, {"a": [2]}, {"a": 3}, {}],
        explode={"path": "/a"},
    )
    assert (result["v"], result.rejects) == ([2], {0: MISMATCH, 2: MISMATCH})


def test_a_nested_value_that_is_no_list_rejects_its_message():
    inner = [[[1], 7], [[2], None, [3]], [8], [], [[4], {"x": 9}], [[5]]]
    result = run(
        fields(v={"type": "i8", "from": ""}),
        [{"a": [{"b": value} for value in values]} for values in inner],
        explode={"path": "/a/*/b"},
    )
    assert (result["v"], result.rejects) == ([2, 3, 5], dict.fromkeys([0, 2, 4], MISMATCH))


@pytest.mark.parametrize(
    ("value", "is_rounded"),
    [(2**53, False), (2**60, False), (2**53 + 1, True), (-(2**70) - 1, True), (1e300, False)],
)
def test_a_json_integer_that_f64_rounds_gives_a_warning(value, is_rounded):
    result = run(fields(v="f64", many="list<f64>"), [{"v": value, "many": [0.5, value]}, {"v": 1}])
    assert (result["v"], result["_quality_status"]) == ([float(value), 1], ["good", "good"])
    warned = [name for name in ("v", "many") if any(f"d: {name} " in w for w in result.warnings)]
    assert warned == (["v", "many"] if is_rounded else [])


def test_keys_are_encoded_unambiguously():
    pairs = [("ab", "c"), ("a", "bc"), ("ab", "c"), ("ab", None)]
    result = run(
        fields(a="str", b="str"), [{"a": a, "b": b} for a, b in pairs], event_id={"key": ["a", "b"]}
    )
    assert result["_event_id"] == [
        xxhash.xxh3_128_digest(k) for k in (b"2:ab1:c", b"1:a2:bc", b"2:ab1:c")
    ]
    assert result.rejects == {3: "decode.missing_field"}


@pytest.mark.parametrize(
    ("rule", "text", "expected"),
    [
        ({"unit": "s"}, "1780000000.123456789", T0 + 123456789),
        ({"unit": "s"}, '"1780000000.5"', T0 + SECOND // 2),
        ({"unit": "ms"}, "1780000000001", T0 + 10**6),
        ({"unit": "us"}, "0", 0),
        ({"unit": "ns"}, '{"sec": 1780000000, "nanosec": 7}', T0 + 7),
        ({"unit": "rfc3339"}, '"2026-05-28T22:26:40.000000001+02:00"', T0 + 1),
        ({"unit": "rfc3339", "default_offset": "-01:30"}, '"2026-05-28 18:56:40"', T0),
        ({"unit": "rfc3339"}, '"2026-05-28T20:26:40"', None),
        ({"unit": "rfc3339"}, '"2026-02-30T20:26:40Z"', None),
        ({"unit": "rfc3339"}, "1780000000", None),
        ({"unit": "s"}, "1780000000000", None),
        ({"unit": "s"}, '"soon"', None),
        ({"unit": "s"}, "NaN", None),
    ],
)
def test_time_forms(rule, text, expected):
    result = run(
        fields(),
        [json_message("/t", T0, f'{{"t": {text}}}'.encode())],
        time={"field": "/t", **rule},
    )
    assert (result["_event_time"], result.rejects) == (
        ([], {0: "decode.invalid_time"}) if expected is None else ([expected], {})
    )


def test_missing_and_skewed_times_are_flagged_and_never_corrected():
    stamps = [T0 - 5 * SECOND, T0 + 5 * SECOND + 1, 0]
    messages = [pose(T0, stamp=stamp) for stamp in stamps]
    result = run(fields(), messages, time={"field": "/header.stamp", "max_skew": "5s"})
    assert result["_event_time"] == [*stamps[:2], None]
    assert result["_quality_reason"] == [None, "clock_skew", "missing_time"]
    assert result["_quality_flags"] == [0, 2, 4]
    simulated = run(
        fields(), messages, time={"field": "/header.stamp", "max_skew": "5s", "domain": "sim"}
    )
    assert (simulated["_event_time"], set(simulated["_quality_status"])) == (stamps, {"good"})


@pytest.mark.parametrize(
    ("unit", "target", "value", "expected"),
    [
        ("mV", "V", 12345, 12.345), ("dCel", "Cel", 215, 21.5), ("Cel", "K", 20, 293.15), ("[degF]", "Cel", 212, 100),
        ("deg/s", "rad/s", 180, math.pi), ("[g]", "m/s2", 2, 19.6133), ("mA.h", "C", 1000, 3600), ("N.m", "J", 3, 3),
        ("[psi]", "kPa", 1, 6.894757293168361), ("bar", "hPa", 1, 1000), ("[ft_i]", "[in_i]", 2, 24), ("%", "1", 50, 0.5),
        ("km/h", "m/s", 36, 10), ("min", "ms", 1, 60000), ("cm3", "mL", 7, 7), ("/min", "Hz", 120, 2), ("W/(m.K)", "mW/m/K", 1, 1000),
    ],
)  # fmt: skip
def test_units_convert_element_wise(unit, target, value, expected):
    result = run(
        fields(v={"type": "list<f64>", "unit": unit, "convert_to": target}),
        [{"v": [value, None]}, {}],
    )
    assert same(result["v"], [[float(expected), None], None], 1e-12)
    assert result.arrow.schema.field("v").metadata[b"unit"] == target.encode()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"columns": fields(v={"type": "f64", "unit": "V", "convert_to": "m"})},
            "cannot be converted",
        ),
        ({"columns": fields(v={"type": "f64", "unit": "degC"})}, "did you mean 'Cel'"),
        ({"columns": fields(v={"type": "f64", "unit": "Cel/s"})}, "use K"),
        ({"columns": fields(v={"type": "f64", "from": "^/v"})}, "nothing is exploded"),
        ({"columns": fields(v={"type": "f64", "from": "/a/*/v"})}, "declare list<f64>"),
        ({"columns": fields(v="f64", V="f64")}, "collides"),
        ({"columns": fields(ingest_date="str")}, "partition column"),
        ({"dedup": {"window": "1s"}}, "add event_id"),
        ({"time": {"domain": "utc"}}, "exactly one"),
        ({"time": {"field": "/t"}}, "needs its unit"),
        (
            {"topic": "/+/odom", "identity": {"r": {"id": 100, "template": "{topic.0}"}}},
            "the first name is {topic.1}",
        ),
        (
            {"topic": "/+/odom", "identity": {"r": {"id": 100, "template": "{topic.3}"}}},
            "no level 3",
        ),
    ],
)
def test_mistakes_in_a_dataset(keys, words):
    assert words in mistakes(document(dataset(**{"columns": fields(), **keys})))


def test_json_that_is_parsed_in_pieces_keeps_its_order_and_its_rejects():
    messages = [{"n": "wrong" if n % 7 == 0 else n, "pad": "x" * 100_000} for n in range(35)]
    result = Outcome(document(dataset(fields(n="i32"))), messages)
    assert result["n"] == [n for n in range(35) if n % 7]
    assert list(result.rejects) == list(range(0, 35, 7))
