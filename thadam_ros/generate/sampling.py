"""Looking at a topic's first messages, for what its definition cannot say."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Wanted
from thadam_ros.messages.codecs import codec_for, decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.json_view import JsonView
from thadam_ros.messages.paths import holds_stamp
from thadam_ros.messages.types import Member, MessageType, full_name
from thadam_ros.messages.view import NoSuchPathError, View
from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import TimeFormat

EXPLODED = {"tf2_msgs/msg/TFMessage": "transforms", "diagnostic_msgs/msg/DiagnosticArray": "status"}
JOINT_STATE = "sensor_msgs/msg/JointState"
_MAX_JSON_SHAPES = 10_000
_MAX_UNSTAMPED = 10_000
"""How many messages with a zero stamp are looked at before log time is settled for."""
_EXACT_FLOAT_BITS = 53
_BATCH_BYTES = 2**20


@dataclass
class TopicSample:
    """What one channel's first messages show, from which its dataset is proposed.

    `message` is None for JSON, and `problem` says why a channel cannot be read at all.
    """

    channel: Channel
    decode: str = ""
    """The `decode` key that its dataset gets."""
    message: MessageType | None = None
    problem: str | None = None
    seen: int = 0
    log_time: int | None = None
    stamp: tuple[int, int] | None = None
    """The first header stamp that is not zero, and its message's log time."""
    largest: int = 0
    joints: dict[str, None] = field(default_factory=dict)
    documents: dict[object, Any] = field(default_factory=dict)
    """One JSON value of each shape."""

    @classmethod
    def of(cls, channel: Channel, definitions: Definitions) -> TopicSample:
        """A sample of a channel that has seen no messages yet."""
        try:
            codec = codec_for(channel)
            return cls(channel, codec.decode, codec.message_type(channel, definitions))
        except UnreadableError as error:
            return cls(channel, problem=str(error))

    @property
    def stamp_path(self) -> tuple[str, ...] | None:
        """Where a ROS type has its header stamp."""
        if self.message is None:
            return None
        root = Member("", self.message)
        in_first_element = (EXPLODED.get(self.message.name, ""), "0", "header", "stamp")
        for path in (in_first_element, ("header", "stamp")):
            if holds_stamp(root, path):
                return path
        return None

    @property
    def is_complete(self) -> bool:
        """Whether there is no need to see more messages."""
        if self.problem:
            return True
        if self.message is None:
            return False  # Any JSON message may bring a new key.
        if self.stamp_path and not self.stamp:
            return self.seen >= _MAX_UNSTAMPED
        return self.seen > 0

    def observe(self, batch: MessageBatch, definitions: Definitions) -> None:
        """Take in more messages of this channel."""
        batch = batch.take(slice(_MAX_UNSTAMPED if self.message else None))
        self.largest = max(self.largest, int(batch.size.max()))
        self.seen += len(batch)
        if self.log_time is None:
            self.log_time = int(batch.log_time[0])
        if self.problem:
            return
        decode = decoder_for(self.channel, self.decode, definitions)
        for rows, view in decode(batch).views:
            stamps = self._stamps(view)
            if self.stamp is None and stamps.any():
                first = np.flatnonzero(stamps)[0]
                self.stamp = int(stamps[first]), int(batch.log_time[rows[first]])
            if isinstance(view, JsonView):
                self._note_shapes(view)
            elif full_name(self.channel.type_name) == JOINT_STATE:
                self._note_joints(view)

    def _note_shapes(self, view: JsonView) -> None:
        for document in view.values:
            if len(self.documents) < _MAX_JSON_SHAPES:
                self.documents.setdefault(_shape(document), document)

    def _note_joints(self, view: View) -> None:
        with suppress(NoSuchPathError):
            names = view.read(("name",), FieldType("str", 1), TimeFormat()).values
            self.joints |= dict.fromkeys(names.flatten().unique().to_pylist())

    def _stamps(self, view: View) -> Ints:
        if path := self.stamp_path:
            return to_numpy(view.read(path, FieldType("ts"), TimeFormat()).values)
        return view.header_stamps()


def _shape(value: Any) -> object:
    """What a JSON value's columns depend on: its keys, its kinds, and its integers' sizes."""
    if type(value) is dict:
        return frozenset((key, _shape(item)) for key, item in value.items())
    if type(value) is list:
        return (frozenset(map(_shape, value)),)
    if type(value) is int:
        return value < 0, max(value.bit_length(), _EXACT_FLOAT_BITS)
    return type(value)


def sample_bag(bag: Bag, definitions: Definitions, wanted: Wanted) -> list[TopicSample]:
    """A sample of each wanted channel that has messages. Reading stops once all are known."""
    counts = bag.contents.counts
    channels = [channel for channel in counts if wanted(channel)]
    samples = {channel: TopicSample.of(channel, definitions) for channel in channels}
    waiting = {channel for channel, sample in samples.items() if not sample.is_complete}
    if not waiting:
        return list(samples.values())
    for batch in bag.batches(wanted=waiting.__contains__, batch_bytes=_BATCH_BYTES):
        for index in batch.counts():
            channel = batch.channels[index]
            if channel in waiting:
                sample = samples[channel]
                sample.observe(batch.keep(batch.channel == index), definitions)
                if sample.is_complete or sample.seen >= counts[channel]:
                    waiting.remove(channel)
        if not waiting:
            break
    return list(samples.values())
