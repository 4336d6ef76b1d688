"""One recording as the checks read it: its tables, its undecoded topics and its simulated clock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.survey import message_times
from thadam_ros.model.arrays import (
    is_null,
    keep_rows,
    labels,
    nanoseconds,
    split_rows,
    timestamps,
    to_numpy,
    with_columns,
)
from thadam_ros.model.errors import Code
from thadam_ros.model.quality import good_quality, status_names
from thadam_ros.model.topics import CLOCK_TOPIC, is_static_tf, matches
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.validity import Validity
from thadam_ros.source.periods import Periods
from thadam_ros.source.rows import in_time_order, tidied
from thadam_ros.source.source import Source
from thadam_ros.store.footers import DROPS_ROWS_KEY
from thadam_ros.store.reader import Accounts, RecordingInfo
from thadam_ros.store.tables import StoredTable, large_batches
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.simulated import SimulatedClock
from thadam_ros.timing.survey import surveyed_columns

UNREADABLE = (pa.ArrowInvalid, OSError)
STAMP = "_stamp"
"""A column with each stamp as it was sent. `_header_time` moves as its log time does."""
_TIMES = ["_topic", "_position", "_log_time", "_header_time"]
_ALWAYS_HAVE_ELEMENTS = ("child_frame_id", "hardware_id")
"""Tables with these have a row for each transform or status, and a message has at least one."""


@dataclass(frozen=True, eq=False)
class CheckedTable:
    """A table of one recording. With none `stored`, it has the times of an undecoded topic."""

    name: str
    shape: TableShape
    stored: StoredTable | None = None
    why_untimed: str | None = None
    """Why its rows are not one for each message, if they are not."""

    def declared_absent(self, topic: str, names: Collection[str]) -> set[str]:
        """Those of these columns that a topic's first messages say are not measured."""
        validity = Validity(self.shape.schema, names)
        needed = list(dict.fromkeys(["_topic", *names, *validity.columns]))
        for batch in large_batches(self.stored, needed) if self.stored else ():
            if len(rows := keep_rows(batch, to_numpy(pc.equal(batch["_topic"], topic)))):
                return {name for name in names if is_null(validity.measured(rows, name)).all()}
        return set()


