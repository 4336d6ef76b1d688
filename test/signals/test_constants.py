"""Constants by name, from a bag, a data folder and a step; and the names of pal_statistics."""

import shutil

import pytest
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import thadam_ros
from demo.messages import Message, build
from support import ROOT, SECOND, T0
from support.bags import db3, message, write_mcap
from support.capture import capturing
from support.incidents import windows
from support.pipelines import Outcome, dataset, document, fields, plain, save
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UsageError
from thadam_ros.wal.received import Received, Stream

BATTERY = "sensor_msgs/msg/BatteryState"
HEADER = "std_msgs/Header header\n"
CUSTOM = {
    "pal_statistics_msgs/msg/StatisticsNames": HEADER + "string[] names\nuint32 names_version",
    "pal_statistics_msgs/msg/StatisticsValues": HEADER + "float64[] values\nuint32 names_version",
    "own/msg/Mode": "uint8 mode",
}
STORE = get_typestore(Stores.ROS2_JAZZY)
for _name, _text in CUSTOM.items():
    STORE.register(get_types_from_msg(_text, _name))
SCHEMAS = {name: ("ros2msg", STORE.generate_msgdef(name, ros_version=2)[0]) for name in CUSTOM}


def custom(topic, kind, seconds, **values):
    data = STORE.serialize_cdr(build(kind, values, STORE), kind)
    return Message(topic, kind, T0 + round(seconds * SECOND), bytes(data))


def batteries():
    states = [(1, 1), (2, 2), (77, 1)]
    return [
        message(
            "/battery",
            BATTERY,
            T0 + i * SECOND,
            power_supply_status=status,
            power_supply_health=health,
        )
        for i, (status, health) in enumerate(states)
    ]


@pytest.mark.parametrize("kind", ["mcap", "no definitions", "portable copy"])
def test_a_label_is_of_the_fields_own_family(kind, tmp_path):
    source = (
        db3(tmp_path / "a.db3", batteries())
        if kind == "no definitions"
        else write_mcap(tmp_path / "a.mcap", batteries())
    )
    if kind == "portable copy":
        thadam_ros.convert(source, source := tmp_path / "out", portable=True)
        shutil.rmtree(source / "state")
    signals = ["s=/battery.power_supply_status.@label", "h=/battery.power_supply_health.@label"]
    table = thadam_ros.export(
        source, [*signals, "c=POWER_SUPPLY_STATUS_CHARGING == /battery.power_supply_status"]
    )
    assert table["s"].to_pylist() == [
        "POWER_SUPPLY_STATUS_CHARGING",
        "POWER_SUPPLY_STATUS_DISCHARGING",
        None,
    ]
    assert table["h"].to_pylist()[:2] == [
        "POWER_SUPPLY_HEALTH_GOOD",
        "POWER_SUPPLY_HEALTH_OVERHEAT",
    ]
    assert table["c"].to_pylist() == [True, False, False]
    with pytest.raises(UsageError, match="did you mean 'POWER_SUPPLY_STATUS_FULL'"):
        thadam_ros.find(source, "/battery.power_supply_status == POWER_SUPPLY_STATUS_FUL")


def test_each_recording_has_its_own_constants_in_one_schema_version(tmp_path):
    texts = ["uint8 mode", "uint8 AUTO=1\nuint8 mode", "uint8 AUTO=2\nuint8 mode"]
    for number, text in enumerate(texts):
        modes = [custom("/m", "own/msg/Mode", 100 * number + mode, mode=mode) for mode in range(4)]
        bag = write_mcap(tmp_path / f"run{number}.mcap", modes, {"own/msg/Mode": ("ros2msg", text)})
        thadam_ros.convert(bag, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out/parquet").iterdir()] == ["m"]
    spans = thadam_ros.find(tmp_path / "out", "/m.mode == AUTO", recording=["run1", "run2"])
    assert spans["t"].to_pylist() == [1, 2]
    with pytest.raises(UsageError, match="no constants are known"):
        thadam_ros.find(tmp_path / "out", "/m.mode == AUTO")


def test_a_folder_of_an_older_release_says_that_it_has_none():
    with pytest.raises(thadam_ros.ThadamError, match="older release; write a number"):
        thadam_ros.export(ROOT / "test/storage/format_1", "changes/d.v == ONE")


def test_derive_takes_constants_and_a_wrong_one_stops_the_conversion(tmp_path, thadam):
    def content(constant):
        made = {"label": "status.@label", "charging": f"status == {constant}"}
        columns = fields(status={"type": "u8", "from": "/power_supply_status"})
        return document(
            dataset(columns, "/battery", decode="ros2"), [{"kind": "derive", "fields": made}]
        )

    result = Outcome(content("POWER_SUPPLY_STATUS_CHARGING"), batteries(), restarts=[1])
    assert (result["label"][1], result["charging"]) == (
        "POWER_SUPPLY_STATUS_DISCHARGING",
        [True, False, False],
    )
    bag = write_mcap(tmp_path / "a.mcap", batteries())
    wrong = save(tmp_path / "p.yaml", content("CHARGING"))
    for command in (("validate", wrong), ("run", wrong, "--data-dir", tmp_path / "out")):
        status, _, errors = thadam(*command, "--bag", bag)
        assert status and "there is no constant CHARGING" in errors


def statistics():
    """The names come after the first values, change places, and are used again after a restart."""

    def names(seconds, version, *listed):
        return custom(
            "/cm/names",
            "pal_statistics_msgs/msg/StatisticsNames",
            seconds,
            names=listed,
            names_version=version,
        )

    def values(seconds, version, *listed):
        return custom(
            "/cm/values",
            "pal_statistics_msgs/msg/StatisticsValues",
            seconds,
            values=listed,
            names_version=version,
        )

    hip, knee = "state.hip/position", "state.knee/position"
    return [
        *(values(0, 1, 1, 10), names(0.5, 1, hip, knee), values(1, 1, 2, 20)),
        *(names(2, 2, knee, hip), values(3, 2, 30, 3), values(3.5, 9, 0, 0)),
        *(names(4, 1, knee), values(5, 1, 40)),
    ]


def test_statistics_are_named_as_joints_are(recorded, tmp_path):
    source = recorded(write_mcap(tmp_path / "a.mcap", statistics(), SCHEMAS))
    table = thadam_ros.export(source, "k=/cm/values.values[state.knee/position]")
    assert table["k"].to_pylist() == [10, 20, 30, 40]
    summary = thadam_ros.export(source, "v=/cm/values.values[*]", summary=True)
    assert summary.select(["signal", "max"]).to_pydict() == {
        "signal": ["v.state.hip/position", "v.state.knee/position"],
        "max": [3, 40],
    }
    spans = plain(thadam_ros.find(source, "/cm/values.values[*] > 25"))
    assert [(own["series"], own["t"]) for own in spans] == [("state.knee/position", 3)]


def test_the_node_knows_those_names_after_a_restart(tmp_path):
    trigger = {
        "id": "t",
        "when": "/cm/values.values[state.knee/position] > 25",
        "before": "0s",
        "after": "0s",
    }
    content = document(
        dataset(fields(names_version="u32"), "/cm/values", decode="ros2"),
        kind="ros2_live",
        triggers=[trigger],
    )
    for part in (statistics()[:4], statistics()[4:]):
        with capturing(content, tmp_path) as capture:
            for topic, kind, time, data in part:
                stream = Stream(Channel(topic, kind, "cdr", "ros2msg", SCHEMAS[kind][1].encode()))
                capture.put(Received.of(stream, [data], [time]))
    assert [own[1] for own in windows(tmp_path)] == [3]
