"""Running another package's step, so that a mistake in it is named and costs no row unnoticed."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, to_numpy, with_columns
from thadam_ros.model.errors import NOT_THE_INPUTS_FAULT, ThadamError, UsageError
from thadam_ros.transforms.base import ENVELOPE, Holds, Step, StepContext, StepOptions, StepSetup
from thadam_ros.transforms.kinds import BUILT_IN, step_of


class StepRaisedError(ThadamError):
    """It says which step raised what, and where. It quotes no value of a row."""


def new_step(options: StepOptions, setup: StepSetup) -> Step:
    """A step of any kind, with no state yet."""
    return (step_of(options.kind) if options.kind in BUILT_IN else Plugin)(options, setup)


class Plugin(Step):
    """Stands for such a step. What no row can be blamed for raises UsageError."""

    def __init__(self, options: StepOptions, setup: StepSetup) -> None:
        self._name = f"the step {options.kind} of {options.dataset}"
        self._new = partial(step_of(options.kind), options, setup)
        self._step = self._new()
        if not hasattr(self._step, "columns"):
            raise TypeError("its __init__ must call that of Step")
        self.columns = self._step.columns
        self.holds = self._step.holds
        self._required = {own.name for own in (*ENVELOPE, *self.columns)}
        self._known = self._required | {own.name for own in setup.columns}

    @contextmanager
    def _blamed(self, doing: str = "") -> Iterator[None]:
        """With nothing that it is `doing`, a row may be at fault."""
        try:
            yield
        except (*NOT_THE_INPUTS_FAULT, UsageError):
            raise
        except (Exception, SystemExit) as error:
            _, _, own, *_ = [*traceback.extract_tb(error.__traceback__), None]
            where = f" at {Path(own.filename).name}:{own.lineno}" if own else ""
            if doing or isinstance(error, SystemExit):
                raise UsageError(f"{self._name} raised {error!r}{where} {doing}".strip()) from error
            raise StepRaisedError(f"{self._name} raised {type(error).__name__}{where}") from error

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
        with self._blamed():
            result = self._step.apply(rows, context)
        checked = self._checked(result)
        if self.holds is not Holds.NOTHING:
            return checked
        if checked is None:
            raise UsageError(f"{self._name} returned None; to drop all rows, return rows[:0]")
        if checked and _is_in_order(rows) and not _is_in_order(checked):
            raise UsageError(f"{self._name} gave rows out of order")
        return checked

    def finish(self, context: StepContext) -> pa.RecordBatch | None:
        with self._blamed("as it finished"):
            result = self._step.finish(context)
        if self.holds is Holds.ROWS and len(self.held_positions()):
            raise UsageError(f"{self._name} still holds rows after finish")
        return self._checked(result)

    def _checked(self, rows: object) -> pa.RecordBatch | None:
        """Its result, with each column as the type that it has declared."""
        if not (rows is None or isinstance(rows, pa.RecordBatch)):
            raise UsageError(f"{self._name} gave a {type(rows).__name__}, and no RecordBatch")
        if not rows:
            return rows
        names = set(rows.schema.names)
        for name in self._required - names:
            raise UsageError(f"{self._name} gave rows without the column {name}")
        for name in names - self._known:
            raise UsageError(f"{self._name} adds the column {name}; declare it with with_column")
        cast = {}
        for column in self.columns:
            values = rows[column.name]
            if values.type != column.type.arrow and not pa.types.is_dictionary(values.type):
                try:
                    cast[column.name] = values.cast(column.type.arrow)
                except pa.ArrowException:
                    what = f"{column.name} as {values.type}, and has declared {column.type}"
                    raise UsageError(f"{self._name} gave {what}") from None
        return with_columns(rows, cast)

    @property
    def has_state(self) -> bool:
        """It may remember more than it saves."""
        return True

    def remedy(self, reason: str) -> str | None:
        return self._step.remedy(reason)

    def held_positions(self) -> Ints:
        with self._blamed("in held_positions"):
            return np.asarray(self._step.held_positions(), np.int64)

    def save(self) -> bytes | None:
        with self._blamed("as it saved its state"):
            state = self._step.save()
        if not isinstance(state, bytes | None):
            raise UsageError(f"{self._name} saved a {type(state).__name__}, and no bytes")
        return state

    def load(self, state: bytes) -> None:
        with self._blamed("as it loaded its state"):
            self._step.load(state)

    def undoer(self) -> Callable[[], None]:
        state = self.save()
        return self._begin_afresh if state is None else partial(self.load, state)

    def _begin_afresh(self) -> None:
        if self._step.has_state:
            self._step = self._new()


def _is_in_order(rows: pa.RecordBatch) -> bool:
    return bool((np.diff(to_numpy(rows["_position"])) >= 0).all())
