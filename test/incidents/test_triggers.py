"""Triggers, on bags and behind the WAL, against a plain model of their rules."""

import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rosbags.rosbag2 import Reader

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, db3, message, pose, static, write_mcap
from support.capture import STREAM, capturing, wal_payloads
from support.incidents import Streams, at_desk, incidents, messages_in, windows
from support.pipelines import dataset, document, fields, mistakes, parse, save
from thadam_ros.capture.recovery import recover
from thadam_ros.cli.main import main
from thadam_ros.wal.received import Received

BOOL = "std_msgs/msg/Bool"
IMAGE = "sensor_msgs/msg/CompressedImage"
ESTOP = {
    "id": "estop",
    "when": {"signal": "/estop.data", "eq": True},
    "before": "3s",
    "after": "2s",
}
POSES = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")


def pipeline(*triggers, **sections):
    return document(POSES, kind="ros2_live", triggers=list(triggers), **sections)


def at(seconds):
    return T0 + round(seconds * SECOND)


def robot(presses=(20,), seconds=40):
    """A pose and a picture twice a second, two static transforms, and an e-stop each second."""
    messages = [static(at(0), frame) for frame in "ab"]
    for half in range(2 * seconds):
        time = at(half / 2)
        messages += [pose(time, half), message("/camera", IMAGE, time + 1, data=[half % 256] * 900)]
        if half % 2 == 0:
            messages.append(message("/estop", BOOL, time, data=half // 2 in presses))
    return sorted(messages, key=lambda own: own.time)


def expected(messages, start, end, topics):
    latched = [(m.topic, at(start), m.data) for m in messages if m.topic == "/tf_static"]
    inside = [m for m in messages if at(start) <= m.time <= at(end) and m.topic in topics]
    return latched + [(m.topic, m.time, m.data) for m in inside]


def capture_all(content, root, messages, crash=False, size=7):
    streams = Streams(latched=["/tf_static"], ring=["/camera", "/tf_static"])
    with capturing(content, root, crash) as capture:
        for first in range(0, len(messages), size):
            capture.put(streams(messages[first : first + size]))
            capture.step()
    return capture


WITH_CAMERA = pipeline(ESTOP | {"topics": ["#", "/camera"]}, wal={"segment_bytes": 2000})


@pytest.mark.parametrize("source", ["mcap", "db3", "live"])
def test_an_incident_has_its_window_its_camera_and_the_latched_messages(source, tmp_path, thadam):
    messages = robot()
    root = tmp_path / "data"
    if source == "live":
        capture_all(WITH_CAMERA, root, messages)
        assert len(list(root.glob("state/ring/*.mcap"))) < 45  # Its first 40 have been trimmed.
    else:
        bag = (write_mcap if source == "mcap" else db3)(tmp_path / f"a.{source}", messages)
        for _ in range(2):
            config = save(tmp_path / "p.yaml", WITH_CAMERA)
            assert thadam("run", config, "--bag", bag, "--data-dir", root)[0] == 0
    (incident,) = incidents(root)
    assert incident["bag"].name == "20260528T202700.000Z_estop"
    assert messages_in(incident["bag"]) == expected(
        messages, 17, 22, {"/pose", "/camera", "/estop"}
    )
    with Reader(incident["bag"]) as reader:
        assert {c.topic: c.msgcount for c in reader.connections}["/camera"] == 10
    assert thadam_ros.read_bag(incident["bag"])["/pose"].num_rows == 11
    query = "SELECT trigger, epoch_ns(fired) AS fired, path, complete FROM thadam.incidents"
    row = {"trigger": "estop", "fired": at(20), "path": str(incident["bag"]), "complete": True}
    assert thadam_ros.sql(root, query).to_pylist() == [row]
    assert thadam_ros.sql(root, "SELECT count(*) AS n FROM d").to_pylist() == [{"n": 80}]


def model(values, hold, cooldown, before, after, max_length):
    """One value a second. Every setting is in seconds."""
    found = []
    last = None
    for turn in range(len(values)):
        is_edge = values[turn] and (turn == 0 or not values[turn - 1])
        fired = turn + hold
        if not is_edge or fired > len(values) - 1 or not all(values[turn : int(fired) + 1]):
            continue
        if last is not None and fired - last < cooldown:
            continue
        last = fired
        if found and fired - before <= found[-1][3] and fired + after - found[-1][2] <= max_length:
            found[-1] = (*found[-1][:3], fired + after)
        else:
            found.append(("t", fired, fired - before, fired + after))
    return found


@settings(max_examples=25)
@given(
    st.lists(st.booleans(), min_size=1, max_size=30),
    st.fixed_dictionaries(
        {
            "hold": st.sampled_from([0, 0, 0.5, 1.5]),
            "cooldown": st.sampled_from([0, 0, 3, 5]),
            "before": st.sampled_from([0, 1, 4]),
            "after": st.sampled_from([0, 1, 3]),
            "max_length": st.sampled_from([2, 9, 300]),
        }
    ),
    st.integers(1, 9),
    st.integers(0, 30),
)
def test_windows_equal_the_models_in_a_bag_and_live_through_a_crash(
    values, seconds, size, crash_at
):
    trigger = {"id": "t", "when": ESTOP["when"]} | {key: f"{own}s" for key, own in seconds.items()}
    messages = [message("/estop", BOOL, at(i), data=value) for i, value in enumerate(values)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = save(folder / "p.yaml", pipeline(trigger))
        thadam_ros.convert(write_mcap(folder / "a.mcap", messages), folder / "desk", config=config)
        capture_all(pipeline(trigger), folder / "live", messages[:crash_at], True, size)
        capture_all(pipeline(trigger), folder / "live", messages[crash_at:], False, size)
        assert windows(folder / "desk") == windows(folder / "live") == model(values, **seconds)
        pairs = zip(incidents(folder / "desk"), incidents(folder / "live"), strict=True)
        assert all(messages_in(desk["bag"]) == messages_in(live["bag"]) for desk, live in pairs)


def test_a_crash_inside_after_gives_the_incident_once_and_says_that_it_is_short(tmp_path):
    messages = [own for own in robot() if own.time <= at(21)]
    capture_all(WITH_CAMERA, root := tmp_path / "data", messages, crash=True)
    assert not incidents(root)
    for _ in range(2):
        assert recover(root).exit_status() == 0
    (incident,) = incidents(root)
    assert messages_in(incident["bag"]) == expected(
        messages, 17, 22, {"/pose", "/camera", "/estop"}
    )
    assert not incident["complete"]


@pytest.mark.parametrize(
    "small", [{"incidents": {"ring_max_disk": 8000}}, {"wal": {"max_disk": 6000}}], ids=str
)
def test_a_log_that_cannot_hold_the_window_costs_no_row_and_is_owned_up_to(small, tmp_path):
    content = pipeline(ESTOP | {"topics": ["#", "/camera"], "before": "15s"}, **small)
    capture_all(content, root := tmp_path / "data", robot(), size=3)
    assert [incident["complete"] for incident in incidents(root)] == [False]
    assert thadam_ros.open_dataset(root, "d").count_rows() == 80
    if "incidents" in small:
        assert len(list(root.glob("parquet/d/*/*"))) == 1


def two_runs():
    """A simulator that is restarted 1 s after a press. The second run's x counts from 100."""
    first = [own for own in robot(presses=[8]) if own.time <= at(9)]
    second = [pose(at(i), 100 + i) for i in range(20)] + [message("/estop", BOOL, at(1))]
    second.append(message("/estop", BOOL, at(8), data=True))
    return first + sorted(second, key=lambda own: own.time)


@pytest.mark.parametrize("run", [at_desk, capture_all])
def test_a_clock_that_goes_back_ends_the_window_and_mixes_no_runs(run, tmp_path):
    run(pipeline(ESTOP), root := tmp_path / "data", two_runs())
    found = {
        own["complete"]: thadam_ros.read_bag(own["bag"])["/pose"]["pose.position.x"].to_pylist()
        for own in incidents(root)
    }
    assert found == {False: list(range(10, 19)), True: list(range(105, 111))}


@pytest.mark.parametrize("run", [at_desk, capture_all])
def test_a_tag_selects_no_row_of_an_earlier_run(run, tmp_path):
    content = pipeline()
    content["pipeline"] |= {"tags": {"pressed": {"signal": "/estop.data"}}}
    messages = [message("/estop", BOOL, at(0)), *(pose(at(i)) for i in range(9))]
    messages += [pose(at(1)), message("/estop", BOOL, at(2), data=True), pose(at(3), 7.0)]
    run(content, root := tmp_path / "data", messages)
    rows = thadam_ros.sql(root, "SELECT * FROM d", tag="pressed=true").to_pylist()
    assert [(row["_run"], row["pose.position.x"]) for row in rows] == [(2, 7)]


@pytest.mark.parametrize("wrong", [0, at(17.9), at(900)])
def test_one_message_with_a_wrong_time_is_no_new_run(wrong, tmp_path):
    messages = robot()
    messages.insert(messages.index(pose(at(21), 42)), pose(wrong))
    at_desk(WITH_CAMERA, root := tmp_path / "data", messages)
    (incident,) = incidents(root)
    wanted = expected(messages, 17, 22, {"/pose", "/camera", "/estop"})
    assert (incident["complete"], sorted(messages_in(incident["bag"]))) == (True, sorted(wanted))


def test_a_run_begins_with_its_first_message_though_that_topic_is_new(tmp_path):
    first = [pose(at(i)) for i in range(20)]
    second = [message("/estop", BOOL, at(0), data=True), *(pose(at(i), 1.0) for i in range(9))]
    at_desk(pipeline(ESTOP | {"before": "0s"}), root := tmp_path / "data", first + second)
    (incident,) = incidents(root)
    found = thadam_ros.read_bag(incident["bag"])["/pose"]["pose.position.x"].to_pylist()
    assert (incident["complete"], found) == (True, [1, 1, 1])


def test_no_incident_is_complete_where_runs_cannot_be_told_from_disorder(tmp_path):
    at_desk(pipeline(ESTOP), tmp_path / "data", sorted(two_runs(), key=lambda own: own.topic))
    assert {own["complete"] for own in incidents(tmp_path / "data")} == {False}


@pytest.mark.parametrize("odd", [{"error": "timeout"}, "n/a"], ids=str)
def test_odd_json_values_do_not_stop_a_trigger(odd, tmp_path):
    trigger = {"id": "t", "when": {"signal": "/t.v", "gt": 5}, "before": "0s", "after": "0s"}
    with capturing(pipeline(trigger), tmp_path / "data") as capture:
        for second, value in enumerate([1, 9, 1, *[odd] * 6, 1, 9]):
            capture.put(Received.of(STREAM, [json.dumps({"v": value}).encode()], [at(second)]))
            capture.step()
    assert [fired for _, fired, *_ in windows(tmp_path / "data")] == [1, 10]


def test_a_bag_whose_times_are_shuffled_gets_its_tables_and_no_incident(tmp_path, thadam):
    early, late = pose(at(0)), pose(at(9))
    bag = write_mcap(tmp_path / "a.mcap", [late, late, early, early] * 10_001)
    config = save(tmp_path / "p.yaml", pipeline(ESTOP))
    status, _, errors = thadam("run", config, "--bag", bag, "--data-dir", tmp_path / "out")
    assert (status, "go back all the time" in errors) == (3, True)
    assert thadam_ros.open_dataset(tmp_path / "out", "d").count_rows() == 40_004


def test_a_bag_that_is_stored_topic_by_topic_is_one_run(tmp_path):
    messages = sorted(robot(), key=lambda own: own.topic)
    at_desk(WITH_CAMERA, root := tmp_path / "data", messages)
    (incident,) = incidents(root)
    wanted = expected(messages, 17, 22, {"/pose", "/camera", "/estop"})
    assert (incident["complete"], sorted(messages_in(incident["bag"]))) == (True, sorted(wanted))


@pytest.mark.parametrize("run", [at_desk, capture_all])
def test_static_transforms_from_an_earlier_run_of_the_clock_are_in_an_incident(run, tmp_path):
    mount = static(at(19), "lidar")
    first = [mount, *(pose(at(i)) for i in range(19, 40))]
    second = [own for own in robot() if own.topic != "/tf_static"]
    run(WITH_CAMERA, root := tmp_path / "data", first + second)
    (incident,) = incidents(root)
    assert messages_in(incident["bag"])[0] == ("/tf_static", at(17), mount.data)
    assert incident["complete"]


@pytest.mark.parametrize("run", [at_desk, partial(capture_all, size=500)])
def test_a_static_transform_that_is_repeated_pushes_no_other_out(run, tmp_path):
    first, repeated, *others = sorted(robot(), key=lambda own: own.topic != "/tf_static")
    run(WITH_CAMERA, root := tmp_path / "data", [first, *[repeated] * 40, *others])
    found = [data for topic, _, data in messages_in(incidents(root)[0]["bag"]) if "tf" in topic]
    assert found == [first.data, repeated.data]


@pytest.mark.parametrize("run", [at_desk, capture_all, partial(capture_all, size=500)])
def test_a_static_transform_that_is_stamped_anew_pushes_no_other_out(run, tmp_path):
    a, b, *others = robot()
    again = [static(at(0) + number, "b") for number in range(1, 41)]
    messages = sorted([a, b, *again, *others], key=lambda own: own.time)
    run(WITH_CAMERA, root := tmp_path / "data", messages)
    found = [data for topic, _, data in messages_in(incidents(root)[0]["bag"]) if "tf" in topic]
    assert found == [own.data for own in (a, *again[-32:])]


def test_a_signal_is_followed_in_order_across_the_channels_of_its_topic(tmp_path):
    values = [False, True, False, False, True, True, False, True]
    kinds = [BOOL, "other_msgs/msg/Bool"]
    messages = [
        message("/estop", BOOL, at(10 * i), data=value)._replace(type=kinds[i % 2])
        for i, value in enumerate(values)
    ]
    schemas = {kinds[1]: ("ros2msg", "bool data")}
    at_desk(pipeline(ESTOP), tmp_path / "data", messages, schemas=schemas)
    assert [fired for _, fired, *_ in windows(tmp_path / "data")] == [10, 40, 70]


def test_a_type_that_lacks_the_signal_is_named_and_stops_no_other(tmp_path, thadam):
    messages = [pose(at(0), topic="/estop"), message("/estop", BOOL, at(9), data=True)]
    config = save(tmp_path / "p.yaml", pipeline(ESTOP))
    bag = write_mcap(tmp_path / "a.mcap", messages)
    status, _, errors = thadam("run", config, "--bag", bag, "--data-dir", tmp_path / "out")
    assert (status, "PoseStamped, has no data" in errors) == (3, True)
    assert windows(tmp_path / "out") == [("estop", 9, 6, 11)]


def test_silence_fires_in_a_bag_once_for_each_stop_and_not_before_the_first_message(tmp_path):
    scans = [message("/scan", STRING, at(i)) for i in (10, 11, 12, 20, 21)]
    bag = write_mcap(tmp_path / "a.mcap", sorted(robot() + scans, key=lambda own: own.time))
    trigger = {"id": "lost", "when": {"topic": "/scan", "silent_for": "2s"}}
    config = save(tmp_path / "p.yaml", pipeline(trigger | {"before": "1s", "after": "1s"}))
    thadam_ros.convert(bag, tmp_path / "out", config=config)
    assert windows(tmp_path / "out") == [("lost", 14, 13, 15), ("lost", 23, 22, 24)]


def test_trying_another_trigger_adds_incidents_and_overwrite_drops_the_old(tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", robot())
    out = tmp_path / "out"
    moved = {"id": "far", "when": {"signal": "/pose.pose.position.@norm", "gt": 59}}
    for triggers, flags, ids in (
        ([ESTOP], [], ["estop"]),
        ([moved], [], ["estop", "far"]),
        ([moved], ["--overwrite"], ["far"]),
    ):
        config = save(tmp_path / "p.yaml", pipeline(*triggers))
        assert thadam("run", config, "--bag", bag, "--data-dir", out, *flags)[0] == 0
        assert [incident["trigger"] for incident in incidents(out)] == ids
    assert [(own["fired"], own["complete"]) for own in incidents(out)] == [(at(30), False)]
    assert main(["remove", str(out), "a", "--yes"]) == 0
    assert not incidents(out)


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ({"signal": "/estop.date", "eq": True}, "did you mean 'data'"),
        ({"signal": "/estop.data", "eq": "yes"}, "write true or false"),
        ({"signal": "/pose.pose.position", "gt": 1}, "add one of x, y, z"),
    ],
)
def test_a_trigger_that_cannot_be_followed_says_so(when, words, tmp_path, thadam):
    content = pipeline({"id": "t", "when": when})
    arguments = (
        save(tmp_path / "p.yaml", content),
        "--bag",
        write_mcap(tmp_path / "a.mcap", robot()),
    )
    status, _, errors = thadam("run", *arguments, "--data-dir", tmp_path / "out")
    assert (status, words in errors) == (3, True)
    tables = capture_all(content, tmp_path / "data", robot()).health.conditions()[1]
    assert (tables.level, words in tables.message) == (2, True)
    assert thadam_ros.open_dataset(tmp_path / "data", "d").count_rows() == 80


@pytest.mark.parametrize(
    ("trigger", "words"),
    [
        ({"id": "t"}, "add when"),
        ({"id": "t", "when": {"signal": "/a.b"}}, "give a signal and one test"),
        ({"id": "t", "when": {"signal": "/a.b", "gt": 1, "lt": 2}}, "give a signal and one test"),
        ({"id": "t", "when": {"topic": "/a"}}, "a topic and silent_for"),
        ({"id": "t", "when": {"signal": "tf[a,b].translation.x", "gt": 1}}, "cannot look TF up"),
        ({"id": "t", "when": {"signal": "/+/a.b", "gt": 1}}, "not one topic's name"),
        ({"id": "t", "when": {"signal": "/a.b", "eq": [1]}}, "must be one value"),
    ],
)
def test_mistakes_in_a_trigger_are_named(trigger, words):
    assert words in mistakes(pipeline(trigger))


def test_past_max_disk_the_oldest_go_and_never_the_newest(tmp_path, caplog):
    content = pipeline(ESTOP, incidents={"max_disk": 1})
    capture_all(content, root := tmp_path / "data", robot(presses=(5, 15, 25)))
    assert windows(root) == [("estop", 25, 22, 27)]
    assert caplog.text.count("incidents are at their max_disk") == 2


def test_a_rebuilt_catalog_knows_the_incidents(tmp_path, thadam):
    capture_all(pipeline(ESTOP), root := tmp_path / "data", robot())
    (root / "state/catalog.sqlite").unlink()
    shutil.rmtree(root / "wal")
    assert thadam("recover", root)[0] == 3
    assert thadam("upload", root, f"file://{tmp_path}/copy")[0] == 0
    assert windows(tmp_path / "copy") == [("estop", 20, 17, 22)]


def sent_at(messages):
    """As a drain gives them, with the times at which they were published."""
    received = Streams(latched=["/estop"])(messages)
    return replace(received, publish_time=[T0 - 9 + i for i in range(len(messages))])


def test_latched_history_that_is_heard_again_fires_nothing(tmp_path):
    for start in (10, 50):
        history = [message("/estop", BOOL, at(start + i), data=not i) for i in range(2)]
        with capturing(pipeline(ESTOP), tmp_path / "data") as capture:
            capture.put(sent_at(history))
    assert windows(tmp_path / "data") == [("estop", 10, 7, 12)]


def test_equal_messages_on_two_latched_topics_are_no_repeats(tmp_path):
    other = ESTOP | {"id": "bumper", "when": {"signal": "/bumper.data", "eq": True}}
    topics = ["/bumper", "/estop"]
    received = Streams(latched=topics)([message(t, BOOL, at(10), data=True) for t in topics])
    with capturing(pipeline(ESTOP, other), tmp_path / "data") as capture:
        capture.put(replace(received, publish_time=[T0, T0]))
    assert windows(tmp_path / "data") == [("bumper", 10, 7, 12), ("estop", 10, 7, 12)]


def test_a_hold_does_not_run_on_while_the_node_is_down(tmp_path):
    content = pipeline(ESTOP | {"hold": "8s"})
    capture_all(content, tmp_path / "data", [message("/estop", BOOL, at(0), data=True)])
    capture_all(content, tmp_path / "data", [pose(at(60)), pose(at(80))])
    assert not incidents(tmp_path / "data")


@pytest.mark.parametrize("mishap", [None, "reload", "wildcard", "pause", "loss"])
def test_what_the_node_knows_it_has_missed_makes_an_incident_incomplete(mishap, tmp_path):
    streams = Streams()
    with capturing(pipeline(ESTOP), tmp_path / "data") as capture:
        for own in (own for own in robot() if own.topic in ("/pose", "/estop")):
            is_now = own.time == at(18.5)
            capture.put(replace(streams([own]), after_gap=[is_now and mishap == "loss"]))
            if is_now and mishap == "reload":
                capture.reload(parse(pipeline(ESTOP | {"topics": ["#", "/camera"]})))
            elif is_now and mishap == "wildcard":
                wheels = dataset(fields(data="bool"), "/wheels/+", id="w", decode="ros2")
                capture.reload(parse(pipeline(ESTOP) | {"datasets": [POSES, wheels]}))
            elif is_now and mishap == "pause":
                capture.pause(own.time)
                capture.resume(own.time + 1)
    assert [incident["complete"] for incident in incidents(tmp_path / "data")] == [not mishap]


def test_latched_messages_outlast_their_files_and_a_crash(tmp_path):
    messages = [own for own in robot() if own.time <= at(21) and own.topic != "/camera"]
    root = tmp_path / "data"
    with capturing(pipeline(ESTOP, wal={"max_disk": 6000}), root, crash=True) as capture:
        streams = Streams(latched=["/tf_static"])
        for own in messages:
            capture.put(streams([own]))
            capture.step()
    assert not list(wal_payloads(root, "/tf_static"))
    recover(root)
    assert messages_in(incidents(root)[0]["bag"])[:2] == expected(messages, 17, 22, ())
