"""Reading a signal from raw messages, whether or not any table has their topic.

The topic gets the dataset that `convert` would generate, less the fields that are not needed. So a
signal means here what it does in `export`.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.bags.split import Wanted
from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import Dataset, DatasetContext
from thadam_ros.datasets.options import MAX_FIELDS, DatasetOptions, FieldOptions
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.generate.datasets import dataset_options
from thadam_ros.generate.proposals import GenerationOptions, proposal_for
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import Ints, group_rows, keep_rows, nanoseconds, to_numpy
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.columns import FIRST_FIELD_ID, TRAILING_COLUMNS, schema_of
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Checks, UsageError
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.topics import matches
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
from thadam_ros.tables.processor import TableProcessor

MATCH_SECONDS = 10.0
"""The publishers of a topic such as /diagnostics take turns, and each must have had one."""


def passing_context(definitions: Definitions, facts: RecordingFacts = NO_FACTS) -> DatasetContext:
    """The context for rows that are looked at and never stored."""
    return DatasetContext(RecordingId("", bytes(16)), "", definitions, lambda _: None, facts)


class RawRows:
    """Decodes one topic. `choose` is given all its columns, and returns those that it needs.

    `saved` is what `save` gave.
    """

    def __init__(
        self,
        topic: str,
        definitions: Definitions,
        choose: Callable[[pa.Schema], Sequence[str]],
        saved: Sequence[Any] = (),
    ) -> None:
        self._topic = topic
        self._context = passing_context(definitions)
        self._choose = choose
        self._samples: dict[Channel, TopicSample] = {}
        self._options: DatasetOptions | None = None
        self._fields = [FieldOptions.model_validate(own) for own in saved]
        self._dataset: Dataset | None = None
        self._unreadable: dict[Channel, str] = {}

    def takes(self, channel: Channel) -> bool:
        """Whether a channel is of its topic."""
        return matches(self._topic, channel.topic)

    def constants(self) -> Constants | None:
        """Those of its rows so far."""
        return self._dataset.constants if self._dataset else None

    def rows(self, batch: MessageBatch) -> Iterator[pa.RecordBatch]:
        """The rows of the topic's messages, in order. Raises UsageError if they cannot be read."""
        own = batch.on(self.takes)
        if not len(own):
            return
        if self._observe(own) or self._dataset is None:
            self._make_dataset()
        assert self._dataset is not None
        usable = own.on(lambda channel: channel not in self._unreadable)
        if len(usable):
            rows, rejects = self._dataset.process(usable, TableCounts())
            if rows:
                yield rows
            elif rejects:
                raise UsageError(f"{self._topic} cannot be read: {rejects[0].reason}")
        for index in own.counts():
            if why := self._unreadable.get(own.channels[index]):
                raise UsageError(f"{self._topic} cannot be read: {why}")

    def save(self) -> list[Any]:
        """The fields of JSON that are in use, since the next messages may leave them out."""
        is_typed = any(sample.message for sample in self._samples.values())
        return [] if is_typed else [field.plain() for field in self._fields]

    def _observe(self, batch: MessageBatch) -> bool:
        """Look at the messages that may bring new columns. Returns whether there were any."""
        definitions = self._context.definitions
        has_looked = False
        for index in batch.counts():
            channel = batch.channels[index]
            if channel not in self._samples:
                self._samples[channel] = TopicSample.of(channel, definitions)
                self._dataset = None
            if not self._samples[channel].is_complete:
                self._samples[channel].observe(batch.keep(batch.channel == index), definitions)
                has_looked = True
        return has_looked

    def _make_dataset(self) -> None:
        """Make one for all the topic's channels, unless it would be the same as before."""
        samples = list(self._samples.values())
        readable = [sample for sample in samples if not sample.problem]
        if not readable:
            raise UsageError(f"{self._topic} cannot be read: {samples[0].problem}")
        options = _options_for([own for own in readable if own.decode == readable[-1].decode])
        if self._dataset and options == self._options:
            return
        self._dataset = None
        offered = options if readable[-1].message else _keeping(self._fields, options)
        needed = self._choose(
            schema_of((*DatasetPlan(offered, Checks()).columns, *TRAILING_COLUMNS))
        )
        self._fields = [field for field in offered.fields if field.name in needed]
        narrowed = options.model_copy(update={"fields": self._fields})
        self._dataset = Dataset(DatasetPlan(narrowed, Checks()), self._context)
        self._options = options
        reasons = ((sample.channel, _why_unreadable(sample, narrowed)) for sample in samples)
        self._unreadable = {channel: why for channel, why in reasons if why}


def describe_type(channel: Channel, definitions: Definitions) -> tuple[pa.Schema, Constants] | None:
    """The columns and the constants that a channel's rows would have, if a definition says."""
    sample = TopicSample.of(channel, definitions)
    if sample.message is None:
        return None
    plan = DatasetPlan(_options_for([sample]), Checks())
    return schema_of((*plan.columns, *TRAILING_COLUMNS)), plan.constants_in(sample.message)


def _options_for(samples: list[TopicSample]) -> DatasetOptions:
    return dataset_options(proposal_for(samples[0].channel.topic, samples, GenerationOptions()))


def _keeping(used: list[FieldOptions], options: DatasetOptions) -> DatasetOptions:
    """Later JSON may add keys, but an odd value must not change the columns that are in use."""

    def clashes(name: str) -> bool:
        pairs = ((f"{name}.", f"{own.name}.") for own in used)
        return any(new.startswith(old) or old.startswith(new) for new, old in pairs)

    fields = [*used, *(field for field in options.fields if not clashes(field.name))][:MAX_FIELDS]
    numbered = [own.model_copy(update={"id": id}) for id, own in enumerate(fields, FIRST_FIELD_ID)]
    return options.model_copy(update={"fields": numbered})


def _why_unreadable(sample: TopicSample, options: DatasetOptions) -> str | None:
    """Why one channel of a topic cannot give these fields, if it cannot."""
    if sample.problem:
        return sample.problem
    if sample.decode != options.decode:
        return "it has both ROS and JSON messages"
    if sample.message:
        own = {field.name for field in _options_for([sample]).fields}
        for field in options.fields:
            if field.name not in own:
                return f"one of its types, {sample.channel.type_name}, has no {field.name}"
    return None


class TableRows:
    """Like `RawRows` for a dataset, which has its steps' columns too."""

    def __init__(
        self, plan: TablePlan, context: DatasetContext, choose: Callable[[pa.Schema], object]
    ) -> None:
        self.takes = plan.takes
        self._processor = TableProcessor(plan, context, TableCounts(), {})
        self.constants = self._processor.facts.constants
        self._choose = cache(partial(choose, schema_of((*plan.columns, *TRAILING_COLUMNS))))

    def rows(self, batch: MessageBatch) -> Iterator[pa.RecordBatch]:
        """The rows that its table would get. Raises UsageError if it lacks the needed columns."""
        self._choose()
        if len(own := batch.on(self.takes)):
            yield from (rows for result in self._processor.process(own) for rows in result.rows)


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

    def mismatch(self) -> str | None:
        """Why it has matched nothing, if its topic has been arriving for a while."""
        since = self._first_rows_at
        return self.unmatched() if since and time.monotonic() - since > MATCH_SECONDS else None

    def _memory(self) -> str:
        return self.reader.bound.save() if self.reader else self._saved

    def save(self) -> str:
        """What its functions remember, and on a second line the names and fields that it learnt."""
        learnt = [self._book.entries, self._rows.save() if isinstance(self._rows, RawRows) else []]
        return self._memory() + f"\n{json.dumps(learnt)}" * any(learnt)
