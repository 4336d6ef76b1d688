"""The WAL and a bag feed the same triggers and the same cutter, and a bag is read sparingly."""

import random

import psutil
import pytest
from mcap.writer import CompressionType

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, db3, message, pose, static, write_mcap
from support.capture import capturing
from support.incidents import Streams, incidents, messages_in, windows
from support.pipelines import dataset, document, fields, save

BOOL, IMAGE = "std_msgs/msg/Bool", "sensor_msgs/msg/CompressedImage"
AROUND = {"before": "1s", "after": "1s", "topics": ["#", "/camera"]}
PIPELINE = document(
    dataset(fields(pose__position__x="f64"), "/pose", decode="ros2"),
    kind="ros2_live",
    triggers=[
        {"id": "estop", "when": {"signal": "/estop.data", "eq": True}, **AROUND},
        {"id": "blind", "when": {"topic": "/camera", "silent_for": "2s"}, **AROUND},
    ],
)


def robot(picture, seconds=60):
    """The e-stop is pressed at 40 s, and the camera sends nothing between 20 s and 25 s."""
    messages = [static(T0, "lidar")]
    for half in range(2 * seconds):
        time = T0 + half * SECOND // 2
        messages += [pose(time, half), message("/estop", BOOL, time, data=half == 80)]
        if not 40 < half < 50:
            messages.append(picture(time))
    return messages


def test_the_same_messages_live_and_as_a_bag_give_the_same_incidents(tmp_path):
    messages = robot(lambda time: message("/camera", IMAGE, time, data=[time % 251] * 900))
    streams = Streams(latched=["/tf_static"], ring=["/camera", "/tf_static"])
    with capturing(PIPELINE, tmp_path / "live") as capture:
        for now in range(T0 + SECOND, T0 + 61 * SECOND, SECOND):
            capture.put(streams([own for own in messages if now - SECOND <= own.time < now]))
            capture.delivered_until = min(now, messages[-1].time)
            capture.tick()
            capture.step()
    config = save(tmp_path / "p.yaml", PIPELINE)
    thadam_ros.convert(write_mcap(tmp_path / "a.mcap", messages), tmp_path / "desk", config=config)

    expected = [("blind", 22, 21, 23), ("estop", 40, 39, 41)]
    assert windows(tmp_path / "live") == windows(tmp_path / "desk") == expected
    for live, desk in zip(incidents(tmp_path / "live"), incidents(tmp_path / "desk"), strict=True):
        inside = [own for own in messages if live["start"] <= own.time <= live["end"]]
        kept = [("/tf_static", live["start"], messages[0].data)]
        kept += [(own.topic, own.time, own.data) for own in inside]
        assert sorted(messages_in(live["bag"])) == sorted(messages_in(desk["bag"])) == sorted(kept)
        assert live["complete"] == desk["complete"] is True


@pytest.mark.parametrize("form", ["mcap", "db3"])
def test_pictures_outside_the_windows_are_not_read(form, tmp_path):
    picture = message("/camera", STRING, T0, data=random.Random(1).randbytes(250_000).hex())
    messages = robot(lambda time: picture._replace(time=time), seconds=200)
    bag = tmp_path / f"a.{form}"
    if form == "mcap":  # As rosbag2 writes it by default.
        write_mcap(bag, messages, compression=CompressionType.NONE, enable_crcs=False)
    else:
        db3(bag, messages)
    config = save(tmp_path / "p.yaml", PIPELINE)
    thadam_ros.convert(write_mcap(tmp_path / "b.mcap", messages[:9]), tmp_path / "b", config=config)

    before = psutil.Process().io_counters().read_chars  # That loaded the modules.
    thadam_ros.convert(bag, tmp_path / "out", config=config, jobs=1)
    read = psutil.Process().io_counters().read_chars - before

    assert windows(tmp_path / "out") == [("blind", 22, 21, 23), ("estop", 40, 39, 41)]
    assert read < bag.stat().st_size / 5
