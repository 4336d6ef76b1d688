import json
import re

import jsonschema
import pytest
import yaml

from support import ROOT
from support.bags import poses, write_mcap
from support.pipelines import dataset, document, fields, mistakes, parse, save, sink
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.system.text import YamlError, read_yaml

GOOD = """\
version: 1
sources:
  - { id: robot, kind: ros2_live }
datasets:
  - id: joints
    match: { source: robot, topic: /joint_states }
    decode: ros2
    time: { field: /header.stamp, unit: ns, domain: utc, max_skew: 5s }
    fields:
      - { id: 1000, name: name, type: "list<str>" }
      - { id: 1001, name: position, type: "list<f64>" }
      - { id: 1002, name: speed, type: f64, from: /velocity/0 }
transforms:
  - { kind: joint_state, dataset: joints }
  - { kind: validate, dataset: joints, rules: [{ field: position, min: -1e-3 }] }
  - { kind: sample, dataset: joints, every_n: 10 }
"""
EXAMPLES = sorted((ROOT / "config").glob("*.yaml"))


def test_five_mistakes_are_reported_together_with_lines_and_remedies(tmp_path, thadam):
    text = GOOD
    for right, wrong in (
        ("decode", "decod"),
        ("5s", "5"),
        ("type: f64", "type: float64"),
        ("field: position", "field: positon"),
        ("sample", "sampel"),
    ):
        text = text.replace(right, wrong)
    status, out, errors = thadam("validate", save(tmp_path / "p.yaml", text))
    assert (status, out) == (2, "")
    assert errors.replace(f"error: {tmp_path}/", "").splitlines() == [
        "p.yaml:7: datasets[0].decod: there is no key 'decod' here; did you mean 'decode'? [config.unknown_key]",
        "p.yaml:8: datasets[0].time.max_skew: 5 is not a duration; write a number and a unit, like 100ms or 1.5h [config.invalid]",
        "p.yaml:12: datasets[0].fields[2].type: there is no type 'float64'; did you mean 'f64'? [config.invalid]",
        "p.yaml:15: transforms[1].rules[0].field: there is no column 'positon'; did you mean 'position'? [config.unknown_name]",
        "p.yaml:16: transforms[2]: there is no kind 'sampel' here; did you mean 'sample'? [config.invalid]",
    ]


@pytest.mark.parametrize(
    ("right", "wrong", "line"),
    [
        ("version: 1\n", "", 1),
        ("version: 1", "version: 2", 1),
        ("ros2_live", "ros2", 3),
        ("name: speed", "name: ../x", 12),
        ("source: robot", "source: robt", 6),
        ("/joint_states", "/a/#/b", 6),
        ("id: 1001", "id: 7", 11),
        ("id: 1001", "id: 1000", 11),
        ("name: position,", "nme: position,", 11),
        ('position, type: "list<f64>"', "position", 11),
        ("every_n: 10", "every_n: 0", 16),
        ("    decode: ros2\n", "    decode: ros2\n    decode: json\n", 8),
        ("    decode", "\tdecode", 7),
        ("topic: /joint_states", "topic: '${env:NO_SUCH}'", 6),
        ("    match: { source: robot, topic: /joint_states }\n", "", 5),
        ("rules: [{ field: position, min: -1e-3 }]", "rules: 3", 15),
    ],
)
def test_one_mistake_gives_one_message(right, wrong, line):
    (message,) = mistakes(GOOD.replace(right, wrong)).splitlines()
    assert message.startswith(f"p.yaml:{line}: ")


def test_no_value_of_any_kind_anywhere_ends_in_a_traceback(sweep):
    from thadam_ros.model.errors import ConfigError

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], (dict, list)) and key != "fields":
                yield from places(node[key])

    outcomes = []
    for path in (ROOT / "config/fleet.yaml", ROOT / "config/arm.yaml"):
        content = yaml.safe_load(path.read_text())
        for node, key in sweep(list(places(content)), 15):
            kept = node[key]
            for node[key] in (None, -1, "x", [], [[]], {}, {"a": 1}):
                try:
                    parse(content, path.parent)
                    outcomes.append("accepted")
                except ConfigError:
                    outcomes.append("refused")
            node[key] = kept
    assert outcomes.count("refused") > len(outcomes) / 2


