"""What every transform is: options, a check of the columns it is given, and a batch function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pydantic import Field

from thadam_ros.model.columns import Column, Columns, find_column
from thadam_ros.model.counts import Rejects, TableCounts
from thadam_ros.model.errors import Checks
from thadam_ros.model.options import Options


class StepOptions(Options):
    dataset: str = Field(description="The id of the dataset that this step works on.")
    sinks: list[str] | None = Field(None, min_length=1, description="Only for these sinks.")

    def canonical(self) -> dict[str, Any]:
        """Data that is equal for steps that do the same."""
        return {key: value for key, value in self.plain().items() if key != "sinks"}


@dataclass(frozen=True)
class StepSetup:
    """What a step is built from: the columns that the earlier steps left."""

    columns: Columns
    checks: Checks
    read_file: Callable[[str], bytes]

    def at(self, *keys: str | int) -> StepSetup:
        return replace(self, checks=self.checks.at(*keys))

    def error(self, message: str) -> None:
        self.checks.error(message)

    def column(self, name: str) -> Column | None:
        return find_column(self.columns, name, self.checks)

    def number(self, name: str, lists: bool = False) -> Column | None:
        """The column called `name`, which must hold numbers."""
        column = self.column(name)
        if column and not (column.type.is_number and (lists or not column.type.depth)):
            wanted = "numbers or lists of numbers" if lists else "single numbers"
            self.error(f"{name} is {column.type}; choose a column of {wanted}")
        return column


@dataclass
class StepContext:
    """Where steps account for the rows that they do not pass on."""

    tally: TableCounts
    rejects: list[Rejects] = field(default_factory=list)


class Step:
    """A step is pure: the same rows in give the same rows out, however they are batched.

    Its constructor reports mistakes to `setup` and sets `columns` as best it can even then.
    """

    file_hash: str | None = None
    """The SHA-256 of the file that it read, if any."""

    def __init__(self, options: Any, setup: StepSetup) -> None:
        self.columns = setup.columns

    def apply(self, rows: pa.RecordBatch, ledger: StepContext) -> pa.RecordBatch | None:
        raise NotImplementedError

    def finish(self, ledger: StepContext) -> pa.RecordBatch | None:
        """Give up any rows held back, because nothing more will come."""
        return None

    def save(self) -> bytes | None:
        return None

    def load(self, state: bytes) -> None:
        raise NotImplementedError

    def memory_estimate(self) -> int:
        """The bytes that it keeps whatever the input."""
        return 0
