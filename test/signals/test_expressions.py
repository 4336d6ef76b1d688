"""Expressions against a plain model, and the parser against whatever is typed."""

import math
import random

import pytest

import thadam_ros
from demo.circling_robot import heading
from support import SECOND, T0
from support.bags import JOINTS, json_message, message, write_mcap
from support.expressions import (
    Model,
    messages_of,
    random_condition,
    random_topics,
    random_value,
    spelt,
)
from support.pipelines import Outcome, column, dataset, document, fields, mistakes, plain, same
from thadam_ros.model.errors import UsageError
from thadam_ros.signals import history, merge
from thadam_ros.signals.parser import parse_column_expression, parse_expression
from thadam_ros.signals.syntax import SignalError
from thadam_ros.source import spool
from thadam_ros.store.tables import StoredTable


@pytest.fixture
def batch_size(monkeypatch):
    def choose(rows):
        monkeypatch.setattr(StoredTable.batches, "__defaults__", (rows,))
        monkeypatch.setattr(spool, "_BATCH_ROWS", rows)
        monkeypatch.setattr(merge, "_CELLS_AT_ONCE", rows)

    return choose


def random_folder(seed, tmp_path):
    rng = random.Random(seed)
    topics = random_topics(rng)
    thadam_ros.convert(
        write_mcap(tmp_path / f"{seed}.mcap", messages_of(topics)), tmp_path / str(seed)
    )
    return rng, Model(topics), tmp_path / str(seed)


def is_near(ours, expected):
    """A root of what is 0 but for rounding is null, or is as large as the root of that rounding."""
    if None in (ours, expected):
        return abs(ours or expected or 0) < 1e-6
    return same(ours, expected, 1e-6)


def test_values_equal_the_model_whatever_the_batches(sweep, batch_size, tmp_path):
    for seed in sweep(range(12), 2):
        rng, model, folder = random_folder(seed, tmp_path)
        for tree in (random_value(rng, 3) for _ in range(10)):
            answers = []
            for size in (32_768, rng.randrange(23, 200)):
                batch_size(size)
                answers.append(thadam_ros.export(folder, f"v={spelt(tree)}")["v"].to_pylist())
            assert answers[0] == answers[1], spelt(tree)
            expected = model.values(tree)
            agrees = is_near if "@sqrt" in spelt(tree) else lambda *pair: same(*pair, 1e-9)
            assert all(agrees(*pair) for pair in zip(answers[0], expected, strict=True)), spelt(
                tree
            )


def test_spans_equal_the_model_whatever_the_batches(sweep, batch_size, tmp_path):
    count = 0
    for seed in sweep(range(12), 2):
        rng, model, folder = random_folder(seed, tmp_path)
        for tree in (random_condition(rng, 2) for _ in range(12)):
            for size in (32_768, rng.randrange(23, 200)):
                batch_size(size)
                spans = [
                    (own["start"], own["end"])
                    for own in plain(thadam_ros.find(folder, spelt(tree)))
                ]
                assert spans == model.spans(tree), spelt(tree)
            count += len(spans)
    assert count > 100


def test_derive_equals_the_model_whatever_the_batches_and_restarts(sweep):
    for seed in sweep(range(40), 8):
        rng = random.Random(seed)
        topics = random_topics(rng)
        tree = random_value(rng, 3, ["/b"])
        text = spelt(tree).replace("/b.", "")
        content = document(
            dataset(fields(x="f64", y="f64")), [{"kind": "derive", "fields": {"v": text}}]
        )
        messages = messages_of({"/b": topics["/b"]})
        ours = Outcome(content, messages, rng.sample(range(280), 5), rng.sample(range(280), 3))["v"]
        assert ours == Outcome(content, messages)["v"], text
        assert all(is_near(*pair) for pair in zip(ours, Model(topics).values(tree), strict=True)), (
            text
        )


SEEDS = [
    "error=/cmd_vel.linear.x - /odom.twist.twist.linear.x",
    "energy=(/battery.voltage * /battery.current).@integral / 3600",
    "/odom.twist.twist.linear.@norm > 0.5 and not /scan.ranges.@min.@smooth(1s) < 4e-1",
    '/diagnostics{name="motor"}.level >= ERROR or /diagnostics.level.@label != "OK"',
    "tf[odom,base_link].translation.x:linear:1s ^ -2 * /scan.@age",
    "/scan.ranges[*] + /scan.ranges[-1] == true",
    "/navigate_to_pose/_action/status.status_list.status == STATUS_ABORTED",
]
PIECES = [
    *" ()[]{}.,:@/*^-+=<>!\"'\\\n\0é²٣",
    " and ",
    " or ",
    "not ",
    "1e999",
    "9" * 30,
    "0x",
    ".@age",
    ".@label",
    "[*]",
]


def mutated(rng):
    text = rng.choice(SEEDS)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 1, 8])
        other = rng.choice(SEEDS)
        insert = rng.choice(
            [
                "",
                rng.choice(PIECES),
                rng.choice(PIECES) * rng.randrange(700),
                other[rng.randrange(len(other)) :],
            ]
        )
        text = text[:start] + insert + text[end:]
    return text


