"""Looking at first messages, for what a topic's definition or a bag's metadata cannot say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.samples import FirstMessages
from thadam_ros.bags.split import Needs, Wanted
from thadam_ros.generate.json_shapes import Shape
from thadam_ros.messages.codecs import codec_for, decoder_for
from thadam_ros.messages.definitions import Definitions, misfits
from thadam_ros.messages.dialects import ROS2
from thadam_ros.messages.json_view import JsonView
from thadam_ros.messages.msg_text import render_bundle
from thadam_ros.messages.paths import holds_stamp
from thadam_ros.messages.types import TF_MESSAGE, Member, MessageType, full_name
from thadam_ros.messages.view import NoSuchPathError, View
from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import TimeFormat

EXPLODED = {
    TF_MESSAGE: "transforms",
    "foxglove.FrameTransforms": "transforms",
    "diagnostic_msgs/msg/DiagnosticArray": "status",
}
JOINT_STATE = "sensor_msgs/msg/JointState"
_MAX_UNSTAMPED = 10_000
"""How many messages with a zero stamp are looked at before log time is settled for."""
_BATCH_BYTES = 2**20
DEFAULT_DISTRO = "humble"
"""The last distro whose bags carry neither definitions nor, always, its name."""
_CANDIDATES = (DEFAULT_DISTRO, "galactic", "foxy", "eloquent", "dashing", "jazzy")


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
    shape: Shape = field(default_factory=Shape)
    """What its JSON messages have held."""
    is_converted: bool = False
    """Whether its recording has rows already, which no change to a dataset may outdate."""

    @classmethod
    def of(cls, channel: Channel, definitions: Definitions) -> TopicSample:
        """A sample of a channel that has seen no messages yet."""
        try:
            codec = codec_for(channel)
            return cls(channel, codec.decode, codec.message_type(channel, definitions))
        except UnreadableError as error:
            return cls(channel, problem=str(error))

    @cached_property
    def stamp_path(self) -> tuple[str, ...] | None:
        """Where its type has its stamp: in a header, or else at the top as /rosout has."""
        if self.message is None:
            return None
        paths = codec_for(self.channel).stamps
        in_first_element = (EXPLODED.get(self.message.name, ""), "0", *paths[0])
        root = Member("", self.message)
        return next((path for path in (in_first_element, *paths) if holds_stamp(root, path)), None)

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
                self.shape.add(view.values)
            elif full_name(self.channel.type_name) == JOINT_STATE:
                self._note_joints(view)

    def _note_joints(self, view: View) -> None:
        with suppress(NoSuchPathError):
            names = view.read(("name",), FieldType("str", 1), TimeFormat()).values
            self.joints |= dict.fromkeys(names.flatten().unique().to_pylist())

    def _stamps(self, view: View) -> Ints:
        if path := self.stamp_path:
            return to_numpy(view.read(path, FieldType("ts"), TimeFormat()).values)
        return view.header_stamps()


def sample_bag(
    bag: Bag, definitions: Definitions, wanted: Wanted, is_stopped: Callable[[], bool]
) -> list[TopicSample]:
    """A sample of each wanted channel that has messages. Reading stops once all are known."""
    counts = bag.contents.counts
    channels = [channel for channel in counts if wanted(channel)]
    samples = {channel: TopicSample.of(channel, definitions) for channel in channels}
    waiting = {channel for channel, sample in samples.items() if not sample.is_complete}
    if not waiting:
        return list(samples.values())
    for batch in bag.batches(needs=Needs(waiting.__contains__), batch_bytes=_BATCH_BYTES):
        for index in batch.counts():
            channel = batch.channels[index]
            if channel in waiting:
                sample = samples[channel]
                sample.observe(batch.keep(batch.channel == index), definitions)
                if sample.is_complete or sample.seen >= counts[channel]:
                    waiting.remove(channel)
        if not waiting or is_stopped():
            break
    return list(samples.values())


def guess_distro(bag: Bag, msg_dirs: Sequence[Path], first: FirstMessages) -> str:
    """The default, unless another distro's definitions fit more of the topics' first messages."""
    bare = [c for c in bag.contents.counts if codec_for(c).dialect is ROS2 and not c.schema]
    default = Definitions(msg_dirs, DEFAULT_DISTRO)
    candidates = [Definitions(msg_dirs, distro) for distro in _CANDIDATES[1:]]
    telling = [
        channel
        for channel in bare
        if (layout := _layout(channel, default))
        and any(_layout(channel, other) not in (None, layout) for other in candidates)
    ]

    def fitting(definitions: Definitions) -> int:
        known = [channel for channel in telling if _layout(channel, definitions)]
        return sum(not misfits(definitions.of(own), first.first_messages(own)) for own in known)

    return max([default, *candidates], key=fitting).distro or DEFAULT_DISTRO


def _layout(channel: Channel, definitions: Definitions) -> str | None:
    try:
        return render_bundle(definitions.of(channel), with_constants=False)
    except UnreadableError:
        return None
