"""Incidents that last for as long as a condition holds, on the node and in a bag."""

import random
import shutil

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, message, static
from support.capture import capturing, health_of
from support.incidents import Streams, at_desk, incidents, messages_in, windows
from support.pipelines import dataset, document, fields, mistakes, parse, save
from support.s3 import KEY_ID, SECRET
from support.teleop import (
    CONFIG,
    Dataset,
    active,
    at,
    changed,
    command,
    every,
    frame_times,
    in_order,
    joints,
    jpeg,
    robot,
    unless,
)
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.housekeeping import expiry

DEMO = {"id": "demo", "while": "/active.data", "topics": ["#", "/front"]}
TABLES = [
    dataset(fields(header__frame_id="str"), "/joint_states", decode="ros2"),
    dataset(fields(layout__data_offset="i64"), "/arm/commands", "commands", decode="ros2"),
]


def pipeline(triggers=None, tags=None, sections=None, **keys):
    triggers = [DEMO | keys] if triggers is None else triggers
    general = {"tags": tags or {}}
    return document(TABLES, kind="ros2_live", triggers=triggers, pipeline=general, **sections or {})


def play(capture, messages, start, end, doing=None, latched=("/tf_static",), step=0.5):
    """Deliver the messages between two seconds, as a node's turns would. `doing` acts at some."""
    streams = Streams(latched=latched, ring=["/front"])
    for number in range(round((end - start) / step)):
        first, now = start + number * step, start + (number + 1) * step
        if own := [m for m in messages if at(first) <= m.time < at(now)]:
            capture.put(streams(own))
        if action := (doing or {}).get(now):
            action(at(now))
        assert capture.queue.wait(30)
        capture.delivered_until = at(now)
        capture._ring_queue and capture._ring_queue.wait(30)
        capture.builder.step(at(now))


def assert_holds_its_window(incident, messages):
    inside = [own for own in messages if incident["start"] <= own.time <= incident["end"]]
    assert sorted(messages_in(incident["bag"])) == sorted((m.topic, m.time, m.data) for m in inside)


def completes(root):
    return [own["complete"] for own in incidents(root)]


@pytest.mark.parametrize("seed", range(4))
def test_episodes_are_the_spans_of_their_condition_live_and_in_a_bag(seed, tmp_path):
    chance = random.Random(seed)
    edges = sorted(own / 20 for own in chance.sample(range(40, 240), 10))
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    before, after, hold = (chance.choice([0, 0.5]) for _ in range(3))
    content = pipeline(before=f"{before}s", after=f"{after}s", hold=f"{hold}s")
    messages = robot(16, spans)
    with capturing(content, tmp_path / "live") as capture:
        play(capture, messages, 0, 16)
    at_desk(content, tmp_path / "desk", messages)

    kept = [(a, b) for a, b in spans if at(b) - at(a) >= hold * SECOND]
    expected = [(at(a), at(a - before), at(b + after), at(b)) for a, b in kept]
    for root in (tmp_path / "live", tmp_path / "desk"):
        found = incidents(root)
        assert [(e["fired"], e["start"], e["end"], e["released"]) for e in found] == expected
        assert all(completes(root))
        for incident in found:
            assert_holds_its_window(incident, messages)


@pytest.mark.parametrize("ring", [True, False])
def test_an_episode_is_far_larger_than_the_logs(ring, tmp_path):
    """Without a ring, its camera has a table, and so is in the WAL."""
    noise = random.Random(0).randbytes(4000)
    messages = robot(70, [(3, 63)], camera=lambda time: jpeg(time, content=noise))
    messages = [static(T0, "camera"), *messages]
    budgets = (
        {"incidents": {"ring_max_disk": "600KiB"}} if ring else {"wal": {"max_disk": "1500KiB"}}
    )
    root = tmp_path / "data"
    sizes = []
    with capturing(pipeline(sections=budgets), root) as capture:
        streams = Streams(["/tf_static"], ["/front"] * ring)
        for second in range(140):
            capture.put(
                streams([m for m in messages if at(second / 2) <= m.time < at(second / 2 + 0.5)])
            )
            assert capture.queue.wait(30) and capture._ring_queue.wait(30)
            capture.builder.step(at(second / 2 + 0.5))
            sizes.append(sum(own.stat().st_size for own in root.glob("state/ring/*")))

    (incident,) = incidents(root)
    assert incident["complete"]
    assert (
        max(sizes)
        <= 640 * 1024
        < 6 * 2**20
        < sum(f.stat().st_size for f in incident["bag"].iterdir())
    )
    assert_holds_its_window(incident, [messages[0]._replace(time=at(3)), *messages])
    assert not list(root.glob("state/episodes/*"))
    counted = thadam_ros.sql(incident["bag"], "SELECT count(*) AS n FROM joint_states")
    assert counted["n"].to_pylist() == [6000]