def test_a_mutated_expression_is_parsed_or_gets_its_place(sweep):
    parsed = 0
    for seed in sweep(range(30_000), 3000):
        text = mutated(random.Random(seed))
        for parse in (
            parse_expression,
            lambda own: parse_column_expression(own.replace("/", ""), ["scan.ranges"]),
        ):
            try:
                parsed += bool(parse(text).signals)
            except SignalError as error:
                *_, shown, mark = str(error).splitlines()
                assert mark.strip() == "^" and len(mark) <= len(shown) + 1, text
    assert parsed > 300


def test_a_mutated_expression_is_answered_or_refused(sweep, errand):
    answered = 0
    for seed in sweep(range(1500), 150):
        text = mutated(random.Random(seed))
        for ask in (thadam_ros.export, thadam_ros.find):
            try:
                answered += ask(errand.folder, text).num_columns > 0
            except UsageError as error:
                assert str(error), text
    assert answered > 5


@pytest.mark.parametrize(
    ("text", "marked", "remedy"),
    [
        ("/a.x/2", "/2", "division needs a space on each side"),
        ("/a.x /b.x", "/b.x", "division needs a space on each side"),
        ("/a.x = 2", "= 2", "write =="),
        ("/a.x > 1 && /b.x", "&& /b.x", "write and"),
        ("/a.x > 1 AND /b.x", "AND /b.x", "in small letters"),
        ("0 < /a.x < 1", "< 1", "join several with and"),
        ("/a.x ** 2", "** 2", "write ^"),
        ("/a.x % 2", "% 2", "no remainder"),
        ("/a.x == True", "True", "in small letters"),
        ("/a.x == null", "null", "nothing equals an unknown value"),
        ("!/a.x", "!/a.x", "write not"),
        ("abs(/a.x)", "(/a.x)", "a function comes after"),
        ("(/a.x + 1", "", "a closing )"),
        ("/a.x + ", "", "expected a signal"),
        ("/a.@age > 500ms", "500ms", "times are in seconds"),
        ("/a.x.@smooth", "", "as in @smooth(1s)"),
        ("/a.x.@smooth(2h)", "2h)", "at most 1h"),
        ("/a.x + ERROR", "ERROR", "a constant must be compared with a field"),
        ('/a.x == "open', '"open', "never closed"),
        ("(" * 30 + "/a.x" + ")" * 30, "(" * 9 + "/a.x" + ")" * 30, "nests at most 20 deep"),
        ("/a.x" + " + 1" * 200, "/a.x" + " + 1" * 200, "at most 100 operators"),
    ],
)
def test_a_mistake_is_marked_and_has_a_remedy(text, marked, remedy):
    with pytest.raises(SignalError) as raised:
        parse_expression(text)
    assert text[raised.value.at :] == marked
    assert remedy in str(raised.value)


@pytest.mark.parametrize(
    "topic",
    [
        "floor 1/temp",
        "line-1",
        "1-wire/boiler",
        "Room - East (2)/t",
        "/Room - East/t",
        "2024-01",
        "not",
        "true",
    ],
)
def test_a_topic_with_any_name_is_still_one_signal(topic, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", [json_message(topic, T0, {"v": 3})])
    assert thadam_ros.export(bag, f"top (m/s)={topic}.v")["top (m/s)"].to_pylist() == [3]
    assert thadam_ros.export(bag, f'w="{topic}".v * 2')["w"].to_pylist() == [6]


def imu(seconds, yaw, topic="/imu"):
    time = T0 + round(seconds * SECOND)
    return message(
        topic, "sensor_msgs/msg/Imu", time, header={"stamp": time}, orientation=heading(yaw)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/imu.orientation.@yaw - /other.orientation.@yaw", [6.1 - math.tau, 0, 0]),
        (
            "(/imu.orientation.@yaw.@degrees - /other.orientation.@yaw.@degrees).@abs",
            [360 - math.degrees(6.1), 0, 0],
        ),
        ("/imu.orientation.@yaw - 3", [0.1, math.tau - 6, math.tau - 6]),
        ("/imu.orientation.@yaw + 0.5 - /other.orientation.@yaw", [6.6 - math.tau, 0.5, 0.5]),
        ("/imu.orientation.@yaw.@abs - 8", [-4.9, -5, -5]),
        (f"/imu.header.stamp > {T0 // SECOND + 1}", [False, False, True]),
        (f"{T0 // SECOND}.5 < /imu.header.stamp", [False, True, True]),
        ("/imu.orientation.@yaw.@smooth(1500ms)", [3.1, 0.05 - math.pi, -3]),
        ("/imu.orientation.@yaw.@degrees.@cos", [math.cos(3.1), math.cos(3), math.cos(3)]),
        ("(/imu.orientation - /other.orientation).@norm > 1", [True, False, False]),
        ("/imu._log_time - /imu._publish_time", [5e-7] * 3),
        ("-2 ^ 2 + 2 ^ 3 ^ 2 + 0 * /imu.orientation.w", [508] * 3),
    ],
)
def test_angles_groups_and_times(text, expected, tmp_path):
    messages = [imu(0, -3, "/other"), imu(0, 3.1), imu(1, -3), imu(2, -3)]
    table = thadam_ros.export(write_mcap(tmp_path / "a.mcap", messages), f"v={text}", on="/imu")
    assert same(
        table["v"].to_pylist(),
        [own if type(own) is bool else float(own) for own in expected],
        1e-12,
    )


