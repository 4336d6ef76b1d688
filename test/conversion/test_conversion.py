import json
import os
import shutil

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import db3, json_message, pose, poses, write_mcap
from support.pipelines import (
    assert_adds_up,
    column,
    dataset,
    document,
    fields,
    plain,
    save,
    sink,
    stored,
)
from thadam_ros.conversion import runner
from thadam_ros.model.counts import Control
from thadam_ros.store.folder import DataFolder
from thadam_ros.tables import table_set


@pytest.fixture
def run(tmp_path, thadam):
    """Run a pipeline over JSON values, as a bag with this name."""

    def run(content, values, *flags, name="a"):
        messages = [
            v if isinstance(v, tuple) else json_message("/t", T0 + i * SECOND, v)
            for i, v in enumerate(values)
        ]
        bag = write_mcap(tmp_path / f"{name}.mcap", messages, chunk_size=200)
        return thadam(
            "run",
            save(tmp_path / "p.yaml", content),
            "--bag",
            bag,
            "--data-dir",
            tmp_path / "out",
            *flags,
        )

    return run


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(runner, "BATCH_BYTES", 1000)


def test_the_output_contract(run, tmp_path):
    columns = fields(a__b={"type": "list<list<u16>>", "unit": "mV"})
    content = document(
        dataset(
            columns,
            identity={"who": {"id": 100, "template": "{recording}"}},
            explode={"path": "/e", "index_field": "i"},
        )
    )
    assert run(content, [{"e": [{"a": {"b": [[1]]}}]}])[0] == 0
    (path,) = (tmp_path / "out/parquet/d/ingest_date=2026-05-28").iterdir()
    file = pq.ParquetFile(path)
    assert [(f.name, int(f.metadata[b"PARQUET:field_id"])) for f in file.schema_arrow] == [
        ("_log_time", 1),
        ("_publish_time", 2),
        ("_header_time", 3),
        ("_event_time", 4),
        ("who", 100),
        ("i", 14),
        ("a.b", 1000),
        ("_time_domain", 5),
        ("_quality_status", 6),
        ("_quality_flags", 7),
        ("_quality_reason", 8),
        ("_topic", 9),
        ("_sequence", 10),
        ("_recording", 11),
        ("_position", 12),
        ("_event_id", 13),
    ]
    assert all(
        f"field_id={1000 + depth * 8_388_608} element" in str(file.schema) for depth in (1, 2)
    )
    assert file.schema_arrow.field("a.b").metadata[b"unit"] == b"mV"
    assert file.metadata.row_group(0).column(0).statistics.min_raw == T0
    footer = {key.decode().removeprefix("thadam.") for key in file.metadata.metadata}
    assert footer >= {
        "version",
        "format_version",
        "dataset",
        "schema_fp",
        "wal_range",
        "config_hash",
        "enrichment_hash",
    }
    (row,) = plain(file.read())
    assert (row["_log_time"], row["_publish_time"], row["_sequence"], row["who"]) == (
        T0,
        T0 - 500,
        None,
        row["_recording"],
    )


@pytest.mark.parametrize("compression", ["auto", "zstd", "snappy", "lz4", "none"])
def test_pandas_polars_and_duckdb_open_the_folder_as_it_is(compression, run, tmp_path):
    values = [
        json_message(f"/t{i % 2}", T0 + i * 3600 * SECOND, {"v": i, "l": [i]}) for i in range(30)
    ]
    run(
        document(
            dataset(fields(v="u64", l="list<f32>")),
            sinks=[sink(compression=compression, rotation={"max_rows": 9})],
        ),
        values,
    )
    folder, expected = tmp_path / "out/parquet/d", [(i, f"/t{i % 2}") for i in range(30)]
    assert (
        list(pd.read_parquet(folder)[["v", "_topic"]].itertuples(index=False, name=None))
        == expected
    )
    assert pl.read_parquet(folder).select("v", "_topic").rows() == expected
    assert duckdb.read_parquet(str(folder)).select("v, _topic").order("v").fetchall() == expected
    assert sorted(path.name for path in folder.iterdir()) == [
        f"ingest_date=2026-05-{day}" for day in (28, 29, 30)
    ]


