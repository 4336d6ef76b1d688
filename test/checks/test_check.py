import json
import math
import random
import shutil

import junitparser
import pytest

import thadam_ros
from demo.circling_robot import link
from support import SECOND, T0
from support.bags import JOINTS, TF, message, pose, poses, write_mcap
from support.capture import capturing, live, put
from support.faults import FAULTS, robot_messages, write_robot
from support.pipelines import dataset, document, fields, save
from thadam_ros.model.times import LATEST

MS = 10**6


def found(source, rules=None, **options):
    return {(own.code, own.topic): own for own in thadam_ros.check(source, rules, **options)}


def bag_of(tmp_path, *parts):
    messages = sorted((own for part in parts for own in part), key=lambda own: own.time)
    return write_mcap(tmp_path / "a.mcap", messages)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return write_robot(tmp_path_factory.mktemp("healthy") / "robot.mcap")


def test_a_healthy_robot_gives_no_finding(healthy, thadam):
    status, out, _ = thadam("check", healthy, "--json", "--strict")
    assert (status, json.loads(out)) == (0, {"passed": True, "findings": []})


@pytest.mark.parametrize("seed", range(4))
def test_faults_planted_at_random_are_found_at_their_times(seed, tmp_path, thadam):
    rng = random.Random(seed)
    planted = {code: rng.randint(6, 27) + 0.5 * (code != "diagnostic_error") for code in FAULTS}
    bag = write_robot(tmp_path / "a.mcap", seed, **planted)
    findings = found(bag)
    assert findings.keys() == set(FAULTS.items())
    for code, topic in FAULTS.items():
        own = findings[code, topic]
        onset = own.end if code == "late_start" else own.start
        assert (onset - T0) / SECOND == pytest.approx(planted[code], abs=0.25), code
    flags = ["--portable"] if seed % 2 else []
    thadam("convert", bag, "-o", tmp_path / "out", *flags)
    converted = found(tmp_path / "out")
    assert converted.keys() == findings.keys()
    assert flags or converted == findings


def test_the_failing_robot(shared, thadam):
    status, out, _ = thadam("check", shared / "cases/failing-robot", "--json")
    findings = json.loads(out)["findings"]
    start = min(own["start"] for own in findings)
    assert status == 4
    assert sorted(
        (f["code"], f["topic"], round((f["start"] - start) / SECOND)) for f in findings
    ) == [
        ("diagnostic_error", "/diagnostics", 21),
        ("early_end", "/imu_dies", 10),
        ("log_error", "/rosout", 10),
        ("log_error", "/rosout", 21),
        ("not_finite", "/imu_nan", 15),
        ("pose_jump", "/odom", 12),
        ("rate_drop", "/imu_slows", 15),
        ("stamp_backwards", "/odom", 20),
        ("stamp_frozen", "/imu_frozen_stamp", 10),
        ("tf_gap", "/tf", 8),
        ("topic_empty", "/scan", 0),
    ]


def test_real_bags_have_errors_only_where_they_cannot_be_read(shared):
    bags = [
        path for path in (shared / "bags").iterdir() if path.is_dir() and path.name != "licences"
    ]
    codes = {own.code for bag in bags for own in thadam_ros.check(bag) if own.severity == "error"}
    assert codes == {"damaged", "topic_empty"}


