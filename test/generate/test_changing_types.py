"""A value stays under its own name and in its own table, as types and pipelines change."""

import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, json_message, message, pose, write_mcap
from support.folders import parquet_files, problems, write_readings
from support.pipelines import column, dataset, document, fields, plain, save, stored

OLD = {"voltage": 48.0, "current": 2.0}
NEW = {"temperature": 20.0, "voltage": 47.0, "current": 3.0}


def readings(root):
    rows = plain(thadam_ros.open_dataset(root, "power").to_table())
    return [{name: row[name] for name in NEW if row.get(name) is not None} for row in rows]


@pytest.fixture
def bags(tmp_path):
    return [
        write_readings(tmp_path / "old.mcap", [OLD], T0),
        write_readings(tmp_path / "new.mcap", [NEW], T0 + SECOND),
    ]


def test_a_deleted_pipeline_is_generated_again_with_the_folders_ids(bags, tmp_path, thadam):
    for bag in bags:
        assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 0
        (tmp_path / "out/pipeline.yaml").unlink()
    assert readings(tmp_path / "out") == [OLD, NEW]


def test_init_takes_ids_from_the_folder_that_its_pipeline_writes_to(bags, tmp_path, thadam):
    for bag in bags:
        config = bag.with_suffix(".yaml")
        assert thadam("init", bag, "-o", config)[0] == 0
        config.write_text(
            config.read_text().replace("pipeline: {", "pipeline: { min_free_disk: 0,")
        )
        assert thadam("run", config)[0] == 0
    assert readings(tmp_path / "data") == [OLD, NEW]


def test_fields_that_shift_are_refused_in_one_line_and_a_swap_is_not(bags, tmp_path, thadam):
    def convert(bag, row, steps=()):
        columns = dataset(fields(**dict.fromkeys(row, "f64")), id="power", decode="ros2")
        config = save(tmp_path / "p.yaml", document(columns, steps))
        return thadam("convert", bag, "--config", config, "-o", tmp_path / "out")

    convert(bags[0], OLD)
    before = parquet_files(tmp_path / "out")
    status, _, errors = convert(bags[1], NEW)
    assert (status, len(errors.splitlines()), "[schema.moved]" in errors) == (2, 1, True)
    assert parquet_files(tmp_path / "out") == before
    swap = {"kind": "rename", "fields": {"voltage": "current", "current": "voltage"}}
    assert convert(bags[1], OLD, [swap])[0] == 0
    assert [row["current"] for row in readings(tmp_path / "out")] == [48, 47]


@pytest.mark.parametrize(
    ("first", "second"), [(("Int32", 7), ("String", "seven")), (("Float32", 0.5), ("Float64", 0.1))]
)
def test_a_type_that_no_longer_fits_gets_a_table_of_its_own(first, second, tmp_path, thadam):
    bags = [
        write_mcap(
            tmp_path / f"{n}.mcap", [message("/v", f"std_msgs/msg/{kind}", T0 + n, data=value)]
        )
        for n, (kind, value) in enumerate([first, second, first, second])
    ]
    for bag in [*bags, *bags]:
        assert thadam("convert", bag, "-o", tmp_path / "out", "--strict")[0] == 0
    (tmp_path / "out/pipeline.yaml").unlink()
    assert thadam("convert", *reversed(bags), "-o", tmp_path / "out", "--strict")[0] == 0
    tables = [column(stored(tmp_path / "out", name), "data") for name in ("v", f"v_{second[0]}")]
    assert tables == [[first[1]] * 2, [second[1]] * 2]


def test_topics_with_alike_names_keep_their_own_rows_and_are_found(tmp_path, thadam):
    topics = ["/imu", "imu", "/imu/data", "/imu_data"]
    bag = write_mcap(tmp_path / "a.mcap", [pose(T0, x, topic=t) for x, t in enumerate(topics)])
    errors = thadam("convert", bag, "-o", tmp_path / "out")[2]
    assert "because imu_data was taken first" in errors
    assert {t: rows["_topic"].to_pylist() for t, rows in thadam_ros.read_bag(bag).items()} == {
        topic: [topic] for topic in topics
    }
    for topic in ("/imu", "/imu/data", "/imu_data"):
        assert thadam_ros.open_dataset(tmp_path / "out", topic).to_table()[
            "_topic"
        ].to_pylist() == [topic]


