"""Where a recording's time starts again, leaps ahead or strays, and where it only seems to."""

import json
import re
import shutil
from datetime import timedelta

import numpy as np
import pytest
from pytest import approx

import thadam_ros
from support import SECOND, T0
from support.bags import message, pose, write_mcap
from support.capture import capturing, live
from support.flows import BASE, A, B, at, columns, exported, flow, in_order, mount, seconds
from support.incidents import Streams
from support.pipelines import dataset, fields

TOPICS = ("/a", "/b", "/tf")


def robot(first, end, **options):
    return in_order(*(flow(topic, seconds(first, end), **options) for topic in TOPICS))


def simulated(second):
    return at(second % 12 + 1, 0)


RESTARTED = {
    "log time": robot(0, 12, origin=SECOND) + robot(0, 12, origin=SECOND, plus=12),
    "stamps": robot(0, 24, stamp=simulated),
    "a step back": robot(0, 12) + robot(12, 24, origin=at(-7)),
    "a step far back": robot(0, 12) + robot(12, 24, origin=at(-9000)),
}


def steps(source):
    return [own.message for own in thadam_ros.check(source) if own.code == "clock_step"]


@pytest.mark.parametrize("how", RESTARTED)
def test_runs_are_kept_apart_in_every_answer(how, recorded, thadam):
    source = recorded(RESTARTED[how])
    runs = [1] * 120 + [2] * 120
    for other in (B, BASE):
        found = exported(source, A, other, "v=/a.pose.position.x.@delta")
        assert found["a"] == found["b"] == approx(seconds(0, 24))
        assert (found["_run"], found["t"]) == (runs, approx(seconds(0, 24)))
        assert [row for row, change in enumerate(found["v"]) if change is None] == [0, 120]
    wide = columns(thadam_ros.align(source, "a", "b"))
    assert (wide["_run"], wide["b.pose.position.x"]) == (runs, found["a"])
    poses = columns(thadam_ros.lookup_transform(source, "odom", "base"))
    assert (poses["_run"], poses["translation.x"]) == (runs, found["a"])
    assert columns(thadam_ros.sql(source, "SELECT _run FROM a ORDER BY _position"))["_run"] == runs
    assert exported(source, A, run=2)["a"] == found["a"][120:]
    assert exported(source, A, last="2950ms")["a"] == found["a"][-30:]
    (finding,) = thadam_ros.check(source)
    restart = RESTARTED[how][360].time
    assert (finding.code, finding.start, finding.spans) == (
        "clock_step",
        restart,
        ((restart,) * 2,),
    )

    (listed,) = (own := json.loads(thadam("inspect", source, "--json")[1])).get("bags") or own[
        "recordings"
    ]
    assert [(run["run"], run["offset"]) for run in listed["runs"]] == [(1, 0), (2, 12 * SECOND)]
    assert "what went back" in thadam("inspect", source)[1]
    status, _, errors = thadam("export", source, A, "--run", 3)
    assert (status, "runs 1 to 2" in errors) == (2, True)


@pytest.mark.parametrize("how", RESTARTED)
def test_a_node_records_the_same_runs(how, tmp_path):
    tables = [dataset(fields(pose__position__x="f64"), f"/{id}", id, "ros2") for id in "ab"]
    with capturing(live(tables), tmp_path / "data") as capture:
        capture.put(Streams()(RESTARTED[how]))
    found = exported(tmp_path / "data", A, B)
    assert found["a"] == found["b"] == approx(seconds(0, 24))
    assert found["_run"] == [1] * 120 + [2] * 120


def test_the_clock_topic_alone_shows_a_reset(recorded):
    ticks = [
        message("/clock", "rosgraph_msgs/msg/Clock", at(own), clock=simulated(own))
        for own in seconds(0, 24)
    ]
    source = recorded(in_order(ticks, flow("/a", seconds(0, 24)), flow("/b", [3])))
    found = exported(source, A, B)
    assert (found["_run"][119:121], found["b"][119:121]) == ([1, 2], [3, None])