def test_a_sensor_that_arrives_in_heaps_is_still_watched(tmp_path):
    heaps = [pose(T0 + (i // 4) * 40 * MS + i % 4, topic="/heaps") for i in range(1000)]
    assert found(bag_of(tmp_path, poses(1000), heaps)) == {}
    assert list(found(bag_of(tmp_path, poses(2000), heaps))) == [("early_end", "/heaps")]


def test_publishers_that_share_a_topic_give_no_error(tmp_path):
    def joints(name, lag, hertz):
        times = range(T0, T0 + 10 * SECOND, SECOND // hertz)
        return [
            message("/j", JOINTS, t, header={"stamp": t - lag}, name=[name], position=[0])
            for t in times
        ]

    lagging = [pose(own.time + 3 * MS, stamp=own.time - SECOND) for own in poses(1000)]
    still = [pose(own.time) for own in poses(1000)]
    findings = found(
        bag_of(tmp_path, joints("arm", 0, 50), joints("hand", SECOND, 20), still, lagging)
    )
    assert [(*key, own.severity) for key, own in findings.items()] == [
        ("stamp_backwards", "/pose", "warning")
    ]


def test_tf_trees_clocks_and_bad_rows(tmp_path):
    def edges(t):
        holder = "table" if t < 5 * SECOND else "hand"
        pairs = [("world", "table"), ("world", "hand"), (holder, "cup"), ("other", "thing")]
        return [link(T0 + t, parent, child, {}) for parent, child in pairs]

    tf = [message("/tf", TF, T0 + t, transforms=edges(t)) for t in range(0, 10 * SECOND, 100 * MS)]
    simulated = [pose(T0 + i * 10 * MS, stamp=i + 1, topic="/sim") for i in range(1000)]
    findings = found(bag_of(tmp_path, tf, poses(1000), simulated, [pose(T0, w=2.0, topic="/bad")]))
    assert findings.keys() == {
        ("tf_disconnected", "/tf"),
        ("mixed_clocks", "/sim"),
        ("bad_rows", "/bad"),
    }


@pytest.mark.parametrize(
    ("stamp", "holder", "words"),
    [
        (lambda t: t + SECOND, "odom", None),
        (lambda t: t, "map", None),
        (lambda t: t - 60 * SECOND, "odom", "the stamps of odom end before those of base begin"),
        (lambda t: 0, "odom", "the stamps of odom end before those of base begin"),
        (lambda t: t, "world", "while base is under world"),
    ],
)
def test_a_tf_rule_fails_where_the_robots_lookups_would(stamp, holder, words, tmp_path):
    def edges(t):
        parent = "odom" if t < T0 + 6 * SECOND else holder
        return [link(stamp(t), "map", "odom", {}), link(t, parent, "base", {})]

    times = range(T0, T0 + 10 * SECOND, 100 * MS)
    bag = bag_of(tmp_path, [message("/tf", TF, t, transforms=edges(t)) for t in times])
    rules = save(tmp_path / "rules.yaml", {"expect": [{"tf": ["map", "base"]}]})
    broken = found(bag, rules).get(("expect.tf", "/tf"))
    assert bool(broken) == bool(words)
    assert not words or words in broken.message


@pytest.mark.parametrize(
    ("topic", "is_watched"),
    [("/event_camera/imu", True), ("/target/imu", True), ("/imu/setpoint", False)],
)
def test_a_sensor_is_watched_whatever_its_namespace(topic, is_watched, tmp_path):
    times = range(T0, T0 + 4 * SECOND, 20 * MS)
    imu = [message(topic, "sensor_msgs/msg/Imu", t, header={"stamp": t}) for t in times]
    assert (("early_end", topic) in found(bag_of(tmp_path, poses(1500), imu))) == is_watched


def test_a_latency_rule_fails_if_the_stamps_stop(tmp_path):
    stopping = [pose(T0 + i * 10 * MS, stamp=None if i < 600 else 0) for i in range(1000)]
    rules = save(tmp_path / "rules.yaml", {"expect": [{"topic": "/pose", "max_latency": "20ms"}]})
    broken = found(bag_of(tmp_path, stopping), rules)["expect.max_latency", "/pose"]
    assert "have no header stamp" in broken.message


@pytest.mark.parametrize("selection", [("--start", "1000s"), ("--end", "2001-01-01T00:00:00Z")])
def test_a_selection_outside_the_recording_does_not_pass(selection, healthy, thadam):
    status, _, errors = thadam("check", healthy, *selection)
    assert (status, "no recording reaches into" in errors) == (2, True)


def test_damage_rejects_and_an_empty_bag_fail(tmp_path, thadam):
    messages = poses(500)
    messages[250] = messages[250]._replace(data=messages[250].data[:20])
    bag = write_mcap(tmp_path / "a.mcap", messages, chunk_size=2000)
    assert {key: own.start for key, own in found(bag).items()} == {
        ("rejected", "/pose"): messages[250].time
    }
    bag.write_bytes(bag.read_bytes()[:3000])
    assert list(found(bag)) == [("damaged", None)]
    assert thadam("check", write_mcap(tmp_path / "b.mcap", []))[0] == 4


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (
            {
                "topic": "/imu",
                "min_rate": 24.5,
                "max_rate": 25.5,
                "max_gap": "50ms",
                "max_latency": "6ms",
            },
            None,
        ),
        ({"topic": "battery", "min_rate": 0.95, "max_rate": 1.05}, None),
        ({"topic": "/tf_static"}, None),
        ({"signal": "/battery.voltage", "min": 22, "max": 25}, None),
        ({"signal": "/joint_states.position[elbow].@abs", "max": 1}, None),
        ({"signal": "tf[map,lidar].translation.z", "min": 0.5, "max": 0.5}, None),
        ({"tf": ["map", "lidar"], "max_gap": "200ms"}, None),
        ({"topic": "/scan", "min_rate": 5}, "topic"),
        ({"topic": "/imu", "min_rate": 26}, "min_rate"),
        ({"topic": "/tf_static", "min_rate": 0.001}, "min_rate"),
        ({"topic": "/imu", "max_rate": 24}, "max_rate"),
        ({"topic": "/cmd_vel", "max_gap": "1s"}, "max_gap"),
        ({"topic": "/imu", "max_latency": "3ms"}, "max_latency"),
        ({"topic": "/cmd_vel", "max_latency": "1s"}, "max_latency"),
        ({"signal": "/battery.voltage", "min": 24}, "min"),
        ({"signal": "/battery.current", "max": 5}, "max"),
        ({"signal": "/joint_states.position", "max": 0.9}, "max"),
        ({"signal": "/battery.voltge", "min": 1}, "signal"),
        ({"signal": "/joint_states.position[knee]", "min": 1}, "signal"),
        ({"signal": "/robot_description.data", "min": 1}, "signal"),
        ({"tf": ["map", "camera"]}, "tf"),
        ({"tf": ["map", "lidar"], "max_gap": "50ms"}, "max_gap"),
    ],
)
def test_a_rule(rule, code, healthy):
    assert {own.code for own in thadam_ros.check(healthy, [rule])} == (
        {f"expect.{code}"} if code else set()
    )


def test_a_sensor_that_dies_breaks_its_rules_from_that_moment(tmp_path):
    bag = write_robot(tmp_path / "a.mcap", early_end=20)
    rules = {
        "expect": [{"topic": "/imu", "min_rate": 20, "max_gap": "1s", "severity": "warning"}],
        "ignore": [{"code": "early_end"}],
    }
    findings = thadam_ros.check(bag, rules)
    assert [(own.code, own.severity, round((own.start - T0) / SECOND)) for own in findings] == [
        ("expect.max_gap", "warning", 20),
        ("expect.min_rate", "warning", 20),
    ]
    assert thadam_ros.check(bag, rules, end="19s") == []


@pytest.mark.parametrize("topic", ["/imu", "/tf", "/battery"])
@pytest.mark.parametrize("harm", ["halved", "cut short"])
def test_init_makes_rules_that_catch_a_change(topic, harm, healthy, tmp_path, thadam):
    rules = tmp_path / "rules.yaml"
    rules.write_text(thadam("check", healthy, "--init")[1])
    assert thadam("check", write_robot(tmp_path / "again.mcap", seed=1), "--rules", rules)[0] == 0
    messages = robot_messages()
    own = [m for m in messages if m.topic == topic]
    lost = set(own[::2] if harm == "halved" else own[len(own) * 3 // 4 :])
    bag = write_mcap(tmp_path / "a.mcap", [m for m in messages if m not in lost])
    assert ("expect.min_rate", topic) in found(bag, rules)


def test_a_faulty_recording_passes_its_own_rules(tmp_path, thadam):
    bag = write_robot(tmp_path / "a.mcap", **dict.fromkeys(FAULTS, 12))
    (tmp_path / "rules.yaml").write_text(thadam("check", bag, "--init")[1])
    assert thadam("check", bag, "--rules", tmp_path / "rules.yaml")[0] == 0


def test_junit_and_strict(tmp_path, thadam):
    write_robot(tmp_path / "bags/a.mcap", early_end=10, gap=10)
    write_mcap(tmp_path / "bags/b<\x01&.mcap", poses(500, start=T0 + 100 * SECOND))
    for flags, failures in (((), 1), (("--strict",), 2)):
        assert thadam("check", tmp_path / "bags", "--junit", tmp_path / "j.xml", *flags)[0] == 4
        first, second = junitparser.JUnitXml.fromfile(str(tmp_path / "j.xml"))
        failed = [case.name for case in first if not case.is_passed]
        assert failed == ["early_end /imu", "gap /pressure"][:failures]
        assert (first.failures, second.failures, second.tests) == (failures, 0, 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "expect:\n  - { topic: /a, min_rte: 5 }",
            ":2: expect[0].min_rte: there is no key 'min_rte' here; did you mean 'min_rate'?",
        ),
        ("- { topic: /a, min: 5 }", "a topic rule has no min"),
        ("- { topic: /a, min_rate: }", "min_rate is empty"),
        ("- { topic: /a, max_gap: 5 }", "is not a duration"),
        ("- { signal: /a.b.@yw }", "did you mean '@yaw'?"),
        ("ignore: [{ code: gaps }]", "did you mean 'gap'?"),
        ("expects: []", "did you mean 'expect'?"),
        ("", "this holds no rules"),
    ],
)
def test_a_mistake_in_the_rules_is_named(text, words, healthy, tmp_path, thadam):
    (tmp_path / "r.yaml").write_text(text)
    status, _, errors = thadam("check", healthy, "--rules", tmp_path / "r.yaml")
    assert (status, words in errors) == (2, True), errors


def test_a_table_that_drops_rows_is_not_judged_by_them(tmp_path, thadam):
    bag = bag_of(tmp_path, poses(2000))
    columns = [{"id": 1000, "name": "x", "type": "f64", "from": "/pose.position.x"}]
    step = {"kind": "filter", "where": {"field": "x", "lt": 500}}
    content = document(
        dataset(columns, "/pose", decode="ros2"), [step], expect=[{"topic": "/pose", "min_rate": 1}]
    )
    config = save(tmp_path / "p.yaml", content)
    assert thadam("run", config, "--bag", bag, "--data-dir", tmp_path / "out")[0] == 0
    for _ in ("with its catalog", "as a copy of its tables"):
        assert found(tmp_path / "out") == {}
        (only,) = thadam_ros.check(tmp_path / "out", config)
        assert "cannot be measured, because the steps of d drop or merge rows" in only.message
        shutil.rmtree(tmp_path / "out/state", ignore_errors=True)


def test_runs_pauses_and_missing_files_of_a_node(tmp_path):
    root = tmp_path / "data"
    content = live(dataset(fields(v="i32")))
    rules = [{"topic": "/t", "min_rate": 0.9, "max_gap": "2s"}]
    with capturing(content, root) as capture:
        for values in (range(30), range(30, 60), range(100, 160)):
            put(capture, values)
            capture.flush()
        capture.builder.pauses += [
            (T0 + 60 * SECOND, LATEST),
            (T0 + 60 * SECOND, T0 + 100 * SECOND),
        ]
    with capturing(content, root) as capture:
        put(capture, range(300, 360))
    first, second = thadam_ros.check(root, rules)
    assert (first.code, first.start, first.end) == (
        "not_recording",
        T0 + 60 * SECOND,
        T0 + 100 * SECOND,
    )
    assert (second.code, second.start, second.end) == (
        "not_recording",
        T0 + 159 * SECOND,
        T0 + 300 * SECOND,
    )
    files = sorted(root.glob("parquet/d/*/*.parquet"))
    files[0].unlink()
    assert [own.code for own in thadam_ros.check(root, rules)] == ["not_recording"] * 2
    files[2].unlink()
    assert "some files of parquet/d are gone" in thadam_ros.check(root, rules)[0].message


def test_a_number_that_was_never_finite_is_no_fault(tmp_path):
    def reading(i):
        header = {"stamp": T0 + i * SECOND}
        return message(
            "/t", "sensor_msgs/msg/Temperature", T0 + i * SECOND, header=header, variance=math.nan
        )

    assert found(bag_of(tmp_path, map(reading, range(20)))) == {}