def test_yaml_is_read_by_the_1_2_rules():
    value, _ = read_yaml(
        "a: [on, no, 010, 1e-3, 0x1F, ~, '1', 1_000, 12:30]\nnull: true\nb: &x {c: 1}\nd: {<<: *x, e: 2}"
    )
    assert value == {
        "a": ["on", "no", 10, 0.001, 31, None, "1", "1_000", "12:30"],
        "null": True,
        "b": {"c": 1},
        "d": {"c": 1, "e": 2},
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    (tmp_path / "p.yaml").write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert Pipeline.load(tmp_path / "p.yaml").config_hash == parse(GOOD).config_hash


def test_the_hash_follows_the_settings_and_not_their_spelling():
    respelt = (
        GOOD.replace("5s", "5000ms")
        .replace("/header.stamp, unit: ns, domain: utc", "/header/stamp")
        .replace("-1e-3", "-0.001")
        .replace("name: name,", "from: /name, name: name,")
        .replace("every_n: 10", "every_n: 0.01k, by: []")
    ) + "sinks: [{ id: parquet, kind: parquet }]\n"
    assert (
        parse(respelt).config_hash
        == parse(GOOD).config_hash
        != parse(GOOD.replace("5s", "6s")).config_hash
    )
    spelt_out = sink(timestamp_unit="micros", unsigned="signed", column_names="underscore")
    assert (
        len(
            {
                parse(document(dataset([]), sinks=[s])).config_hash
                for s in (sink(portable=True), spelt_out)
            }
        )
        == 1
    )


def test_paths_and_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", "x: y")
    monkeypatch.setenv("HOME", "/home/r")
    assert (
        parse(GOOD + "pipeline: { data_dir: 'out/${env:WHERE}' }", tmp_path).data_dir
        == tmp_path / "out/x: y"
    )
    assert str(parse(GOOD + "pipeline: { data_dir: ~/d }", tmp_path).data_dir) == "/home/r/d"


def test_keys_that_mean_nothing_here_only_warn(caplog):
    content = document(
        dataset([]),
        source={"pace": 1, "decode": "x"},
        runtime={},
        observability={},
        sinks=[sink(max_open_files=1)],
    )
    assert parse(content).tables
    assert caplog.text.count("has no effect") == 5


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (document(dataset([]), sinks=[sink("WAL")]), "is taken"),
        (document([dataset([], id="a"), dataset([], id="A")]), "collides"),
        (
            document(dataset(fields(a__b="i8", a_b="i8")), sinks=[sink(portable=True)]),
            "are both a_b",
        ),
        (
            document(dataset(fields(ingest__date="i8")), sinks=[sink(portable=True)]),
            "are both ingest_date",
        ),
        (document(dataset([]), wal={"fsync": "sometimes"}), "fsync policy"),
        (document(dataset([]), source={"start": "2026-01-01"}), "is not a time"),
        (document([], kind="ros2_live"), "no datasets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_work(content, words):
    assert words in mistakes(content)


def levels(count):
    return {f"l{i}": {"id": 100 + i, "template": "x"} for i in range(count)}


@pytest.mark.parametrize(
    ("make", "last", "beyond"),
    [
        (lambda n: dataset(fields(**{f"f{i}": "i8" for i in range(n)})), 4096, 4097),
        (lambda n: dataset([], identity=levels(n)), 32, 33),
        (lambda n: dataset(fields(v="list<" * n + "i8" + ">" * n)), 8, 9),
        (lambda n: dataset(fields(n, v="i8")), 1000, 999),
        (lambda n: dataset(fields(n, v="i8")), 4_194_303, 4_194_304),
        (lambda n: dataset([], identity={"a": {"id": n, "template": "x"}}), 100, 99),
        (lambda n: dataset([], identity={"a": {"id": n, "template": "x"}}), 199, 200),
        (lambda n: dataset([], id="a" * n), 128, 129),
    ],
)
def test_limits_of_a_dataset(make, last, beyond):
    assert parse(document(make(last))).tables
    assert len(mistakes(document(make(beyond))).splitlines()) == 1


def test_limits_of_the_file(tmp_path, thadam):
    padded = GOOD + "#" * (4 * 2**20 - len(GOOD))
    assert thadam("validate", save(tmp_path / "p.yaml", padded))[0] == 0
    assert "4 MiB" in thadam("validate", save(tmp_path / "p.yaml", padded + "#"))[2]
    assert read_yaml("[" * 32 + "]" * 32)
    with pytest.raises(YamlError, match="deeper than 32"):
        read_yaml("[" * 33 + "]" * 33)
    aliases = f"a: &a [{'1,' * 999}]\nb: [{'*a,' * 500}]\n"
    assert len(read_yaml(aliases)[0]["b"]) == 500
    with pytest.raises(YamlError, match="aliases expand"):
        read_yaml(aliases + "c: *a")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_shipped_pipelines_are_valid_and_survive_being_stored(path, thadam):
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(thadam("schema")[1]))
    pipeline = Pipeline.load(path)
    restored = Pipeline.restore(json.loads(json.dumps(pipeline.stored())))
    assert (restored.config_hash, restored.stored()) == (pipeline.config_hash, pipeline.stored())


def test_validate_shows_columns_hash_and_memory(tmp_path, thadam):
    def estimate(keys):
        content = document(
            dataset(
                fields(k="u8"), event_id={"key": ["k"]}, dedup={"window": "1s", "max_keys": keys}
            )
        )
        out = thadam("validate", save(tmp_path / "p.yaml", content), "--verbose")[1]
        assert re.search(r"1000 +k +u8", out)
        assert parse(content).config_hash in out
        return float(re.search(r"memory estimate: ([\d.]+) MiB", out)[1])

    assert estimate("1m") - estimate(1) >= 48e6 / 2**20


def test_validate_checks_pointers_against_a_bag(tmp_path, thadam):
    columns = fields(
        x={"type": "f64", "from": "/pose.positon.x"},
        header__frame_id="f64",
        pose__position__y="f32",
    )
    config = save(tmp_path / "p.yaml", document(dataset(columns, decode="ros2")))
    assert thadam("validate", config)[0] == 0
    status, _, errors = thadam(
        "validate", config, "--bag", write_mcap(tmp_path / "a.mcap", poses(1))
    )
    first, second = errors.splitlines()
    assert (status, "nearest is /pose.position.x" in first, "declare it as str" in second) == (
        2,
        True,
        True,
    )