def derived(text, values, kind="f64"):
    steps = [{"kind": "derive", "fields": {"out": text}}]
    return Outcome(document(dataset(fields(v=kind)), steps), [{"v": own} for own in values])["out"]


def test_a_number_is_compared_exactly_and_in_its_columns_precision():
    assert derived(f"v == {2**60 + 1}", [2**60, 2**60 + 1, None], "i64") == [False, True, None]
    assert derived("0.1 >= v", [0.1, 0.2], "f32") == [True, False]
    assert derived("v.@min <= 0.3", [[0.3, 1], [0.31]], "list<f32>") == [True, False]


def test_a_truth_holds_until_its_next_sample(recorded):
    changes = {0: False, 0.1: True, 100: False, 200: True, 201: False}
    source = recorded(
        [json_message("/door", T0 + round(t * SECOND), {"open": own}) for t, own in changes.items()]
    )
    seconds = thadam_ros.export(source, "v=/door.open.@integral")["v"].to_pylist()
    assert same(seconds, [0.0, 0.0, 99.9, 99.9, 100.9], 1e-12)


def test_an_outlier_spoils_only_the_means_that_it_is_in(monkeypatch):
    assert derived("v.@smooth(2s)", [1, 1e30, 1, 3, 5])[3:] == [2, 4]
    monkeypatch.setattr(history, "MAX_SMOOTHED", 3)
    assert derived("v.@smooth(1m)", [1, 2, 3, 4, 5]) == [1, 1.5, 2, None, None]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("v.@age", "within each row"),
        ("v > limt", "no 'limt' here"),
        ('v > "a"', "write a number"),
        ("v and v", "needs conditions"),
    ],
)
def test_derive_refuses_what_cannot_be_computed(text, words):
    assert words in mistakes(
        document(dataset(fields(v="f64")), [{"kind": "derive", "fields": {"o": text}}])
    )


def joints(seconds, topic="/joint_states", **positions):
    time = T0 + round(seconds * SECOND)
    return message(
        topic,
        JOINTS,
        time,
        header={"stamp": time},
        name=list(positions),
        position=list(positions.values()),
    )


def test_every_joint_gets_a_column_and_is_paired_by_its_name(recorded):
    source = recorded(
        [
            joints(0, "/goal", knee=1, hip=2),
            joints(0, hip=5, knee=7),
            joints(1, grip=9),
            joints(2, knee=8, hip=5),
        ]
    )
    rows = plain(
        thadam_ros.export(
            source,
            ["q=/joint_states.position[*]", "e=/joint_states.position[*] - /goal.position[*]"],
        )
    )
    assert [list(row.values())[2:] for row in rows] == [
        [5, 7, None, 3, 6],
        [5, 7, 9, 3, 6],
        [5, 8, 9, 3, 7],
    ]
    assert list(rows[0])[2:] == ["q.hip", "q.knee", "q.grip", "e.hip", "e.knee"]
    spans = plain(thadam_ros.find(source, "/joint_states.position - /goal.position > 6.5"))
    assert [(own["series"], own["t"]) for own in spans] == [("knee", 2)]
    with pytest.raises(UsageError, match=r"end each in \[\*\]"):
        thadam_ros.export(source, "/joint_states.position - /goal.position")


def test_an_age_is_measured_at_each_row(recorded):
    source = recorded([imu(0, 0), joints(0.5, a=1), imu(1, 0), imu(3, 0)])
    rows = plain(
        thadam_ros.export(
            source,
            ["/imu.orientation.w", "ms=/joint_states.@age * 1000", "old=/joint_states.@age > 1"],
        )
    )
    assert (column(rows, "ms"), column(rows, "old")) == ([None, 500, 2500], [None, False, True])
    with pytest.raises(UsageError, match="an age is 0"):
        thadam_ros.export(source, "/imu.@age")


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("/joint_states.position.@max > 10", "a series for each name: a, grip"),
        ("/joint_states.position > 1 and /left.position > 1", "none in common"),
    ],
)
def test_joints_are_neither_mixed_nor_left_unpaired(condition, words, recorded):
    source = recorded(
        [
            own
            for t in range(20)
            for own in (joints(t, a=2), joints(t + 0.1, "/left", z=2), joints(t + 0.5, grip=50))
        ]
    )
    with pytest.raises(UsageError, match=words):
        thadam_ros.find(source, condition)
    either = thadam_ros.find(source, "/joint_states.position > 10 or /left.position > 1")
    assert either["series"].to_pylist() == ["z", "grip"]
