"""The S3 servers of moto and SeaweedFS on loopback, behind a TCP link that can be cut, slowed and measured."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from support import eventually, free_port, server_program
from thadam_ros.store.records import MANIFESTS

KEY_ID = "AKIA-TEST-ACCESS-ID"
SECRET = "test/secret+that-must-not-leak"


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def running_moto():
    return _running("moto.server", "-H", "127.0.0.1", "-p")


def running_gcs():
    """An emulator of Google Cloud Storage, with the bucket `fleet`."""
    options = ("--in-memory", "--default-bucket", "fleet", "--host", "127.0.0.1", "--port")
    return _running("gcp_storage_emulator", "start", *options)


@contextmanager
def _running(module, *before_port):
    port = free_port()
    command = [sys.executable, "-m", module, *before_port, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: _answers(port), 60)
            yield port
        finally:
            server.kill()


@contextmanager
def running_seaweedfs(folder):
    """Unlike moto, it checks the keys."""
    keys = {"accessKey": KEY_ID, "secretKey": SECRET}
    identity = {
        "name": "test",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 32,
        "volume.max": 1000,
        "volume.minFreeSpace": 0,
    }
    command = [server_program("weed"), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]

    def takes_files():
        with suppress(BotoCoreError, ClientError), Store(ports["s3.port"]) as store:
            return store.client.put_object(Bucket=store.bucket, Key="a", Body=b"a" * 10_000)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: _answers(ports["s3.port"]) and takes_files(), 90)
            yield ports["s3.port"]
        finally:
            server.kill()


class Link:
    """Forwards one port to another. `sent` has the time and the size of all that went up."""

    def __init__(self, target):
        self.port = free_port()
        self.sent = []
        self.requests = []
        """The method and the target of each."""
        self.received = 0
        self.bytes_per_second = None
        self._target = target
        self._sockets = []
        self.start()

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def stop(self):
        while self._sockets:
            with self._sockets.pop() as own, suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    @property
    def total(self):
        return sum(size for _, size in self.sent)

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client = listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [client, server]
                for pair in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target, is_up):
        with suppress(OSError):
            while data := source.recv(16384):
                if is_up:
                    self.sent.append((time.monotonic(), len(data)))
                    self.requests += re.findall(r"^([A-Z]+) (/\S*) HTTP/", data.decode("latin1"))
                else:
                    self.received += len(data)
                if is_up and (rate := self.bytes_per_second):
                    time.sleep(len(data) / rate)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Store:
    """One bucket. boto3 reads it directly, and the product reaches it through `link`."""

    def __init__(self, port):
        self.link = Link(port)
        self.bucket = f"fleet-{uuid.uuid4().hex}"
        self.url = f"s3://{self.bucket}/r7"
        self.endpoint = f"http://127.0.0.1:{self.link.port}"
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            region_name="us-east-1",
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
        )
        self.client.create_bucket(Bucket=self.bucket)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.stop()

    def sink(self, **config):
        access = {"access_key_id": KEY_ID, "secret_access_key": SECRET, "region": "us-east-1"}
        place = {"url": self.url, "endpoint": self.endpoint}
        return {"id": "cloud", "kind": "object_store", "config": place | access | config}

    def keys(self):
        """Those of the files that have been sent, which manifests are not."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
        return [key for key in keys if MANIFESTS not in key]

    def objects(self):
        return {
            key.removeprefix("r7/"): self.client.get_object(Bucket=self.bucket, Key=key)[
                "Body"
            ].read()
            for key in self.keys()
        }


def finished_files(root):
    """What an upload of a data folder should hold."""
    paths = (
        path for top in ("parquet", "incidents", "_thadam") for path in root.glob(f"{top}/**/*")
    )
    return {
        str(path.relative_to(root)): path.read_bytes()
        for path in paths
        if path.is_file() and MANIFESTS not in str(path)
    }
