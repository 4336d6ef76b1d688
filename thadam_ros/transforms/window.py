"""`window`: aggregate each asset's rows over tumbling or sliding windows."""

from __future__ import annotations

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import Field

from thadam_ros.datasets import event_ids
from thadam_ros.model.arrays import (
    Array,
    Ints,
    concat_rows,
    from_ipc,
    is_null,
    keep_rows,
    owners_of,
    ranks_of,
    timestamps,
    to_ipc,
    to_numpy,
    with_columns,
)
from thadam_ros.model.columns import Column, Columns, FieldType, check_distinct, derived_id
from thadam_ros.model.options import ColumnName, Duration, FieldId, Options, PositiveDuration
from thadam_ros.model.quality import Status, add_finding
from thadam_ros.model.times import LATEST
from thadam_ros.transforms.assets import AssetOptions, asset_columns, asset_keys, plain_values
from thadam_ros.transforms.base import Holds, Step, StepContext, StepSetup
from thadam_ros.transforms.window_clock import JUMPED, PARTIAL, WindowClock, WindowUpdate
from thadam_ros.transforms.window_sums import (
    Accumulator,
    Closings,
    Groups,
    Partials,
    Spans,
    in_pieces,
    select,
)

MAX_OVERLAP = 1000
_ASSET_BYTES = 1000
_PARTIAL_BYTES = 700
_ENTRY_BYTES = 40
"""The memory for an asset, each of its partials and each number in one, with working copies."""
_BOUNDS = tuple(
    Column(derived_id(name), name, FieldType("ts")) for name in ("window_start", "window_end")
)
_RUN = "life"
"""The entry of the partials that holds the number of their `AssetRun`. Saved state has this key."""


class Aggregate(Options):
    """One result column: a function of a field's values in each window."""

    field: str | None = Field(
        None, description="The column to aggregate. With none, `count` counts rows."
    )
    fn: Literal[
        "count", "sum", "min", "max", "mean", "first", "last", "stddev", "range", "delta", "rms"
    ] = Field(
        description="The function. `stddev` is that of a sample, `range` is the greatest less "
        "the least, and `delta` is the last less the first."
    )
    alias: ColumnName | None = Field(
        None, alias="as", description="The result's name. The default is `<field>_<fn>`."
    )
    id: FieldId | None = Field(
        None, description="The result's column id. The default is derived from its name."
    )

    @property
    def name(self) -> str:
        """The result's column. Only the envelope's may begin with an underscore."""
        if self.alias:
            return self.alias
        if self.field:
            return f"{self.field}_{self.fn}".lstrip("_")
        return self.fn


class WindowOptions(AssetOptions):
    """Replace each asset's rows with aggregates over tumbling or sliding windows of time.

    - A window starts at every multiple of `slide` since 1970, and includes its start but not its
      end. Empty windows give no row.
    - The functions skip null and NaN. `count` gives a `u64`, and the rest an `f64`, or null when
      there are too few values. `first` and `last` go by the window's kind of time, and then by
      arrival.
    - A row's event time is its window's start, its quality combines those of its rows, and the rest
      of its envelope is that of its last row. Rows come out in the order of the rows that closed
      them, then by start, and then by asset. One that `enrich` rejects has no `raw` in the
      quarantine.
    - A window closes once the asset's latest time, less `allowed_lateness`, reaches its end, and
      never reopens. A row joins those of its windows that are open, and is counted as `late` if
      there is none. So with an `idle_close` that is shorter than `size`, an asset that returns
      within the same window is late until the next.
    - An asset whose rows have all been late for `size` plus `allowed_lateness` starts afresh, as
      after a clock jump. One wild stamp therefore cannot silence it.
    """

    size: PositiveDuration = Field(description="The length of a window.")
    slide: PositiveDuration | None = Field(
        None,
        description="The time from one window's start to the next one's, which is at least a "
        "thousandth of `size`. The default is `size`.",
    )
    time: Literal["ingest", "event"] = Field(
        "ingest",
        description="`ingest` places rows by log time. `event` places them by event time, and "
        "counts those with none as filtered.",
    )
    allowed_lateness: Duration = Field(
        0,
        description="On event time, how far past a window's end an asset's time must get before "
        "that window closes.",
    )
    idle_close: PositiveDuration | None = Field(
        None,
        description="Close an asset's windows when any row arrives this long after that asset's "
        "last.",
    )
    aggregates: list[Aggregate] = Field(
        min_length=1, description="The columns to compute for each window."
    )


