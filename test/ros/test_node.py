"""The node, over real DDS."""

import json
import signal
import sys
import time
from functools import partial

import pytest
import yaml

import thadam_ros
from support import SECOND, eventually
from support.integers import INT32, counts_losses, flushed, logged, numbers, send, values
from support.pipelines import column, dataset, document, fields, save, sink, stored

pytestmark = pytest.mark.live

OFFERS = [{"reliable": False}, {}, {"latched": True}]


def topic_counts(thadam, robot, topic="/n"):
    return json.loads(thadam("inspect", robot.data, "--json")[1])["topics"][topic]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_everything(how, robot, thadam):
    node = robot.capture(numbers())
    send(robot.publisher(INT32, "/n"), range(500))
    logged(robot, 500)
    assert robot.stop(node, how) == 0
    assert values(robot) == list(range(500))
    numbered = counts_losses()
    sequence = list(range(1, 501)) if numbered else [None] * 500
    assert column(stored(robot.data), "_sequence") == sequence
    counts = topic_counts(thadam, robot)
    assert (counts["received"], counts["lost_upstream"]) == (500, 0 if numbered else None)


def test_services_segments_and_diagnostics(robot):
    from diagnostic_msgs.msg import DiagnosticArray
    from std_msgs.msg import String

    robot.capture(numbers())
    publisher, health = robot.publisher(INT32, "/n"), robot.listen(DiagnosticArray, "/diagnostics")
    send(publisher, [1])
    logged(robot, 1)
    assert robot.call("pause").success
    send(publisher, [2])
    robot.until(lambda: health and health[-1].status[0].message == "paused")
    assert robot.call("resume").success
    send(publisher, [3])
    logged(robot, 2)
    assert flushed(robot, 2) == [1, 3]
    segments = robot.listen(String, "/thadam_capture/segments", latched=True)
    facts = json.loads(robot.until(lambda: segments)[0].data)
    assert (facts["path"], facts["rows"]) == (str(next(robot.data.glob("parquet/d/*/*"))), 2)
    wanted = ("/n", f"received 2, dropped 0, lost upstream {0 if counts_losses() else 'unknown'}")
    robot.until(lambda: wanted in [(pair.key, pair.value) for pair in health[-1].status[0].values])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_mixed_publishers_in_any_order_give_each_message_once(order, robot, thadam):
    robot.capture(numbers())
    publishers, expected = [], []
    for round, kind in enumerate(order):
        publishers.append(robot.publisher(INT32, "/n", subscribers=0, **OFFERS[kind]))
        if OFFERS[kind].get("latched"):
            send(publishers[-1], [-1])
            expected.append(-1)
        robot.matched(publishers[-1])
        time.sleep(1)
        for number, publisher in enumerate(publishers):
            send(publisher, own := range(100 * round + 10 * number, 100 * round + 10 * number + 10))
            expected += own
    assert sorted(flushed(robot, len(expected))) == sorted(expected)
    assert topic_counts(thadam, robot)["lost_upstream"] is None


def test_a_publisher_that_comes_back_with_another_qos(robot):
    robot.capture(numbers())
    for start, reliable in ((0, True), (5, False)):
        publisher = robot.publisher(INT32, "/n", reliable=reliable)
        send(publisher, range(start, start + 5))
        flushed(robot, start + 5)
        robot.node.destroy_publisher(publisher)
    assert (values(robot), set(column(stored(robot.data), "_quality_flags"))) == (
        list(range(10)),
        {0},
    )


def test_a_stopped_node_blocks_nobody_and_marks_the_row_after_its_gap(robot, thadam):
    node = robot.capture(numbers(source={"topics": [{"name": "/n", "qos": {"depth": 10}}]}))
    publisher = robot.publisher(INT32, "/n", depth=10)
    send(publisher, [0])
    flushed(robot, 1)
    node.send_signal(signal.SIGSTOP)
    send(publisher, range(1, 5000))
    node.send_signal(signal.SIGCONT)
    eventually(lambda: robot.call("flush").success and 4999 in values(robot))
    kept, flags = values(robot), column(stored(robot.data), "_quality_flags")
    if not counts_losses():
        assert topic_counts(thadam, robot)["lost_upstream"] is None
        assert "its queue filled" in robot.log()
        return
    assert "some messages were lost" in robot.log()
    assert flags[1:] == [64 * (b - a > 1) for a, b in zip(kept, kept[1:], strict=False)]  # noqa: RUF007
    assert topic_counts(thadam, robot)["lost_upstream"] == 5000 - len(kept) > 0


