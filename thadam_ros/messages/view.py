"""What a decoder offers: a batch of decoded values from which columns can be read."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, Ints, Mask, make_list, owners_of
from thadam_ros.model.columns import FieldType
from thadam_ros.model.times import TimeFormat

HEADER_STAMP = ("header", "stamp")
Tokens = tuple[str, ...]
_MAX_INDEX_DIGITS = 17


class Fault(IntEnum):
    """Why a value could not be read as it is. Of several in one row, the greatest counts."""

    NONE = 0
    ROUNDED = 1
    INVALID_UTF8 = 2
    FAR_TIME = 3
    """It is null, since nanoseconds cannot hold it."""
    BAD_TIME = 4
    RANGE = 5
    KIND = 6


class ReadResult(NamedTuple):
    """A column that was read, and a `Fault` for each of its rows (None if all are valid)."""

    values: pa.Array
    faults: Array | None = None

    def with_faults(self, faults: Array | None) -> ReadResult:
        """These values with further faults. Each row keeps the worst that it has."""
        if faults is None:
            return self
        if self.faults is None:
            return ReadResult(self.values, faults)
        return ReadResult(self.values, np.maximum(self.faults, faults))

    def grouped(self, counts: Array, missing: Mask | None = None) -> ReadResult:
        """These values as lists, each with the worst fault of its elements."""
        faults = None
        if self.faults is not None:
            faults = np.zeros(len(counts), np.uint8)
            np.maximum.at(faults, owners_of(counts), self.faults)
        return ReadResult(make_list(counts, self.values, missing), faults)

    def take(self, rows: Ints, missing: Mask | None = None) -> ReadResult:
        """The chosen rows. Those marked `missing` are null, with no fault."""
        if not len(self.values):
            return ReadResult(pa.nulls(len(rows), self.values.type))
        if missing is not None:
            rows = np.where(missing, 0, rows)
        faults = None
        if self.faults is not None:
            faults = self.faults[rows]
            if missing is not None:
                faults[missing] = 0
        return ReadResult(self.values.take(pa.array(rows, mask=missing)), faults)


def faults_where(hit: Mask, fault: Fault) -> Array | None:
    """`fault` for each row in `hit`, or None if there is no such row."""
    return hit * np.uint8(fault) if hit.any() else None


@dataclass(frozen=True)
class Pointer:
    """A JSON Pointer. `from_message` is the `^/` form, which escapes an exploded element."""

    tokens: Tokens
    from_message: bool = False

    @classmethod
    def parse(cls, text: str) -> Pointer:
        """The pointer that `text` spells. Raises ValueError with the remedy."""
        body = text[1:] if text.startswith("^/") else text
        if body and not body.startswith("/"):
            raise ValueError(f"{text!r} is not a pointer; start it with a slash: '/{text}'")
        if re.search(r"~(?![01])", body):
            raise ValueError(f"{text!r} is not a pointer; write a ~ in a key as ~0")
        tokens = (token.replace("~1", "/").replace("~0", "~") for token in body.split("/")[1:])
        return cls(tuple(tokens), from_message=body != text)

    def __str__(self) -> str:
        escaped = (token.replace("~", "~0").replace("/", "~1") for token in self.tokens)
        prefix = "^" if self.from_message else ""
        return prefix + "".join(f"/{token}" for token in escaped)


@lru_cache(maxsize=2**16)
def split_dots(tokens: Tokens) -> Tokens:
    """The same path with one name a token: `a.b` becomes `a` and `b`."""
    return tuple(part for token in tokens for part in token.split("."))


def array_index(token: str) -> int | None:
    """The index that a token spells, or None if it is not one."""
    if token.isascii() and token.isdigit() and len(token) <= _MAX_INDEX_DIGITS:
        return int(token)
    return None


class NoSuchPathError(LookupError):
    """The message type has nothing at a pointer. The message gives the nearest real path."""


class View(Protocol):
    """One decoded value for each message, or for each element of an exploded array."""

    def __len__(self) -> int: ...

    def read(self, tokens: Tokens, kind: FieldType, clock: TimeFormat) -> ReadResult:
        """The values at a pointer, as `kind`. May raise NoSuchPathError."""

    def explode(self, tokens: Tokens) -> tuple[Ints, View, Array | None]:
        """The length of each array at a pointer, a view of their elements, and any faults."""

    def header_stamps(self) -> Ints:
        """Each value's `header.stamp` in nanoseconds, or 0."""

    def is_stamp(self, tokens: Tokens) -> bool:
        """Whether a pointer leads to a ROS time, for which 0 means that it was never set."""

    def malformed_stamps(self, tokens: Tokens) -> Mask:
        """Which values have at a pointer a ROS time whose `nanosec` is a second or more."""


@dataclass
class Decoded:
    """The outcome of decoding a batch. All `rows` index the batch."""

    views: list[tuple[Ints, View]] = field(default_factory=list)
    failures: list[tuple[Ints, str, str]] = field(default_factory=list)
    """Rows, error code and reason."""
    trailing: list[Ints] = field(default_factory=list)
    """Rows with more bytes than their definition accounts for."""
    inexact: list[Ints] = field(default_factory=list)
    """Those, and rows with more padding than a recorder is known to add."""
    invalid_utf8: list[Ints] = field(default_factory=list)

    def fail(self, rows: Ints, code: str, reason: str) -> None:
        """Record that these rows, if there are any, could not be decoded."""
        if len(rows):
            self.failures.append((rows, code, reason))
