"""Real files of ROS 1 and protobuf, against rosbags and Google's library."""

import json
from collections import defaultdict

import pytest
from google.protobuf import descriptor_pb2
from mcap.reader import make_reader
from rosbags.rosbag1 import Reader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from support import SHARED
from support.bags import reference_value
from support.pipelines import column, same, stored
from support.protobuf import classes_in, google_value
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.messages.view import split_dots

MANIFEST = SHARED / "other-formats" / "manifest.json"
FILES = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else ["absent"]


def ros1_reader(kind, text):
    kind = kind if "/msg/" in kind else kind.replace("/", "/msg/")
    store = get_typestore(Stores.EMPTY)
    store.register(get_types_from_msg(text.replace("roslib/Header", "std_msgs/Header"), kind))
    return lambda data: store.deserialize_ros1(data, kind)


def reference_messages(path):
    """Each topic's log times and decoded messages, in the order of those times."""
    found, readers = defaultdict(list), {}
    if path.suffix == ".bag":
        with Reader(path) as bag:
            readers = {own.id: ros1_reader(own.msgtype, own.msgdef.data) for own in bag.connections}
            for own, time, data in bag.messages():
                found["/" + own.topic.lstrip("/")].append((time, readers[own.id](data)))
        return found
    with path.open("rb") as stream:
        for schema, channel, record in make_reader(stream).iter_messages():
            if schema.data not in readers and schema.encoding == "protobuf":
                files = descriptor_pb2.FileDescriptorSet.FromString(schema.data).file
                readers[schema.data] = classes_in(*files)(schema.name).FromString
            elif schema.data not in readers:
                readers[schema.data] = ros1_reader(schema.name, schema.data.decode())
            found[channel.topic].append((record.log_time, readers[schema.data](record.data)))
    return found


@pytest.mark.parametrize("name", FILES)
def test_a_real_file_converts_to_the_values_of_another_reader(name, shared, tmp_path, thadam):
    path, out = shared / "other-formats" / name, tmp_path / "out"
    assert thadam("convert", path, "-o", out, "--with-blobs")[0] == 0
    reference = reference_messages(path)
    datasets = Pipeline.load(out / "pipeline.yaml").options.datasets if reference else []
    assert {own.match.topic for own in datasets} == set(reference)
    value = google_value if "protobuf" in name else reference_value
    for dataset in datasets:
        array = dataset.explode and dataset.explode.path.tokens[0]
        messages = reference[dataset.match.topic]
        expected = [(t, e) for t, m in messages for e in (getattr(m, array) if array else [m])]
        rows = sorted(stored(out, dataset.id), key=lambda row: (row["_log_time"], row["_position"]))
        assert column(rows, "_log_time") == [time for time, _ in expected]
        own_names = (
            getattr(expected[0][1], "__dataclass_fields__", None)
            or expected[0][1].DESCRIPTOR.fields_by_name
        )
        names = {
            own for own in own_names if own.islower() and not own.startswith(("_", "structure_"))
        }
        assert {own.name.partition(".")[0] for own in dataset.fields} == names
        for field in dataset.fields:
            values = [value(own, split_dots(field.pointer.tokens)) for _, own in expected]
            assert same(column(rows, field.name), values), (dataset.id, field.name)
            if field.name in ("header.stamp", "timestamp"):
                assert column(rows, "_header_time") == [own or None for own in values]
