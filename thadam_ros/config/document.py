"""From the text of a pipeline file to its options, reporting every mistake on the way.

What fails validation is reported and taken out, and the rest is validated again. That way the
checks that need whole options still run, and one pass finds all the mistakes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from thadam_ros.config.file import PipelineFile
from thadam_ros.config.sources import Tls
from thadam_ros.model.errors import ConfigError, KeyPath, Mistake, nearest, suggest
from thadam_ros.model.options import Model
from thadam_ros.system.text import Map, Seq, YamlError, read_yaml
from thadam_ros.transforms.kinds import MissingStepError, step_of

_IGNORED = (
    "runtime",
    "observability",
    "max_open_files",
    "finalize_on_shutdown",
    "max_pending_bytes",
)
_IGNORED_IN_SOURCES = ("pace", "decode")
_IGNORED_IN_SINKS = (
    "pipeline",
    "upload_concurrency",
    "multipart_threshold",
    "part_size",
    "conditional_put",
    "retry",
)
_PATH_KEYS = {
    "pipeline.data_dir",
    "sources.config.paths",
    "sources.config.msg_dirs",
    *(f"sources.config.tls.{key}" for key in Tls.model_fields),
}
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
_TAG_DEPTH = 2
"""Where pydantic puts a union's tag in an error's path: after the section and the index."""


class _Slot(NamedTuple):
    """A place for a value: a mapping and a key, or a list and an index."""

    container: Any
    key: Any


_Route = list[_Slot]
"""The slots on the way from the root of the file to a value."""


def read_options(text: str, name: str) -> PipelineFile:
    """A file's options, with no cross-checks. Any mistake in them raises."""
    return Document(text, name).whole(PipelineFile)


