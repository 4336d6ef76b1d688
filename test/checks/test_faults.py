"""Each fault that `check` finds with no rule, with other rates, names, sizes and moments each time."""

import math
import re

import pytest

import thadam_ros
from demo.circling_robot import link
from support import SECOND, T0
from support.bags import JOINTS, POSE, TF, poses, write_mcap
from support.sensors import IMU, ODOMETRY, VENDOR, Rig, made, ns

VECTOR = "geometry_msgs/msg/Vector3Stamped"
CAMERA = "sensor_msgs/msg/CompressedImage"
MAGNETOMETER = "sensor_msgs/msg/MagneticField"


@pytest.fixture(params=range(5))
def rig(request):
    return Rig(f"{request.node.originalname} {request.param}")


@pytest.fixture
def check(tmp_path):
    return lambda rig, rules=None: thadam_ros.check(rig.save(tmp_path / "a.mcap"), rules)


def gist(findings):
    return sorted((own.code, own.severity, own.topic) for own in findings)


def begins(found):
    return (found.start - T0) / SECOND


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("healthy-control", []),
        ("simulator-at-40-percent", []),
        ("file-not-in-log-time-order", []),
        ("stamps-37s-ahead", [("mixed_clocks", "warning", "/imu2", 0)]),
        ("stamps-in-pairs", [("stamp_repeated", "warning", "/imu2", 0)]),
        ("two-publishers-of-one-edge", [("tf_two_publishers", "error", "/tf", 0)]),
        ("stale-diagnostic", [("diagnostic_stale", "warning", "/diagnostics", 20)]),
        ("topic-with-no-definition", [("topic_unreadable", "warning", "/vendor", None)]),
        (
            "undefined-topic-stops-early",
            [
                ("early_end", "error", "/vendor", 25),
                ("topic_unreadable", "warning", "/vendor", None),
            ],
        ),
    ],
)
def test_the_known_cases(name, expected, shared, recorded):
    findings = thadam_ros.check(recorded(shared / f"cases/check/{name}.mcap"))
    seconds = [own.start and round(own.start / SECOND) - 1770000000 for own in findings]
    assert [(*gist([own])[0], at) for own, at in zip(findings, seconds, strict=True)] == expected


@pytest.mark.parametrize("steps", [False, True])
def test_stamps_on_another_clock(steps, rig, check):
    offset = rig.random.choice([37, 18, 3600, 2.5, 86400 * 9] + ([] if steps else [-37, -5, 0.5]))
    since = rig.moment * steps
    (found,) = check(rig.add(stamp=lambda t: t + offset * (t > since)))
    assert gist([found]) == [("mixed_clocks", "warning", rig.topic)]
    words = {3600: "60 min", 86400 * 9: "216.0 h", 0.5: "500 ms"}.get(offset, f"{abs(offset)} s")
    said = re.search(r"are ([\d.]+) (\w+) (ahead|behind)", found.message)
    assert (float(said[1]), said[2]) == (
        pytest.approx(float(words.split()[0]), 0.02),
        words.split()[1],
    )
    assert (said[3], begins(found)) == (
        "ahead" if offset > 0 else "behind",
        pytest.approx(since, abs=0.5),
    )


def test_delays_and_a_recorder_on_its_own_clock_are_no_other_clock(rig, check):
    rig.add(stamp=lambda t: t - 1.2).add(
        "/tf", TF, 5, lambda _: (), lambda t: t + 1, frame="map>odom"
    )
    assert check(rig) == []
    rig.messages = [own._replace(time=own.time + 37 * SECOND) for own in rig.messages]
    assert check(rig) == []


@pytest.mark.parametrize("differs", ["far", "near", "turned", "same stamps"])
def test_two_publishers_of_one_edge(differs, rig, check):
    rng = rig.random
    apart = 0.08 if differs == "near" else rng.uniform(0.3, 5)
    turn = (math.sin(apart / 4), math.cos(apart / 4))

    def pose(t):
        return (t / 4, 0, *turn) if differs == "turned" else (t / 4, apart)

    if differs == "same stamps":
        rig.messages = [own for own in rig.messages if own.topic != "/tf"]
        for numbers, since in ((lambda t: (t / 4,), 0), (pose, rig.moment)):
            rig.add(
                "/tf",
                TF,
                10,
                numbers,
                lambda t: t // 0.1 / 10,
                lambda t, since=since: t > since,
                frame="odom>base",
            )
    else:
        rate = rng.choice([1, 4, 10, 15, 50])
        rig.add("/tf", TF, rate, pose, keep=lambda t: t > rig.moment, frame="odom>base")
    (found,) = [own for own in check(rig) if own.severity == "error"]
    assert (found.code, found.topic) == ("tf_two_publishers", "/tf")
    assert begins(found) == pytest.approx(rig.moment + 1, abs=2.5)


