"""What `thadam status` says of a real robot with nothing configured, and what incidents hold."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcap import records
from mcap.stream_reader import StreamReader

import thadam_ros
from support import SECOND, eventually, require, shared_memory
from support.incidents import incidents, messages_in
from support.integers import INT32, numbers, send
from support.pipelines import column, save, stored

IMU, CLOCK, BOOL = "sensor_msgs/msg/Imu", "rosgraph_msgs/msg/Clock", "std_msgs/msg/Bool"
TALKER = """
import sys, rclpy, std_msgs.msg
rclpy.init()
node = rclpy.create_node("talker")
publisher = node.create_publisher(std_msgs.msg.Bool, sys.argv[1], 1)
node.create_timer(0.2, lambda: publisher.publish(publisher.msg_type()))
try:
    rclpy.spin(node)
finally:
    node.destroy_node()
"""


@contextmanager
def flowing(*publishers, hertz=50):
    """Publish on each that is in the list that this gives, which the test may change."""
    active, stop = list(publishers), threading.Event()

    def publish():
        due = time.monotonic()
        while not stop.wait(max((due := due + 1 / hertz) - time.monotonic(), 0)):
            for publisher in list(active):
                message = publisher.msg_type()
                stamp = getattr(message, "clock", None) or getattr(message, "header", None)
                if stamp := getattr(stamp, "stamp", stamp):
                    stamp.sec, stamp.nanosec = divmod(time.time_ns(), SECOND)
                publisher.publish(message)

    thread = threading.Thread(target=publish)
    thread.start()
    try:
        yield active
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def says(robot, thadam):
    """`says(words)` waits for a warning with these words, and `says()` for OK."""

    def wait(words=None):
        def holds():
            status, output, _ = thadam("status", robot.data)
            return (status == 4 and words in output if words else status == 0) and output

        return eventually(holds, 40)

    return wait


def test_a_steady_topic_that_stops_is_a_warning_unless_the_simulator_is_paused(robot, says, thadam):
    robot.capture()
    clock, imu, other = (
        robot.publisher(*own) for own in ((CLOCK, "/clock"), (IMU, "/imu"), (IMU, "/other"))
    )
    commands = robot.publisher("geometry_msgs/msg/Twist", "/drive")
    with flowing(clock, imu, other, commands, hertz=10) as active:
        time.sleep(7)
        active.clear()
        deadline = time.monotonic() + 13
        while time.monotonic() < deadline:
            assert thadam("status", robot.data)[0] == 0
            time.sleep(0.2)
        active += [clock, other]
        assert "/drive (" not in says("/imu (")
        active.append(imu)
        says()


def test_a_second_type_is_a_warning_while_it_is_published(robot, says):
    robot.capture()
    with flowing(robot.publisher(INT32, "/n")):
        says()
        second = robot.spawn(sys.executable, "-c", TALKER, "/n")
        assert "choose one with type" in says("/n is also published as std_msgs/msg/Bool")
        robot.stop(second)
        says()


def test_a_type_that_is_not_installed_is_a_warning_with_advice_that_works(robot, says, monkeypatch):
    (hidden := robot.folder / "hidden").mkdir()
    (hidden / "test_msgs.py").write_text("raise ImportError('not sourced')")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{hidden}:{os.environ['PYTHONPATH']}")
        robot.capture()
    with flowing(robot.publisher(INT32, "/n")):
        odd = robot.publisher("test_msgs/msg/Empty", "/odd", subscribers=0)
        output = says("/odd is not captured")
        assert ("source its workspace" in output, "msg_dirs" in output) == (True, False)
        robot.node.destroy_publisher(odd)
        says()


def test_publishers_in_another_dev_shm_are_a_warning_though_a_heartbeat_arrives(robot, says):
    if subprocess.run(["unshare", "-m", "true"], check=False).returncode:
        pytest.skip("a mount namespace cannot be made here")
    script = """mount -t tmpfs tmpfs /dev/shm; "$0" -c "$1" /beat &
        exec "$0" -m thadam_ros.ros --ros-args -p data_dir:="$2" """
    robot.spawn("unshare", "-m", "sh", "-c", script, sys.executable, TALKER, robot.data)
    robot.publisher(BOOL, "/estop", subscribers=0)
    output = says("ros.unreachable")
    assert ("/estop" in output, "--ipc=host" in output, "/beat" in output) == (True, True, True)


def test_a_latching_visitor_brings_no_old_commands_into_an_incident(robot):
    manual = {"id": "manual", "before": "3s", "after": "0s", "cooldown": "5s"}
    node = robot.capture(numbers(triggers=[manual], wal={"retain_for": "1h"}))
    driver = robot.publisher(INT32, "/n")
    send(driver, range(10))
    visitor = robot.publisher(INT32, "/n", latched=True, subscribers=2)
    send(visitor, [-1])
    for value in range(10, 60):
        send(driver, [value])
        time.sleep(0.02)
    robot.node.destroy_publisher(visitor)
    assert robot.call("flush").success
    time.sleep(4)
    send(driver, [100])
    assert robot.call("trigger").success
    assert robot.stop(node) == 0
    found = [data for _, _, data in messages_in(incidents(robot.data)[0]["bag"])]
    assert [int.from_bytes(data[4:8], "little", signed=True) for data in found] == [-1, 100]
    with min(robot.data.glob("wal/*.mcap")).open("rb") as stream:
        channels = [own for own in StreamReader(stream).records if isinstance(own, records.Channel)]
    assert len({own.id for own in channels}) == len({repr(own) for own in channels}) > 1


def test_a_wall_clock_that_leaps_is_no_silence_and_shortens_no_window(robot, monkeypatch):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    require(library, "libfaketime is not installed")
    (offset := robot.folder / "offset").write_text("+0")
    triggers = [
        {"id": "lost", "when": {"topic": "/n", "silent_for": "2s"}},
        {"id": "manual", "before": "3s", "after": "2s", "cooldown": "1m"},
    ]
    with monkeypatch.context() as patch:
        # libfaketime 0.9.10 breaks the call by which Python sleeps, from 3.11 on.
        sleep = "import time, select; time.sleep = lambda s: select.select([], [], [], s)"
        (robot.folder / "sitecustomize.py").write_text(sleep)
        patch.setenv("PYTHONPATH", f"{robot.folder}:{os.environ['PYTHONPATH']}")
        patch.setenv("LD_PRELOAD", str(library))
        patch.setenv("FAKETIME_TIMESTAMP_FILE", str(offset))
        patch.setenv("FAKETIME_NO_CACHE", "1")
        patch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        # That workaround ends timed waits early, which can stall the node for seconds.
        patch.setenv("FAKETIME_FORCE_MONOTONIC_FIX", "0")
        node = robot.capture(numbers(triggers=triggers))

    def leap_to(seconds):
        (draft := robot.folder / "draft").write_text(f"+{seconds}")
        draft.rename(offset)

    with flowing(robot.publisher(INT32, "/n")):
        time.sleep(4)
        leap_to(60)
        assert robot.call("trigger").success
        leap_to(120)
        (incident,) = eventually(lambda: incidents(robot.data))
        assert robot.stop(node) == 0
    assert [(own["trigger"], own["complete"]) for own in incidents(robot.data)] == [
        ("manual", True)
    ]
    assert round((incident["end"] - incident["start"]) / SECOND) == 125
    times = column(stored(robot.data), "_log_time")
    within = [at for at in times if incident["start"] <= at <= incident["end"]]
    assert [at for _, at, _ in messages_in(incident["bag"])] == within
    assert times[0] < within[0] < within[-1] - 120 * SECOND
    elapsed = thadam_ros.export(robot.data, "/n.data")["t"].to_pylist()
    assert round((times[-1] - times[0]) / SECOND - (elapsed[-1] - elapsed[0])) == 120
    assert "clock_step" in [own.code for own in thadam_ros.check(robot.data)]


@pytest.mark.parametrize("command", ["run", "init"])
def test_ports_are_left_alone_on_request_and_when_nothing_is_captured(command, robot):
    if not shared_memory.is_private():
        pytest.skip("it breaks a port, and has no /dev/shm of its own here")
    (port := Path("/dev/shm/fastrtps_port9")).write_bytes(bytes(4096))
    try:
        if command == "init":
            arguments = ("--live", "-o", robot.folder / "p.yaml")
        else:
            config = save(robot.folder / "p.yaml", numbers())
            arguments = (config, "--data-dir", robot.data, "--no-fastdds-repair")
        process = robot.spawn(sys.executable, "-m", "thadam_ros", command, *arguments)
        robot.publisher(INT32, "/n")
        robot.stop(process)
        assert port.exists()
    finally:
        port.unlink(missing_ok=True)


def test_ports_are_repaired_only_when_capturing_on_a_tested_machine(robot, monkeypatch):
    from thadam_ros.ros.shm_ports import wants_repair

    assert not wants_repair(["-p", "bag:=my_bag"])
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert not wants_repair([])
