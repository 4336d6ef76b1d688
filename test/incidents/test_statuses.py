"""Topics on which many publishers each report on something of their own."""

import pytest

from support import SECOND, T0
from support.bags import message, write_mcap
from support.capture import capturing, health_of
from support.incidents import Streams, windows
from support.pipelines import dataset, document, fields, save
from thadam_ros.store.status import ERROR, OK, WARN
from thadam_ros.tables import raw

DIAGNOSTICS = "diagnostic_msgs/msg/DiagnosticArray"
POSES = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")


def report(seconds, name, level=0):
    status = [{"name": name, "level": level, "hardware_id": "r1"}]
    return message("/diagnostics", DIAGNOSTICS, T0 + int(seconds * SECOND), status=status)


def robot():
    """The motor fails from 10 s to 22 s, and the node itself from 30 s on."""
    for second in range(40):
        yield report(second, "motor", 2 * (10 <= second < 22))
        yield report(second + 0.25, "battery")
        yield report(second + 0.5, "thadam_capture: capture", 2 * (second >= 30))


def pipeline(signal="/diagnostics.level", **keys):
    when = {"signal": signal, "ge": 2}
    trigger = {"id": "t", "when": when, "before": "0s", "after": "0s", "cooldown": "0s", **keys}
    return document(POSES, kind="ros2_live", triggers=[trigger])


@pytest.mark.parametrize(
    ("content", "fired"),
    [
        (pipeline(), [10]),
        (pipeline(hold="3s"), [13]),
        (pipeline('/diagnostics{name="thadam_capture: capture"}.level'), [30.5]),
    ],
)
def test_each_status_is_followed_by_itself(content, fired, tmp_path, thadam):
    messages = list(robot())
    bag = write_mcap(tmp_path / "a.mcap", messages)
    thadam("run", save(tmp_path / "p.yaml", content), "--bag", bag, "--data-dir", tmp_path / "desk")
    for part in (messages[:35], messages[35:]):  # The restart is within the hold.
        with capturing(content, tmp_path / "live") as capture:
            for one in part:
                capture.put(Streams()([one]))
            capture.step()
    for root in (tmp_path / "desk", tmp_path / "live"):
        assert [own[1] for own in windows(root)] == fired


def test_a_rule_stays_broken_while_other_statuses_are_well(tmp_path):
    content = document(POSES, kind="ros2_live", expect=[{"signal": "/diagnostics.level", "max": 1}])
    levels = []
    with capturing(content, tmp_path) as capture:
        for one in (report(0, "motor", 2), report(1, "battery"), report(2, "motor")):
            capture.put(Streams()([one]))
            capture.tick()
            levels.append(health_of(capture)[0])
    assert levels == [ERROR, ERROR, OK]


def test_a_key_that_matches_nothing_is_a_warning_until_it_does(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "MATCH_SECONDS", 0, raising=False)
    signal = '/diagnostics{name="motr"}.level'
    content = pipeline(signal) | {"expect": [{"signal": signal, "max": 1, "severity": "warning"}]}
    seen = []
    with capturing(content, tmp_path) as capture:
        for name in ("motor", "motr"):
            capture.put(Streams()([report(len(seen), name)]))
            capture.step()
            capture.tick()
            level, message = health_of(capture)
            seen.append((level, message.count("did you mean 'motor'?")))
    assert seen == [(WARN, 2), (OK, 0)]


def test_a_hold_does_not_run_on_into_a_pause(tmp_path):
    with capturing(pipeline(hold="5s"), tmp_path) as capture:
        capture.put(Streams()([report(2, "motor", 2)]))
        capture.pause(T0 + 3 * SECOND)
        capture.resume(T0 + 20 * SECOND)
        capture.put(Streams()([report(second, "motor", 2) for second in range(21, 30)]))
    assert [own[1] for own in windows(tmp_path)] == [26]
