"""The reference of the pipeline file's keys, from the option models."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from thadam_ros.config.file import PipelineFile, model_with
from thadam_ros.config.sources import Instant
from thadam_ros.datasets.options import PointerText
from thadam_ros.model.options import (
    Count,
    Duration,
    Options,
    Size,
    Type,
    parse_duration,
    parse_limit,
    parse_signed_duration,
)
from thadam_ros.store.options import seconds_or_duration
from thadam_ros.transforms.kinds import BUILT_IN
from tools.reference.markdown import link, listed, table

_INTRODUCTION = """\
# Pipeline keys

This page lists every key of a pipeline file. [The pipeline file](../configuration.md) explains how
such a file is put together, and how to write durations, sizes and topic filters. The
[glossary](../glossary.md) explains the terms.

In a key's path, `.` goes into a mapping, `[]` stands for each entry of a list, and `NAME` stands
for a name that you choose. A key that is marked *required* is needed only if the mapping that
holds it is there."""
_PLAIN_TYPES = {
    bool: "`true` or `false`",
    int: "whole number",
    float: "number",
    str: "text",
    SecretStr: "text",
    Any: "value",
}
_DURATION_UNITS = ("d", "h", "m", "s", "ms", "us", "ns")
_SIZE_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
_HEADINGS = ("key", "value", "default", "what it is for")

Model = type[Options]
Row = tuple[str, str, str, str]


def _parser_of(annotated: Any) -> Any:
    """The function that reads the values of one of our annotated types."""
    return next(extra.func for extra in get_args(annotated) if hasattr(extra, "func"))


_PARSED_TYPES = {
    _parser_of(Duration): "duration",
    seconds_or_duration: "duration",
    parse_limit: "duration",
    parse_signed_duration: "duration",
    _parser_of(Size): "size",
    _parser_of(Count): "count",
    _parser_of(Instant): "time",
    _parser_of(PointerText): "pointer",
    _parser_of(Type): "column type",
}


def paragraphs() -> Iterator[str]:
    """The page: the top level, and then a section for each key of it that holds mappings."""
    yield _INTRODUCTION
    fields = model_with(BUILT_IN).model_fields
    own_keys = PipelineFile.__annotations__
    keys = [*own_keys, *(key for key in fields if key not in own_keys)]
    sections = {key: models for key in keys if (models := _models_in(fields[key].annotation))}
    rows = [_row(key, fields[key]) for key in keys]
    linked = [
        (link(row[0]) if key in sections else row[0], *row[1:])
        for key, row in zip(keys, rows, strict=True)
    ]
    yield table(_HEADINGS, linked)
    for key, models in sections.items():
        yield f"## `{key}`"
        for _, model in models:
            if "kind" in model.model_fields:
                yield f"### `kind: {get_args(model.model_fields['kind'].annotation)[0]}`"
            yield inspect.cleandoc(model.__doc__ or "")
            yield table_of_keys(model)


def table_of_keys(model: Model) -> str:
    """A row for each key of a mapping, at any depth."""
    return table(_HEADINGS, _rows(model))


def _rows(model: Model, prefix: str = "") -> Iterator[Row]:
    for name, field in model.model_fields.items():
        path = prefix + (field.alias or name)
        if name not in ("kind", "config"):
            yield _row(path, field)
        for step, inner in _models_in(field.annotation):
            yield from _rows(inner, f"{path}{step}.")


def _row(path: str, field: FieldInfo) -> Row:
    if not field.description:
        raise ValueError(f"the key {path} has no description")
    value = _describe(field.rebuild_annotation())
    return f"`{path}`", value, _default(field, value), field.description


def _models_in(annotation: Any, step: str = "") -> list[tuple[str, Model]]:
    """The mappings that a value may hold, each with the path that leads to it."""
    origin = get_origin(annotation)
    if origin is None:
        return [(step, annotation)] if _is_model(annotation) else []
    step += {list: "[]", dict: ".NAME"}.get(origin, "")
    return [found for inner in get_args(annotation) for found in _models_in(inner, step)]


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Options)


def _describe(annotation: Any) -> str:
    """What a value of this type is, in a few words."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        parsers = (getattr(extra, "func", None) for extra in arguments[1:])
        parsed = [_PARSED_TYPES[parser] for parser in parsers if parser in _PARSED_TYPES]
        return parsed[0] if parsed else _describe(arguments[0])
    if origin in (Union, UnionType):
        forms = dict.fromkeys(_describe(form) for form in arguments if form is not NoneType)
        return ", or ".join(forms)
    if origin is Literal:
        return listed([f"`{choice}`" for choice in arguments])
    if origin is list:
        return "list"
    return "mapping" if origin is dict or _is_model(annotation) else _PLAIN_TYPES[annotation]


def _default(field: FieldInfo, value: str) -> str:
    """The default as it would be typed. One that takes words to say is in the description."""
    default = field.default
    if field.is_required():
        return "*required*"
    if not isinstance(default, (str, int, float)):
        return ""
    if value == "duration":
        return _in_units(
            int(default), {unit: parse_duration(f"1{unit}") for unit in _DURATION_UNITS}
        )
    if value == "size":
        return _in_units(int(default), _SIZE_UNITS)
    return f"`{str(default).lower() if isinstance(default, bool) else default}`"


def _in_units(amount: int, units: dict[str, int]) -> str:
    """An amount in the largest of `units` that it is a whole number of."""
    unit = next(unit for unit, size in units.items() if amount % size == 0) if amount else "s"
    return f"`{amount // units[unit]}{unit}`"
