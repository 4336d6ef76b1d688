"""The reference of the Python API, from its signatures and docstrings."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import thadam_ros
from thadam_ros.api.sources import SourceOptions
from thadam_ros.model.findings import Finding
from tools.reference.markdown import fenced, link, listed, table

_INTRODUCTION = """\
# Python API

The functions do what the [commands](commands.md) do, and return Arrow tables. A table's `to_pandas`
method gives a data frame. The examples read the [sample bags](../tutorial-bag.md#get-ready), after
`import thadam_ros`. The release's number is `thadam_ros.__version__`."""
_LINE_WIDTH = 100


def paragraphs() -> Iterator[str]:
    """The page: the functions, and then the classes that they take, return and raise."""
    yield _INTRODUCTION
    exported = [getattr(thadam_ros, name) for name in thadam_ros.__all__]
    functions = list(filter(inspect.isfunction, exported))
    summaries = ((link(f"`{own.__name__}`"), _doc(own).partition("\n")[0]) for own in functions)
    yield table(("function", "what it does"), summaries)
    for function in functions:
        yield f"## `{function.__name__}`"
        yield from _function(function)
    yield "## Source options"
    yield _doc(SourceOptions)
    yield f"They are {listed([f'`{name}`' for name in SourceOptions.__annotations__], 'and')}."
    for kind in (*filter(inspect.isclass, exported), Finding):
        yield f"## `{kind.__name__}`"
        yield from _class(kind)


def _doc(subject: Any) -> str:
    return inspect.getdoc(subject) or ""


def _function(function: Any) -> Iterator[str]:
    signature = inspect.signature(function)
    parameters = [own.replace(annotation=own.empty) for own in signature.parameters.values()]
    words = str(inspect.Signature(parameters)).split(" ")
    lines = [f"thadam_ros.{function.__name__}{words[0]}"]
    returned = re.sub(r"\bpa\.", "pyarrow.", signature.return_annotation)
    for word in (*words[1:], "-> " + returned.replace("ds.", "pyarrow.dataset.")):
        if len(lines[-1]) + len(word) >= _LINE_WIDTH:
            lines.append("   ")
        lines[-1] += f" {word}"
    yield fenced("text", "\n".join(lines))
    about, prompt, example = _doc(function).partition(">>> ")
    yield about.strip()
    if "options" in signature.parameters:
        yield f"`options` are the {link('source options')}."
    if "access" in signature.parameters:
        yield f"`access` has those {link('source options')} that say how a URL is reached."
    yield fenced("pycon", prompt + example)


def _class(kind: type) -> Iterator[str]:
    yield _doc(kind)
    if issubclass(kind, Exception):
        yield f"It is a subclass of `{kind.__bases__[0].__name__}`."
    elif attributes := list(_attributes(kind)):
        yield table(("attribute", "what it is"), attributes)


def _attributes(kind: type) -> Iterator[tuple[str, str]]:
    """Each attribute that has a docstring under it, which only the source keeps."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    for statement, following in pairwise(definition.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            yield f"`{ast.unparse(statement.target)}`", ast.literal_eval(following.value)