class RecordingReader:
    """Gives rows in order, with steady times as their log times."""

    def __init__(
        self, source: Source, info: RecordingInfo, stored: Sequence[StoredTable], grace: int
    ) -> None:
        self.info = info
        self.stored = stored
        self.span = source.span_of(info)
        self.accounts = info.folder.accounts(info)
        self.undecoded = {t for t, why in info.left_out.items() if why.code is Code.LEFT_OUT}
        """The topics that have messages which no table could take."""
        self.bag = source.bag_of(info) if self.undecoded or source.is_bag(info) else None
        """Its bag, if that is at hand and may know more than its tables."""
        self._source = source
        self.periods = Periods(info, stored, self.accounts, self.span, grace, source.is_bag(info))
        self.tables = list(self._tables())

    def _tables(self) -> Iterator[CheckedTable]:
        """Of the sinks that have a dataset, one that has all its rows stands for the others."""
        reasons = {table.name: _why_untimed(table, self.accounts) for table in self.stored}
        reasons |= {name: f"some files of {name} are gone" for name in self.periods.incomplete}
        by_dataset: dict[str, StoredTable] = {}
        for table in sorted(self.stored, key=lambda table: reasons[table.name] is not None):
            by_dataset.setdefault(table.dataset, table)
        for table in by_dataset.values():
            yield CheckedTable(table.name, TableShape(table.schema), table, reasons[table.name])
        if self.bag and self.undecoded:
            yield CheckedTable("the bag", TableShape(pa.schema([])))

    @cached_property
    def clock(self) -> SimulatedClock:
        """That of its simulator. It is false if there is none."""
        ticking = self.span.timeline.clock_topic
        clock = SimulatedClock(is_published=ticking == CLOCK_TOPIC)
        holders = [own for own in self.tables if own.stored and ticking in own.stored.first_topics]
        for table in holders[:1]:
            column = surveyed_columns(table.shape.schema)[-1]
            with suppress(*UNREADABLE):  # Its own checks report that.
                for topic, rows in self._by_topic(table, [*_TIMES, column]):
                    if topic == ticking:
                        clock.add(
                            nanoseconds(rows["_log_time"]),
                            nanoseconds(rows[STAMP if column in _TIMES else column]),
                        )
        return clock

    def rows(
        self, table: CheckedTable, names: Sequence[str]
    ) -> Iterator[tuple[str, Period, pa.RecordBatch]]:
        """These columns and the times of what is selected, by topic and period."""
        for topic, rows in self._by_topic(table, [*_TIMES, *names]):
            # A static transform holds from its arrival, so it counts wherever the selection begins.
            selected = rows if is_static_tf(topic) else self.periods.selected(rows)
            for period, own in self.periods.split(selected) if len(selected) else ():
                yield topic, period, own

    def _by_topic(
        self, table: CheckedTable, names: Sequence[str]
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        names = list(dict.fromkeys(names))
        span = self.span
        read = partial(large_batches, table.stored) if table.stored else self._undecoded_rows
        ordered = in_time_order(read, names, span, lambda: self._source.scratch)
        for batch in tidied(map(self._steadied, filter(len, ordered))):
            yield from ((topic, rows) for (topic,), rows in split_rows(batch, ["_topic"]))

    def _steadied(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Stamps move as their log times do, so latencies stay as they are."""
        rows = with_columns(rows, {STAMP: rows["_header_time"]})
        if self.span.timeline.is_plain:
            return rows
        steady = self.span.steady_times(rows)
        stamps = nanoseconds(rows["_header_time"])
        moved = stamps + self.span.timeline.shifts_of(steady)
        times = {
            "_log_time": timestamps(steady),
            "_header_time": timestamps(moved, is_null(rows["_header_time"])),
        }
        return with_columns(rows, times)

    def _undecoded_rows(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        assert self.bag
        return (rows.select(names) for rows in _rows_of(self.bag, self.undecoded))

    def message_counts(self, with_rows: Mapping[str, int]) -> tuple[Counter[str], bool]:
        """How many messages of each topic are selected, and whether that is known for all.

        `with_rows` has the counts of those that were read.
        """
        is_whole = not self._source.selection.limits_time
        if not (self.bag and self._source.is_bag(self.info)):
            is_whole &= self.accounts.expired_until is None and bool(self.accounts.checkpoints)
            counts = Counter(with_rows)
            for name, count in (
                self.info.folder.matched(self.info.epoch).items() if is_whole else ()
            ):
                topics = [topic for topic in with_rows if matches(name, topic)]
                surplus = count - sum(counts[topic] for topic in topics)
                counts[topics[0] if len(topics) == 1 else name] += max(surplus, 0)
            return +counts, is_whole and self.undecoded <= counts.keys()
        counts = Counter()
        for channel, count in self.bag.contents.counts.items():
            counts[channel.topic] += count
        if is_whole:
            return counts, True
        selected = Counter[str]()
        for rows in _rows_of(self.bag, counts.keys()):
            selected[rows["_topic"][0].as_py()] += int(
                self.span.holds(self.span.steady_times(rows)).sum()
            )
        return +selected, True


def _rows_of(bag: Bag, topics: Collection[str]) -> Iterator[pa.RecordBatch]:
    """What every row has, for the messages of some topics. Each batch is of one topic."""
    with bag:
        for topic, positions, log_times in message_times(bag, topics):
            zeros = np.zeros(len(positions), np.int64)
            yield pa.RecordBatch.from_pydict(
                good_quality(len(zeros))
                | {
                    "_topic": labels([topic], zeros),
                    "_position": positions,
                    "_log_time": timestamps(log_times),
                    "_header_time": timestamps(zeros, zeros == 0),
                    "_quality_status": status_names(zeros),
                }
            )


def _why_untimed(table: StoredTable, accounts: Accounts) -> str | None:
    """Why a table's rows do not show when each message came, if they do not."""
    dropped = f"the steps of {table.dataset} drop or merge rows"
    checkpoint = accounts.checkpoints.get(table.name)
    if checkpoint is None:
        footer = table.open(table.files[0]).metadata.metadata
        return dropped if DROPS_ROWS_KEY.encode() in footer else None
    counts = checkpoint.counts
    if counts.filtered or counts.aggregated or counts.late:
        return dropped
    is_exploded = counts.rows != counts.accepted
    if is_exploded and not any(name in table.schema.names for name in _ALWAYS_HAVE_ELEMENTS):
        return f"{table.dataset} has a row for each element, and so none for an empty message"
    return None
