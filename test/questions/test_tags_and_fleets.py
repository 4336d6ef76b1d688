"""Selecting by tags, and reading several robots' folders as one."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, message, poses, write_mcap
from support.capture import capturing, live, put, received
from support.incidents import Streams
from support.pipelines import column, dataset, fields, save, stored
from thadam_ros import UsageError
from thadam_ros.model.batch import Channel
from thadam_ros.wal.received import Stream


def values(source, **selection):
    by_sql = thadam_ros.sql(source, "SELECT v FROM d ORDER BY v", **selection)["v"].to_pylist()
    assert by_sql == sorted(thadam_ros.export(source, "v=d.v", **selection)["v"].to_pylist())
    return by_sql


def tags(source):
    query = f"SELECT key, value, (epoch_ns(_log_time) - {T0}) // {SECOND} AS at FROM thadam.tags"
    return [tuple(row.values()) for row in thadam_ros.sql(source, query).to_pylist()]


def test_tags_outlast_crashes_and_select_their_stretches(tmp_path):
    root = tmp_path / "data"
    for first, changes, crash in (
        (0, {"mission": "m1", "site": "o'lab"}, True),
        (3, {"mission": "m2", "site": "o'lab"}, False),
        (6, {}, True),
        (9, {"mission": "m1"}, False),
        (12, {"mission": ""}, False),
    ):
        with capturing(live(), root, crash) as capture:
            capture.set_tags(changes, T0 + first * SECOND)
            put(capture, range(first, first + 3))
    missions = [("mission", value, at) for value, at in (("m2", 3), ("m1", 9), ("", 12))]
    assert tags(root) == [("mission", "m1", 0), ("site", "o'lab", 0), *missions]
    assert values(root, tag="mission=m1") == [0, 1, 2, 9, 10, 11]
    assert values(root, tag={"mission": "m2", "site": "o'lab"}) == list(range(3, 9))
    assert (
        values(root, tag=["mission=m1", "mission=m2"])
        == values(root, tag="mission")
        == list(range(12))
    )
    assert values(root, tag="mission=m1", start="2s", end="9s") == [2, 9]
    assert not [own for own in thadam_ros.check(root, tag="mission=m1") if own.severity == "error"]
    with pytest.raises(UsageError, match="did you mean 'mission=m"):
        values(root, tag="mision=m2")


def test_a_tag_follows_a_topic_live_and_in_a_bag(tmp_path):
    said = [message("/mission", STRING, T0 + i * SECOND, data=own) for i, own in enumerate("aabba")]
    content = live(
        dataset(fields(v="i32"), "/t"), pipeline={"tags": {"m": {"signal": "/mission.data"}}}
    )
    with capturing(content, tmp_path / "live") as capture:
        capture.put(Streams()(said))
    bag = write_mcap(tmp_path / "a.mcap", said)
    for _ in range(2):
        thadam_ros.convert(bag, tmp_path / "desk", config=save(tmp_path / "p.yaml", content))
    assert (
        tags(tmp_path / "live")
        == tags(tmp_path / "desk")
        == [("m", "a", 0), ("m", "b", 2), ("m", "a", 4)]
    )


@pytest.mark.parametrize("second_start", [20, 7, 0])
@pytest.mark.parametrize("is_at_launch", [True, False])
def test_tags_select_their_own_rows_though_the_clock_went_back(
    second_start, is_at_launch, tmp_path
):
    stream = Stream(Channel("/t", "", "json"))
    for mission, first in (("m1", 0), ("m2", second_start)):
        with capturing(live(), tmp_path / "data") as capture:
            tags = {"mission": mission, "site": "lab"}
            capture.set_tags(tags if is_at_launch else {}, 0)
            for value in (first + 1, first + 10):
                capture.set_tags(tags, value * SECOND)
                capture.put(received([value], start=0, stream=stream))
    assert len(values(tmp_path / "data", tag="site=lab")) == 4
    assert values(tmp_path / "data", tag="mission=m1") == [1, 10]
    assert values(tmp_path / "data", tag="mission=m2") == [second_start + 1, second_start + 10]


def test_a_pause_keeps_the_state_that_holds_when_it_ends(tmp_path):
    texts = dataset(fields(data="str"), "/+", decode="ros2")
    content = live(texts, pipeline={"tags": {"m": {"signal": "/mission.data"}}})
    said = [("/mission", "a"), ("/map", "new"), ("/chat", "private"), ("/mission", "b")]
    with capturing(content, tmp_path / "data") as capture:
        capture.pause(T0)
        capture.put(Streams(latched=["/map"])([message(t, STRING, T0, data=d) for t, d in said]))
        capture.resume(T0 + SECOND)
    assert tags(tmp_path / "data") == [("m", "b", 1)]
    assert sorted(column(stored(tmp_path / "data"), "data")) == ["b", "new"]


def test_convert_labels_whole_bags_and_can_label_them_again(tmp_path, thadam):
    out = tmp_path / "out"
    for name, count, given in (
        ("a", 3, ["run=1", "ok=yes"]),
        ("b", 5, ["run=2"]),
        ("a", 3, ["run=3"]),
    ):
        bag = write_mcap(tmp_path / f"{name}.mcap", poses(count, start=T0 + count * SECOND))
        assert thadam("convert", bag, "-o", out, *(f"--tag={tag}" for tag in given))[0] == 0
        thadam("upload", out, f"file://{tmp_path}/copy")
    for source in (out, tmp_path / "copy"):
        assert sorted(tags(source)) == [("ok", "yes", 3), ("run", "2", 5), ("run", "3", 3)]
        assert (
            thadam("sql", source, "SELECT count(*) AS n FROM pose", "--tag", "run=3")[1].split()[1]
            == "3"
        )
    assert thadam("convert", bag, "-o", out, "--tag", "run")[0] == 2


def robot(folder, name, first, columns):
    content = live(dataset(columns), pipeline={"node_id": name}, triggers=[{"id": "manual"}])
    with capturing(content, folder / name) as capture:
        put(capture, [first, first + 1])
        capture.fire("manual", T0, T0)
    return folder / name


def test_robots_with_other_ids_and_columns_are_united_by_name(tmp_path, thadam):
    fleet = tmp_path / "fleet"
    first = robot(fleet, "r1", 0, fields(old="i32", p="str"))
    robot(fleet, "r1", 2, fields(v={"type": "i32", "from": "/v"}, p="str"))
    second = robot(fleet, "r2", 10, fields(q={"type": "f64", "from": "/v"}, v="i32"))
    for name in ("state", "wal"):
        shutil.rmtree(second / name)
    assert pq.read_schema(next(second.glob("parquet/d/*/*"))).metadata[b"thadam.node_id"] == b"r2"
    query = "SELECT node_id, v, p, q FROM d JOIN recordings USING (_recording) ORDER BY _log_time"
    rows = [tuple(row.values()) for row in thadam_ros.sql(fleet, query).to_pylist()]
    assert rows == [
        *(("r1", v, "", None) for v in (None, None, 2, 3)),
        *(("r2", v, None, v) for v in (10, 11)),
    ]
    assert values(fleet, recording="r2") == [10, 11]
    assert thadam_ros.open_dataset(fleet, "d").to_table()["q"].to_pylist() == [None] * 4 + [10, 11]
    shutil.copytree(second / "incidents", fleet / "just begun/incidents")
    assert thadam_ros.sql(fleet, "FROM incidents").num_rows == 4
    assert len(json.loads(thadam("inspect", fleet, "--json")[1])["recordings"]) == 2
    assert thadam("check", fleet)[1].endswith("in 2 recordings\n")
    shutil.copytree(first, fleet / "r1 copy")
    with pytest.raises(UsageError, match="would count twice"):
        values(fleet)


@pytest.mark.parametrize("other", ["f64", {"type": "i32", "unit": "m"}], ids=str)
def test_clashing_columns_are_refused(other, tmp_path):
    robot(tmp_path, "r1", 0, fields(v="i32"))
    robot(tmp_path, "r2", 0, fields(v=other))
    with pytest.raises(UsageError, match=r"parquet/d: v is int32 in .*r1, and"):
        values(tmp_path)


def test_a_bag_beside_a_data_folder_is_read_with_it_and_without_its_incidents(tmp_path):
    write_mcap(tmp_path / "a.mcap", poses(3))
    robot(tmp_path, "r1", 0, fields(v="i32"))
    assert thadam_ros.sql(tmp_path, "FROM recordings").num_rows == 2


def test_a_users_dataset_keeps_a_built_in_tables_bare_name(tmp_path):
    with capturing(live(dataset(fields(v="i32"), id="tags")), tmp_path / "data") as capture:
        capture.set_tags({"a": "b"}, T0)
        put(capture, [7])
    query = "SELECT v, key FROM tags AS own, thadam.tags AS built_in"
    assert thadam_ros.sql(tmp_path / "data", query).to_pylist() == [{"v": 7, "key": "a"}]
