"""Signals against SciPy, pymap3d and a row-by-row model."""

import math
from itertools import pairwise

import numpy as np
import pymap3d
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from support import SECOND, T0
from support.bags import json_message
from support.pipelines import Outcome, dataset, document, fields, mistakes, same

COLUMNS = fields(
    v="f64", text="str", l="list<f64>", name="list<str>", who="str",
    q__x="f64", q__y="f64", q__z="f64", q__w="f64",
    latitude="f64", longitude="f64", altitude="f64", status__status="i8",
)  # fmt: skip


def pipeline(signals, **keys):
    return document(dataset(COLUMNS), [{"kind": "derive", "fields": signals, **keys}])


def derived(signal, values):
    return Outcome(pipeline({"out": signal}), values, restarts=[len(values) // 2])["out"]


@pytest.mark.parametrize("function", ["@delta", "@derivative"])
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("i64", [2**60, 2**60 + 1, 2**60 - 2, -(2**63), 2**63 - 1, 2**63 - 2]),
        ("u64", [2**64 - 1, 2**64 - 2, 0, 1, 2**64 - 3, 2**64 - 1]),
    ],
)
def test_the_change_of_a_large_integer_is_exact(kind, values, function):
    step = {"kind": "derive", "fields": {"out": f"n.{function}"}}
    content = document(dataset(fields(n=kind), time={"attr": "mcap.log_time"}), [step])
    result = Outcome(content, [{"n": value} for value in values], restarts=[1, 3, 5])
    assert result["out"] == [None, *(float(now - before) for before, now in pairwise(values))]


def test_angles_equal_scipy():
    rotations = Rotation.random(300, random_state=np.random.default_rng(1))
    values = [{"q": dict(zip("xyzw", 1.0001 * q, strict=True))} for q in rotations.as_quat()]
    found = [derived(f"q.@{angle}", values) for angle in ("roll", "pitch", "yaw")]
    np.testing.assert_allclose(np.transpose(found), rotations.as_euler("xyz"), atol=1e-12)
    assert derived("q.@yaw", [{"q": dict.fromkeys("xyzw", 0)}, {}]) == [None, None]


@pytest.mark.parametrize("pitch", [math.pi / 2, -math.pi / 2])
def test_angles_still_give_the_rotation_when_pointing_straight_up(pitch):
    rotation = Rotation.from_euler("xyz", [0.3, pitch, 1.1])
    values = [{"q": dict(zip("xyzw", rotation.as_quat(), strict=True))}]
    angles = [derived(f"q.@{angle}", values)[0] for angle in ("roll", "pitch", "yaw")]
    assert (Rotation.from_euler("xyz", angles) * rotation.inv()).magnitude() < 1e-9


def test_east_north_and_up_equal_pymap3d():
    fixes = np.random.default_rng(2).normal([-33.9, 151.2, 40], [0.3, 0.3, 100], (50, 3))
    values = [dict(zip(("latitude", "longitude", "altitude"), fix, strict=True)) for fix in fixes]
    no_fix = {"latitude": 0, "longitude": 0, "altitude": 0, "status": {"status": -1}}
    found = [derived(f"@{axis}", [no_fix, *values]) for axis in ("east", "north", "up")]
    assert [axis[0] for axis in found] == [None] * 3
    expected = pymap3d.geodetic2enu(*fixes.T, *fixes[0])
    np.testing.assert_allclose([axis[1:] for axis in found], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("signal", "values", "expected"),
    [
        ("l.@mean", [{"l": [1, math.inf, 3, math.nan]}, {"l": []}, {}], [2, None, None]),
        ("l.@min", [{"l": []}, {"l": [-math.inf, 2, 1]}], [None, 1]),
        ("l.@max", [{"l": [math.inf, 2, 1]}], [2]),
        ("l.@length", [{"l": [1, 1]}, {"l": []}, {}], [2, 0, None]),
        ("l.@norm", [{"l": [3, 4]}], [5]),
        ("q.@norm", [{"q": {"x": 1, "y": 1, "z": 1, "w": 1}}, {}], [2, None]),
        ("v.@abs.@radians.@degrees", [{"v": -90}], [90]),
        (
            "text.@number",
            [{"text": t} for t in (" 1.5e1 ", "+2", ".5", "12 C", "")],
            [15, 2, 0.5, None, None],
        ),
        ("l[1]", [{"l": [1, 2]}, {"l": [1]}], [2, None]),
        ("l[-1]", [{"l": [1, 2]}, {"l": []}], [2, None]),
        (
            'l["a b"].@delta',
            [
                {"name": ["a b"], "l": [1]},
                {"name": ["c"], "l": [9]},
                {"name": ["c", "a b"], "l": [9, 4]},
            ],
            [None, None, 3],
        ),
        ("{who=me}.v", [{"who": "me", "v": 1}, {"who": "you", "v": 2}], [1, None]),
    ],
)
def test_each_function_and_pick(signal, values, expected):
    assert same(derived(signal, values), expected, 1e-12)


@pytest.mark.parametrize(
    ("signal", "words"),
    [
        ("q.@yow", "at character 3: there is no function @yow; did you mean '@yaw'?"),
        ("q.zz", "at character 3: there is no 'zz' here; did you mean 'z'?"),
        ("v.@yaw", "@yaw needs a quaternion"),
        ("v[0]", "this is not a list"),
        ("l[0", "at character 4: expected a closing ]"),
        ("q", "this is not one number"),
        ("v 1", "'1' does not belong here"),
        ("v" * 3000, "at most 2,000 characters"),
    ],
)
def test_a_bad_signal_gets_its_place_and_a_remedy(signal, words):
    assert words in mistakes(pipeline({"out": signal}))


def model(rows):
    """Each row's delta, derivative and unwrapped angle, one row at a time."""
    states = {}
    for time, who, value in rows:
        state = states.get(who)
        if state is None or state["now"] - time > SECOND:
            state = states[who] = {"now": time, "last": None}
        state["now"] = max(state["now"], time)
        if value is None:
            yield None, None, None
            continue
        delta = derivative = None
        angle = value
        if state["last"]:
            before, earlier, unwrapped = state["last"]
            delta = value - before
            derivative = delta / ((time - earlier) / SECOND) if time > earlier else None
            angle = unwrapped + math.remainder(delta, math.tau)
        state["last"] = value, time, angle
        yield delta, derivative, angle


@settings(max_examples=60)
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 5, 5, -3, -25]),
            st.sampled_from("ab"),
            st.none() | st.integers(-30, 30).map(lambda n: n / 4),
        ),
        min_size=1,
        max_size=25,
    ),
    cuts=st.sets(st.integers(0, 24), max_size=4),
    restarts=st.sets(st.integers(0, 24), max_size=4),
)
def test_derive_equals_the_model_whatever_the_batches_and_restarts(steps, cuts, restarts):
    times = T0 + np.cumsum([step for step, _, _ in steps]) * (SECOND // 10)
    rows = [(int(time), who, value) for time, (_, who, value) in zip(times, steps, strict=True)]
    signals = {"delta": "v.@delta", "slope": "v.@derivative", "angle": "v.@unwrap"}
    result = Outcome(
        pipeline(signals, by=["who"]),
        [json_message("/t", time, {"who": who, "v": value}) for time, who, value in rows],
        [cut for cut in cuts if cut < len(rows)],
        [at for at in restarts if at < len(rows)],
    )
    found = [[row[name] for name in signals] for row in result.rows]
    assert same(found, list(map(list, model(rows))), 1e-9)
