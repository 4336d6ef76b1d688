"""The node, on a real file system that stalls or fails."""

import signal
import time

import pytest

from support import eventually
from support.capture import spool_of
from support.integers import INT32, counts_losses, flushed, numbers, send, values
from support.pipelines import sink

pytestmark = pytest.mark.live


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, None])
def test_a_frozen_disk_costs_nothing_however_the_node_ends(how, ext4, robot):
    from diagnostic_msgs.msg import DiagnosticArray

    node = robot.capture(numbers(sinks=[sink(rotation={"max_age": "300ms"})]))
    publisher, health = robot.publisher(INT32, "/n"), robot.listen(DiagnosticArray, "/diagnostics")
    send(publisher, [0])
    flushed(robot, 1)
    with ext4.frozen():
        for value in range(1, 30):
            send(publisher, [value])
            time.sleep(0.03)
        health.clear()
        robot.until(lambda: len(health) > 2)
        assert int({pair.key: pair.value for pair in health[-1].status[0].values}["queued_bytes"])
        if how:
            node.send_signal(how)
        if how == signal.SIGINT:
            eventually(lambda: "did not answer in time" in robot.log())
    if how:
        node.wait(30)
        node = robot.capture(numbers())
        eventually(lambda: robot.log().count("writing to") == 2)
    assert (robot.stop(node), values(robot)) == (0, list(range(30)))
    assert not spool_of(robot.data).exists()


def test_logging_does_not_wait_for_a_frozen_disk(ext4, robot, monkeypatch):
    monkeypatch.setenv("ROS_HOME", str(ext4.path / "ros"))
    robot.capture(numbers("+", source={"exclude": ["/rosout"]}))
    robot.publisher(INT32, "/a")
    with ext4.frozen():
        time.sleep(6)  # ROS flushes its log file every five seconds.
        send(robot.publisher(INT32, "/b"), [1])
        send(robot.publisher(INT32, "/c"), [2])
    assert sorted(flushed(robot, 2)) == [1, 2]


def test_the_node_outlives_its_file_system(ext4, robot):
    from diagnostic_msgs.msg import DiagnosticArray

    node = robot.capture(numbers(sinks=[sink(rotation={"max_age": "300ms"})]))
    publisher, health = robot.publisher(INT32, "/n"), robot.listen(DiagnosticArray, "/diagnostics")
    send(publisher, [0])
    flushed(robot, 1)
    ext4.cut_off()
    send(publisher, range(1, 10))
    wanted = ("/n", f"received 10, dropped 9, lost upstream {0 if counts_losses() else 'unknown'}")
    robot.until(
        lambda: health and wanted in [(p.key, p.value) for p in health[-1].status[0].values]
    )
    assert "wal.write_failed" in health[-1].status[0].message
    assert (robot.stop(node), "Traceback" in robot.log()) == (1, False)
    ext4.remount()
    assert values(robot) == [0]
