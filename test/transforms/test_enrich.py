import hashlib

import pytest

from support.pipelines import Outcome, dataset, document, fields, mistakes
from thadam_ros.transforms import lookup_table

CLEAN = "robot_id,payload_kg,cell\n007,12.5,é\nno,3,b\n"
MESSAGES = [{"r": key} for key in ("007", "no", "7", None)]
EXPECTED = [(12.5, "é"), (3.0, "b"), (None, None), (None, None)]


def pipeline(tmp_path, name, content, key="str", **keys):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    add = [
        {"name": "payload_kg", "type": "f32", "unit": "kg"},
        {"name": "place", "type": "str", "column": "cell"},
    ]
    step = {
        "kind": "enrich",
        "file": name,
        "key": {"field": "r", "column": "robot_id"},
        "add": add,
        **keys,
    }
    return document(dataset(fields(r=key)), [step])


SAVED = {
    "clean.csv": CLEAN,
    "bom_crlf.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "utf16.csv": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf16_bare.csv": CLEAN.encode("utf-16-be"),
    "semicolons.csv": CLEAN.replace(",", ";").replace(".", ","),
    "sep.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "quoted_comma.csv": CLEAN.replace("12.5", '"12,5"'),
    "headers.csv": ' Robot ID , PAYLOAD_KG ,Cell\n007 , "12.5" , é\nno,3,b',
    "title.csv": "Fleet, 2026,,\n,,\n\n" + CLEAN.replace("\nno", "\n,,\n\nno") + ",,\n",
    "extra.CSV": 'note,cell,payload_kg,robot_id,\nx,é,12.5,007,\n"y\nz",b,3,no,\n',
    "list.yaml": "- {robot_id: 007, payload_kg: 12.5, cell: é}\n- {robot_id: no, Payload_kg: 3, cell: b}\n",
    "map.yml": "007: {payload_kg: 1.25e1, cell: é}\r\nno:\r\n  payload_kg: 3\r\n  cell: b\r\n".encode(
        "utf-16"
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them_give_the_same_rows(name, tmp_path):
    result = Outcome(pipeline(tmp_path, name, SAVED[name]), MESSAGES, base=tmp_path)
    assert list(zip(result["payload_kg"], result["place"], strict=True)) == EXPECTED
    assert (
        result.table.enrichment_hash == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "007,1,c\n", "line 4 repeats the key '007' of line 2"),
        (CLEAN + ",1,c\n", "line 4 has no robot_id"),
        (CLEAN.replace("12.5", "12,5"), "line 2 has more cells"),
        (CLEAN.replace("12.5", '"1,250"'), "fraction or thousands"),
        (CLEAN.replace(",", ";").replace("12.5", "1.250"), "fraction or thousands"),
        (CLEAN.replace("12.5", "12 kg"), "line 2, column payload_kg: '12 kg' is not a number"),
        (CLEAN.replace("12.5", "1e60"), "does not fit f32"),
        (CLEAN.replace("cell", "cel"), "did you mean 'cel'"),
        (CLEAN.replace("é", '"open'), "never closed"),
        (CLEAN.encode("cp1252"), "save the file as UTF-8"),
        (b"PK\3\4...", "save the sheet as CSV"),
        ("", "no column 'robot_id'"),
    ],
)
def test_an_unclear_table_gets_a_message_that_names_the_cause(content, words, tmp_path):
    assert words in mistakes(pipeline(tmp_path, "t.csv", content), tmp_path)


def test_keys_are_compared_as_the_fields_type(tmp_path):
    content = pipeline(
        tmp_path, "t.txt", "robot_id,payload_kg,cell\n007,1,a\n", key="u8", format="csv"
    )
    assert Outcome(content, [{"r": 7}], base=tmp_path)["place"] == ["a"]


@pytest.mark.parametrize(
    ("policy", "rows", "rejects"), [(None, 4, 0), ("null", 4, 0), ("drop", 2, 0), ("reject", 2, 2)]
)
def test_on_miss(policy, rows, rejects, tmp_path):
    result = Outcome(pipeline(tmp_path, "t.csv", CLEAN, on_miss=policy), MESSAGES, base=tmp_path)
    assert (len(result.rows), list(result.rejects.values())) == (rows, ["enrich.miss"] * rejects)


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(lookup_table, "MAX_TABLE_BYTES", len(CLEAN.encode()))
    assert Outcome(pipeline(tmp_path, "t.csv", CLEAN), MESSAGES, base=tmp_path).rows
    assert "larger than" in mistakes(pipeline(tmp_path, "t.csv", CLEAN + "\n"), tmp_path)
