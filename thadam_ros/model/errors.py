"""What goes wrong: exceptions, mistakes in a config, input that cannot be read, and warnings.

A `Problem` is a value, and its sentence is only for people.
"""

from __future__ import annotations

import difflib
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

KeyPath = tuple[str | int, ...]
INCOMPLETE = 3
"""The exit status of a command that finished, but could not read some of its input."""
FAILED = 4
"""The exit status of `check` on a recording with errors, and of `status` on a node in trouble."""
INTERRUPTED = 130
_MAX_CHOICES_SHOWN = 16
_MAX_WARNINGS = 10_000
_MAX_ALIKE = 8
_FLOOD_SECONDS = 60
_PARTICULARS = re.compile(r"(?<!\S)\S*?(?:[\d/_.']\S*|:(?!\S)| is (?:null|left out))")
"""The words in which alike messages differ: numbers, paths, and the names of things."""


class ThadamError(Exception):
    """A failure whose message is fit to show to the user as it is."""

    exit_status = 1

    @property
    def line(self) -> str:
        """What it says within another sentence, such as a finding's."""
        return str(self)


class UsageError(ThadamError):
    """The command or its settings are wrong, and nothing was done."""

    exit_status = 2


class IncompleteError(ThadamError):
    """What was asked for cannot be had, because some of the data is missing or unreadable."""

    exit_status = INCOMPLETE

    def __str__(self) -> str:
        return "\n".join(map(str, dict.fromkeys(self.args)))


class UnreadableError(ThadamError):
    """Some input cannot be read. The rest of the input usually can."""


def describe_failure(error: Exception) -> str:
    """One line on any error."""
    return error.line if isinstance(error, ThadamError) else repr(error)


NOT_THE_INPUTS_FAULT = (MemoryError, OSError)
"""When a batch raises one of these, none of its messages is to blame."""


@dataclass(frozen=True)
class Mistake:
    """One mistake, or one warning, in a pipeline file."""

    path: KeyPath
    code: str
    message: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        place = f"{self.file}:{self.line}" if self.line else self.file
        first, *marked = self.message.split("\n")
        parts = (place, keys.lstrip("."), "\n".join([f"{first} [{self.code}]", *marked]))
        return ": ".join(part for part in parts if part)


class ConfigError(UsageError):
    """A pipeline file has mistakes. `problems` gives each one's line, code and message."""

    def __init__(self, problems: Sequence[Mistake]) -> None:
        super().__init__(problems)
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


@dataclass(frozen=True)
class Checks:
    """Collects problems under a key path.

    `excused` names things whose own declaration was already reported, so that each use of
    them is not reported again.
    """

    problems: list[Mistake] = field(default_factory=list)
    path: KeyPath = ()
    excused: frozenset[str] = frozenset()

    def at(self, *keys: str | int) -> Checks:
        """The same collector, for the value under these further keys."""
        return Checks(self.problems, self.path + keys, self.excused)

    def error(self, message: str, code: str = "config.invalid") -> None:
        """Report a mistake at this path."""
        self.problems.append(Mistake(self.path, code, message))

    def unknown(self, what: str, name: str, known: Iterable[str]) -> None:
        """Report a name that is not among those `known`, unless it is excused."""
        if name not in self.excused:
            self.error(
                f"there is no {what} {name!r}; {suggest(name, known)}", "config.unknown_name"
            )


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    folded = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy for an unknown name: the nearest one, or else the choices."""
    choices = list(known)
    if match := nearest(name, choices):
        return f"did you mean {match!r}?"
    if not choices:
        return "none is declared"
    shown = choices[:_MAX_CHOICES_SHOWN]
    if len(choices) > len(shown):
        shown.append("...")
    return "use one of " + ", ".join(shown)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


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


class Warnings:
    """Logs each distinct message once, and only the first few of many that are alike.

    With `forward`, it logs nothing, and passes each distinct message on.
    """

    def __init__(
        self, forward: Callable[[str], object] | None = None, level: int = logging.WARNING
    ) -> None:
        self.given: dict[str, None] = {}
        self._forward = forward
        self._level = level
        self._alike = Counter[str]()
        self._counted_since = time.monotonic()

    def __call__(self, what: Problem | str) -> None:
        message = str(what)
        if message in self.given or len(self.given) >= _MAX_WARNINGS:
            return
        self.given[message] = None
        if self._forward:
            self._forward(message)
            return
        count = self._count_alike(message)
        if count < _MAX_ALIKE:
            log.log(self._level, "%s", message)
        elif count == _MAX_ALIKE:
            log.log(self._level, "%s (any more like this are not shown)", message)

    def _count_alike(self, message: str) -> int:
        if time.monotonic() - self._counted_since > _FLOOD_SECONDS:
            self._alike.clear()
            self._counted_since = time.monotonic()
        gist = _PARTICULARS.sub("", message)
        self._alike[gist] += 1
        return self._alike[gist]
