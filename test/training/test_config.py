"""The dataset's file: its mistakes, and its draft."""

import pytest
import yaml

from demo import arm
from support import T0
from support.bags import STRING, message, write_mcap
from support.teleop import (
    FRONT,
    Dataset,
    at,
    changed,
    every,
    in_order,
    joints,
    jpeg,
    picture,
    raw,
    robot,
)

STATE = "observation.state"


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (changed(task=None), "add task"),
        (changed(task={"signal": "/active.data"}), "is not text"),
        (changed(task={}), "write the task as text"),
        (changed(fps=0), "fps: 0 is out of range"),
        (changed(fsp=30), "did you mean 'fps'"),
        (changed(on_gap="fill"), "there is no choice 'fill'"),
        (changed(episodes="/active.data + 1"), "no condition"),
        (changed(clock="header"), "has no header time"),
        (changed({"../x": "/active.data"}), "is not a feature's name"),
        (changed({"timestamp": "/active.data"}), "of its own"),
        (changed({STATE: "/joint_states.name"}), "is no number"),
        (changed({STATE: "/joint_states"}), "name a field"),
        (changed({STATE: "/joint_state.position"}), "did you mean '/joint_states'"),
        (changed({STATE: ["/active.data", "/joint_states.position[knee]"]}), "knee"),
        (changed({STATE: ["/active.data", "/a.["]}), "dataset.yaml:"),
        (changed({STATE: {"signal": "/joint_states.position", "names": ["elbo"]}}), "did you mean 'elbow'"),
        (changed({STATE: {"signal": "/arm/commands.data", "names": ["a"]}}), "2 numbers, and 1 names"),
        (changed({STATE: {"signal": "/active.data", "offset": 1}}), "is not a duration"),
        (changed({STATE: {"signal": "/active.data", "size": [64, 64]}}), "are a camera's"),
        (changed({"cam": "/front"}), "write { topic: /front }"),
        (changed({FRONT: "/joint_states"}), "neither an Image nor"),
        (changed({FRONT: {"topic": "/front", "size": [640]}}), "its width and its height"),
        (changed({FRONT: {"topic": "/front", "method": "linear"}}), "cannot be linear"),
        (changed({FRONT: {"topic": "/front", "szie": [64, 64]}}), "did you mean 'size'"),
        ([1], "--init"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_and_nothing_is_written(config, why, export):
    status, _, err, dataset = export(robot(2, [(0.5, 1)]), config)
    assert (status, dataset) == (2, None)
    assert why in err


def drafted(thadam, source, folder):
    status, draft, _ = thadam("lerobot", source, "--init")
    (folder / "draft.yaml").write_text(draft)
    assert status == 0
    assert thadam("lerobot", source, "--config", folder / "draft.yaml", "-o", folder / "ds")[0] == 0
    return yaml.safe_load(draft), Dataset(folder / "ds")


def test_the_draft_of_the_simulated_arm(thadam, tmp_path):
    draft, dataset = drafted(
        thadam, write_mcap(tmp_path / "a.mcap", arm.recording(T0, 2)), tmp_path
    )
    assert draft == {
        "fps": 30,
        "episodes": "/teleop/active.data",
        "task": "",
        "features": {
            STATE: "/joint_states.position[*]",
            "action": "/arm/commands.data",
            "observation.images.top": {"topic": "/camera/top/image_raw"},
        },
    }
    assert dataset.lengths == [105, 105]


def test_the_draft_of_a_leader_a_base_and_several_cameras(thadam, tmp_path):
    messages = [message("/task", STRING, at(0), data="stack")]
    for time in every(50, 0, 2):
        messages += [joints(time), joints(time, topic="/leader/joint_states")]
        messages += [message("/cmd_vel", "geometry_msgs/msg/Twist", time)]
        messages += [
            jpeg(time, topic=f"/{side}/image_raw/compressed") for side in ("left", "right")
        ]
        messages += [raw(time, picture(time), "rgb8", "/left/image_raw")]
    messages += [jpeg(time, topic="/slow") for time in every(1000, 0, 2)]
    draft, dataset = drafted(thadam, write_mcap(tmp_path / "a.mcap", in_order(messages)), tmp_path)
    assert (draft["fps"], dataset.tasks) == (20, ["stack"])
    assert dataset.info["features"]["action"]["shape"] == [9]
    assert dataset.cameras == ["observation.images.left", "observation.images.right"]


def test_the_outside_arm_exports_with_its_draft(shared, thadam, tmp_path):
    _, dataset = drafted(thadam, shared / "cases/teleop-arm", tmp_path)
    assert dataset.lengths == [150, 150, 120]
    assert dataset.info["features"][STATE]["names"] == [f"j{number}" for number in range(1, 7)]
    assert len(dataset.pictures(dataset.cameras[0], 2)) == 120
