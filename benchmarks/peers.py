"""Convert every topic of a bag to zstd Parquet with one of the competing readers.

Each is the short script that a user of that reader would write: all fields, one file a topic, and
no checks, event IDs or crash safety. Dictionary encoding is off, which is faster and smaller here
than the default. The packages are rerun-sdk and roboto-mcap-codec (Rust), baglab-mcap-backend
(C++), rosbags and mcap-ros2-support.
"""

# The whole process is timed, so each reader is imported only by the function that uses it.

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

ROWS_PER_GROUP = 65_536
BYTES_PER_GROUP = 8 * 2**20

FieldNames = Callable[[Any], Sequence[str] | None]
"""Gives the names of a message's fields, and None for any other value."""


class TopicFiles:
    """Writes one Parquet file for each topic, with the schema of its first table."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, pq.ParquetWriter] = {}

    def write(self, topic: str, table: pa.Table, rows_per_group: int | None = None) -> None:
        if topic not in self._writers:
            name = topic.strip("/").replace("/", "_")
            self._writers[topic] = pq.ParquetWriter(
                self._folder / f"{name}.parquet",
                table.schema,
                compression="zstd",
                compression_level=1,
                use_dictionary=False,
            )
        self._writers[topic].write_table(table, row_group_size=rows_per_group)

    def close(self) -> None:
        """Finish the files that are open. Other topics may still be written."""
        for writer in self._writers.values():
            writer.close()
        self._writers.clear()


def topics_of(bag: Path) -> list[str]:
    from mcap.reader import make_reader

    with bag.open("rb") as stream:
        channels = make_reader(stream).get_summary().channels
    return [channel.topic for channel in channels.values()]


def plain(value: Any, field_names: FieldNames) -> Any:
    """A decoded message as nested dicts."""
    names = field_names(value)
    if names is not None:
        return {name: plain(getattr(value, name), field_names) for name in names}
    if isinstance(value, list) and value and field_names(value[0]) is not None:
        return [plain(item, field_names) for item in value]
    return value


def write_messages(
    files: TopicFiles, messages: Iterable[tuple[str, int, Any]], field_names: FieldNames
) -> None:
    """Write a row for each topic, log time and decoded message."""
    pending = defaultdict(list)
    for topic, log_time, message in messages:
        pending[topic].append({"log_time": log_time, **plain(message, field_names)})
        if len(pending[topic]) == ROWS_PER_GROUP:
            files.write(topic, pa.Table.from_pylist(pending.pop(topic)))
    for topic in list(pending):
        files.write(topic, pa.Table.from_pylist(pending.pop(topic)))


def roboto(bag: Path, files: TopicFiles) -> None:
    import mcap_codec

    with bag.open("rb") as stream:

        def read(offset: int, length: int) -> bytes:
            stream.seek(offset)
            return stream.read(length)

        for topic in topics_of(bag):
            with mcap_codec.open_mcap_file(
                read,
                bag.stat().st_size,
                channel=mcap_codec.TopicName(topic),
                timestamp=mcap_codec.TimestampSource("message_log_time"),
            ) as cursor:
                batches = cursor.to_record_batch_reader()
                pending = []
                for batch in batches:
                    pending.append(batch)
                    if sum(map(len, pending)) >= ROWS_PER_GROUP:
                        files.write(topic, pa.Table.from_batches(pending))
                        pending = []
                files.write(topic, pa.Table.from_batches(pending, batches.schema))
                files.close()


def rerun(bag: Path, files: TopicFiles) -> None:
    from rerun.chunk import McapReader

    pending = defaultdict(list)
    pending_bytes: Counter[str] = Counter()
    for chunk in McapReader(bag, decoders=["ros2_reflection", "protobuf"]).stream():
        if chunk.is_static:
            continue
        topic = str(chunk.entity_path)
        batch = chunk.to_record_batch()
        columns = {
            name: batch[name].flatten() if name.endswith(":message") else batch[name]
            for name in batch.schema.names[1:]
        }
        pending[topic].append(pa.table(columns))
        pending_bytes[topic] += batch.nbytes
        if pending_bytes[topic] > BYTES_PER_GROUP:
            files.write(topic, pa.concat_tables(pending.pop(topic)))
            pending_bytes[topic] = 0
    for topic in list(pending):
        files.write(topic, pa.concat_tables(pending.pop(topic)))


def baglab(bag: Path, files: TopicFiles) -> None:
    import baglab_mcap_backend

    for topic in topics_of(bag):
        table = pa.table(baglab_mcap_backend.read_topic(str(bag), topic))
        files.write(topic, table, ROWS_PER_GROUP)
        files.close()


def rosbags(bag: Path, files: TopicFiles) -> None:
    from rosbags.highlevel import AnyReader

    @cache
    def field_names(kind: type) -> list[str] | None:
        if not dataclasses.is_dataclass(kind):
            return None
        return [field.name for field in dataclasses.fields(kind) if not field.name.startswith("__")]

    with AnyReader([bag]) as reader:
        messages = (
            (connection.topic, log_time, reader.deserialize(payload, connection.msgtype))
            for connection, log_time, payload in reader.messages()
        )
        write_messages(files, messages, lambda value: field_names(type(value)))


def mcap_ros2(bag: Path, files: TopicFiles) -> None:
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    with bag.open("rb") as stream:
        reader = make_reader(stream, decoder_factories=[DecoderFactory()])
        messages = (
            (channel.topic, record.log_time, message)
            for _, channel, record, message in reader.iter_decoded_messages()
        )
        write_messages(files, messages, lambda value: getattr(value, "__slots__", None))


def main() -> None:
    peers = {peer.__name__: peer for peer in (rerun, roboto, baglab, rosbags, mcap_ros2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("bag", type=Path, help="an MCAP file, or for rosbags any bag")
    parser.add_argument("out", type=Path, help="the folder to write into")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with closing(TopicFiles(args.out)) as files:
        peers[args.peer](args.bag, files)


if __name__ == "__main__":
    main()
