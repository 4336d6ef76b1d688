"""The node meets each state in which a crash can leave Fast DDS's shared-memory ports."""

import os
import re
import signal
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support import eventually, shared_memory
from support.integers import INT32, flushed, numbers, send
from support.pipelines import sink, stored
from thadam_ros.ros.shm_ports import taking_over_ports

pytestmark = pytest.mark.skipif(
    not shared_memory.is_private(), reason="it breaks ports, and has no /dev/shm of its own here"
)

FLOOD = """
import time, rclpy, std_msgs.msg
rclpy.init()
publisher = rclpy.create_node("flood").create_publisher(std_msgs.msg.Int32, "/n", 10)
while True:
    publisher.publish(publisher.msg_type(data=1))
    time.sleep(0.0002)
"""
LISTENER_TABLE_BYTES, IN_USE_AND_IDLE = 1024 * 20, 1
SECOND_PARTICIPANT = 13
"""How far its port is from the first of its domain."""


def held_by(process):
    return [file.path for file in psutil.Process(process.pid).open_files()]


def port_of(process):
    """The file on which a process receives its topics. Those near 7000 carry ROS's own graph."""
    if not (ports := re.findall(r"(/dev/shm/fast\w+_port\d{5})_el", " ".join(held_by(process)))):
        pytest.skip("the middleware is not Fast DDS on shared memory")
    return Path(ports[0])


def reader_state(port):
    """None while the port is being made anew."""
    with suppress(FileNotFoundError, ValueError):
        content, library = port.read_bytes(), port.name.partition("_")[0].encode()
        table_end = content.rindex(library, 0, content.index(b"port_node"))
        return content[table_end - LISTENER_TABLE_BYTES]


@pytest.fixture(params=[b"", b"\1" + bytes(4095)], ids=["empty", "begun"])
def unfinished_port(request, robot):
    """The port that the next process will get, as it is left by a kill during its creation.

    Its number follows from the RTPS standard. If a node were run to learn it, the robot would open
    that port too, and might delete this file on letting go of it.
    """
    own = port_of(psutil.Process())
    number = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"]) + SECOND_PARTICIPANT
    port = own.with_name(re.sub(r"\d+$", str(number), own.name))
    for stale in port.parent.glob(f"{port.name}*"):
        stale.unlink()
    port.write_bytes(request.param)
    return port


@pytest.mark.live
def test_an_unfinished_port_does_not_hang_the_start(unfinished_port, robot):
    node = robot.capture(numbers())
    send(robot.publisher(INT32, "/n"), [1])
    assert (flushed(robot, 1), port_of(node)) == ([1], unfinished_port)


@pytest.mark.live
def test_a_publisher_that_hangs_on_an_unfinished_port_is_freed(unfinished_port, robot):
    publisher = robot.spawn(sys.executable, "-c", FLOOD)
    eventually(lambda: str(unfinished_port) in held_by(publisher))
    robot.capture(numbers())
    assert set(flushed(robot, 1)) == {1}


@pytest.mark.live
def test_a_node_killed_where_the_watchdog_cannot_tell_is_heard_again(robot):
    node = robot.capture(numbers())
    robot.spawn(sys.executable, "-c", FLOOD)
    flushed(robot, 1)
    port = port_of(node)

    def is_stopped_between_waiting_and_taking():
        node.send_signal(signal.SIGCONT)
        time.sleep(0.001)
        node.send_signal(signal.SIGSTOP)
        os.waitpid(node.pid, os.WUNTRACED)
        return reader_state(port) == IN_USE_AND_IDLE

    eventually(lambda: any(is_stopped_between_waiting_and_taking() for _ in range(200)), 120)
    robot.stop(node, signal.SIGKILL)
    began, node = time.time_ns(), robot.capture(numbers(sinks=[sink(rotation={"max_age": "1s"})]))
    eventually(lambda: stored(robot.data)[-1]["_log_time"] > began)
    assert port_of(node) == port


@pytest.mark.live
def test_a_port_that_is_deleted_under_the_node_is_reopened(robot):
    node = robot.capture(numbers())
    eventually(lambda: "writing to" in robot.log())
    port_of(node).unlink()
    robot.spawn(sys.executable, "-c", FLOOD)
    eventually(lambda: "reopening it" in robot.log())
    assert set(flushed(robot, 1)) == {1}


def port_file(number, layout=b"port_node_abi5", flags=7):
    return struct.pack("<I272xI20xI", 2, number, flags) + layout


@pytest.mark.parametrize(
    ("content", "is_deleted", "after"),
    [
        (port_file(1), True, port_file(1, flags=6)),
        (port_file(1), False, None),
        (port_file(1, flags=1), True, None),
        (port_file(2), True, None),
        (port_file(1, b"port_node_abi6"), True, None),
        (b"\2\0\0\0port_node_abi5", True, None),
    ],
    ids=["replaced", "kept", "never read", "another number", "another layout", "short"],
)
def test_only_a_known_port_that_has_lost_its_name_is_changed(content, is_deleted, after, tmp_path):
    (path := tmp_path / "fastdds_port1").write_bytes(content)
    with path.open("rb") as held:
        with taking_over_ports(tmp_path):
            if is_deleted:
                path.unlink()
        assert held.read() == (after or content)


def test_what_only_looks_like_an_unfinished_port_is_left(tmp_path):
    (tmp_path / "fastrtps_port1_el").touch()
    (tmp_path / "fastrtps_port2").symlink_to("fastrtps_port1_el")
    (tmp_path / "fastrtps_port3").mkdir()
    os.mkfifo(tmp_path / "fastrtps_port4")
    with taking_over_ports(tmp_path):
        assert len(list(tmp_path.iterdir())) == 4


def test_a_crowd_of_ports_cannot_use_up_the_open_files(tmp_path):
    for number in range(600):
        (tmp_path / f"fastdds_port{number}").write_bytes(port_file(number))

    def held():
        return sum(path.startswith(str(tmp_path)) for path in held_by(psutil.Process()))

    with taking_over_ports(tmp_path):
        assert held() == 500
    assert held() == 0
