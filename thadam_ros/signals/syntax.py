"""Parsing a signal, such as `yaw=/imu.orientation.@yaw`. Nothing in it is ever run as code."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from thadam_ros.model.errors import UsageError

MAX_LENGTH = 2000
_NAME = re.compile(r"\s*([^\s=.\[\]{}:\"'/@][^=.\[\]{}:\"']*?)\s*=\s*")
_QUOTED = r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)')\s*"""
_SOURCE = re.compile(r"[^.\[\]{}:=@\"']+")
_FRAMES = re.compile(r"tf\[\s*([^\s,\]]+)\s*,\s*([^\s,\]]+)\s*\]")
_PART = re.compile(r"@?\w+")
_TESTED = re.compile(r"\s*([\w.]+)\s*==?")
_BARE_KEY = re.compile(r"[^\]\"']+")
_BARE_VALUE = re.compile(r"[^,}\"']+")
_INDEX = re.compile(r"-?\d{1,9}", re.ASCII)


class Word(NamedTuple):
    """A piece of a signal, and where in the text it begins."""

    text: str
    at: int


class Pick(NamedTuple):
    """What is in square brackets: an index, or else a key."""

    word: Word
    place: int | None


class RowTest(NamedTuple):
    """What is in braces: the value that a column must have."""

    column: Word
    value: Word


@dataclass
class Signal:
    """A parsed signal. `label` is its name, or else its text without any join options."""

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

    def error(self, at: int, message: str) -> SignalError:
        """An error about the character at `at`."""
        return SignalError(f"{self.text}: at character {at + 1}: {message}")


class SignalError(UsageError):
    """A signal cannot be parsed, or names something that is not there."""


def parse_signal(text: str) -> Signal:
    """A signal that begins at a topic, a dataset or a TF lookup."""
    parser = _Parser(text)
    name = parser.take(_NAME)
    start = parser.at
    parser.source()
    parser.steps(needs_dot=True)
    parser.signal.label = name[1] if name else text[start : parser.at]
    parser.options()
    return parser.finish()


def parse_column_signal(text: str) -> Signal:
    """A signal that begins at a column, as in a `derive` step."""
    parser = _Parser(text)
    parser.steps(needs_dot=False)
    return parser.finish()


class _Parser:
    """Reads a signal from left to right."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise SignalError(f"a signal has at most {MAX_LENGTH:,} characters; shorten it")
        self.signal = Signal(text)
        self.at = 0
        self._text = text

    def take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        """Move past `pattern` if it comes next."""
        match = re.compile(pattern).match(self._text, self.at)
        if match:
            self.at = match.end()
        return match

    def _expect(self, pattern: re.Pattern[str] | str, what: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise self.signal.error(self.at, f"expected {what}")

    def _word(self, bare: re.Pattern[str], what: str) -> tuple[Word, bool]:
        """Text in quotes or without, and whether it had them."""
        at = self.at
        if quoted := self.take(_QUOTED):
            text = quoted[2] if quoted[1] is None else re.sub(r"\\(.)", r"\1", quoted[1])
            return Word(text, at), True
        return Word(self._expect(bare, what)[0].strip(), at), False

    def source(self) -> None:
        """Read a topic, a dataset's id or a TF lookup."""
        at = self.at
        if self._text.startswith("tf[", at):
            frames = self._expect(_FRAMES, "two frames, as in tf[map,base_link]")
            self.signal.frames = frames[1], frames[2]
            self.signal.source = Word(frames[0], at)
        else:
            self.signal.source, _ = self._word(_SOURCE, "a topic or a dataset, such as /odom")

    def steps(self, needs_dot: bool) -> None:
        """Read tests, the parts of a column's name, picks and functions."""
        signal = self.signal
        while True:
            if not signal.functions and self.take(r"\{"):
                self._tests()
            elif not signal.functions and self.take(r"\["):
                word, is_quoted = self._word(_BARE_KEY, "an index or a key")
                is_index = not is_quoted and _INDEX.fullmatch(word.text)
                signal.picks.append(Pick(word, int(word.text) if is_index else None))
                self._expect(r"\]", "a closing ]")
            elif self.take(r"\.") or not needs_dot:
                self._part()
            else:
                return
            needs_dot = True

    def _part(self) -> None:
        at = self.at
        text = self._expect(_PART, "a column's name, or a function such as @yaw")[0]
        if text.startswith("@"):
            self.signal.functions.append(Word(text, at))
        elif self.signal.functions:
            raise self.signal.error(at, f"only a function can follow one; did you mean @{text}?")
        else:
            self.signal.path.append(Word(text, at))

    def _tests(self) -> None:
        while True:
            column = self._expect(_TESTED, 'a test, as in {name="left"}')
            value, _ = self._word(_BARE_VALUE, "a value")
            self.signal.tests.append(RowTest(Word(column[1], column.start(1)), value))
            if not self.take(","):
                self._expect(r"\}", "a closing }")
                return

    def options(self) -> None:
        """Read what follows each colon."""
        while match := self.take(r":([^:]*)"):
            self.signal.options.append(Word(match[1], match.start(1)))

    def finish(self) -> Signal:
        """The signal, if nothing is left over."""
        if rest := self._text[self.at :].strip():
            raise self.signal.error(self.at, f"{rest[0]!r} does not belong here")
        return self.signal
