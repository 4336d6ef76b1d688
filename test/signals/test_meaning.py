"""Angles, invalid values, the GPS origin, mixed series and named lists, wherever signals are."""

import math

import pymap3d
import pytest
from pytest import approx
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import thadam_ros
from demo.circling_robot import heading, link
from demo.messages import Message, build
from support.bags import JOINTS, POSE, TF, message, pose, write_mcap
from support.capture import capturing
from support.flows import A, at, columns, exported, flow, in_order, seconds
from support.incidents import Streams, at_desk, windows
from support.pipelines import column, dataset, document, fields, stored

IMU, SCAN, FIX = (f"sensor_msgs/msg/{name}" for name in ("Imu", "LaserScan", "NavSatFix"))
DIAGNOSTICS = "diagnostic_msgs/msg/DiagnosticArray"


def sent(topic, kind, second, **values):
    return message(topic, kind, at(second), header={"stamp": at(second), "frame_id": "f"}, **values)


def turning(speed):
    return [
        sent("/p", POSE, second, pose={"orientation": heading(speed * second)})
        for second in seconds(0, 6)
    ]


@pytest.mark.parametrize("speed", [3, -1.7])
@pytest.mark.parametrize(("unit", "scale"), [("", 1), (".@degrees", 180 / math.pi)])
def test_angles_go_the_short_way_round(speed, unit, scale, recorded):
    source = recorded(turning(speed))
    yaw = f"/p.pose.orientation.@yaw{unit}"
    found = exported(source, *(f"{own}={yaw}.@{own}" for own in ("delta", "derivative", "unwrap")))
    assert found["delta"][1:] == approx([speed * scale / 10] * 59)
    assert found["derivative"][1:] == approx([speed * scale] * 59)
    assert found["unwrap"] == approx([speed * scale * own for own in seconds(0, 6)])
    between = exported(source, f"v={yaw}", rate=40, method="linear")
    assert between["v"] == approx(
        [math.remainder(speed * t, math.tau) * scale for t in between["t"]]
    )


def test_a_heading_and_a_quaternion_are_blended_as_such_however_they_are_asked_for(recorded):
    planar = [
        message("/q", "geometry_msgs/msg/Pose2D", at(i), theta=own) for i, own in enumerate([3, -3])
    ]
    turns = [
        sent("/p", POSE, i, pose={"orientation": heading(own)}) for i, own in enumerate([3, -3])
    ]
    source = recorded(in_order(planar, turns))
    options = {"rate": 2, "method": "linear"}
    found = exported(
        source, "q=/q", "z=/p.pose.orientation.z", "w=/p.pose.orientation.w", **options
    )
    wide = columns(thadam_ros.align(source, "q", **options))
    assert (abs(found["q.theta"][1]), abs(wide["q.theta"][1])) == approx((math.pi, math.pi))
    assert (list(found)[-2:], found["z"][1], found["w"][1]) == (["z", "w"], approx(1), approx(0))


def scan(second, *ranges):
    return sent("/s", SCAN, second, range_min=0.25, range_max=8.0, ranges=ranges)


def fix(topic, second, latitude, longitude, status=0):
    place = {"latitude": latitude, "longitude": longitude, "altitude": 10.0}
    return sent(topic, FIX, second, status={"status": status}, **place)


def imu(covariance):
    values = {"orientation": {"w": 1.0}, "angular_velocity": {"z": 2.0}}
    return sent("/s", IMU, 0, angular_velocity_covariance=[covariance] + [0] * 8, **values)


