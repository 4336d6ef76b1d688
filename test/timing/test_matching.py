"""Which clock two topics are matched on, how long a sample holds, and where a grid's rows are."""

import random
from fractions import Fraction

import pytest
from pytest import approx

import thadam_ros
from demo.circling_robot import link
from support import SECOND, T0
from support.bags import TF, message, pose
from support.flows import BASE, A, B, at, columns, exported, flow, in_order, mount, seconds
from support.pipelines import column, plain

WHOLE = seconds(0, 30)
NUMBER = "std_msgs/msg/Float64"


def numbers(topic, moments):
    return [message(topic, NUMBER, at(second), data=second) for second in moments]


@pytest.mark.parametrize("ahead", [2.5, -7, 37, -86_400])
@pytest.mark.parametrize("other", [B, BASE])
def test_another_computer_is_matched_on_log_time(ahead, other, recorded, thadam):
    others = [flow(topic, WHOLE, ahead) for topic in ("/b", "/tf")]
    source = recorded(in_order(flow("/a", WHOLE), *others))
    assert exported(source, A, other)["b"] == approx(WHOLE)
    assert exported(source, other, A)["a"] == approx(WHOLE)
    assert exported(source, A, other, rate=2)["b"] == approx(seconds(0, 30, 2))
    assert "log time, because the stamps of" in thadam("export", source, A, other)[2]
    poses = thadam_ros.lookup_transform(source, "odom", "base", on="/a")
    assert columns(poses)["translation.x"] == approx(WHOLE)


def test_the_note_gives_the_offset_and_an_explicit_clock_is_obeyed(recorded, thadam):
    source = recorded(in_order(flow("/a", WHOLE), flow("/b", WHOLE, -7), flow("/tf", WHOLE, -7)))
    assert "b are 7 s behind the stamps of a" in thadam("export", source, A, B)[2]
    for other in (B, BASE):
        assert exported(source, A, other, clock="header")["b"][10] == approx(8)


def test_a_slow_sensor_on_the_same_clock_is_matched_on_its_stamps(recorded):
    source = recorded(in_order(flow("/a", WHOLE), flow("/b", WHOLE, -1.5)))
    assert exported(source, A, B)["b"][:200] == approx(seconds(1.5, 21.5))


@pytest.mark.parametrize(("ahead", "lag"), [(-0.05, 0.1), (-0.5, 0), (0.3, 0)])
def test_a_topic_without_stamps_is_matched_only_to_stamps_near_log_time(ahead, lag, recorded):
    source = recorded(in_order(flow("/a", WHOLE, ahead), numbers("/n", WHOLE)))
    assert exported(source, A, "n=/n.data")["n"][1:] == approx([own - lag for own in WHOLE[1:]])


def test_a_plot_names_its_clock(recorded, tmp_path):
    source = recorded(in_order(flow("/a", WHOLE), flow("/b", WHOLE, 5)))
    for signals, clock in (([A], "event time (utc)"), ([A, B], "log time")):
        thadam_ros.export(source, signals, on="/a", output=tmp_path / "plot.html")
        assert f"seconds into the recording, in {clock}" in (tmp_path / "plot.html").read_text()


@pytest.mark.parametrize(("rate", "holds"), [(100, 0.2), (10, 0.5), (2, 2.5)])
@pytest.mark.parametrize("method", ["previous", "nearest", "linear"])
def test_a_sample_expires_where_check_finds_a_gap(rate, holds, method, recorded, thadam):
    heard = seconds(0, 12, rate) + seconds(20, 24, rate)
    source = recorded(in_order(flow("/a", WHOLE), flow("/b", heard)))
    holes = [(12 - 1 / rate, 20), (24 - 1 / rate, 99)]
    reach = {"previous": (holds, 0), "nearest": (holds, holds), "linear": (0, 0)}[method]
    expired = [
        own
        for own in WHOLE
        if any(first + reach[0] + 1e-6 < own < last - reach[1] - 1e-6 for first, last in holes)
    ]
    for found in (
        exported(source, A, B, method=method)["b"],
        columns(thadam_ros.align(source, "a", "b", method=method))["b.pose.position.x"],
    ):
        assert [own for own, b in zip(WHOLE, found, strict=True) if b is None] == expired
    assert {own.code for own in thadam_ros.check(source)} == {"gap", "early_end"}
    if method != "linear":
        errors = thadam("export", source, A, B, "--method", method)[2]
        assert f"b is null in {len(expired)} rows" in errors
        assert None not in exported(source, A, B, method=method, tolerance="none")["b"]


