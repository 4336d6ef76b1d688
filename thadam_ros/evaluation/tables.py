"""Finding the rows that each signal of some expressions is read from."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import pyarrow as pa

from thadam_ros.join.inputs import Matching, Readable, SourceTable
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import CLOCK_TOPIC, tf_topics
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.series import needs_origin
from thadam_ros.signals.statistics import (
    NAME_COLUMNS,
    VERSION,
    NameBook,
    lacks_names,
    names_source,
    sources_of,
    with_names,
)
from thadam_ros.signals.syntax import Expression, Signal, SignalError
from thadam_ros.source.needs import Beyond, Needed, beyond_of, names_topic
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.store.tables import matching_tables
from thadam_ros.tf.buffer import Buffers, load_buffers
from thadam_ros.tf.lookup import Reach
from thadam_ros.tf.series import TfSeries


@dataclass(frozen=True)
class Settings:
    """How signals are read and matched."""

    matching: Matching = field(default_factory=Matching)
    clock: str | None = None
    namespace: str | None = None
    drop_bad: bool = False
    reach: Reach = field(default_factory=Reach)
    """That of TF lookups which are given no tolerance."""


@dataclass(eq=False)
class NamedValues:
    """The values of pal_statistics, with a column of their names."""

    values: Readable
    names: Readable
    looks_ahead: bool

    @property
    def dataset(self) -> str:
        return self.values.dataset

    @property
    def schema(self) -> pa.Schema:
        return with_names(self.values.schema)

    def within(self, recording: str) -> NamedValues:
        return NamedValues(
            self.values.within(recording), self.names.within(recording), self.looks_ahead
        )

    def runs(self, names: Sequence[str]) -> Iterator[RunRows]:
        book = NameBook()
        recording = None
        for part in self.values.runs([*(name for name in names if name != "names"), VERSION]):
            if part.recording != recording:
                recording = part.recording
                book = NameBook()
                for own in self.names.within(recording).runs(NAME_COLUMNS):
                    book.add(own.steady_times, own.rows)
            yield part._replace(rows=book.named(part.steady_times, part.rows, self.looks_ahead))


class Tables:
    """The tables of a source, or of one of its recordings."""

    def __init__(self, source: Source, settings: Settings, allows_absence: bool = False) -> None:
        """If it `allows_absence`, a topic that the source lacks is a silent one."""
        self._allows_absence = allows_absence
        self.source = source
        self.settings = settings
        self._lookups: dict[object, TfSeries] = {}
        self._posed: set[TfSeries] = set()
        self._known: dict[object, Readable] = {}
        self._whole = self
        self._recording: str | None = None

    def load(
        self,
        expressions: Sequence[Expression],
        least: Beyond = Beyond.NEIGHBOURS,
        of_episodes: bool = False,
    ) -> None:
        """Have the source load what these need, and the `least` that their question does."""
        signals = [signal for own in expressions for signal in own.signals]
        names = [name for signal in signals for name in sources_of(signal)]
        names += tf_topics(self.settings.namespace) if any(own.frames for own in signals) else ()
        names += [CLOCK_TOPIC] if self.settings.clock == "sim" else []
        with_fixes = any(needs_origin(own.root) for own in expressions)
        is_simulated = self.settings.clock == "sim"
        beyond = max(least, beyond_of(expressions, is_simulated))
        needed = Needed.named(names, with_fixes=with_fixes, beyond=beyond, of_episodes=of_episodes)
        if not (with_fixes or any(own.frames for own in signals)):
            # A row's values can decide whether it is a sample, and all samples decide the clock.
            are_all_samples = not any(own.picks or own.tests for own in signals)
            needed = replace(
                needed,
                columns=partial(_columns_read, signals),
                only_selected_values=beyond is Beyond.NOTHING and are_all_samples,
            )
        self.source.load(needed)

    def matched_by(self, matching: Matching) -> Tables:
        """The same tables, for signals that are matched in another way."""
        own = copy.copy(self)
        own.settings = replace(self.settings, matching=matching)
        return own

    def within(self, recording: str) -> Tables:
        """Those of one recording."""
        own = copy.copy(self)
        own._known = {}
        own._recording = recording
        return own

    @property
    def recordings(self) -> list[str]:
        """The names of those that it has."""
        return (
            [self._recording] if self._recording else [own.name for own in self.source.recordings]
        )

    @cached_property
    def _buffers(self) -> Buffers:
        return load_buffers(self.source, self.settings.namespace)

    def of(self, signal: Signal, is_causal: bool = False) -> Readable:
        """The rows that a signal is made from. If it `is_causal`, no row uses a later message."""
        if self._recording:
            whole = self._whole.of(signal, is_causal)
            return self._known.setdefault(whole, whole.within(self._recording))
        try:
            if signal.frames:
                return self._lookup(signal, signal.frames)
            table = self._stored(signal.source.text)
            if (names := names_source(signal)) and lacks_names(table.schema):
                named = NamedValues(table, self._stored(names), not is_causal)
                return self._known.setdefault((table, is_causal), named)
        except UsageError as error:
            raise signal.source.error(str(error)) from None
        return table

    def is_silent(self, signal: Signal) -> bool:
        """Whether its topic is known to have been there, and has no message in any recording."""
        name = signal.source.text
        source = self.source
        infos = (*source.recordings, *source.unconverted)
        is_empty = any(names_topic(name, topic) for info in infos for topic in info.empty_topics)
        is_unread = any(names_topic(name, topic) for info in infos for topic in info.left_out)
        may_be = (is_empty or self._allows_absence) and not (signal.frames or is_unread)
        return may_be and not matching_tables(source.tables, name)

    def _stored(self, name: str) -> Readable:
        table = self.source.table(name)
        return self._known.setdefault(table.name, SourceTable(self.source, table))

    def _lookup(self, signal: Signal, frames: tuple[str, str]) -> TfSeries:
        tolerance = self.settings.matching.with_options(signal).tolerance
        reach = self.settings.reach if tolerance is None else Reach(LATEST, tolerance)
        if (frames, reach) not in self._lookups:
            self._lookups[frames, reach] = TfSeries(self.source, self._buffers, frames, reach)
        if not signal.age:
            self._posed.add(self._lookups[frames, reach])
        return self._lookups[frames, reach]

    def conclude(self, needs_a_pose: bool) -> None:
        """Tell of the TF lookups that have failed since the last time. An age needs no pose."""
        for series in self._lookups.values():
            series.conclude(needs_a_pose and series in self._posed)
            series.forget_outcomes()


def _columns_read(signals: Sequence[Signal], topic: str, schema: pa.Schema) -> list[str]:
    """Those that some signals read of a topic's table. It is all, unless they plainly fit it."""
    own = [signal for signal in signals if names_topic(signal.source.text, topic)]
    try:
        read = [name for signal in own for name in BoundExpression(signal, schema).columns]
    except SignalError:
        read = []
    return read or schema.names
