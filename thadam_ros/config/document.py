"""From the text of a pipeline file to its options, reporting every mistake on the way.

What fails validation is reported and taken out, and the rest is validated again. That way the
checks that need whole options still run, and one pass finds all the mistakes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from thadam_ros.config.file import PipelineFile
from thadam_ros.model.errors import ConfigError, KeyPath, Problem, nearest, suggest
from thadam_ros.text.yaml_tree import Map, Seq, YamlError, read_yaml

_IGNORED = (
    "runtime",
    "observability",
    "max_open_files",
    "finalize_on_shutdown",
    "max_pending_bytes",
)
_IGNORED_IN_SOURCES = ("pace", "decode")
_ENV = re.compile(r"\$(\$?)\{env:([^}]*)\}")
_EXPECTED = {
    "string_type": "text; put it in quotes",
    "int_type": "a whole number; write one, without quotes",
    "float_type": "a number; write one, without quotes",
    "bool_type": "a switch; write true or false",
    "list_type": "a list; write [a, b], or one item a line after a dash",
    "dict_type": "a mapping; write key: value pairs",
    "model_type": "a mapping; write key: value pairs",
    "model_attributes_type": "a mapping; write key: value pairs",
}
_BOUNDS = {
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
}
_Steps = list[tuple[Any, Any]]
"""The containers on the way to a value, each with the key or index taken in it."""


def read_options(text: str, name: str) -> PipelineFile:
    """A file's options, with no cross-checks. Any mistake in them raises."""
    document = Document(text, name)
    options = document.options()
    document.raise_errors(())
    return options


class Document:
    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.warnings: list[Problem] = []
        self.excused: set[str] = set()
        """Names and keys that were taken out, so that what misses them need not be reported."""
        try:
            self._root, self._errors = read_yaml(text)
        except YamlError as error:
            raise ConfigError(
                [Problem((), "config.syntax", str(error), name, error.line)]
            ) from None
        if not isinstance(self._root, Map):
            message = "this is not a pipeline; start from `thadam init`, or write version: 1"
            raise ConfigError([Problem((), "config.invalid", message, name, 1)])
        self._expand(self._root, ())

    def options(self) -> PipelineFile:
        """The options that are left once the mistakes are taken out. Raises if too little is."""
        consequences: set[int] = set()
        while True:
            keys: dict[int, list[str]] = {}
            try:
                return PipelineFile.model_validate(self._root, context=keys)
            except ValidationError as failure:
                errors = failure.errors(include_url=False)
            if not self._take_out(errors, keys, consequences):
                self.raise_errors(())
                raise AssertionError(errors)

    def raise_errors(self, more: Iterable[Problem]) -> None:
        placed = [*self._errors, *(self._placed(problem) for problem in more)]
        if placed:
            unique = {replace(problem, file=self.name): None for problem in placed}
            raise ConfigError(sorted(unique, key=lambda problem: problem.line))

    def _take_out(
        self, errors: list[ErrorDetails], keys: dict[int, list[str]], consequences: set[int]
    ) -> bool:
        """Report and repair one round of errors. False if there is no repairing them."""
        located = [
            (error, self._steps(error["loc"], error["type"] == "missing")) for error in errors
        ]
        doomed: list[_Steps] = []
        renamed = set()
        for error, steps in sorted(located, key=lambda pair: pair[0]["type"] != "extra_forbidden"):
            container, key = steps[-1]
            if error["type"] == "extra_forbidden":
                if meant := self._unknown_key(steps, keys.get(id(container), [])):
                    container[meant], container.lines[meant] = container[key], container.lines[key]
                    renamed.add((id(container), meant))
                del container[key]
            elif (id(container), key) not in renamed:
                is_missing = error["type"] == "missing"
                subject = container if is_missing or key not in _keys(container) else container[key]
                if id(subject) not in consequences:
                    self._errors.append(self._problem(steps, *_explain(error, key)))
                doomed.append(steps[:-1] if is_missing else steps)
        if self._root.get("version") != 1:
            self._root["version"], self._root.lines["version"] = 1, 1
            doomed = [steps for steps in doomed if steps and steps[0][1] != "version"]
        if not all(doomed):
            return False
        distinct = {(id(steps[-1][0]), steps[-1][1]): steps[-1] for steps in doomed}
        for container, key in sorted(
            distinct.values(), key=lambda s: -s[1] if type(s[1]) is int else 0
        ):
            self._excuse(key, container[key])
            consequences.add(id(container))
            container.remove_at(key) if isinstance(container, Seq) else container.pop(key)
        return True

    def _unknown_key(self, steps: _Steps, allowed: list[str]) -> str | None:
        """Report a key that does not belong, and return the absent one that it misspells."""
        container, key = steps[-1]
        if key in _IGNORED or (key in _IGNORED_IN_SOURCES and steps[0][1] == "sources"):
            problem = self._problem(steps, "config.ignored", "this key has no effect here")
            self.warnings.append(replace(problem, file=self.name))
            return None
        if key.startswith("x-") and len(steps) == 1:
            return None
        message = f"there is no key {key!r} here; {suggest(key, allowed)}"
        self._errors.append(self._problem(steps, "config.unknown_key", message))
        meant = nearest(key, allowed)
        return meant if meant not in container else None

    def _excuse(self, key: str | int, value: Any) -> None:
        self.excused.add(str(key))
        if isinstance(value, str) and key in ("id", "name", "as", "index_field"):
            self.excused.add(value)
        elif isinstance(value, (dict, list)):
            for inner in _keys(value):
                self._excuse(inner, value[inner])

    def _steps(self, path: KeyPath, ends_absent: bool = False) -> _Steps:
        """Follow a path as far as it leads, passing the tags that pydantic puts in for unions."""
        steps, node = [], self._root
        for depth, key in enumerate(path):
            is_tag = depth == 2 and isinstance(node, Map) and key == node.get("kind")
            if key in _keys(node) and not is_tag:
                steps.append((node, key))
                node = node[key]
            elif ends_absent and depth == len(path) - 1 and isinstance(node, Map):
                steps.append((node, key))
        return steps

    def _problem(self, steps: _Steps, code: str, message: str) -> Problem:
        path: list[str | int] = []
        line = 1
        for container, key in steps:
            if isinstance(container, Seq):
                key, line = container.places[key]  # noqa: PLW2901
            else:
                line = container.lines.get(key, line)
            path.append(key)
        return Problem(tuple(path), code, message, line=line)

    def _placed(self, problem: Problem) -> Problem:
        steps = self._steps(problem.path)
        placed = self._problem(steps, problem.code, problem.message)
        return replace(placed, path=placed.path + problem.path[len(steps) :])

    def _expand(self, node: Any, path: KeyPath) -> None:
        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            if match[2] not in os.environ:
                message = f"the environment variable {match[2]} is not set; export it"
                self._errors.append(self._problem(self._steps((*path, key)), "config.env", message))
            return os.environ.get(match[2], match[0])

        for key in _keys(node):
            value = node[key]
            if not isinstance(value, str):
                self._expand(value, (*path, key))
                continue
            if "\0" in value:
                message = "text cannot hold a NUL character; remove it"
                self._errors.append(
                    self._problem(self._steps((*path, key)), "config.invalid", message)
                )
                value = value.replace("\0", "")
            if (value == "~" or value.startswith("~/")) and key not in ("topic", "password"):
                value = os.path.expanduser(value)
            node[key] = _ENV.sub(fill, value) if "$" in value else value


