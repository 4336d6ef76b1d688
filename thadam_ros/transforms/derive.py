"""`derive`: add columns that are computed from others, by the functions that signals have."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import nullable, with_columns
from thadam_ros.model.columns import (
    TRAILING_COLUMNS,
    Column,
    FieldType,
    check_distinct,
    derived_id,
    schema_of,
)
from thadam_ros.model.options import ColumnName
from thadam_ros.signals.functions import holds_numbers
from thadam_ros.signals.series import BoundSignal, Scope
from thadam_ros.signals.syntax import SignalError, parse_column_signal
from thadam_ros.transforms.assets import AssetOptions, asset_columns, asset_keys
from thadam_ros.transforms.base import Step, StepContext, StepSetup, values_of


class DeriveOptions(AssetOptions):
    """Add f64 columns, each computed from a signal that begins at a column."""

    kind: Literal["derive"]
    fields: dict[ColumnName, str] = Field(
        min_length=1, description="Each new column's name, and its signal."
    )


class Derive(Step):
    """Adds a column for each signal. It is null in the rows that are no sample of that signal."""

    options_type = DeriveOptions

    def __init__(self, options: DeriveOptions, setup: StepSetup) -> None:
        self._by = asset_columns(options, setup)
        added = [Column(derived_id(name), name, FieldType("f64")) for name in options.fields]
        placed = [(column, setup.checks.at("fields", column.name)) for column in added]
        check_distinct(setup.columns, placed)
        self.columns = (*setup.columns, *added)

        schema = schema_of((*setup.columns, *TRAILING_COLUMNS))
        self._signals: dict[str, BoundSignal] = {}
        for name, text in options.fields.items():
            try:
                self._signals[name] = _bind(text, schema)
            except SignalError as error:
                if not setup.checks.excused - {"config"}:
                    setup.at("fields", name).error(str(error))

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        has_state = any(signal.has_state for signal in self._signals.values())
        assets = asset_keys(rows, self._by) if has_state and self._by else None
        added = {}
        for name, signal in self._signals.items():
            inputs = {column: values_of(rows, column) for column in signal.columns}
            kept, members = signal.samples(
                pa.RecordBatch.from_pydict(inputs), assets, Scope(facts=context.facts)
            )
            values = members[""].cast(pa.float64(), safe=False)
            added[name] = (
                values if kept.all() else values.take(nullable(np.cumsum(kept) - 1, ~kept))
            )
        return with_columns(rows, added)

    def save(self) -> bytes:
        return "\n".join(self._signals[name].save() for name in sorted(self._signals)).encode()

    def load(self, state: bytes) -> None:
        for name, saved in zip(sorted(self._signals), state.decode().split("\n"), strict=True):
            self._signals[name].load(saved)


def _bind(text: str, schema: pa.Schema) -> BoundSignal:
    signal = BoundSignal(parse_column_signal(text), schema)
    if list(signal.types) != [""] or not holds_numbers(signal.types[""]):
        message = "this is not one number; name a single column, or end in a function such as @norm"
        raise signal.signal.error(0, message)
    return signal
