"""Each form of dataset and step that is shared with the Thadam edge recorder gives its rows."""

import re
import textwrap
from pathlib import Path

import pytest

from support import SECOND, T0, examples, reference_page
from support.bags import JOINTS, json_message, message, pose
from support.pipelines import Outcome, dataset, document, fields, same, text_of

MS = 10**6
POSE_COLUMNS = fields(
    header__frame_id="str",
    **{f"pose__position__{axis}": "f64" for axis in "xyz"},
    **{f"pose__orientation__{axis}": "f64" for axis in "xyzw"},
)


def open_ended(one_dataset):
    """A pipeline's text that ends with its dataset, so that YAML can be appended as written."""
    return text_of(document(one_dataset)).replace("transforms: []\n", "")


def with_keys(keys, columns, messages, decode="json"):
    """Run a dataset that has these lines among its keys."""
    return Outcome(
        open_ended(dataset(columns, decode=decode)) + textwrap.indent(keys, "  "), messages
    )


def step_runner(text):
    """A function that runs the example of one kind of step in `text`."""
    blocks = {kind: block for block, kind in re.findall(r"(?m)^(- kind: (\w+)\n(?:  .*\n)+)", text)}
    assert len(blocks) == 11

    def run(kind, columns, messages, base=Path(), **keys):
        name = re.search(r"dataset: (\w+)", blocks[kind])[1]
        head = open_ended(dataset(columns, id=name, **keys))
        return Outcome(f"{head}transforms:\n{blocks[kind]}", messages, base=base)

    return run


@pytest.fixture
def step():
    return step_runner(examples.STEPS)


