"""No answer leaves a recording out in silence, counts one twice, or takes one for another."""

import shutil

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import json_message, message, poses, write_mcap
from support.flows import at, columns, exported

COUNT = "SELECT count(*) AS n FROM pose"
PLAIN = message("/cmd_vel", "geometry_msgs/msg/Twist", at(0), linear={"x": 1})
STAMPED = message("/cmd_vel", "geometry_msgs/msg/TwistStamped", at(9), twist={"linear": {"x": 2}})


def count(source, **options):
    return columns(thadam_ros.sql(source, COUNT, **options))["n"][0]


def bag(path, messages):
    return write_mcap(path, poses(messages, start=T0 + 100 * messages * SECOND))


@pytest.fixture
def changed(recorded, tmp_path):
    """Makes a source whose /cmd_vel is a Twist in `old`, and something else in `new`."""

    def make(other):
        write_mcap(tmp_path / "bags/old.mcap", [PLAIN])
        write_mcap(tmp_path / "bags/new.mcap", [other])
        return recorded(tmp_path / "bags")

    return make


def test_the_columns_of_one_type_alone_are_refused(changed, thadam):
    source = changed(STAMPED)
    for question in (
        ("sql", source, 'SELECT avg("linear.x") FROM cmd_vel'),
        ("sql", source, 'FROM cmd_vel WHERE "twist.linear.x" > 0'),
        ("export", source, "/cmd_vel.linear.x"),
        ("export", source, "/cmd_vel.twist.linear.@norm", "/cmd_vel.header.frame_id"),
    ):
        status, _, errors = thadam(*question)
        assert (status, "of another type in" in errors, "--recording" in errors) == (2, True, True)
    both = 'SELECT sum(coalesce("linear.x", "twist.linear.x")) AS v, count(*) AS n FROM cmd_vel'
    assert columns(thadam_ros.sql(source, both)) == {"v": [3], "n": [2]}
    found = exported(source, "a=/cmd_vel.linear.x", "b=/cmd_vel.twist.linear.x")
    assert (found["a"], found["b"]) == ([None, 1], [2, None])
    assert exported(source, "v=/cmd_vel.linear.x", recording="old")["v"] == [1]


def test_a_field_that_a_type_has_gained_is_null_in_older_recordings(recorded, tmp_path):
    write_mcap(tmp_path / "bags/old.mcap", [json_message("/j", at(0), {"a": 1})])
    write_mcap(tmp_path / "bags/new.mcap", [json_message("/j", at(9), {"a": 1, "b": 2})])
    assert exported(recorded(tmp_path / "bags"), "v=/j.b")["v"] == [2, None]


def test_a_topic_that_is_json_in_some_bags_is_refused_with_each_tables_name(changed, thadam):
    source = changed(json_message("/cmd_vel", at(9), {"v": 2}))
    views = set(columns(thadam_ros.sql(source))["view"])
    (second,) = (name for name in views if name.startswith("cmd_vel_"))
    for question in (
        ("sql", source, "SELECT count(*) FROM cmd_vel"),
        ("export", source, "/cmd_vel.linear.x"),
        ("export", source, "cmd_vel.linear.x"),
        ("align", source, "--on", "cmd_vel", "-o", source.parent / "w.parquet"),
    ):
        status, _, errors = thadam(*question)
        assert (status, second in errors) == (2, True), question
    assert [len(thadam_ros.sql(source, f"FROM {own}")) for own in ("parquet.cmd_vel", second)] == [
        1,
        1,
    ]
    assert exported(source, "v=/cmd_vel.linear.x", recording="old")["v"] == [1]


def test_bags_and_data_folders_are_read_together_and_a_recording_counts_once(tmp_path, thadam):
    site = tmp_path / "site"
    bag(site / "only_bag.mcap", 1)
    thadam_ros.convert(
        [bag(site / "both.mcap", 10), bag(tmp_path / "gone.mcap", 100)], site / "out"
    )
    assert (count(site), count(site, recording="both"), count(site, recording="gone")) == (
        111,
        10,
        100,
    )
    assert thadam_ros.export(site, "/pose.pose.position.x").num_rows == 111
    assert thadam("check", site)[1].endswith("in 3 recordings\n")
    listed = thadam("inspect", site)[1]
    assert all(name in listed for name in ("only_bag", "both", "gone"))


def test_the_start_of_a_name_ends_at_the_edge_of_a_word(recorded, tmp_path):
    for name, messages in (("run_1_dock", 1), ("run_10_dock", 10), ("run_1-b", 100)):
        bag(tmp_path / f"bags/{name}.mcap", messages)
    source = recorded(tmp_path / "bags")
    counts = [count(source, recording=own) for own in ("run_1", "run_10", "run", "run_1_")]
    assert counts == [101, 10, 111, 1]
    with pytest.raises(thadam_ros.UsageError, match="no recording 'run_1_d'"):
        count(source, recording="run_1_d")


def test_remove_refuses_a_path_that_could_mean_two_recordings(tmp_path, thadam):
    first, second = bag(tmp_path / "a.mcap", 1), bag(tmp_path / "b.mcap", 10)
    thadam_ros.convert([first, second], out := tmp_path / "out")
    shutil.move(second, first)
    status, _, errors = thadam("remove", out, first, "--yes")
    assert (status, "could be a-" in errors, count(out)) == (2, True, 11)
    assert (thadam("remove", out, "a", "--yes")[0], count(out)) == (0, 10)


@pytest.mark.parametrize("portable", [False, True])
def test_one_recording_is_read_whatever_the_folder_beside_it_has(portable, tmp_path, thadam):
    write_mcap(tmp_path / "site/old.mcap", [PLAIN])
    thadam_ros.convert(
        write_mcap(tmp_path / "new.mcap", [STAMPED]), tmp_path / "site/out", portable=portable
    )
    status, _, errors = thadam("export", tmp_path / "site", "/cmd_vel.linear.x")
    assert (status, "scratch" in errors) == (2, False)
    for name, path, value in (("old", "linear.x", 1), ("new", "twist.linear.x", 2)):
        assert exported(tmp_path / "site", f"v=/cmd_vel.{path}", recording=name)["v"] == [value]


def test_sql_names_a_recording_that_its_table_lacks(recorded, tmp_path, thadam):
    write_mcap(tmp_path / "bags/old.mcap", [PLAIN])
    bag(tmp_path / "bags/new.mcap", 3)
    assert "pose has no rows from old-" in thadam("sql", recorded(tmp_path / "bags"), COUNT)[2]
