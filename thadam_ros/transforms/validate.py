"""`validate`: flag rows whose numbers are out of range."""

from __future__ import annotations

from typing import Literal

import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import any_leaf, is_null, scalars
from thadam_ros.model.compare import literal, within
from thadam_ros.model.options import Number, Options
from thadam_ros.model.quality import Flag, FlagName, Status, add_finding
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup


class Rule(Options):
    """Inclusive bounds for one field, and how to mark a row that is outside them."""

    field: str = Field(description="A column of numbers, or of lists of numbers.")
    min: Number | None = Field(None, description="The lowest good value.")
    max: Number | None = Field(None, description="The highest good value.")
    flag: FlagName = Field(
        "OUT_OF_RANGE", description="The quality flag that a row outside the bounds gets."
    )
    status: Literal["good", "uncertain", "bad"] = Field(
        "bad", description="The quality status that a row outside the bounds gets."
    )


class ValidateOptions(StepOptions):
    """Flag rows whose numbers are out of range.

    The bounds themselves are inside. NaN breaks a rule, and so does any one element of a list, but
    null does not.
    """

    rules: list[Rule] = Field(min_length=1, description="The bounds to check.")


class Validate(Step):
    """Marks the rows that break a rule, and passes every row on."""

    options_type = ValidateOptions
    reasons = {"out_of_range": "check the rule's bounds and the field's unit"}

    def __init__(self, options: ValidateOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._rules = []
        for i, rule in enumerate(options.rules):
            column = setup.at("rules", i, "field").number(rule.field, lists=True)
            if rule.min is None and rule.max is None and not setup.checks.excused:
                setup.at("rules", i).error("a rule needs a bound; add min, max or both")
            elif rule.min is not None and rule.max is not None and rule.min > rule.max:
                setup.at("rules", i).error(f"min {rule.min} is above max {rule.max}; swap them")
            elif column and column.type.is_number:
                low = None if rule.min is None else literal(rule.min, column.type)
                high = None if rule.max is None else literal(rule.max, column.type)
                self._rules.append((rule, low, high))

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        for rule, low, high in self._rules:
            values = scalars(rows[rule.field])
            outside = ~within(values, low, high) & ~is_null(values)
            hit = any_leaf(rows[rule.field], outside)
            reason = f"out_of_range:{rule.field}"
            rows = add_finding(rows, hit, Status[rule.status], Flag[rule.flag], reason)
        return rows
