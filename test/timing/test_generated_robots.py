"""Default answers on robots whose values say when they were true."""

import random
from bisect import bisect
from datetime import timedelta

import pytest

import thadam_ros
from support.bags import db3, write_mcap
from support.pipelines import plain
from support.robots import LATENCY, Robot

SLACK = 0.03 + LATENCY + 0.01
"""The least offset between two computers, the latency, and how well that can be told."""
PLACES = ["a=/a.pose.position", "b=/b.pose.position", "c=/c.pose.position"]
PLACES += ["tf=tf[odom,base].translation"]


def source_of(robot, seed, folder):
    """A bag in either storage, or a data folder."""
    if seed % 5 == 4:
        return db3(folder / "a.db3", robot.messages, distro="jazzy")
    bag = write_mcap(folder / "a.mcap", robot.messages, chunk_size=2**14)
    if seed % 2:
        thadam_ros.convert(bag, folder / "out")
    return folder / "out" if seed % 2 else bag


def neighbours(topic, run, second):
    """How long before and after a moment the topic's nearest messages of that run were true."""
    place = bisect(topic.sent, (run, second))
    before, after = (topic.sent[max(own, 0) : own + 1] for own in (place - 1, place))
    return [abs(own[0][1] - second) if own and own[0][0] == run else 1e9 for own in (before, after)]


def assert_right(robot, row, method):
    run, second = row["a.y"], row["a.x"]
    assert row.get("_run", 1) == run
    assert row["t"] == pytest.approx(second, abs=0.35) or robot.speed != 1
    for name in ("b", "c", "tf"):
        topic = robot.topics[f"/{name}"]
        value = row[f"{name}.x"]
        holds = max(5 * topic.interval, 0.2 / min(robot.speed, 1))
        if value is None:
            around = [neighbours(topic, run, second + own) for own in (-SLACK, SLACK)]
            is_alive = max(map(max, around)) <= 1.5 * topic.interval
            assert not is_alive or abs(second - robot.leap[0]) < 2 * SLACK, (name, "is alive", row)
            continue
        # No clock shows the run of a message with no stamp that is sent between two runs' stamps.
        is_untold = robot.kind == "simulated" and topic.offset is None
        is_untold &= min(abs(value - end) for end in robot.ends) < 0.1
        assert row[f"{name}.y"] == pytest.approx(run) or is_untold, (name, row)
        if name == "tf" or method == "linear":
            assert value == pytest.approx(second, abs=SLACK), (name, row)
            longest = 10 / robot.speed if name == "tf" else 2 * holds
            shortest = min(sum(neighbours(topic, run, second + own)) for own in (-SLACK, 0, SLACK))
            assert shortest <= longest + SLACK, (name, "is in a hole", row)
        else:
            ahead = SLACK + holds * (method == "nearest")
            assert -ahead <= second - value <= holds + SLACK, (name, row)


def test_no_value_is_from_another_run_or_from_too_far_away(sweep, tmp_path):
    for seed in sweep(range(90), 12):
        robot = Robot(seed)
        source = source_of(robot, seed, tmp_path / str(seed))
        for method in ("previous", "nearest", "linear"):
            print("seed", seed, method)
            rows = plain(thadam_ros.export(source, PLACES, method=method))
            assert sorted(row["a.z"] for row in rows) == list(range(len(robot.topics["/a"].sent)))
            for row in rows:
                assert_right(robot, row, method)


QUESTIONS = [
    lambda source, **chosen: thadam_ros.export(source, PLACES, **chosen),
    lambda source, **chosen: thadam_ros.export(source, PLACES, method="linear", rate=7, **chosen),
    lambda source, **chosen: thadam_ros.export(
        source,
        [PLACES[0], "/b.pose.position.x.@derivative", "tf[odom,base].translation.x.@delta"],
        method="nearest",
        **chosen,
    ),
    lambda source, **chosen: thadam_ros.align(source, "/a", ["/b", "/c"], **chosen),
    lambda source, **chosen: thadam_ros.lookup_transform(source, "odom", "base", on="/a", **chosen),
    lambda source, **chosen: thadam_ros.sql(source, "FROM a ORDER BY _position", **chosen),
]


def selections(robot, seed):
    """Each with the first and the last second that it takes."""
    rng = random.Random(seed)
    length = robot.ends[-1]
    start = rng.uniform(1, length - 5)
    end = rng.uniform(start + 1, length)
    yield {"start": timedelta(seconds=start), "end": f"{end:.3f}s"}, start, end
    yield {"last": length - start}, start, length
    run, (first, last) = rng.choice(list(robot.runs()))
    yield {"run": run}, first, last
    yield {"run": run, "start": robot.log_time(run, first + 5), "end": None}, first + 5, last


def test_a_selection_gives_the_whole_answer_filtered(sweep, tmp_path):
    for seed in sweep(range(1000, 1021), 3):
        robot = Robot(seed)
        source = source_of(robot, seed, tmp_path / str(seed))
        sent = [second for _, second in robot.topics["/a"].sent]
        for number, ask in enumerate(QUESTIONS):
            whole = plain(ask(source))
            seconds = [row["a.x"] for row in whole] if "a.x" in whole[0] else sent
            assert len(seconds) == len(whole)
            for chosen, first, last in selections(robot, seed):
                print("seed", seed, "question", number, chosen)
                part = plain(ask(source, **chosen))
                place = whole.index(part[0])
                assert part == whole[place : place + len(part)]
                ends = seconds[place], seconds[place + len(part) - 1]
                assert ends == pytest.approx((first, last), abs=0.35)
