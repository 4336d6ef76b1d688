"""Draining real subscriptions from this process, so that a test can hold the drains up."""

import time

import pytest

from support import eventually
from support.bags import STRING
from support.capture import live
from support.pipelines import dataset, fields, parse
from thadam_ros.config.topics import live_selection
from thadam_ros.model.counts import TopicCounts


@pytest.mark.parametrize("is_within_a_drain", [False, True])
def test_no_topic_is_left_behind_after_a_stall(is_within_a_drain, robot):
    from thadam_ros.ros.graph import Graph

    pipeline = parse(live(dataset(fields(data="str"), "/estop", decode="ros2")))
    publisher = robot.publisher(STRING, "/estop", subscribers=0)
    graph = Graph(robot.node, live_selection(pipeline), [], TopicCounts({}))
    eventually(lambda: graph.poll() or graph.captures)
    robot.matched(publisher)
    eventually(lambda: graph.drain() or graph.is_quiet())
    capture = graph.captures["/estop"]

    def stall():
        publisher.publish(publisher.msg_type(data="pressed"))
        time.sleep(1)

    def drain_and_stall():
        del capture.drain
        taken = capture.drain()
        stall()
        return taken

    if is_within_a_drain:
        capture.drain = drain_and_stall
    else:
        stall()
    (payload,) = graph.drain(quiet_too=is_within_a_drain).payload
    assert b"pressed" in payload
