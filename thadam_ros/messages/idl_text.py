"""The part of OMG IDL that ROS interfaces use, as ROS and DDS tools write it."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace

from thadam_ros.messages.msg_text import with_generated_types
from thadam_ros.messages.types import (
    MAX_MEMBERS,
    MAX_NESTING,
    PRIMITIVES,
    SEQUENCE,
    Constant,
    Declarations,
    Declared,
    DefinitionError,
    FieldDeclaration,
    full_name,
)

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*\#[^\n]*"""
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
_CHANGE_THE_BYTES = ("optional", "bit_bound", "non_serialized")
"""Annotations that cannot be passed over."""
_Shape = FieldDeclaration
"""A field that has no name yet."""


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
        self._aliases["/".join((*scope, alias.name))] = alias

    def _enum(self, scope: tuple[str, ...]) -> None:
        name = self._next()
        self._expect("{")
        self._until("}")
        self._aliases["/".join((*scope, name))] = _Shape("", "uint32")

    def _constant(self, scope: tuple[str, ...]) -> None:
        """Remember `type name = value`, for its struct and for an array whose length names it."""
        words = self._until(";")
        if "=" in words[2:]:
            *spelt, name = words[: words.index("=", 2)]
            value = self._constants[name] = "".join(words[len(spelt) + 2 :])
            kind = " ".join(spelt)
            with suppress(ValueError):  # It is an expression, which no message depends on.
                constant = Constant.parse(name, _SPELLINGS.get(kind, kind), value)
                self._constants_in.setdefault(scope, []).append(constant)

    def _struct(self, scope: tuple[str, ...]) -> None:
        name = self._next()
        path = "/".join((*scope, name))
        self._aliases[path] = _Shape("", full_name(path))
        if self._accept(";"):
            return
        fields = self._constants_in.pop((*scope, f"{name}_Constants"), [])
        if self._accept(":"):
            if (base := self._type(scope).type) not in self.structs:
                raise self._error(f"the base of {name[:_MAX_QUOTED]!r} is not defined before it")
            fields += self.structs[base]
            if len(fields) > MAX_MEMBERS:
                raise self._error(f"{name[:_MAX_QUOTED]!r} has over {MAX_MEMBERS:,} fields")
        self._expect("{")
        while not self._accept("}"):
            self._skip_annotations()
            shape = self._type(scope)
            fields.append(self._member(shape, scope))
            while self._accept(","):
                fields.append(self._member(shape, scope))
            self._expect(";")
        self.structs[full_name(path)] = fields

    def _member(self, shape: _Shape, scope: tuple[str, ...]) -> FieldDeclaration:
        """In the module `dds_`, some middlewares end every name with an underscore."""
        field = self._declarator(shape)
        return replace(field, name=field.name.removesuffix("_")) if "dds_" in scope else field

    def _type(self, scope: tuple[str, ...], in_sequence: bool = False) -> _Shape:
        name = self._next()
        if name == "sequence" and not in_sequence:
            self._expect("<")
            element = self._type(scope, in_sequence=True)
            bound = self._number(self._until(">")[1:]) or 0
            if element.length is not None:
                raise self._error("sequences of arrays are not supported")
            return replace(element, length=SEQUENCE, most_elements=bound)
        while name in _FIRST_WORDS and self._peek() in _LATER_WORDS:
            name += " " + self._next()
        if name in ("sequence", "long double", "wchar", "map"):
            raise self._error(f"{name!r} is not supported here")
        if name in ("string", "wstring") and self._accept("<"):
            return _Shape("", name, most_letters=self._number(self._until(">")) or 0)
        primitive = _SPELLINGS.get(name, name)
        return _Shape("", primitive) if primitive in PRIMITIVES else self._named_type(name, scope)

    def _named_type(self, name: str, scope: tuple[str, ...]) -> _Shape:
        """The type of that name in the innermost scope that has one, or else a later struct."""
        parts = name.removeprefix("::").split("::")
        for depth in range(0 if name.startswith("::") else len(scope), -1, -1):
            candidate = "/".join((*scope[:depth], *parts))
            if candidate in self._aliases:
                return self._aliases[candidate]
        omitted = len(scope) if len(parts) == 1 else max(_FULL_NAME_PARTS - len(parts), 0)
        return _Shape("", full_name("/".join((*scope[:omitted], *parts))))

    def _declarator(self, shape: _Shape) -> FieldDeclaration:
        name = self._next()
        length = shape.length
        while self._accept("["):
            size = self._number(self._until("]"))
            if length is not None or size is None:
                raise self._error(f"the array {name[:_MAX_QUOTED]!r} needs one plain length")
            length = size
        return replace(shape, name=name, length=length)

    def _number(self, tokens: list[str]) -> int | None:
        """The whole number that some tokens spell, or that the constant which they name has."""
        text = "".join(tokens)
        text = self._constants.get(text.rpartition("::")[2], text)
        return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None

    def _skip_annotations(self) -> None:
        while self._accept("@"):
            if (name := self._next()) in _CHANGE_THE_BYTES:
                raise self._error(f"@{name} is not supported")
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
