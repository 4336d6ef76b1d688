import math

import pytest

from support import T0
from support.bags import json_message
from support.pipelines import Outcome, dataset, document, fields, mistakes, parse, save

COLUMNS = fields(n="i32", u="u64", f="f32", s="str", l="list<f64>", b="bool", t="ts")
ROWS = [
    {"n": 0, "u": 2**64 - 1, "f": 0.1, "s": "a", "l": [1, 2], "b": True, "t": T0},
    {"n": 1, "u": 2**64 - 2, "f": math.nan, "s": "b", "l": [1, 9], "b": False, "t": T0 + 1},
    {"n": 2, "u": 0, "f": -0.0, "s": "", "l": []},
    {"n": 3},
]
FLAG = {
    "kind": "validate",
    "rules": [{"field": "l", "max": 5, "flag": "STALE", "status": "uncertain"}],
}


def steps(*listed, columns=COLUMNS):
    return document(dataset(columns), listed)


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"field": "u", "eq": 2**64 - 1}, [0]),
        ({"field": "u", "gt": 2**64 - 2}, [0]),
        ({"field": "u", "ge": -5}, [0, 1, 2]),
        ({"field": "u", "lt": 2**70}, [0, 1, 2]),
        ({"field": "n", "le": 1.5}, [0, 1]),
        ({"field": "n", "eq": 1.5}, []),
        ({"field": "n", "lt": math.inf}, [0, 1, 2, 3]),
        ({"field": "f", "eq": 0.1}, [0]),
        ({"field": "f", "ne": 0.1}, [1, 2, 3]),
        ({"field": "f", "in": [0, 0.1]}, [0, 2]),
        ({"field": "u", "in": [2**64 - 2, -1, 0.5]}, [1]),
        ({"field": "s", "in": ["a", ""]}, [0, 2]),
        ({"field": "s", "gt": "a"}, [1]),
        ({"field": "s", "null": True}, [3]),
        ({"not": {"field": "s", "eq": "a"}}, [1, 2, 3]),
        ({"field": "l", "min": 1, "max": 2}, [0, 2]),
        ({"field": "b", "eq": False}, [1]),
        ({"field": "t", "gt": "2026-05-28T20:26:40Z"}, [1]),
        (
            {
                "any": [
                    {"field": "n", "eq": 3},
                    {"all": [{"field": "n", "min": 1}, {"field": "s", "ne": ""}]},
                ]
            },
            [1, 3],
        ),
        ({"field": "quality.status", "lt": "uncertain"}, [0, 2, 3]),
        ({"field": "quality.flags", "eq": "STALE"}, [1]),
        ({"field": "quality.flags", "ne": "STALE"}, [0, 2, 3]),
        ({"field": "quality.flags", "eq": 32}, [1]),
        ({"field": "quality.reason", "eq": "out_of_range:l"}, [1]),
    ],
    ids=str,
)
def test_filter(where, kept):
    assert Outcome(steps(FLAG, {"kind": "filter", "where": where}), ROWS)["n"] == kept


def test_identity_levels_can_be_filtered_renamed_and_looked_up(tmp_path):
    (tmp_path / "t.csv").write_text("who,size\nb,2\n")
    listed = [
        {
            "kind": "filter",
            "where": {"all": [{"field": "r", "ge": "b"}, {"field": "r", "in": ["b", "c"]}]},
        },
        {"kind": "rename", "fields": {"r": "who"}},
        {
            "kind": "enrich",
            "file": "t.csv",
            "key": {"field": "who"},
            "add": [{"name": "size", "type": "u8"}],
        },
        {"kind": "on_change", "fields": ["who"]},
    ]
    content = document(dataset([], identity={"r": {"id": 100, "template": "{topic.0}"}}), listed)
    result = Outcome(content, [json_message(f"/{name}", T0, {}) for name in "abcdb"], base=tmp_path)
    assert (result["who"], result["size"]) == (["b", "c"], [2, None])


