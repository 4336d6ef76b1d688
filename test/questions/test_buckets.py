"""Questions on a URL give the answers of the folders that were uploaded, with few requests."""

import json
import shutil
import socket
import subprocess
import threading
from itertools import count
from urllib.parse import unquote

import pytest

import thadam_ros
from demo import errand_robot
from demo.messages import message
from support import SECOND, T0, free_port
from support.bags import poses, write_mcap
from support.capture import automatic, capturing, live, noise, put, put_messages
from support.integers import INT32
from support.pipelines import dataset, fields, plain, sink
from support.s3 import KEY_ID, SECRET, Store, running_gcs, running_seaweedfs
from thadam_ros.housekeeping.commands import owning
from thadam_ros.model.times import DAY, date_of, format_time
from thadam_ros.store.records import MANIFESTS, TAGS
from thadam_ros.upload import destinations, manifests, uploader
from thadam_ros.upload.options import UploadOptions

MIDNIGHT = T0 // DAY * DAY
DAY_17 = ("--start", f"{date_of(MIDNIGHT + 17 * DAY)}T00:00:00Z")
DAY_17 += ("--end", f"{date_of(MIDNIGHT + 17 * DAY)}T23:59:59Z")
TRIGGERS = [{"id": "near", "when": "/scan.ranges.@min < 0.5", "before": "1s", "after": "1s"}]
QUESTIONS = [
    ("sql", "SELECT * FROM odom JOIN scan USING (_log_time, _recording) ORDER BY 1, _recording"),
    ("sql", "FROM recordings"),
    ("sql", "FROM tags ORDER BY ALL"),
    ("sql", "SELECT * EXCLUDE (path) FROM incidents ORDER BY ALL"),
    ("sql",),
    ("export", "/odom.pose.pose.position.x", "/cmd_vel.linear.x", "--last", "10s"),
    ("export", "/cmd_vel.linear.x", "--tag", "leg=back"),
    ("export", "/cmd_vel.linear.x", "--recording", "r1", "--start", "5s"),
    ("export", "/fix.@east", "/battery.current.@integral"),
    ("export", "/odom.twist.twist.linear.x", "--summary"),
    ("export", "/odoom.x"),
    ("align", "--on", "scan", "--with", "odom"),
    ("find", "/scan.ranges.@min < 0.5"),
    ("tf", "odom", "laser", "--rate", "1"),
    ("extract", "/scan", "--last", "1s"),
    ("check", "--json"),
]


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    with running_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port:
        yield port


