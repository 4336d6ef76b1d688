"""The last messages of latched topics, which a snapshot or an incident must begin with.

Several nodes share /tf_static, and some send theirs again and again with a new stamp. The topic's
last few messages may therefore all be about one frame.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter, itemgetter

import numpy as np
import pyarrow as pa

from thadam_ros.messages.codecs import TYPED, codec_for, has_type
from thadam_ros.messages.definitions import standard_definitions
from thadam_ros.messages.types import FOXGLOVE_TRANSFORMS, TF_MESSAGE
from thadam_ros.messages.view import NoSuchPathError
from thadam_ros.model.arrays import Ints, owners_of, to_numpy
from thadam_ros.model.batch import Channel, Message, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.recent import remember
from thadam_ros.model.times import TimeFormat
from thadam_ros.model.topics import is_static_tf

MAX_MESSAGES = 32
_BYTES_PER_TOPIC = 2**20
_MAX_FRAME_BYTES = 16 * 2**20

MAX_FRAMES = 1000


def is_latched(channel: Channel) -> bool:
    """Static transforms are latched even where a bag does not say so."""
    return channel.is_latched or is_static_tf(channel.topic)


def is_carried(channel: Channel) -> bool:
    """Whether a part of a bag begins with earlier messages. Foxglove's transforms hold as well."""
    return is_latched(channel) or has_type(channel, *FOXGLOVE_TRANSFORMS)


def kept_count(payload: bytes) -> int:
    """How many messages of a latched topic are kept, once this one has come. It always is."""
    return min(max(_BYTES_PER_TOPIC // max(len(payload), 1), 1), MAX_MESSAGES)


class LatchedMessages:
    """The last few different messages of each latched channel, and the last about each TF frame."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._channels: defaultdict[Channel, _LastMessages] = defaultdict(_LastMessages)
        self.extend(messages)

    def add(self, batch: MessageBatch) -> None:
        """Take in the latched ones among the next messages."""
        for index in batch.counts():
            if is_carried(channel := batch.channels[index]):
                own = batch.keep(batch.channel == index)
                rows = {row for _, row in last_rows(own)}
                rows.update(_last_different(own) if is_latched(channel) else ())
                self.extend(own.take(np.array(sorted(rows), np.int64)).messages())

    def extend(self, messages: Iterable[Message]) -> None:
        """Take in latched messages. One that is heard again after a restart counts once."""
        for channel, own in groupby(messages, attrgetter("channel")):
            self._channels[channel].extend(channel, list(own))

    def messages(self) -> list[Message]:
        """Each channel's, oldest first."""
        return [message for own in self._channels.values() for message in own.messages()]


class _LastMessages:
    """What is kept of one channel."""

    def __init__(self) -> None:
        self._by_payload: dict[bytes, Message] = {}
        self._by_frame: dict[str, Message] = {}

    def extend(self, channel: Channel, messages: Sequence[Message]) -> None:
        is_by_frame_alone = is_carried(channel) and not is_latched(channel)
        for own in () if is_by_frame_alone else messages:
            remember(self._by_payload, [(own.payload, own)], kept_count(own.payload))
        if has_transforms(channel):
            zeros = [0] * len(messages)
            payloads = [own.payload for own in messages]
            frames = last_rows(MessageBatch.of([channel], zeros, payloads, zeros, zeros))
            remember(self._by_frame, ((frame, messages[row]) for frame, row in frames), MAX_FRAMES)
            _trim(self._by_frame)

    def messages(self) -> list[Message]:
        placing = {own.payload: own for own in self._by_frame.values()}
        older = [own for payload, own in placing.items() if payload not in self._by_payload]
        return [*older, *self._by_payload.values()]


def _trim(kept: dict[str, Message]) -> None:
    """Forget the oldest messages while there are too many bytes, but never the newest."""
    while (
        len(kept) > 1 and sum(map(len, {own.payload for own in kept.values()})) > _MAX_FRAME_BYTES
    ):
        del kept[next(iter(kept))]


def _last_different(batch: MessageBatch) -> Iterable[int]:
    """The rows of the last few different messages."""
    found: dict[bytes, int] = {}
    for row in reversed(range(len(batch))):
        found.setdefault(batch.payload(row), row)
        if len(found) == MAX_MESSAGES:
            break
    return found.values()


def last_rows(batch: MessageBatch) -> list[tuple[str, int]]:
    """Each child frame in one channel's batch, and the last row that places it, in row order."""
    if not len(batch) or not has_transforms(channel := batch.channels[batch.channel[0]]):
        return []
    found: list[tuple[str, int]] = []
    for rows, frames in _child_frames(channel, batch):
        coded = frames.dictionary_encode()
        last = np.zeros(len(coded.dictionary), np.int64)
        np.maximum.at(last, to_numpy(coded.indices), rows)
        found += zip(coded.dictionary.to_pylist(), last.tolist(), strict=True)
    return sorted(found, key=itemgetter(1))[-MAX_FRAMES:]


def _child_frames(channel: Channel, batch: MessageBatch) -> Iterator[tuple[Ints, pa.Array]]:
    """Each transform's row and its child frame. What cannot be decoded has none."""
    defined = (
        Channel("", TF_MESSAGE, channel.encoding) if has_type(channel, TF_MESSAGE) else channel
    )
    with suppress(UnreadableError, NoSuchPathError):
        decode = codec_for(channel).decoder(defined, TYPED, standard_definitions())
        for rows, view in decode(batch).views:
            counts = np.ones(len(rows), np.int64)
            transforms = view
            with suppress(NoSuchPathError):  # Foxglove's FrameTransform is just one.
                counts, transforms, _ = view.explode(("transforms",))
            frames = transforms.read(("child_frame_id",), FieldType("str"), TimeFormat()).values
            yield rows[owners_of(counts)], frames.fill_null("")


def has_transforms(channel: Channel) -> bool:
    """Whether a channel's messages are transforms."""
    return has_type(channel, TF_MESSAGE, *FOXGLOVE_TRANSFORMS)
