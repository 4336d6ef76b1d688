"""The part of OMG IDL that ROS interfaces use."""

from __future__ import annotations

import re

from thadam_ros.messages.msg_text import with_generated_types
from thadam_ros.messages.types import (
    MAX_NESTING,
    PRIMITIVES,
    SEQUENCE,
    Declarations,
    Declared,
    DefinitionError,
)

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*(?:\#|={3,}|IDL:)[^\n]*"""
    r"""|("(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(?:::)?\w+(?:::\w+)*|\S)""",
    re.DOTALL | re.MULTILINE | re.ASCII,
)
_SPELLINGS = {
    "boolean": "bool",
    "octet": "byte",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "long": "int32",
    "long long": "int64",
    "unsigned short": "uint16",
    "unsigned long": "uint32",
    "unsigned long long": "uint64",
}
_Shape = tuple[str, int | None]


def parse_idl(owner: str, text: str) -> Declarations:
    """Every struct in one IDL file, or in several that a bag has joined."""
    parser = _Parser(owner, [token for token in _TOKEN.findall(text) if token])
    parser.module(())
    return with_generated_types(parser.structs)


class _Parser:
    def __init__(self, owner: str, tokens: list[str]) -> None:
        self.structs: Declarations = {}
        self._owner = owner
        self._tokens = tokens[::-1]
        self._aliases: dict[str, _Shape] = {}
        self._constants: dict[str, str] = {}

    def module(self, scope: tuple[str, ...]) -> None:
        if len(scope) > MAX_NESTING:
            raise self._error(f"modules nest deeper than {MAX_NESTING} levels")
        while self._tokens and not (scope and self._accept("}")):
            self._annotations()
            keyword = self._next()
            if keyword == "module":
                name = self._next()
                self._expect("{")
                self.module((*scope, name))
            elif keyword == "struct":
                self._struct(scope)
            elif keyword == "typedef":
                alias = self._declarator(self._type(scope))
                self._aliases["/".join((*scope, alias.name))] = alias.type, alias.length
            elif keyword == "enum":
                self._aliases["/".join((*scope, self._until("}")[0]))] = "uint32", None
            elif keyword == "const":
                words = self._until(";")
                if len(words) >= 4 and words[-2] == "=":
                    self._constants[words[-3]] = words[-1]
            elif keyword != ";":
                raise self._error(f"{keyword[:40]!r} is not supported")

    def _struct(self, scope: tuple[str, ...]) -> None:
        name, fields = self._next(), []
        self._expect("{")
        while not self._accept("}"):
            self._annotations()
            shape = self._type(scope)
            fields.append(self._declarator(shape))
            while self._accept(","):
                fields.append(self._declarator(shape))
            self._expect(";")
        self.structs["/".join((*scope, name))] = fields

    def _type(self, scope: tuple[str, ...], in_sequence: bool = False) -> _Shape:
        name = self._next()
        if name == "sequence" and not in_sequence:
            self._expect("<")
            base, length = self._type(scope, in_sequence=True)
            self._until(">")
            if length is not None:
                raise self._error("sequences of arrays are not supported")
            return base, SEQUENCE
        while name in ("unsigned", "long", "unsigned long") and self._peek() in (
            "short",
            "long",
            "double",
        ):
            name += " " + self._next()
        if name in ("sequence", "long double", "wchar"):
            raise self._error(f"{name!r} is not supported here")
        if name in ("string", "wstring") and self._accept("<"):
            self._until(">")
        if (primitive := _SPELLINGS.get(name, name)) in PRIMITIVES:
            return primitive, None
        parts = name.removeprefix("::").split("::")
        candidates = ["/".join((*scope[:depth], *parts)) for depth in range(len(scope), -1, -1)]
        for candidate in candidates:
            if candidate in self._aliases:
                return self._aliases[candidate]
        return "/".join((*scope[: max(3 - len(parts), 0)], *parts)), None

    def _declarator(self, shape: _Shape) -> Declared:
        name, (base, length) = self._next(), shape
        while self._accept("["):
            size = "".join(self._until("]"))
            size = self._constants.get(size.rpartition("::")[2], size)
            if length is not None or not re.fullmatch(r"[0-9]{1,18}", size):
                raise self._error(f"the array {name[:40]!r} needs one plain length")
            length = int(size)
        return Declared(name, base, length)

    def _annotations(self) -> None:
        while self._accept("@"):
            self._next()
            depth = int(self._accept("("))
            while depth:
                depth += {"(": 1, ")": -1}.get(self._next(), 0)

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _next(self) -> str:
        if not self._tokens:
            raise self._error("it ends early")
        return self._tokens.pop()

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._next())

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._error(f"expected {token!r} and found {self._peek()[:40]!r}")

    def _until(self, token: str) -> list[str]:
        return list(iter(self._next, token))

    def _error(self, what: str) -> DefinitionError:
        return DefinitionError(f"the IDL definition of {self._owner} cannot be read: {what}")
