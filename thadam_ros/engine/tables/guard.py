"""Applying a step so that a row which makes it raise costs only that row."""

from __future__ import annotations

import pyarrow as pa

from thadam_ros.model.arrays import concat_rows
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import NOT_THE_INPUTS_FAULT
from thadam_ros.transforms.base import Step, StepContext

MAX_FAILED_ROWS = 100
"""If more of one batch's rows than this make a step raise, the step itself is at fault."""
_STEP_COUNTS = ("window_rows", "filtered", "rows_rejected", "aggregated", "late")


def apply_guarded(step: Step, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
    """Like `step.apply`, but rows that make it raise are found by halving, and are rejected."""
    results = []
    waiting = [rows]
    failed_rows = 0
    while waiting:
        part = waiting.pop()
        try:
            results.append(_apply_or_undo(step, part, context))
        except NOT_THE_INPUTS_FAULT:
            raise
        except Exception as error:
            if len(part) > 1:
                middle = len(part) // 2
                waiting += part[middle:], part[:middle]
                continue
            failed_rows += 1
            if failed_rows > MAX_FAILED_ROWS:
                raise
            context.reject(part, "table.step_failed", f"a step raised {type(error).__name__}")
    passed = [result for result in results if result]
    return concat_rows(passed) if passed else None


def _apply_or_undo(step: Step, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
    undo = step.undoer()
    trial = StepContext(TableCounts())
    try:
        result = step.apply(rows, trial)
    except Exception:
        undo()
        raise
    context.rejects += trial.rejects
    for name in _STEP_COUNTS:
        setattr(context.counts, name, getattr(context.counts, name) + getattr(trial.counts, name))
    return result
