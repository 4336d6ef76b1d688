"""What each feature is read from: its columns, in one order and with their names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from thadam_ros.evaluation.columns import HOLDS, Column
from thadam_ros.evaluation.computed import column_of
from thadam_ros.evaluation.tables import Tables
from thadam_ros.evaluation.wildcards import wildcard_keys
from thadam_ros.images.pixels import holds_images
from thadam_ros.join.inputs import Matching
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.syntax import Expression, Pick, Signal, Word
from thadam_ros.signals.terms import first_signal, has_wildcard, with_key
from thadam_ros.training.config import TASK, DatasetConfig, Feature


class Element(NamedTuple):
    """One value of a feature. A camera has one, which is the position of its image."""

    name: str
    column: Column
    member: str = ""
    is_joint: bool = False
    """Whether its name is one that its messages give."""

    @property
    def label(self) -> str:
        """What a user would write for it."""
        return ".".join(filter(None, (self.column.label, self.member)))


def expressions_of(config: DatasetConfig) -> list[Expression]:
    """All that a source must be loaded with."""
    features = config.features.values()
    texts = [text for own in features for text in own.signal or [own.topic or ""]]
    return [parse_expression(own) for own in (*texts, config.episodes, config.task.signal) if own]


def elements_of(tables: Tables, config: DatasetConfig) -> dict[str, list[Element]]:
    """Those of each feature, and of the `TASK` if that is a signal. Raises UsageError."""
    named = dict.fromkeys(name for own in config.features.values() for name in own.names or ())
    joints: dict[str | int, int] = {name: place for place, name in enumerate(named)}
    found = {}
    for key, feature in config.features.items():
        try:
            found[key] = _elements(tables, feature, joints)
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
    if config.task.signal:
        expression = parse_expression(config.task.signal)
        column = _column(tables, expression, HOLDS)
        if {name: own.type for name, own in column.empty.members.items()} != {"": pa.string()}:
            raise UsageError(f"the task {expression.label} is not text; name a field that is")
        found[TASK] = [Element(TASK, column)]
    return found


def _elements(tables: Tables, feature: Feature, joints: dict[str | int, int]) -> list[Element]:
    matching = Matching(feature.method, feature.tolerance)
    if feature.topic:
        topic = parse_expression(feature.topic)
        signal = replace(first_signal(topic.root), path=[Word("_position", 0)])
        return [Element("", _column(tables, topic._replace(root=signal), matching))]
    elements = [
        own
        for text in feature.signal or ()
        for own in _of_signal(tables, parse_expression(text), matching, joints)
    ]
    counts = Counter(own.name for own in elements)
    elements = [own._replace(name=own.label) if counts[own.name] > 1 else own for own in elements]
    return _named(elements, feature.names) if feature.names else elements


def _column(tables: Tables, expression: Expression, matching: Matching) -> Column:
    return column_of(tables.matched_by(matching), expression.label, expression.root)


def _of_signal(
    tables: Tables, expression: Expression, matching: Matching, joints: dict[str | int, int]
) -> Iterator[Element]:
    """`joints` has the place of each name so far, so that every feature has them in one order."""
    if not any(map(has_wildcard, expression.signals)):
        column = _column(tables, expression, matching)
        if holds_images(column.table.schema.names) and not column.bound.signal.path:
            raise UsageError(f"this is a camera; write {{ topic: {expression.spelling} }}")
        if not any(pa.types.is_list(own.type) for own in column.empty.members.values()):
            yield from _members(column, None)
            return
        expression = _with_wildcard(expression, column.empty.members)
    keys = wildcard_keys(tables, expression)
    for key in keys:
        joints.setdefault(key, len(joints))
    for key in sorted(keys, key=joints.__getitem__):
        column = _column(tables, with_key(expression, key), matching)
        yield from _members(column, key if isinstance(key, str) else None)


def _with_wildcard(expression: Expression, members: Mapping[str, pa.Array]) -> Expression:
    signal = expression.root
    if not isinstance(signal, Signal) or signal.functions or list(members) != [""]:
        raise expression.error("this has lists; name a field, and end each list in [*]")
    every = replace(signal, picks=[*signal.picks, Pick(Word("*", 0, signal.text), None, True)])
    spelling = f"{expression.spelling}[*]"
    label = expression.label if expression.is_named else spelling
    return Expression(expression.text, label, spelling, every)


def _members(column: Column, joint: str | None) -> Iterator[Element]:
    if column.is_age:
        raise UsageError(f"{column.label} is an age, which has no samples of its own")
    for member, values in column.empty.members.items():
        element = Element("", column, member, is_joint=joint is not None)
        if not holds_numbers(values.type):
            raise UsageError(f"{element.label} is no number; name the fields that are")
        name = ".".join(filter(None, (joint, member))) if joint else element.label
        yield element._replace(name=name)


def _named(elements: Sequence[Element], names: Sequence[str]) -> list[Element]:
    by_name = {own.name: own for own in elements}
    if any(own.is_joint for own in elements):
        for name in (own for own in names if own not in by_name):
            raise UsageError(f"there is no joint {name!r}; {suggest(name, by_name)}")
        return [by_name[name] for name in names]
    if len(names) != len(elements):
        raise UsageError(f"it has {len(elements)} numbers, and {len(names)} names; name each")
    return [own._replace(name=name) for own, name in zip(elements, names, strict=True)]