class Window(Step):
    """Turns each asset's rows into one row for each window, given out when the window closes.

    Open windows are partials, each for a run's windows from `window` to `until`, over a pool of
    the rows that they cite.
    """

    options_type = WindowOptions
    reasons = {
        "window_partial": "the recording is short for this window; use a smaller size",
        "clock_jump": "the clock keeps going back; check the source's time",
    }
    holds = Holds.SUMMARIES

    def __init__(self, options: WindowOptions, setup: StepSetup) -> None:
        self._options = options
        self._slide = options.slide or options.size
        self._by = asset_columns(options, setup)
        self._by_fields = [column for column in self._by if column.role != "envelope"]
        self.columns = self._output_columns(setup)
        self._check_durations(setup)

        self._accumulators: dict[str | None, Accumulator] = {}
        fields = dict.fromkeys(aggregate.field for aggregate in options.aggregates)
        for i, field in enumerate(fields):
            functions = [entry.fn for entry in options.aggregates if entry.field == field]
            self._accumulators[field] = Accumulator(f"{i}/", functions)
        self._clock = WindowClock(
            options.size, self._slide, options.allowed_lateness, options.idle_close
        )
        self._open: Partials | None = None
        self._pool: pa.RecordBatch | None = None
        self._closed: deque[Iterator[pa.RecordBatch]] = deque()
        """The rows of closed windows that have yet to be passed on."""

    def _output_columns(self, setup: StepSetup) -> Columns:
        results = []
        added = [(column, setup.checks) for column in _BOUNDS]
        for i, aggregate in enumerate(self._options.aggregates):
            place = setup.at("aggregates", i)
            result = _result_column(aggregate, place)
            results.append(result)
            added.append((result, place.checks))
        check_distinct(self._by_fields, added)
        identity = [column for column in self._by_fields if column.role == "identity"]
        others = [column for column in self._by_fields if column.role != "identity"]
        return (*identity, *_BOUNDS, *others, *results)

    def _check_durations(self, setup: StepSetup) -> None:
        options = self._options
        if self._slide > options.size:
            setup.at("slide").error("a slide longer than the size would skip rows; shorten it")
        elif options.size > MAX_OVERLAP * self._slide:
            setup.at("slide").error(
                f"a row joins at most {MAX_OVERLAP:,} windows; lengthen the slide"
            )
        if options.allowed_lateness and options.time != "event":
            setup.at("allowed_lateness").error("only event time can be late; add time: event")

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
        by_event = self._options.time == "event"
        rows = self._without_extreme_times(
            rows, "_event_time" if by_event else "_log_time", context
        )
        timeless = rows["_event_time"].null_count if by_event else 0
        update = self._clock.advance(
            asset_keys(rows, self._by),
            to_numpy(rows["_log_time"]).tolist(),
            plain_values(rows["_event_time"]) if by_event else None,
        )
        context.counts.filtered += timeless
        context.counts.aggregated += len(update.rows)
        context.counts.late += len(rows) - timeless - len(update.rows)
        with np.errstate(all="ignore"):
            if update.rows:
                taken = rows if len(update.rows) == len(rows) else rows.take(update.rows)
                arrival = self._add_to_pool(taken)
                self._add_to_windows(self._row_partials(taken, update, arrival))
            return self._emit(update, context)

    def finish(self, context: StepContext) -> pa.RecordBatch | None:
        with np.errstate(all="ignore"):
            return self._emit(self._clock.finish(), context)

    def more(self, context: StepContext) -> pa.RecordBatch | None:
        with np.errstate(all="ignore"):
            while self._closed:
                if rows := next(self._closed[0], None):
                    context.counts.window_rows += len(rows)
                    return rows
                self._closed.popleft()
        return None

    def bytes_per_asset(self) -> int:
        if not self._by:
            return 0
        partials = math.ceil((self._options.size + self._options.allowed_lateness) / self._slide)
        entries = sum(accumulator.entry_count for accumulator in self._accumulators.values())
        return _ASSET_BYTES + partials * (_PARTIAL_BYTES + entries * _ENTRY_BYTES)

    def _without_extreme_times(
        self, rows: pa.RecordBatch, name: str, context: StepContext
    ) -> pa.RecordBatch:
        """Reject the rows that join a window whose bounds no timestamp can hold."""
        times = to_numpy(rows[name])
        limit = LATEST - self._options.size - self._options.allowed_lateness
        extreme = (times < -limit) | (times > limit)
        if extreme.any():
            reason = "its window reaches past the years that a timestamp holds"
            context.reject(keep_rows(rows, extreme), "schema.narrowing", reason)
        return keep_rows(rows, ~extreme)

    def _add_to_pool(self, rows: pa.RecordBatch) -> Ints:
        """Keep the columns that a window's row may copy. Returns the rows' indexes in the pool."""
        envelope = [name for name in rows.schema.names if name.startswith("_")]
        carried = envelope + [column.name for column in self._by_fields]
        earlier = [] if self._pool is None else [self._pool]
        self._pool = concat_rows([*earlier, rows.select(carried)])
        return np.arange(len(self._pool) - len(rows), len(self._pool))

    def _row_partials(self, rows: pa.RecordBatch, update: WindowUpdate, arrival: Ints) -> Partials:
        """One partial for each row. It joins the windows from `window` to `until`, inclusive."""
        times = np.array(update.times)
        first_windows = (times - self._options.size) // self._slide + 1
        partials: Partials = {
            _RUN: np.array(update.runs),
            "window": np.maximum(update.floors, first_windows),
            "until": times // self._slide,
            "first_row": arrival,
            "last_row": arrival,
            "worst_row": arrival,
            "status": to_numpy(rows["_quality_status"]).astype(np.int64),
            "flags": to_numpy(rows["_quality_flags"]),
        }
        for field, accumulator in self._accumulators.items():
            column = rows[field or "_log_time"]
            values = _as_floats(column)
            present = ~is_null(column) & ~np.isnan(values)
            partials |= accumulator.start(values, present, times, arrival)
        return partials

    def _add_to_windows(self, partials: Partials) -> None:
        keys = (_RUN, "window", "until")
        new = self._merge(partials, keys)
        if old := self._open:
            # Only a partial that ends no earlier than some new one can share its windows.
            may_join = old["until"] >= new["until"].min()
            recent = select(old, may_join)
            new = self._merge({key: np.concatenate([recent[key], new[key]]) for key in new}, keys)
            new = {key: np.concatenate([old[key][~may_join], new[key]]) for key in new}
        self._open = new

    def _merge(self, partials: Partials, keys: tuple[str, ...]) -> Partials:
        groups = Groups(partials, keys)
        members = groups.partials
        worst = groups.least(-members["status"], members["worst_row"])
        merged = {key: members[key][groups.starts] for key in keys} | {
            "first_row": groups.reduce(np.minimum, members["first_row"]),
            "last_row": groups.reduce(np.maximum, members["last_row"]),
            "worst_row": members["worst_row"][worst],
            "status": members["status"][worst],
            "flags": groups.reduce(np.bitwise_or, members["flags"]),
        }
        for accumulator in self._accumulators.values():
            merged |= accumulator.merge(groups)
        return merged

    def _emit(self, update: WindowUpdate, context: StepContext) -> pa.RecordBatch | None:
        """The first rows of the windows that `update` closes. `more` gives the others."""
        if self._open is not None and self._pool is not None:
            partials = self._open
            if update.closings:
                closings = Closings(*np.array(update.closings, np.int64).T)
                runs = partials[_RUN]
                spans = Spans(np.arange(len(runs)), runs, partials["window"], partials["until"])
                closed, still_open = spans.cut(closings.floors_of(runs))
                pieces = in_pieces(closed, closings)
                self._closed.append(self._rows_of(pieces, partials, self._pool, update.keys))
                partials = select(partials, still_open.partials) | {"window": still_open.firsts}
            self._open, self._pool = _without_uncited_rows(partials, self._pool)
        return self.more(context)

    def _rows_of(
        self,
        pieces: Iterable[tuple[Spans, Closings]],
        partials: Partials,
        pool: pa.RecordBatch,
        keys: dict[int, str],
    ) -> Iterator[pa.RecordBatch]:
        """A row for each window of each piece. `keys` gives the asset of each closing run."""
        numbers, asset_ranks = _asset_ranks(keys)
        for spans, closings in pieces:
            owners = owners_of(spans.lengths)
            pairs = select(partials, spans.partials[owners])
            pairs["window"] = spans.firsts[owners] + ranks_of(spans.lengths)
            windows = self._merge(pairs, (_RUN, "window"))
            runs = windows[_RUN]
            closing_of = closings.first_above(runs, windows["window"])
            ranks = asset_ranks[np.searchsorted(numbers, runs)]
            order = np.lexsort((runs, ranks, windows["window"], closings.rows[closing_of]))
            reasons = closings.reasons[closing_of[order]]
            yield self._window_rows(select(windows, order), pool, reasons)

    def _window_rows(self, closed: Partials, pool: pa.RecordBatch, why: Ints) -> pa.RecordBatch:
        start = closed["window"] * self._slide
        size = self._options.size
        dataset_hash = xxhash.xxh3_64_intdigest(self._options.dataset.encode()) >> 1
        first_ids = event_ids.ids_of(pool["_event_id"])[closed["first_row"]]
        ids = event_ids.derived_ids(first_ids, start, size, dataset_hash)
        columns = {
            "window_start": timestamps(start),
            "window_end": timestamps(start + size),
            "_event_time": timestamps(start),
            "_event_id": event_ids.fixed_binary(ids),
            "_quality_status": pa.array(closed["status"].astype(np.uint8)),
            "_quality_flags": pa.array(closed["flags"]),
            "_quality_reason": pool["_quality_reason"].take(closed["worst_row"]),
        }
        for aggregate in self._options.aggregates:
            accumulator = self._accumulators[aggregate.field]
            columns[aggregate.name] = accumulator.result(closed, aggregate.fn)
        rows = with_columns(pool.take(closed["last_row"]), columns)
        rows = add_finding(rows, why == PARTIAL, Status.uncertain, 0, "window_partial")
        return add_finding(rows, why == JUMPED, Status.uncertain, 0, "clock_jump")

    def undoer(self) -> Callable[[], None]:
        # The partials and the pool are replaced and never changed, so they need no copy.
        clock = self._clock.save()
        partials = self._open
        pool = self._pool

        def undo() -> None:
            self._clock.load(clock)
            self._open = partials
            self._pool = pool

        return undo

    def save(self) -> bytes:
        """A line of JSON, then the partials and the pool as Arrow streams."""
        tables = []
        if self._open is not None and self._pool is not None:
            tables = [to_ipc(pa.RecordBatch.from_pydict(self._open)), to_ipc(self._pool)]
        head = {"clock": self._clock.save(), "sizes": [len(table) for table in tables]}
        return b"".join([json.dumps(head).encode(), b"\n", *tables])

    def load(self, state: bytes) -> None:
        line, _, tables = state.partition(b"\n")
        head = json.loads(line)
        self._clock.load(head["clock"])
        self._open = None
        self._pool = None
        if head["sizes"]:
            partials_size, _ = head["sizes"]
            partials = from_ipc(tables[:partials_size])
            self._open = {name: to_numpy(partials[name]) for name in partials.schema.names}
            # Release 0.1 saved a partial for each single window.
            self._open.setdefault("until", self._open["window"])
            self._pool = from_ipc(tables[partials_size:])


