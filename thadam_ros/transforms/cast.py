"""`cast`: widen the types of fields."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import with_columns
from thadam_ros.model.options import Type
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup


class CastOptions(StepOptions):
    """Store fields as wider types.

    An integer widens to a type that holds every value of it, and `f32` to `f64`, in lists too.
    """

    fields: dict[str, Type] = Field(
        min_length=1, description="Each column's name, and its wider type."
    )


class Cast(Step):
    """Widens columns, and refuses any cast that could lose a value."""

    options_type = CastOptions

    def __init__(self, options: CastOptions, setup: StepSetup) -> None:
        types = options.fields
        for name, kind in types.items():
            column = setup.at("fields", name).changeable_column(name)
            if column and not column.type.widens_to(kind):
                setup.at("fields", name).error(
                    f"{kind} cannot hold every {column.type} (schema.narrowing); "
                    "cast to a wider integer, or from f32 to f64"
                )
        self._types = types
        self.columns = tuple(replace(c, type=types.get(c.name, c.type)) for c in setup.columns)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        numeric = {name: kind for name, kind in self._types.items() if kind.is_number}
        widened = {name: rows[name].cast(kind.arrow) for name, kind in numeric.items()}
        return with_columns(rows, widened)
