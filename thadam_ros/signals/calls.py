"""What a function of a signal is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import (
    Array,
    to_numpy,
)
from thadam_ros.model.constants import ConstantValue
from thadam_ros.model.facts import NO_FACTS, RecordingFacts

Members = dict[str, pa.Array]
"""The columns under a prefix, by the rest of their names. A single column's name is empty."""


class WrongInputError(Exception):
    """A function was given something else than what it needs, which the message names."""


class Angle(NamedTuple):
    """What a number is, if it is taken as an angle."""

    turn: float = math.tau
    """A whole turn, in its unit."""
    wraps: bool = False
    """Whether it is known to be a direction, which is the same after a whole turn."""


@dataclass
class Call:
    """A function's input: consecutive samples of one series."""

    members: Members
    event_time: pa.Array
    memory: list[Any] = field(default_factory=list)
    """What it kept from the series' earlier samples, as values that JSON can hold."""
    angle: Angle = field(default_factory=Angle)
    facts: RecordingFacts = NO_FACTS
    labels: Callable[[], Mapping[ConstantValue, str] | None] = dict
    """Gives the name of each value of a field, or None if its type is not known."""
    duration: int = 0

    def number(self, member: str = "", what: str = "a number") -> pa.Array:
        """A member that holds single numbers, as floats."""
        values = self.members.get(member)
        if values is None or not holds_numbers(values.type):
            raise WrongInputError(what)
        return values.cast(pa.float64(), safe=False)

    def axes(self, names: str | tuple[str, ...], what: str) -> list[Array]:
        """Several such members, with NaN for null."""
        return [to_numpy(self.number(name, what), np.nan) for name in names]

    def number_lists(self, what: str = "a list of numbers") -> pa.Array:
        """The one column, which must hold lists of numbers."""
        lists = self.members.get("")
        if lists is None or not (
            pa.types.is_list(lists.type) and holds_numbers(lists.type.value_type)
        ):
            raise WrongInputError(what)
        return lists.cast(pa.list_(pa.float64()), safe=False)


def holds_numbers(kind: pa.DataType) -> bool:
    """Whether single values of this type can be taken as floats."""
    types = pa.types
    checks = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return any(check(kind) for check in checks)
