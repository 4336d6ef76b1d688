"""A condition means the same to `find`, to a trigger on a bag and to the node, and in a rule."""

import random
from itertools import pairwise

import pytest
import yaml

import thadam_ros
from demo import errand_robot
from support import SECOND, T0
from support.bags import json_message, write_mcap
from support.capture import capturing
from support.expressions import MS, messages_of, random_condition, random_topics, spelt
from support.incidents import Streams, incidents, windows
from support.manual import DOCS, blocks
from support.pipelines import dataset, document, fields, mistakes, plain, save
from thadam_ros.model.batch import Channel
from thadam_ros.store.status import ERROR, OK
from thadam_ros.wal.received import Received, Stream

VALUES = dataset(fields(x="f64"), "/a")
ODOM = dataset(fields(pose__pose__position__x="f64"), "/odom", decode="ros2")
NEAR = "/odom.twist.twist.linear.@norm > 0.3 and /scan.ranges.@min < 0.4"


def trigger(when, hold=0, id="t"):
    return {"id": id, "when": when, "hold": f"{hold}ns", "before": "0s", "after": "0s"}


def fired(root, id="t"):
    return sorted(own["fired"] for own in incidents(root) if own["trigger"] == id)


def json_drain(messages):
    """A drain takes one topic after another, so its log times are not in order."""
    ordered = sorted(messages, key=lambda own: own.topic)
    return Received.concat(
        [
            Received.of(Stream(Channel(own.topic, "", "json")), [own.data], [own.time])
            for own in ordered
        ]
    )


def put(capture, drain):
    capture.put(drain)
    assert capture.queue.wait(30)


def test_find_a_bag_and_the_node_agree_across_crashes(sweep, tmp_path, monkeypatch):
    # On a busy disk, cutting dozens of incidents can take longer than a stop may.
    for limit in ("_STOP_SECONDS", "_BACKLOG_SECONDS", "_INCIDENT_SECONDS"):
        monkeypatch.setattr(f"thadam_ros.capture.capture.{limit}", 120)
    count = 0
    for seed in sweep(range(12), 2):
        rng = random.Random(seed)
        messages = messages_of(random_topics(rng))
        holds = {
            spelt(random_condition(rng, 2)): rng.choice([400, 500, 1500]) * MS for _ in range(4)
        }
        triggers = [trigger(text, hold, f"t{i}") for i, (text, hold) in enumerate(holds.items())]
        content = document(VALUES, kind="ros2_live", triggers=triggers)
        root = tmp_path / str(seed)
        bag = write_mcap(root / "a.mcap", messages)
        thadam_ros.convert(bag, root / "desk", config=save(root / "p.yaml", content))

        drains = [
            [own for own in messages if start <= own.time < start + 200 * MS]
            for start in range(T0, messages[-1].time + 1, 200 * MS)
        ]
        for first, last in pairwise([0, *sorted(rng.sample(range(1, 140), 3)), len(drains)]):
            with capturing(content, root / "live", crash=last < len(drains)) as capture:
                for drain in filter(None, drains[first:last]):
                    put(capture, json_drain(drain))
                    rng.choices([capture.step, capture.flush, lambda: None], [6, 1, 13])[0]()
        for number, (text, hold) in enumerate(holds.items()):
            spans = plain(thadam_ros.find(bag, text, hold=f"{hold}ns"))
            expected = [own["start"] + hold for own in spans]
            assert (
                fired(root / "desk", f"t{number}") == fired(root / "live", f"t{number}") == expected
            ), text
            count += len(spans)
    assert count > 10


def test_a_hold_that_ends_with_the_last_message_fires(tmp_path):
    content = document(VALUES, kind="ros2_live", triggers=[trigger("/a.x > 1", 500 * MS)])
    messages = [json_message("/a", T0 + i * 50 * MS, {"x": 2.0 * (i >= 10)}) for i in range(21)]
    with capturing(content, tmp_path / "live") as capture:
        put(capture, json_drain(messages))
    assert fired(tmp_path / "live") == [T0 + SECOND]


