"""`filter`: keep the rows that pass a structured predicate. Its logic is two-valued."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from thadam_ros.model.arrays import Mask, any_leaf, is_null, keep_rows, scalars, to_numpy
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.compare import compare, literal, member_set, within
from thadam_ros.model.quality import STATUS_NAMES, Flag
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of

MAX_NODES = 1024
MAX_DEPTH = 32
MAX_SET_MEMBERS = 10_000

Predicate = Callable[[pa.RecordBatch], Mask]
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "in", "null", "min", "max")
_COMBINATORS = ("all", "any", "not")
_KEYS = ("field", *_TESTS, *_COMBINATORS)
_QUALITY_NAMES = {
    "quality.status": "_quality_status",
    "quality.flags": "_quality_flags",
    "quality.reason": "_quality_reason",
}
"""Thadam's names for three columns of the envelope."""
_STATUS_TYPE = FieldType("u8")
"""Statuses are compared as their numbers, so that `bad` is greater than `uncertain`."""


class FilterOptions(StepOptions):
    """Keep only the rows that pass a test.

    - On null, every test is false except `ne` and `null: true`.
    - On a list, `min` and `max` must hold for every element.
    - Integers compare exactly, and an `f32` field compares in `f32`. A time takes text such as
      `2026-06-01T09:00:00Z`.
    - `field` may also be an identity level, the index of an exploded array, `quality.status`,
      `quality.reason` or `quality.flags`. The last takes a number, or a flag's name to test that
      one flag.
    """

    where: dict[str, Any] = Field(
        description="`all` or `any` of a list of tests, `not` of one, or a `field` with one of "
        "`eq`, `ne`, `lt`, `le`, `gt`, `ge`, `in`, `null`, `min` and `max`. The last two may "
        "come together."
    )