@pytest.mark.parametrize("down_until", [None, 20.5, 25])
def test_an_episode_survives_a_crash_and_no_part_of_it_is_complete(down_until, tmp_path, thadam):
    noise = random.Random(0).randbytes(4000)
    messages = robot(40, (), camera=lambda time: jpeg(time, content=noise))
    told = [active(t, at(3) <= t < at(30) or at(32) <= t < at(35)) for t in every(100, 0.05, 40)]
    messages = in_order([*messages, *told])
    content = pipeline(sections={"incidents": {"ring_max_disk": "600KiB"}})
    root = tmp_path / "data"
    with capturing(content, root, crash=True) as capture:
        play(capture, messages, 0, 20)
    if down_until:
        with capturing(content, root) as capture:
            play(capture, messages, down_until, 40)
    else:
        assert thadam("recover", root)[0] == 0

    expected = {None: [False], 20.5: [False, True], 25: [False, False, True]}[down_until]
    assert completes(root) == expected
    heard = [own for own in messages if not at(20) <= own.time < at(down_until or 99)]
    for incident in incidents(root):
        assert_holds_its_window(incident, heard)
    assert incidents(root)[0]["end"] >= at(19.99)


@pytest.mark.parametrize("how", ["start", "stop", "pause", "reload", "reset"])
def test_a_demonstration_that_was_seen_in_part_is_never_complete(how, tmp_path):
    told = [active(t, t < at(14) and (how == "start" or t > at(3))) for t in every(100, 0, 20)]
    messages = in_order([*robot(20, ())[1:], *told])
    root = tmp_path / "data"
    with capturing(pipeline(), root) as capture:
        doing = {
            "pause": {6: capture.pause, 9: capture.resume},
            "reload": {6: lambda _: capture.reload(parse(pipeline(hold="1ms"), tmp_path))},
        }
        play(capture, messages, 0, 8 if how in ("stop", "reset") else 20, doing.get(how))
        if how == "reset":
            play(capture, messages, 5, 20)
    if how == "stop":
        with capturing(pipeline(), root) as capture:
            play(capture, messages, 8.5, 20)
    assert completes(root) == [False] * (1 if how == "start" else 2)
    assert max(own["end"] for own in incidents(root)) == at(14)


def test_a_bag_that_begins_ends_or_is_reset_within_episodes(tmp_path):
    def run(seconds, spans):
        told = [active(time, is_in(time, spans)) for time in every(100, 0, seconds)]
        return in_order([*robot(seconds, ())[1:], *told])

    messages = run(10, [(0, 2), (3, 4), (8, 99)]) + run(7, [(0, 1), (2, 3), (5, 99)])
    at_desk(pipeline(), tmp_path / "desk", messages)
    found = [((e["start"] - T0) / SECOND, e["complete"]) for e in incidents(tmp_path / "desk")]
    assert sorted(found) == [(0, False), (0, False), (2, True), (3, True), (5, False), (8, False)]


@pytest.mark.parametrize("step", [0.1, 0.5, 2])
def test_episodes_just_before_and_after_a_reset_are_complete(step, tmp_path):
    def run(number):
        later = robot(20 * number + 6, [(20 * number + 0.3, 20 * number + 5.7)])[1:]
        return [
            m._replace(time=m.time - 20 * number * SECOND)
            for m in later
            if m.time >= at(20 * number)
        ]

    runs = [in_order([active(at(0), False), *run(number)]) for number in range(3)]
    with capturing(pipeline(), root := tmp_path / "data") as capture:
        for messages in runs:
            play(capture, messages, 0, 6, step=step)
        play(capture, [], 6, 10)
    assert completes(root) == [True] * 3
    kept = sorted(sorted(messages_in(own["bag"])) for own in incidents(root))
    sent = [
        [(m.topic, m.time, m.data) for m in own if at(0.3) <= m.time <= at(5.7)] for own in runs
    ]
    assert kept == sorted(map(sorted, sent))


