"""Health and `thadam status`, with the clock of the source in the test's hands."""

import json
import threading

import pytest

from support import SECOND, T0, eventually
from support.bags import pose
from support.capture import STREAM, capturing, live, put, received
from support.incidents import Streams, windows
from support.pipelines import dataset, fields, parse
from thadam_ros.capture import health
from thadam_ros.store.status import ERROR, OK, WARN
from thadam_ros.wal.received import Received

POSES = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")


def verdicts(content, root, seconds):
    """Each second has a count of poses, and may have their x and their latency."""
    streams = Streams()
    found = []
    with capturing(content, root) as capture:
        capture.delivered_until = T0
        capture.tick()
        for second, (count, x, latency) in enumerate(seconds):
            times = [T0 + second * SECOND + (i + 1) * SECOND // count for i in range(count)]
            capture.put(streams([pose(time, x, stamp=time - latency) for time in times]))
            capture.delivered_until = T0 + (second + 1) * SECOND
            capture.tick()
            found.append(capture.health.conditions()[-1])
    return found


GOOD = (10, 1.0, 1000)


@pytest.mark.parametrize(
    ("rule", "bad", "levels", "words"),
    [
        ({"max_gap": "1500ms"}, (0, 0, 0), "0000022000", "silent for 3 s"),
        ({"min_rate": 8, "window": "2s"}, (5, 1.0, 0), "0000022000", "falls to 5 Hz"),
        ({"max_rate": 12, "window": "2s"}, (20, 1.0, 1), "0000222200", "rises to 20 Hz"),
        ({"max_latency": "50ms", "window": "1s"}, (10, 1.0, SECOND), "0000222000", "after their"),
        ({"max_gap": "1500ms", "severity": "warning"}, (0, 0, 0), "0000011000", "max_gap"),
        ({"signal": "/pose.pose.position.x", "max": 5}, (10, 7.0, 1), "0000222000", "reaches 7"),
        ({"signal": "d.pose.position.x", "min": 0}, (10, -7.0, 1), "0000222000", "reaches -7"),
    ],
    ids=str,
)
def test_a_rule_fails_while_it_is_broken_and_then_recovers(rule, bad, levels, words, tmp_path):
    rule = rule if "signal" in rule else {"topic": "/pose"} | rule
    found = verdicts(
        live(POSES, expect=[rule]), tmp_path / "d", [GOOD] * 4 + [bad] * 3 + [GOOD] * 3
    )
    assert "".join(str(condition.level) for condition in found) == levels
    assert words in found[6].message


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"topic": "/scan"}, "/scan has no messages"),
        ({"topic": "/scan", "min_rate": 1}, "falls to 0 Hz"),
        ({"signal": "/scan.range", "min": 1}, "has no samples"),
        ({"signal": "/pose.pose.positon.x", "min": 1}, "did you mean 'position'"),
    ],
)
def test_a_rule_that_cannot_be_measured_fails_unless_it_is_ignored(rule, words, tmp_path):
    last = verdicts(live(POSES, expect=[rule]), tmp_path / "a", [GOOD] * 9)[-1]
    assert (last.level, words in last.message) == (ERROR, True)
    ignoring = live(POSES, expect=[rule, {"tf": ["a", "b"]}], ignore=[{"topic": "#"}])
    assert verdicts(ignoring, tmp_path / "b", [GOOD] * 9)[-1].level == OK


def test_a_silence_gives_one_incident(tmp_path):
    trigger = {"id": "lost", "when": {"topic": "/pose", "silent_for": "2s"}, "before": "3s"}
    verdicts(live(POSES, triggers=[trigger]), tmp_path / "d", [GOOD] * 4 + [(0, 0, 0)] * 9)
    assert windows(tmp_path / "d") == [("lost", 6, 3, 16)]


def test_status_follows_the_node(tmp_path, thadam, monkeypatch):
    root = tmp_path / "data"
    assert thadam("status", root)[:2] == (4, f"ERROR: no node is running on {root}\n")
    with capturing(live(), root) as capture:
        capture.start(threading.Event())
        capture.put(received(range(5)))
        eventually(lambda: "Hz" in thadam("status", root)[1])
        status, output, _ = thadam("status", root, "--json")
        values = json.loads(output)["conditions"][0]["values"]
        assert (status, values["/t rate_hz"] > 0, values["/t age_s"] < 10) == (0, True, True)
        monkeypatch.setattr(health, "QUIET_SECONDS", 0)
        eventually(lambda: thadam("status", root)[0] == 4)
        assert capture.health.conditions()[0].level == WARN
        assert "no message has arrived" in thadam("status", root)[1]
    status, output, _ = thadam("status", root)
    assert (status, "the last stopped at" in output) == (4, True)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_has_ended_is_an_error(tmp_path, monkeypatch):
    with capturing(live(), tmp_path / "data") as capture:
        monkeypatch.setattr(capture.monitor, "tick", lambda now: 1 / 0)
        capture.start(threading.Event())
        put(capture, [1])
        eventually(lambda: "thadam-health has ended" in capture.health.conditions()[0].message)
        assert capture.health.conditions()[0].level == ERROR


def test_a_reload_forgets_no_silence_and_no_broken_rule(tmp_path):
    lost = {"id": "lost", "when": {"topic": "/pose", "silent_for": "3s"}}
    content = live(POSES, triggers=[lost], expect=[{"topic": "/pose", "max_gap": "1s"}], grace="0s")
    with capturing(content, tmp_path / "d") as capture:
        capture.put(Streams()([pose(T0)]))
        for second in range(6):
            capture.delivered_until = T0 + second * SECOND
            capture.reload(
                parse(content | {"triggers": [lost, {"id": "manual"}][: 1 + second % 2]})
            )
            capture.tick()
        assert "silent for 5 s" in capture.health.conditions()[-1].message
    assert [window[:2] for window in windows(tmp_path / "d")] == [("lost", 3)]


@pytest.mark.parametrize("source", ["/pose", "d"])
def test_a_reload_keeps_what_a_rules_function_remembers(source, tmp_path):
    content = live(POSES, expect=[{"signal": f"{source}.pose.position.x.@delta", "max": 1}])
    with capturing(content, tmp_path / "d") as capture:
        for second in range(9):
            capture.reload(parse(content))
            capture.put(Streams()([pose(T0 + second * SECOND, 5.0 * second)]))
            capture.delivered_until = T0 + second * SECOND
            capture.tick()
        assert "reaches 5" in capture.health.conditions()[-1].message


def test_a_rule_sees_the_json_keys_that_come_later(tmp_path):
    content = live(expect=[{"signal": "/t.wheels", "max": 5}], grace="0s")
    with capturing(content, tmp_path / "d") as capture:
        for second, text in enumerate([b'{"wheels": {"a": 1}}', b'{"wheels": {"a": 1, "b": 7}}']):
            capture.put(Received.of(STREAM, [text], [T0 + second * SECOND]))
            capture.delivered_until = T0 + second * SECOND
            capture.tick()
        assert "reaches 7" in capture.health.conditions()[-1].message


def test_only_stored_messages_on_a_running_clock_are_ok(tmp_path):
    with capturing(live(POSES), tmp_path / "d") as capture:
        capture.monitor.heard_at -= 60
        capture.started_at -= 60
        capture.delivered_until = 0
        capture.put(Streams(ring=["/pose"])([pose(0)]))
        message = capture.health.conditions()[0].message
    assert (
        message == "no message has arrived for 10 s; use_sim_time is on, and /clock has not begun"
    )
