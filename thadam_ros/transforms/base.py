"""What every transform is: options, a check of the columns it is given, and a batch function."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import Field
from pydantic_core import to_jsonable_python

from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.columns import (
    TIME_COLUMNS,
    TRAILING_COLUMNS,
    Column,
    Columns,
    FieldType,
    check_distinct,
    derived_id,
    find_column,
)
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import Rejects, TableCounts
from thadam_ros.model.errors import Checks
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.options import Options
from thadam_ros.model.quality import status_names

ENVELOPE = (*TIME_COLUMNS, *TRAILING_COLUMNS)


class StepOptions(Options):
    """The keys that every entry under `transforms` has."""

    file_keys: ClassVar[tuple[str, ...]] = ()
    """The options that name a file which the step reads."""

    kind: str
    dataset: str = Field(
        description="The id of the dataset that this step works on, which may be one that "
        "`auto_datasets` generates."
    )
    sinks: list[str] | None = Field(
        None,
        min_length=1,
        description="The ids of the sinks that this step applies to. The default is all of them.",
    )

    def plain(self) -> dict[str, Any]:
        """Another package's options may have types that JSON lacks, such as sets."""

        def encoded(value: Any) -> Any:
            return sorted(value) if isinstance(value, Set) else to_jsonable_python(value)

        data: dict[str, Any] = json.loads(json.dumps(super().plain(), default=encoded))
        return data

    def files(self) -> list[str]:
        """The files that the step reads, as the pipeline file names them."""
        return [getattr(self, key) for key in self.file_keys]

    def with_files_under(self, folder: Path) -> StepOptions:
        """These options with relative file names taken to be in `folder`."""
        paths = {key: str(folder / getattr(self, key)) for key in self.file_keys}
        return self.model_copy(update=paths)

    def canonical(self) -> dict[str, Any]:
        """Data that is equal for steps that do the same. Files count by content, so not here."""
        left_out = ("sinks", *self.file_keys)
        return {key: value for key, value in self.plain().items() if key not in left_out}


@dataclass(frozen=True)
class StepSetup:
    """What a step is built from. `columns` are those that the earlier steps left."""

    columns: Columns
    checks: Checks
    read_file: Callable[[str], bytes]

    def at(self, *keys: str | int) -> StepSetup:
        """The same setup, reporting its mistakes under these keys."""
        return replace(self, checks=self.checks.at(*keys))

    def error(self, message: str) -> None:
        """Report a mistake in the step's options."""
        self.checks.error(message)

    def column(self, name: str) -> Column | None:
        """The column to read, which may be of the envelope. Its absence is reported."""
        candidates = ENVELOPE if name.startswith("_") else self.columns
        return find_column(candidates, name, self.checks)

    def changeable_column(self, name: str) -> Column | None:
        """The column to change. Those of the envelope are the same in every table."""
        column = self.column(name)
        if column and column.role == "envelope":
            self.error(f"{name} is part of the envelope, which no step can change; remove it")
            return None
        return column

    def with_column(self, name: str, type: str, unit: str | None = None) -> StepSetup:
        """This setup with one more column, of a type such as `f64`. A clash is reported."""
        column = Column(derived_id(name), name, FieldType.parse(type), unit)
        if name.startswith("_"):
            self.error(f"{name} begins as only the envelope's columns do; choose another name")
        check_distinct(self.columns, [(column, self.checks)])
        return replace(self, columns=(*self.columns, column))

    def number(self, name: str, lists: bool = False) -> Column | None:
        """The column called `name`, which must hold numbers."""
        column = self.column(name)
        if column and not (column.type.is_number and (lists or not column.type.depth)):
            wanted = "numbers or lists of numbers" if lists else "single numbers"
            self.error(f"{name} is {column.type}; choose a column of {wanted}")
        return column


def values_of(rows: pa.RecordBatch, name: str) -> pa.Array:
    """A column as its declared type. Between steps, two of the envelope's are more compact."""
    if name == "_quality_status":
        return status_names(to_numpy(rows[name]))
    if name == "_event_id":
        return rows[name].cast(pa.binary())
    return rows[name]


@dataclass
class StepContext:
    """Where a step rejects rows. One that holds rows back counts those that it drops here too."""

    counts: TableCounts
    rejects: list[Rejects] = field(default_factory=list)
    facts: RecordingFacts = NO_FACTS

    def reject(self, rows: pa.RecordBatch, code: str, reason: str) -> None:
        """Send these rows to quarantine. `reason` must not quote their values."""
        self.counts.rows_rejected += len(rows)
        rejects = Rejects(
            position=to_numpy(rows["_position"]),
            log_time=to_numpy(rows["_log_time"]),
            topic=rows["_topic"].cast(pa.string()).to_pylist(),
            code=code,
            reason=reason,
        )
        self.rejects.append(rejects)


class Holds(Enum):
    """What a step keeps back from one batch to pass on with a later one."""

    NOTHING = auto()
    ROWS = auto()
    """Rows as they came. Their messages are kept too, in case they are rejected later."""
    SUMMARIES = auto()
    """Rows of its own making, which no one message stands behind."""


class Step:
    """One transform of a table's rows.

    A step is pure: the same rows in give the same rows out, however they are batched. Its
    constructor reports mistakes to `setup`, and sets `columns` as best it can even then.
    """

    options_type: ClassVar[type[StepOptions]] = StepOptions
    reasons: ClassVar[Mapping[str, str]] = {}
    """Each quality reason that it gives, with the remedy for a table that is full of it."""
    holds = Holds.NOTHING

    def __init__(self, options: Any, setup: StepSetup) -> None:
        self.columns = setup.columns

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
        """The rows to pass on, given the next ones. `rows` is never empty."""
        raise NotImplementedError

    def remedy(self, reason: str) -> str | None:
        """What to do about a table that is full of one of this step's `reasons`."""
        return self.reasons.get(reason)

    def finish(self, context: StepContext) -> pa.RecordBatch | None:
        """Give up any rows held back, because nothing more will come."""
        return None

    def more(self, context: StepContext) -> pa.RecordBatch | None:
        """The next rows that were too many for `apply` or `finish` to return in one batch."""
        return None

    @property
    def has_state(self) -> bool:
        """Whether its rows can depend on earlier ones."""
        return type(self).save is not Step.save

    def held_positions(self) -> Ints:
        """The `_position` of each row held back. Only a step that holds ROWS is asked."""
        raise NotImplementedError

    def check(self, constants: Constants | None) -> None:
        """For `validate`, report a name that neither these nor any row so far has had."""

    def save(self) -> bytes | None:
        """What `load` needs in order to go on from here, or None if a new step would do."""
        return None

    def load(self, state: bytes) -> None:
        """Go on from a state that `save` returned, in this release or an earlier one."""
        raise NotImplementedError

    def undoer(self) -> Callable[[], None]:
        """A function that puts the step back as it is now."""
        state = self.save()
        return (lambda: None) if state is None else partial(self.load, state)

    def memory_estimate(self) -> int:
        """The bytes that it keeps whatever the input."""
        return 0

    def bytes_per_asset(self) -> int:
        """The most bytes that each asset adds, if there can be many."""
        return 0
