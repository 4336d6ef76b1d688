"""Steps from other packages, and steps on the tables that are generated."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

import thadam_ros
from demo.messages import message
from demo.sample_bags import write_sample_bags
from support import ROOT, SECOND, T0
from support.bags import json_message, poses, write_mcap
from support.capture import automatic, capturing, health_of, live, put, put_messages
from support.folders import parquet_files
from support.integers import INT32, logged
from support.manual import DOCS, blocks, saved_files
from support.pipelines import (
    Outcome,
    assert_adds_up,
    column,
    dataset,
    document,
    fields,
    mistakes,
    parse,
    save,
    stored,
)
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.conversion import runner
from thadam_ros.transforms.kinds import step_of

EXAMPLE = ROOT / "examples/odometer"
VALUES = dataset(fields(v="i32"))


def register(folder, name, **kinds):
    (info := folder / f"{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{kind} = {place}" for kind, place in kinds.items()]
    (info / "entry_points.txt").write_text("\n".join(["[thadam_ros.transforms]", *lines]))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages, one of which is broken."""
    names = ("Lookahead", "Keep", "Defaulted", "Forgetful", "Tabular", "Raising")
    names += ("Counter", "Silent", "Doubling", "Undeclared", "Halves", "Exiting", "Hoarder", "Typo")
    register(folder := tmp_path / "site", "mine", **{n.lower(): f"my_steps:{n}" for n in names})
    register(folder, "broken", broken="broken_steps:Step", sample="os:system", plain="os:getcwd")
    shutil.copy(Path(__file__).with_name("new_step.py"), folder / "my_steps.py")
    (folder / "broken_steps.py").write_text("import no_such_library")
    monkeypatch.syspath_prepend(folder)
    yield folder
    step_of.cache_clear()


@pytest.fixture(scope="module")
def installed_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "site", source]
    subprocess.run(pip, check=True)
    return folder / "site"


@pytest.fixture
def example(installed_example, monkeypatch):
    monkeypatch.syspath_prepend(installed_example)
    monkeypatch.setenv("PYTHONPATH", str(installed_example), prepend=os.pathsep)
    yield
    step_of.cache_clear()


def test_the_manuals_example(example, tmp_path, thadam, monkeypatch):
    page = DOCS / "writing-a-transform.md"
    assert blocks(page, "python") == [(EXAMPLE / "odometer.py").read_text()]
    assert blocks(page, "text")[0] in (EXAMPLE / "setup.py").read_text()
    monkeypatch.chdir(tmp_path)
    write_sample_bags(tmp_path)
    for name, text in saved_files(page).items():
        save(tmp_path / name, text + "pipeline: { min_free_disk: 1MiB }\n")
    assert thadam(*blocks(page, "bash")[-1].split()[1:])[0] == 0
    rows = stored(tmp_path / "out", "odom")
    places = [(row["pose.pose.position.x"], row["pose.pose.position.y"]) for row in rows]
    assert rows[-1]["distance"] == pytest.approx(sum(map(math.dist, places, places[1:])))
    assert rows[-1]["distance"] > 5


POINTS = [(n / 10 + 5 * (n > 150), math.sin(n / 7)) for n in range(300)]
DRIVEN = document(
    dataset(fields(x="f64", y="f64"), "/p", decode="ros2"),
    [{"kind": "odometer", "x": "x", "y": "y"}],
    kind="ros2_live",
)


@pytest.mark.live
def test_the_example_gives_the_same_rows_across_a_kill(example, robot):
    from geometry_msgs.msg import Point

    for start in (0, 100, 200):
        node = robot.capture(DRIVEN)
        publisher = robot.publisher(Point, "/p", subscribers=0, latched=True)
        for number in range(start, start + 100):
            publisher.publish(Point(x=POINTS[number][0], y=POINTS[number][1]))
            if number == 50:
                logged(robot, 51, "/p")
                assert robot.call("flush").success
        logged(robot, start + 100, "/p")
        robot.stop(node, signal.SIGKILL)
        robot.node.destroy_publisher(publisher)
    subprocess.run([sys.executable, "-m", "thadam_ros", "recover", robot.data], check=True)
    kind = "geometry_msgs/msg/Point"
    unbroken = Outcome(DRIVEN, [message("/p", kind, T0, x=x, y=y) for x, y in POINTS])
    for name in ("distance", "_quality_reason"):
        assert column(stored(robot.data), name) == unbroken[name]
    assert unbroken["_quality_reason"].count("jumped") == 1


