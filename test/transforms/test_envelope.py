"""Steps can read the envelope's columns, and cannot change them."""

import pytest

from support import SECOND, T0
from support.bags import json_message
from support.pipelines import Outcome, dataset, document, fields, mistakes

TOPICS = ["/a", "/a", "/b", "/a", "/b"]
MESSAGES = [json_message(topic, T0 + v * SECOND, {"v": v}) for v, topic in enumerate(TOPICS)]
FLAG_FROM_3 = {"kind": "validate", "rules": [{"field": "v", "max": 2}]}


def run(*steps, **options):
    return Outcome(document(dataset(fields(v="i32")), steps), MESSAGES, restarts=[2, 4], **options)


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ({"kind": "filter", "where": {"field": "_topic", "eq": "/b"}}, [2, 4]),
        ({"kind": "filter", "where": {"field": "_topic", "in": ["/a"]}}, [0, 1, 3]),
        ({"kind": "filter", "where": {"field": "_log_time", "ge": T0 + 4 * SECOND}}, [4]),
        ({"kind": "filter", "where": {"field": "_sequence", "null": False}}, []),
        ({"kind": "filter", "where": {"field": "_quality_status", "gt": "good"}}, [3, 4]),
        ({"kind": "filter", "where": {"field": "_event_id", "ne": "x"}}, [0, 1, 2, 3, 4]),
        ({"kind": "sample", "every_n": 2, "by": ["_topic"]}, [0, 2, 3]),
        ({"kind": "on_change", "fields": ["_topic"]}, [0, 2, 3, 4]),
        ({"kind": "on_change", "fields": ["_quality_status"]}, [0, 3]),
        ({"kind": "on_change", "fields": ["_event_id"]}, [0, 1, 2, 3, 4]),
    ],
)
def test_rows_are_chosen_by_it(step, kept):
    assert run(FLAG_FROM_3, step)["v"] == kept


def test_a_window_for_each_topic():
    aggregates = [{"field": "v", "fn": "sum"}, {"field": "_position", "fn": "max"}]
    result = run({"kind": "window", "size": "1d", "by": ["_topic"], "aggregates": aggregates})
    assert [(row["_topic"], row["v_sum"], row["position_max"]) for row in result.rows] == [
        ("/a", 4, 3),
        ("/b", 6, 4),
    ]


@pytest.mark.parametrize(
    ("key", "expected"),
    [("_topic", [None, None, 1, None, 1]), ("_quality_status", [None] * 3 + [2, 2])],
)
def test_a_lookup_by_it(key, expected, tmp_path):
    (tmp_path / "t.csv").write_text("key,n\n/b,1\nbad,2\n")
    lookup = {"file": "t.csv", "key": {"field": key, "column": "key"}}
    step = {"kind": "enrich", "add": [{"name": "n", "type": "i8"}], **lookup}
    assert run(FLAG_FROM_3, step, base=tmp_path)["n"] == expected


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"kind": "rename", "fields": {"_topic": "topic"}}, "no step can change"),
        ({"kind": "cast", "fields": {"_quality_flags": "i64"}}, "no step can change"),
        ({"kind": "sample", "every_n": 2, "by": ["_topik"]}, "did you mean '_topic'?"),
    ],
)
def test_mistakes_with_it(step, words):
    assert words in mistakes(document(dataset(fields(v="i32")), [step]))
