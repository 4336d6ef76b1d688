"""moto's S3 server on loopback, behind a TCP link that can be cut, slowed and measured."""

import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import boto3

from support import eventually

KEY_ID = "AKIA-TEST-ACCESS-ID"
SECRET = "test/secret+that-must-not-leak"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def running_moto():
    port = _free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: _answers(port), 60)
            yield port
        finally:
            server.kill()


class Link:
    """Forwards one port to another. `sent` has the time and the size of all that went up."""

    def __init__(self, target):
        self.port = _free_port()
        self.sent = []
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
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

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
    return {str(path.relative_to(root)): path.read_bytes() for path in paths if path.is_file()}
