"""What a data folder has, with its catalog, without it, and in a bucket."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from pyarrow.fs import S3FileSystem

import thadam_ros
from support import ROOT, SECOND, T0
from support.bags import poses, write_mcap
from support.folders import problems
from support.pipelines import dataset, document, fields, save
from support.s3 import KEY_ID, SECRET, finished_files
from thadam_ros.model.errors import Code, Problem
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.tree import FileTree


def contents(folder):
    tables = folder.tables()
    recordings = [(info.name, info.start, info.end) for info in folder.recordings(tables)]
    rows = {
        table.name: [row for part in table.batches(["_event_id"]) for row in part.to_pylist()]
        for table in tables
    }
    kept = {bag.relative_to(folder.root): own for bag, own in folder.incidents([]).items()}
    return recordings, rows, folder.tags().to_pylist(), kept


def test_a_copy_without_the_catalog_and_a_bucket_give_the_same_answers(s3, tmp_path):
    trigger = {"id": "far", "when": {"signal": "/pose.pose.position.x", "gt": 3}}
    positions = dataset(fields(pose__position__x="f64"), "/pose", decode="ros2")
    config = save(tmp_path / "p.yaml", document(positions, triggers=[trigger]))
    for number in range(2):
        write_mcap(tmp_path / f"bags/{number}.mcap", poses(9, SECOND, T0 + 100 * number * SECOND))
    root = tmp_path / "data"
    thadam_ros.convert(tmp_path / "bags", root, config=config, tags={"site": "north"})
    for key, data in finished_files(root).items():
        s3.client.put_object(Bucket=s3.bucket, Key=f"r7/{key}", Body=data)
    shutil.copytree(root, tmp_path / "copy", ignore=shutil.ignore_patterns("state"))
    bucket = S3FileSystem(
        access_key=KEY_ID, secret_key=SECRET, region="us-east-1", endpoint_override=s3.endpoint
    )

    recordings, rows, tags, kept = expected = contents(FolderReader(root))
    assert [span for _, *span in recordings] == [
        [T0 + start * SECOND, T0 + (start + 8) * SECOND] for start in (0, 100)
    ]
    assert (len(rows["parquet/d"]), len(tags), len(kept)) == (18, 2, 2)
    assert contents(FolderReader(tmp_path / "copy")) == expected
    assert contents(FolderReader(Path(s3.bucket, "r7"), FileTree(bucket))) == expected


@pytest.mark.parametrize("is_migrated", [False, True])
def test_sentences_that_release_0_2_stored_are_still_shown(is_migrated, tmp_path, thadam):
    root = shutil.copytree(ROOT / "test/storage/format_2", tmp_path / "data")
    sentences = ["/3d_lidar cannot be captured: its name", "/data/wal/0.mcap: frame 3 is damaged"]
    with closing(sqlite3.connect(root / "state/catalog.sqlite")) as catalog, catalog:
        catalog.execute("UPDATE recordings SET problems = ?", [json.dumps(sentences)])
    if is_migrated:
        thadam("recover", root)
    shown = "\n".join(problems(thadam, root))
    assert all(sentence in shown for sentence in sentences)
    (info,) = FolderReader(root).recordings()
    kinds = [(own.code, own.topic) for own in info.problems]
    assert kinds[:2] == [(Code.NOT_CAPTURED, "/3d_lidar"), (Code.UNREAD, None)]


def test_a_problem_is_stored_with_all_its_parts():
    problem = Problem(Code.UNREAD, "it is cut short", "/imu", Path("/bags/a b.mcap"), (T0, T0 + 1))
    assert vars(Problem.from_plain(json.loads(json.dumps(problem.plain())))) == vars(problem)


@pytest.mark.parametrize(
    ("closed", "is_refused"),
    [
        *(
            (own, True)
            for own in (
                "parquet/pose/ingest_date=2026-05-29",
                "parquet/pose",
                "parquet",
                "_thadam/tags",
            )
        ),
        ("lost+found", False),
    ],
)
def test_a_folder_that_may_not_be_read_gives_no_short_answer(closed, is_refused, tmp_path):
    root = tmp_path / "data"
    thadam_ros.convert(write_mcap(tmp_path / "a.mcap", poses(3, 86_400 * SECOND)), root)
    (root / closed).mkdir(parents=True, exist_ok=True)
    (root / closed).chmod(0)
    as_user = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    command = [sys.executable, "-m", "thadam_ros", "sql", root, "SELECT count(*) AS n FROM pose"]
    done = subprocess.run([*as_user, *command], capture_output=True, text=True, check=False)
    (root / closed).chmod(0o755)
    assert (done.returncode, done.stdout.split()) == ((1, []) if is_refused else (0, ["n", "3"]))
    assert (f"{closed} may not be read" in done.stderr) == is_refused
