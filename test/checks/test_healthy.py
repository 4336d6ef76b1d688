"""Recordings in which nothing is wrong, and simulators whose sensors do fail."""

import pytest

import thadam_ros
from support import SECOND, T0
from support.healthy import Healthy
from support.sensors import save

SLOWED_AND_PAUSED = [(12, 1), (25, 0.4), (8, 0), (12, 2)]
RULES = [
    {"topic": "/imu", "min_rate": 18, "max_rate": 55, "max_gap": "120ms"},
    {"topic": "/cpu_load", "min_rate": 9, "max_rate": 11},
    {"tf": ["odom", "laser"], "max_gap": "300ms"},
]


def errors(bag, rules=None):
    return [own for own in thadam_ros.check(bag, rules) if own.severity == "error"]


@pytest.mark.parametrize("batch", range(10))
def test_no_healthy_recording_gets_an_error(batch, tmp_path):
    """Twenty in each batch. Every third is out of order."""
    for seed in range(20 * batch, 20 * batch + 20):
        robot = Healthy(seed)
        bag = save(tmp_path / "a.mcap", robot.messages if seed % 3 else robot.shuffled())
        found = {(own.code, own.severity, own.topic) for own in thadam_ros.check(bag)}
        assert {own for own in found if own[1] != "note"} <= {
            ("topic_unreadable", "warning", "/vendor"),
            ("early_end", "warning", "/clock"),
        }, seed


def simulator(kind, seed=1):
    return Healthy(seed, kind, SLOWED_AND_PAUSED).messages


@pytest.mark.parametrize("kind", ["/clock", "simulated stamps"])
@pytest.mark.parametrize("seed", range(3))
def test_rules_are_judged_on_the_clock_that_each_topic_follows(kind, seed, recorded, tmp_path):
    bag = save(tmp_path / "a.mcap", simulator(kind, seed))
    assert errors(recorded(bag), RULES) == []


@pytest.mark.parametrize("kind", ["/clock", "simulated stamps"])
@pytest.mark.parametrize("topic", ["/imu", "/cpu_load"])
@pytest.mark.parametrize(
    ("code", "is_kept"),
    [
        ("early_end", lambda second, _: second < 20),
        ("gap", lambda second, _: not 20 < second < 24),
        ("rate_drop", lambda second, number: second < 20 or number % 4 == 0),
    ],
)
def test_a_fault_is_found_in_a_simulator_at_its_log_time(kind, topic, code, is_kept, tmp_path):
    messages = simulator(kind)
    own = enumerate(one for one in messages if one.topic == topic)
    lost = {one for number, one in own if not is_kept((one.time - T0) / SECOND, number)}
    findings = thadam_ros.check(save(tmp_path / "a.mcap", [m for m in messages if m not in lost]))
    (found,) = [one for one in findings if one.severity != "note" and one.topic != "/vendor"]
    assert (found.code, found.topic) == (code, topic)
    assert (found.start - T0) / SECOND == pytest.approx(20, abs=0.6)


def test_a_clock_that_stops_while_stamps_go_on_is_an_error(tmp_path):
    kept = [m for m in simulator("/clock") if m.topic != "/clock" or m.time < T0 + 48 * SECOND]
    assert ("early_end", "/clock") in [
        (f.code, f.topic) for f in errors(save(tmp_path / "a.mcap", kept))
    ]


def test_rules_from_one_run_of_a_simulator_hold_for_a_slower_one(tmp_path, thadam):
    fast = save(tmp_path / "fast.mcap", Healthy(1, "/clock", [(30, 1)]).messages)
    slow = save(tmp_path / "slow.mcap", Healthy(1, "/clock", [(10, 1), (5, 0), (40, 0.5)]).messages)
    (tmp_path / "rules.yaml").write_text(thadam("check", fast, "--init")[1])
    assert "topic: /imu, min_rate" in (tmp_path / "rules.yaml").read_text()
    assert [own for own in errors(slow, tmp_path / "rules.yaml") if own.topic == "/imu"] == []
