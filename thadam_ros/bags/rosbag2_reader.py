"""Reading through rosbag2_py, which knows every storage plugin that is installed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.bags.split import BATCH_BYTES, EVERYTHING, BagContents, Needs, Report
from thadam_ros.messages.schemas import stored_schema
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import LATEST

_MESSAGE_BYTES = 200
"""What a message costs as Python objects, beyond its payload."""


class Rosbag2Split:
    """A split read through rosbag2_py. A message's position is its number in the plugin's order."""

    def __init__(self, path: Path, storage: str, report: Report) -> None:
        self._path = path
        self._storage = storage
        self._report = report
        self.progress = 0.0

    def distro(self) -> str | None:
        metadata = self._open().get_metadata()
        return getattr(metadata, "ros_distro", None) or None

    def read_contents(self) -> BagContents:
        return BagContents.of(self.batches(START, EVERYTHING, BATCH_BYTES, LATEST))

    def position_at(self, share: float) -> int:
        return START

    def batches(
        self, after: int, needs: Needs, batch_bytes: int, until: int
    ) -> Iterator[MessageBatch]:
        reader = self._open()
        total = reader.get_metadata().message_count
        channels = _channels(reader)
        index_of = {channel.topic: index for index, channel in enumerate(channels)}
        done = 0
        for messages in self._runs(reader, batch_bytes):
            topics, payloads, log_times, *send_times = zip(*messages, strict=True)
            positions = np.arange(done, done + len(messages))
            done += len(messages)
            indexes = [index_of[topic] for topic in topics]
            batch = MessageBatch.of(channels, indexes, payloads, log_times, positions)
            if send_times and self._storage != "sqlite3":
                batch = replace(batch, publish_time=np.array(send_times[0], np.int64))
            self.progress = done / max(total, done)
            yield batch.after(after)

    def _runs(self, reader: Any, batch_bytes: int) -> Iterator[list[Any]]:
        """Lists of messages of about `batch_bytes`, until the plugin ends or fails."""
        read = getattr(reader, "read_next_ext", reader.read_next)
        messages = []
        held = 0
        try:
            while reader.has_next():
                message = read()
                messages.append(message)
                held += len(message[1]) + _MESSAGE_BYTES
                if held >= batch_bytes:
                    yield messages
                    messages = []
                    held = 0
        except RuntimeError as error:
            self._report(f"rosbag2_py stopped reading it ({error})")
        if messages:
            yield messages

    def _open(self) -> Any:
        try:
            import rosbag2_py
        except ImportError as error:
            raise UnreadableError(
                f"reading its {self._storage!r} storage this way needs rosbag2_py; "
                "source a ROS installation that has it and the storage plugin"
            ) from error
        reader = rosbag2_py.SequentialReader()
        try:
            storage = rosbag2_py.StorageOptions(uri=str(self._path), storage_id=self._storage)
            reader.open(storage, rosbag2_py.ConverterOptions("", ""))
        except RuntimeError as error:
            raise UnreadableError(f"rosbag2_py cannot open it ({error})") from error
        if self._storage == "mcap" and hasattr(reader, "set_read_order"):
            reader.set_read_order(rosbag2_py.ReadOrder(rosbag2_py.ReadOrderSortBy.File, False))
        return reader


def _channels(reader: Any) -> list[Channel]:
    definitions = {}
    if hasattr(reader, "get_all_message_definitions"):
        for entry in reader.get_all_message_definitions():
            schema = entry.encoded_message_definition.encode()
            definitions[entry.topic_type] = (entry.encoding, schema)
    channels = []
    for topic in reader.get_all_topics_and_types():
        encoding = topic.serialization_format or "cdr"
        schema_encoding, schema = stored_schema(definitions, topic.type)
        channel = Channel(topic.name, topic.type, encoding, schema_encoding, schema)
        channels.append(replace(channel, type_hash=getattr(topic, "type_description_hash", "")))
    return channels
