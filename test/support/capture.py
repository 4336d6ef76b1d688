"""Live capture from the WAL on, with JSON messages standing where a source would put its own."""

import base64
import json
import random
import struct
from contextlib import contextmanager, suppress

from mcap.exceptions import McapError
from mcap.reader import NonSeekingReader

from demo.messages import definition
from support import SECOND, T0
from support.pipelines import dataset, document, fields, parse
from thadam_ros.capture.capture import Capture
from thadam_ros.model.batch import Channel
from thadam_ros.store.catalog import Catalog
from thadam_ros.wal.received import Received, Stream
from thadam_ros.wal.spool import spool_folder

STREAM = Stream(Channel("/t", "", "json"))
VALUES = dataset(fields(v="i32"))
NOISE = dataset(fields(v="i32", p="str"))


def live(datasets=VALUES, steps=(), **sections):
    return document(datasets, steps, kind="ros2_live", **sections)


def received(values, padding=0, start=T0, stream=STREAM):
    payloads = [json.dumps({"v": v, "p": "x" * padding}).encode() for v in values]
    return Received.of(stream, payloads, [start + v * SECOND for v in values])


def put(capture, values, padding=0, start=T0):
    capture.queue.put(received(values, padding, start))
    assert capture.queue.wait(30)


@contextmanager
def capturing(content, root, crash=False):
    """A capture whose tables move only when the test calls `step` or `flush`.

    With `crash` it is abandoned at the end, so that only the WAL has what was put.
    """
    capture = Capture.open(parse(content, root.parent), root)
    try:
        yield capture
    finally:
        if crash:
            capture.queue.close(0)
            capture.folder.close()
        else:
            capture.stop()


def put_messages(capture, messages):
    """Put messages of the sample robots, fifty to a frame."""
    streams = {
        (topic, kind): Stream(
            Channel(topic, kind, "cdr", "ros2msg", definition(kind).encode()), "static" in topic
        )
        for topic, kind in {own[:2] for own in messages}
    }
    for start in range(0, len(messages), 50):
        parts = [Received.of(streams[m[:2]], [m.data], [m.time]) for m in messages[start:][:50]]
        capture.queue.put(Received.concat(parts))
    assert capture.queue.wait(30)


def automatic(**sections):
    return document([], kind="ros2_live", source={"auto_datasets": True}, **sections)


def spool_of(root):
    with Catalog(root, writable=False) as catalog:
        return spool_folder(root / "wal", catalog.live_settings().epoch)


def wal_payloads(root, topic):
    """A topic's messages in the WAL, by the mcap library. A file may be torn, or just removed."""
    for path in sorted(root.glob("wal/*")):
        with (
            suppress(FileNotFoundError, McapError, struct.error, ValueError),
            path.open("rb") as stream,
        ):
            reader = NonSeekingReader(stream, validate_crcs=True)
            for _, _, record in reader.iter_messages(topic, log_time_order=False):
                yield record.data


def health_of(capture):
    """The worst level, and all the messages."""
    conditions = capture.health.conditions()
    return max(own.level for own in conditions), "; ".join(own.message for own in conditions)


def noise(capture, values, size):
    """Put messages whose rows are about this large, and do not compress."""
    texts = (base64.b64encode(random.Random(v).randbytes(size)).decode() for v in values)
    payloads = [json.dumps({"v": v, "p": p}).encode() for v, p in zip(values, texts, strict=True)]
    capture.put(Received.of(STREAM, payloads, [T0 + v * SECOND for v in values]))
    assert capture.queue.wait(30)
