"""Changing the pipeline under a running capture, and `validate` against its folder."""

from contextlib import nullcontext

import pytest

from support.capture import VALUES, capturing, live, put
from support.pipelines import column, dataset, fields, parse, save, sink, stored
from thadam_ros import ThadamError

SUMS = {"kind": "window", "size": "4s", "aggregates": [{"field": "v", "fn": "sum", "as": "v"}]}
SECOND_TABLE = dataset(fields(v="f64"), id="e")


def test_a_reload_gives_the_rows_that_a_restart_would(tmp_path):
    versions = [
        live(),
        live([VALUES, SECOND_TABLE]),
        live([VALUES, SECOND_TABLE], [SUMS | {"dataset": "e"}], sinks=[sink(compression="lz4")]),
        live([VALUES, SECOND_TABLE], [SUMS | {"dataset": "e"}]),
        live(),
    ]
    with capturing(versions[0], tmp_path / "reloaded") as capture:
        for number, version in enumerate(versions):
            capture.reload(parse(version))
            put(capture, range(5 * number, 5 * number + 5))
    for number, version in enumerate(versions):
        with capturing(version, tmp_path / "restarted") as capture:
            put(capture, range(5 * number, 5 * number + 5))
    for name, values in (("d", list(range(25))), ("e", [5, 6, 7, 8, 9]), ("e.v2", [21, 54, 70])):
        for root in ("reloaded", "restarted"):
            assert column(stored(tmp_path / root, name), "v") == values


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (live(pipeline={"node_id": "other"}), "node_id has changed"),
        (live(wal={"fsync": "never"}), "wal has changed"),
        (live(dataset(fields(v="i8"))), "schema.narrowing"),
    ],
)
def test_a_refused_file_changes_nothing(content, words, tmp_path):
    with capturing(live(), tmp_path / "data") as capture:
        put(capture, [0, 1])
        with pytest.raises(ThadamError, match=words):
            capture.reload(parse(content))
        put(capture, [2])
    assert column(stored(tmp_path / "data"), "v") == [0, 1, 2]


@pytest.mark.parametrize(
    ("columns", "status"),
    [({"v": "i64"}, 0), ({"v": {"type": "i32", "unit": "m"}}, 0), ({"v": "str"}, 2)],
)
def test_validate_agrees_with_the_node(columns, status, tmp_path, thadam):
    root = tmp_path / "data"
    content = live(dataset(fields(**columns)))
    with capturing(live(), root):  # It may be running.
        assert (
            thadam("validate", save(tmp_path / "p.yaml", content), "--data-dir", root)[0] == status
        )
    with pytest.raises(ThadamError) if status else nullcontext(), capturing(content, root):
        pass
