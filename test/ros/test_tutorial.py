"""The robot tutorial's pipeline does what the tutorial says, over real DDS."""

import time

import pytest
import yaml

import thadam_ros
from support import eventually
from support.integers import logged, send
from support.manual import DOCS, saved_files

pytestmark = pytest.mark.live

BOOL = "std_msgs/msg/Bool"


def test_an_estop_from_a_passing_publisher_is_uploaded_as_a_whole_incident(robot, tmp_path):
    text = saved_files(DOCS / "tutorial-robot.md")["robot.yaml"]
    content = yaml.safe_load(text.replace("/tmp/fleet", str(fleet := tmp_path / "fleet")))
    content["pipeline"]["min_free_disk"] = "1MiB"
    node = robot.capture(content)
    imu = robot.publisher("sensor_msgs/msg/Imu", "/imu")
    released = robot.publisher(BOOL, "/estop")

    def drive():
        imu.publish(imu.msg_type())
        send(released, [False])
        time.sleep(0.05)

    for _ in range(110):
        drive()
    logged(robot, 110, "/imu")
    pressed = robot.publisher(BOOL, "/estop")
    send(pressed, [True])
    pressed.wait_for_all_acked()
    robot.node.destroy_publisher(pressed)
    eventually(lambda: drive() or list(fleet.glob("robot-07/incidents/*/incident.json")))
    assert robot.call("flush").success
    eventually(lambda: drive() or list(fleet.glob("robot-07/parquet/imu/*/*.parquet")))
    assert robot.stop(node) == 0
    found = thadam_ros.sql(fleet, "SELECT trigger, complete FROM incidents")
    assert found.to_pylist() == [{"trigger": "estop", "complete": True}]
    assert "lost on the way" not in robot.log()