def _as_floats(column: pa.Array) -> Array:
    """A column's numbers. Any other column gives zeros, since it can only be counted."""
    if pa.types.is_primitive(column.type) and not pa.types.is_timestamp(column.type):
        return to_numpy(column).astype(np.float64)
    return np.zeros(len(column))


def _without_uncited_rows(
    partials: Partials, pool: pa.RecordBatch
) -> tuple[Partials, pa.RecordBatch]:
    """The partials renumbered, over a pool of only the rows that they cite."""
    citing = [name for name in partials if name.endswith("_row")]
    is_cited = np.zeros(len(pool), bool)
    for name in citing:
        is_cited[partials[name]] = True
    places = np.cumsum(is_cited) - 1
    renumbered = {name: places[partials[name]] for name in citing}
    return partials | renumbered, _compacted(keep_rows(pool, is_cited))


def _compacted(rows: pa.RecordBatch) -> pa.RecordBatch:
    """`rows` with no dictionary entry that they do not use, so that the pool cannot creep."""
    names = [field.name for field in rows.schema if pa.types.is_dictionary(field.type)]
    encoded = {}
    for name in names:
        used = rows[name].indices.dictionary_encode()
        words = rows[name].dictionary.take(used.dictionary)
        encoded[name] = pa.DictionaryArray.from_arrays(used.indices, words)
    return with_columns(rows, encoded)


