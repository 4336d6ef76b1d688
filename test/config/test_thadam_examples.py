"""Each YAML example of the Thadam reference, as written there, gives the rows that it describes."""

import re
import textwrap

import pytest

from support import SECOND, T0, reference_page
from support.bags import JOINTS, json_message, message, pose
from support.pipelines import Outcome, dataset, document, fields, same, text_of

MS = 10**6


@pytest.fixture
def step(shared):
    text = reference_page(1)
    examples = {
        kind: block for block, kind in re.findall(r"(?m)^(- kind: (\w+)\n(?:  .*\n)+)", text)
    }
    assert len(examples) == 11

    def run(kind, columns, messages, base=None, **keys):
        name = re.search(r"dataset: (\w+)", examples[kind])[1]
        head = text_of(document(dataset(columns, id=name, **keys))).replace("transforms: []\n", "")
        return Outcome(
            f"{head}transforms:\n{examples[kind]}", messages, **({"base": base} if base else {})
        )

    return run


def test_the_dataset_example(shared):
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


def test_the_one_line_dataset_examples(shared):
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

    def run(keys, decode="json"):
        content = document(
            dataset(
                fields(site="str", robot="str", seq="u8") if decode == "json" else [], decode=decode
            )
        )
        head = text_of(content).replace("transforms: []\n", "")
        return Outcome(
            head + textwrap.indent(keys, "  "),
            [value if decode == "json" else pose(T0, stamp=T0 - 9)] * 2,
        )

    assert len(set(run(key)["_event_id"])) == 1
    assert len(run(f"{key}\n{dedup}").rows) == 1
    assert run(explode)["sample_idx"] == [0, 1, 0, 1]
    assert (run(micros)["_event_time"][0], run(micros)["_quality_reason"][0]) == (
        5000,
        "clock_skew",
    )
    assert run(text)["_event_time"][0] == SECOND
    assert run(header, "ros2")["_event_time"][0] == T0 - 9
    assert run(published)["_quality_reason"][0] == "missing_time"
    assert run(logged)["_event_time"][0] == T0


def test_validate(step):
    result = step(
        "validate", fields(motor_temp_c="f32"), [{"motor_temp_c": t} for t in (-40, 150, 151)]
    )
    assert (result["_quality_status"], result["_quality_flags"]) == (
        ["good", "good", "bad"],
        [0, 0, 1],
    )


def test_on_change(step):
    states = [(0, "run"), (10, "run"), (20, "stop"), (319, "stop"), (320, "stop")]
    messages = [json_message("/t", T0 + at * SECOND, {"mode": mode}) for at, mode in states]
    assert step("on_change", fields(mode="str", cycle_id="u32", program="str"), messages)[
        "_position"
    ] == [0, 2, 4]


def test_filter(step):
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


def test_sample(step):
    assert step("sample", [], [json_message("/t", T0 + i * 6 * MS, {}) for i in range(45)])[
        "_position"
    ] == [0, 20, 40]


def test_enrich(step, tmp_path):
    (tmp_path / "robots.yaml").write_text("- { robot_id: r1, payload_kg: 12.5, cell_name: weld }")
    result = step("enrich", fields(robot="str"), [{"robot": "r1"}, {"robot": "r9"}], tmp_path)
    assert (result["payload_kg"], result["cell"]) == ([12.5, None], ["weld", None])


def test_rename_project_and_cast(step):
    renamed = step("rename", fields(temp_c="f32", volts="f32"), [{"temp_c": 1, "volts": 2}])
    assert (renamed["temperature_c"], renamed["voltage_v"]) == ([1], [2])
    columns = fields(voltage_v="f32", other="str", soc_pct="f32", seq="u64")
    assert [name for name in step("project", columns, [{}]).rows[0] if name[0] != "_"] == [
        "seq",
        "soc_pct",
        "voltage_v",
    ]
    assert str(step("cast", columns, [{}]).arrow["soc_pct"].type) == "double"


def test_pose_and_joint_state(step):
    names = [f"pose__position__{a}" for a in "xyz"] + [f"pose__orientation__{a}" for a in "xyzw"]
    columns = fields(header__frame_id="str", **dict.fromkeys(names, "f64"))
    checked = step("pose", columns, [pose(T0, w=1.009), pose(T0, w=1.02)], decode="ros2")
    assert checked["_quality_reason"] == [None, "quaternion_not_unit"]
    states = [message("/j", JOINTS, T0, name=["a"], position=p) for p in ([1.0], [1.0, 2.0])]
    checked = step(
        "joint_state", fields(name="list<str>", position="list<f64>"), states, decode="ros2"
    )
    assert checked["_quality_reason"] == [None, "joint_state_length_mismatch"]


def test_window(step):
    messages = [
        json_message("/t", at * SECOND, {"motor_temp_c": t})
        for at, t in ((0, 10), (59, 20), (60, 70))
    ]
    result = step("window", fields(motor_temp_c="f32"), messages)
    assert same([result["temp_mean"], result["temp_max"]], [[15.0, 70.0], [20.0, 70.0]])
    assert result["_quality_reason"] == [None, "window_partial"]
