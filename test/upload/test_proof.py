"""A file counts as sent only once the store is seen to have it."""

import http.client
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from support import eventually
from support.capture import NOISE, capturing, health_of, live, noise, put
from support.disks import tmpfs
from support.pipelines import column, parse, sink, stored
from support.s3 import KEY_ID, SECRET, finished_files
from thadam_ros.housekeeping import commands
from thadam_ros.model.errors import UsageError
from thadam_ros.store.status import WARN
from thadam_ros.upload import destinations


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setattr(commands, "_RETRY_SECONDS", (0, 0, 0))


@contextmanager
def in_front_of(s3, meddle=lambda method, path, body: body):
    """A server, or a proxy, that passes requests on to the store. It lists what it was asked.

    `meddle` returns the body to pass on, or else a status to answer with.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def serve(self):
            asked.append((self.command, self.path, dict(self.headers)))
            is_chunked = "Transfer-Encoding" in self.headers
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = 501 if is_chunked else meddle(self.command, self.path, body)
            status, headers, content = body, {"Content-Length": "0"}, b""
            if not isinstance(body, int):
                store = http.client.HTTPConnection(urlsplit(s3.endpoint).netloc)
                own = {k: v for k, v in self.headers.items() if k.lower() not in ("expect", "host")}
                path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
                store.request(self.command, path, body, own)
                reply = store.getresponse()
                status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
            self.close_connection = True
            self.send_response_only(status)
            for name, value in (headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def fill(root, values=range(4), size=10):
    with capturing(live(NOISE), root) as capture:
        for value in values:
            noise(capture, [value], size)
            capture.flush()
    return root


def tables_in(s3):
    return {name: data for name, data in s3.objects().items() if not name.endswith("/")}


def test_bodies_are_plain_and_a_part_that_fails_is_sent_again_alone(s3, tmp_path, thadam):
    root = fill(tmp_path / "data", [0], 25 * 2**20)
    refusals = [500]

    def meddle(method, path, body):
        return refusals.pop() if "partNumber=2" in path and refusals else body

    with in_front_of(s3, meddle) as (endpoint, asked):
        assert thadam("upload", root, s3.url, "--endpoint", endpoint)[0] == 0
    assert s3.objects() == finished_files(root)
    assert not any("aws-chunked" in str(headers) for *_, headers in asked)
    assert [sum(f"partNumber={n}" in path for _, path, _ in asked) for n in (1, 2)] == [1, 2]
    assert not s3.client.list_multipart_uploads(Bucket=s3.bucket).get("Uploads")
    assert not any(method == "GET" and "list-type" not in path for method, path, _ in asked)


def test_an_object_that_the_store_alters_does_not_count_as_sent(s3, tmp_path, thadam):
    root = fill(tmp_path / "data")

    def meddle(method, path, body):
        return body[::-1] if method == "PUT" and "000001" in path else body

    with in_front_of(s3, meddle) as (endpoint, _):
        status, _, errors = thadam("upload", root, s3.url, "--endpoint", endpoint)
    assert (status, errors.count("upload.unproven"), len(tables_in(s3))) == (3, 1, 3)
    assert tables_in(s3).items() <= finished_files(root).items()


@pytest.mark.parametrize("refused", ["GET", "HEAD", "PUT"])
def test_no_single_file_blocks_the_others(refused, s3, tmp_path, thadam):
    files = finished_files(root := fill(tmp_path / "data"))
    first = min(files)
    if refused == "GET":
        s3.client.put_object(Bucket=s3.bucket, Key=f"r7/{first}", Body=files[first][::-1])

    def meddle(method, path, body):
        return 403 if method == refused and "000000.parquet" in path else body

    with in_front_of(s3, meddle) as (endpoint, _):
        status, _, errors = thadam("upload", root, s3.url, "--endpoint", endpoint)
    assert (status, first in errors) == (3, True)
    assert all(s3.objects()[name] == data for name, data in files.items() if name != first)


def test_an_archived_object_is_known_by_its_etag(s3, tmp_path, thadam):
    files = finished_files(root := fill(tmp_path / "data"))
    name, data = min(files.items())
    s3.client.put_object(Bucket=s3.bucket, Key=f"r7/{name}", Body=data, StorageClass="GLACIER")
    status, output, _ = thadam("upload", root, s3.url, "--endpoint", s3.endpoint)
    assert (status, output.startswith("sent 3 files")) == (0, True)


def test_keys_that_may_not_write_fail_the_command_without_trying_every_file(s3, tmp_path, thadam):
    root = fill(tmp_path / "data", range(60))
    with in_front_of(s3, lambda method, _, body: 403 if method == "PUT" else body) as (url, asked):
        assert thadam("upload", root, s3.url, "--endpoint", url)[0] == 1
    assert sum(method == "PUT" for method, *_ in asked) < 20


def test_an_empty_stick_gets_everything_again_and_merged_files_are_not_sent_twice(tmp_path, thadam):
    root, stick = fill(tmp_path / "data"), tmp_path / "stick"
    assert thadam("upload", root, f"file://{stick}")[1].startswith("sent 4 files")
    thadam("compact", root)
    assert thadam("upload", root, f"file://{stick}")[1].startswith("sent 0 files")
    shutil.rmtree(stick)
    assert thadam("upload", root, f"file://{stick}")[0] == 0
    assert column(stored(stick), "v") == [0, 1, 2, 3]


def test_the_node_notices_that_the_stick_is_swapped(tmp_path):
    stick = tmp_path / "stick"
    usb = {"id": "usb", "kind": "object_store", "config": {"url": f"file://{stick}"}}
    for values in ([0, 1], [2]):
        with capturing(live(sinks=[sink(), usb]), tmp_path / "data") as capture:
            for value in values:
                shutil.rmtree(stick, ignore_errors=True)
                put(capture, [value])
                capture.flush()
                while capture.housekeeping.uploaders["usb"].step():
                    pass
                assert column(stored(stick), "v") == list(range(value + 1))


def test_an_empty_mount_point_is_no_drive(tmp_path, thadam, monkeypatch):
    monkeypatch.setattr(destinations, "_DRIVE_FOLDERS", [tmp_path / "media"], raising=False)
    (tmp_path / "media/usb").mkdir(parents=True)
    status, _, errors = thadam("upload", fill(tmp_path / "data"), f"file://{tmp_path}/media/usb/r7")
    assert (status, "no drive is mounted" in errors) == (2, True)


@pytest.mark.parametrize("given_in", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "file"])
def test_the_sink_goes_where_the_aws_settings_say(given_in, tmp_path, monkeypatch):
    endpoint = "http://127.0.0.1:9"
    if given_in == "file":
        (tmp_path / "config").write_text(f"[default]\nendpoint_url = {endpoint}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    else:
        monkeypatch.setenv(given_in, endpoint)
    cloud = {"id": "cloud", "kind": "object_store", "config": {"url": "s3://fleet/r7"}}
    assert parse(live(sinks=[sink(), cloud])).uploads["cloud"].endpoint == endpoint


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_the_proxy_variables_are_obeyed(no_proxy, s3, tmp_path, thadam, monkeypatch):
    root = fill(tmp_path / "data")
    with in_front_of(s3) as (proxy, asked), monkeypatch.context() as patch:
        patch.setenv("http_proxy", proxy)
        patch.setenv("no_proxy", no_proxy)
        assert thadam("upload", root, s3.url, "--endpoint", s3.endpoint)[0] == 0
    assert (bool(asked), s3.objects()) == (not no_proxy, finished_files(root))


def test_with_no_keys_a_private_server_is_not_even_asked(s3, tmp_path, thadam, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    root = fill(tmp_path / "data")
    status, _, errors = thadam("upload", root, s3.url, "--endpoint", s3.endpoint)
    assert (status, "there are no keys" in errors, s3.link.total) == (2, True, 0)
    cloud = s3.sink(access_key_id=None, secret_access_key=None)
    with capturing(live(NOISE, sinks=[sink(), cloud]), root) as capture:
        capture.housekeeping.start()
        eventually(lambda: "there are no keys" in health_of(capture)[1])
        assert health_of(capture)[0] == WARN


def test_nothing_is_sent_to_where_a_drive_was_until_it_is_back(tmp_path):
    usb = {"id": "usb", "kind": "object_store", "config": {"url": f"file://{tmp_path}/usb/r7"}}
    with capturing(live(NOISE, sinks=[sink(), usb]), fill(tmp_path / "data")) as capture:
        uploader = capture.housekeeping.uploaders["usb"]
        for _ in range(2):
            with tmpfs(tmp_path / "usb", "1m"):
                assert (uploader.step(), len(stored(tmp_path / "usb/r7"))) == (True, 4)
            with pytest.raises(UsageError, match="no drive is mounted"):
                uploader.step()
            (tmp_path / "usb").rmdir()