def test_a_dataset_with_every_key():
    on_time = {"micros": T0 // 1000, "milliamps": 3250, "seal_tenths": [405, -15]}
    too_old = {"micros": (T0 - 9 * SECOND) // 1000}
    payload = {"report": 41, "readings": [on_time, too_old]}
    messages = [
        json_message("water/north/weir/p1/readings", T0, payload),
        json_message("water/north/weir/p1/readings", T0, payload),
        json_message("water/north/weir/p2/readings", T0, payload),
        json_message("water/north/weir/p1/readings", T0, {"readings": [on_time]}),
    ]
    head = (
        "version: 1\nsources: [{ id: broker, kind: mqtt, config: { url: 'mqtt://127.0.0.1' } }]\n"
    )
    result = Outcome(head + examples.DATASET, messages)
    names = ("station", "pump", "reading", "report", "current_a", "seals_c", "_quality_reason")
    assert [tuple(row[name] for name in names) for row in result.rows] == [
        ("weir", "p1", 0, 41, 3.25, [40.5, -1.5], None),
        ("weir", "p1", 1, 41, None, None, "clock_skew"),
        ("weir", "p2", 0, 41, 3.25, [40.5, -1.5], None),
        ("weir", "p2", 1, 41, None, None, "clock_skew"),
    ]
    assert result.tally.duplicate == 1
    assert result.rejects == {3: "decode.missing_field"}


def test_a_key_gives_a_repeated_message_its_id_and_dedup_drops_it():
    columns = fields(pump="str", report="u8")
    messages = [{"pump": "p1", "report": report} for report in (1, 1, 2)]
    key = "event_id: { key: [pump, report] }"
    first, repeat, other = with_keys(key, columns, messages)["_event_id"]
    assert first == repeat != other
    dedup = "dedup: { window: 15m, max_keys: 20k }"
    assert with_keys(f"{key}\n{dedup}", columns, messages)["report"] == [1, 2]


def test_explode():
    keys = "explode: { path: /readings, index_field: reading }"
    assert with_keys(keys, [], [{"readings": [{}, {}, {}]}] * 2)["reading"] == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("form", "time", "reason"),
    [
        ("field: /micros, unit: us, domain: utc, max_skew: 8s", 12_000, "clock_skew"),
        ('field: /local, unit: rfc3339, default_offset: "+05:30", domain: utc', 4 * SECOND, None),
        ("attr: mcap.publish_time, unit: ns, domain: utc, max_skew: 8s", None, "missing_time"),
        ("attr: mcap.log_time, unit: ns, domain: utc", T0, None),
    ],
)
def test_a_time_from_a_field_or_an_attribute(form, time, reason):
    messages = [{"micros": 12, "local": "1970-01-01T05:30:04"}]
    result = with_keys(f"time: {{ {form} }}", [], messages)
    assert result["_event_time"] == [time]
    assert result["_quality_reason"] == [reason]


def test_a_time_from_a_header():
    keys = "time: { field: /header.stamp, unit: ns, domain: utc, max_skew: 8s }"
    assert with_keys(keys, [], [pose(T0, stamp=T0 - 70)], "ros2")["_event_time"] == [T0 - 70]


def test_validate(step):
    messages = [{"pressure_bar": value} for value in (-2, -1, 16, 17)]
    result = step("validate", fields(pressure_bar="f32"), messages)
    assert result["_quality_status"] == ["bad", "good", "good", "bad"]
    assert result["_quality_flags"] == [1, 0, 0, 1]


def test_on_change(step):
    settings = {0: "open", 5: "open", 30: "shut", 149: "shut", 150: "shut"}
    messages = [json_message("/t", T0 + at * SECOND, {"setting": s}) for at, s in settings.items()]
    result = step("on_change", fields(setting="str", strokes="u32", operator="str"), messages)
    assert result["_position"] == [0, 2, 4]


def test_filter(step):
    messages = [
        {"severity": "note", "station": "weir", "depth_m": 8},
        {"severity": "fault", "station": "weir", "depth_m": 1},
        {"severity": "fault", "station": "lock", "depth_m": 3},
        {"severity": "fault", "station": "lock", "depth_m": 2},
        {"severity": None, "station": "lock", "depth_m": 8},
    ]
    result = step("filter", fields(severity="str", station="str", depth_m="f32"), messages)
    assert result["_position"] == [1, 2, 4]


def test_sample(step):
    messages = [json_message("/t", T0 + i * 10 * MS, {}) for i in range(20)]
    assert step("sample", [], messages)["_position"] == [0, 8, 16]


def test_enrich(step, tmp_path):
    (tmp_path / "inventory.yaml").write_text("- { tag: p1, lift_m: 7.5, made_by: acme }")
    result = step("enrich", fields(pump="str"), [{"pump": "p1"}, {"pump": "p5"}], tmp_path)
    assert result["lift_m"] == [7.5, None]
    assert result["maker"] == ["acme", None]


def test_rename(step):
    result = step("rename", fields(p="f32", amps="f32"), [{"p": 6, "amps": 3}])
    assert result["pressure_bar"] == [6]
    assert result["current_a"] == [3]


def test_project(step):
    columns = fields(current_a="f32", remark="str", depth_m="f32", report="u64")
    (row,) = step("project", columns, [{}]).rows
    assert [name for name in row if name[0] != "_"] == ["report", "depth_m", "current_a"]


def test_cast(step):
    assert str(step("cast", fields(depth_m="f32"), [{}]).arrow["depth_m"].type) == "double"


def test_pose(step):
    result = step("pose", POSE_COLUMNS, [pose(T0, w=1.04), pose(T0, w=1.06)], decode="ros2")
    assert result["_quality_reason"] == [None, "quaternion_not_unit"]


def test_joint_state(step):
    states = [message("/j", JOINTS, T0, name=["l", "r"], position=p) for p in ([0.1, 0.2], [0.1])]
    columns = fields(name="list<str>", position="list<f64>")
    result = step("joint_state", columns, states, decode="ros2")
    assert result["_quality_reason"] == [None, "joint_state_length_mismatch"]


def test_window(step):
    pressures = {0: 2, 119: 5, 120: 9}
    messages = [json_message("/t", at * SECOND, {"pressure_bar": p}) for at, p in pressures.items()]
    result = step("window", fields(pressure_bar="f32"), messages)
    assert result["usual"] == [3.5, 9.0]
    assert result["highest"] == [5.0, 9.0]
    assert result["_quality_reason"] == [None, "window_partial"]


@pytest.mark.usefixtures("shared")
class TestTheReferencePages:
    """An extra check: each YAML example of the Thadam reference is read from there, and run."""

    @pytest.fixture
    def step(self):
        return step_runner(reference_page(1))

    def test_the_dataset_example(self):
        example = re.search(r"(?m)^datasets:\n(  .*\n)+", reference_page(0))[0]
        sample = {"ts_us": T0 // 1000, "voltage_mv": 24500, "temps_dc": [215, -5]}
        payload = {"seq": 7, "samples": [sample, {"ts_us": T0 // 1000 - 6 * 10**6}]}
        topics = ["s1/r1", "s1/r1", "s1/r2"]
        messages = [json_message(f"thadam-demo/v1/{t}/telemetry", T0, payload) for t in topics]
        messages.append(json_message("thadam-demo/v1/s1/r1/telemetry", T0, {"samples": [sample]}))
        head = "version: 1\nsources: [{ id: fleet-mqtt, kind: mqtt, config: { url: 'mqtt://127.0.0.1' } }]\n"
        result = Outcome(head + example, messages)
        names = ("site", "robot", "sample_idx", "seq", "voltage_v", "temps_c", "_quality_reason")
        assert [tuple(row[name] for name in names) for row in result.rows] == [
            ("s1", robot, *rest)
            for robot in ("r1", "r2")
            for rest in [(0, 7, 24.5, [21.5, -0.5], None), (1, 7, None, None, "clock_skew")]
        ]
        assert (result.tally.duplicate, result.rejects) == (1, {3: "decode.missing_field"})

    def test_the_one_line_dataset_examples(self):
        lines = re.findall(
            r"(?m)^(?:time|event_id|dedup|explode): \{.*",
            reference_page(0),
        )
        key, dedup, explode, micros, text, header, published, logged = lines
        value = {
            "site": "s",
            "robot": "r",
            "seq": 1,
            "samples": [{}, {}],
            "ts_us": 5,
            "ts": "1970-01-01T02:00:01",
        }
        columns = fields(site="str", robot="str", seq="u8")

        def run(keys):
            return with_keys(keys, columns, [value] * 2)

        assert len(set(run(key)["_event_id"])) == 1
        assert len(run(f"{key}\n{dedup}").rows) == 1
        assert run(explode)["sample_idx"] == [0, 1, 0, 1]
        assert (run(micros)["_event_time"][0], run(micros)["_quality_reason"][0]) == (
            5000,
            "clock_skew",
        )
        assert run(text)["_event_time"][0] == SECOND
        assert with_keys(header, [], [pose(T0, stamp=T0 - 9)], "ros2")["_event_time"][0] == T0 - 9
        assert run(published)["_quality_reason"][0] == "missing_time"
        assert run(logged)["_event_time"][0] == T0

    def test_validate(self, step):
        result = step(
            "validate", fields(motor_temp_c="f32"), [{"motor_temp_c": t} for t in (-40, 150, 151)]
        )
        assert (result["_quality_status"], result["_quality_flags"]) == (
            ["good", "good", "bad"],
            [0, 0, 1],
        )

    def test_on_change(self, step):
        states = [(0, "run"), (10, "run"), (20, "stop"), (319, "stop"), (320, "stop")]
        messages = [json_message("/t", T0 + at * SECOND, {"mode": mode}) for at, mode in states]
        assert step("on_change", fields(mode="str", cycle_id="u32", program="str"), messages)[
            "_position"
        ] == [0, 2, 4]

    def test_filter(self, step):
        events = [
            ("debug", "plant-2", 50),
            ("info", "plant-2", 1),
            ("info", "x", 10),
            ("info", "x", 9),
            (None, "x", 99),
        ]
        messages = [dict(zip(("level", "site", "soc_pct"), event, strict=True)) for event in events]
        assert step("filter", fields(level="str", site="str", soc_pct="f32"), messages)[
            "_position"
        ] == [1, 2, 4]

    def test_sample(self, step):
        assert step("sample", [], [json_message("/t", T0 + i * 6 * MS, {}) for i in range(45)])[
            "_position"
        ] == [0, 20, 40]

    def test_enrich(self, step, tmp_path):
        (tmp_path / "robots.yaml").write_text(
            "- { robot_id: r1, payload_kg: 12.5, cell_name: weld }"
        )
        result = step("enrich", fields(robot="str"), [{"robot": "r1"}, {"robot": "r9"}], tmp_path)
        assert (result["payload_kg"], result["cell"]) == ([12.5, None], ["weld", None])

    def test_rename_project_and_cast(self, step):
        renamed = step("rename", fields(temp_c="f32", volts="f32"), [{"temp_c": 1, "volts": 2}])
        assert (renamed["temperature_c"], renamed["voltage_v"]) == ([1], [2])
        columns = fields(voltage_v="f32", other="str", soc_pct="f32", seq="u64")
        assert [name for name in step("project", columns, [{}]).rows[0] if name[0] != "_"] == [
            "seq",
            "soc_pct",
            "voltage_v",
        ]
        assert str(step("cast", columns, [{}]).arrow["soc_pct"].type) == "double"

    def test_pose_and_joint_state(self, step):
        checked = step("pose", POSE_COLUMNS, [pose(T0, w=1.009), pose(T0, w=1.02)], decode="ros2")
        assert checked["_quality_reason"] == [None, "quaternion_not_unit"]
        states = [message("/j", JOINTS, T0, name=["a"], position=p) for p in ([1.0], [1.0, 2.0])]
        checked = step(
            "joint_state", fields(name="list<str>", position="list<f64>"), states, decode="ros2"
        )
        assert checked["_quality_reason"] == [None, "joint_state_length_mismatch"]

    def test_window(self, step):
        messages = [
            json_message("/t", at * SECOND, {"motor_temp_c": t})
            for at, t in ((0, 10), (59, 20), (60, 70))
        ]
        result = step("window", fields(motor_temp_c="f32"), messages)
        assert same([result["temp_mean"], result["temp_max"]], [[15.0, 70.0], [20.0, 70.0]])
        assert result["_quality_reason"] == [None, "window_partial"]
