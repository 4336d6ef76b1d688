"""Each stateful step against a plain row-by-row model, on random streams cut and restarted anywhere."""

import math
import random
import statistics

import pytest

from support import SECOND, T0
from support.bags import json_message
from support.pipelines import Outcome, dataset, document, fields, same
from support.sweeps import chosen
from thadam_ros.transforms import assets, window_sums

MS = 10**6
STREAMS = 40
SAMPLED_STREAMS = 10
FUNCTIONS = [
    "count",
    "sum",
    "min",
    "max",
    "mean",
    "first",
    "last",
    "stddev",
    "range",
    "delta",
    "rms",
]


def stream(rng, count=150):
    """Three robots, with nulls, NaN, ties, disorder, silences, wild stamps and clock jumps."""
    now, skew = T0, 0
    for n in range(count):
        now += (
            rng.choices([0, 100, 250, -300, -1000, -1001, -6000, 4000], [9, 40, 40, 8, 1, 1, 1, 3])[
                0
            ]
            * MS
        )
        skew = rng.choices([skew, 0, -20_000, 90_000], [60, 6, 1, 1])[0]
        yield {
            "n": n,
            "robot": rng.choice("aabc"),
            "log": now,
            "t": None
            if rng.random() < 0.05
            else now + (skew + rng.choice([0, 0, -200, -900, -2500])) * MS,
            "g": rng.choice(["x", "x", "x", "y", None]),
            "k": rng.randrange(8),
            "v": rng.choice([None, math.nan, 0.0, 1.0, 1.0, 1.5, 4.0, rng.uniform(-9, 9)]),
            "l": rng.choice([None, [], [1.0], [1.0], [1.4], [1.0, math.nan], [None]]),
        }


def product(rng, rows, steps, **keys):
    columns = fields(n="i32", g="str", k="i32", v="f64", l="list<f64>")
    keys = {
        "identity": {"robot": {"id": 100, "template": "{topic.1}"}},
        "time": {"field": "/t", "unit": "ns"},
        **keys,
    }
    content = document(dataset(columns, topic="/+/t", **keys), steps)
    messages = [json_message(f"/{row['robot']}/t", row["log"], row) for row in rows]
    cuts = rng.sample(range(len(rows)), rng.choice([1, 8, 30]))
    result, unbroken = Outcome(content, messages, cuts, cuts[::2]), Outcome(content, messages)
    assert same(result.rows, unbroken.rows, 1e-9)
    assert result.tally == unbroken.tally
    return result


def pytest_generate_tests(metafunc):
    if "rng" in metafunc.fixturenames:
        numbers = chosen(metafunc.config, range(STREAMS), SAMPLED_STREAMS, metafunc.definition.name)
        streams = [pytest.param(number, marks=pytest.mark.exhaustive) for number in numbers]
        metafunc.parametrize("rng", streams, indirect=True)


@pytest.fixture
def rng(request, monkeypatch):
    monkeypatch.setattr(assets, "MAX_ASSETS", 3 if request.param % 4 == 0 else assets.MAX_ASSETS)
    monkeypatch.setattr(window_sums, "MAX_PAIRS", (3, 40, 100_000)[request.param % 3])
    return random.Random(request.param)


def with_state(rows, by):
    """Each row, with its asset's state and the asset's greatest time."""
    states = {}
    for row in rows:
        key = (row["robot"], *(row[name] for name in by))
        state = states.pop(key, None)
        if state is None or row["log"] < state["now"] - SECOND:
            state = {"now": row["log"]}
        state["now"], states[key] = max(state["now"], row["log"]), state
        if len(states) > assets.MAX_ASSETS:
            del states[next(iter(states))]
        yield row, state, state["now"]


