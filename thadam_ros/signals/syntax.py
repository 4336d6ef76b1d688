"""What the parser makes of an expression: a tree whose leaves are signals."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from thadam_ros.model.constants import ConstantValue
from thadam_ros.model.errors import UsageError, printable

COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
CONNECTIVES = ("and", "or", "not")
_SHOWN_AROUND = 70


class SignalError(UsageError):
    """An expression cannot be parsed, or names something that is not there."""

    def __init__(self, text: str, at: int, message: str) -> None:
        super().__init__(text, at, message)
        self.text = text
        self.at = at
        self.message = f"at character {at + 1}: {message}"

    @property
    def line(self) -> str:
        return f"{' '.join(self.text.splitlines())}: {self.message}"

    def __str__(self) -> str:
        """Its message, and then the text with a mark under the place."""
        text = self.text.replace("\n", " ")
        start = max(self.at - _SHOWN_AROUND, 0)
        end = self.at + _SHOWN_AROUND
        before = "  " + "..." * (start > 0) + printable(text[start : self.at])
        after = printable(text[self.at : end]) + "..." * (end < len(text))
        return f"{self.message}\n{before}{after}\n{' ' * len(before)}^"


class Word(NamedTuple):
    """A piece of an expression, and where it begins `within` that."""

    text: str
    at: int
    within: str = ""
    duration: int = 0
    """For a function that takes one, its nanoseconds."""

    def error(self, message: str) -> SignalError:
        """An error about it."""
        return SignalError(self.within, self.at, message)


class Pick(NamedTuple):
    """What is in square brackets: an index, or else a key, or a `*` that `is_every` key."""

    word: Word
    place: int | None
    is_every: bool = False


class RowTest(NamedTuple):
    """What is in braces: the value that a column must have."""

    column: Word
    value: Word


@dataclass(eq=False)
class Signal:
    """Values from one table. `label` is its own part of the `text`, without any join options."""

    text: str
    label: str = ""
    source: Word = field(default_factory=lambda: Word("", 0))
    frames: tuple[str, str] | None = None
    """For a TF lookup, the target frame and the frame whose pose is wanted."""
    tests: list[RowTest] = field(default_factory=list)
    path: list[Word] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    functions: list[Word] = field(default_factory=list)
    options: list[Word] = field(default_factory=list)
    """What follows colons at its end: a method and a tolerance."""
    age: Word | None = None
    """Its `@age`, if what is wanted is the time since its latest sample."""

    def error(self, at: int, message: str) -> SignalError:
        """An error about the character at `at`."""
        return SignalError(self.text, at, message)


@dataclass(frozen=True, eq=False)
class Literal:
    """A number, text, true or false."""

    word: Word
    value: ConstantValue


@dataclass(frozen=True, eq=False)
class Name:
    """A bare word, which is a constant of the field that it is compared with."""

    word: Word


@dataclass(frozen=True, eq=False)
class Operation:
    """An operator, and its one or two operands."""

    word: Word
    operands: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Applied:
    """Functions that are applied to something in parentheses."""

    operand: Node
    functions: list[Word]


Node = Signal | Literal | Name | Operation | Applied


class Expression(NamedTuple):
    """A whole parsed text. `label` is its name, or else the `spelling` of the rest."""

    text: str
    label: str
    spelling: str
    root: Node

    @property
    def is_named(self) -> bool:
        """Whether it has a name of its own."""
        return self.label != self.spelling

    @property
    def signals(self) -> list[Signal]:
        """Its leaves that read a table, from left to right."""
        return signals_in(self.root)

    def error(self, message: str) -> SignalError:
        """An error about all of it."""
        return SignalError(self.text, 0, message)


def parts_of(node: Node) -> tuple[Node, ...]:
    """What is just below a node."""
    if isinstance(node, Operation):
        return node.operands
    return (node.operand,) if isinstance(node, Applied) else ()


def walk(node: Node) -> Iterator[Node]:
    """A node and all that is below it, from left to right."""
    waiting = [node]
    while waiting:
        yield (own := waiting.pop())
        waiting += reversed(parts_of(own))


def signals_in(node: Node) -> list[Signal]:
    """The signals at or below a node."""
    return [own for own in walk(node) if isinstance(own, Signal)]


def is_condition(node: Node) -> bool:
    """Whether it is a comparison, or joins conditions."""
    return isinstance(node, Operation) and node.word.text in (*COMPARISONS, *CONNECTIVES)
