"""What a conversion's tables need of a bag."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from thadam_ros.bags.needs import HEAD_BYTES, TAIL_BYTES, Needs, Part
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.engine.tables.table_set import TableSet
from thadam_ros.messages.cdr import decode_cdr
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.types import SEQUENCE, Member, MessageType
from thadam_ros.messages.view import split_dots
from thadam_ros.model.arrays import Mask, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import TimeFormat

_BYTES = ("uint8", "int8", "byte", "char")


class _UnreadArray(NamedTuple):
    """A type's array of bytes that no table reads."""

    up_to_count: MessageType
    """The fields before it, and then its length as a field."""
    is_last: bool


class TableNeeds(Needs):
    """The tables' channels, less the middle of any message that is mostly an unread byte array."""

    def __init__(self, tables: TableSet, definitions: Definitions, start: int, end: int) -> None:
        super().__init__(tables.wants, start, end)
        self._tables = tables
        self._definitions = definitions
        self._unread_array = cache(self._find_unread_array)
        self._unusual: set[Channel] = set()
        """Channels whose large messages have turned out to be large for another reason."""

    def part(self, channel: Channel) -> Part:
        array = (
            self.wanted(channel) and channel not in self._unusual and self._unread_array(channel)
        )
        if not array:
            return super().part(channel)
        return Part.HEAD if array.is_last else Part.ENDS

    def ends_suffice(self, hollow: MessageBatch) -> Mask:
        """The array must begin in the head, and be too long to end before the tail."""
        channel = hollow.channels[hollow.channel[0]]
        array = self._unread_array(channel)
        assert array is not None
        heads = replace(hollow, size=np.minimum(hollow.size, HEAD_BYTES))
        suffices = np.zeros(len(hollow), bool)
        for rows, view in decode_cdr(array.up_to_count, heads).views:
            name = array.up_to_count.members[-1].name
            lengths = to_numpy(view.read((name,), FieldType("i64"), TimeFormat()).values)
            suffices[rows] = lengths >= hollow.size[rows] - TAIL_BYTES
        if not suffices.all():
            self._unusual.add(channel)
        return suffices

    def _find_unread_array(self, channel: Channel) -> _UnreadArray | None:
        datasets = [plan.dataset.options for plan in self._tables.plans_for(channel)]
        if channel.encoding != "cdr" or any(dataset.decode != "ros2" for dataset in datasets):
            return None
        try:
            message = self._definitions.of(channel)
        except UnreadableError:
            return None
        read = {name for dataset in datasets for name in _names_read(dataset)}
        for place, member in reversed(list(enumerate(message.members))):
            if member.length == SEQUENCE and member.type in _BYTES and member.name not in read:
                members = (*message.members[:place], Member(member.name, "uint32"))
                return _UnreadArray(
                    MessageType(message.name, members), member is message.members[-1]
                )
        return None


def _names_read(dataset: DatasetOptions) -> Iterator[str]:
    """Every name in any of a dataset's pointers."""
    pointers = [field.pointer for field in dataset.fields]
    pointers += [dataset.time.field] if dataset.time.field else []
    pointers += [dataset.explode.path] if dataset.explode else []
    for pointer in pointers:
        yield from split_dots(pointer.tokens)