def test_sample(rng):
    rows, by, every, interval = (
        list(stream(rng)),
        rng.choice([[], ["g"]]),
        rng.choice([1, 2, 3]),
        rng.choice([0, 500, 1000]),
    )
    expected = []
    for row, state, now in with_state(rows, by):
        state["count"] = state.get("count", 0) + 1
        if (state["count"] - 1) % every == 0 and now - state.get(
            "kept", -math.inf
        ) >= interval * MS:
            state["kept"] = now
            expected.append(row["n"])
    assert (
        product(
            rng,
            rows,
            [{"kind": "sample", "every_n": every, "min_interval": f"{interval}ms", "by": by}],
        )["n"]
        == expected
    )


def differs(a, b, band):
    if a is None or b is None:
        return a is not b
    if isinstance(a, list):
        return len(a) != len(b) or any(differs(x, y, band) for x, y in zip(a, b, strict=True))
    if isinstance(a, str):
        return a != b
    return math.isnan(a) != math.isnan(b) or abs(a - b) > band


def test_on_change(rng):
    rows, by, heartbeat = list(stream(rng)), rng.choice([[], ["g"]]), rng.choice([1, 1000])
    watched = rng.choice([{"v": 0}, {"v": 0.5}, {"l": 0}, {"l": 0.5}, {"g": 0, "k": 4}])
    expected = []
    for row, state, now in with_state(rows, by):
        last = state.get("row")
        if (
            not last
            or now - state["kept"] >= heartbeat * SECOND
            or any(differs(row[f], last[f], b) for f, b in watched.items())
        ):
            state["row"], state["kept"] = row, now
            expected.append(row["n"])
    listed = [{"field": name, "deadband": band} if band else name for name, band in watched.items()]
    assert (
        product(
            rng,
            rows,
            [{"kind": "on_change", "fields": listed, "heartbeat": f"{heartbeat}s", "by": by}],
        )["n"]
        == expected
    )


def test_dedup(rng):
    rows, window, most = list(stream(rng)), rng.choice([250, 1000, 9000]) * MS, rng.choice([3, 100])
    for row in rng.sample(rows, 15):
        row["v"] = "rejected"
    seen, now, expected, duplicates = {}, 0, [], 0
    for row in (row for row in rows if row["g"] is not None):
        if row["log"] < now - SECOND:
            seen, now = {}, row["log"]
        now, key = max(now, row["log"]), (row["g"], row["k"])
        seen = {old: at for old, at in seen.items() if now - at <= window}
        if key in seen:
            duplicates += 1
        elif row["v"] != "rejected":
            seen = dict([*seen.items(), (key, now)][-most:])
            expected.append(row["n"])
    result = product(
        rng,
        rows,
        [],
        event_id={"key": ["g", "k"]},
        dedup={"window": f"{window}ns", "max_keys": most},
    )
    assert (result["n"], result.tally.duplicate) == (expected, duplicates)


def aggregate(members):
    values = [
        row["v"]
        for _, _, row in sorted(members)
        if row["v"] is not None and not math.isnan(row["v"])
    ]
    if not values:
        return dict.fromkeys(FUNCTIONS) | {"count": 0}
    return {
        "count": len(values), "sum": math.fsum(values), "min": min(values), "max": max(values),
        "mean": statistics.fmean(values), "first": values[0], "last": values[-1],
        "stddev": statistics.stdev(values) if len(values) > 1 else None,
        "range": max(values) - min(values), "delta": values[-1] - values[0],
        "rms": math.sqrt(statistics.fmean(v * v for v in values)),
    }  # fmt: skip


