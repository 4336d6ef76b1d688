"""Real recordings, against their manifest and against rosbags and mcap as readers."""

import json
import re
import shutil
import sqlite3
import struct
from collections import defaultdict
from contextlib import closing

import pytest
import zstandard
from mcap.exceptions import EndOfFile
from mcap.reader import NonSeekingReader
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

from support import SHARED
from support.bags import reference_value
from support.pipelines import assert_adds_up, column, same, stored
from thadam_ros.bags.bag import Bag
from thadam_ros.bags.recordings import find_bags
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.messages.view import split_dots

MANIFEST = SHARED / "bags" / "manifest.json"
BAGS = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else {"absent": {}}
INCOMPLETE = {
    "gridmap-old", "jazzy-mcap-killed", "jazzy-mcap-killed-long", "nebula-radar",
    "rb2-actions-mcap", "turtlebot3-gazebo",
}  # fmt: skip


def unpacked(data):
    return (
        zstandard.ZstdDecompressor().stream_reader(data).read()
        if data[:4] == b"\x28\xb5\x2f\xfd"
        else data
    )


def reference_messages(folder, scratch):
    """By topic: (type, definition, log time, payload), in stored order."""
    found = defaultdict(list)
    for path in sorted(folder.glob("*.[md][cb]*")):
        scratch.write_bytes(unpacked(path.read_bytes()))
        if ".db3" in path.name:
            with closing(sqlite3.connect(scratch)) as db:
                query = "SELECT name, type, timestamp, data FROM messages m JOIN topics t ON t.id = topic_id ORDER BY m.id"
                texts = {}
                if db.execute(
                    "SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'"
                ).fetchone():
                    texts = dict(
                        db.execute(
                            "SELECT topic_type, encoded_message_definition FROM message_definitions"
                        )
                    )
                for topic, kind, time, data in db.execute(query):
                    found[topic].append((kind, texts.get(kind, ""), time, unpacked(data)))
            continue
        with scratch.open("rb") as stream:
            try:
                for schema, channel, record in NonSeekingReader(stream).iter_messages(
                    log_time_order=False
                ):
                    text = schema.data.decode(errors="replace")
                    found[channel.topic].append(
                        (schema.name, text, record.log_time, unpacked(record.data))
                    )
            except (EndOfFile, struct.error):
                pass
    return found


def deserialiser(kind, text):
    kind = kind if "/msg/" in kind else kind.replace("/", "/msg/")
    store = get_typestore(Stores.EMPTY if text else Stores.ROS2_HUMBLE)
    if "IDL: " in text:
        parts = [
            re.sub(r"(?m)^(IDL:|#include).*", "", part) for part in text.split("=" * 80 + "\n")[1:]
        ]
        store.register(
            {name: value for part in parts for name, value in get_types_from_idl(part).items()}
        )
    elif text:
        store.register(get_types_from_msg(text, kind))
    return lambda data: store.deserialize_cdr(data, kind)


def as_bytes(value, depth):
    """rosbags reads `byte` as signed."""
    return [as_bytes(item, depth - 1) for item in value] if depth else bytes(v % 256 for v in value)


def json_value(value, tokens):
    return json_value(value[tokens[0]], tokens[1:]) if tokens else value


@pytest.mark.parametrize("name", BAGS)
def test_a_real_bag_converts_with_no_config(name, shared, tmp_path, thadam, no_workspace):
    bag, out = shared / "bags" / name, tmp_path / "out"
    status, _, errors = thadam("convert", bag, "-o", out, "--with-blobs")
    assert status == (3 if name in INCOMPLETE else 0)
    pipeline = out / "pipeline.yaml"
    datasets = (
        {d.match.topic: d for d in Pipeline.load(pipeline).options.datasets}
        if pipeline.exists()
        else {}
    )
    counts = {
        t["table"]: t["accounting"]
        for t in json.loads(thadam("inspect", out, "--json")[1])["tables"]
    }
    reference = reference_messages(bag, tmp_path / "plain")
    for topic, facts in BAGS[name]["topics"].items():
        if topic not in datasets:
            assert not facts["decodes"]
            assert f"{topic} ({facts['type']}) is left out" in errors
            continue
        dataset = datasets[topic]
        assert_adds_up(tally := counts[f"parquet/{dataset.id}"])
        assert tally["matched"] == tally["accepted"] == facts["messages"]
        if not facts["decodes"]:
            continue
        is_json = dataset.decode == "json"
        read = json.loads if is_json else deserialiser(*reference[topic][0][:2])
        expected = [(time, read(data)) for _, _, time, data in reference[topic]]
        array = dataset.explode and dataset.explode.path.tokens[0]
        expected = [(t, m, e) for t, m in expected for e in (getattr(m, array) if array else [m])]
        rows = sorted(stored(out, dataset.id), key=lambda row: row["_position"])
        assert column(rows, "_log_time") == [time for time, _, _ in expected]
        for field in dataset.fields:
            tokens, value = (
                split_dots(field.pointer.tokens),
                json_value if is_json else reference_value,
            )
            values = [value(m if field.pointer.from_message else e, tokens) for _, m, e in expected]
            if field.type.base == "bytes":
                values = as_bytes(values, field.type.depth + 1)
            assert same(column(rows, field.name), values), (topic, field.name)


def test_service_events_hold_their_requests_and_responses(shared):
    from thadam_ros import read_bag

    events = read_bag(shared / "bags/rb2-services-mcap", "/add_two_ints/_service_event")
    rows = events["/add_two_ints/_service_event"].to_pylist()
    asked = [row["request.a"][0] + row["request.b"][0] for row in rows if row["request.a"]]
    assert asked and set(asked) == {row["response.sum"][0] for row in rows if row["response.sum"]}


def test_every_conformance_file_yields_its_messages(shared):
    files = sorted((shared / "mcap-conformance").glob("*/*.mcap"))
    assert len(files) > 100
    for path in files:
        records = json.loads(path.with_suffix(".json").read_text())["records"]
        expected = [
            (
                int(f["log_time"]),
                int(f["publish_time"]),
                int(f["sequence"]),
                bytes(map(int, f["data"])),
            )
            for f in (dict(record["fields"]) for record in records if record["type"] == "Message")
        ]
        with Bag(find_bags(path)[0]) as bag:
            found = [
                (b.log_time[i], b.publish_time[i], b.sequence[i], b.payload(i))
                for b in bag.batches()
                for i in range(len(b))
            ]
            assert (found, bag.contents.counts.total(), bag.problems) == (
                expected,
                len(expected),
                [],
            ), path


@pytest.mark.parametrize(
    "name", ["jazzy-sqlite3-killed", "jazzy-sqlite3-zstd-file", "rb2-split-mcap"]
)
def test_a_bag_is_never_written_into(name, shared, tmp_path, thadam):
    bag = shutil.copytree(shared / "bags" / name, tmp_path / "bag")
    before = [(path, path.stat().st_mtime_ns) for path in (bag, *sorted(bag.iterdir()))]
    assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 0
    assert thadam("convert", bag, "-o", bag / "out")[0] == 2
    assert [(path, path.stat().st_mtime_ns) for path in (bag, *sorted(bag.iterdir()))] == before
