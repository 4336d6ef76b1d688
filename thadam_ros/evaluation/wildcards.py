"""Turning an expression with `[*]` into one for each name that its list has."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa

from thadam_ros.evaluation.tables import Tables
from thadam_ros.model.arrays import list_lengths
from thadam_ros.signals.picks import distinct_names, names_signal
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import Expression, Signal
from thadam_ros.signals.terms import has_wildcard, with_key

MAX_COLUMNS = 2000


def expanded(tables: Tables, expression: Expression) -> list[Expression]:
    """One for each of its `wildcard_keys`, or itself if it has no `[*]`."""
    if not any(map(has_wildcard, expression.signals)):
        return [expression]
    return [with_key(expression, key) for key in wildcard_keys(tables, expression)]


def wildcard_keys(tables: Tables, expression: Expression) -> list[str | int]:
    """The names that every `[*]` of it has, in the order of the first."""
    wildcards = list(filter(has_wildcard, expression.signals))
    first, *others = (_keys(tables, signal) for signal in wildcards)
    if not (keys := [key for key in first if all(key in own for own in others)]):
        why = "its lists have no name in common" if others else "its list is always empty"
        raise wildcards[-1].picks[-1].word.error(why)
    return keys


def _keys(tables: Tables, signal: Signal) -> dict[str | int, None]:
    """Its lists' names in all rows, selected or not. Where there are none, their indexes."""
    table = tables.of(signal)
    star = signal.picks[-1].word
    lists = BoundSignal(replace(signal, functions=[], age=None), table.schema)
    if not any(map(pa.types.is_list, lists.types.values())):
        raise star.error("this is not a list, so it has no elements")
    named = names_signal(signal, table.schema)
    names = BoundSignal(named, table.schema) if named else None
    keys: dict[str | int, None] = {}
    if names and names.types[""] != pa.list_(pa.binary()):
        for part in table.runs(names.columns):
            found = distinct_names(part.samples(names).members[""]).drop_null()
            keys |= dict.fromkeys(
                found[: MAX_COLUMNS + 1].to_pylist() if len(keys) <= MAX_COLUMNS else ()
            )
        names.check_matched()
    for part in () if keys else table.runs(lists.columns):
        for own in (
            own for own in part.samples(lists).members.values() if pa.types.is_list(own.type)
        ):
            keys |= dict.fromkeys(range(min(list_lengths(own).max(initial=0), MAX_COLUMNS + 1)))
    if len(keys) > MAX_COLUMNS:
        raise star.error(
            f"that is over {MAX_COLUMNS:,} columns; pick some, or use a function such as @min"
        )
    return keys