def test_a_static_transform_outlasts_a_reset(recorded):
    source = recorded([mount(SECOND, 0.5), *RESTARTED["log time"]])
    poses = columns(thadam_ros.lookup_transform(source, "odom", "camera"))
    assert poses["translation.x"] == approx(seconds(0.5, 24.5))


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 2, 1), "by topic"], ids=str)
def test_a_file_that_is_out_of_order_is_one_run(order, recorded):
    if order == "by topic":
        messages = sorted(robot(0, 24), key=lambda own: own.topic)
    else:
        messages = [own for part in order for own in robot(8 * part, 8 * part + 8)]
    source = recorded(messages)
    found = exported(source, A, B, "v=/a.pose.position.x.@derivative")
    assert list(found) == ["t", "a", "b", "v"]
    assert found["t"] == found["a"] == found["b"] == approx(seconds(0, 24))
    assert (found["v"][1:], thadam_ros.check(source)) == (approx([1] * 239), [])


def test_one_topic_whose_stamps_step_back_is_one_run(recorded):
    late = flow("/b", seconds(0, 24), stamp=lambda second: at(second - 5 * (second >= 12)))
    source = recorded(in_order(flow("/a", seconds(0, 24)), late, flow("/c", seconds(0, 24))))
    found = exported(source, A, B)
    assert ("_run" in found, found["b"], steps(source)) == (False, found["a"], [])