class Filter(Step):
    """Compiles `where` into a function of a batch, and drops the rows that fail it."""

    options_type = FilterOptions

    def __init__(self, options: FilterOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._nodes = 0
        self._predicate = self._compile(options.where, setup.at("where"), depth=1)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        keep = self._predicate(rows)
        return keep_rows(rows, keep)

    def _compile(self, node: Any, setup: StepSetup, depth: int) -> Predicate:
        """The predicate for one node. A mistake is reported, and gives one that passes nothing."""
        self._nodes += 1
        if self._nodes == MAX_NODES + 1:
            setup.error(f"a predicate has at most {MAX_NODES:,} nodes; use `in`, or two filters")
        if self._nodes > MAX_NODES:
            return _nothing
        if depth > MAX_DEPTH:
            return _refuse(setup, f"a predicate nests at most {MAX_DEPTH} deep; flatten it")
        if not isinstance(node, dict):
            return _refuse(setup, "this is not a predicate; write one like { field: x, gt: 0 }")
        if "expr" in node:
            return _refuse(setup.at("expr"), "expr is not supported; use all, any, not and field")
        if unknown := [key for key in node if key not in _KEYS]:
            for key in unknown:
                setup.checks.at(key).unknown("key", key, _KEYS)
            return _nothing
        if list(node) == ["not"]:
            inner = self._compile(node["not"], setup.at("not"), depth + 1)
            return lambda rows: ~inner(rows)
        if list(node) in (["all"], ["any"]):
            ((word, children),) = node.items()
            return self._combine(word, children, setup.at(word), depth)
        return _field_test(node, setup)

    def _combine(self, word: str, children: Any, setup: StepSetup, depth: int) -> Predicate:
        if not isinstance(children, list) or not children:
            return _refuse(setup, f"{word} takes a list of predicates; add some")
        parts = [self._compile(child, setup.at(i), depth + 1) for i, child in enumerate(children)]
        combine = np.logical_and if word == "all" else np.logical_or
        return lambda rows: combine.reduce([part(rows) for part in parts])


def _field_test(node: dict[str, Any], setup: StepSetup) -> Predicate:
    tests = set(node) - {"field"}
    is_one_test = (len(tests) == 1 or tests == {"min", "max"}) and tests.isdisjoint(_COMBINATORS)
    if not isinstance(node.get("field"), str) or not is_one_test:
        return _refuse(setup, "give a field and one test of it; join several with all or any")
    column = _tested_column(node["field"], setup.at("field"))
    if column is None:
        return _nothing
    try:
        return column_test(column, node)
    except ValueError as error:
        return _refuse(setup, str(error))


def _tested_column(name: str, setup: StepSetup) -> Column | None:
    declared = [column.name for column in setup.columns]
    if name in _QUALITY_NAMES and name not in declared:
        name = _QUALITY_NAMES[name]
    elif name not in declared and not name.startswith("_"):
        setup.checks.unknown("column", name, [*declared, *_QUALITY_NAMES])
        return None
    column = setup.column(name)
    if column and name == "_quality_status":
        return replace(column, type=_STATUS_TYPE)
    return column


def _tested_values(rows: pa.RecordBatch, name: str) -> pa.Array:
    return rows[name] if name == "_quality_status" else values_of(rows, name)


def column_test(column: Column, node: dict[str, Any]) -> Predicate:
    """The predicate for one test of a column. Raises ValueError if the two do not fit."""
    name = column.name
    test, value = next((key, value) for key, value in node.items() if key != "field")
    if test == "null":
        if not isinstance(value, bool):
            raise ValueError("the null test takes true or false; write null: true")
        return lambda rows: is_null(rows[name]) == value
    if test in ("min", "max"):
        low = _literal(node["min"], column) if "min" in node else None
        high = _literal(node["max"], column) if "max" in node else None
        if low is not None and high is not None and low > high:
            raise ValueError("min is above max; swap them")
        return lambda rows: _all_within(_tested_values(rows, name), low, high)
    if column.type.depth:
        raise ValueError(f"{column.name} is a list; test it with min, max or null")
    if test == "ne":
        equal = column_test(column, {"eq": value})
        return lambda rows: ~equal(rows)
    if test == "in":
        return _membership(column, value)
    if name == "_quality_flags" and test == "eq" and isinstance(value, str):
        return _membership(column, [value])
    operand = _literal(value, column)
    return lambda rows: compare(_tested_values(rows, name), test, operand)


def _membership(column: Column, values: Any) -> Predicate:
    """The `in` test. A flag's name matches any row that has that flag, whatever its others."""
    name = column.name
    if not isinstance(values, list):
        raise ValueError("`in` takes a list; write one like [a, b]")
    if len(values) > MAX_SET_MEMBERS:
        raise ValueError(f"`in` takes at most {MAX_SET_MEMBERS:,} values; use enrich instead")
    flags = [value for value in values if name == "_quality_flags" and isinstance(value, str)]
    for flag in flags:
        if flag not in Flag.__members__:
            raise ValueError(f"there is no flag {flag!r}; use one of {', '.join(Flag.__members__)}")
    bits = sum({int(Flag[flag]) for flag in flags})
    literals = [_literal(value, column) for value in values if value not in flags]
    members = member_set(literals, column.type)

    def test(rows: pa.RecordBatch) -> Mask:
        hit = to_numpy(pc.is_in(_tested_values(rows, name), value_set=members))
        if not bits:
            return hit
        has_flag: Mask = (to_numpy(rows[name]) & bits) != 0
        return hit | has_flag

    return test


def _literal(value: Any, column: Column) -> Any:
    if column.name != "_quality_status":
        return literal(value, column.type)
    if value not in STATUS_NAMES:
        raise ValueError(f"there is no status {value!r}; use one of {', '.join(STATUS_NAMES)}")
    return STATUS_NAMES.index(value)


def _all_within(values: pa.Array, low: Any, high: Any) -> Mask:
    outside = ~within(scalars(values), low, high)
    return ~any_leaf(values, outside) & ~is_null(values)


def _refuse(setup: StepSetup, message: str) -> Predicate:
    setup.error(message)
    return _nothing


def _nothing(rows: pa.RecordBatch) -> Mask:
    return np.zeros(len(rows), bool)
