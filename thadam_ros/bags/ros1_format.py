"""The records of a ROS 1 bag of format 2.0, parsed without trusting any length in them.

A record is a header and then data, each after its 32-bit length. A header is fields of the form
`name=value`, each after its length, in any order.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, gather
from thadam_ros.model.times import SECOND

MAGIC = b"#ROSBAG V2.0\n"
MESSAGE, BAG_HEADER, INDEX, CHUNK, CHUNK_INFO, CONNECTION = range(2, 8)
INDEX_ENTRY = np.dtype([("sec", "<u4"), ("nsec", "<u4"), ("offset", "<u4")])
MESSAGE_HEAD_BYTES = 46
"""What a message's record has before its payload, if its header has the usual three fields."""
_MAX_HEADER_BYTES = 2**16
_USUAL_HEAD_BYTES = 256
_LENGTH = struct.Struct("<I")

Fields = dict[bytes, bytes]
Read = Callable[[int, int], bytes]
"""Gives up to so many bytes from an offset."""


class MalformedError(ValueError):
    """There is no such record as was expected."""


class Record(NamedTuple):
    """A record's header, and the offsets between which it says that its data lies."""

    op: int
    fields: Fields
    start: int
    end: int

    @classmethod
    def at(cls, read: Read, offset: int) -> Record:
        """Raises MalformedError."""
        head = read(_USUAL_HEAD_BYTES, offset)
        length = int.from_bytes(head[:4], "little")
        if len(head) < length + 8 <= _MAX_HEADER_BYTES:
            head = read(length + 8, offset)
        if len(head) < length + 8:
            raise MalformedError
        fields = parse_fields(head[4 : length + 4])
        if len(op := fields.get(b"op", b"")) != 1:
            raise MalformedError
        start = offset + length + 8
        return cls(op[0], fields, start, start + _LENGTH.unpack_from(head, length + 4)[0])

    def number(self, name: bytes, width: int = 4) -> int:
        """An unsigned field. Raises MalformedError."""
        if len(value := self.fields.get(name, b"")) != width:
            raise MalformedError
        return int.from_bytes(value, "little")

    def time(self, name: bytes) -> int:
        """A field in nanoseconds. Raises MalformedError."""
        nanoseconds, seconds = divmod(self.number(name, 8), 2**32)
        return seconds * SECOND + nanoseconds


def parse_fields(header: bytes) -> Fields:
    """Raises MalformedError."""
    fields = {}
    at = 0
    while at < len(header):
        end = at + 4 + int.from_bytes(header[at : at + 4], "little")
        name, equals, value = header[at + 4 : end].partition(b"=")
        if end > len(header) or not equals:
            raise MalformedError
        fields[name] = value
        at = end
    return fields


def reader_of(fd: int) -> Read:
    """For a file."""
    return lambda size, offset: os.pread(fd, size, offset)


def op_at(fd: int, offset: int) -> int | None:
    """The kind of the record at a file's `offset`, if one is there."""
    try:
        return Record.at(reader_of(fd), offset).op
    except MalformedError:
        return None


def times_of(pairs: Array) -> Ints:
    """Nanoseconds, from fields called `sec` and `nsec`."""
    times: Ints = pairs["sec"].astype(np.int64) * SECOND + pairs["nsec"]
    return times


class Messages(NamedTuple):
    """Those of one chunk, in its order. `start` is where a payload begins in the chunk."""

    connection: Ints
    log_time: Ints
    start: Ints
    size: Ints

    @classmethod
    def of(cls, rows: list[tuple[int, int, int, int]]) -> Messages:
        """From the four numbers of each."""
        return cls(*np.array(rows, np.int64).reshape(-1, 4).T)


def find_messages(
    data: Array, index: Ints, define: Callable[[Record, bytes], None]
) -> tuple[Messages, bool]:
    """The messages in a chunk, and whether all of it is whole records.

    `index` has the offsets of their records, as far as those are known. Only what lies between the
    messages that are really there is walked. `define` is given each connection that is found.
    """
    listed = _listed_messages(data, index)
    heads = listed.start - MESSAGE_HEAD_BYTES
    starts = np.append(0, listed.start + listed.size)
    ends = np.append(heads, len(data))
    if (starts > ends).any():
        listed = Messages.of([])
        starts = starts[:1]
        ends = ends[-1:]
    rows: list[tuple[int, int, int, int]] = []
    is_whole = True
    for gap in np.flatnonzero(starts < ends).tolist():
        is_whole &= _walk(data[: ends[gap]].data, int(starts[gap]), rows, define)
    if not rows:
        return listed, is_whole
    joined = np.concatenate([listed, Messages.of(rows)], axis=1)
    return Messages(*joined[:, np.argsort(joined[2])]), is_whole


def _listed_messages(data: Array, index: Ints) -> Messages:
    """Those of an index whose headers are laid out as the first one's is."""
    index = index[index + MESSAGE_HEAD_BYTES <= len(data)]
    model = data[index[0] :][:MESSAGE_HEAD_BYTES].tobytes() if len(index) else b""
    places = [model.find(mark) for mark in (b"\4\0\0\0op=\2", b"\t\0\0\0conn=", b"\r\0\0\0time=")]
    if min(places) < 4 or model[:4] != _LENGTH.pack(MESSAGE_HEAD_BYTES - 8):
        return Messages.of([])
    op, conn, time = places
    if max(op + 8, conn + 13, time + 17) > MESSAGE_HEAD_BYTES - 4:
        return Messages.of([])
    layout: Any = {
        "length": ("<u4", 0),
        "op": ("<u8", op),
        "conn_mark": ("<u8", conn + 1),
        "conn": ("<u4", conn + 9),
        "time_mark": ("<u8", time + 1),
        "sec": ("<u4", time + 9),
        "nsec": ("<u4", time + 13),
        "size": ("<u4", MESSAGE_HEAD_BYTES - 4),
    }
    heads = gather(data, index, f"V{MESSAGE_HEAD_BYTES}").view(np.dtype(layout))
    is_usual = index + MESSAGE_HEAD_BYTES + heads["size"] <= len(data)
    for name in ("length", "op", "conn_mark", "time_mark"):
        is_usual &= heads[name] == heads[name][0]
    if not is_usual.all():
        heads = heads[is_usual]
        index = index[is_usual]
    connections, sizes = (heads[name].astype(np.int64) for name in ("conn", "size"))
    return Messages(connections, times_of(heads), index + MESSAGE_HEAD_BYTES, sizes)


def _walk(
    view: memoryview,
    at: int,
    rows: list[tuple[int, int, int, int]],
    define: Callable[[Record, bytes], None],
) -> bool:
    """Follow the records from `at`, and say whether they end where `view` does."""

    def read(size: int, offset: int) -> bytes:
        return view[offset : offset + size].tobytes()

    try:
        while at < len(view):
            record = Record.at(read, at)
            if record.end > len(view) or record.op not in (MESSAGE, CONNECTION):
                return False
            size = record.end - record.start
            if record.op == MESSAGE:
                rows.append((record.number(b"conn"), record.time(b"time"), record.start, size))
            else:
                define(record, read(size, record.start))
            at = record.end
    except MalformedError:
        return False
    return True
