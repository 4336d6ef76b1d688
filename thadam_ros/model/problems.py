"""What could not be read, as a value. Its sentence is only for people."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any


class Code(Enum):
    """The kinds of problem."""

    UNREAD = "unread"
    """Some input is damaged or missing, or was not got through."""
    LEFT_OUT = "left_out"
    """A topic should have rows, and its messages cannot be decoded."""
    ALL_REJECTED = "all_rejected"
    """A topic should have rows, and every message is in the quarantine."""
    NOT_CAPTURED = "not_captured"
    """A node has said that it could not capture a topic, or not in full."""
    UNFINISHED = "unfinished"
    """A data folder has yet to put some of its input into tables."""
    STUCK = "stuck"
    """A file that was committed has yet to be moved."""


LEAVING_OUT = (Code.LEFT_OUT, Code.ALL_REJECTED)
"""The codes of a topic that has no rows."""


@dataclass(frozen=True, eq=False)
class Problem:
    """Something that is in no table. Two are equal if they read the same."""

    code: Code
    message: str
    topic: str | None = None
    path: Path | None = None
    """The file or the bag that it is in."""
    span: tuple[int, int] | None = None
    """The log times that it lies within, if they are known."""

    @property
    def text(self) -> str:
        """Its message, after its path."""
        return f"{self.path}: {self.message}" if self.path else self.message

    def __str__(self) -> str:
        return f"{self.text} [unfinished]" if self.code is Code.UNFINISHED else self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def may_overlap(self, start: int, end: int) -> bool:
        """Whether it may have cost messages in this span of log time."""
        return not self.span or (self.span[0] <= end and start <= self.span[1])

    def plain(self) -> dict[str, Any]:
        """The problem as data that JSON can hold."""
        return vars(self) | {"code": self.code.value, "path": self.path and str(self.path)}

    @classmethod
    def from_plain(cls, data: Mapping[str, Any]) -> Problem:
        """The problem that `plain` gave."""
        path = data["path"] and Path(data["path"])
        span = data["span"] and tuple(data["span"])
        return cls(Code(data["code"]), data["message"], data["topic"], path, span)


def unread(path: Path | None, message: str, span: tuple[int, int] | None = None) -> Problem:
    """The problem that some input could not be read."""
    return Problem(Code.UNREAD, message, path=path, span=span)


def all_rejected(topic: str | None, why: str) -> Problem:
    """The problem that all of a topic is in the quarantine. `why` is empty if it is not known."""
    cause = f"every message is quarantined: {why}" if why else "every message is quarantined"
    remedy = "check the definition (--distro, --msg-dir) and the dataset's fields"
    return Problem(Code.ALL_REJECTED, f"{cause}; {remedy}", topic)