def test_a_plugins_options_are_checked_and_are_in_the_schema(site, thadam):
    text = "version: 1\nsources: [{id: in, kind: rosbag2}]\ndatasets: %s\ntransforms:\n"
    step = "  - kind: lookahead\n    dataset: d\n    feild: w\n    rows: 1\n"
    told = mistakes(text % json.dumps([VALUES]) + step)
    assert ":7: transforms[0].feild: there is no key 'feild' here; did you mean 'field'?" in told
    assert "there is no column 'w'" in told
    assert "keep[0]" in mistakes(document(VALUES, [{"kind": "keep", "keep": ["x"]}]))

    status, output, errors = thadam("schema")
    assert (status, "'broken' cannot be loaded" in errors) == (0, True)
    validator = jsonschema.Draft202012Validator(json.loads(output))
    steps = ({"kind": "lookahead", "field": "v", "rows": rows} for rows in (1, "many"))
    assert [validator.is_valid(document(VALUES, [step])) for step in steps] == [True, False]


@pytest.mark.parametrize(
    ("kind", "told"),
    [
        ("broken", "cannot be loaded from broken_steps:Step: ModuleNotFoundError"),
        ("plain", "not a subclass of Step"),
        ("defaulted", "gives kind no default"),
        ("lookahed", "did you mean 'lookahead'?"),
        ("os:system", "there is no kind 'os:system' here; install the package that has it"),
        ("raising", "the step raising of d cannot be made: KeyError('oops')"),
        ("forgetful", "the step forgetful of d gave rows without the column w"),
        ("tabular", "the step tabular of d gave a Table"),
        ("silent", "returned None"),
        ("doubling", "gave rows out of order"),
        ("undeclared", "adds the column n; declare it"),
        ("halves", "gave n as double, and has declared i64"),
        ("exiting", "raised SystemExit(0) at my_steps.py:"),
        ("hoarder", "still holds rows after finish"),
    ],
)
def test_a_faulty_plugin_breaks_only_the_pipelines_that_name_it(kind, told, site, tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", [json_message("/t", T0, {"v": v}) for v in (1, 2)])
    for step, status in (({"kind": kind}, 2), ({"kind": "sample", "every_n": 2}, 0)):
        config = save(tmp_path / "p.yaml", document(VALUES, [step]))
        done = thadam("convert", bag, "--config", config, "-o", tmp_path / str(status))
        assert (done[0], told in done[2]) == (status, bool(status))


def test_a_row_that_makes_a_plugin_raise_is_counted_by_no_state(site, tmp_path, thadam):
    outcome = Outcome(document(VALUES, [{"kind": "counter"}]), [{"v": v} for v in (1, 13, 2, 3)])
    assert (outcome["v"], outcome["n"]) == ([1, 2, 3], [0, 1, 2])
    for rows, status in ((1, 0), (200, 1)):
        bag = write_mcap(tmp_path / "a.mcap", [json_message("/t", T0, {"v": 1})] * rows)
        config = save(tmp_path / "p.yaml", document(VALUES, [{"kind": "typo"}]))
        done = thadam("convert", bag, "--config", config, "-o", tmp_path / str(rows))
        assert (done[0], "typo of d raised KeyError at my_steps.py:" in done[2]) == (status, True)


WINDOW = {"kind": "window", "size": "1s", "aggregates": [{"field": "v", "fn": "max", "as": "v"}]}


@pytest.mark.parametrize("later", [[], [WINDOW]])
def test_a_step_that_hangs_is_an_error(later, site, tmp_path, monkeypatch):
    with capturing(live(steps=[{"kind": "keep"}, *later]), tmp_path) as capture:
        told = []
        monkeypatch.setattr(step_of("keep"), "apply", lambda _, rows, __: look() or rows)

        def look():
            next(iter(capture.builder.tables)).writer.busy_since -= 60
            told.append(health_of(capture))

        put(capture, [1])
        capture.step()
        assert (told[0][0], "a step of parquet/d does not return" in told[0][1]) == (2, True)
        assert health_of(capture)[0] == 0


def test_an_upgrade_that_changes_a_columns_type_costs_no_backlog(
    site, tmp_path, thadam, monkeypatch
):
    with capturing(live(steps=[{"kind": "counter"}]), tmp_path / "r", crash=True) as capture:
        put(capture, [1])
        capture.flush()
        put(capture, [2])
    with monkeypatch.context() as upgrade:
        upgrade.setattr(step_of("counter"), "column_type", "str")
        status, _, errors = thadam("recover", tmp_path / "r")
        assert (status, "was n: i64 and is now n: str" in errors) == (1, True)
    assert (thadam("recover", tmp_path / "r")[0], column(stored(tmp_path / "r"), "n")) == (
        0,
        [0, 1],
    )


def test_a_kind_that_two_packages_offer(site):
    register(site, "other", keep="other:Keep")
    assert "is both" in mistakes(document(VALUES, [{"kind": "keep"}]))


def test_options_of_any_type_are_stored_and_dropped_rows_are_counted(site):
    content = document(VALUES, [{"kind": "keep", "keep": [9, 1], "place": "a", "every": "2s"}])
    pipeline = parse(content)
    again = Pipeline.restore(json.loads(json.dumps(pipeline.stored())))
    assert (again.config_hash, again.options.transforms[0].every) == (
        pipeline.config_hash,
        2 * SECOND,
    )
    outcome = Outcome(content, [{"v": v} for v in range(10)])
    assert (outcome["v"], outcome.tally.filtered) == ([1, 9], 8)


def test_without_its_plugin_a_backlog_waits_and_finished_files_do_not(site, tmp_path, thadam):
    def install(is_there):
        there = site / "mine-1.0.dist-info"
        gone = site / "gone"
        gone.rename(there) if is_there else there.rename(gone)
        step_of.cache_clear()

    kept = live(steps=[{"kind": "keep", "keep": [0, 2, 4]}])
    with capturing(kept, root := tmp_path / "data", crash=True) as capture:
        put(capture, range(2))
        capture.flush()
        put(capture, range(2, 5))
    install(False)
    before = parquet_files(root), [path.read_bytes() for path in root.glob("wal/*")]
    for command, status in ((("recover", root), 1), (("sql", root, "FROM d"), 3)):
        done = thadam(*command)
        assert (done[0], "there is no kind 'keep'" in done[2]) == (status, True)
    with pytest.raises(thadam_ros.ThadamError, match="no kind 'keep'"), capturing(live(), root):
        pass
    assert (parquet_files(root), [path.read_bytes() for path in root.glob("wal/*")]) == before

    install(True)
    assert (thadam("recover", root)[0], column(stored(root), "v")) == (0, [0, 2, 4])
    install(False)
    assert thadam("sql", root, "FROM d")[0] == thadam("compact", root)[0] == 0
    with capturing(live(), root) as capture:
        put(capture, [5])
    assert column(stored(root), "v") == [0, 2, 4, 5]


def counts(values):
    return [
        message(topic, INT32, T0 + v * SECOND, data=v) for v in values for topic in ("/a", "/b")
    ]


def on_generated(*steps):
    return automatic() | {"transforms": list(steps)}


def test_a_step_on_a_generated_table_goes_on_through_restarts_and_new_topics(tmp_path, thadam):
    content = on_generated({"kind": "sample", "dataset": "a", "every_n": 3})
    for number, values in enumerate((range(4), range(4, 8), range(8, 12))):
        with capturing(content, root := tmp_path / "data", crash=number < 2) as capture:
            put_messages(capture, [*counts(values), *poses(1, topic=f"/new{number}")])
            if number == 1:
                capture.flush()
                capture.started_at -= 60
                assert "a step names" not in health_of(capture)[1]
        assert thadam_ros.sql(root, "FROM a")["data"].to_pylist() == list(range(0, values.stop, 3))
    assert (column(stored(root, "a"), "data"), len(stored(root, "b"))) == ([0, 3, 6, 9], 12)
    assert "sample" not in (root / "pipeline.yaml").read_text()


def test_a_step_that_is_typed_into_the_generated_file_runs_once(tmp_path):
    (root := tmp_path / "data").mkdir()
    content = on_generated({"kind": "sample", "dataset": "a", "every_n": 2})
    save(root / "pipeline.yaml", content)
    with capturing(content, root) as capture:
        put_messages(capture, counts(range(8)))
    assert column(stored(root, "a"), "data") == [0, 2, 4, 6]


def test_an_edit_of_the_generated_file_waits_for_a_reload(tmp_path):
    with capturing(automatic(), root := tmp_path / "data") as capture:
        put_messages(capture, counts(range(2)))
        capture.flush()
        content = yaml.safe_load((root / "pipeline.yaml").read_text())
        step = {"kind": "filter", "dataset": "a", "where": "data < 0"}
        save(root / "pipeline.yaml", content | {"transforms": [step]})
        put_messages(capture, [*poses(1), *counts(range(2, 4))])
    assert (column(stored(root, "a"), "data"), len(stored(root, "pose"))) == ([0, 1, 2, 3], 1)
    assert "data < 0" in (root / "pipeline.yaml").read_text()


def test_a_replay_has_the_generated_tables_and_their_steps(tmp_path, thadam):
    with capturing(automatic(wal={"retain_for": "1h"}), root := tmp_path / "data") as capture:
        put_messages(capture, counts(range(4)))
    config = save(
        tmp_path / "p.yaml", on_generated({"kind": "sample", "dataset": "a", "every_n": 2})
    )
    assert thadam("replay", root, "--config", config, "-o", again := tmp_path / "again")[0] == 0
    assert (column(stored(again, "a"), "data"), stored(again, "b")) == ([0, 2], stored(root, "b"))


def test_a_step_that_fits_no_generated_table_is_told_of(tmp_path, thadam):
    misfit = {"kind": "project", "dataset": "a", "fields": ["dta"]}
    content = on_generated(misfit, {"kind": "sample", "dataset": "bb", "every_n": 2})
    for _ in range(2):
        with capturing(content, root := tmp_path / "data") as capture:
            put_messages(capture, counts(range(3)))
            capture.step()
            capture.started_at -= 60
            level, told = health_of(capture)
        assert (level, "/a is received, but has no table" in told) == (1, True)
        assert "bb, which has not been generated; did you mean 'b'?" in told
    assert (stored(root, "a"), len(stored(root, "b"))) == ([], 6)
    bag = write_mcap(tmp_path / "a.mcap", counts(range(3)))
    config = save(tmp_path / "p.yaml", content)
    status, _, errors = thadam("run", config, "--bag", bag, "--data-dir", tmp_path / "out")
    assert (status, "did you mean 'data'?" in errors, "did you mean 'b'?" in errors) == (
        3,
        True,
        True,
    )
    assert "such as a_b" in mistakes(on_generated(misfit | {"dataset": "/a/b"}))


def test_a_step_with_its_own_reason_that_holds_rows_back(
    site, tmp_path, thadam, monkeypatch, caplog
):
    messages = [json_message("/t", T0 + v * SECOND, {"v": v}) for v in range(20)]
    write_mcap(tmp_path / "a.mcap", messages, chunk_size=80)
    (tmp_path / "known.csv").write_text("v\n" + "".join(f"{v}\n" for v in range(20) if v % 8))
    lookup = {"file": "known.csv", "key": {"field": "v"}, "on_miss": "reject"}
    steps = [
        {"kind": "lookahead", "field": "v", "rows": 12},
        {"kind": "enrich", "add": [{"name": "again", "column": "v", "type": "i32"}], **lookup},
    ]
    save(tmp_path / "p.yaml", document(dataset(fields(v="i32")), steps))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "BATCH_BYTES", 100)

    def convert_a_batch():
        control = thadam_ros.Control(progress=lambda *_: control.stop.set())
        return thadam_ros.convert("a.mcap", "out", config="p.yaml", control=control).interrupted

    assert len(list(iter(convert_a_batch, False))) > 5
    assert "flagged unconfirmed; record for longer" in caplog.text

    rows = stored(tmp_path / "out")
    assert column(rows, "v") == [2, 4, 6, 10, 12, 14, 18]
    assert column(rows, "_quality_reason") == [None] * 3 + ["unconfirmed"] * 4
    rejects = stored(tmp_path / "out", "d", "quarantine/parquet")
    assert [(row["_log_time"], row["raw"], row["type"], row["error_code"]) for row in rejects] == [
        (message.time, message.data, "json", "lookahead.odd" if v % 2 else "enrich.miss")
        for v, message in enumerate(messages)
        if v % 2 or v % 8 == 0
    ]
    (table,) = json.loads(thadam("inspect", tmp_path / "out", "--json")[1])["tables"]
    assert_adds_up(table["accounting"])