def test_portable_files(run, tmp_path):
    columns = fields(a__u="u64", small="list<u8>", t="list<ts>")
    run(
        document(dataset(columns), sinks=[sink(portable=True)]),
        [{"a": {"u": 2**64 - 1}, "small": [255], "t": [-1, 1999]}],
    )
    table = thadam_ros.open_dataset(tmp_path / "out", "d").to_table()
    assert [str(table.schema.field(n).type) for n in ("_log_time", "a_u", "small")] == [
        "timestamp[us, tz=UTC]",
        "decimal128(20, 0)",
        "list<element: int16>",
    ]
    assert [plain(table)[0][name] for name in ("a_u", "small", "t")] == [2**64 - 1, [255], [-1, 1]]


def test_rejects_are_quarantined_with_their_bytes_within_a_budget(run, tmp_path, thadam):
    long = {"v": "secret" * 20_000}
    content = document(dataset(fields(v="i8")), quarantine={"max_disk": "100KiB"})
    assert run(content, [{"v": 1}, {"v": 999}, long, long, {"v": 2}])[0] == 0
    assert column(stored(tmp_path / "out"), "v") == [1, 2]
    first, second = stored(tmp_path / "out", "d", "quarantine/parquet")
    assert (first["error_code"], first["raw"], first["raw_truncated"], first["topic"]) == (
        "schema.narrowing",
        b'{"v": 999}',
        False,
        "/t",
    )
    assert (len(second["raw"]), second["raw_truncated"], "secret" in second["reason"]) == (
        65_536,
        True,
        False,
    )
    counts = json.loads(thadam("inspect", tmp_path / "out", "--json")[1])["tables"][0]["accounting"]
    assert (counts["rejected"], counts["unstored_rejects"]) == (3, 1)
    assert run(content, [{"v": 999}], "--strict", name="b")[0] == 3


def test_event_ids_depend_on_content_alone(tmp_path):
    messages = [m for pair in zip(poses(50), poses(50, topic="/other"), strict=True) for m in pair]
    bag = write_mcap(tmp_path / "a.mcap", messages, chunk_size=50)
    copy = shutil.copy(bag, tmp_path / "renamed.mcap")
    ids = thadam_ros.read_bag(bag)["/other"]["_event_id"].to_pylist()
    thadam_ros.convert(
        copy,
        tmp_path / "out",
        topics=["/other"],
        start=T0 + SECOND // 10,
        end="2026-05-28T20:26:40.2Z",
    )
    assert column(stored(tmp_path / "out", "other"), "_event_id") == ids[10:21]
    different = thadam_ros.read_bag(write_mcap(tmp_path / "b.mcap", messages[:-1], chunk_size=50))
    assert not set(ids) & set(different["/other"]["_event_id"].to_pylist())


@pytest.mark.parametrize(
    "write", [lambda path, m: write_mcap(path, m, chunk_size=300), db3], ids=["mcap", "sqlite3"]
)
def test_an_interrupted_run_resumes_to_the_same_rows(write, tmp_path, small_batches):
    for split in range(2):
        write(tmp_path / "bag" / f"bag_{split}", poses(150, start=T0 + split * 2 * SECOND))
    steps = [
        {
            "kind": "window",
            "size": "70ms",
            "aggregates": [{"field": "pose.position.x", "fn": "sum"}],
        }
    ]
    content = document(
        dataset(fields(pose__position__x="f64"), decode="ros2"),
        steps,
        sinks=[sink(rotation={"max_rows": 10})],
    )
    config = save(tmp_path / "p.yaml", content)
    thadam_ros.convert(tmp_path / "bag", tmp_path / "whole", config=config)
    assert [
        pq.read_metadata(f).num_rows for f in sorted((tmp_path / "whole").glob("parquet/d/*/*"))
    ] == [10, 10, 10, 10, 4]
    for runs in range(1000):  # noqa: B007
        control = Control(progress=lambda *_: control.stop.set())  # noqa: B023
        result = thadam_ros.convert(
            tmp_path / "bag", tmp_path / "out", config=config, control=control
        )
        if result.exit_status() != 130:
            break
    assert runs > 3
    assert stored(tmp_path / "out") == stored(tmp_path / "whole")