def test_one_publisher_is_not_taken_for_two(rig, check):
    rng = rig.random
    edges = {
        "noisy": lambda _: (rng.gauss(0, 0.1), rng.gauss(0, 0.1)),
        "noisy_along_x": lambda _: (rng.gauss(0, 0.1),),
        "flickering": lambda _: (rng.choice([0, 0.05]),),
        "corrected": lambda t: (t // 1 % 2,),
        "rotor": lambda t: (0, 0, math.sin(t * rig.rate * 1.56), math.cos(t * rig.rate * 1.56)),
        "negated": lambda _: (0, 0, *rng.choice([(0.6, 0.8), (-0.6, -0.8)])),
    }
    for child, numbers in edges.items():
        rig.add("/tf", TF, numbers=numbers, frame=f"base>{child}")
    rig.add("/tf", TF, 10, lambda t: (t / 4,), frame="odom>base")
    assert [own for own in check(rig) if own.code.startswith("tf_two")] == []


@pytest.mark.parametrize(
    ("later", "parent", "x", "expected"),
    [
        (True, "base", 1, []),
        (True, "base", 1.002, [("tf_static_changed", "warning", "/tf_static")]),
        (True, "odom", 1, [("tf_static_changed", "warning", "/tf_static")]),
        (False, "base", 2, [("tf_two_publishers", "error", "/tf_static")]),
        (False, "odom", 1, [("tf_two_parents", "error", "/tf_static")]),
    ],
)
def test_a_static_frame_that_changes(later, parent, x, expected, rig, check):
    second = rig.moment if later else 0.3
    rig.once("/tf_static", TF, 0.1, transforms=[link(0, "base", "camera", {"x": 1})])
    rig.once("/tf_static", TF, second, transforms=[link(0, parent, "camera", {"x": x})])
    findings = check(rig)
    assert gist(findings) == expected
    assert [begins(own) for own in findings] == [pytest.approx(second)] * len(expected)


@pytest.mark.parametrize("x", [0, 1])
def test_an_edge_that_is_static_and_moving(x, check):
    rig = Rig(0).add("/tf", TF, numbers=lambda _: (x,), frame="map>odom")
    rig.once("/tf_static", TF, 0.1, transforms=[link(0, "map", "odom", {})])
    assert gist(check(rig)) == [("tf_two_publishers", "error", "/tf")] * x


@pytest.mark.parametrize("kind", [CAMERA, VENDOR, "std_msgs/msg/Float64"])
@pytest.mark.parametrize("is_from_the_start", [True, False])
def test_messages_that_are_missing_here_and_there(kind, is_from_the_start, rig, check):
    share = rig.random.choice(
        [0.08, 0.15, 0.28, 0.38] + [0.7] * (kind == CAMERA and is_from_the_start)
    )
    since = 0 if is_from_the_start else rig.moment
    rig.add(kind=kind, keep=lambda t: t < since or rig.random.random() > share)
    sent = rig.rate * rig.seconds
    missing = sent - sum(own.topic == rig.topic for own in rig.messages)
    (found,) = [own for own in check(rig) if own.code not in ("gap", "topic_unreadable")]
    assert gist([found]) == [("messages_missing", "warning", rig.topic)]
    assert int(re.search(r"misses (\d+)%", found.message)[1]) == pytest.approx(
        100 * missing / sent, abs=1
    )


def test_a_camera_that_misses_frames_is_still_seen_to_stop(rig, check):
    rig.add(kind=CAMERA, rate=30, keep=lambda t: t < rig.moment and rig.random.random() > 0.4)
    assert ("early_end", "error", rig.topic) in gist(check(rig))


def delayed(rig, delay):
    """Hold up the messages of the rig's own topic, which keep their order."""
    last = 0
    for place, own in enumerate(rig.messages):
        if own.topic == rig.topic:
            last = max(own.time + ns(delay((own.time - T0) / SECOND)), last + 20_000)
            rig.messages[place] = own._replace(time=last)
    return rig


@pytest.mark.parametrize("delivery", ["usb", "wifi", "random", "backlog"])
@pytest.mark.parametrize("fault", [None, "early_end", "messages_missing", "stamp_zero"])
def test_a_sensor_whose_messages_arrive_unevenly(delivery, fault, check):
    rig = Rig(f"{delivery} {fault}", seconds=20)
    keep = {"early_end": lambda t: t < 10, "messages_missing": lambda _: rig.random.random() > 0.28}
    rig.add(rate=200, keep=keep.get(fault), stamp=lambda t: None if fault == "stamp_zero" else t)
    delays = {
        "usb": lambda t: -t % 0.016,
        "wifi": lambda t: -t % 0.1024,
        "random": lambda _: rig.random.expovariate(100),
        "backlog": lambda t: max(0.4 - t, 0),
    }
    findings = check(delayed(rig, delays[delivery]))
    assert [own.code for own in findings] == [fault] * bool(fault)
    assert all("(200 Hz)" in own.message for own in findings if fault == "messages_missing")


def test_two_publishers_that_send_together_are_not_slow(rig, check):
    rig.add(kind=CAMERA, frame="left")
    ours = [own for own in rig.messages if own.topic == rig.topic]
    rig.messages += [
        own._replace(time=own.time + 10**5, data=own.data.replace(b"left", b"rear")) for own in ours
    ]
    assert check(rig) == []


def test_a_short_spell_of_losses_in_a_long_recording(check):
    rig = Rig(0, seconds=400)
    rig.add(kind=CAMERA, rate=15, keep=lambda t: not 300 < t < 312 or rig.random.random() > 0.28)
    (found,) = [own for own in check(rig) if own.code != "gap"]
    assert (found.code, begins(found)) == ("messages_missing", pytest.approx(300, abs=1))
    assert "misses under 1%" in found.message


@pytest.mark.parametrize(("rate", "ticks"), [(40, 50), (45, 60), (100, 120)])
def test_a_simulated_sensor_on_its_simulators_ticks_misses_nothing(rate, ticks, tmp_path):
    times = [ns(1 + math.ceil(number * ticks / rate) / ticks) for number in range(10 * rate)]
    messages = [
        made(topic, kind, T0 + time, time)
        for time in times
        for topic, kind in (("/clock", "rosgraph_msgs/msg/Clock"), ("/camera", CAMERA))
    ]
    assert thadam_ros.check(write_mcap(tmp_path / "a.mcap", messages)) == []


@pytest.mark.parametrize(
    ("later", "is_simulated", "severities"),
    [(4, False, ["warning"]), (30, False, ["error", "error", "warning"]), (30, True, ["warning"])],
)
def test_topics_that_all_stop_at_once(later, is_simulated, severities, check):
    rig = Rig(0)
    if is_simulated:
        rig.messages = []
        for topic in ("/front", "/rear"):
            rig.add(topic, stamp=lambda t: t + 100 - T0 / SECOND)
    rig.once("/rosout", "rcl_interfaces/msg/Log", rig.seconds + later, level=20, msg="closing")
    assert [own.severity for own in check(rig)] == severities


def test_a_stop_with_a_logged_error_is_no_shutdown(rig, check):
    for second, level in ((0.5, 50), (4, 20)):
        rig.once("/rosout", "rcl_interfaces/msg/Log", rig.seconds + second, level=level)
    assert ("early_end", "error", "/imu") in gist(check(rig))


def test_a_board_that_stamps_from_its_boot_and_dies_is_no_paused_simulator(check):
    rig = Rig(0)
    rig.messages = []
    for topic in ("/front", "/rear"):
        rig.add(topic, stamp=lambda t: t + 100 - T0 / SECOND, keep=lambda t: t < 20)
    assert ("early_end", "error", "/front") in gist(check(rig.add("/camera", CAMERA)))


@pytest.mark.parametrize("topic", ["/particle_counter", "/power/cost"])
def test_a_sensor_is_not_taken_for_a_navigators_topic(topic, check):
    rig = Rig(0).add(topic, VECTOR, keep=lambda t: t < 20)
    assert gist(check(rig)) == [("early_end", "error", topic)]


def test_what_a_navigator_sends_only_while_it_drives(rig, check):
    for topic in ("/amcl_pose", "/r2/lookahead_point", "/cost_cloud"):
        rig.add(topic, POSE, keep=lambda t: t < rig.moment)
    assert check(rig) == []


@pytest.mark.parametrize("until", [2, math.inf])
def test_messages_that_cannot_be_decoded_are_no_silence(until, rig, check):
    since = T0 + ns(rig.moment)
    rig.messages = [
        own._replace(data=own.data[:9])
        if own.topic == rig.topic and 0 < own.time - since < until * SECOND
        else own
        for own in rig.add().messages
    ]
    assert gist(check(rig)) == [("rejected", "error", rig.topic)]


def test_messages_that_do_not_fit_their_definition(tmp_path, thadam):
    longer = [own._replace(data=own.data + b"more" * 4) for own in poses(20)]
    status, shown, errors = thadam("check", write_mcap(tmp_path / "a.mcap", longer), "--strict")
    assert (status, errors) == (4, "")
    assert shown.startswith("warning: /pose has 20 of 20 rows flagged trailing_bytes")


def test_late_messages_are_not_missing(rig, check):
    rig.add(kind="std_msgs/msg/Float64")
    late = [place for place, own in enumerate(rig.messages) if own.topic == rig.topic][5:-5:25]
    for place in late:
        rig.messages[place] = rig.messages[place]._replace(time=rig.messages[place + 1].time - 1)
    assert check(rig) == []


def test_stamps_in_duplicates(rig, check):
    every = rig.random.choice([2, 3, 10])

    def stamp(t):
        tick = int(t * rig.rate)
        return (tick - (t > rig.moment and tick % every == 0)) / rig.rate

    (found,) = check(rig.add(stamp=stamp))
    assert gist([found]) == [("stamp_repeated", "warning", rig.topic)]
    assert begins(found) == pytest.approx(rig.moment, abs=(every + 1) / rig.rate)


def test_stamps_that_are_all_zero(rig, check):
    rig.add(kind=rig.random.choice([IMU, CAMERA, POSE]), stamp=lambda _: None)
    rig.add("/cmd_pose", POSE, stamp=lambda _: None).add("/number", "std_msgs/msg/Float64")
    assert gist(check(rig)) == [("stamp_zero", "warning", rig.topic)]


def test_stamps_that_turn_to_zero_but_not_those_that_begin_so(rig, check):
    rig.add(stamp=lambda t: t if t < rig.moment else None)
    (found,) = check(rig.add("/gps", stamp=lambda t: t if t > rig.moment else None))
    assert gist([found]) == [("stamp_zero", "warning", rig.topic)]
    assert begins(found) == pytest.approx(rig.moment, abs=1 / rig.rate + 0.01)


@pytest.mark.parametrize(
    ("kind", "numbers", "field"),
    [
        (IMU, (0, 0, math.nan), "linear_acceleration.z"),
        ("sensor_msgs/msg/Temperature", (math.nan,), "temperature"),
        ("sensor_msgs/msg/FluidPressure", (math.nan,), "fluid_pressure"),
        ("sensor_msgs/msg/NavSatFix", (math.nan, math.nan), "latitude, longitude"),
        (MAGNETOMETER, (math.nan,) * 3, "magnetic_field.x"),
        (MAGNETOMETER, (1, 1, math.nan), None),
        (VECTOR, (math.nan,), None),
    ],
)
def test_a_measurement_that_is_always_nan(kind, numbers, field, check):
    rig = Rig(kind).add(kind=kind, numbers=lambda _: numbers)
    findings = check(rig)
    assert gist(findings) == [("always_nan", "warning", rig.topic)] * bool(field)
    assert all(f"NaN in {field}" in own.message for own in findings)


def test_nan_in_lists_and_where_a_message_says_it_has_no_value(check):
    rig = Rig(0)
    for t in range(rig.seconds):
        header = {"stamp": T0 + ns(t), "frame_id": "base"}
        none = {"orientation": {"w": math.nan}, "orientation_covariance": [-1] + [0] * 8}
        rig.once("/raw_imu", IMU, t, header=header, **none)
        lost = {"latitude": math.nan, "longitude": math.nan, "status": {"status": -1}}
        rig.once("/fix", "sensor_msgs/msg/NavSatFix", t, header=header, **lost)
        rig.once("/wheels", JOINTS, t, header=header, name=["left"], position=[math.nan])
        scans = {"/blind": [math.nan] * 3, "/open": [math.inf, math.nan]}
        for topic, ranges in (scans | {"/fails": [math.nan if t > 20 else 1]}).items():
            rig.once(topic, "sensor_msgs/msg/LaserScan", t, header=header, ranges=ranges)
    assert gist(check(rig)) == [
        ("always_nan", "warning", "/blind"),
        ("bad_rows", "warning", "/wheels"),
        ("not_finite", "warning", "/fails"),
    ]


@pytest.mark.parametrize(
    ("kind", "expected"), [(VECTOR, []), (IMU, ["not_finite"]), (POSE, ["bad_rows"])]
)
def test_nan_all_through_is_no_error(kind, expected, rig, check):
    period = rig.random.uniform(0.5, 7)
    rig.add(kind=kind, numbers=lambda t: (math.nan if t // period % 2 else 1,))
    assert gist(check(rig)) == [(code, "warning", rig.topic) for code in expected]


@pytest.mark.parametrize("lasts", [3, math.inf])
def test_nan_that_comes_once_is_an_error(lasts, rig, check):
    kind = rig.random.choice([VECTOR, IMU])
    rig.add(
        kind=kind, numbers=lambda t: (math.nan if 0 < t - rig.moment < lasts else 1,), frame="a"
    )
    rig.add(kind=kind, frame="b")
    (found,) = check(rig)
    assert gist([found]) == [("not_finite", "error", rig.topic)]
    assert begins(found) == pytest.approx(rig.moment, abs=1 / rig.rate + 0.01)


@pytest.mark.parametrize("kind", [IMU, VECTOR, JOINTS, "sensor_msgs/msg/FluidPressure"])
def test_a_noisy_sensor_that_stands_still(kind, rig, check):
    stuck = rig.noise()
    ends = rig.moment + rig.random.choice([4, 100])
    rig.add(kind=kind, numbers=lambda t: stuck if rig.moment < t < ends else rig.noise())
    (found,) = check(rig)
    assert gist([found]) == [("values_frozen", "warning", rig.topic)]
    assert begins(found) == pytest.approx(rig.moment, abs=1 / rig.rate + 0.01)
    assert (found.end - T0) / SECOND == pytest.approx(min(ends, rig.seconds), abs=0.3)


def test_an_imu_that_loses_gravity(rig, check):
    rig.add(numbers=lambda t: rig.noise() if t < rig.moment else (0, 0, 0))
    assert gist(check(rig)) == [("values_frozen", "warning", rig.topic)]


def test_a_setpoint_that_is_let_go_once_is_no_error(rig, check):
    rig.add("/fmu/in/yaw_setpoint", VECTOR, numbers=lambda t: (math.nan if t > rig.moment else 1,))
    assert gist(check(rig)) == [("not_finite", "warning", "/fmu/in/yaw_setpoint")]


def test_a_robot_that_parks(rig, check):
    def driven(t):
        return min(t, rig.moment)

    def shaken(t):
        return rig.random.gauss(0, 0.01) * (t < rig.moment)

    rig.add(
        "/odom",
        ODOMETRY,
        numbers=lambda t: (driven(t), 1 + shaken(t), (t < rig.moment) + shaken(t)),
    )
    rig.add("/arm", JOINTS, numbers=lambda t: (math.sin(driven(t) / 3), driven(t)))
    rig.add("/ideal_imu", IMU, numbers=lambda t: (math.sin(driven(t) / 3), 0.1 * driven(t), 9.8))
    rig.add(
        "/coarse", "sensor_msgs/msg/Temperature", numbers=lambda t: (round(20 + 30 * shaken(t)),)
    )
    for t in range(rig.seconds * 5):
        reading = {"range": 1 + shaken(0) if t < 100 else 4, "min_range": 0.1, "max_range": 4}
        rig.once(
            "/sonar", "sensor_msgs/msg/Range", t / 5, header={"stamp": T0 + ns(t / 5)}, **reading
        )
    assert check(rig) == []


def test_a_stale_diagnostic(rig, check):
    for t in range(rig.seconds):
        statuses = [{"name": "lidar", "level": 3 * (t > rig.moment)}, {"name": "fan", "level": 1}]
        kind = "diagnostic_msgs/msg/DiagnosticArray"
        rig.once(rig.topic, kind, t, header={"stamp": T0 + ns(t)}, status=statuses)
    (found,) = check(rig)
    assert gist([found]) == [("diagnostic_stale", "warning", rig.topic)]
    assert (begins(found), '"lidar" is STALE' in found.message) == (math.ceil(rig.moment), True)


def test_a_topic_with_no_definition_is_timed_all_the_same(rig, recorded, tmp_path):
    rig.add(kind=VENDOR, keep=lambda t: t < rig.moment)
    stop, unread = thadam_ros.check(recorded(rig.save(tmp_path / "a.mcap")))
    assert gist([stop, unread]) == [
        ("early_end", "error", rig.topic),
        ("topic_unreadable", "warning", rig.topic),
    ]
    assert begins(stop) == pytest.approx(rig.moment, abs=1 / rig.rate + 0.01)


@pytest.mark.parametrize(
    ("rule", "errors"),
    [
        ({"topic": "/vendor"}, []),
        ({"topic": "/vendor", "min_rate": 9, "max_gap": "200ms"}, []),
        ({"topic": "/vendor", "min_rate": 11}, ["expect.min_rate"]),
        ({"topic": "/vendor", "max_latency": "1s"}, ["expect.max_latency", "topic_unreadable"]),
        ({"signal": "/vendor.level", "max": 1}, ["expect.signal", "topic_unreadable"]),
        ({"signal": "/vendor.level", "max": 1, "severity": "warning"}, []),
    ],
)
@pytest.mark.parametrize("is_alone", [False, True])
def test_rules_on_a_topic_with_no_definition(rule, errors, is_alone, check):
    rig = Rig(0)
    rig.messages *= not is_alone
    findings = check(rig.add("/vendor", VENDOR, 10), [rule])
    assert [code for code, severity, _ in gist(findings) if severity == "error"] == errors
    assert not any("no messages" in own.message for own in findings)


def test_a_recording_lasts_as_long_as_its_undefined_topics(check):
    rig = Rig(0, seconds=20)
    rig.seconds = 40
    assert ("early_end", "error", "/imu") in gist(check(rig.add("/vendor", VENDOR)))


def test_a_folder_whose_bag_is_gone_says_what_it_cannot_judge(tmp_path):
    bag = Rig(0).add("/vendor", VENDOR).save(tmp_path / "a.mcap")
    thadam_ros.convert(bag, tmp_path / "out")
    bag.unlink()
    (found,) = thadam_ros.check(tmp_path / "out", [{"topic": "/vendor"}])
    assert (found.severity, "timing is not judged" in found.message) == ("warning", True)
    broken, _ = thadam_ros.check(tmp_path / "out", [{"topic": "/vendor", "min_rate": 1}])
    assert (broken.severity, "cannot be measured" in broken.message) == ("error", True)


def test_notes_fold_into_one_line_and_pass_strict_unless_a_rule_names_them(tmp_path, thadam):
    rig = Rig(0)
    for number in range(6):
        rig.add(f"/late{number}", keep=lambda t, number=number: t > 5 + number)
    bag = rig.save(tmp_path / "a.mcap")
    assert thadam("check", bag, "--strict")[:2] == (
        0,
        "note: /late0, /late1, /late2, /late3 and 2 more start late [late_start]\n\n"
        "passed: 0 errors and 0 warnings in 1 recording\n",
    )
    (tmp_path / "rules.yaml").write_text(thadam("check", bag, "--init")[1])
    assert thadam("check", bag, "--strict", "--rules", tmp_path / "rules.yaml")[0] == 0
    for rule in ("topic: /late2", "signal: /late2.linear_acceleration.z"):
        (tmp_path / "rules.yaml").write_text(f"- {rule}")
        arguments = ("check", bag, "--rules", tmp_path / "rules.yaml")
        assert (thadam(*arguments)[0], thadam(*arguments, "--strict")[0]) == (0, 4)
        assert thadam(*arguments)[1].startswith("warning: /late2")


def test_a_clock_that_is_set_back_a_little_is_not_taken_for_disorder(tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", [*poses(1000), *poses(1000, start=T0 + ns(9.5005))])
    assert ("stamp_backwards", "error", "/pose") in gist(thadam_ros.check(bag))