@pytest.fixture(params=["s3_server", "seaweedfs"])
def store(request, monkeypatch):
    with Store(request.getfixturevalue(request.param)) as made:
        made.fleet = f"s3://{made.bucket}"
        made.checks_keys = request.param == "seaweedfs"
        settings = {"ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
        for name, value in (settings | {"ENDPOINT_URL": made.endpoint}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield made


def opened(store):
    """The Parquet files that have been asked for since the last time, and the count of requests."""
    requests = [unquote(target) for _, target in store.link.requests]
    store.link.requests.clear()
    return [own for own in requests if own.endswith(".parquet")], len(requests)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    for number in range(3):
        messages = list(errand_robot.recording(T0 + number * 7 * SECOND, 0.5 + number / 10))
        content = automatic(pipeline={"node_id": f"r{number}"}, triggers=TRIGGERS)
        with capturing(content, root / f"r{number}") as capture:
            put_messages(capture, messages[:700])
            capture.flush()
            capture.set_tags({"leg": "back"}, messages[700].time)
            put_messages(capture, messages[700:])
    return root


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    root = tmp_path_factory.mktemp("month") / "r7"
    with capturing(automatic(), root) as capture:
        for day in range(30):
            start = MIDNIGHT + day * DAY + 3600 * SECOND
            messages = [message("/mode", INT32, start + SECOND, data=day), *poses(200, start=start)]
            put_messages(capture, sorted(messages, key=lambda own: own.time))
            capture.flush()
    return root


def test_three_robots_uploads_answer_as_their_folders_do(fleet, store, thadam):
    for root in fleet.iterdir():
        assert thadam("upload", root, f"{store.fleet}/site/{root.name}")[0] == 0
    for place, url in ((fleet, store.fleet), (fleet / "r1", f"{store.fleet}/site/r1/")):
        for name, *rest in QUESTIONS:
            assert thadam(name, url, *rest) == thadam(name, place, *rest), (url, name, rest)
        remote, local = (thadam_ros.open_dataset(own, "/odom").to_table() for own in (url, place))
        assert sorted(plain(remote), key=str) == sorted(plain(local), key=str) != []
        remote, local = map(thadam_ros.inspect, (url, place))
        assert all(remote[key] == local[key] for key in ("tables", "recordings", "topics"))
    both = [f"{store.fleet}/site/r0", fleet / "r2"]
    assert len(thadam_ros.sql(both, "FROM recordings")) == 2


def test_an_incident_is_a_source_once_it_is_whole(fleet, store, thadam):
    assert thadam("upload", fleet / "r0", store.url)[0] == 0
    urls = thadam_ros.sql(store.url, "FROM incidents ORDER BY fired")["path"].to_pylist()
    bags = sorted(fleet.glob("r0/incidents/*"))
    assert urls == [f"{store.url}/incidents/{bag.name}" for bag in bags] != []
    question = ("/scan.ranges.@min",)
    assert thadam("export", urls[0], *question)[:2] == thadam("export", bags[0], *question)[:2]
    listed = thadam_ros.sql(f"{store.url}/incidents", "FROM recordings ORDER BY start")
    assert listed["path"].to_pylist() == urls

    store.client.delete_object(
        Bucket=store.bucket, Key=f"r7/incidents/{bags[0].name}/incident.json"
    )
    for url in (urls[0], f"{store.url}/incidents"):
        status, _, errors = thadam("export", url, *question)
        assert (status, "still being uploaded" in errors) == (3, True)


def test_a_question_about_one_day_opens_no_other_days_files(month, store, thadam):
    assert thadam("upload", month, store.url)[0] == 0
    for name, *rest in [
        ("sql", "SELECT count(*), min(_log_time) FROM pose", *DAY_17),
        ("export", "/pose.pose.position.x", *DAY_17),
        ("export", "/mode.data", "--last", "1m"),
        ("check", *DAY_17),
    ]:
        opened(store)
        assert thadam(name, store.url, *rest) == thadam(name, month, *rest)
        files, requests = opened(store)
        day = date_of(MIDNIGHT + (29 if "--last" in rest else 17) * DAY)
        assert [f"={day}/" in own for own in files] == [True] * (4 if name == "check" else 2)
        print(name, requests, "requests")
        assert requests < 15

    # The first rows of the day take the mode of the day before.
    question = ("/pose.pose.position.x", "/mode.data", *DAY_17, "--tolerance", "none")
    answer = thadam("export", store.url, *question)
    assert (answer, ",16\n" in answer[1]) == (thadam("export", month, *question), True)
    assert len(set(opened(store)[0])) == 6


def test_an_upload_with_no_manifest_is_read_as_a_copy_of_the_files(month, store, thadam):
    for path in month.glob("parquet/*/*/*"):
        store.client.upload_file(path, store.bucket, f"r7/{path.relative_to(month)}")
    query = ("SELECT count(*) FROM pose", *DAY_17)
    assert thadam("sql", store.fleet, *query) == thadam("sql", month, *query)
    assert len(set(opened(store)[0])) == 1
    assert thadam("export", store.url, "/mode.data") == thadam("export", month, "/mode.data")


def test_only_the_needed_columns_of_a_large_file_are_fetched(tmp_path, store, thadam):
    with capturing(live(dataset(fields(v="i32", p="str"))), root := tmp_path / "r") as capture:
        for start in range(0, 300, 100):
            noise(capture, range(start, start + 100), 20_000)
            capture.flush()
    assert thadam("upload", root, store.url)[0] == 0
    for name, *rest in [("sql", "SELECT sum(v) FROM d", "--last", "1m"), ("export", "d.v")]:
        opened(store)
        store.link.received = 0
        assert thadam(name, store.url, *rest) == thadam(name, root, *rest)
        files, _ = opened(store)
        assert len(files) <= 6 * 3
        assert store.link.received < 1_000_000
    first = thadam_ros.sql(root, "SELECT hex(_event_id) FROM d").column(0)[0]
    for test in ("true", f"_event_id = unhex('{first}')", "_log_time > '2026-05-28T20:30:00Z'"):
        query = f"FROM d WHERE {test} ORDER BY v"
        assert thadam_ros.sql(store.url, query) == thadam_ros.sql(root, query)


def test_a_listing_of_several_pages(tmp_path, store):
    write_mcap(tmp_path / "a.mcap", poses(3))
    thadam_ros.convert(tmp_path / "a.mcap", tmp_path / "out")
    (path,) = tmp_path.glob("out/parquet/*/*/*")
    folder = f"r7/{path.parent.relative_to(tmp_path / 'out')}"
    for number in range(1100):
        store.client.put_object(Bucket=store.bucket, Key=f"{folder}/.{number}", Body=b"")
    store.client.upload_file(path, store.bucket, f"{folder}/{path.name}")
    assert len(thadam_ros.sql(store.url, "FROM pose")) == 3


def test_each_fault_of_the_store_gets_one_line(store, thadam, monkeypatch, tmp_path):
    def told(url, *options):
        status, output, errors = thadam("sql", url, "SELECT 1", *options)
        assert (status > 0, output, errors.count("\n"), SECRET in errors) == (True, "", 1, False)
        return errors

    store.client.put_object(Bucket=store.bucket, Key="r7/notes.txt", Body=b"x")
    assert "no such bucket" in told("s3://absent/r7")
    assert "did you mean 'r7'" in told(f"{store.fleet}/r77")
    assert "no upload and no bag" in told(store.url)
    assert "does not answer" in told(store.url, "--endpoint", f"http://127.0.0.1:{free_port()}")
    assert "not encrypted" in told(store.url, "--endpoint", "http://s3.invalid")
    assert "write s3://" in told("https://127.0.0.1/bucket")
    if store.checks_keys:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "keys are wrong" in told(store.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown")
        assert "keys are wrong" in told(store.url)
        with socket.create_server(("127.0.0.1", 0)) as mute:
            endpoint = f"http://127.0.0.1:{mute.getsockname()[1]}"
            assert "does not answer" in told(store.url, "--endpoint", endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "there are no keys" in told(store.url)


def test_googles_store_which_lists_no_folders(month, tmp_path, thadam, monkeypatch):
    key = subprocess.run(["openssl", "genrsa", "2048"], capture_output=True, text=True, check=True)
    with running_gcs() as port:
        endpoint = f"http://127.0.0.1:{port}"
        account = {"type": "service_account", "client_email": "test@example.org"}
        account |= {"private_key_id": "1", "private_key": key.stdout, "token_uri": endpoint}
        (tmp_path / "key.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        assert thadam("upload", month, "gs://fleet/r7", "--endpoint", endpoint)[0] == 0
        question = ("/pose.pose.position.x", "/mode.data", *DAY_17)
        answer = thadam("export", "gs://fleet", *question, "--endpoint", endpoint)
        assert answer == thadam("export", month, *question)
        assert "no such bucket" in thadam("sql", "gs://absent", "--endpoint", endpoint)[2]


TWO_TABLES = live([dataset(fields(v="i32"), "/t", id) for id in "de"])
BOTH = "SELECT d.v, e.v FROM d FULL JOIN e USING (v) ORDER BY ALL"


def test_at_every_point_of_an_upload_an_answer_is_whole_or_says_so(tmp_path, thadam, monkeypatch):
    monkeypatch.setattr(uploader, "_FILES_PER_STEP", 1)
    url = f"file://{tmp_path}/copy"
    sent = count()
    seen = set()
    for patience in (60, 60, 0):
        monkeypatch.setattr(manifests, "_PATIENCE_SECONDS", patience)
        with capturing(TWO_TABLES, root := tmp_path / "r") as capture:
            for _ in range(2):
                put(capture, [next(sent)])
                capture.flush()
        with owning(root) as inventory:
            options = UploadOptions(url=url)
            sender = uploader.Uploader(inventory, options, ["parquet"], threading.Event())
            is_busy = True
            while is_busy:
                is_busy = sender.step()
                status, output, errors = thadam("sql", url, BOTH)
                rows = output.split()[1:]
                assert (status == 3) == ("lacks" in errors or "is arriving" in errors)
                assert status or rows == [f"{v},{v}" for v in range(len(rows))], (patience, errors)
                seen.add((status, len(rows) * (not status)))
    assert seen == {(3, 0), (0, 2), (0, 4), (0, 6)}


def test_an_answer_ends_where_the_slowest_table_does(tmp_path, thadam):
    with capturing(TWO_TABLES, root := tmp_path / "r", crash=True) as capture:
        put(capture, range(3))
        capture.flush()
        put(capture, range(3, 6))
        capture.step()
        capture.builder.follower.commit(list(capture.builder.tables)[:1])
    thadam("upload", root, url := f"file://{tmp_path}/copy")
    status, output, errors = thadam("sql", url, BOTH)
    assert (status, output.split()[1:], " up to " in errors) == (0, ["0,0", "1,1", "2,2"], True)
    assert len(thadam_ros.sql(url, "FROM d")) == 6
    assert thadam_ros.export(url, ["d.v", "e.v"], last="500ms")["e.v"].to_pylist() == [2]
    assert thadam_ros.export(url, ["e.v"], last="500ms")["e.v"].to_pylist() == [2]
    selections = (("--start", "4s"), ("--end", "4s"), ("--start", "1s"), ("--end", "2s"))
    assert [thadam("sql", url, "FROM e", *own)[0] for own in selections] == [3, 3, 0, 0]


def test_a_table_that_has_yet_to_arrive_matters_only_at_its_recordings_times(tmp_path, thadam):
    with capturing(TWO_TABLES, root := tmp_path / "r", crash=True) as capture:
        put(capture, range(3))
        capture.step()
        capture.builder.follower.commit(list(capture.builder.tables)[:1])
    thadam("upload", root, url := f"file://{tmp_path}/copy")
    query = ("sql", url, "SELECT count(*) AS e FROM d")
    assert [thadam(*query, *own)[0] for own in ((), DAY_17)] == [3, 0]


def test_a_bag_beside_its_upload_counts_once(tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", poses(3))
    thadam_ros.convert(bag, tmp_path / "out")
    assert thadam("upload", tmp_path / "out", url := f"file://{tmp_path}/copy")[0] == 0
    assert len(thadam_ros.sql([bag, url.replace("///", "//localhost/")], "FROM pose")) == 3


def test_two_conversions_of_a_bag_go_to_one_url(tmp_path, thadam):
    bag = write_mcap(tmp_path / "a.mcap", [*poses(3, topic="/a"), *poses(4, topic="/b")])
    for name in "ab":
        thadam_ros.convert(bag, tmp_path / name, topics=[f"/{name}"])
        assert thadam("upload", tmp_path / name, url := f"file://{tmp_path}/copy")[0] == 0
    assert thadam("sql", url, "SELECT count(*) FROM a, b")[:2] == (0, "count_star()\n12\n")


def test_a_sink_that_is_not_uploaded_is_not_missed(tmp_path, thadam):
    with capturing(live(sinks=[sink("sent"), sink("kept")]), root := tmp_path / "r") as capture:
        put(capture, range(3))
    with owning(root) as inventory:
        options = UploadOptions(url=f"file://{tmp_path}/copy")
        sender = uploader.Uploader(inventory, options, ["sent"], threading.Event())
        while sender.step():
            pass
    (path,) = tmp_path.glob(f"copy/{MANIFESTS}/*")
    assert list(json.loads(path.read_text())["tables"]) == ["sent/d"]
    assert thadam("check", tmp_path / "copy")[0] == 0


def test_tags_or_whole_tables_that_are_missing(fleet, tmp_path, thadam):
    assert thadam("upload", fleet / "r0", url := f"file://{tmp_path}")[0] == 0
    shutil.rmtree(tmp_path / TAGS)
    assert [thadam("sql", url, f"FROM {name}")[0] for name in ("tags", "odom")] == [3, 0]
    shutil.rmtree(tmp_path / "parquet/scan")
    assert "in parquet/scan" in thadam("check", url)[1]
    shutil.rmtree(tmp_path / "parquet")
    assert thadam("check", url)[0] > 0


def test_a_copy_that_has_a_merged_file_beside_its_parts(tmp_path, thadam):
    with capturing(live(), root := tmp_path / "r") as capture:
        for value in range(3):
            put(capture, [value])
            capture.flush()
    for _ in range(2):
        shutil.copytree(root / "parquet", tmp_path / "copy/parquet", dirs_exist_ok=True)
        assert thadam("compact", root)[0] == 0
    assert len(list(tmp_path.glob("copy/parquet/*/*/*"))) == 4
    assert thadam_ros.sql(tmp_path / "copy", "FROM d ORDER BY v")["v"].to_pylist() == [0, 1, 2]


def test_a_late_day_of_a_recording_that_began_with_a_latched_message(tmp_path, thadam):
    with capturing(automatic(), root := tmp_path / "r") as capture:
        for day in range(4):
            put_messages(capture, list(errand_robot.recording(T0 + day * DAY, 0.6))[bool(day) :])
            capture.flush()
    assert thadam("upload", root, url := f"file://{tmp_path}/copy")[0] == 0
    last_day = ("--start", format_time(T0 + 3 * DAY - SECOND))
    for name, *rest in (("check",), ("find", "/battery.voltage > 0", "--merge=2d", "--hold=3d")):
        assert thadam(name, url, *rest, *last_day)[:2] == thadam(name, root, *rest, *last_day)[:2]


def test_uploads_that_lie_deep_or_within_another(fleet, store, thadam):
    for name, prefix in (("r0", "a"), ("r1", "a/r1"), ("r2", "b/c/d/e/f")):
        assert thadam("upload", fleet / name, f"{store.fleet}/{prefix}")[0] == 0
    opened(store)
    query = "SELECT node_id, count(*) FROM odom JOIN recordings USING (_recording) GROUP BY 1"
    assert thadam("sql", store.fleet, f"{query} ORDER BY 1") == thadam(
        "sql", fleet, f"{query} ORDER BY 1"
    )
    assert all("/odom/" in own for own in opened(store)[0])


def test_a_hole_matters_on_its_own_days_and_expired_files_do_not(month, tmp_path, thadam):
    url = f"file://{tmp_path}"
    assert thadam("upload", month, url)[0] == 0
    files = sorted(tmp_path.glob("parquet/pose/*/*"))
    files[0].unlink()
    assert thadam("sql", url, "FROM pose")[0] == 0
    files[10].unlink()
    status, _, errors = thadam("sql", url, "FROM pose")
    assert (status, "lacks 1 file" in errors) == (3, True)
    assert [thadam("sql", url, *rest)[0] for rest in (["FROM mode"], ["FROM pose", *DAY_17])] == [
        0,
        0,
    ]


def test_a_manifest_that_is_damaged_or_newer(month, tmp_path, thadam):
    assert thadam("upload", month, f"file://{tmp_path}")[0] == 0
    (path,) = tmp_path.glob(f"{MANIFESTS}/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "newer release" in thadam("sql", tmp_path)[2]
    path.write_text("[")
    assert "is damaged" in thadam("sql", tmp_path)[2]
    assert thadam("upload", month, f"file://{tmp_path}")[0] == thadam("sql", tmp_path)[0] == 0


def test_a_manifest_that_cannot_be_replaced_holds_up_no_file_and_hides_none(
    tmp_path, thadam, monkeypatch
):
    def refuse(*_):
        raise destinations.SendError("access is denied")

    monkeypatch.setattr("thadam_ros.housekeeping.commands._RETRY_SECONDS", (0, 0, 0))
    url = f"file://{tmp_path}/copy"
    for value in range(2):
        with capturing(TWO_TABLES, root := tmp_path / "r") as capture:
            put(capture, [10 * value, 10 * value + 1])
        status, _, errors = thadam("upload", root, url)
        assert (status, "cannot be written" in errors) == (3 * value, bool(value))
        monkeypatch.setattr(destinations._Folder, "replace", refuse)
    assert len(list(tmp_path.glob("copy/parquet/*/*/*"))) == 4
    status, output, errors = thadam("sql", url, BOTH)
    assert (status, output.split()[1:], "is arriving" in errors) == (3, ["0,0", "1,1"], True)
    assert thadam("sql", url, BOTH, "--end", "1s")[0] == 0
