"""Which silences are a warning with no rule. The log's clock and the steady one are the test's."""

import time

import pytest

from support import SECOND, T0
from support.bags import message, pose
from support.capture import capturing, health_of, live
from support.incidents import Streams
from support.pipelines import parse


def number(time, topic="/n"):
    return message(topic, "std_msgs/msg/Int32", time)


def flow(make, hertz, start, end):
    return [make(T0 + i * SECOND // hertz) for i in range(start * hertz, end * hertz)]


@pytest.mark.parametrize(
    ("messages", "sections", "warns"),
    [
        (flow(pose, 50, 0, 20), {}, True),
        (flow(pose, 1, 0, 20), {}, True),
        (flow(number, 50, 0, 20), {}, True),
        (flow(pose, 50, 0, 20), {"ignore": [{"topic": "/pose"}]}, False),
        (flow(pose, 50, 0, 20), {"ignore": [{"code": "gap"}]}, False),
        (flow(pose, 50, 18, 20), {}, False),
        (flow(number, 1, 0, 20), {}, False),
        (flow(number, 50, 0, 5) + flow(number, 50, 15, 20), {}, False),
        (flow(lambda time: pose(time, topic="/goal_pose"), 50, 0, 20), {}, False),
    ],
    ids=["steady", "slow", "unstamped", "ignored", "gaps", "burst", "rare", "bursts", "goal"],
)
def test_a_topic_that_stops_while_another_goes_on(messages, sections, warns, tmp_path, monkeypatch):
    streams, began = Streams(), int(time.monotonic()) + 1
    with capturing(live(**sections), tmp_path) as capture, monkeypatch.context() as patch:
        for second in range(50):
            patch.setattr(time, "monotonic", lambda second=second: began + second)
            now = T0 + (second + 1) * SECOND
            own = [one for one in messages if now - SECOND <= one.time < now]
            capture.monitor.put(streams([*own, number(now, "/other")]))
            capture.delivered_until = now
            capture.tick()
            is_warned = "has been silent" in health_of(capture)[1]
            assert is_warned == (warns and second >= 30)


@pytest.mark.parametrize(
    ("speed", "is_paused", "dead", "broken"),
    [
        (0.3, False, None, set()),
        (0, True, None, set()),
        (0, False, None, {"/pose"}),
        (0.3, False, "/pose", {"/pose"}),
        (0.3, False, "/n", {"/n"}),
    ],
    ids=["slow", "paused", "crashed", "its sensor dies", "a wall timer dies"],
)
def test_rules_follow_a_simulator_that_slows_after_ten_seconds(
    speed, is_paused, dead, broken, tmp_path
):
    sims = [tick / 20 for tick in range(200 + int(400 * speed))]
    messages = flow(number, 20, 0, 30)
    for sim in sims:
        time = T0 + int(SECOND * (sim if sim < 10 else 10 + (sim - 10) / speed))
        clock = message("/clock", "rosgraph_msgs/msg/Clock", time, clock=int((sim + 1) * SECOND))
        messages += [clock, pose(time)]
    messages = [own for own in messages if own.topic != dead or own.time < T0 + 20 * SECOND]
    rules = [{"topic": topic, "min_rate": 18, "max_gap": "1s"} for topic in ("/pose", "/n")]
    streams = Streams()
    seen = set()
    with capturing(live(expect=rules), tmp_path) as capture:
        for second in range(30):
            now = T0 + (second + 1) * SECOND
            capture.monitor.put(
                streams([own for own in messages if now - SECOND <= own.time < now])
            )
            capture.monitor.tick(now, is_paused and second >= 12)
            seen |= {own.topic for own in capture.monitor.arrivals().findings}
    assert seen == broken


def image(time):
    fields = {"header": {"stamp": time - 1000}, "data": b"x" * 2**20}
    return message("/image", "sensor_msgs/msg/CompressedImage", time, **fields)


def test_a_slow_camera_that_stops_is_known_by_its_stamp(tmp_path, monkeypatch):
    streams, began = Streams(), int(time.monotonic()) + 1
    with capturing(live(), tmp_path) as capture, monkeypatch.context() as patch:
        for second in range(40):
            patch.setattr(time, "monotonic", lambda second=second: began + second)
            now = T0 + second * SECOND
            capture.monitor.put(streams([*[image(now)] * (second < 20), number(now)]))
            capture.monitor.tick(now)
        assert [own.topic for own in capture.monitor.arrivals().stopped] == ["/image"]


def test_a_rule_that_a_reload_brings_finds_no_fault_in_the_images_before_it(tmp_path):
    streams = Streams()
    rule = {"never": "/image.format == 'png'"}
    with capturing(live(), tmp_path) as capture:
        capture.monitor.put(streams([image(T0)]))
        capture.reload(parse(live(expect=[rule])))
        for now in range(T0, T0 + 6 * SECOND, SECOND):
            capture.monitor.put(streams([image(now + 1)]))
            capture.monitor.tick(now + 1)
            assert not capture.monitor.arrivals().findings