def _keys(node: Any) -> Any:
    return (
        node.keys() if isinstance(node, dict) else range(len(node) if isinstance(node, list) else 0)
    )


def _explain(error: ErrorDetails, key: str | int) -> tuple[str, str]:
    kind, context, given = error["type"], error.get("ctx", {}), error["input"]
    if kind == "missing":
        return "config.missing", f"this key is required; add {key}" + (": 1" * (key == "version"))
    if kind == "union_tag_not_found":
        return "config.missing", "this needs a kind; add one"
    if kind in ("union_tag_invalid", "literal_error"):
        expected = context.get("expected_tags") or context["expected"]
        choices = re.findall(r"[\w.]+", expected.replace(" or ", ", "))
        word = str(context.get("tag", given))
        if word in choices:
            return "config.invalid", f"this must be a number; write {word} without quotes"
        what = "kind" if "tag" in context else "choice"
        return "config.invalid", f"there is no {what} {word!r} here; {suggest(word, choices)}"
    if kind in _EXPECTED:
        state = "is empty, and must be" if given is None else "must be"
        return "config.invalid", f"this {state} {_EXPECTED[kind]}"
    if kind in _BOUNDS:
        return (
            "config.invalid",
            f"{given} is out of range; make it {_BOUNDS[kind].format(**context)}",
        )
    if kind in ("too_short", "string_too_short"):
        return "config.invalid", "this cannot be empty; fill it in, or remove the key"
    if kind == "too_long":
        return "config.limit", f"this has more than {context['max_length']:,} entries; use fewer"
    return "config.invalid", str(context.get("error", error["msg"]))
