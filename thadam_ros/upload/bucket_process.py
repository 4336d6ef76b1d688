"""The process that talks to S3 or Google Cloud Storage. Each line of its input is a request.

Arrow publishes an object when its stream is closed or collected, however little was written, and
has no way to abandon one. Ending the process is that way. It also keeps a hung connection from
holding up the node's exit.
"""

from __future__ import annotations

import io
import json
import os
import sys
import threading
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.fs

from thadam_ros.upload.connection import connect
from thadam_ros.upload.transfer import Pace, sizes_in, transfer

_MAX_UNSENT_BYTES = 20 * 2**20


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

    A request with a `path` sends that file to its `key`, and one with a `text` puts that there.
    Any other lists what is under its key.
    """
    requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    settings = requests.get()
    pace = Pace(settings["max_rate"])
    store_with = cache(partial(connect, settings))
    held: list[object] = []
    reply: dict[str, object]
    while not held:
        request = requests.get()
        try:
            store = store_with(1)
            if "path" in request:
                write = partial(_write, store_with(settings["write_attempts"]), held)
                reply = {
                    "result": transfer(store, write, Path(request["path"]), request["key"], pace)
                }
            elif "text" in request:
                _write(store, held, io.BytesIO(request["text"].encode()), request["key"], pace)
                reply = {"result": None}
            else:
                reply = {"result": sizes_in(store, request["key"])}
        except (OSError, pa.ArrowException, ImportError) as error:
            reply = {"error": str(error), "ends": bool(held)}
        print(json.dumps(reply), flush=True)
    os._exit(1)


if __name__ == "__main__":
    main()
