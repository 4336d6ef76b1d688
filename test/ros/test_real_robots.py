"""The node among publishers that are rebuilt, short-lived, oversized or not ROS at all."""

import json
import os
import statistics
import sys
import time

import pytest

from support import eventually, has_module, remove_in_use, require_module
from support.integers import INT32, flushed, logged, numbers, send, values
from support.pipelines import column, dataset, document, fields, save, stored

pytestmark = pytest.mark.live

TEXTS = document(dataset(fields(data="str"), "/n", decode="ros2"), kind="ros2_live")


def lost_upstream(thadam, robot):
    return json.loads(thadam("inspect", robot.data, "--json")[1])["topics"]["/n"]["lost_upstream"]


def test_a_publisher_built_with_another_definition_is_quarantined(robot, tmp_path, monkeypatch):
    """The node is given a workspace whose Int32 differs from the one that the publisher has."""
    if not has_module("rclpy.type_hash"):
        pytest.skip("Humble gives no type hashes")
    folder = tmp_path / "other_build/share/std_msgs/msg"
    folder.mkdir(parents=True)
    save(folder / "Int32.msg", "float32 data")
    hashes = [{"type_name": INT32, "hash_string": "RIHS01_" + "ab" * 32}]
    save(folder / "Int32.json", json.dumps({"type_hashes": hashes}))
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path / "other_build"), prepend=os.pathsep)
    node = robot.capture(numbers())
    send(robot.publisher(INT32, "/n"), [7, 8])
    logged(robot, 2)
    assert (robot.stop(node), values(robot)) == (0, [])
    rejects = stored(robot.data, "d", "quarantine/parquet")
    assert column(rejects, "error_code") == ["decode.definition_mismatch"] * 2
    assert "another definition" in robot.log()


@pytest.mark.parametrize("event", ["publisher ends", "sent before discovery", "node restarts"])
def test_loss_is_unknown_where_none_could_have_been_seen(event, robot, thadam):
    publisher = robot.publisher(INT32, "/n", subscribers=0)
    if event == "sent before discovery":
        send(publisher, [0])
    node = robot.capture(numbers())
    robot.matched(publisher)
    send(publisher, [1])
    logged(robot, 1)
    if event == "publisher ends":
        robot.node.destroy_publisher(publisher)
        eventually(lambda: robot.call("flush").success and lost_upstream(thadam, robot) is None)
    elif event == "node restarts":
        assert robot.stop(node) == 0
        node = robot.capture(numbers())
        eventually(lambda: robot.log().count("writing to") == 2)
    assert (robot.stop(node), lost_upstream(thadam, robot)) == (0, None)


def test_log_time_is_when_a_message_arrived_and_not_when_it_was_drained(robot):
    robot.capture(numbers())
    publisher = robot.publisher(INT32, "/n")
    for value in range(100):
        send(publisher, [value])
        time.sleep(0.005)
    flushed(robot, 100)
    times = column(stored(robot.data), "_log_time")
    sent = column(stored(robot.data), "_publish_time")
    # Stamped at the drain, most would come in a bunch: far closer together than they were sent.
    shares = [(times[i + 1] - times[i]) / (sent[i + 1] - sent[i]) for i in range(99)]
    assert statistics.median(shares) > 0.5


def test_messages_with_a_short_lifespan_are_kept_or_the_risk_is_reported(robot, thadam):
    from rclpy.duration import Duration
    from rclpy.qos import QoSProfile
    from std_msgs.msg import Int32

    node = robot.capture(numbers())
    profile = QoSProfile(depth=100, lifespan=Duration(nanoseconds=20_000_000))
    publisher = robot.node.create_publisher(Int32, "/n", profile)
    robot.matched(publisher)
    for value in range(200):
        send(publisher, [value])
        time.sleep(0.005)
    logged(robot, 150)
    assert (robot.stop(node), lost_upstream(thadam, robot)) == (0, None)
    assert "short lifespan" in robot.log()


def test_one_huge_message_leaves_the_queue_as_deep_as_it_was(robot):
    from std_msgs.msg import String

    robot.capture(TEXTS)
    publisher = robot.publisher(String, "/n")
    send(publisher, ["x" * 10_000_000])
    flushed(robot, 1)
    time.sleep(2.5)  # A subscription that had been replaced would be closed by now.
    send(publisher, map(str, range(500)))
    assert flushed(robot, 501)[1:] == list(map(str, range(500)))


