"""An expression bound to one table's columns, which is computed within each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import (
    Mask,
    keep_rows,
    map_scalars,
    no_rows,
    scalars,
    spread,
    with_columns,
)
from thadam_ros.model.constants import Constants
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.signals.calls import Members
from thadam_ros.signals.formula import Value, compute
from thadam_ros.signals.series import NO_SCOPE, BoundSignal, Samples, Scope
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import (
    Applied,
    Literal,
    Name,
    Node,
    Signal,
    Word,
    is_condition,
    parts_of,
    signals_in,
    walk,
)
from thadam_ros.signals.terms import first_signal, has_memory

VALUE = "_value"


def value_columns(members: Members) -> Members:
    """Computed values as the columns that `value_signal` reads."""
    return {f"{VALUE}.{name}".removesuffix("."): values for name, values in members.items()}


def with_value(schema: pa.Schema, value: Value) -> pa.Schema:
    """A table's schema with the `value_columns` in it."""
    added = {name: own.type for name, own in value_columns(value.members).items()}
    return pa.schema([*(own for own in schema if own.name not in added), *added.items()])


def value_signal(functions: Sequence[Word], like: Signal) -> Signal:
    """Functions of the `value_columns`, whose samples are those of another signal."""
    path = [Word(VALUE, like.source.at, like.text)]
    return replace(
        like, frames=None, tests=[], path=path, picks=[], functions=list(functions), age=None
    )


class BoundExpression:
    """Making one checks it against the table, and raises SignalError.

    A `[*]` leaves its list whole, and an age gives only its signal's samples. `given` is what the
    `value_columns` hold, if the table has those.
    """

    def __init__(self, node: Node, schema: pa.Schema, given: Value | None = None) -> None:
        self.node = node
        self.signal = first_signal(node)
        angles = given.angles if given else None
        self.signals = {own: BoundSignal(_read(own), schema, angles) for own in signals_in(node)}
        self._schema = schema
        self._applied: dict[Node, BoundSignal] = {}
        self._with_memory = [own for own in walk(node) if has_memory(own)]
        self._fields = {
            name: other
            for own in walk(node)
            for name, other in zip(parts_of(own), reversed(parts_of(own)), strict=True)
            if isinstance(name, (Name, Literal)) and isinstance(other, Signal)
        }
        """What each constant or literal is compared with."""

        bound = self.signals.values()
        self.read = [name for own in bound for name in own.members.values()]
        """The columns that its values come from."""
        self.key_lists = self.signals[self.signal].key_lists
        self.takes_all_joints = any(own.takes_all_joints for own in bound)
        self.has_memory = bool(self._with_memory) or any(own.has_memory for own in bound)
        self.has_state = self.has_memory or any(own.has_state for own in bound)
        shape = TableShape(schema)
        senders = [*shape.owner, *shape.frame, *shape.joints[:1]] if self._with_memory else []
        self.columns = list(dict.fromkeys([*(c for own in bound for c in own.columns), *senders]))
        """The columns that `samples` must be given."""
        fields = [schema.field(name) for name in self.columns if name in schema.names]
        self._no_rows = no_rows(pa.schema(fields))
        _, self.empty = self._value(self._no_rows, None, NO_SCOPE)
        """Its value in no rows, which shows its types and its angles."""
        self.types = {name: values.type for name, values in self.empty.members.items()}
        self.periods = {name: own.turn for name, own in self.empty.angles.items() if own.wraps}
        """A whole turn, for each of its columns that is an angle which wraps."""

    def samples(
        self, rows: pa.RecordBatch, assets: Sequence[str] | None = None, scope: Scope = NO_SCOPE
    ) -> Samples:
        """It in the table's next rows. Each of the `assets` has series of its own."""
        if isinstance(self.node, Signal):
            return self.signals[self.node].samples(rows, assets, scope)
        kept, value = self._value(rows, assets, scope)
        return Samples(kept, _only(value.members, kept))

    def _value(
        self, rows: pa.RecordBatch, assets: Sequence[str] | None, scope: Scope
    ) -> tuple[Mask, Value]:
        """Which rows are samples, and its value in all the rows."""
        found = {signal: own.samples(rows, assets, scope) for signal, own in self.signals.items()}
        sampled = found.values() if is_condition(self.node) else [found[self.signal]]
        value = compute(self.node, len(rows), partial(self._given, rows, assets, scope, found))
        return np.any([own.rows for own in sampled], axis=0), value

    def _given(
        self,
        rows: pa.RecordBatch,
        assets: Sequence[str] | None,
        scope: Scope,
        found: Mapping[Signal, Samples],
        node: Node,
    ) -> Value | None:
        """As a closure it would refer to itself, and keep its rows until a collection."""
        if isinstance(node, Signal):
            members = _in_all_rows(found[node])
            if self.signals[node].is_single:  # So that 0.3 is compared as the field would hold it.
                members = {"": map_scalars(members[""], scalars(members[""]).cast(pa.float32()))}
            return Value(members, self.signals[node].angles)
        if node in self._fields:
            field = self.signals[self._fields[node]]
            is_label = [word.text for word in field.signal.functions] == ["@label"]
            if isinstance(node, Name):
                if is_label:
                    message = "a label is text; put this in quotes, or leave @label out"
                    raise node.word.error(message)
                return Value.always(field.constant(node.word, scope), len(rows))
            if is_label and isinstance(node, Literal) and isinstance(node.value, str):
                field.check_label(node.word, scope)
        if not (isinstance(node, Applied) and has_memory(node)):
            return None
        operand = compute(node.operand, len(rows), partial(self._given, rows, assets, scope, found))
        kept = found[first_signal(node)].rows
        own = None if assets is None else np.array(assets, object)[kept].tolist()
        with_operand = keep_rows(with_columns(rows, value_columns(operand.members)), kept)
        bound = self._bound(node, operand)
        members = bound.samples(with_operand, own, scope).members
        return Value(_in_all_rows(Samples(kept, members)), bound.angles)

    def _bound(self, node: Applied, operand: Value) -> BoundSignal:
        if node not in self._applied:
            signal = value_signal(node.functions, self.signal)
            self._applied[node] = BoundSignal(
                signal, with_value(self._schema, operand), operand.angles
            )
        return self._applied[node]

    def check_against(self, constants: Constants | None) -> None:
        """Raise for a constant that its table's type does not have."""
        self._value(self._no_rows, None, Scope(facts=RecordingFacts(constants=lambda: constants)))

    def check_matched(self) -> None:
        """Once all rows are read, raise for a key or a tested value that none of them had."""
        for own in self.signals.values():
            own.check_matched()

    def save(self) -> str:
        """Its state, as one line of text for `load`."""
        return "\t".join(own.save() for own in (*self.signals.values(), *self._applied.values()))

    def load(self, saved: str) -> None:
        """Go on from what `save` gave."""
        parts = (*self.signals.values(), *self._applied.values())
        for own, text in zip(parts, saved.split("\t"), strict=False):
            own.load(text)


def _read(signal: Signal) -> Signal:
    """The signal that reads the table for a leaf."""
    if signal.age and not (signal.path or signal.functions):
        return replace(signal, path=[Word("translation" if signal.frames else "_log_time", 0)])
    return signal


def _only(members: Members, kept: Mask) -> Members:
    return members if kept.all() else {name: own.filter(kept) for name, own in members.items()}


def _in_all_rows(samples: Samples) -> Members:
    return {name: spread(own, samples.rows) for name, own in samples.members.items()}