@pytest.mark.parametrize(("before", "size"), [(T0, 700), (T0, 10**6), (40 * SECOND, T0 // SECOND)])
def test_a_step_forward_is_no_silence(before, size, recorded):
    source = recorded(robot(0, 12, origin=before) + robot(12, 24, origin=at(size, before)))
    found = exported(source, A, BASE, "v=/a.pose.position.x.@derivative")
    assert found["t"] == found["a"] == found["b"] == approx(seconds(0, 24))
    assert found["v"][1:] == approx([1] * 239)
    assert exported(source, A, last="14950ms")["a"] == approx(seconds(9, 24))
    assert exported(source, A, B, rate=2)["b"] == approx(seconds(0, 24, 2))
    (finding,) = thadam_ros.check(source)
    assert (finding.code, "leaps ahead" in finding.message) == ("clock_step", True)


def of_rates(rates, moments):
    """Topics of these rates, each with its own phase. `moments` turns each one's seconds into those kept."""
    ticks = ([own + 0.37 / rate for own in seconds(0, 110, rate)] for rate in rates)
    return in_order(
        *(flow(f"/{name}", moments(own)) for name, own in zip("abcd", ticks, strict=False))
    )


@pytest.mark.parametrize("rates", [(10,), (10, 10, 10), (50, 10), (50, 10, 5, 1)], ids=str)
@pytest.mark.parametrize("length", [20, 90.25, 93.61])
def test_a_recorder_that_is_paused_makes_no_step(rates, length, recorded):
    source = recorded(of_rates(rates, lambda own: [t for t in own if not 8 < t < 8 + length]))
    found = exported(source, A)
    assert (np.ptp(np.subtract(found["t"], found["a"])), steps(source)) == (approx(0, abs=1e-6), [])


def test_a_recorder_that_stands_still_and_then_empties_its_queues_makes_no_step(recorded):
    queued = [own._replace(time=at(32)) for own in robot(12, 12.5)]
    assert steps(recorded(robot(0, 12) + queued + robot(32, 40))) == []


def test_a_recorder_that_is_set_forward_alone_makes_a_step_of_any_size(recorded):
    source = recorded(robot(0, 12) + robot(12, 24, origin=at(8), ahead=-8))
    found = exported(source, A, B)
    assert (found["t"], found["b"], len(steps(source))) == (approx(seconds(0, 24)), found["a"], 1)


def test_many_topics_in_rhythm_show_a_step_of_a_minute(recorded, tmp_path):
    source = recorded(
        of_rates((50, 10, 5, 1), lambda own: [t + 61.3 * (t > 8) for t in own if t < 20])
    )
    if source.is_dir():
        shutil.rmtree(source / "state")
    assert (exported(source, A)["t"][-1], len(steps(source))) == (approx(19.98), 1)


def test_a_step_of_one_computer_moves_neither_t_nor_a_grid(recorded):
    set_forward = flow("/a", seconds(0, 20), stamp=lambda second: at(second + 30 * (second > 10)))
    source = recorded(in_order(set_forward, flow("/b", seconds(0, 20))))
    found = exported(source, A, B, "v=/a.pose.position.x.@derivative")
    assert found["t"] == found["b"] == approx(seconds(0, 20))
    assert [own for own in found["v"] if own is not None] == approx([1] * 198)
    assert exported(source, A, rate=10)["a"] == found["a"]


@pytest.mark.parametrize("lengths", [[2] * 6, [10, 1.3, 10], [0.6, 10]], ids=str)
@pytest.mark.parametrize("phase", [0.05, 0.45, 0.85])
def test_short_runs_are_kept_apart(lengths, phase, recorded):
    messages = []
    for run, length in enumerate(lengths):
        first = 20 if length < 1 else 0
        options = {"origin": SECOND, "plus": 100 * run}
        slow = [
            own + phase for own in seconds(first, first + length, 1) if own + phase < first + length
        ]
        messages += in_order(
            flow("/a", seconds(first, first + length, 20), **options), flow("/b", slow, **options)
        )
    messages += flow("/a", seconds(10, 25, 20), **options) if lengths[0] < 1 else []
    found = exported(recorded(messages), A, B)
    assert found["_run"] == [1 + a // 100 for a in found["a"]]
    assert all(
        b is None or -1e-9 <= a - b <= 1.5 or a > 110
        for a, b in zip(found["a"], found["b"], strict=True)
    )


@pytest.mark.parametrize("place", [0, 50, 720])
@pytest.mark.parametrize("wrong", [0, at(-(10**7)), at(10**8)])
def test_stray_times_move_neither_the_ends_nor_t_nor_a_grid(place, wrong, recorded):
    messages = robot(0, 24)
    messages[place:place] = [pose(wrong, topic="/c", stamp=wrong)] * 2
    source = recorded(messages)
    assert exported(source, A, start="20s")["t"] == approx(seconds(20, 24))
    assert exported(source, A, last=timedelta(seconds=0.95))["a"] == approx(seconds(23, 24))
    assert exported(source, A, rate=1)["t"] == list(range(24))
    query = 'SELECT (epoch_ns("end") - epoch_ns(start)) // 1000000 AS length FROM recordings'
    assert columns(thadam_ros.sql(source, query))["length"] == [23_900]


def test_messages_from_before_the_first_clock_do_not_begin_the_recording(recorded):
    early = [pose(0, -1.0, topic="/a", stamp=0)] * 30
    source = recorded(early + robot(0, 12, origin=500 * SECOND))
    assert exported(source, A, start="2s")["t"] == approx(seconds(2, 12))
    assert exported(source, A, rate=1)["a"] == list(range(12))


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [("10", "write 10s"), ("2.5", "write 2.5s"), ("1780000005", "write 1780000005.0")],
)
@pytest.mark.parametrize("option", ["--start", "--end"])
def test_a_number_that_is_no_log_time_is_refused(option, typed, remedy, recorded, thadam):
    status, _, errors = thadam("export", recorded(robot(0, 12)), A, option, typed)
    assert (status, remedy in errors) == (2, True)


def test_a_number_that_is_a_log_time_is_taken(recorded):
    assert exported(recorded(robot(0, 12)), A, start=at(11))["a"][0] == 11
    assert exported(recorded(robot(0, 12, origin=0)), A, start=11.0)["a"][0] == 11


@pytest.mark.parametrize("start", ["5s", at(5)])
def test_convert_begins_with_the_last_latched_messages(start, tmp_path, thadam):
    mounts = [mount(at(0), 9.0), mount(at(1), 0.5), mount(at(2), 3.0, "lidar"), mount(at(9), 1.0)]
    bag = write_mcap(tmp_path / "a.mcap", in_order(mounts, robot(0, 12)))
    thadam_ros.convert(bag, tmp_path / "out", start=start)
    for frame in ("camera", "lidar"):
        part, whole = (
            columns(thadam_ros.lookup_transform(own, "odom", frame))["translation.x"]
            for own in (tmp_path / "out", bag)
        )
        assert part == whole[50:]
    assert thadam("convert", bag, "-o", tmp_path / "bare", "--start", 5)[0] == 2


def test_a_report_shows_the_runs_end_to_end(recorded, thadam, tmp_path):
    thadam("report", recorded(RESTARTED["log time"]), "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "its 2 runs are shown end to end" in page
    assert re.search(r'"spans":\[\[12\.0,', page)