def test_a_topic_that_is_both_cdr_and_json_has_two_tables_and_no_losses(tmp_path, thadam):
    write_mcap(tmp_path / "in/a.mcap", [message("/v", STRING, T0, data='{"n": 1}'), pose(T0)])
    write_mcap(tmp_path / "in/b.mcap", [json_message(t, T0, {"n": 2}) for t in ("/v", "/pose")])
    assert [len(table) for table in thadam_ros.read_bag(tmp_path / "in").values()] == [1] * 4
    assert thadam("convert", tmp_path / "in", "-o", tmp_path / "out", "--strict")[0] == 0
    assert thadam("report", tmp_path / "out", "-o", tmp_path / "r.html")[0] == 0
    assert problems(thadam, tmp_path / "out") == []
    assert "Passed, with no findings" in (tmp_path / "r.html").read_text()


def json_table(tmp_path, values):
    messages = [json_message("/j", T0 + i, value) for i, value in enumerate(values)]
    return thadam_ros.read_bag(write_mcap(tmp_path / "a.mcap", messages))["/j"]


def test_text_where_other_messages_have_an_object_is_kept(tmp_path):
    table = json_table(tmp_path, [{"s": {"code": 1}}, {"s": {"code": 2, "x": 1}}, {"s": "offline"}])
    assert table["s.code"].to_pylist() == [1, 2, None]
    assert table["s"].to_pylist() == ['{"code": 1}', '{"code": 2, "x": 1}', "offline"]


@pytest.mark.parametrize(("empty", "text"), [([], "[]"), ([[]], "[[]]"), ([None], "[null]")])
def test_text_where_other_messages_have_an_empty_list_is_kept(empty, text, tmp_path):
    table = json_table(tmp_path, [{"error": empty}, {"error": empty}, {"error": "motor fault"}])
    assert table["error"].to_pylist() == [text, text, "motor fault"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, T0 + 1], [0, T0 + 1]),
        ([T0 + 1, 0], [T0 + 1, 0]),
        ([[], "fault"], ["[]", "fault"]),
        ([1, 2**64 - 1], [1, 2**64 - 1]),
    ],
)
def test_json_columns_hold_the_values_of_every_bag(values, expected, tmp_path, thadam):
    for day, value in enumerate(values):
        messages = [json_message("/j", T0 + day * 86_400 * SECOND, {"v": value})] * (2 - day)
        write_mcap(tmp_path / f"in/day{day}x.mcap", messages)
    assert thadam("convert", tmp_path / "in", "-o", tmp_path / "out", "--strict")[0] == 0
    rows = sorted(stored(tmp_path / "out", "j"), key=lambda row: row["_log_time"])
    assert column(rows, "v") == [expected[0], *expected]


def test_a_later_bag_whose_integers_are_rounded_is_told_a_remedy_that_works(tmp_path, thadam):
    out = tmp_path / "out"
    for day, value in enumerate([0, T0 + 1]):
        messages = [json_message("/j", T0 + day * 86_400 * SECOND, {"v": value})]
        _, _, said = thadam(
            "convert", write_mcap(tmp_path / f"in/{day}x.mcap", messages), "-o", out
        )
        assert ("v has integers that f64 rounds" in said) == bool(value)
    config = out / "pipeline.yaml"
    config.write_text(
        config.read_text().replace("1000, name: v, type: f64", "2000, name: v, type: i64")
    )
    assert thadam("convert", tmp_path / "in", "-o", out, "--overwrite")[0] == 0
    assert sorted(column(stored(out, "j"), "v")) == [0, T0 + 1]


def test_a_key_that_comes_after_many_shapes_is_kept(tmp_path):
    shapes = [{f"k{bit}": 1 for bit in range(14) if n >> bit & 1} for n in range(10_100)]
    assert json_table(tmp_path, [*shapes, {"late": 5}])["late"][-1].as_py() == 5


def test_a_key_that_is_a_star_costs_nothing(tmp_path):
    table = json_table(tmp_path, [{"n": 1, "acl": {"*": "all", "me": "some"}}])
    assert [table[name][0].as_py() for name in ("n", "acl.me", "acl")] == [
        1,
        "some",
        '{"*": "all", "me": "some"}',
    ]


def test_a_new_field_or_topic_under_an_old_id_is_remarked_on(bags, tmp_path, thadam):
    errors = []
    for number, (name, topic) in enumerate(
        [("current", "/power"), ("charge", "/power"), ("charge", "/+")]
    ):
        columns = dataset(fields(**{name: "f64"}), topic, id="power", decode="ros2")
        bag = write_readings(tmp_path / f"{number}.mcap", [{name: 1}], T0 + number)
        config = save(tmp_path / "p.yaml", document(columns))
        errors.append(thadam("convert", bag, "--config", config, "-o", tmp_path / "out")[2])
    assert "old values of current now read as charge" in errors[1]
    assert "it held /power and now gets /+" in errors[2]
