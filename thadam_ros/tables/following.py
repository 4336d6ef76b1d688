"""Following an expression of several terms, or a condition, in raw messages as they arrive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from thadam_ros.config.tables import TablePlan
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.arrays import nanoseconds
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.errors import describe_failure
from thadam_ros.model.facts import RecordingFacts
from thadam_ros.model.times import SECOND
from thadam_ros.signals.arrivals import TermRows
from thadam_ros.signals.follower import Follower
from thadam_ros.signals.merge import Judged
from thadam_ros.signals.syntax import Expression, SignalError, is_condition
from thadam_ros.tables.raw import RawSamples, RawSignal
from thadam_ros.timing.leaps import Leaps

LATE_MESSAGES = SECOND // 4
"""Topics are drained in turns, so one's message may follow another's that is this much newer."""


class RawFollower:
    """Its times are log times less the `leaps`, which the caller keeps up.

    A signal may begin at the id of one of the `tables`. `saved` is what `save` gave.
    """

    def __init__(
        self,
        expression: Expression,
        definitions: Definitions,
        facts: RecordingFacts,
        leaps: Leaps,
        saved: Mapping[str, Any] | None = None,
        tables: Sequence[TablePlan] = (),
    ) -> None:
        self.expression = expression
        self.follower = Follower(expression.root, saved)
        self._leaps = leaps
        leaves = self.follower.leaves
        memories = saved["memories"] if saved else ["[]"] * len(leaves)
        self.terms = [
            RawSignal(leaf, definitions, facts, memory, tables)
            for leaf, memory in zip(leaves, memories, strict=True)
        ]
        self.heard: set[RawSignal] = set()
        """The terms that have had a sample."""
        self._failures: dict[RawSignal | None, str] = {}

    def takes(self, channel: Channel) -> bool:
        """Whether it reads a channel."""
        return any(term.takes(channel) for term in self.terms)

    def feed(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        for leaf, term in zip(self.follower.leaves, self.terms, strict=True):
            with self._noting(term):
                for rows in term.rows(batch):
                    assert term.reader
                    own = batch.on(term.takes_values)
                    is_latched = any(own.channels[index].is_latched for index in own.counts())
                    times = self._leaps.steady_times(nanoseconds(rows["_log_time"]))
                    part = TermRows(rows, times, term.scope, is_latched)
                    if list(self.follower.add(leaf, term.reader, part)):
                        self.heard.add(term)
                    self._failures.pop(term, None)
                    term.reader.check_unmixed()

    @contextmanager
    def releasing(self, now: int, is_interrupted: bool = False) -> Iterator[Iterator[Judged]]:
        """The moments up to this time. What goes wrong in using them becomes its `failure`."""

        def results() -> Iterator[Judged]:
            for judged in self.follower.release(now + 1, is_interrupted):
                yield judged
                self._failures.pop(None, None)

        with self._noting(None):
            yield results()

    @contextmanager
    def _noting(self, term: RawSignal | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures[term] = describe_failure(error)

    @property
    def failure(self) -> str | None:
        """Why it cannot be followed at present, if it cannot."""
        return next(iter(self._failures.values()), None)

    def samples(self, results: Iterable[Judged]) -> Iterator[RawSamples]:
        """What the follower has released, as samples. A condition has one at each moment."""
        for judged in results:
            if own := judged.samples(at_every_moment=is_condition(self.expression.root)):
                series = {"series": own.rows["series"]} if own.kind else {}
                owners = pa.RecordBatch.from_pydict(series)
                yield RawSamples(
                    self._leaps.log_times(own["time"]), own["position"], own.members, owners
                )

    def unmatched(self) -> str | None:
        """Which of its keys no row has had."""
        return next(filter(None, (term.unmatched() for term in self.terms)), None)

    def mismatch(self) -> str | None:
        """Why a term has matched nothing, or no series, if its topic has been arriving a while."""
        try:
            if all(term.has_had_time for term in self.terms):
                self.follower.check_paired()
        except SignalError as error:
            return error.line
        return next(filter(None, (term.mismatch() for term in self.terms)), None)

    def save(self) -> dict[str, Any]:
        """Its state, as data that JSON can hold."""
        return self.follower.save() | {"memories": [term.save() for term in self.terms]}
