"""Following a condition through a recording's tables, as the node does through its messages."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thadam_ros.evaluation.tables import Tables
from thadam_ros.join.inputs import Readable, SourceTable, assets_of, levels_of
from thadam_ros.model.times import LATEST
from thadam_ros.signals.arrivals import TermReader, TermRows
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.follower import BRIEF_ABSENCE, Follower, empty_value
from thadam_ros.signals.lasting import Lasting, Turn
from thadam_ros.signals.merge import Judged, check_one_kind
from thadam_ros.signals.spans import (
    Found,
    Spans,
    check_can_hold,
    check_condition_form,
    check_is_condition,
    merged,
)
from thadam_ros.signals.syntax import Expression, Node, Signal
from thadam_ros.signals.terms import first_signal
from thadam_ros.source.periods import Periods
from thadam_ros.source.selection import Span
from thadam_ros.source.source import Source
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.tracks import JITTER


class _Leaf(NamedTuple):
    """A term that is read from a table."""

    table: Readable
    reader: TermReader


def absences_in(source: Source, recording: str) -> list[tuple[Period, Period]]:
    """The periods on both sides of each time in which a node was paused or stopped."""
    info = source.info(recording)
    if info.path or source.is_bag(info):
        return []
    whole = Span(source.spans[recording].timeline, [(-LATEST, LATEST)])
    periods = Periods(info, (), info.folder.accounts(info), whole, 0, is_bag=False).periods
    return [(old, new) for old, new in pairwise(periods) if old.run == new.run]


class Following:
    """Making one checks a condition against the tables, and raises SignalError."""

    def __init__(self, tables: Tables, node: Node) -> None:
        self.unheard: list[Signal] = []
        """Those that had no sample in the recording that was last judged."""
        self._source = tables.source
        self._node = node
        self._leaves: dict[Node, _Leaf] = {}
        for leaf in Follower(node).leaves:
            if not tables.is_silent(signal := first_signal(leaf)):
                table = tables.of(signal, is_causal=True)
                bound = BoundExpression(leaf, table.schema)
                self._leaves[leaf] = _Leaf(
                    table, TermReader(bound, table.schema, levels_of(table.schema))
                )
        readers = {leaf: own.reader for leaf, own in self._leaves.items()}
        check_one_kind({leaf: own.kind for leaf, own in readers.items()})
        self.kinds = [(own.bound.signal, own.kind) for own in readers.values() if own.kind]
        """Each signal that has several series, and what tells those apart."""
        self.empty = empty_value(node, {leaf: own.bound.empty for leaf, own in readers.items()})
        for table, reader in self._leaves.values():
            if isinstance(table, SourceTable):
                self._source.check_columns(table.table, reader.bound.read)

    def judge(self, recording: str) -> Iterator[Judged]:
        """Every moment of a recording, selected or not, in steady time."""
        follower = Follower(self._node)
        feeds = {leaf: self._feed(follower, leaf, recording) for leaf in self._leaves}
        reached = dict.fromkeys(feeds, -LATEST // 2)
        absences = [
            old.end
            for old, new in absences_in(self._source, recording)
            if old.node_run == new.node_run or new.start - old.end > BRIEF_ABSENCE
        ]

        def release(until: int) -> Iterator[Judged]:
            while absences and absences[0] < until:
                yield from follower.release(absences.pop(0) + 1, is_interrupted=True)
            yield from follower.release(until)

        heard = set()
        while reached:
            leaf = min(reached, key=reached.__getitem__)
            if (latest := next(feeds[leaf], None)) is None:
                del reached[leaf]
                continue
            heard.add(leaf)
            reached[leaf] = max(reached[leaf], latest)
            # A table's rows may be a little out of order.
            yield from release(min(*reached.values(), self.end_of(recording)) - JITTER)
        yield from release(self.end_of(recording) + 1)
        follower.check_paired()
        self.unheard = [first_signal(leaf) for leaf in follower.leaves if leaf not in heard]

    def end_of(self, recording: str) -> int:
        """The steady time of its last message."""
        return self._source.spans[recording].timeline.end

    def _feed(self, follower: Follower, leaf: Node, recording: str) -> Iterator[int]:
        table, reader = self._leaves[leaf]
        levels = levels_of(table.schema)
        latched = self._source.info(recording).latched_topics
        for part in table.within(recording).runs(list(dict.fromkeys(reader.columns))):
            rows, scope = part.for_signals(reader.bound.has_memory)
            is_latched = rows["_topic"][0].as_py() in latched
            assets = assets_of(rows, levels) if reader.bound.has_state else None
            yield from follower.add(
                leaf, reader, TermRows(rows, part.steady_times, scope, is_latched, assets)
            )
        reader.check_unmixed()

    def check_matched(self) -> None:
        """Once all is judged, raise for a key or a tested value that no row had."""
        for leaf in self._leaves.values():
            leaf.reader.bound.check_matched()


class Finder(Following):
    """Gives the spans in which a condition is true."""

    def __init__(self, tables: Tables, condition: Expression) -> None:
        check_condition_form(condition)
        super().__init__(tables, condition.root)
        check_is_condition(condition, self.empty.members)
        self._condition = condition
        self.was_known = False
        """Whether it was true or false at any moment of the recording that was last judged."""

    def spans(self, recording: str, hold: int = 0, merge: int | None = None) -> Iterator[Found]:
        """The selected parts of those that last for `hold`, once near ones are merged."""
        if hold and merge is None:
            check_can_hold(self._condition, [own.reader for own in self._leaves.values()])
        found = self._whole_spans(recording)
        stretches = self._source.spans[recording].stretches
        for own in found if merge is None else merged(found, merge):
            long = own.take(own.ends - own.starts >= hold)
            for first, last in stretches:
                inside = long.take(
                    (long.starts <= last) & ((long.ends > first) | (long.starts >= first))
                )
                if len(inside.starts):
                    yield Found(
                        inside.series,
                        np.maximum(inside.starts, first),
                        np.minimum(inside.ends, last),
                    )

    def episodes(self, recording: str, hold: int = 0) -> Iterator[tuple[Turn, Turn]]:
        """How each span of any series begins and ends: at LATEST, if the recording ends first.

        They are whole, whatever is selected.
        """
        check_can_hold(self._condition, [own.reader for own in self._leaves.values()])
        turns = Lasting(hold).add(self._condition, self.judge(recording), self.end_of(recording))
        for begun in turns:
            yield begun, next(turns, Turn(LATEST, False))

    def _whole_spans(self, recording: str) -> Iterator[Found]:
        spans = Spans(self._condition)
        yield from map(spans.add, self.judge(recording))
        yield Found.of(spans.open, self.end_of(recording))
        self.was_known = spans.was_known