def window_model(rows, size, slide, by_event, lateness, idle, by):
    states, output, late = {}, [], 0

    def close(key, closing, reason=None, up_to=math.inf):
        windows = states[key]["windows"]
        for start in [start for start in windows if start + size <= up_to]:
            members = windows.pop(start)
            findings = [row["finding"] for _, _, row in members] + [
                ("uncertain" if reason else "good", reason)
            ]
            status, why = max(
                findings, key=lambda finding: ["good", "uncertain", "bad"].index(finding[0])
            )
            last = members[-1][2]
            made = {
                "robot": key[0],
                "window_start": start,
                "window_end": start + size,
                "_event_time": start,
            }
            made |= {
                "_position": last["n"],
                "_log_time": last["log"],
                "_quality_status": status,
                "_quality_reason": why,
            }
            order = (start, [(value is not None, value or "") for value in key])
            closing.append((order, made | {name: last[name] for name in by} | aggregate(members)))

    def restart(key, row, closing):
        if key in states:
            close(key, closing, "clock_jump")
        elif len(states) == assets.MAX_ASSETS:
            close(oldest := next(iter(states)), closing, "window_partial")
            del states[oldest]
        states.pop(key, None)
        states[key] = {
            "now": row["log"],
            "newest": -math.inf,
            "shut": -math.inf,
            "late": None,
            "windows": {},
        }

    def starts(key, time, closing):
        state = states[key]
        state["newest"] = max(state["newest"], time)
        state["shut"] = max(state["shut"], state["newest"] - lateness)
        close(key, closing, up_to=state["shut"])
        return [
            s for s in range(time // slide * slide, time - size, -slide) if s + size > state["shut"]
        ]

    for row in rows:
        closing, key = [], (row["robot"], *(row[name] for name in by))
        for other, state in states.items():
            if idle and row["log"] - state["now"] >= idle and state["windows"]:
                state["shut"] = max(state["windows"]) + size
                close(other, closing)
        if not by_event or row["t"] is not None:
            if key not in states or row["log"] < states[key]["now"] - SECOND:
                restart(key, row, closing)
            state = states[key] = states.pop(key)
            state["now"] = max(state["now"], row["log"])
            time = row["t"] if by_event else state["now"]
            if not (joined := starts(key, time, closing)):
                state["late"] = state["late"] or state["now"]
                if state["now"] - state["late"] >= size + lateness:
                    restart(key, row, closing)
                    joined = starts(key, time, closing)
            late += not joined
            for start in joined:
                states[key]["late"] = None
                states[key]["windows"].setdefault(start, []).append((time, row["n"], row))
        output += [made for _, made in sorted(closing, key=lambda pair: pair[0])]
    closing = []
    for key in states:
        close(key, closing, "window_partial")
    return output + [made for _, made in sorted(closing, key=lambda pair: pair[0])], late


@pytest.mark.parametrize("by_event", [False, True])
def test_window(rng, by_event):
    rows, by = list(stream(rng)), rng.choice([[], ["g"]])
    size, slide = rng.choice([(1000, 1000), (2000, 500), (1500, 1000), (5000, 5000)])
    lateness, idle = rng.choice([0, 1000]) * by_event, rng.choice([0, 0, 700, 3000])
    for row in rows:
        timeless = ("uncertain", "missing_time") if row["t"] is None else ("good", None)
        row["finding"] = ("bad", "out_of_range:k") if row["k"] == 7 else timeless
    step = {"kind": "window", "size": f"{size}ms", "slide": f"{slide}ms", "by": by}
    step["aggregates"] = [{"field": "v", "fn": name, "as": name} for name in FUNCTIONS]
    step |= {"time": "event", "allowed_lateness": f"{lateness}ms"} if by_event else {}
    step |= {"idle_close": f"{idle}ms"} if idle else {}
    result = product(rng, rows, [{"kind": "validate", "rules": [{"field": "k", "max": 6}]}, step])
    expected, late = window_model(
        rows, size * MS, slide * MS, by_event, lateness * MS, idle * MS, by
    )
    assert len(result.rows) == len(expected)
    for made, wanted in zip(result.rows, expected, strict=True):
        assert same({name: made[name] for name in wanted}, wanted, 1e-9), (made, wanted)
    assert result.tally.late == late
    assert len(set(result["_event_id"])) == len(expected)


@pytest.mark.parametrize(("others", "kept"), [(99_999, 1), (100_000, 2)])
def test_a_step_remembers_100_000_assets(others, kept):
    messages = [json_message("/t", T0, {"k": k}) for k in (0, *range(1, others + 1), 0)]
    result = Outcome(
        document(dataset(fields(k="i32")), [{"kind": "sample", "every_n": 9, "by": ["k"]}]),
        messages,
    )
    assert result["k"].count(0) == kept
