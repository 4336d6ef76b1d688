"""Dividing an expression into *terms*: the parts that each have samples of their own.

Signals that have the same rows as their samples are computed together, row by row. What is left is
to bring the terms' samples side by side, which a join does for a value and a `Follower` for a
condition.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.options import optional_limit
from thadam_ros.signals.functions import FUNCTIONS
from thadam_ros.signals.syntax import (
    Applied,
    Expression,
    Node,
    Operation,
    Pick,
    Signal,
    parts_of,
    signals_in,
)

METHODS = ("previous", "nearest", "linear")


def first_signal(node: Node) -> Signal:
    """The one whose samples a value has. An age has none, and so is the last choice."""
    return min(signals_in(node), key=lambda signal: signal.age is not None)


def is_age(node: Node) -> bool:
    """Whether all its signals are ages."""
    return all(signal.age for signal in signals_in(node))


def sample_keys(signals: Iterable[Signal]) -> set[object]:
    """Something for each set of rows that these have as their samples."""
    return set(map(_sample_key, signals))


def is_of_one_table(node: Node) -> bool:
    """Whether it can be computed from one table's rows alone."""
    signals = signals_in(node)
    return len(sample_keys(signals)) == 1 and not any(own.age for own in signals)


def has_memory(node: Node) -> bool:
    """Whether it is functions that need the earlier samples of what is in their parentheses."""
    return isinstance(node, Applied) and any(FUNCTIONS[f.text].has_memory for f in node.functions)


def terms_of(node: Node) -> list[Node]:
    """Each is of one table, or is an age, or `has_memory`. The first has the `first_signal`."""
    if isinstance(node, Signal) or is_of_one_table(node) or has_memory(node):
        return [node]
    return sorted((term for own in parts_of(node) for term in terms_of(own)), key=is_age)


def _sample_key(signal: Signal) -> Hashable:
    tests = frozenset((test.column.text, test.value.text) for test in signal.tests)
    picks = tuple(pick.word.text for pick in signal.picks)
    return signal.source.text, tests, picks, matching_of(signal)


def matching_of(signal: Signal) -> tuple[str | None, int | None]:
    """The method and the tolerance that follow colons at its end, if it has them."""
    method = None
    tolerance = None
    for word in signal.options:
        if word.text in METHODS:
            method = word.text
        elif word.text[:1].isdigit() or word.text == "none":
            try:
                tolerance = optional_limit("the tolerance", word.text)
            except UsageError as error:
                raise word.error(str(error)) from None
        else:
            raise word.error(f"there is no method {word.text!r}; {suggest(word.text, METHODS)}")
    return method, tolerance


def changed(node: Node, change: Callable[[Signal], Signal]) -> Node:
    """A tree with each of its signals changed."""
    if isinstance(node, Operation):
        return replace(node, operands=tuple(changed(own, change) for own in node.operands))
    if isinstance(node, Applied):
        return replace(node, operand=changed(node.operand, change))
    return change(node) if isinstance(node, Signal) else node


def has_wildcard(signal: Signal) -> bool:
    """Whether its last pick is `[*]`."""
    for pick in (pick for pick in signal.picks[:-1] if pick.is_every):
        raise pick.word.error("only the last pick can be *; name this one")
    return bool(signal.picks) and signal.picks[-1].is_every


def with_key(expression: Expression, key: str | int) -> Expression:
    """An expression in which each `[*]` picks this key or this index."""

    def pick(signal: Signal) -> Signal:
        if not has_wildcard(signal):
            return signal
        *others, last = signal.picks
        own = Pick(last.word._replace(text=str(key)), key if isinstance(key, int) else None)
        return replace(signal, picks=[*others, own])

    spelling = expression.spelling.replace("[*]", f"[{key}]")
    label = f"{expression.label}.{key}" if expression.is_named else spelling
    return Expression(expression.text, label, spelling, changed(expression.root, pick))