def test_a_node_that_hears_nothing_at_all_says_so(robot):
    from diagnostic_msgs.msg import DiagnosticArray

    robot.capture(numbers("+"))
    publisher, health = robot.publisher(INT32, "/n"), robot.listen(DiagnosticArray, "/diagnostics")
    robot.until(lambda: health and "ros.silent" in health[-1].status[0].message)
    send(publisher, [1])
    robot.until(lambda: health[-1].status[0].message == "capturing")
    assert robot.log().count("ros.silent") == 1


def test_a_qos_override_is_what_the_node_asks_for(robot):
    robot.capture(
        numbers(source={"topics": ["#", {"name": "/n", "qos": {"reliability": "best_effort"}}]})
    )
    robot.publisher(INT32, "/n")
    subscriptions = partial(robot.node.get_subscriptions_info_by_topic, "/n")
    eventually(lambda: any(info.node_name == "thadam_capture" for info in subscriptions()))
    (info,) = subscriptions()
    assert (info.node_name, info.qos_profile.reliability.name) == ("thadam_capture", "BEST_EFFORT")


def test_large_messages_get_a_shallower_queue_and_none_is_lost_or_doubled(robot):
    from std_msgs.msg import String

    robot.capture(document(dataset(fields(data="str"), "/n", decode="ros2"), kind="ros2_live"))
    publisher, texts = robot.publisher(String, "/n"), [f"{i}" + "x" * 100_000 for i in range(100)]
    for text in texts:
        send(publisher, [text])
        time.sleep(0.04)
    assert flushed(robot, 100) == texts
    eventually(lambda: publisher.get_subscription_count() == 1)


OTHER_TYPE = """
import rclpy, std_msgs.msg
rclpy.init()
node = rclpy.create_node("other")
publisher = node.create_publisher(std_msgs.msg.String, "/n", 1)
rclpy.spin(node)
"""


SHORT_LIVED = """
import time, rclpy, std_msgs.msg
rclpy.init()
node = rclpy.create_node("other")
publisher = node.create_publisher(std_msgs.msg.{kind}, "/n", 10)
while not publisher.get_subscription_count():
    time.sleep(0.05)
time.sleep(1)
for value in range({start}, {start} + 5):
    publisher.publish(publisher.msg_type(data=value))
publisher.wait_for_all_acked()
node.destroy_node()
"""


def test_a_second_type_and_one_that_is_not_installed_warn_once(robot, tmp_path, monkeypatch):
    from geometry_msgs.msg import Point

    (tmp_path / "only/std_msgs/msg").mkdir(parents=True)
    (tmp_path / "only/std_msgs/msg/Int32.msg").write_text("int32 data")
    (tmp_path / "only/geometry_msgs/msg").mkdir(parents=True)
    (tmp_path / "only/geometry_msgs/msg/Point.msg").write_text("absent_msgs/Thing thing")
    robot.capture(
        numbers("+", source={"msg_dirs": ["only"], "exclude": ["/rosout", "/diagnostics"]})
    )
    publisher = robot.publisher(INT32, "/n")
    robot.publisher(Point, "/p", subscribers=0)
    robot.spawn(sys.executable, "-c", OTHER_TYPE)
    eventually(lambda: "also published as" in robot.log() and "/p is not captured" in robot.log())
    time.sleep(1)
    send(publisher, [1])
    assert (
        flushed(robot, 1),
        robot.log().count("also published as"),
        robot.log().count("is not captured"),
    ) == ([1], 1, 1)


def test_a_topic_that_changes_its_type_loses_nothing(robot, thadam):
    robot.capture(document(dataset(fields(data="i64"), "/n", decode="ros2"), kind="ros2_live"))
    for start, kind in ((0, INT32), (5, "std_msgs/msg/Int64")):
        script = SHORT_LIVED.format(kind=kind.rpartition("/")[2], start=start)
        assert robot.spawn(sys.executable, "-c", script).wait(60) == 0
    assert flushed(robot, 10) == list(range(10))


def send_at(robot, times):
    """Count on /n, each time that the node has heard /clock show the next of these seconds."""
    from diagnostic_msgs.msg import DiagnosticArray
    from rosgraph_msgs.msg import Clock

    def shows(seconds):
        tick = Clock()
        tick.clock.sec = seconds
        clock.publish(tick)
        return health and health[-1].header.stamp == tick.clock

    publisher, clock = robot.publisher(INT32, "/n"), robot.publisher(Clock, "/clock")
    health = robot.listen(DiagnosticArray, "/diagnostics")
    for value, seconds in enumerate(times):
        if seconds:
            robot.until(partial(shows, seconds))
        send(publisher, [value])
        logged(robot, value + 1)
    return clock


