"""Parsing an expression, such as `fast=/odom.twist.twist.linear.@norm > 0.5`.

Nothing in it is ever run as code. From the loosest to the tightest, the operators are `or`, `and`,
`not`, the comparisons, `+` and `-`, `*` and `/`, a sign, and `^`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from thadam_ros.model.errors import suggest
from thadam_ros.model.options import duration_of
from thadam_ros.signals.columns import members_at
from thadam_ros.signals.functions import FUNCTIONS
from thadam_ros.signals.history import LONGEST_WINDOW
from thadam_ros.signals.syntax import (
    COMPARISONS,
    Applied,
    Expression,
    Literal,
    Name,
    Node,
    Operation,
    Pick,
    RowTest,
    Signal,
    SignalError,
    Word,
    parts_of,
    signals_in,
    walk,
)

MAX_LENGTH = 2000
MAX_NESTING = 20
MAX_DEPTH = 100
"""Each operator of a chain such as `a + b + c` is one level."""
AGE = "@age"

_NAME = r"""\s*([^\s=.\[\]{}:"'/@][^=.\[\]{}:"']*)(?<![<>!])=(?!=)\s*"""
_QUOTED = r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)')"""
_SOURCE = r"""(?:[^\s.\[\]{}:=@"'()<>!*+^,&|]|(?<=/)[*+])+"""
_ANY_SOURCE = r"""[^.\[\]{}:=@"']+"""
_FRAMES = r"tf\[\s*([^\s,\]]+)\s*,\s*([^\s,\]]+)\s*\]"
_NUMBER = r"(?:0[xX][0-9a-fA-F]+|(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
_ENDS_NUMBER = r"(?![\w.]|/(?![\s/0-9(])|-[^\W\d])"
"""Otherwise it begins a name, such as `1-wire/boiler`."""
_BARE_WORD = r"\w+(?![\w.\[{/:]|-\w)"
_INDEX = re.compile(r"-?\d{1,9}", re.ASCII)
_DIVISION = "division needs a space on each side, because / begins a topic"
_SLIPS = {
    r"&+": "write and",
    r"\|+": "write or",
    r"=[<>]|=(?!=)": "write ==, <= or >= to compare, and a name only at the very start",
    r"[<>!=]": "a comparison has two sides; join several with and, and negate one with not",
    r"/": _DIVISION,
    r"\*": "write ^ for a power",
    r"%": "there is no remainder, and the operators are + - * / and ^",
    r"\(": "a function comes after what it is applied to, as in (a - b).@abs",
    r"\)": "no ( is open",
    r"(?i:and|or|not)\b": "write and, or and not in small letters, and not before a condition",
    r",": "write a point in a number, and each signal as an argument of its own",
}
_NOT_WORDS = {
    **dict.fromkeys(("True", "False"), "write true and false in small letters"),
    **dict.fromkeys(
        ("null", "None", "nan", "NaN"),
        "nothing equals an unknown value; a trigger can have { signal: ..., null: true }",
    ),
}


def parse_expression(text: str) -> Expression:
    """An expression whose signals begin at a topic, a dataset or a TF lookup."""
    return _parsed(text, None)


def parse_column_expression(text: str, columns: Sequence[str]) -> Expression:
    """An expression whose signals begin at these columns, as in a `derive` step."""
    return _parsed(text, columns)


def _parsed(text: str, columns: Sequence[str] | None) -> Expression:
    """A topic that is not from ROS may hold spaces and signs. Such a signal can stand alone."""
    if len(text) > MAX_LENGTH:
        message = f"an expression has at most {MAX_LENGTH:,} characters; shorten it"
        raise SignalError(text, MAX_LENGTH, message)
    try:
        expression = _Parser(text, columns).expression()
    except SignalError:
        if alone := _lone_signal(text, columns):
            return alone
        raise
    first = expression.signals[0]
    may_be_cut_short = first is not expression.root and not (
        first.path or first.functions or first.age
    )
    return (may_be_cut_short and _lone_signal(text, columns)) or expression


def _lone_signal(text: str, columns: Sequence[str] | None) -> Expression | None:
    """None unless all of the text is one signal, whose topic does not look like an expression."""
    with suppress(SignalError):
        alone = _Parser(text, columns).lone_signal()
        signal = alone.signals[0]
        has_number = (
            signal.source.text[-1:].isdigit() and "".join(w.text for w in signal.path).isdigit()
        )
        if not (has_number or re.search(r"^[(!-]|[\s(]/|[<>]", signal.source.text)):
            return alone
    return None


class _Parser:
    """Reads from left to right. With `columns`, a signal begins at one of those."""

    def __init__(self, text: str, columns: Sequence[str] | None) -> None:
        self._text = text
        self._columns = columns
        self._at = 0
        self._nesting = 0
        name = self._take(_NAME) if columns is None else None
        self._name = name[1].rstrip() if name else None

    def expression(self) -> Expression:
        """All of the text."""
        return self._whole(self._disjunction)

    def lone_signal(self) -> Expression:
        """All of the text, as one signal."""
        return self._whole(lambda: self._signal(_ANY_SOURCE, r":([^:]*)"))

    def _whole(self, read: Callable[[], Node]) -> Expression:
        start = self._at
        root = read()
        self._end(r"\Z")
        _check(root, self._text)
        spelling = (
            root.label
            if isinstance(root, Signal)
            else re.sub(r"\s*\n\s*", " ", self._text[start:].strip())
        )
        return Expression(self._text, self._name or spelling, spelling, root)

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Move past `pattern` if it comes next."""
        if match := self._peek(pattern):
            self._at = match.end()
        return match

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        if match := self._take(pattern):
            return match
        raise self._error(f"expected {what}")

    def _error(self, message: str) -> SignalError:
        return SignalError(self._text, self._at, message)

    def _word(self, match: re.Match[str], group: int = 0) -> Word:
        return Word(match[group], match.start(group), self._text)

    def _end(self, pattern: str) -> None:
        """Move past the end of the text or of some parentheses, or say what is in the way."""
        self._take(r"\s*")
        if self._take(pattern):
            return
        if self._peek(r"\Z"):
            raise self._error("expected a closing )")
        remedies = (remedy for slip, remedy in _SLIPS.items() if self._peek(slip))
        remedy = next(remedies, "put an operator before it")
        raise self._error(f"{self._text[self._at]!r} does not belong here; {remedy}")

    def _operator(self, pattern: str) -> Word | None:
        match = self._take(rf"\s*({pattern})")
        return self._word(match, 1) if match else None

    def _chain(self, pattern: str, read: Callable[[], Node]) -> Node:
        node = read()
        while word := self._operator(pattern):
            node = Operation(word, (node, read()))
        return node

    def _nested(self, read: Callable[[], Node]) -> Node:
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise self._error(f"an expression nests at most {MAX_NESTING} deep; simplify it")
        node = read()
        self._nesting -= 1
        return node

    def _disjunction(self) -> Node:
        return self._chain(r"\bor\b", lambda: self._chain(r"\band\b", self._negation))

    def _negation(self) -> Node:
        if word := self._operator(r"not(?=[\s(])"):
            return Operation(word, (self._nested(self._negation),))
        left = self._sum()
        word = self._operator("[=!<>]=|[<>]")
        return Operation(word, (left, self._sum())) if word else left

    def _sum(self) -> Node:
        return self._chain("[-+]", lambda: self._chain(r"\*(?!\*)|(?<=\s)/(?=\s)", self._signed))

    def _signed(self) -> Node:
        if not (word := self._operator("[-+]")):
            base = self._operand()
            power = self._operator(r"\^")
            return Operation(power, (base, self._nested(self._signed))) if power else base
        operand = self._nested(self._signed)
        if isinstance(operand, Literal) and not isinstance(operand.value, (str, bool)):
            return Literal(word, -operand.value if word.text == "-" else operand.value)
        return Operation(word, (operand,))

    def _operand(self) -> Node:
        self._take(r"\s*")
        if self._take(r"\("):
            inner = self._nested(self._disjunction)
            self._end(r"\)")
            return _applied(inner, self._functions())
        if number := self._take(_NUMBER + _ENDS_NUMBER):
            return _number(self._word(number))
        if self._peek(_NUMBER + r"(\.?[^\W\d]*)(?![\w./\[{-])") and self._peek(r"[0-9]"):
            raise self._error("write a plain number, such as 0.5; times are in seconds")
        if self._peek(_QUOTED + r"(?!\s*[.\[{])"):
            text = self._text_or("", "text")[0]
            return Literal(text, text.text)
        if (bare := self._peek(_BARE_WORD)) and (leaf := self._bare(self._word(bare))):
            self._at = bare.end()
            return leaf
        if self._peek(r"""/\s|[^\w/@"'~$]|\Z""") or self._peek(r"(and|or)\s"):
            raise self._error("expected a signal, a number or a (" + self._hint())
        return self._signal(_SOURCE, r":\s*([\w.]*)")

    def _hint(self) -> str:
        return "; write not to negate a condition" if self._peek("!") else ""

    def _bare(self, word: Word) -> Literal | Name | None:
        """None for a column."""
        if self._columns is not None and members_at(self._columns, [word.text]):
            return None
        if word.text in ("true", "false"):
            return Literal(word, word.text == "true")
        if word.text in _NOT_WORDS:
            raise word.error(_NOT_WORDS[word.text])
        return Name(word) if self._columns is None or word.text.isupper() else None

    def _text_or(self, bare: str, what: str) -> tuple[Word, bool]:
        """Text in quotes or without, and whether it had them."""
        at = self._at
        if quoted := self._take(_QUOTED):
            text = quoted[2] if quoted[1] is None else re.sub(r"\\(.)", r"\1", quoted[1])
            self._take(r"\s*(?=[.\[\]{},:])")
            return Word(text, at, self._text), True
        if self._peek(r"""\s*["']"""):
            raise self._error("this quote is never closed")
        return Word(self._expect(bare, what)[0].strip(), at, self._text), False

    def _signal(self, source: str, option: str) -> Node:
        start = self._at
        signal = Signal(self._text, source=Word("", start, self._text))
        if self._columns is None and self._peek(r"tf\["):
            frames = self._expect(_FRAMES, "two frames, as in tf[map,base_link]")
            signal.frames = frames[1], frames[2]
            signal.source = self._word(frames)
        elif self._columns is None:
            signal.source, _ = self._text_or(source, "a topic or a dataset, such as /odom")
        functions = self._steps(signal)
        signal.label = self._text[start : self._at]
        while match := self._take(option):
            signal.options.append(self._word(match, 1))
        names = [word.text for word in functions]
        count = names.index(AGE) if AGE in names else len(names)
        signal.functions = functions[:count]
        signal.age = next(iter(functions[count:]), None)
        return _applied(signal, functions[count + 1 :])

    def _steps(self, signal: Signal) -> list[Word]:
        """Read tests, the parts of a column's name and picks, and return the functions."""
        needs_dot = self._columns is None
        while not self._peek(r"\.@" if needs_dot else "@"):
            if self._take(r"\{"):
                self._tests(signal)
            elif self._take(r"\["):
                word, is_quoted = self._text_or(r"""[^\]"']+""", "an index or a key")
                place = int(word.text) if not is_quoted and _INDEX.fullmatch(word.text) else None
                signal.picks.append(Pick(word, place, word.text == "*" and not is_quoted))
                self._expect(r"\]", "a closing ]")
            elif self._take(r"\.") or not needs_dot:
                part = self._expect(r"\w+", "a column's name, or a function such as @yaw")
                signal.path.append(self._word(part))
            else:
                break
            needs_dot = True
        return [*([] if needs_dot else [self._function()]), *self._functions()]

    def _functions(self) -> list[Word]:
        functions = []
        while self._take(r"\."):
            if part := self._peek(r"\w+"):
                raise self._error(f"only a function can follow here; did you mean @{part[0]}?")
            functions.append(self._function())
        return functions

    def _function(self) -> Word:
        word = self._word(self._expect(r"@\w+", "a function, such as @abs"))
        if word.text not in (known := [*FUNCTIONS, AGE]):
            raise word.error(f"there is no function {word.text}; {suggest(word.text, known)}")
        if word.text == AGE or not FUNCTIONS[word.text].takes_duration:
            if self._peek(r"\("):
                raise self._error(f"{word.text} takes nothing in parentheses")
            return word
        given = self._expect(r"\(([^()]*)\)", f"a duration, as in {word.text}(1s)")
        try:
            duration = duration_of(given[1].strip())
        except ValueError as error:
            raise self._word(given, 1).error(str(error)) from None
        if not 0 < duration <= LONGEST_WINDOW:
            raise self._word(given, 1).error("a window must be over 0s, and at most 1h")
        return word._replace(duration=duration)

    def _tests(self, signal: Signal) -> None:
        while True:
            column = self._expect(r"\s*([\w.]+)\s*==?", 'a test, as in {name="left"}')
            value, _ = self._text_or(r"""[^,}"']+""", "a value")
            signal.tests.append(RowTest(self._word(column, 1), value))
            if not self._take(","):
                self._expect(r"\}", "a closing }")
                return


def _number(word: Word) -> Literal:
    is_hex = word.text[:2].lower() == "0x"
    is_whole = is_hex or word.text.isdigit()
    if is_whole and (whole := int(word.text, 16 if is_hex else 10)) < 2**64:
        return Literal(word, whole)
    if is_hex or not math.isfinite(float(word.text)):
        raise word.error("this number is too large")
    return Literal(word, float(word.text))


def _applied(operand: Node, functions: list[Word]) -> Node:
    for word in (word for word in functions if word.text == AGE):
        raise word.error(f"{AGE} is that of one signal; put it just after that")
    return Applied(operand, functions) if functions else operand


def _check(root: Node, text: str) -> None:
    """Refuse a tree that no table could make right."""
    depths: dict[Node, int] = {root: 1}
    constants: set[Node] = set()
    for node in walk(root):
        if depths[node] > MAX_DEPTH:
            message = f"an expression has at most {MAX_DEPTH} operators in a row; simplify it"
            raise SignalError(text, 0, message)
        depths |= dict.fromkeys(parts_of(node), depths[node] + 1)
        is_comparison = isinstance(node, Operation) and node.word.text in COMPARISONS
        if is_comparison and any(isinstance(own, Signal) and not own.age for own in parts_of(node)):
            constants.update(parts_of(node))
        if isinstance(node, Name) and node not in constants:
            raise node.word.error(
                f"{node.word.text} is no signal, and a constant must be compared with a field; "
                "write a topic and a field, and then any function, as in /cmd_vel.linear.@norm"
            )
        if isinstance(node, Applied):
            _check_samples(node)
    if not signals_in(root):
        raise SignalError(
            text, 0, "this has no signal; name one, such as /odom.twist.twist.linear.x"
        )


def _check_samples(node: Applied) -> None:
    if all(signal.age for signal in signals_in(node.operand)):
        for word in (word for word in node.functions if FUNCTIONS[word.text].has_memory):
            raise word.error(f"{word.text} needs the samples of a signal, and this has none")
