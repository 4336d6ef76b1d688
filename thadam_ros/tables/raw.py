"""Reading a signal from raw messages, whether or not any table has their topic."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.bags.split import Wanted
from thadam_ros.config.tables import TablePlan
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, group_rows, keep_rows, nanoseconds, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import UsageError
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.signals.arrivals import TermReader
from thadam_ros.signals.calls import Members
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.mixing import are_of_others
from thadam_ros.signals.series import Scope
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.statistics import (
    NAME_COLUMNS,
    VERSION,
    NameBook,
    lacks_names,
    names_source,
    with_names,
)
from thadam_ros.signals.syntax import Node, SignalError
from thadam_ros.signals.terms import first_signal
from thadam_ros.tables.raw_rows import RawRows, TableRows, passing_context

MATCH_SECONDS = 10.0
"""The publishers of a topic such as /diagnostics take turns, and each must have had one."""


class RawSamples(NamedTuple):
    """A signal's next samples, with the log time and the position of each one's message."""

    log_times: Ints
    positions: Ints
    members: Members
    owners: pa.RecordBatch
    """The columns that say which status or transform each sample is of, if the topic has such."""

    @classmethod
    def of(
        cls, bound: BoundExpression, rows: pa.RecordBatch, shape: TableShape, scope: Scope
    ) -> RawSamples:
        """The samples that are in these rows. The node's own statuses must be asked for by name."""
        rows = keep_rows(rows, are_of_others(rows, shape, bound.signal))
        kept, members = bound.samples(rows, scope=scope)
        return cls(
            nanoseconds(rows["_log_time"])[kept],
            to_numpy(rows["_position"])[kept],
            members,
            keep_rows(rows.select(shape.owner), kept) if shape.owner else rows.select([]),
        )

    def by_owner(self) -> Iterator[tuple[str, RawSamples]]:
        """The samples of each status or transform, after its name. Other topics have one, ""."""
        if not self.owners.num_columns:
            yield "", self
            return
        for names, chosen in group_rows(self.owners, self.owners.schema.names):
            rows = np.arange(len(self.log_times))[chosen]
            members = {name: values.take(rows) for name, values in self.members.items()}
            own = RawSamples(self.log_times[rows], self.positions[rows], members, self.owners)
            yield json.dumps(names), own

    def only_values(self) -> pa.Array:
        """The values of a signal that must be one column. Raises UsageError if it is several."""
        if "" not in self.members:
            raise UsageError(f"it is several columns; add one of {', '.join(self.members)}")
        return self.members[""]


class RawSignal:
    """A signal or a term. It is of a topic, unless it begins at the id of one of the `tables`.

    `saved` is what its functions remembered, as `save` gave it.
    """

    def __init__(
        self,
        node: Node,
        definitions: Definitions,
        facts: RecordingFacts,
        saved: str = "[]",
        tables: Sequence[TablePlan] = (),
    ) -> None:
        self.signal = first_signal(node)
        self.reader: TermReader | None = None
        """It has one once its topic's type is known."""
        self._node = node
        self._saved, _, learnt = saved.partition("\n")
        book, fields = json.loads(learnt or "[[], []]")
        self._book = NameBook(book)
        self._shape = TableShape(pa.schema([]))
        self._first_rows_at: float | None = None

        def rows_of(
            source: str, choose: Callable[[pa.Schema], Sequence[str]], fields: Sequence[Any] = ()
        ) -> RawRows | TableRows:
            if plan := next((plan for plan in tables if plan.id == source), None):
                return TableRows(plan, passing_context(definitions, facts), choose)
            return RawRows(source, definitions, choose, fields)

        self._rows = rows_of(self.signal.source.text, self._bind, fields)
        names = names_source(self.signal)
        self._names = rows_of(names, lambda _: NAME_COLUMNS) if names else None
        self.scope = Scope(facts=facts._replace(constants=self._rows.constants))
        self.takes_values: Wanted = self._rows.takes

    def takes(self, channel: Channel) -> bool:
        """Whether it reads a channel."""
        return self.takes_values(channel) or bool(self._names and self._names.takes(channel))

    def _bind(self, schema: pa.Schema) -> Sequence[str]:
        schema = with_names(schema) if self._names and lacks_names(schema) else schema
        bound = BoundExpression(self._node, schema)
        bound.load(self._memory())
        self.reader = TermReader(bound, schema)
        self._shape = TableShape(schema)
        return [*self.reader.columns, *self._shape.owner, VERSION]

    def rows(self, batch: MessageBatch) -> Iterator[pa.RecordBatch]:
        """Its table's rows in the next messages. Raises UsageError if it does not fit them."""
        self._book.forget_the_past()
        for rows in self._names.rows(batch) if self._names else ():
            if set(NAME_COLUMNS) <= set(rows.schema.names):
                self._book.add(nanoseconds(rows["_log_time"]), rows)
        for rows in self._rows.rows(batch):
            self._first_rows_at = self._first_rows_at or time.monotonic()
            needs_names = self._names and lacks_names(rows.schema)
            yield (
                self._book.named(nanoseconds(rows["_log_time"]), rows, False)
                if needs_names
                else rows
            )

    def samples(self, batch: MessageBatch) -> Iterator[RawSamples]:
        """The samples in those rows."""
        for rows in self.rows(batch):
            assert self.reader
            samples = RawSamples.of(self.reader.bound, rows, self._shape, self.scope)
            if len(samples.log_times):
                yield samples

    def unmatched(self) -> str | None:
        """Which of its keys no row has had, if its topic has had a message."""
        try:
            if self.reader:
                self.reader.bound.check_matched()
        except SignalError as error:
            return error.line
        return None

    @property
    def has_had_time(self) -> bool:
        """Whether its topic has been arriving for a while."""
        since = self._first_rows_at
        return since is not None and time.monotonic() - since > MATCH_SECONDS

    def mismatch(self) -> str | None:
        """Why it has matched nothing, if it `has_had_time`."""
        return self.unmatched() if self.has_had_time else None

    def _memory(self) -> str:
        return self.reader.bound.save() if self.reader else self._saved

    def save(self) -> str:
        """What its functions remember, and on a second line the names and fields that it learnt."""
        learnt = [self._book.entries, self._rows.save() if isinstance(self._rows, RawRows) else []]
        return self._memory() + f"\n{json.dumps(learnt)}" * any(learnt)