def test_a_tolerance_takes_the_place_of_the_gap(recorded):
    source = recorded(in_order(flow("/a", WHOLE), flow("/b", seconds(0, 10))))
    assert exported(source, A, B, tolerance="3s")["b"].index(None) == 130


def test_a_topic_that_dies_expires_whatever_it_does_later(recorded):
    heard = [*seconds(0, 10), 17.3, 17.5, 26]
    found = exported(recorded(in_order(flow("/a", WHOLE), flow("/b", heard))), A, B)
    assert found["b"][105:173] == [None] * 68


def test_occasional_and_latched_topics_hold(recorded):
    occasional = numbers("/n", [0, 0.4, 3, 3.1, 7])
    source = recorded(in_order(flow("/a", WHOLE), occasional, [mount(at(0), 2.0)]))
    found = exported(source, A, "n=/n.data", "m=/tf_static.transform.translation.x")
    assert (found["n"][-1], set(found["m"])) == (7, {2})


@pytest.mark.parametrize("rate", [5, 50, 400])
def test_jitter_makes_no_nulls(rate, recorded):
    rng = random.Random(rate)
    heard = [own + rng.uniform(0, 0.2 / rate) for own in seconds(0, 8, rate) if rng.random() > 0.02]
    source = recorded(in_order(flow("/a", seconds(1, 7, 100)), flow("/b", heard)))
    for method in ("previous", "nearest", "linear"):
        assert None not in exported(source, A, B, method=method)["b"]


@pytest.mark.parametrize(
    ("end", "options", "is_bridged"),
    [
        (14, {}, True),
        (16, {}, False),
        (16, {"tolerance": "none"}, True),
        (8, {"tolerance": 1}, False),
    ],
)
def test_tf_is_not_interpolated_across_a_hole(end, options, is_bridged, recorded):
    source = recorded(in_order(flow("/a", WHOLE), flow("/tf", seconds(0, 5) + seconds(end, 30))))
    inside = exported(source, A, BASE, **options)["b"][50 : 10 * end]
    assert inside == (approx(seconds(5, end)) if is_bridged else [None] * len(inside))
    if "tolerance" not in options:
        for max_gap, errors in ((None, {None if is_bridged else "gap"}), ("none", {None})):
            poses = thadam_ros.lookup_transform(source, "odom", "base", on="/a", max_gap=max_gap)
            assert set(columns(poses)["error"][50 : 10 * end]) == errors


def test_a_static_transform_holds_from_its_arrival_and_the_first_also_before(recorded):
    mounts = [mount(at(4), 100.0), mount(at(11), 200.0), mount(at(20), 100.0)]
    source = recorded(in_order(flow("/tf", WHOLE, ahead=37), mounts))
    wanted = [own + (200 if 11 <= own < 20 else 100) for own in WHOLE]
    for start in (0, 15):
        poses = thadam_ros.lookup_transform(source, "odom", "camera", start=f"{start}s")
        assert columns(poses)["translation.x"] == approx(wanted[10 * start :])


def test_a_command_fails_if_every_lookup_does_and_counts_what_it_wrote(recorded, thadam, tmp_path):
    source = recorded(in_order(flow("/a", WHOLE), flow("/tf", seconds(0, 5))))
    question = ("tf", source, "odom", "base", "--on", "/a", "-o", tmp_path / "x.tum")
    assert thadam(*question, "--start", "9s")[0] == 1
    assert thadam("export", source, A, BASE, "--start", "9s")[0] == 1
    assert not (tmp_path / "x.tum").exists()
    assert "50 poses" in thadam(*question)[1]
    assert len((tmp_path / "x.tum").read_text().splitlines()) == 50


