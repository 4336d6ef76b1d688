"""`lookahead`: a step that `test_new_step.py` adds to a copy of the package.

It holds each row until `rows` more have come. It then rejects the row if its field is odd. Rows
that are still held at the end get a quality reason of their own.
"""

from typing import Literal

import numpy as np

from thadam_ros.model.arrays import concat_rows, from_ipc, keep_rows, to_ipc, to_numpy
from thadam_ros.model.quality import Status, add_finding
from thadam_ros.transforms.base import Holds, Step, StepOptions


class LookaheadOptions(StepOptions):
    kind: Literal["lookahead"]
    field: str
    rows: int


class Lookahead(Step):
    options_type = LookaheadOptions
    reasons = {"unconfirmed": "record for longer"}
    holds = Holds.ROWS

    def __init__(self, options, setup):
        super().__init__(options, setup)
        setup.at("field").number(options.field)
        self._options = options
        self._held = None

    def apply(self, rows, context):
        rows = concat_rows([self._held, rows]) if self._held else rows
        cut = max(len(rows) - self._options.rows, 0)
        self._held = rows[cut:]
        return self._judged(rows[:cut], context)

    def finish(self, context):
        if not self._held:
            return None
        rows = self._judged(self._held, context)
        self._held = None
        return add_finding(rows, np.ones(len(rows), bool), Status.uncertain, 0, "unconfirmed")

    def _judged(self, rows, context):
        is_odd = to_numpy(rows[self._options.field]) % 2 == 1
        context.reject(keep_rows(rows, is_odd), "lookahead.odd", "its value is odd")
        return keep_rows(rows, ~is_odd)

    def held_positions(self):
        return to_numpy(self._held["_position"]) if self._held else np.zeros(0, np.int64)

    def save(self):
        return to_ipc(self._held) if self._held else None

    def load(self, state):
        self._held = from_ipc(state)