def test_many_tables_spill_and_still_get_whole_row_groups(tmp_path, monkeypatch, small_batches):
    monkeypatch.setattr(table_set, "MAX_HELD_BYTES", 1)
    bag = write_mcap(
        tmp_path / "a.mcap",
        [pose(T0 + i, float(i), topic=f"/t{i % 5}") for i in range(300)],
        chunk_size=300,
    )
    thadam_ros.convert(bag, tmp_path / "out")
    assert column(stored(tmp_path / "out", "t3"), "pose.position.x") == list(range(3, 300, 5))
    assert {pq.read_metadata(f).num_row_groups for f in (tmp_path / "out").rglob("*.parquet")} == {
        1
    }
    assert not any((tmp_path / "out/state/staging").iterdir())


def test_a_second_run_adds_only_new_tables_and_asks_before_replacing(run, tmp_path):
    values, first = [{"v": 1}, {"v": 2}], dataset(fields(v="i8"))
    run(document(first), values)
    assert run(document([first, dataset([], id="new")]), values)[0] == 0
    assert [len(stored(tmp_path / "out", name)) for name in ("d", "new")] == [2, 2]
    for content, other in (
        (document(first, [{"kind": "sample", "every_n": 2}]), values),
        (document(first, source={"start": "1s"}), values),
        (document(first), [*values, {"v": 3}]),
    ):
        status, _, errors = run(content, other)
        assert (status, "--overwrite" in errors) == (2, True)
    assert run(document(first), [*values, {"v": 3}], "--overwrite")[0] == 0
    assert column(stored(tmp_path / "out"), "v") == [1, 2, 3]


def test_each_sink_has_its_own_steps_and_the_counts_add_up(run, tmp_path, thadam):
    steps = [
        {"kind": "filter", "where": {"field": "v", "ne": 0}},
        {"kind": "window", "size": "4s", "aggregates": [{"fn": "count"}], "sinks": ["slow"]},
    ]
    columns = dataset(fields(v="i8"), event_id={"key": ["v"]}, dedup={"window": "2s"})
    run(
        document(columns, steps, sinks=[sink(), sink("slow")]),
        [{"v": v} for v in (0, 1, 1, 2, "x", 3)],
    )
    assert (
        column(stored(tmp_path / "out"), "v"),
        column(stored(tmp_path / "out", sink="slow"), "count"),
    ) == ([1, 2, 3], [2, 1])
    for table in json.loads(thadam("inspect", tmp_path / "out", "--json")[1])["tables"]:
        assert_adds_up(table["accounting"])
        assert (table["accounting"]["duplicate"], table["rows"]) == (
            1,
            table["accounting"]["written"],
        )
    assert "window_partial" in thadam("inspect", tmp_path / "out")[1]