def test_the_worst_status_wins_and_its_first_finding_is_the_reason():
    rules = [{"field": "f", "min": 0, "max": 0.1}, {"field": "n", "max": 0, "flag": "INVALID"}]
    result = Outcome(steps(FLAG, {"kind": "validate", "rules": rules}), ROWS)
    assert result["_quality_status"] == ["good", "bad", "bad", "bad"]
    assert result["_quality_reason"] == [None, "out_of_range:f", "out_of_range:n", "out_of_range:n"]
    assert result["_quality_flags"] == [0, 32 | 1 | 256, 256, 256]


def test_rename_project_and_cast_keep_ids():
    result = Outcome(
        steps(
            {"kind": "rename", "fields": {"n": "f", "f": "n"}},
            {"kind": "project", "fields": ["n", "f"]},
            {"kind": "cast", "fields": {"f": "i64", "n": "f64"}},
        ),
        ROWS,
    )
    own = [
        (f.name, str(f.type), f.metadata[b"PARQUET:field_id"])
        for f in result.arrow.schema
        if f.name[0] != "_"
    ]
    assert own == [("n", "double", b"1002"), ("f", "int64", b"1000")]
    assert result["f"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("place", "turn"), [("position", "orientation"), ("translation", "rotation")]
)
def test_pose(place, turn):
    names = [f"pose__{place}__{a}" for a in "xyz"] + [f"pose__{turn}__{a}" for a in "xyzw"]

    def one(x=0, w=1, frame="map"):
        return {
            "pose": {place: {"x": x, "y": 0, "z": 0}, turn: {"x": 0, "y": 0, "z": 0, "w": w}},
            "header": {"frame_id": frame},
        }

    messages = [
        one(w=1.0009),
        one(w=None),
        one(x=math.inf, w=2),
        one(w=math.nan),
        one(w=1.002, frame=""),
        one(frame=None),
    ]
    result = Outcome(
        steps(
            {"kind": "pose"}, columns=fields(header__frame_id="str", **dict.fromkeys(names, "f64"))
        ),
        messages,
    )
    assert list(zip(result["_quality_reason"], result["_quality_flags"], strict=True)) == [
        (None, 0), ("pose_missing_field", 256), ("pose_not_finite", 257), ("pose_not_finite", 256),
        ("quaternion_not_unit", 257), ("missing_frame_id", 256),
    ]  # fmt: skip


def test_joint_state():
    messages = [
        {"name": ["a", "b"], "position": [1, 2], "effort": [math.nan, 1]},
        {"name": ["a", "a"], "position": [1]},
        {"name": ["a", "b", "a"]},
        {"name": ["a"], "position": [math.nan]},
        {"name": ["a"], "effort": [math.inf]},
        {},
    ]
    content = steps(
        {"kind": "joint_state", "allow_nan": ["effort"]},
        columns=fields(name="list<str>", position="list<f64>", effort="list<f32>"),
    )
    assert Outcome(content, messages)["_quality_reason"] == [
        None, "joint_state_length_mismatch", "duplicate_joint_name", "joint_state_not_finite", "joint_state_not_finite", None,
    ]  # fmt: skip
    assert Outcome(content, [messages[2]] * 4)["_quality_reason"] == ["duplicate_joint_name"] * 4


@pytest.mark.parametrize("cuts", [[], [1, 2]])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_time_whose_window_would_overflow_is_rejected(sign, cuts):
    step = {"kind": "window", "size": "10s", "time": "event", "aggregates": [{"fn": "count"}]}
    content = document(dataset([], time={"field": "/t", "unit": "ns"}), [step])
    result = Outcome(content, [{"t": T0}, {"t": sign * (2**63 - 10**6)}, {"t": T0}], cuts)
    assert (result["count"], result.rejects) == ([2], {1: "schema.narrowing"})