class Document:
    """A pipeline file's YAML, with the mistakes found in it so far and the line of each.

    Unless it is `for_capture`, the config of its uploads is left out, and so needs no variables.
    """

    has_version = True

    def __init__(self, text: str, name: str, for_capture: bool = False) -> None:
        self.name = name
        self.warnings: list[Mistake] = []
        self.excused: set[str] = set()
        """Names and keys that were taken out, so that what misses them need not be reported."""
        self._repaired: set[int] = set()
        """The `id` of each container that lost an entry. An error in one is only a consequence."""
        try:
            self._root, self._errors = read_yaml(text)
        except YamlError as error:
            problem = Mistake((), "config.syntax", str(error), name, error.line)
            raise ConfigError([problem]) from None
        self._check_root()
        sinks = self._root.get("sinks")
        for sink in sinks if isinstance(sinks, Seq) and not for_capture else ():
            if _is_upload(sink):
                sink.pop("config", None)
        self._expand_text(self._root, ())

    def _check_root(self) -> None:
        if not isinstance(self._root, Map):
            message = "this is not a pipeline; start from `thadam init`, or write version: 1"
            raise ConfigError([Mistake((), "config.invalid", message, self.name, 1)])

    def options(self) -> PipelineFile:
        """The options that are left once the mistakes are taken out. Raises if too little is."""
        return self._validate(PipelineFile)

    def whole(self, model: type[Model]) -> Model:
        """Its content as this model, if there is no mistake in it."""
        options = self._validate(model)
        self.raise_errors(())
        return options

    def _validate(self, model: type[Model]) -> Model:
        self._repaired.clear()
        while True:
            allowed_keys: dict[int, list[str]] = {}
            try:
                return model.model_validate(self._root, context=allowed_keys)
            except ValidationError as failure:
                errors = failure.errors(include_url=False)
            if not self._repair(errors, allowed_keys):
                self.raise_errors(())
                raise AssertionError(errors)

    def raise_errors(self, more: Iterable[Mistake]) -> None:
        """Raise a ConfigError of its mistakes and `more`, in line order, if there are any."""
        placed = [*self._errors, *(self._placed(problem) for problem in more)]
        if placed:
            unique = {replace(problem, file=self.name): None for problem in placed}
            raise ConfigError(sorted(unique, key=lambda problem: problem.line))

    def _repair(self, errors: list[ErrorDetails], allowed_keys: dict[int, list[str]]) -> bool:
        """Report one round of errors and take out their values. False if that cannot be done."""
        located = [
            (error, self._route(error["loc"], ends_absent=error["type"] == "missing"))
            for error in errors
        ]
        unknown = [route for error, route in located if error["type"] == "extra_forbidden"]
        respelled = self._repair_keys(unknown, allowed_keys)
        invalid: list[_Route] = []
        for error, route in located:
            container, key = route[-1]
            if error["type"] != "extra_forbidden" and (id(container), key) not in respelled:
                self._report(error, route)
                invalid.append(route[:-1] if error["type"] == "missing" else route)
        if self.has_version and self._root.get("version") != 1:
            self._root["version"] = 1
            self._root.lines["version"] = 1
            invalid = [route for route in invalid if route and route[0].key != "version"]
        root_is_invalid = not all(invalid)
        if root_is_invalid:
            return False
        self._remove([route[-1] for route in invalid])
        return True

    def _repair_keys(
        self, routes: list[_Route], allowed_keys: dict[int, list[str]]
    ) -> set[tuple[int, str]]:
        """Respell or remove unknown keys. Returns each new key, with its container's `id`."""
        respelled = set()
        for route in routes:
            container, key = route[-1]
            meant = self._unknown_key(route, allowed_keys.get(id(container), []))
            if meant:
                container[meant] = container[key]
                container.lines[meant] = container.lines[key]
                respelled.add((id(container), meant))
            del container[key]
        return respelled

    def _report(self, error: ErrorDetails, route: _Route) -> None:
        """Record an error, unless an earlier repair caused it."""
        container, key = route[-1]
        is_absent = error["type"] == "missing" or key not in _keys(container)
        subject = container if is_absent else container[key]
        if id(subject) not in self._repaired:
            code, message = _explain(error, key)
            self._errors.append(self._problem(route, code, message))

    def _remove(self, slots: list[_Slot]) -> None:
        distinct = {(id(slot.container), slot.key): slot for slot in slots}
        for container, key in sorted(distinct.values(), key=_last_index_first):
            self._excuse(key, container[key])
            self._repaired.add(id(container))
            if isinstance(container, Seq):
                container.remove_at(key)
            else:
                del container[key]

    def _unknown_key(self, route: _Route, allowed: list[str]) -> str | None:
        """Report a key that does not belong, and return the absent one that it misspells."""
        container, key = route[-1]
        is_of_source = key in _IGNORED_IN_SOURCES and route[0].key == "sources"
        is_of_upload = key in _IGNORED_IN_SINKS and any(_is_upload(s.container) for s in route)
        if key in _IGNORED or is_of_source or is_of_upload:
            problem = self._problem(route, "config.ignored", "this key has no effect here")
            self.warnings.append(replace(problem, file=self.name))
            return None
        if key.startswith("x-") and len(route) == 1:
            return None
        message = f"there is no key {key!r} here; {suggest(key, allowed)}"
        self._errors.append(self._problem(route, "config.unknown_key", message))
        meant = nearest(key, allowed)
        return meant if meant not in container else None

    def _excuse(self, key: str | int, value: Any) -> None:
        self.excused.add(str(key))
        if isinstance(value, str) and key in ("id", "name", "as", "index_field"):
            self.excused.add(value)
        elif isinstance(value, (dict, list)):
            for inner in _keys(value):
                self._excuse(inner, value[inner])

    def _route(self, path: KeyPath, ends_absent: bool = False) -> _Route:
        """Follow a path as far as it leads, passing the tags that pydantic puts in for unions."""
        route = []
        node = self._root
        for depth, key in enumerate(path):
            is_tag = depth == _TAG_DEPTH and isinstance(node, Map) and key == node.get("kind")
            if key in _keys(node) and not (is_tag and path[0] != "transforms"):
                route.append(_Slot(node, key))
                node = node[key]
            elif ends_absent and depth == len(path) - 1 and isinstance(node, Map):
                route.append(_Slot(node, key))
        return route

    def _problem(self, route: _Route, code: str, message: str) -> Mistake:
        path: list[str | int] = []
        line = 1
        for container, key in route:
            if isinstance(container, Seq):
                index_as_written, line = container.places[key]
                path.append(index_as_written)
            else:
                line = container.lines.get(key, line)
                path.append(key)
        return Mistake(tuple(path), code, message, line=line)

    def _placed(self, problem: Mistake) -> Mistake:
        """`problem` with its line, and with its path as the file was written."""
        route = self._route(problem.path)
        placed = self._problem(route, problem.code, problem.message)
        return replace(placed, path=placed.path + problem.path[len(route) :])

    def _expand_text(self, node: Any, path: KeyPath) -> None:
        """Fill in environment variables in all the text under `node`, and `~` in its paths."""
        for key in _keys(node):
            value = node[key]
            if isinstance(value, str):
                node[key] = self._expanded(value, (*path, key))
            else:
                self._expand_text(value, (*path, key))

    def _expanded(self, text: str, path: KeyPath) -> str:
        def fill(match: re.Match[str]) -> str:
            whole = match[0]
            is_escaped, variable = match.groups()
            if is_escaped:
                return whole.removeprefix("$")
            if variable not in os.environ:
                message = f"the environment variable {variable} is not set; export it"
                self._errors.append(self._problem(self._route(path), "config.env", message))
            return os.environ.get(variable, whole)

        if "\0" in text:
            message = "text cannot hold a NUL character; remove it"
            self._errors.append(self._problem(self._route(path), "config.invalid", message))
            text = text.replace("\0", "")
        if (text == "~" or text.startswith("~/")) and self._names_a_file(path):
            text = os.path.expanduser(text)
        return _ENV.sub(fill, text) if "$" in text else text

    def _names_a_file(self, path: KeyPath) -> bool:
        keys = [key for key in path if isinstance(key, str)]
        step = self._route(path)[-1].container
        with suppress(MissingStepError):
            if keys[:-1] == ["transforms"] and isinstance(step, Map):
                return keys[-1] in step_of(str(step.get("kind"))).options_type.file_keys
        return ".".join(keys) in _PATH_KEYS


def _is_upload(node: Any) -> bool:
    return isinstance(node, Map) and node.get("kind") == "object_store"


def _keys(node: Any) -> Any:
    """A mapping's keys or a list's indexes. A scalar has none."""
    if isinstance(node, dict):
        return node.keys()
    return range(len(node) if isinstance(node, list) else 0)


def _last_index_first(slot: _Slot) -> int:
    """An order of removal in which no item moves before its turn."""
    return -slot.key if type(slot.key) is int else 0


def _explain(error: ErrorDetails, key: str | int) -> tuple[str, str]:
    """The code and the message for one of pydantic's errors."""
    kind = error["type"]
    context = error.get("ctx", {})
    given = error["input"]
    if kind == "missing":
        addition = "version: 1" if key == "version" else key
        return "config.missing", f"this key is required; add {addition}"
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
        bound = _BOUNDS[kind].format(**context)
        return "config.invalid", f"{given} is out of range; make it {bound}"
    if kind in ("too_short", "string_too_short"):
        return "config.invalid", "this cannot be empty; fill it in, or remove the key"
    if kind == "too_long":
        return "config.limit", f"this has more than {context['max_length']:,} entries; use fewer"
    return "config.invalid", str(context.get("error", error["msg"]))
