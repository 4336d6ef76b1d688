"""A question changes no file, and takes any name as it is."""

import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import T0
from support.bags import TF, json_message, message, poses, write_mcap


@pytest.fixture
def bag(tmp_path):
    return write_mcap(tmp_path / "a.mcap", poses(10))


@pytest.mark.parametrize(
    "query",
    [
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{}'",
        "explain /* x */ (analyze) copy pose to '{}' (format csv)",
        "WITH c AS (COPY (SELECT 1) TO '{}') SELECT 1",
        "SELECT 1; COPY pose TO '{}'",
        "EXPLAIN ANALYZE ATTACH '{}.db'",
        "EXPLAIN ANALYZE EXPORT DATABASE '{}.d'",
        "FROM enable_logging(storage = 'file', storage_path = '{}.log')",
        "FROM query('COPY pose TO ''{}''')",
    ],
)
def test_no_statement_writes_a_file(query, bag, thadam):
    before = bag.read_bytes()
    status = thadam("sql", bag, query.format(bag))[0]
    assert (status, bag.read_bytes(), list(bag.parent.iterdir())) == (2, before, [bag])


@pytest.mark.parametrize(
    "query",
    [
        "PIVOT (SELECT _topic FROM pose) ON _topic USING count(*)",
        "SELECT count(*) AS copy FROM pose WHERE 'copy x to y' > ''",
    ],
)
def test_what_only_reads_is_answered(query, bag):
    assert thadam_ros.sql(bag, query).column(0).to_pylist() == [10]


def test_a_column_called_interrupted_is_no_ctrl_c(bag, thadam):
    assert thadam("sql", bag, "SELECT interrupted FROM pose")[0] == 2


def test_a_question_mark_in_the_outputs_path(bag, tmp_path, thadam):
    (output := tmp_path / "why?x=1/out.parquet").parent.mkdir()
    signals = ("/pose.pose.position.x", "/pose.pose.position.y")
    assert thadam("export", bag, *signals, "-o", output)[0] == 0
    assert pq.read_metadata(output).num_rows == 10


def test_a_bag_whose_name_begins_with_a_dot(tmp_path, thadam):
    write_mcap(tmp_path / ".run/.run_0.mcap", poses(10))
    facts = "{storage_identifier: mcap, relative_file_paths: [.run_0.mcap]}"
    (tmp_path / ".run/metadata.yaml").write_text(f"rosbag2_bagfile_information: {facts}")
    status, output, _ = thadam("sql", tmp_path / ".run", "SELECT count(*) FROM pose")
    assert (status, output.split()[-1]) == (0, "10")


def test_a_frames_name_cannot_drive_the_terminal(tmp_path, thadam):
    link = {"header": {"frame_id": "base"}, "transform": {"rotation": {"w": 1.0}}}
    mount = message("/tf_static", TF, T0, transforms=[link | {"child_frame_id": "lidar\x1b[2J"}])
    output = thadam("tf", write_mcap(tmp_path / "a.mcap", [mount]))[1]
    assert ("lidar" in output, "\x1b" in output) == (True, False)


def test_rules_that_init_writes_are_taken_whatever_a_topic_is_called(tmp_path, thadam):
    messages = [json_message("a+b", T0 + i * 10**7, {"v": 1} if i % 9 else b"{") for i in range(99)]
    bag = write_mcap(tmp_path / "a.mcap", messages)
    (rules := tmp_path / "rules.yaml").write_text(thadam("check", bag, "--init")[1])
    assert thadam("check", bag, "--rules", rules)[0] == 0
