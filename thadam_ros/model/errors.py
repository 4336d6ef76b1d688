"""The exception tree, and the collector that lets a config report all its mistakes at once."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

KeyPath = tuple[str | int, ...]
INCOMPLETE = 3
"""The exit status of a command that finished, but could not read some of its input."""
FAILED = 4
"""The exit status of `check` on a recording with errors, and of `status` on a node in trouble."""
INTERRUPTED = 130
_MAX_CHOICES_SHOWN = 16


class ThadamError(Exception):
    """A failure whose message is fit to show to the user as it is."""

    exit_status = 1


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
        parts = (place, keys.lstrip("."), f"{self.message} [{self.code}]")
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
        return replace(self, path=self.path + keys)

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
