"""A table's rows as questions read them: run by run, and in the order of their times."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import (
    Ints,
    Mask,
    concat_rows,
    is_null,
    keep_rows,
    nanoseconds,
    offsets_of,
    timestamps,
    with_columns,
)
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.times import EARLIEST
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.series import BoundSignal, Samples, Scope
from thadam_ros.source.selection import Span
from thadam_ros.source.spool import ValueSpool, rows_per_batch
from thadam_ros.timing.runs import count_before_reset
from thadam_ros.timing.timeline import Run
from thadam_ros.timing.tracks import JITTER

TIMING_COLUMNS = ("_recording", "_topic", "_position", "_log_time")

_PLACING = ("_topic", "_position", "_log_time")
_ROW_BY_ROW_SHARE = 0.01


class RunRows(NamedTuple):
    """Some rows of one run of one recording, selected or not."""

    recording: str
    run: Run
    rows: pa.RecordBatch
    steady_times: Ints
    facts: RecordingFacts = NO_FACTS

    def keep(self, mask: Mask) -> RunRows:
        """Those that are marked."""
        return self._replace(rows=keep_rows(self.rows, mask), steady_times=self.steady_times[mask])

    def for_signals(self, has_memory: bool) -> tuple[pa.RecordBatch, Scope]:
        """These rows as a signal takes them. No time passes for it in a leap of the clock."""
        rows = self.rows
        if self.run.leaps.all and has_memory:
            leapt = self.run.log_times(self.steady_times) - self.steady_times
            events = rows["_event_time"]
            steady = timestamps(nanoseconds(events) - leapt, is_null(events))
            rows = with_columns(rows, {"_event_time": steady})
        return rows, Scope(self.recording, self.run.number, self.facts)

    def samples(
        self, bound: BoundSignal | BoundExpression, assets: Sequence[str] | None = None
    ) -> Samples:
        """A signal in these rows."""
        rows, scope = self.for_signals(bound.has_memory)
        return bound.samples(rows, assets, scope)


def by_run(
    recording: str, span: Span, rows: pa.RecordBatch, facts: RecordingFacts
) -> Iterator[RunRows]:
    """One recording's rows, which have the `TIMING_COLUMNS`, divided among their runs."""
    timeline = span.timeline
    whole = RunRows(recording, timeline.runs[0], rows, span.steady_times(rows), facts)
    if len(timeline.runs) == 1:
        yield whole
        return
    numbers = timeline.run_numbers(whole.steady_times)
    for number in np.unique(numbers).tolist():
        yield whole.keep(numbers == number)._replace(run=timeline.runs[number - 1])


def in_time_order(
    read: Callable[[Sequence[str]], Iterable[pa.RecordBatch]],
    names: Sequence[str],
    span: Span,
    scratch: Callable[[], Path],
) -> Iterable[pa.RecordBatch]:
    """What `read` gives of one recording, sorted if a file or its days are out of order.

    The rows wait in a scratch file, and memory grows only with the number of pieces to sort.
    """
    if span.timeline.is_plain and not span.timeline.is_out_of_order:
        return read(names)
    pieces, is_in_order = _pieces(read(_PLACING), span, np.zeros(0, np.int64))
    if is_in_order:
        return read(names)
    pieces, _ = _pieces(read(_PLACING), span, np.sort(pieces[0]))
    return _sorted(read(names), pieces, scratch())


def tidied(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Rows that are nearly in the order of their log times, in just that order.

    Chunks that have changed places fit together again. After a clock is set back a little, sorting
    would mix the old messages with the new, so those are left as they came.
    """
    held: pa.RecordBatch | None = None
    for batch in batches:
        rows = _tidy(batch)
        if held is not None:
            overlaps = nanoseconds(rows["_log_time"])[0] < nanoseconds(held["_log_time"])[-1]
            if overlaps and held.schema == rows.schema:
                both = _tidy(concat_rows([held, rows]))
                held, rows = both.slice(0, len(held)), both.slice(len(held))
            yield held
        held = rows
    yield from () if held is None else [held]


def _tidy(rows: pa.RecordBatch) -> pa.RecordBatch:
    times = nanoseconds(rows["_log_time"])
    if not (falls := np.count_nonzero(times[1:] < times[:-1])):
        return rows
    order = np.argsort(times, kind="stable")
    return rows.take(order) if np.count_nonzero(np.diff(order) < 0) <= 2 * falls else rows


def _pieces(batches: Iterable[pa.RecordBatch], span: Span, fences: Ints) -> tuple[Ints, bool]:
    """Rows whose times flow on without passing one of the `fences`, and whether all are in order.

    There is a row each for the pieces' first times, their first rows and their lengths.
    """
    pieces = [np.zeros((3, 0), np.int64)]
    count = 0
    latest = EARLIEST // 2
    is_in_order = True
    for rows in filter(len, batches):
        times = span.steady_times(rows)
        is_in_order &= count_before_reset(times, latest) == len(times)
        latest = max(latest, int(times.max()))
        passes_fence = np.diff(np.searchsorted(fences, times, "right")) != 0
        firsts = np.append(0, np.flatnonzero(passes_fence | (np.abs(np.diff(times)) > JITTER)) + 1)
        if len(firsts) > _ROW_BY_ROW_SHARE * len(times):
            firsts = np.arange(len(times))
        pieces.append(np.stack([times[firsts], count + firsts, np.diff(firsts, append=len(times))]))
        count += len(times)
    return np.hstack(pieces), is_in_order


def _sorted(
    batches: Iterable[pa.RecordBatch], pieces: Ints, folder: Path
) -> Iterator[pa.RecordBatch]:
    spool = None
    path = folder / uuid.uuid4().hex
    for rows in batches:
        kinds = {own.name: _plain_type(own.type) for own in rows.schema}
        spool = spool or ValueSpool(path, kinds)
        spool.add(dict(zip(rows.schema.names, rows.columns, strict=True)), len(rows))
    assert spool
    spool.close()
    _, firsts, lengths = pieces[:, np.argsort(pieces[0], kind="stable")]
    bounds = offsets_of(lengths)
    size = rows_per_batch([spool])
    for start in range(0, int(bounds[-1]), size):
        places = np.arange(start, min(start + size, bounds[-1]))
        piece = np.searchsorted(bounds, places, "right") - 1
        numbers = pa.array(firsts[piece] + places - bounds[piece])
        yield pa.RecordBatch.from_pydict(spool.fetch(numbers))
    path.unlink()


def _plain_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind
