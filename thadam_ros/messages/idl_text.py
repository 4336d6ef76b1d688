"""The part of OMG IDL that ROS interfaces use."""

from __future__ import annotations

import re

from thadam_ros.messages.msg_text import with_generated_types
from thadam_ros.messages.types import (
    MAX_NESTING,
    PRIMITIVES,
    SEQUENCE,
    Constant,
    Declarations,
    Declared,
    DefinitionError,
    FieldDeclaration,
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
_FIRST_WORDS = ("unsigned", "long", "unsigned long")
_LATER_WORDS = ("short", "long", "double")
"""With _FIRST_WORDS, the parts of the primitives whose names have several words."""
_FULL_NAME_PARTS = 3
"""A full name is `package/msg/Name`."""
_MAX_QUOTED = 40
"""How much of a token an error message shows."""
_Shape = tuple[str, int | None]
"""A type's name, and its length as `FieldDeclaration` has it."""


def parse_idl(owner: str, text: str) -> Declarations:
    """Every struct in one IDL file, or in several that a bag has joined."""
    parser = _Parser(owner, [token for token in _TOKEN.findall(text) if token])
    parser.module(())
    return with_generated_types(parser.structs)


class _Parser:
    """A recursive-descent parser that collects the structs of an IDL text in `structs`."""

    def __init__(self, owner: str, tokens: list[str]) -> None:
        self.structs: Declarations = {}
        self._owner = owner
        self._tokens = tokens[::-1]
        self._aliases: dict[str, _Shape] = {}
        self._constants: dict[str, str] = {}
        self._constants_in: dict[tuple[str, ...], Declared] = {}

    def module(self, scope: tuple[str, ...]) -> None:
        """Read the body of the module `scope`, or the whole text if `scope` is empty."""
        if len(scope) > MAX_NESTING:
            raise self._error(f"modules nest deeper than {MAX_NESTING} levels")
        while self._tokens and not (scope and self._accept("}")):
            self._skip_annotations()
            keyword = self._next()
            if keyword == "module":
                name = self._next()
                self._expect("{")
                self.module((*scope, name))
            elif keyword == "struct":
                self._struct(scope)
            elif keyword == "typedef":
                self._typedef(scope)
            elif keyword == "enum":
                self._enum(scope)
            elif keyword == "const":
                self._constant(scope)
            elif keyword != ";":
                raise self._error(f"{keyword[:_MAX_QUOTED]!r} is not supported")

    def _typedef(self, scope: tuple[str, ...]) -> None:
        alias = self._declarator(self._type(scope))
        self._aliases["/".join((*scope, alias.name))] = (alias.type, alias.length)

    def _enum(self, scope: tuple[str, ...]) -> None:
        name = self._next()
        self._expect("{")
        self._until("}")
        self._aliases["/".join((*scope, name))] = ("uint32", None)

    def _constant(self, scope: tuple[str, ...]) -> None:
        """Remember `type name = value`, for its struct and for an array whose length names it."""
        words = self._until(";")
        if "=" in words[2:]:
            *spelt, name = words[: words.index("=", 2)]
            value = self._constants[name] = "".join(words[len(spelt) + 2 :])
            kind = " ".join(spelt)
            if constant := Constant.parse(name, _SPELLINGS.get(kind, kind), value):
                self._constants_in.setdefault(scope, []).append(constant)

    def _struct(self, scope: tuple[str, ...]) -> None:
        name = self._next()
        fields = self._constants_in.pop((*scope, f"{name}_Constants"), [])
        self._expect("{")
        while not self._accept("}"):
            self._skip_annotations()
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
        while name in _FIRST_WORDS and self._peek() in _LATER_WORDS:
            name += " " + self._next()
        if name in ("sequence", "long double", "wchar"):
            raise self._error(f"{name!r} is not supported here")
        if name in ("string", "wstring") and self._accept("<"):
            self._until(">")
        primitive = _SPELLINGS.get(name, name)
        if primitive in PRIMITIVES:
            return primitive, None
        return self._named_type(name, scope)

    def _named_type(self, name: str, scope: tuple[str, ...]) -> _Shape:
        """The alias of that name in the innermost scope that has one, or else a struct."""
        parts = name.removeprefix("::").split("::")
        for depth in range(len(scope), -1, -1):
            candidate = "/".join((*scope[:depth], *parts))
            if candidate in self._aliases:
                return self._aliases[candidate]
        omitted = max(_FULL_NAME_PARTS - len(parts), 0)
        return "/".join((*scope[:omitted], *parts)), None

    def _declarator(self, shape: _Shape) -> FieldDeclaration:
        name = self._next()
        base, length = shape
        while self._accept("["):
            size = "".join(self._until("]"))
            size = self._constants.get(size.rpartition("::")[2], size)
            if length is not None or not re.fullmatch(r"[0-9]{1,18}", size):
                raise self._error(f"the array {name[:_MAX_QUOTED]!r} needs one plain length")
            length = int(size)
        return FieldDeclaration(name, base, length)

    def _skip_annotations(self) -> None:
        while self._accept("@"):
            self._next()
            depth = 1 if self._accept("(") else 0
            while depth:
                token = self._next()
                if token == "(":
                    depth += 1
                elif token == ")":
                    depth -= 1

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _next(self) -> str:
        if not self._tokens:
            raise self._error("it ends early")
        return self._tokens.pop()

    def _accept(self, token: str) -> bool:
        if self._peek() != token:
            return False
        self._next()
        return True

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._error(f"expected {token!r} and found {self._peek()[:_MAX_QUOTED]!r}")

    def _until(self, token: str) -> list[str]:
        """Consume the tokens through the next `token`, and return those before it."""
        return list(iter(self._next, token))

    def _error(self, what: str) -> DefinitionError:
        return DefinitionError(f"the IDL definition of {self._owner} cannot be read: {what}")
