"""`rename`: give fields new names, all at once. Their ids stay."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
from pydantic import Field

from thadam_ros.model.columns import check_distinct
from thadam_ros.model.options import ColumnName
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup


class RenameOptions(StepOptions):
    """Give fields new names. Their ids stay the same.

    All names change at once, so two columns can swap.
    """

    fields: dict[str, ColumnName] = Field(
        min_length=1, description="Each old name, and its new one."
    )


class Rename(Step):
    """Renames columns all at once, so two of them can swap names."""

    options_type = RenameOptions

    def __init__(self, options: RenameOptions, setup: StepSetup) -> None:
        names = options.fields
        renamed = []
        for old, new in names.items():
            place = setup.at("fields", old)
            if column := place.changeable_column(old):
                renamed.append((replace(column, name=new), place.checks))
        unchanged = [column for column in setup.columns if column.name not in names]
        check_distinct(unchanged, renamed)
        self._names = names
        self.columns = tuple(replace(c, name=names.get(c.name, c.name)) for c in setup.columns)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        return rows.rename_columns([self._names.get(name, name) for name in rows.schema.names])
