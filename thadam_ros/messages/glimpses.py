"""What can be told of messages without decoding them: their stamps, and where their bulk lies."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from thadam_ros.messages.cdr_layout import dtype_code
from thadam_ros.messages.dialects import Dialect
from thadam_ros.messages.protobuf import Protobuf
from thadam_ros.messages.types import CLOCK, SEQUENCE, TF_MESSAGE, TIME, Member, MessageType
from thadam_ros.model.arrays import Ints, gather, to_numpy
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.times import SECOND, TimeFormat

_BYTES = ("uint8", "int8", "byte", "char")
_STAMP_BYTES = 8


@dataclass(frozen=True)
class FixedStamps:
    """Reads the stamps of ROS messages that all have them at one byte."""

    place: int
    seconds: str
    """NumPy's code for their type."""
    has_byte_order: bool
    needs_whole: ClassVar = False

    @classmethod
    def of(cls, message: MessageType, dialect: Dialect) -> FixedStamps | None:
        """For a /clock, a first transform, or a header that comes first."""
        place = dialect.header_bytes
        if message.name == TF_MESSAGE and (inner := _first_part(message, "transforms", SEQUENCE)):
            message = inner
            place += 4
        if message.name == CLOCK:
            time = _first_part(message, "clock")
        elif header := _first_part(message, "header"):
            has_seq = [(own.name, own.type) for own in header.members[:1]] == [("seq", "uint32")]
            place += 4 * has_seq
            time = _first_part(MessageType("", header.members[has_seq:]), "stamp")
        else:
            return None
        if time is None or time.name != TIME:
            return None
        return cls(place, dtype_code(str(time.members[0].type)), dialect.header_bytes > 0)

    def read(self, batch: MessageBatch) -> Ints:
        """Each message's stamp, or 0."""
        has_stamp = batch.size >= self.place + _STAMP_BYTES
        starts = batch.start[has_stamp]
        halves = gather(batch.data, starts + self.place, "<u8").view("<u4").reshape(-1, 2)
        if self.has_byte_order and (is_big_endian := batch.data[starts + 1] == 0).any():
            halves[is_big_endian] = halves[is_big_endian].byteswap()
        stamps = np.zeros(len(batch), np.int64)
        stamps[has_stamp] = halves[:, 0].view(self.seconds).astype(np.int64) * SECOND + halves[:, 1]
        return stamps


def _first_part(message: MessageType, name: str, length: int | None = None) -> MessageType | None:
    """The type of a message's first field, if that has this name and length."""
    for first in message.members[:1]:
        if (first.name, first.length) == (name, length) and isinstance(first.type, MessageType):
            return first.type
    return None


@dataclass(frozen=True)
class DecodedStamps:
    """Reads the stamps of protobuf messages, whose fields may be in any order."""

    header: Protobuf
    """Their type, with no other field."""
    needs_whole: ClassVar = True

    def read(self, batch: MessageBatch) -> Ints:
        """Each message's stamp, or 0."""
        stamps = np.zeros(len(batch), np.int64)
        for rows, view in self.header.decode(batch).views:
            stamps[rows] = view.header_stamps()
        return stamps


StampReader = FixedStamps | DecodedStamps
"""Those that are equal can read their channels' messages together."""


class UnreadArray(NamedTuple):
    """A ROS type's array of bytes that nobody reads."""

    up_to_count: MessageType
    """The fields before it, and then its length as a field."""
    is_last: bool
    dialect: Dialect

    @classmethod
    def of(
        cls, message: MessageType, dialect: Dialect, read: Collection[str]
    ) -> UnreadArray | None:
        """The last that is not among the fields that are `read`."""
        for place, member in reversed(list(enumerate(message.members))):
            if member.length == SEQUENCE and member.type in _BYTES and member.name not in read:
                members = (*message.members[:place], Member(member.name, "uint32"))
                is_last = member is message.members[-1]
                return cls(MessageType(message.name, members), is_last, dialect)
        return None

    def lengths(self, heads: MessageBatch) -> Ints:
        """Its length in each message, or -1 if that is not among these first bytes."""
        lengths = np.full(len(heads), -1, np.int64)
        path = (self.up_to_count.members[-1].name,)
        for rows, view in self.dialect.decode(self.up_to_count, heads).views:
            lengths[rows] = to_numpy(view.read(path, FieldType("i64"), TimeFormat()).values)
        return lengths
