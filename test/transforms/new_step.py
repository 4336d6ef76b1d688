"""Steps of another package, which `test_plugins.py` registers.

`lookahead` holds each row until `rows` more have come. It then rejects the row if its field is odd.
Rows that are still held at the end get a quality reason of their own.
"""

import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from thadam_ros.steps import (
    Duration,
    Holds,
    Step,
    StepOptions,
    concat_rows,
    flag,
    from_ipc,
    to_ipc,
    with_columns,
)


class KeepOptions(StepOptions):
    keep: set[int] = set()
    place: Path = Path()
    every: Duration = 0


class Keep(Step):
    options_type = KeepOptions

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self._keep = list(options.keep)

    def apply(self, rows, context):
        return rows.filter(np.isin(rows["v"], self._keep))


class Defaulted(Step):
    class options_type(StepOptions):  # noqa: N801
        kind: Literal["defaulted"] = "defaulted"


class Forgetful(Step):
    def __init__(self, options, setup):
        super().__init__(options, setup.with_column("w", "f64"))

    def apply(self, rows, context):
        return rows


class Tabular(Step):
    def apply(self, rows, context):
        return pa.Table.from_batches([rows])


class Raising(Step):
    def __init__(self, options, setup):
        raise KeyError("oops")


class Counter(Step):
    """It has nothing to save before its first row, and raises after it has counted a 13."""

    column_type = "i64"

    def __init__(self, options, setup):
        super().__init__(options, setup.with_column("n", self.column_type))
        self._count = 0

    def apply(self, rows, context):
        self._count += len(rows)
        assert 13 not in rows["v"].to_pylist()
        return with_columns(rows, {"n": pa.array(range(self._count - len(rows), self._count))})

    def save(self):
        return str(self._count).encode() if self._count else None

    def load(self, state):
        self._count = int(state)


class Halves(Counter):
    def apply(self, rows, context):
        return with_columns(rows, {"n": pa.array([0.5] * len(rows))})


class Silent(Step):
    def apply(self, rows, context):
        pass


class Doubling(Step):
    def apply(self, rows, context):
        return concat_rows([rows, rows])


class Undeclared(Step):
    def apply(self, rows, context):
        return with_columns(rows, {"n": rows["v"]})


class Exiting(Step):
    def apply(self, rows, context):
        sys.exit(0)


class Typo(Step):
    def apply(self, rows, context):
        return rows["vv"]


class Hoarder(Step):
    holds = Holds.ROWS

    def apply(self, rows, context):
        self._positions = rows["_position"].to_pylist()

    def held_positions(self):
        return self._positions


class LookaheadOptions(StepOptions):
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
        return flag(rows, np.ones(len(rows), bool), "unconfirmed")

    def _judged(self, rows, context):
        is_odd = np.asarray(rows[self._options.field]) % 2 == 1
        context.reject(rows.filter(is_odd), "lookahead.odd", "its value is odd")
        return rows.filter(~is_odd)

    def held_positions(self):
        return np.asarray(self._held["_position"]) if self._held else np.zeros(0, np.int64)

    def save(self):
        return to_ipc(self._held) if self._held else None

    def load(self, state):
        self._held = from_ipc(state)
