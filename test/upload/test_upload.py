"""Uploads over the real S3 protocol. boto3 says what arrived."""

import os
import threading

import pytest

import thadam_ros
from support import SECOND, T0, eventually
from support.bags import poses, write_mcap
from support.capture import STREAM, capturing, live, put
from support.pipelines import dataset, document, fields, mistakes, parse, save, sink
from support.s3 import KEY_ID, SECRET, finished_files
from thadam_ros.housekeeping import background
from thadam_ros.store.status import OK, WARN
from thadam_ros.upload import destinations
from thadam_ros.wal.received import Received

MANUAL = {"id": "manual", "before": "1s", "after": "0s"}


@pytest.fixture
def upload(s3, thadam, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    place = (s3.url, "--endpoint", s3.endpoint, "--region", "us-east-1")
    return lambda root, *more: thadam("upload", root, *place, *more)


def fill(root, values=range(4)):
    with capturing(live(triggers=[MANUAL]), root) as capture:
        capture.set_tags({"mission": "m1"}, T0)
        for value in values:
            put(capture, [value])
            capture.flush()
        capture.fire("manual", T0, T0)
    return root


def test_a_pass_sends_everything_once_and_the_copy_is_a_source(upload, s3, tmp_path):
    root = fill(tmp_path / "data")
    assert upload(root)[0] == 0
    assert s3.objects() == finished_files(root)
    assert upload(root)[1].startswith("sent 0 files")
    for name, data in s3.objects().items():
        (path := tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    query = (
        "SELECT v, node_id, trigger FROM d JOIN recordings USING (_recording), incidents ORDER BY v"
    )
    rows = thadam_ros.sql(tmp_path / "copy", query, tag="mission=m1").to_pylist()
    assert rows == [{"v": v, "node_id": "test", "trigger": "manual"} for v in range(4)]


def test_other_content_is_reported_and_left_and_holds_nothing_up(upload, s3, tmp_path):
    files = finished_files(root := fill(tmp_path / "data"))
    same, other = sorted(name for name in files if name.startswith("parquet"))[:2]
    theirs = {same: files[same], other: bytes(len(files[other]))}
    for name, data in theirs.items():
        s3.client.put_object(Bucket=s3.bucket, Key=f"r7/{name}", Body=data)
    status, _, errors = upload(root)
    assert (status, errors.count("upload.conflict"), other in errors) == (3, 1, True)
    assert s3.objects() == files | theirs
    s3.client.delete_object(Bucket=s3.bucket, Key=f"r7/{other}")
    assert (upload(root)[0], s3.objects()) == (0, files)


@pytest.mark.parametrize("change", ["merged before", "merged after", "another schema"])
def test_rows_that_were_sent_under_another_name_are_not_sent_again(
    change, upload, s3, tmp_path, thadam
):
    root = tmp_path / "data"
    bags = [
        write_mcap(tmp_path / f"{n}x.mcap", poses(6, start=T0 + n * 60 * SECOND)) for n in (0, 1)
    ]

    def convert(bag, columns, *flags):
        table = dataset(fields(**columns), "/pose", decode="ros2")
        config = save(tmp_path / "p.yaml", document(table, sinks=[sink(rotation={"max_rows": 2})]))
        assert thadam("convert", bag, "-o", root, "--config", config, *flags)[0] == 0

    columns = {"pose__position__x": "f64"}
    for bag in bags:
        convert(bag, columns)
    if change == "merged before":
        assert thadam("compact", root)[0] == 0
    assert upload(root)[0] == 0
    sent = s3.objects()

    added = {"pose__position__y": "f64"} if change == "another schema" else {}
    convert(bags[0], columns | added, "--overwrite")
    if change == "merged after":
        assert thadam("compact", root)[0] == 0
    status, _, errors = upload(root)
    assert (status, "under another name" in errors, s3.objects()) == (3, True, sent)

    for name in filter(lambda name: "/0x-" in name, sent):
        s3.client.delete_object(Bucket=s3.bucket, Key=f"r7/{name}")
    assert upload(root)[0] == 0
    assert {name for name in finished_files(root) if "/0x-" in name} <= s3.objects().keys()


def test_a_link_cut_within_a_large_file_publishes_no_part_of_it(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(background, "_LONGEST_BACKOFF_SECONDS", 0.5)
    monkeypatch.setattr(destinations, "_WRITE_ATTEMPTS", 2)
    content = live(
        dataset(fields(v="str")), sinks=[sink(compression="none"), s3.sink(max_rate="20MB")]
    )
    with capturing(content, root := tmp_path / "data") as capture:
        for _ in range(26):
            payload = b'{"v": "%s"}' % os.urandom(2**19).hex().encode()
            capture.put(Received.of(STREAM, [payload], [T0]))
        capture.flush()
        capture.start(threading.Event())
        eventually(lambda: s3.link.total > 12 * 2**20)
        s3.link.stop()
        eventually(lambda: "has failed" in capture.health.conditions()[-1].message)
        assert s3.keys() == []
        s3.link.start()
        eventually(s3.keys)
    assert s3.objects() == finished_files(root)


def test_incidents_go_first_and_then_the_oldest(tmp_path):
    root = fill(tmp_path / "data")
    cloud = {"id": "cloud", "kind": "object_store", "config": {"url": f"file://{tmp_path}/copy"}}
    order = []
    with capturing(live(sinks=[sink(), cloud]), root) as capture:
        while capture.housekeeping.uploaders["cloud"].step():
            order += sorted({path.name for path in tmp_path.glob("copy/*")} - set(order))
    assert order == ["_thadam", "incidents", "parquet"]
    times = [path.stat().st_mtime_ns for path in sorted(tmp_path.glob("copy/parquet/d/*/*"))]
    assert times == sorted(times)


def test_a_lasting_failure_warns_and_shows_no_secret(s3, tmp_path, monkeypatch, caplog):
    s3.client.delete_bucket(Bucket=s3.bucket)
    with capturing(live(sinks=[sink(), s3.sink()]), root := fill(tmp_path / "data")) as capture:
        capture.start(threading.Event())
        eventually(lambda: "NO_SUCH_BUCKET" in capture.health.conditions()[-1].message)
        assert capture.health.conditions()[-1].level == OK
        monkeypatch.setattr("thadam_ros.capture.health._TASK_PATIENCE_SECONDS", 0)
        assert capture.health.conditions()[-1].level == WARN
    files = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())
    for secret in (KEY_ID, SECRET):
        assert secret.encode() not in files + caplog.text.encode()


def cloud(**config):
    return live(sinks=[sink(), {"id": "c", "kind": "object_store", "config": config}])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"url": "s3://id:hunter2@fleet/r"}, "a URL holds no keys"),
        ({"url": "fleet/r"}, "this is not a store's URL"),
        ({"url": "file://media/usb"}, "wrong number of slashes"),
        ({"url": "s3://f", "endpoint": "https://id:hunter2@host"}, "this is not an endpoint"),
        ({"url": "s3://f", "endpoint": "http://store.invalid"}, "set allow_http"),
        ({"url": "s3://f", "secret_access_key": "hunter2"}, "give both"),
        ({"url": "s3://f", "from": "parket"}, "did you mean 'parquet'"),
        ({"url": "s3://f", "local_retention": "7d"}, "{ keep_for: 7d }"),
        ({}, "add url"),
    ],
)
def test_mistakes_are_named_and_repeat_no_password(config, words):
    message = mistakes(cloud(**config))
    assert (words in message, "hunter2" in message, message.count("\n")) == (True, False, 0)


def test_thadams_tuning_keys_only_warn(caplog):
    assert (
        parse(cloud(url="s3://f/r/", part_size="8MiB", retry={"max": 3})).uploads["c"].url
        == "s3://f/r"
    )
    assert caplog.text.count("config.ignored") == 2


def test_a_folder_is_not_uploaded_into_itself(tmp_path, thadam):
    root = fill(tmp_path / "data")
    assert thadam("upload", root, f"file://{root}")[0] == 2
