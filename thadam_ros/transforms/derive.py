"""`derive`: add columns that are computed from others, by expressions."""

from __future__ import annotations

import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import spread, with_columns
from thadam_ros.model.columns import (
    TRAILING_COLUMNS,
    Column,
    FieldType,
    check_distinct,
    derived_id,
    schema_of,
)
from thadam_ros.model.constants import Constants
from thadam_ros.model.options import ColumnName
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.parser import parse_column_expression
from thadam_ros.signals.series import Scope
from thadam_ros.signals.syntax import Signal, SignalError, is_condition
from thadam_ros.transforms.assets import AssetOptions, asset_columns, asset_keys
from thadam_ros.transforms.base import Step, StepContext, StepSetup, values_of


class DeriveOptions(AssetOptions):
    """Add columns, each computed by an expression whose signals begin at columns.

    A condition gives a `bool`, `@label` gives text, and all else an `f64`. A column is null in the
    rows that are not samples of its signals. It computes within each row, so it has no `@age` and
    no `tf[...]`.
    """

    fields: dict[ColumnName, str] = Field(
        min_length=1, description="Each new column's name, and its expression."
    )


class Derive(Step):
    """Adds a column for each expression. It is null in the rows that are no sample of that."""

    options_type = DeriveOptions

    def __init__(self, options: DeriveOptions, setup: StepSetup) -> None:
        self._setup = setup
        self._by = asset_columns(options, setup)
        schema = schema_of((*setup.columns, *TRAILING_COLUMNS))
        self._signals: dict[str, BoundExpression] = {}
        for name, text in options.fields.items():
            try:
                self._signals[name] = _bind(text, schema)
            except SignalError as error:
                if not setup.checks.excused - {"config"}:
                    setup.at("fields", name).error(str(error))

        self._types = {name: _stored_type(self._signals.get(name)) for name in options.fields}
        added = [Column(derived_id(name), name, kind) for name, kind in self._types.items()]
        placed = [(column, setup.checks.at("fields", column.name)) for column in added]
        check_distinct(setup.columns, placed)
        self.columns = (*setup.columns, *added)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        has_state = any(signal.has_state for signal in self._signals.values())
        assets = asset_keys(rows, self._by) if has_state and self._by else None
        added = {}
        for name, signal in self._signals.items():
            inputs = {column: values_of(rows, column) for column in signal.columns}
            kept, members = signal.samples(
                pa.RecordBatch.from_pydict(inputs), assets, Scope(facts=context.facts)
            )
            added[name] = spread(members[""].cast(self._types[name].arrow, safe=False), kept)
        return with_columns(rows, added)

    def check(self, constants: Constants | None) -> None:
        for name, signal in self._signals.items():
            try:
                signal.check_against(constants)
                signal.check_matched()
            except SignalError as error:
                self._setup.at("fields", name).error(str(error))

    def save(self) -> bytes:
        return "\n".join(self._signals[name].save() for name in sorted(self._signals)).encode()

    def load(self, state: bytes) -> None:
        for name, saved in zip(sorted(self._signals), state.decode().split("\n"), strict=True):
            self._signals[name].load(saved)


def _bind(text: str, schema: pa.Schema) -> BoundExpression:
    expression = parse_column_expression(text, schema.names)
    for signal in expression.signals:
        for word in (*filter(None, [signal.age]), *signal.options):
            raise word.error("a step computes within each row, and matches nothing in time")
    bound = BoundExpression(expression.root, schema)
    kind = bound.types.get("")
    if kind is None or not (holds_numbers(kind) or _stored_type(bound).arrow == kind):
        message = "this is not one number; name a single column, or end in a function such as @norm"
        raise expression.error(message)
    return bound


def _stored_type(bound: BoundExpression | None) -> FieldType:
    """A condition is a bool, a label is text, and all else is a float."""
    node = bound.node if bound else None
    if isinstance(node, Signal) and node.functions and node.functions[-1].text == "@label":
        return FieldType("str")
    return FieldType("bool" if node and is_condition(node) else "f64")