def test_stddev_survives_a_large_mean():
    step = {
        "kind": "window",
        "size": "1h",
        "aggregates": [{"field": "v", "fn": "stddev"}, {"fn": "count"}],
    }
    result = Outcome(
        steps(step, columns=fields(v="f64")), [{"v": 1e12 + d} for d in (1, 2, 3)], cuts=[1]
    )
    assert (result["v_stddev"], result["count"]) == ([1.0], [3])


def window(**keys):
    return {"kind": "window", "size": "1s", "aggregates": [{"field": "n", "fn": "max"}], **keys}


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"kind": "cast", "fields": {"n": "i16"}}, "schema.narrowing"),
        ({"kind": "cast", "fields": {"n": "u64"}}, "schema.narrowing"),
        ({"kind": "cast", "fields": {"n": "f64"}}, "schema.narrowing"),
        ({"kind": "rename", "fields": {"n": "S"}}, "collides"),
        ({"kind": "filter", "where": {"expr": "n > 1"}}, "expr is not supported"),
        ({"kind": "filter", "where": {"field": "s", "eq": 7}}, "quote it"),
        ({"kind": "filter", "where": {"field": "n", "gt": 1, "lt": 5}}, "one test"),
        ({"kind": "filter", "where": {"field": "l", "eq": 1}}, "is a list"),
        ({"kind": "validate", "rules": [{"field": "s", "min": 0}]}, "choose a column of numbers"),
        (
            {"kind": "on_change", "fields": [{"field": "s", "deadband": 1}]},
            "choose a column of numbers",
        ),
        ({"kind": "sample"}, "needs a rule"),
        ({"kind": "pose"}, "pose.position.x"),
        ({"kind": "joint_state", "position_field": "p"}, "no column 'p'"),
        (window(allowed_lateness="1s"), "time: event"),
        (window(slide="2s"), "skip rows"),
        (window(aggregates=[{"field": "n", "fn": "min", "as": "window_end"}]), "collides"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_in_a_step(step, words):
    assert words in mistakes(steps(step))


def test_a_step_sees_only_what_the_steps_before_it_left():
    assert "no column 's'" in mistakes(steps(window(), {"kind": "project", "fields": ["s"]}))


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda n: {"kind": "filter", "where": {"any": [{"field": "n", "eq": 1}] * (n - 1)}}, 1024),
        (lambda n: {"kind": "filter", "where": {"field": "n", "in": list(range(n))}}, 10_000),
        (lambda n: window(size=f"{n}ms", slide="1ms"), 1000),
    ],
)
def test_limits(make, limit):
    assert Outcome(steps(make(limit)), ROWS).rows
    assert f"{limit:,}" in mistakes(steps(make(limit + 1)))


def test_a_predicate_nests_32_deep():
    """The YAML around it has its own limit, so these are built as options."""
    from thadam_ros.model.errors import ConfigError

    def nested(depth):
        pipeline = parse(steps({"kind": "filter", "where": {"field": "n", "eq": 1}}))
        (step,) = pipeline.options.transforms
        for _ in range(depth - 1):
            step = step.model_copy(update={"where": {"not": step.where}})
        return pipeline.changed(transforms=[step])

    assert nested(32).tables
    with pytest.raises(ConfigError, match="32 deep"):
        nested(33)


def test_validate_says_what_many_assets_would_take(thadam, tmp_path):
    step = {"kind": "window", "size": "10s", "slide": "1s", "aggregates": [{"fn": "count"}]}
    said = []
    for by in ([], ["k"]):
        config = save(tmp_path / "p.yaml", document(dataset(fields(k="i32")), [step | {"by": by}]))
        said.append(thadam("validate", config)[1].partition("memory estimate: ")[2].split("\n"))
    assert said[0] == ["176.0 MiB", f"{config} has no mistakes", ""]
    assert said[1][1:3] == [
        "  and up to 8.2 KiB more for each asset that its steps follow:",
        "  977.1 MiB in all at the limit of 100,000 assets",
    ]