def test_sim_time_before_the_first_clock_and_across_a_jump_back(robot):
    content = numbers() | {
        "transforms": [{"kind": "sample", "dataset": "d", "min_interval": "10s"}]
    }
    robot.capture(content, use_sim_time="true")
    clock = send_at(robot, [None, 50, 55, 3])
    assert robot.call("flush").success
    assert [(row["data"], row["_log_time"]) for row in stored(robot.data)] == [
        (0, 0),
        (1, 50 * SECOND),
        (3, 3 * SECOND),
    ]
    assert clock.get_subscription_count() == 1


def test_a_node_under_sim_time_keeps_the_runs_of_a_simulator_apart(robot):
    node = robot.capture(numbers(), use_sim_time="true")
    send_at(robot, [None, *range(500, 506), 501, 503])
    assert robot.stop(node) == 0
    found = thadam_ros.export(robot.data, "v=/n.data.@delta").to_pydict()
    assert (found["_run"], found["v"]) == ([1] * 7 + [2] * 2, [None, *[1] * 6, None, 1])
    assert thadam_ros.export(robot.data, "v=/n.data", run=2)["v"].to_pylist() == [7, 8]


def test_with_no_config_topics_are_captured_as_they_appear_and_keep_their_ids(robot):
    from geometry_msgs.msg import PoseStamped
    from sensor_msgs.msg import Image

    from thadam_ros.generate.automatic import LIVE_SOURCE

    robot.data.mkdir()
    save(
        robot.data / "pipeline.yaml",
        {"version": 1, "pipeline": {"min_free_disk": 0}, "sources": [LIVE_SOURCE]},
    )
    node = robot.capture(exclude="/skipped")
    for kind, topic in ((Image, "/image"), (INT32, "/_hidden"), (INT32, "/skipped")):
        robot.publisher(kind, topic, subscribers=0)
    first = robot.publisher(INT32, "/a_b")
    send(first, [1])
    eventually(lambda: robot.call("flush").success and stored(robot.data, "a_b"))
    robot.publisher(PoseStamped, "/late").publish(PoseStamped())
    logged(robot, 1, "/late")
    assert robot.stop(node, signal.SIGKILL)
    assert "/image is skipped" in robot.log()

    node = robot.capture(exclude="/skipped")
    send(robot.publisher(INT32, "/a/b"), [2])
    logged(robot, 1, "/a/b")
    assert robot.stop(node) == 0
    ids = {
        d["match"]["topic"]: d["id"]
        for d in yaml.safe_load((robot.data / "pipeline.yaml").read_text())["datasets"]
    }
    assert set(ids) - {"/rosout"} == {"/a_b", "/a/b", "/late"}
    assert [column(stored(robot.data, name), "data") for name in ("a_b", ids["/a/b"])] == [[1], [2]]
    assert column(stored(robot.data, "late"), "_quality_reason") == ["missing_frame_id"]


def test_a_snapshot_is_a_bag_with_the_last_latched_message(robot):
    from thadam_ros import read_bag

    robot.capture(numbers("+", source={"topics": ["/n", "/map"]}, sinks=[sink()]))
    send(robot.publisher(INT32, "/map", subscribers=0, latched=True), [7])
    publisher = robot.publisher(INT32, "/n")
    robot.call("snapshot")
    assert flushed(robot, 1) == [7]
    assert not any((robot.data / "wal").iterdir())
    send(publisher, [1, 2])
    logged(robot, 2)
    tables = read_bag(robot.call("snapshot").message)
    assert {topic: table["data"].to_pylist() for topic, table in tables.items()} == {
        "/map": [7],
        "/n": [1, 2],
    }


def test_the_bag_parameter_converts_and_exits(robot, tmp_path):
    from support.bags import poses, write_mcap

    assert robot.capture(bag=write_mcap(tmp_path / "a.mcap", poses(5))).wait(60) == 0
    assert len(stored(robot.data, "pose")) == 5


def test_a_bad_config_is_reported_with_its_line(robot):
    assert robot.capture("version: 1\nsorces: []\n").wait(60) == 2
    assert "capture.yaml:2" in robot.log()
    assert "Traceback" not in robot.log()


def test_init_live_then_run(robot, tmp_path):
    publisher = robot.publisher(INT32, "/n", subscribers=0, latched=True)
    send(publisher, [4])
    program, config = (sys.executable, "-m", "thadam_ros"), tmp_path / "p.yaml"
    assert robot.spawn(*program, "init", "--live", "--topics", "/n", "-o", config).wait(60) == 0
    config.write_text(config.read_text().replace("pipeline: {", "pipeline: { min_free_disk: 0,"))
    node = robot.spawn(*program, "run", config, "--no-fastdds-repair")
    eventually(lambda: robot.call("flush").success and stored(robot.data, "n"))
    assert (robot.stop(node), column(stored(robot.data, "n"), "data")) == (0, [4])