@pytest.mark.parametrize(
    ("made", "signal", "right"),
    [
        (scan(0, 0, 0.125, 9, math.inf, 2, 4), "ranges.@min", 2),
        (scan(0, 0, 0.125, 9, math.inf, 2, 4), "ranges.@mean", 3),
        (scan(0, 0, 0.25, 9), "ranges", [None, 0.25, None]),
        (scan(0, 0, 9), "ranges.@max", None),
        (scan(0, 0, 9), "ranges.@length", 2),
        (sent("/s", "sensor_msgs/msg/Range", 0, min_range=1, max_range=2, range=3), "range", None),
        (imu(-1), "angular_velocity.z", None),
        (imu(-1), "orientation.@yaw", 0),
        (imu(0), "angular_velocity.@norm", 2),
        (fix("/s", 0, 0, 0), "latitude", None),
        (fix("/s", 0, 0, 9), "latitude", 0),
        (fix("/s", 0, 48, 9, status=-1), "altitude", None),
        (sent("/s", "sensor_msgs/msg/Temperature", 0, temperature=20), "variance", None),
        (sent("/s", "sensor_msgs/msg/CameraInfo", 0), "k[0]", None),
        (sent("/s", "nav_msgs/msg/OccupancyGrid", 0, data=[-1, 40]), "data.@min", 40),
        (pose(at(0), w=0.5, topic="/s"), "pose.orientation.@roll", None),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_what_a_message_calls_invalid_is_null(made, signal, right, recorded):
    assert exported(recorded([made]), f"v=/s.{signal}")["v"] == [right]


def test_tables_and_sql_keep_what_was_sent_and_align_does_not(recorded):
    source = recorded([scan(0, 0, 2)])
    assert columns(thadam_ros.sql(source, "SELECT ranges FROM s"))["ranges"] == [[0, 2]]
    assert columns(thadam_ros.align(source, "s"))["s.ranges"] == [[None, 2]]


def test_bad_rows_are_counted_are_not_blended_and_can_be_dropped(recorded, thadam):
    source = recorded(
        [pose(at(i), float(i), w, topic="/a", stamp=at(i)) for i, w in enumerate([1, 3, 1, 1])]
    )
    assert "1 row with a sample that is flagged bad" in thadam("export", source, A)[2]
    assert exported(source, A, drop_bad=True)["a"] == [0, 2, 3]
    blended = exported(source, "q=/a.pose.orientation", rate=2, method="linear")
    assert blended["q.w"] == [1, None, None, None, 1, 1, 1]


ANTENNAS = in_order(
    [fix("/left", 0, 0, 0), fix("/left", 0.5, 3, 3, status=-1)],
    [fix("/right", i, 48, 9 + i / 1e4) for i in range(1, 6)],
    [fix("/left", i + 0.5, 48.001, 9 + i / 1e4) for i in range(1, 6)],
)
NORTH = [pymap3d.geodetic2enu(48.001, 9 + i / 1e4, 10, 48, 9.0001, 10)[1] for i in range(1, 6)]


@pytest.mark.parametrize("start", [0, 3])
def test_one_gps_origin_serves_every_topic_and_selection(start, recorded):
    found = exported(recorded(ANTENNAS), "v=/left.@north", start=f"{start}s")["v"]
    assert found == approx([None, None, *NORTH][start + bool(start) :])


def on_robot(content, root, messages):
    """The node is started again for each message."""
    for own in messages:
        with capturing(content, root) as capture:
            capture.put(Streams()([own]))


@pytest.mark.parametrize("run", [at_desk, on_robot])
def test_derive_and_triggers_have_that_origin_too(run, tmp_path):
    place = fields(latitude="f64", longitude="f64", altitude="f64", status__status="i8")
    content = document(
        dataset(place, "/left", decode="ros2"),
        [{"kind": "derive", "fields": {"north": "@north"}}],
        kind="ros2_live",
        triggers=[{"id": "far", "when": {"signal": "/left.@north", "gt": 100}, "after": "0s"}],
    )
    run(content, root := tmp_path / "data", ANTENNAS)
    assert column(stored(root), "north") == approx([None, None, *NORTH])
    assert [fired for _, fired, *_ in windows(root)] == [1.5]


@pytest.mark.parametrize("run", [at_desk, on_robot])
def test_no_invalid_return_fires_a_trigger_or_is_derived(run, tmp_path):
    content = document(
        dataset(fields(ranges="list<f32>", range_min="f32", range_max="f32"), "/s", decode="ros2"),
        [{"kind": "derive", "fields": {"nearest": "ranges.@min"}}],
        kind="ros2_live",
        triggers=[{"id": "near", "when": {"signal": "/s.ranges.@min", "lt": 1}, "after": "0s"}],
    )
    run(content, root := tmp_path / "data", [scan(0, 0, 2), scan(1, 0.125, 3), scan(2, 0.5, 0)])
    assert column(stored(root), "nearest") == [2, 3, 0.5]
    assert [fired for _, fired, *_ in windows(root)] == [2]


@pytest.mark.parametrize("run", [at_desk, on_robot])
def test_derive_and_triggers_start_afresh_when_only_the_simulators_clock_does(run, tmp_path):
    content = document(
        dataset(fields(data="f64"), "/n", decode="ros2"),
        [{"kind": "derive", "fields": {"change": "data.@delta"}}],
        kind="ros2_live",
        triggers=[{"id": "jump", "when": {"signal": "/n.data.@delta", "gt": 5}, "after": "0s"}],
    )
    messages = []
    for second, (clock, value) in enumerate([(7, 1), (8, 2), (1, 100), (2, 101), (3, 200)]):
        messages.append(
            message("/clock", "rosgraph_msgs/msg/Clock", at(second), clock=at(clock, 0))
        )
        messages.append(message("/n", "std_msgs/msg/Float64", at(second), data=value))
    run(content, root := tmp_path / "data", messages)
    assert column(stored(root), "change") == [None, 1, None, 1, 99]
    assert [fired for _, fired, *_ in windows(root)] == [4]


@pytest.mark.parametrize("run", [at_desk, on_robot])
def test_derive_gives_no_derivative_across_a_step_of_the_clock(run, tmp_path):
    step = {"kind": "derive", "fields": {"v": "pose.position.x.@derivative"}}
    content = document(
        dataset(fields(pose__position__x="f64"), decode="ros2"), [step], kind="ros2_live"
    )
    run(
        content, root := tmp_path / "data", flow("/a", [0, 1]) + flow("/a", [2, 3], origin=at(3600))
    )
    assert column(stored(root), "v") == [None, 1, None, 1]


def test_rules_read_signals_as_export_does(recorded):
    source = recorded(in_order(turning(3), [scan(own, 0, 2) for own in seconds(0, 6)]))
    for slowest, codes in ((2.9, []), (3.1, ["expect.min"])):
        limits = [
            {"signal": "/s.ranges.@min", "min": 1},
            {"signal": "/p.pose.orientation.@yaw.@derivative", "min": slowest},
        ]
        assert [own.code for own in thadam_ros.check(source, {"expect": limits})] == codes


def edges(second):
    links = [link(at(second), "map", child, {"x": x}) for child, x in (("odom", 1), ("dock", 9))]
    return message("/tf", TF, at(second), transforms=links)


def statuses(second):
    return sent(
        "/diagnostics", DIAGNOSTICS, second, status=[{"name": "gps"}, {"name": "fan", "level": 2}]
    )


@pytest.mark.parametrize(
    ("make", "topic", "path", "name", "values"),
    [
        (edges, "/tf", "transform.translation.x", "child_frame_id", {"odom": 1, "dock": 9}),
        (statuses, "/diagnostics", "level", "name", {"gps": 0, "fan": 2}),
    ],
)
def test_series_are_mixed_only_where_each_row_is_named(
    make, topic, path, name, values, recorded, thadam, tmp_path
):
    source = recorded(in_order(map(make, range(4)), flow("/a", range(4))))
    signal = f"v={topic}.{path}"
    first, second = values
    for signals in ([signal], [A, signal]):
        status, _, errors = thadam("export", source, *signals)
        assert (status, f"{first}, {second}" in errors) == (2, True)
        assert f'{{{name}="{first}"}}' in errors
    assert exported(source, f"v={topic}{{{name}={second}}}.{path}")["v"] == [values[second]] * 4
    named = exported(source, signal, f"n={topic}.{name}")
    assert list(zip(named["n"], named["v"], strict=True)) == [*values.items()] * 4
    assert "2 lines" in thadam("export", source, signal, "-o", tmp_path / "plot.html")[1]


@pytest.mark.parametrize("run", [at_desk, on_robot])
def test_sensors_that_take_turns_each_have_their_own_memory(run, tmp_path):
    content = document(
        dataset(fields(header__frame_id="str", pose__position__x="f64"), decode="ros2"),
        [{"kind": "derive", "fields": {"v": "pose.position.x.@delta"}}],
        kind="ros2_live",
        triggers=[{"id": "t", "when": {"signal": "/pose.pose.position.x.@delta", "gt": 5}}],
    )
    run(
        content,
        root := tmp_path / "data",
        [pose(at(i), i + 50 * (i % 2), frame="ab"[i % 2]) for i in range(5)],
    )
    assert (column(stored(root), "v"), windows(root)) == ([None, None, 2, 2, 2], [])


def test_sets_of_joints_that_take_turns_are_not_mixed(recorded, thadam):
    sets = [{"name": ["hip"], "position": [1]}, {"name": ["left", "right"], "position": [3, 4]}]
    source = recorded([sent("/j", JOINTS, i / 10, **sets[i % 2]) for i in range(30)])
    status, _, errors = thadam("export", source, "/j.position.@max")
    assert (status, "hip or left" in errors, "position[hip]" in errors) == (2, True, True)
    assert set(exported(source, "v=/j.position.@norm.@delta", "/j.name")["v"]) == {None, 0}
    assert exported(source, "v=/j.position[right]")["v"] == [4] * 15


def test_an_index_means_the_name_that_the_first_message_has_there(recorded):
    states = [{"hip": 1, "knee": 2}, {"knee": 20, "hip": 10}, {"grip": 7}, {"x": 0, "hip": 100}]
    source = recorded(
        [
            sent("/j", JOINTS, i, name=[*own], position=[*own.values()])
            for i, own in enumerate(states)
        ]
    )
    assert exported(source, "v=/j.position[0]")["v"] == [1, 10, 100]
    assert exported(source, "v=/j.position[0]", start="1s")["v"] == [10, 100]
    assert exported(source, "v=/j.position[-1]")["v"] == [2, 20]


def test_each_key_of_a_nested_list_picks_at_its_own_level(recorded, tmp_path):
    kind = "control_msgs/msg/DynamicJointState"
    store = get_typestore(Stores.ROS2_JAZZY)
    for name, text in (
        ("control_msgs/msg/InterfaceValue", "string[] interface_names\nfloat64[] values"),
        (kind, "string[] joint_names\nInterfaceValue[] interface_values"),
    ):
        store.register(get_types_from_msg(text, name))

    def state(second, **joints):
        own = [{"interface_names": [*v], "values": [*v.values()]} for v in joints.values()]
        made = build(kind, {"joint_names": [*joints], "interface_values": own}, store)
        return Message("/j", kind, at(second), bytes(store.serialize_cdr(made, kind)))

    states = [
        state(0, hip={"position": 1, "effort": 5}, knee={"effort": 6, "position": 2}),
        state(1, knee={"position": 20, "effort": 60}, hip={"effort": 50, "position": 10}),
    ]
    schemas = {kind: ("ros2msg", store.generate_msgdef(kind, ros_version=2)[0])}
    source = recorded(write_mcap(tmp_path / "j.mcap", states, schemas))
    for picks, right in (
        ("[knee][position]", [2, 20]),
        ("[0][effort]", [5, 50]),
        ("[1][0]", [6, 60]),
    ):
        assert exported(source, f"v=/j.interface_values.values{picks}")["v"] == right