@pytest.mark.parametrize(
    "rate", [Fraction(30), Fraction(7), Fraction(30000, 1001), Fraction(3, 10)]
)
@pytest.mark.parametrize("origin", [0, T0])
def test_row_k_of_a_grid_is_at_k_over_the_rate(rate, origin, recorded):
    first = int(Fraction(origin, SECOND) * rate) + 30
    times = [int(k * SECOND / rate + Fraction(1, 2)) for k in range(first, first + 200)]
    source = recorded([pose(own, float(k), topic="/a", stamp=own) for k, own in enumerate(times)])
    rows = plain(thadam_ros.export(source, A, rate=float(rate)))
    assert (column(rows, "time"), column(rows, "a")) == (times, list(range(200)))


def test_a_network_that_stalls_leaves_topics_on_their_stamps(recorded):
    late = [
        own._replace(time=at(14)) if at(10) < own.time < at(14) else own
        for own in flow("/b", WHOLE)
    ]
    source = recorded(in_order(flow("/a", WHOLE), late))
    assert exported(source, A, B)["b"] == exported(source, B, A)["a"] == WHOLE


def test_a_topic_that_arrives_out_of_order_expires_too(recorded):
    swapped = flow("/b", seconds(0, 10), stamp=lambda second: at((round(10 * second) ^ 1) / 10))
    assert exported(recorded(in_order(flow("/a", WHOLE), swapped)), A, B)["b"].index(None) == 105


def localised(stamp, rate):
    """Transforms from map to odom, whose y is the second at which each was sent."""
    return [
        message("/tf", TF, at(own), transforms=[link(at(stamp(own)), "map", "odom", {"y": own})])
        for own in seconds(0, 30, rate)
    ]


def test_an_edge_that_is_dated_ahead_does_not_move_the_others(recorded):
    edges = in_order(localised(lambda second: second + 1, 50), flow("/tf", WHOLE))
    source = recorded(in_order(edges, numbers("/n", WHOLE)))
    assert exported(source, "/n.data", "x=tf[map,base].translation.x")["x"] == approx(WHOLE)


@pytest.mark.parametrize("rate", [5, 50])
@pytest.mark.parametrize(
    "stamp",
    [lambda t: t - 5 * (t < 20), lambda t: t + 5 * (t < 20), lambda t: t - 5 - 0.1 * t],
    ids=["set forward", "set back", "drifting"],
)
def test_an_edge_from_a_computer_whose_clock_moves_is_matched_by_log_time(stamp, rate, recorded):
    source = recorded(in_order(localised(stamp, rate), flow("/tf", WHOLE), flow("/a", WHOLE)))
    found = exported(source, A, "p=tf[map,base].translation", end="29s")
    assert (found["p.x"], found["p.y"]) == (approx(found["a"]), approx(found["a"]))


@pytest.mark.parametrize(("end", "count"), [(2.8, 3), (3.8, 7), (99, 28)])
def test_a_selection_has_the_grids_rows_between_samples_too(end, count, recorded):
    source = recorded(in_order(flow("/a", range(10), ahead=50), flow("/tf", range(10), ahead=50)))
    chosen = {"rate": 4, "start": "2.2s", "end": f"{end}s"}
    poses = thadam_ros.lookup_transform(source, "odom", "base", **chosen)
    assert exported(source, A, **chosen)["t"] == columns(poses)["t"] == seconds(2.25, 10, 4)[:count]


def test_an_edge_whose_stamps_stand_still_gives_no_later_value(recorded):
    frozen = localised(lambda second: min(second, 10), 5)
    source = recorded(in_order(frozen, flow("/tf", WHOLE), flow("/a", WHOLE)))
    found = exported(source, A, "y=tf[map,base].translation.y", end="27s")
    assert found["y"][:98] == approx(WHOLE[:98])
    assert set(found["y"][100:]) == {None}
