"""`project`: keep the listed fields, in that order. Envelope and identity columns stay."""

from __future__ import annotations

import pyarrow as pa
from pydantic import Field

from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup


class ProjectOptions(StepOptions):
    """Keep only these fields, in this order. The envelope, levels and any index stay."""

    fields: list[str] = Field(description="The names of the fields to keep.")


class Project(Step):
    """Drops the fields that are not listed, and orders the rest."""

    options_type = ProjectOptions

    def __init__(self, options: ProjectOptions, setup: StepSetup) -> None:
        kept = [column for column in setup.columns if column.role != "field"]
        for i, name in enumerate(options.fields):
            column = setup.at("fields", i).column(name)
            if name in options.fields[:i]:
                setup.at("fields", i).error(f"{name} is listed twice; remove one")
            elif column and column.role == "field":
                kept.append(column)
        self.columns = tuple(kept)
        self._dropped = [column.name for column in setup.columns if column not in kept]

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        return rows.drop_columns(self._dropped)
