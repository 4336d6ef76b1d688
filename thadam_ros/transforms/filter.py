"""`filter`: keep the rows that pass a structured predicate. Its logic is two-valued."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from thadam_ros.model.arrays import Mask, any_leaf, is_null, keep_rows, scalars, to_numpy
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.quality import STATUS_NAMES, Flag
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup
from thadam_ros.transforms.compare import compare, literal, member_set, within

MAX_NODES = 1024
MAX_DEPTH = 32
MAX_SET_MEMBERS = 10_000

Test = Callable[[pa.RecordBatch], Mask]
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "in", "null", "min", "max")
_COMBINATORS = ("all", "any", "not")
_QUALITY = (
    Column(6, "quality.status", FieldType("u8"), role="envelope"),
    Column(7, "quality.flags", FieldType("i32"), role="envelope"),
    Column(8, "quality.reason", FieldType("str"), role="envelope"),
)


class FilterOptions(StepOptions):
    kind: Literal["filter"]
    where: dict[str, Any] = Field(description="all, any, not, or a field and a test of it.")


class Filter(Step):
    def __init__(self, options: FilterOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._nodes = 0
        named = StepSetup((*setup.columns, *_QUALITY), setup.checks, setup.read_file)
        self._test = self._compile(options.where, named.at("where"), 1)

    def apply(self, rows: pa.RecordBatch, ledger: StepContext) -> pa.RecordBatch:
        keep = self._test(rows)
        ledger.tally.filtered += int((~keep).sum())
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
        column = setup.at("field").column(node["field"])
        try:
            return _leaf(column, node) if column else _nothing
        except ValueError as error:
            return _refuse(setup, str(error))


def _leaf(column: Column, node: dict[str, Any]) -> Test:
    name = "_" + column.name.replace(".", "_") if column.role == "envelope" else column.name
    test, value = next((key, value) for key, value in node.items() if key != "field")
    if test == "null":
        if not isinstance(value, bool):
            raise ValueError("the null test takes true or false; write null: true")
        return lambda rows: is_null(rows[name]) == value
    if test in ("min", "max"):
        low, high = (_literal(node[k], column) if k in node else None for k in ("min", "max"))
        if low is not None and high is not None and low > high:
            raise ValueError("min is above max; swap them")
        return lambda rows: _all_within(rows[name], low, high)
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
    return lambda rows: compare(rows[name], test, operand)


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
        hit = to_numpy(pc.is_in(rows[name], value_set=members))
        return hit | (to_numpy(rows[name]) & bits != 0) if bits else hit

    return test


def _literal(value: Any, column: Column) -> Any:
    if column is not _QUALITY[0]:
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