def test_a_stray_time_in_the_ring_costs_later_episodes_nothing(tmp_path):
    messages = robot(14, [(8, 10)])
    with capturing(pipeline(), tmp_path / "data") as capture:
        stray = {5: lambda _: capture.put(Streams(ring=["/front"])([jpeg(at(1))]))}
        play(capture, messages, 0, 14, stray)
    (incident,) = incidents(tmp_path / "data")
    assert incident["complete"]
    assert_holds_its_window(incident, messages)


def test_a_ring_that_is_too_small_for_an_episode_is_a_warning(tmp_path):
    noise = random.Random(0).randbytes(4000)
    messages = robot(12, [(3, 9)], camera=lambda time: jpeg(time, content=noise))
    content = pipeline(sections={"incidents": {"ring_max_disk": "100KiB"}})
    with capturing(content, tmp_path / "data") as capture:
        play(capture, messages, 0, 3)
        assert "[ring.full]" not in health_of(capture)[1]
        play(capture, messages, 3, 12)
        assert "raise incidents.ring_max_disk" in health_of(capture)[1]
    assert completes(tmp_path / "data") == [False]


def test_a_condition_that_falls_silent_within_a_demonstration(tmp_path):
    times = [own for own in every(20, 0, 16) if not at(5) < own < at(8)]
    told = [active(time, is_in(time, [(3, 10), (11, 13)])) for time in times]
    messages = in_order([*robot(16, ())[1:], *told])
    with capturing(pipeline(), tmp_path / "live") as capture:
        play(capture, messages, 0, 16)
    at_desk(pipeline(), tmp_path / "desk", messages)
    assert completes(tmp_path / "live") == completes(tmp_path / "desk") == [False, False, True]


def test_a_flag_that_is_never_false_ends_by_its_tolerance(tmp_path):
    spans = [(11, 13), (15, 17), (19, 21)]
    told = [active(time, True) for span in spans for time in every(20, *span)]
    with capturing(pipeline(**{"while": "/active.data:200ms"}), tmp_path / "data") as capture:
        play(capture, in_order([*robot(26, ())[1:], *told]), 0, 26)
    assert [(start, round(end)) for _, _, start, end in windows(tmp_path / "data")] == spans
    assert all(completes(tmp_path / "data"))


def test_a_demonstration_that_ends_while_the_node_is_stopped_leaves_one_episode(tmp_path):
    messages = robot(16, [(3, 10.2)])
    for start, end in ((0, 6), (10, 16)):
        with capturing(pipeline(), tmp_path / "data") as capture:
            play(capture, messages, start, end, latched=["/active"])
    assert completes(tmp_path / "data") == [False]


def test_a_bag_that_begins_with_latched_values_or_is_an_incomplete_incident(tmp_path):
    at_desk(pipeline(), tmp_path / "first", robot(8, [(0.00001, 2), (4, 6)]))
    assert completes(tmp_path / "first") == [False, True]
    at_desk(pipeline(before="9s"), tmp_path / "wide", robot(8, [(4, 6)]))
    config = save(tmp_path / "p.yaml", pipeline())
    thadam_ros.convert(tmp_path / "wide/incidents", tmp_path / "again", config=config)
    assert completes(tmp_path / "wide") == completes(tmp_path / "again") == [False]


@pytest.mark.parametrize("condition", [None, "/active.data"])
def test_a_demonstration_that_two_triggers_keep_is_exported_once(condition, tmp_path, caplog):
    with capturing(pipeline(), tmp_path / "data") as capture:
        doing = {
            2: lambda now: capture.record(True, now),
            6: lambda now: capture.record(False, now),
        }
        play(capture, robot(12, [(3, 5), (7, 8)]), 0, 12, doing)
    table = thadam_ros.lerobot(tmp_path / "data", changed(episodes=condition), tmp_path / "ds")
    assert table["frames"].to_pylist() == pytest.approx([60 if condition else 120, 30], abs=1)
    assert "is taken once" in caplog.text


def test_max_length_cuts_an_episode_off(tmp_path):
    content = pipeline(max_length="2s")
    messages = robot(14, [(1, 7), (8, 9)])
    with capturing(content, tmp_path / "live") as capture:
        play(capture, messages, 0, 14)
    at_desk(content, tmp_path / "desk", messages)
    for root in (tmp_path / "live", tmp_path / "desk"):
        assert windows(root) == [("demo", 1, 1, 3), ("demo", 8, 8, 9)]
        assert completes(root) == [False, True]