def test_the_depth_follows_the_usual_size_both_ways():
    from thadam_ros.ros.topic import MAX_DEPTH, MIN_DEPTH, QueueDepth

    depth = QueueDepth(None, is_bulky=False)
    found = []
    for size, count in ((20_000_000, 15), (20_000_000, 40), (100, 40)):
        depth.update([bytes(size)] * count)
        found.append(depth.value)
    assert found == [MAX_DEPTH, MIN_DEPTH, MAX_DEPTH]


def test_a_topic_with_no_legal_name_costs_only_itself(robot, thadam):
    if not has_module("cyclonedds"):
        pytest.skip("the cyclonedds package, for a native DDS publisher, is not installed")
    node = robot.capture(numbers("+", source={"exclude": ["/rosout"]}))
    publisher = robot.publisher(INT32, "/n")
    robot.spawn(sys.executable, "-c", NATIVE)
    eventually(lambda: "/3d_lidar cannot be captured" in robot.log())
    send(publisher, [1])
    assert (flushed(robot, 1), robot.stop(node)) == ([1], 0)
    assert "/3d_lidar" in json.loads(thadam("inspect", robot.data, "--json")[1])["problems"][0]


NATIVE = """
import dataclasses, os, time
from cyclonedds import domain, idl, pub, topic

@dataclasses.dataclass
class Int32(idl.IdlStruct, typename="std_msgs::msg::dds_::Int32_"):
    data: idl.types.int32

number = int(os.environ["ROS_DOMAIN_ID"])
loopback = domain.Domain(number, '''<CycloneDDS><Domain>
  <General><Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
  <AllowMulticast>false</AllowMulticast></General>
  <Discovery><ParticipantIndex>auto</ParticipantIndex>
  <Peers><Peer address="127.0.0.1"/></Peers></Discovery></Domain></CycloneDDS>''')
participant = domain.DomainParticipant(number)
writer = pub.DataWriter(participant, topic.Topic(participant, "rt/3d_lidar", Int32))
time.sleep(100)
"""


def test_an_image_topic_that_is_named_keeps_its_bytes(robot):
    from thadam_ros.generate.automatic import LIVE_SOURCE

    robot.data.mkdir()
    empty = {"version": 1, "pipeline": {"min_free_disk": 0}, "sources": [LIVE_SOURCE]}
    save(robot.data / "pipeline.yaml", empty)
    node = robot.capture(topics="/camera")
    publisher = robot.publisher("sensor_msgs/msg/CompressedImage", "/camera")
    send(publisher, [b"jpeg"])
    logged(robot, 1, "/camera")
    assert (robot.stop(node), column(stored(robot.data, "camera"), "data")) == (0, [b"jpeg"])


def test_the_node_exits_when_its_folder_is_removed(robot):
    node = robot.capture(numbers())
    eventually(lambda: "writing to" in robot.log())
    remove_in_use(robot.data)
    assert (node.wait(30), "[disk.removed]" in robot.log()) == (1, True)


def test_a_node_that_cannot_be_created_says_why(robot):
    node = robot.capture(numbers(), use_sim_time="3")
    assert (node.wait(60), "Traceback" in robot.log()) == (1, False)
    assert "cannot be created" in robot.log()


def test_port_repair_can_be_turned_off(tmp_path):
    require_module("rclpy")
    from thadam_ros.ros.shm_ports import wants_repair

    file = save(tmp_path / "p.yaml", {"/**": {"ros__parameters": {"fastdds_repair": False}}})
    assert not wants_repair(["--ros-args", "-p", "fastdds_repair:=false"])
    assert not wants_repair(["--ros-args", "--params-file", str(file)])
    assert wants_repair(["--params-file", str(file), "-p", "fastdds_repair:=true"]) == wants_repair(
        []
    )


def test_a_port_that_a_live_process_is_still_creating_is_left_alone(robot, tmp_path):
    from thadam_ros.ros.shm_ports import taking_over_ports

    port = tmp_path / "fastrtps_port7411"
    script = "import sys, time; time.sleep(0.1); port = open(sys.argv[1], 'w'); time.sleep(100)"
    creator = robot.spawn(sys.executable, "-c", script, port)
    eventually(port.exists)
    with taking_over_ports(tmp_path) as removed:
        assert (removed, port.exists()) == ([], True)
    creator.kill()
    creator.wait()
    with taking_over_ports(tmp_path) as removed:
        assert (removed, port.exists()) == ([port], False)
