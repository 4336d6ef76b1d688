"""`filter`: keep the rows that pass a structured predicate. Its logic is two-valued."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from thadam_ros.model.arrays import Mask, any_leaf, is_null, keep_rows, scalars, to_numpy
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.quality import STATUS_NAMES, Flag
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of
from thadam_ros.transforms.compare import compare, literal, member_set, within

MAX_NODES = 1024
MAX_DEPTH = 32
MAX_SET_MEMBERS = 10_000

Test = Callable[[pa.RecordBatch], Mask]
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "in", "null", "min", "max")
_COMBINATORS = ("all", "any", "not")
_QUALITY_NAMES = {
    "quality.status": "_quality_status",
    "quality.flags": "_quality_flags",
    "quality.reason": "_quality_reason",
}
"""Thadam's names for three columns of the envelope."""
_STATUS_TYPE = FieldType("u8")
"""Statuses are compared as their numbers, so that `bad` is greater than `uncertain`."""


class FilterOptions(StepOptions):
    kind: Literal["filter"]
    where: dict[str, Any] = Field(description="all, any, not, or a field and a test of it.")


class Filter(Step):
    options_type = FilterOptions

    def __init__(self, options: FilterOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._nodes = 0
        self._test = self._compile(options.where, setup.at("where"), 1)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        keep = self._test(rows)
        context.counts.filtered += int((~keep).sum())
        return keep_rows(rows, keep)

    def _compile(self, node: Any, setup: StepSetup, depth: int) -> Test:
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
        if unknown := [key for key in node if key not in ("field", *_TESTS, *_COMBINATORS)]:
            for key in unknown:
                setup.checks.at(key).unknown("key", key, ("field", *_TESTS, *_COMBINATORS))
            return _nothing
        if list(node) == ["not"]:
            inner = self._compile(node["not"], setup.at("not"), depth + 1)
            return lambda rows: ~inner(rows)
        if list(node) in (["all"], ["any"]):
            ((word, children),) = node.items()
            if not isinstance(children, list) or not children:
                return _refuse(setup.at(word), f"{word} takes a list of predicates; add some")
            tests = [self._compile(c, setup.at(word, i), depth + 1) for i, c in enumerate(children)]
            combine = np.logical_and if word == "all" else np.logical_or
            return lambda rows: combine.reduce([test(rows) for test in tests])
        tests_named = set(node) - {"field"}
        is_one = len(tests_named) == 1 or tests_named == {"min", "max"}
        if not isinstance(node.get("field"), str) or not is_one or tests_named & set(_COMBINATORS):
            return _refuse(setup, "give a field and one test of it; join several with all or any")
        column = _tested_column(node["field"], setup.at("field"))
        try:
            return _leaf(column, node) if column else _nothing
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


def _leaf(column: Column, node: dict[str, Any]) -> Test:
    name = column.name
    test, value = next((key, value) for key, value in node.items() if key != "field")
    if test == "null":
        if not isinstance(value, bool):
            raise ValueError("the null test takes true or false; write null: true")
        return lambda rows: is_null(rows[name]) == value
    if test in ("min", "max"):
        low, high = (_literal(node[k], column) if k in node else None for k in ("min", "max"))
        if low is not None and high is not None and low > high:
            raise ValueError("min is above max; swap them")
        return lambda rows: _all_within(_tested_values(rows, name), low, high)
    if column.type.depth:
        raise ValueError(f"{column.name} is a list; test it with min, max or null")
    if test == "ne":
        equal = _leaf(column, {"eq": value})
        return lambda rows: ~equal(rows)
    if test == "in":
        return _membership(column, name, value)
    if name == "_quality_flags" and test == "eq" and isinstance(value, str):
        return _membership(column, name, [value])
    operand = _literal(value, column)
    return lambda rows: compare(_tested_values(rows, name), test, operand)


def _membership(column: Column, name: str, values: Any) -> Test:
    if not isinstance(values, list):
        raise ValueError("`in` takes a list; write one like [a, b]")
    if len(values) > MAX_SET_MEMBERS:
        raise ValueError(f"`in` takes at most {MAX_SET_MEMBERS:,} values; use enrich instead")
    flags = [value for value in values if name == "_quality_flags" and isinstance(value, str)]
    for flag in flags:
        if flag not in Flag.__members__:
            raise ValueError(f"there is no flag {flag!r}; use one of {', '.join(Flag.__members__)}")
    bits = sum({int(Flag[flag]) for flag in flags})
    members = member_set([_literal(v, column) for v in values if v not in flags], column.type)

    def test(rows: pa.RecordBatch) -> Mask:
        hit = to_numpy(pc.is_in(_tested_values(rows, name), value_set=members))
        return hit | (to_numpy(rows[name]) & bits != 0) if bits else hit

    return test


def _literal(value: Any, column: Column) -> Any:
    if column.name != "_quality_status":
        return literal(value, column.type)
    if value not in STATUS_NAMES:
        raise ValueError(f"there is no status {value!r}; use one of {', '.join(STATUS_NAMES)}")
    return STATUS_NAMES.index(value)


def _all_within(values: pa.Array, low: Any, high: Any) -> Mask:
    return ~any_leaf(values, ~within(scalars(values), low, high)) & ~is_null(values)


def _refuse(setup: StepSetup, message: str) -> Test:
    setup.error(message)
    return _nothing


def _nothing(rows: pa.RecordBatch) -> Mask:
    return np.zeros(len(rows), bool)
