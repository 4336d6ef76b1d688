"""Live capture from the WAL on, with JSON entries standing where a source would put its own."""

import json
import struct
from contextlib import closing, contextmanager, suppress

from mcap.exceptions import McapError
from mcap.reader import NonSeekingReader

from support import SECOND, T0
from support.pipelines import dataset, document, fields, parse
from thadam_ros.engine.live.capture import EPOCH_NOTE, Capture
from thadam_ros.model.batch import Channel
from thadam_ros.store.catalog import Catalog
from thadam_ros.wal.spool import spool_folder
from thadam_ros.wal.wal_file import Stream

STREAM = Stream(Channel("/t", "", "json"))
VALUES = dataset(fields(v="i32"))


def live(datasets=VALUES, steps=(), **sections):
    return document(datasets, steps, kind="ros2_live", **sections)


def entries(values, padding=0, start=T0):
    return [
        (start + v * SECOND, 0, 0, json.dumps({"v": v, "p": "x" * padding}).encode(), STREAM, False)
        for v in values
    ]


def put(capture, values, padding=0, start=T0):
    capture.intake.put(entries(values, padding, start))
    assert capture.intake.wait(30)


@contextmanager
def capturing(content, root, crash=False):
    capture = Capture(parse(content, root.parent), root)
    if crash:  # With its tables stopped and then abandoned, only the WAL is left.
        capture._stopping = True
        capture._wake.set()
        capture._thread.join()
    try:
        yield capture
    finally:
        if crash:
            capture.intake.close(0)
            capture.folder.close()
        else:
            capture.stop()


def spool_of(root):
    with closing(Catalog(root, writable=True)) as catalog:
        return spool_folder(root / "wal", catalog.note(EPOCH_NOTE))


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