@pytest.mark.parametrize("triggers", [None, []])
def test_an_episode_by_hand(triggers, tmp_path):
    messages = robot(12, ())
    root = tmp_path / "data"
    with capturing(pipeline(triggers, after="1s"), root, crash=True) as capture:
        with pytest.raises(thadam_ros.ThadamError, match="no episode was begun"):
            capture.record(False, at(0))
        turns = {2: True, 4: False, 4.5: True, 6: False, 10: True}
        play(
            capture,
            messages,
            0,
            11,
            {s: lambda t, on=on: capture.record(on, t) for s, on in turns.items()},
        )
    with capturing(pipeline(triggers, after="1s"), root) as capture:
        play(capture, messages, 11, 12)
        play(capture, [], 12, 14)
        assert len(incidents(root)) == 3

    after = triggers is None
    assert windows(root)[:2] == [("manual", 2, 2, 4 + after), ("manual", 4.5, 4.5, 6 + after)]
    assert completes(root) == [True, True, False]
    assert_holds_its_window(
        incidents(root)[0], [m for m in messages if after or m.topic != "/front"]
    )


def verdicts(messages):
    said = [(3.5, "true"), (7.9, "false"), (8.1, "maybe"), (11.5, "true")]
    return in_order([*messages, *(message("/ok", STRING, at(s), data=text) for s, text in said)])


def test_an_incident_has_the_tags_of_its_end_and_is_selected_whole_by_them(tmp_path, thadam):
    content = pipeline(after="1s", tags={"site": "lab", "success": {"signal": "/ok.data"}})
    messages = verdicts(robot(15, [(1, 3), (4, 7), (9, 11)]))
    with capturing(content, tmp_path / "live") as capture:
        capture.set_tags({"site": "lab"}, T0)
        play(capture, messages, 0, 15, step=5)
    at_desk(content, tmp_path / "desk", messages)

    for root in (tmp_path / "live", tmp_path / "desk"):
        tags = [{"site": "lab", "success": own} for own in ("true", "false", "true")]
        assert [own["tags"] for own in incidents(root)] == tags
        query = "SELECT epoch(fired) % 100 AS s, tags['site'] AS site FROM incidents ORDER BY 1"
        assert thadam_ros.sql(root, query, tag="success=true")["s"].to_pylist() == [1, 9]
        count = "SELECT count(*) AS n FROM joint_states"
        assert thadam_ros.sql(root / "incidents", count, tag="success=true")["n"][0].as_py() == 600
        thadam_ros.convert(root / "incidents", root / "x", tags={"by": "me"})
        assert (
            thadam_ros.sql(root / "x", count, tag=["success=false", "by=me"])["n"][0].as_py() == 400
        )

        config = changed(task={"tag": "site"})
        thadam_ros.lerobot(root, config, root.parent / "ds", tag="success=true", overwrite=True)
        made = Dataset(root.parent / "ds")
        assert (made.tasks, len(made.episodes)) == (["lab"], 2)
        made.assert_episode(1, messages, frame_times(9.007, 11))


def test_a_second_run_over_a_bag_relabels_its_incidents(tmp_path):
    for site in ("lab", "yard"):
        at_desk(pipeline(tags={"site": site}), tmp_path / "desk", robot())
    assert [own["tags"] for own in incidents(tmp_path / "desk")] == [{"site": "yard"}] * 2


@pytest.mark.parametrize("latched", [(), ("/active",)])
def test_close_episodes_export_once_each(latched, tmp_path):
    """Each one's margins have parts of its neighbours, and commands flow only within them."""
    spans = [(3, 5), (5.5, 7), (7.5, 9)]
    messages = robot(14, spans, action=unless(unless(command, 9, 99), 0, 3))
    for number, margin in enumerate(["0s", "1s"]):
        with capturing(pipeline(before=margin, after=margin), root := tmp_path / margin) as capture:
            play(capture, messages, 0, 14, latched=latched)
        table = thadam_ros.lerobot(root, CONFIG, tmp_path / f"held{number}")
        assert table["left_out"].null_count == len(table) == 3
        assert table["frames"].to_pylist() == pytest.approx([60, 45, 45], abs=1)
        table = thadam_ros.lerobot(
            root / "incidents", changed(episodes=None), tmp_path / f"whole{number}"
        )
        assert table["frames"].to_pylist() == pytest.approx([60, 45, 45], abs=1)