def test_a_null_ends_a_span_although_the_node_has_just_started(tmp_path):
    content = document(VALUES, kind="ros2_live", triggers=[trigger("/a.x > 1", SECOND)])
    for first, value in ((0, 2.0), (10, None)):
        with capturing(content, tmp_path / "live") as capture:
            times = [T0 + i * 50 * MS for i in range(first, 3 * first + 10)]
            put(capture, json_drain([json_message("/a", t, {"x": value, "y": 1}) for t in times]))
    assert fired(tmp_path / "live") == []


def errand_messages():
    return list(errand_robot.recording(T0, 0.6))


def everywhere(content, messages, tmp_path):
    """The folders of a bag and of a node that crashes halfway."""
    thadam_ros.convert(
        write_mcap(tmp_path / "a.mcap", messages),
        tmp_path / "desk",
        config=save(tmp_path / "p.yaml", content),
    )
    half = len(messages) // 2
    for part, crash in ((messages[:half], True), (messages[half:], False)):
        with capturing(content, tmp_path / "live", crash) as capture:
            put(capture, Streams()(part[: len(part) // 2]))
            capture.flush()
            put(capture, Streams()(part[len(part) // 2 :]))
    return tmp_path / "desk", tmp_path / "live"


def test_the_triggers_of_the_recipes_fire_for_each_fault(tmp_path):
    (text,) = (own for own in blocks(DOCS / "recipes.md", "yaml") if "triggers:" in own)
    triggers = [own | {"before": "0s", "after": "0s"} for own in yaml.safe_load(text)["triggers"]]
    for root in everywhere(
        document(ODOM, kind="ros2_live", triggers=triggers), errand_messages(), tmp_path
    ):
        assert sorted(own[:2] for own in windows(root)) == [
            *(("close_call", 5.6), ("close_call", 15.6), ("diagnostic", 14)),
            *(("goal_failed", 15), ("goal_failed", 25), ("logged_error", 15), ("logged_error", 25)),
        ]


def test_a_test_of_an_expression_and_tags_that_follow_one(tmp_path):
    when = {"signal": "/odom.twist.twist.linear.x - /cmd_vel.linear.x", "ge": -0.1}
    tags = {
        "near": {"signal": NEAR},
        "far": {"signal": "/odom.twist.twist.linear.x.@integral > 12"},
        "motor": {"signal": '/diagnostics{name="motor"}.level.@label'},
    }
    content = document(ODOM, kind="ros2_live", triggers=[trigger(when)], pipeline={"tags": tags})
    for root in everywhere(content, errand_messages(), tmp_path):
        assert [own[1] for own in windows(root)] == [1.8]
        rows = plain(thadam_ros.sql(root, "SELECT key, value, _log_time FROM tags ORDER BY 1, 3"))
        assert [(own["key"], own["value"], (own["_log_time"] - T0) / SECOND) for own in rows] == [
            *(("far", "false", 0), ("far", "true", 21.05)),
            *(("motor", "OK", 0), ("motor", "ERROR", 12), ("motor", "OK", 16)),
            *(
                ("near", "false", 0),
                ("near", "true", 5.6),
                ("near", "false", 6.5),
                ("near", "true", 15.6),
                ("near", "false", 16.5),
            ),
        ]


def test_tf_works_at_the_desk_and_is_refused_on_the_robot(errand, tmp_path):
    passed = "tf[odom,base_link].translation.x > 6"
    sections = {
        "triggers": [trigger(passed)],
        "pipeline": {"tags": {"passed": {"signal": passed}}},
        "expect": [{"never": passed}],
    }
    content = document(ODOM, kind="ros2_live", **sections)
    thadam_ros.convert(errand.bag, tmp_path / "out", config=save(tmp_path / "p.yaml", content))
    assert [own[1] for own in windows(tmp_path / "out")] == [11]
    assert (
        thadam_ros.export(tmp_path / "out", "/odom.pose.pose.position.x", tag="passed=true")["t"][
            0
        ].as_py()
        == 11
    )
    assert "expect.never" in [own.code for own in thadam_ros.check(errand.bag, tmp_path / "p.yaml")]
    assert mistakes(content).count("the node cannot look TF up") == 3


def test_a_condition_goes_on_when_the_clock_is_set_back(tmp_path):
    again = [json_message("/a", T0 + tick * 100 * MS, {"x": tick}) for tick in range(100)]
    messages = [json_message("/mode", T0, {"on": True}), *again, *again]
    content = document(
        VALUES, kind="ros2_live", triggers=[trigger("/mode.on and /a.x >= 50", SECOND)]
    )
    thadam_ros.convert(
        bag := write_mcap(tmp_path / "a.mcap", messages),
        tmp_path / "desk",
        config=save(tmp_path / "p.yaml", content),
    )
    with capturing(content, tmp_path / "live") as capture:
        for one in messages:
            capture.put(json_drain([one]))
    assert fired(tmp_path / "desk") == fired(tmp_path / "live") == [T0 + 6 * SECOND] * 2
    spans = plain(thadam_ros.find(bag, "/mode.on and /a.x >= 50"))
    assert [(own["run"], own["start"]) for own in spans] == [
        (1, T0 + 5 * SECOND),
        (2, T0 + 5 * SECOND),
    ]


def test_nothing_is_known_while_the_node_is_down(tmp_path):
    content = document(VALUES, kind="ros2_live", triggers=[trigger("/a.x > 0", 5 * SECOND)])
    for seconds in ((0, 1), (100, 103, 109)):
        with capturing(content, tmp_path) as capture:
            capture.put(
                json_drain([json_message("/a", T0 + own * SECOND, {"x": 1}) for own in seconds])
            )
    assert fired(tmp_path) == [T0 + 105 * SECOND]
    spans = plain(thadam_ros.find(tmp_path, "/a.x > 0"))
    assert [(own["t"], own["duration"]) for own in spans] == [(0, 1), (100, 9)]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"never": NEAR, "hold": "1s"}, None),
        ({"never": NEAR, "hold": "900ms"}, "is true 2 times, for up to 900 ms"),
        ({"never": "/diagnostics.level >= ERROR"}, "is true of motor 1 time, for up to 4 s"),
        ({"never": "/diagnostics.level >= EROR"}, "did you mean 'ERROR'"),
        ({"never": "/scna.ranges.@min < 0.1"}, "did you mean '/scan'"),
        ({"never": "/scan.ranges[1] < 1"}, "never known to be true or false"),
        ({"signal": "/cmd_vel.linear.x - /odom.twist.twist.linear.x", "max": 0.6}, None),
        (
            {"signal": "(/battery.voltage * /odom.twist.twist.linear.x).@integral", "max": 9},
            "above its max of 9",
        ),
    ],
)
def test_a_rule_with_an_expression(rule, words, errand):
    for source in (errand.bag, errand.folder):
        found = [
            own.message
            for own in thadam_ros.check(source, [rule])
            if own.code.startswith("expect.")
        ]
        assert [words in own for own in found] == [True] * bool(words), found


@pytest.mark.parametrize(
    "rule",
    [{"never": "/a.x > /b.x", "hold": "1s"}, {"signal": "/a.x.@smooth(2s) - /b.x", "max": 1}],
)
def test_the_node_judges_such_a_rule_by_the_present(rule, tmp_path):
    content = document(VALUES, kind="ros2_live", expect=[rule], grace="0s")
    levels = []
    with capturing(content, tmp_path) as capture:
        for second, x in enumerate([0, 2, 0, 0, 2, 2, 2, 0, 0]):
            time = T0 + second * SECOND
            capture.put(
                json_drain([json_message("/a", time, {"x": x}), json_message("/b", time, {"x": 0})])
            )
            capture.monitor.tick(time + SECOND // 2)
            levels.append(
                max(own.level for own in capture.health.conditions() if own.name == "expect")
            )
    assert levels[:4] == [OK, OK, ERROR if "never" in rule else OK, OK]
    assert levels[4:] == [OK, ERROR, ERROR, OK, OK]


@pytest.mark.parametrize(
    ("when", "needs_bag", "words"),
    [
        ("/diagnostics.levle >= ERROR", False, "did you mean 'level'"),
        ("/rosout.level >= EROR", False, "did you mean 'ERROR'"),
        (
            "/go/_action/status.status_list.status == ABORTED",
            False,
            "did you mean 'STATUS_ABORTED'",
        ),
        ('/rosout.level.@label == "EROR"', False, "did you mean 'ERROR'"),
        ("/rosout.level.@label == ERROR", False, "put this in quotes"),
        ('/rosout.level == "ERROR"', False, "with no quotes"),
        ("/rosout.level > 0 and /diagnostics.level > 0", False, "for each status"),
        ("/battery.power_supply_status == POWER_SUPPLY_HEALTH_DEAD", False, "for another field"),
        ("/odom.twist.twist.linear.x + 1", False, "no condition"),
        ("/battery.volts < 20", False, "did you mean 'voltage'"),
        ("/diagnostics.level > 0 and /rosout.name + 1 > 2", False, "needs numbers"),
        ("/odom.twist.linear.x > 1", True, "no 'linear' here"),
        (
            '/diagnostics{name="motr"}.level > 0 and /odom.twist.twist.linear.x > 0',
            True,
            "did you mean 'motor'",
        ),
        ({"signal": '/diagnostics{name="motr"}.level', "gt": 0}, True, "did you mean 'motor'"),
    ],
)
def test_validate_finds_a_wrong_name_wherever_the_type_is_known(
    when, needs_bag, words, errand, tmp_path, thadam
):
    source = {"topics": ["/odom", {"name": "/battery", "type": "sensor_msgs/msg/BatteryState"}]}
    file = save(
        tmp_path / "p.yaml",
        document(ODOM, kind="ros2_live", source=source, triggers=[trigger(when)]),
    )
    assert thadam("validate", file)[0] == (0 if needs_bag else 2)
    status, _, errors = thadam("validate", file, *(["--bag", errand.bag] * needs_bag))
    assert status == 2
    assert words in errors
    assert errors.rstrip().endswith(" ^")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"triggers": [trigger("/rosout.level >= ERROR", SECOND)]}, "it never holds"),
        ({"expect": [{"never": "/rosout.level >= ERROR", "hold": "1s"}]}, "it never holds"),
        ({"triggers": [trigger(f"{ODOM['id']}.pose.pose.position.x > 1")]}, "begin at its topic"),
        ({"pipeline": {"tags": {"k": {"signal": "/clock"}}}}, "a tag has one value"),
    ],
)
def test_validate_finds_what_could_never_work(more, words, tmp_path, thadam):
    file = save(tmp_path / "p.yaml", document(ODOM, kind="ros2_live", **more))
    status, _, errors = thadam("validate", file)
    assert status == 2
    assert words in errors


def test_a_tag_on_a_condition_is_true_for_any_series_and_ends_while_it_is_unknown(tmp_path):
    lists = [[0, 0], [2, 0], [2, 2], [0, 2], [0, 0], None, [2, 0]]
    messages = [json_message("/a", T0 + i * SECOND, {"v": own}) for i, own in enumerate(lists)]
    tags = {"high": {"signal": "/a.v > 1"}}
    content = document(VALUES, kind="ros2_live", pipeline={"tags": tags})
    bag = write_mcap(tmp_path / "a.mcap", messages)
    thadam_ros.convert(bag, tmp_path / "desk", config=save(tmp_path / "p.yaml", content))
    with capturing(content, tmp_path / "live") as capture:
        put(capture, json_drain(messages))
    for root in (tmp_path / "desk", tmp_path / "live"):
        rows = plain(thadam_ros.sql(root, "SELECT value, _log_time FROM tags ORDER BY 2"))
        assert [(own["value"], (own["_log_time"] - T0) // SECOND) for own in rows] == [
            *(("false", 0), ("true", 1), ("false", 4), ("", 5), ("true", 6))
        ]
