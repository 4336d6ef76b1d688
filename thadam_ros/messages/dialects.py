"""What differs between the types of ROS 1 and those of ROS 2."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from thadam_ros.messages.cdr import HEADER_BYTES, decode_cdr, decode_ros1
from thadam_ros.messages.type_hashes import Find, md5, rihs01
from thadam_ros.messages.types import (
    DURATION,
    TIME,
    Declarations,
    Declared,
    FieldDeclaration,
    MessageType,
)
from thadam_ros.messages.view import Decoded
from thadam_ros.model.batch import MessageBatch

ROS1_DISTRO = "noetic"


@dataclass(frozen=True, eq=False)
class Dialect:
    """One generation of ROS."""

    decode: Callable[[MessageType, MessageBatch], Decoded]
    header_bytes: int
    """How many come before a payload's first field."""
    stamps: Declarations
    """Time and Duration, whatever a definition says of them."""
    hash_of: Callable[[str, Find], str]
    hash_form: re.Pattern[str]
    """Recorders that know no hash write zeros, a star or nothing."""
    as_read: Callable[[str, Declared], Declared]
    """A type's fields as they are decoded."""
    distro: str | None = None
    """The one that all its bags are taken to be of."""


def _stamp(seconds: str, nanoseconds: str) -> Declared:
    return [FieldDeclaration("sec", seconds), FieldDeclaration("nanosec", nanoseconds)]


def _as_ros1_reads(name: str, declared: Declared) -> Declared:
    """Its `byte` is signed. Two standard types are made to fit the tables of ROS 2's."""
    if name == "diagnostic_msgs/msg/DiagnosticStatus":
        return declared
    if name == "sensor_msgs/msg/CameraInfo":
        return [replace(own, name=own.name.lower()) for own in declared]
    return [replace(own, type="int8") if own.type == "byte" else own for own in declared]


ROS2 = Dialect(
    decode_cdr,
    HEADER_BYTES,
    dict.fromkeys((TIME, DURATION), _stamp("int32", "uint32")),
    rihs01,
    re.compile(r"RIHS01_(?!0{64})[0-9a-f]{64}"),
    as_read=lambda _, declared: declared,
)
ROS1 = Dialect(
    decode_ros1,
    0,
    {TIME: _stamp("uint32", "uint32"), DURATION: _stamp("int32", "int32")},
    md5,
    re.compile(r"(?!0{32})[0-9a-f]{32}"),
    _as_ros1_reads,
    ROS1_DISTRO,
)