def test_an_export_names_incidents_that_are_incomplete_damaged_or_yet_to_be_written(
    tmp_path, thadam, caplog
):
    messages = robot(20, [(1, 2), (3, 4), (5, 6), (10, 19)])
    root = tmp_path / "data"
    with capturing(pipeline(), root, crash=True) as capture:
        play(capture, messages, 0, 12)
    assert len(thadam_ros.lerobot(root, CONFIG, tmp_path / "a")) == 3
    assert "thadam recover" in caplog.text
    assert thadam("recover", root)[0] == 0
    first, second, *_ = (own["bag"] for own in incidents(root))
    (first / "incident.json").write_text("{")
    (split,) = second.glob("*.mcap")
    split.write_bytes(split.read_bytes()[:-3000])
    table = thadam_ros.lerobot(root / "incidents", CONFIG, tmp_path / "b")
    assert [own and own.split()[-1] for own in table["left_out"].to_pylist()] == ["read", "damaged", None, "complete"]  # fmt: skip


def test_joints_that_are_latched_still_expire(tmp_path):
    messages = robot(12, [(1, 3), (4, 7)], state=unless(joints, 5, 6))
    with capturing(pipeline(), tmp_path / "data") as capture:
        play(capture, messages, 0, 12, latched=["/joint_states"])
    table = thadam_ros.lerobot(tmp_path / "data", CONFIG, tmp_path / "ds")
    assert "position[waist] is silent after" in table["left_out"][1].as_py()
    Dataset(tmp_path / "ds").assert_episode(0, messages, frame_times(1.01, 3))


def test_episodes_of_an_upload(tmp_path, thadam, s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    at_desk(pipeline(), tmp_path / "desk", robot())
    access = {"endpoint": s3.endpoint, "region": "us-east-1"}
    options = [f"--{key}={value}" for key, value in access.items()]
    assert thadam("upload", tmp_path / "desk", s3.url, *options)[0] == 0
    shutil.rmtree(tmp_path / "desk")
    table = thadam_ros.lerobot(s3.url, CONFIG, tmp_path / "ds", **access)
    assert table["frames"].to_pylist() == [60, 90]
    assert table["path"][0].as_py().startswith(f"{s3.url}/incidents/")


def test_tables_give_no_episode_that_the_node_saw_in_part(tmp_path):
    told = [active(t, is_in(t, [(0, 2), (3, 4), (6, 12), (14, 99)])) for t in every(100, 0, 16)]
    messages = in_order([*robot(16, ())[1:], *told])
    content = document([], kind="ros2_live", source={"auto_datasets": True, "with_blobs": True})
    root = tmp_path / "data"
    for start, end in ((0, 7), (10, 16)):
        with capturing(content, root) as capture:
            capture.put(Streams()([own for own in messages if at(start) <= own.time < at(end)]))
    table = thadam_ros.lerobot(root, CONFIG, tmp_path / "ds")
    assert [own is None for own in table["left_out"].to_pylist()] == [
        False,
        True,
        False,
        False,
        False,
    ]
    Dataset(tmp_path / "ds").assert_episode(0, messages, frame_times(3, 4))


def is_in(time, spans):
    return any(at(start) <= time < at(end) for start, end in spans)


@pytest.mark.parametrize(
    ("budget", "kept"), [({}, ["demo", "demo", "bump"]), ({"max_disk": 1}, ["bump"])]
)
def test_episodes_are_deleted_only_under_a_limit_that_was_given(
    budget, kept, tmp_path, monkeypatch
):
    monkeypatch.setattr(expiry, "USUAL_INCIDENT_BYTES", 1)
    bump = {"id": "bump", "when": "/active.data", "before": "0s", "after": "4s", "max_length": "1s"}
    with capturing(
        pipeline([DEMO, bump], sections={"incidents": budget}), tmp_path / "d"
    ) as capture:
        play(capture, robot(12), 0, 12)
        capture.step()
    assert sorted(own["trigger"] for own in incidents(tmp_path / "d")) == sorted(kept)


def test_margins_that_equal_those_of_other_triggers_are_stored():
    stored = parse(pipeline(before="30s", after="10s")).stored()
    (trigger,) = Pipeline.restore(stored).options.triggers
    assert (trigger.before, trigger.after) == (30 * SECOND, 10 * SECOND)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"when": "/a.data"}, "give one of them"),
        ({"cooldown": "1s"}, "takes no cooldown"),
        ({"id": "manual"}, "another id"),
        ({"while": "/a.data + 1"}, "no condition"),
    ],
)
def test_mistakes(keys, why):
    assert why in str(mistakes(pipeline(**keys)))