def _result_column(aggregate: Aggregate, setup: StepSetup) -> Column:
    is_count = aggregate.fn == "count"
    unit = None
    if aggregate.field is None:
        if not is_count and not setup.checks.excused:
            setup.error(f"{aggregate.fn} needs a field; add one")
    else:
        source = setup.at("field").column(aggregate.field)
        if source and not is_count:
            unit = source.unit
            if source.type != FieldType("bool"):
                setup.at("field").number(aggregate.field)
    kind = FieldType("u64" if is_count else "f64")
    return Column(aggregate.id or derived_id(aggregate.name), aggregate.name, kind, unit)


def _asset_ranks(keys: dict[int, str]) -> tuple[Ints, Ints]:
    """The runs in order, and the rank of each one's asset when assets are ordered by value."""
    numbers = sorted(keys)
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values()), key=_sort_key))}
    return np.array(numbers, np.int64), np.array([ranks[keys[run]] for run in numbers], np.int64)


def _sort_key(asset_key: str) -> list[tuple[Any, ...]]:
    """Orders assets by their values: null first, NaN last."""
    parts: list[tuple[Any, ...]] = []
    for value in json.loads(asset_key):
        if value is None:
            parts.append((0,))
        elif value == value:
            parts.append((1, value))
        else:
            parts.append((2,))
    return parts