def test_accepted_schema_changes_get_a_new_folder_and_are_united_by_id(run, tmp_path):
    def version(name, *columns):
        listed = [
            {"id": id, "name": label, "type": kind, "from": "/v"} for id, label, kind in columns
        ]
        return run(document(dataset(listed)), [{"v": ord(name)}], name=name)

    version("a", (1000, "x", "i8"), (1001, "y", "f32"))
    assert "parquet/d.v2" in version("b", (1000, "y", "i16"), (1001, "x", "f32"))[2]
    version("c", (1000, "y", "i64"), (1002, "z", "u8"))
    table = thadam_ros.open_dataset(tmp_path / "out", "d").to_table()
    assert (table["y"].to_pylist(), table["z"].to_pylist(), str(table["y"].type)) == (
        [97, 98, 99],
        [None, None, 99],
        "int64",
    )
    before = sorted((tmp_path / "out").rglob("*.parquet"))
    for columns, code in (
        ((1000, "y", "i32"), "narrowing"),
        ((1000, "y", "str"), "kind"),
        ((1001, "other", "f32"), "retired_id"),
    ):
        status, _, errors = version("d", columns)
        assert (status, f"or use another data folder [schema.{code}]" in errors) == (2, True)
    assert sorted((tmp_path / "out").rglob("*.parquet")) == before
    for name, unit, status in (("e", "m", 0), ("f", "rad", 2), ("g", None, 2)):
        found = run(
            document(dataset(fields(y={"type": "i64", "unit": unit}))), [{name: 1}], name=name
        )
        assert (found[0], "schema.unit" in found[2]) == (status, bool(status))


def test_a_reason_that_floods_a_table_warns_once(run):
    errors = run(document(dataset([], time={"field": "/t", "unit": "s"})), [{}, {}, {"t": 1}])[2]
    assert errors.count("over half of the rows are flagged missing_time") == 1


def test_a_data_folder_has_one_owner_and_a_floor_of_free_disk(run, tmp_path):
    with DataFolder(tmp_path / "out"):
        status, _, errors = run(document(dataset([])), [{}])
    assert (status, "in use" in errors) == (1, True)
    status, _, errors = run(document(dataset([]), pipeline={"min_free_disk": "900TiB"}), [{}])
    assert (status, "min_free_disk" in errors, stored(tmp_path / "out")) == (1, True, [])


def test_a_split_that_was_converted_alone_is_not_converted_twice(tmp_path, thadam):
    for number in (1, 2):
        write_mcap(tmp_path / f"bags/run_{number}.mcap", poses(5, start=T0 + number * SECOND))
        status = thadam("convert", tmp_path / "bags", "-o", tmp_path / "out")[0]
    assert (status, len(stored(tmp_path / "out", "pose"))) == (2, 5)
    assert thadam("convert", tmp_path / "bags", "-o", tmp_path / "out", "--overwrite")[0] == 0
    assert len(stored(tmp_path / "out", "pose")) == 10


def test_a_renamed_bag_frees_its_path_and_any_name_will_do(tmp_path, thadam):
    bag, renamed = (
        write_mcap(tmp_path / "b.mcap", poses(1)),
        tmp_path / os.fsdecode(b"caf\xe9.mcap"),
    )
    thadam("convert", bag, "-o", tmp_path / "out")
    bag.rename(renamed)
    later = poses(2, start=T0 + SECOND)
    assert thadam("convert", renamed, write_mcap(bag, later), "-o", tmp_path / "out")[0] == 0
    assert len(stored(tmp_path / "out", "pose")) == 3


def test_the_generated_file_never_puts_one_bags_time_range_on_another(tmp_path, thadam):
    thadam("convert", write_mcap(tmp_path / "a.mcap", poses(2)), "-o", tmp_path / "out")
    thadam(
        "convert",
        write_mcap(tmp_path / "b.mcap", poses(3, frame="b")),
        "-o",
        tmp_path / "out",
        "--start",
        T0 + 1,
    )
    assert thadam("run", tmp_path / "out/pipeline.yaml", "--overwrite")[0] == 0
    assert len(stored(tmp_path / "out", "pose")) == 4


def test_another_distro_is_another_setting(tmp_path, thadam):
    command = ("convert", db3(tmp_path / "a.db3", poses(1)), "-o", tmp_path / "out", "--distro")
    assert [thadam(*command, distro)[0] for distro in ("jazzy", "humble")] == [0, 2]
