"""The process that talks to S3 or Google Cloud Storage. Each line of its input is a request.

Arrow publishes an object when its stream is closed or collected, however little was written, and
has no way to abandon one. Ending the process is that way. It also keeps a hung connection from
holding up the node's exit.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import urllib.request
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO
from urllib.parse import SplitResult, urlsplit

import pyarrow as pa
import pyarrow.fs

from thadam_ros.upload.transfer import Pace, sizes_in, transfer

_MAX_UNSENT_BYTES = 20 * 2**20
_CONNECT_SECONDS = 10
_STALLED_SECONDS = 60


def _connect(settings: dict[str, Any], attempts: int) -> pyarrow.fs.FileSystem:
    endpoint = urlsplit(settings["endpoint"] or "")
    where = {"endpoint_override": endpoint.netloc or None, "scheme": endpoint.scheme or "https"}
    if settings["scheme"] == "gs":
        return pyarrow.fs.GcsFileSystem(**where)
    # With no region, the AWS library would look for one on the network.
    region = settings["region"] or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    return pyarrow.fs.S3FileSystem(
        access_key=settings["access_key_id"],
        secret_key=settings["secret_access_key"],
        region=region or "us-east-1",
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_STALLED_SECONDS,
        retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=attempts),
        proxy_options=_proxy_for(endpoint),
        allow_delayed_open=True,
        **where,
    )


def _proxy_for(endpoint: SplitResult) -> str | None:
    """The AWS library would pass over `https_proxy` and `no_proxy`."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(endpoint.scheme or "https") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(endpoint.netloc or "s3.amazonaws.com"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _write(
    store: pyarrow.fs.FileSystem, held: list[object], source: BinaryIO, key: str, pace: Pace
) -> None:
    stream = store.open_output_stream(key, compression=None)
    held.append(stream)
    unsent = 0
    for block in pace.blocks(source):
        unsent += stream.write(block)
        if unsent >= _MAX_UNSENT_BYTES:
            stream.flush()
            unsent = 0
    stream.close()
    held.clear()


def _read_requests(requests: SimpleQueue[dict[str, Any]]) -> None:
    """The input ends when the parent does, even if it is killed."""
    try:
        for line in sys.stdin:
            requests.put(json.loads(line))
    finally:
        os._exit(0)


def main() -> None:
    """Answer each request with a line. After an error in the middle of an object, end.

    A request with a `path` sends that file to its `key`, and one without lists what is under it.
    """
    requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    settings = requests.get()
    pace = Pace(settings["max_rate"])
    connect = cache(partial(_connect, settings))
    held: list[object] = []
    reply: dict[str, object]
    while not held:
        request = requests.get()
        try:
            store = connect(1)
            if "path" in request:
                write = partial(_write, connect(settings["write_attempts"]), held)
                reply = {
                    "result": transfer(store, write, Path(request["path"]), request["key"], pace)
                }
            else:
                reply = {"result": sizes_in(store, request["key"])}
        except (OSError, pa.ArrowException, ImportError) as error:
            reply = {"error": str(error), "ends": bool(held)}
        print(json.dumps(reply), flush=True)
    os._exit(1)


if __name__ == "__main__":
    main()
