"""A data folder that has been copied to another robot."""

import json
import shutil
import socket

import pytest

import thadam_ros
from support.capture import capturing, live, put
from support.pipelines import column, stored


def cloned(tmp_path):
    """The image was taken after a crash, so it has a backlog."""
    with capturing(live(), tmp_path / "first") as capture:
        put(capture, [0, 1])
    with capturing(live(), tmp_path / "first", crash=True) as capture:
        put(capture, [2, 3])
    return tmp_path / "first", shutil.copytree(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize("difference", ["node_id", "machine"])
def test_a_clone_begins_a_recording_and_leaves_the_backlog_with_the_old(
    difference, tmp_path, thadam, monkeypatch
):
    first, second = cloned(tmp_path)
    with capturing(live(), first) as capture:
        capture.flush()
        put(capture, [10, 11])
    content = live(pipeline={"node_id": "other"} if difference == "node_id" else {})
    if difference == "machine":
        monkeypatch.setattr(socket, "gethostname", lambda: "another-robot")
    for values in ([20], [21]):
        with capturing(content, second) as capture:
            put(capture, values)

    ours, theirs = ({row["v"]: row for row in stored(root)} for root in (first, second))
    assert [ours[v] == theirs[v] for v in range(4)] == [True] * 4
    assert len({row["_event_id"] for row in (*ours.values(), *theirs.values())}) == 8
    assert theirs[20]["_recording"] == theirs[21]["_recording"] != ours[10]["_recording"]
    assert {row["_recording"] for row in ours.values()} == {ours[0]["_recording"]}

    summary = json.loads(thadam("inspect", second, "--json")[1])
    assert [own["messages"] for own in summary["recordings"]] == [4, 2]
    assert thadam("check", second)[0] == 0
    assert thadam("upload", second, f"file://{tmp_path}/fleet")[0] == 0
    status, _, errors = thadam("upload", first, f"file://{tmp_path}/fleet")
    assert (status, "delet" in errors) == (0, False)
    assert sorted(column(stored(tmp_path / "fleet"), "v")) == [0, 1, 2, 3, 10, 11, 20, 21]
    assert thadam("remove", second, ours[0]["_recording"], "--yes")[0] == 0
    shutil.rmtree(tmp_path / "fleet")
    assert thadam_ros.sql(tmp_path, "SELECT v FROM d").num_rows == 8


def test_recovering_at_a_desk_does_not_make_the_robot_a_stranger(tmp_path, thadam, monkeypatch):
    root, _ = cloned(tmp_path)
    with monkeypatch.context() as desk:
        desk.setattr(socket, "gethostname", lambda: "desk")
        assert thadam("recover", root)[0] == 0
    with capturing(live(), root) as capture:
        put(capture, [4])
    assert len(set(column(stored(root), "_recording"))) == 1
