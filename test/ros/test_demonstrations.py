"""A real node records demonstrations, which are then exported."""

import json
import signal
import sys
import threading
import time

import pytest
import yaml
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from std_msgs.msg import String
from std_srvs.srv import SetBool

from support import T0, eventually
from support.incidents import incidents, messages_in
from support.manual import DOCS, saved_files
from support.pipelines import save
from support.teleop import (
    BOOL,
    COMPRESSED,
    JOINTS,
    MS,
    NUMBERS,
    Dataset,
    active,
    changed,
    command,
    joints,
    jpeg,
)

pytestmark = pytest.mark.live

DEMO = {"id": "demo", "while": "/active.data", "after": "1s", "topics": ["#", "/front"]}
PIPELINE = {
    "version": 1,
    "pipeline": {"min_free_disk": "1MiB"},
    "sources": [{"id": "robot", "kind": "ros2_live", "config": {"auto_datasets": True}}],
    "triggers": [DEMO],
}
PATIENT = {"tolerance": "2s"}
"""A busy machine may stop the publisher for a moment."""
CONFIG = changed(
    {
        "observation.state": {"signal": "/joint_states.position[*]", **PATIENT},
        "action": {"signal": "/arm/commands.data", **PATIENT},
        "observation.images.front": {"topic": "/front", **PATIENT},
    }
)


class Arm(threading.Thread):
    """Publishes at 20 Hz. Each message has the number of its tick where others have milliseconds."""

    def __init__(self, robot):
        super().__init__(daemon=True)
        kinds = {"/front": COMPRESSED, "/joint_states": JOINTS, "/arm/commands": NUMBERS}
        self.publishers = {topic: robot.publisher(kind, topic) for topic, kind in kinds.items()}
        self._told = robot.publisher(BOOL, "/active", latched=True, depth=1)
        self.is_stopped = threading.Event()
        self.tell(False)

    def tell(self, is_active):
        self._told.publish(active(T0, is_active).data)

    def run(self):
        for tick in range(2**16):
            if self.is_stopped.wait(0.05):
                return
            for make in (jpeg, joints, command):
                own = make(T0 + tick * MS)
                self.publishers[own.topic].publish(own.data)

    def __enter__(self):
        self.start()
        time.sleep(1)
        return self

    def __exit__(self, *_):
        self.is_stopped.set()
        self.join()


def call(robot, kind, name, **request):
    client = robot.node.create_client(kind, f"/thadam_capture/{name}")
    assert client.wait_for_service(30)
    reply = client.call_async(kind.Request(**request))
    robot.until(reply.done)
    return reply.result()


def test_three_episodes_with_a_crash_in_the_second(robot, tmp_path, thadam):
    node = robot.capture(PIPELINE)
    with Arm(robot) as arm:
        arm.tell(True)
        time.sleep(2)
        arm.tell(False)
        eventually(lambda: incidents(robot.data))
        arm.tell(True)
        time.sleep(2)
        robot.stop(node, signal.SIGKILL)
        node = robot.capture(PIPELINE)
        eventually(lambda: robot.log().count("capturing /front") == 2)
        time.sleep(2)
        arm.tell(False)
        eventually(lambda: len(incidents(robot.data)) == 2)
        arm.tell(True)
        time.sleep(2)
        arm.tell(False)
        eventually(lambda: len(incidents(robot.data)) == 3)
        assert robot.stop(node) == 0

    first, second, third = incidents(robot.data)
    assert [own["complete"] for own in (first, second, third)] == [True, False, True]
    file = save(tmp_path / "dataset.yaml", CONFIG)
    status, out, err = thadam("lerobot", robot.data, "--config", file, "-o", tmp_path / "ds")
    assert (status, "2 episodes" in out) == (3, True)
    assert second["bag"].name in err
    assert "its incident is not complete" in err
    dataset = Dataset(tmp_path / "ds")
    starts = dataset.sources["start"].cast("int64").to_pylist()[::2]
    for number, incident in enumerate([first, third]):
        seen = dataset.seen(number)
        assert len(seen) > 45
        images = [
            (at, data) for topic, at, data in messages_in(incident["bag"]) if topic == "/front"
        ]
        for frame, tick in enumerate(seen):
            arrived = [
                data for at, data in images if at <= starts[number] + round(frame * 1e9 / 30)
            ]
            assert arrived[-1].startswith(jpeg(T0 + tick * MS).data)  # DDS pads it.


def test_an_episode_by_hand_gets_the_tag_that_is_set_after_it(robot):
    node = robot.capture(PIPELINE | {"triggers": [DEMO | {"after": "4s"}]})
    announced = robot.listen(String, "/thadam_capture/incidents", latched=True)
    with Arm(robot):
        assert not call(robot, SetBool, "record", data=False).success
        assert call(robot, SetBool, "record", data=True).success
        assert call(robot, SetBool, "record", data=True).success
        time.sleep(1)
        assert call(robot, SetBool, "record", data=False).success
        tag = Parameter("tags.success", value=True).to_parameter_msg()
        assert call(robot, SetParameters, "set_parameters", parameters=[tag]).results[0].successful
        robot.until(lambda: announced)
        assert robot.stop(node) == 0
    facts = json.loads(announced[0].data)
    assert (facts["trigger"], facts["complete"], facts["tags"]) == (
        "manual",
        True,
        {"success": "true"},
    )
    (incident,) = incidents(robot.data)
    assert "/front" in {topic for topic, *_ in messages_in(incident["bag"])}


def test_the_tutorials_arm_gives_a_dataset(robot, tmp_path, thadam):
    files = saved_files(DOCS / "tutorial-lerobot.md")
    content = yaml.safe_load(files["teleop.yaml"])
    content["pipeline"]["min_free_disk"] = "1MiB"
    content["triggers"][0]["after"] = "500ms"
    node = robot.capture(content)
    assert robot.call("flush").success
    assert robot.spawn(sys.executable, "-m", "demo.teleop", "--auto", 2).wait(120) == 0
    eventually(lambda: len(incidents(robot.data)) == 2)
    assert robot.stop(node) == 0

    status, draft, _ = thadam("lerobot", robot.data, "--init")
    config = yaml.safe_load(files["dataset.yaml"])
    assert (status, yaml.safe_load(draft)["features"]) == (0, config["features"])
    for key, own in config["features"].items():
        config["features"][key] = ({"signal": own} if isinstance(own, str) else own) | PATIENT
    file = save(tmp_path / "dataset.yaml", config)
    assert thadam("lerobot", robot.data, "--config", file, "-o", tmp_path / "ds")[0] == 0
    dataset = Dataset(tmp_path / "ds")
    assert len(dataset.episodes) == 2
    assert {own[2] for own in dataset.values("action", 1)} == {0, 1}
