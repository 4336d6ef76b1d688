"""`window`: aggregate each asset's rows over tumbling or sliding windows."""

from __future__ import annotations

import json
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import Field

from thadam_ros.datasets import event_ids
from thadam_ros.model.arrays import (
    Ints,
    concat_rows,
    from_ipc,
    is_null,
    owners_of,
    ranks_of,
    timestamps,
    to_ipc,
    to_numpy,
    with_columns,
)
from thadam_ros.model.columns import Column, FieldType, check_distinct, derived_id
from thadam_ros.model.options import ColumnName, Duration, FieldId, Options, PositiveDuration
from thadam_ros.model.quality import Status, mark
from thadam_ros.transforms.assets import AssetOptions, asset_columns, asset_keys, plain_values
from thadam_ros.transforms.base import Holds, Step, StepContext, StepSetup
from thadam_ros.transforms.window_clock import JUMPED, PARTIAL, Schedule, WindowClock
from thadam_ros.transforms.window_sums import Accumulator, Groups, Partials, select

MAX_OVERLAP = 1000
_EXPANSION = 200_000
"""How many (partial, window) pairs are held at once."""
_BOUNDS = tuple(Column(derived_id(n), n, FieldType("ts")) for n in ("window_start", "window_end"))


class Aggregate(Options):
    field: str | None = Field(None, description="Only count can do without one.")
    fn: Literal[
        "count", "sum", "min", "max", "mean", "first", "last", "stddev", "range", "delta", "rms"
    ]
    alias: ColumnName | None = Field(None, alias="as", description="The default is <field>_<fn>.")
    id: FieldId | None = None

    @property
    def name(self) -> str:
        """The result's column. Only the envelope's may begin with an underscore."""
        return self.alias or "_".join(filter(None, (self.field, self.fn))).lstrip("_")


class WindowOptions(AssetOptions):
    kind: Literal["window"]
    size: PositiveDuration
    slide: PositiveDuration | None = None
    time: Literal["ingest", "event"] = "ingest"
    allowed_lateness: Duration = 0
    idle_close: PositiveDuration | None = None
    aggregates: list[Aggregate] = Field(min_length=1)


class Window(Step):
    """Open windows are partials keyed by life and window, over a pool of the rows they cite."""

    options_type = WindowOptions
    reasons = {
        "window_partial": "the recording is short for this window; use a smaller size",
        "clock_jump": "the clock keeps going back; check the source's time",
    }
    holds = Holds.SUMMARIES

    def __init__(self, options: WindowOptions, setup: StepSetup) -> None:
        self._options, self._slide = options, options.slide or options.size
        self._by = asset_columns(options, setup)
        made = [(c, setup.checks) for c in _BOUNDS]
        for i, aggregate in enumerate(options.aggregates):
            place = setup.at("aggregates", i)
            made.append((_result_column(aggregate, place), place.checks))
        self._own_by = [column for column in self._by if column.role != "envelope"]
        check_distinct(self._own_by, made)
        identity = [column for column in self._by if column.role == "identity"]
        results = [column for column, _ in made[2:]]
        self.columns = (*identity, *_BOUNDS, *self._own_by[len(identity) :], *results)
        self._check(setup)

        fields = dict.fromkeys(aggregate.field for aggregate in options.aggregates)
        self._accumulators = {
            field: Accumulator(f"{i}/", [a.fn for a in options.aggregates if a.field == field])
            for i, field in enumerate(fields)
        }
        self._clock = WindowClock(
            options.size, self._slide, options.allowed_lateness, options.idle_close
        )
        self._open: Partials | None = None
        self._pool: pa.RecordBatch | None = None

    def _check(self, setup: StepSetup) -> None:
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
        timeless = rows["_event_time"].null_count if by_event else 0
        plan = self._clock.advance(
            asset_keys(rows, self._by),
            to_numpy(rows["_log_time"]).tolist(),
            plain_values(rows["_event_time"]) if by_event else None,
        )
        context.counts.filtered += timeless
        context.counts.aggregated += len(plan.rows)
        context.counts.late += len(rows) - timeless - len(plan.rows)
        with np.errstate(all="ignore"):
            if plan.rows:
                self._absorb(rows if len(plan.rows) == len(rows) else rows.take(plan.rows), plan)
            return self._emit(plan, context)

    def finish(self, context: StepContext) -> pa.RecordBatch | None:
        with np.errstate(all="ignore"):
            return self._emit(self._clock.finish(), context)

    def _absorb(self, rows: pa.RecordBatch, plan: Schedule) -> None:
        carried = [n for n in rows.schema.names if n[0] == "_"] + [c.name for c in self._own_by]
        earlier = [] if self._pool is None else [self._pool]
        self._pool = concat_rows([*earlier, rows.select(carried)])
        arrival, times = (
            np.arange(len(self._pool) - len(rows), len(self._pool)),
            np.array(plan.times),
        )
        partials: Partials = {
            "life": np.array(plan.lives),
            "window": np.maximum(plan.floors, (times - self._options.size) // self._slide + 1),
            "until": times // self._slide,
            "first_row": arrival,
            "last_row": arrival,
            "worst_row": arrival,
            "status": to_numpy(rows["_quality_status"]).astype(np.int64),
            "flags": to_numpy(rows["_quality_flags"]),
        }
        for field, accumulator in self._accumulators.items():
            column = rows[field or "_log_time"]
            is_number = pa.types.is_primitive(column.type) and not pa.types.is_timestamp(
                column.type
            )
            values = to_numpy(column).astype(np.float64) if is_number else np.zeros(len(rows))
            partials |= accumulator.start(
                values, ~is_null(column) & ~np.isnan(values), times, arrival
            )

        # Rows that join the same windows are merged first, so overlap costs little.
        cells = self._merge(partials, ("life", "window", "until"))
        widths = cells.pop("until") - cells["window"] + 1
        step = _EXPANSION // int(widths.max())
        for first in range(0, len(widths), step):
            some = widths[first : first + step]
            spread = select(cells, first + owners_of(some))
            spread["window"] = spread["window"] + ranks_of(some)
            if self._open is not None:
                spread = {name: np.concatenate([self._open[name], spread[name]]) for name in spread}
            self._open = self._merge(spread, ("life", "window"))

    def _merge(self, partials: Partials, keys: tuple[str, ...]) -> Partials:
        groups = Groups(partials, keys)
        own = groups.partials
        worst = groups.least(-own["status"], own["worst_row"])
        merged = {key: own[key][groups.starts] for key in keys} | {
            "first_row": groups.reduce(np.minimum, own["first_row"]),
            "last_row": groups.reduce(np.maximum, own["last_row"]),
            "worst_row": own["worst_row"][worst],
            "status": own["status"][worst],
            "flags": groups.reduce(np.bitwise_or, own["flags"]),
        }
        for accumulator in self._accumulators.values():
            merged |= accumulator.merge(groups)
        return merged

    def _emit(self, plan: Schedule, context: StepContext) -> pa.RecordBatch | None:
        if self._open is None or self._pool is None:
            return None
        partials, pool, result = self._open, self._pool, None
        if plan.closings:
            closings = np.array(plan.closings, np.int64)
            cause = _first_closing(partials["life"], partials["window"], closings)
            closed = np.flatnonzero(cause >= 0)
            life, _, row, why = closings[cause[closed]].T
            order = np.lexsort(
                (life, _asset_ranks(life, plan.keys), partials["window"][closed], row)
            )
            if len(closed):
                result = self._rows(select(partials, closed[order]), pool, why[order])
                context.counts.window_rows += len(result)
            partials = select(partials, cause < 0)
        cited = [name for name in partials if name.endswith("_row")]
        kept = np.unique(np.concatenate([partials[name] for name in cited]))
        self._open = partials | {name: np.searchsorted(kept, partials[name]) for name in cited}
        self._pool = _compacted(pool.take(kept))
        return result

    def _rows(self, closed: Partials, pool: pa.RecordBatch, why: Ints) -> pa.RecordBatch:
        start, size = closed["window"] * self._slide, self._options.size
        dataset = xxhash.xxh3_64_intdigest(self._options.dataset.encode()) >> 1
        first_ids = event_ids.ids_of(pool["_event_id"])[closed["first_row"]]
        made = {
            "window_start": timestamps(start),
            "window_end": timestamps(start + size),
            "_event_time": timestamps(start),
            "_event_id": event_ids.fixed_binary(
                event_ids.derived_ids(first_ids, start, size, dataset)
            ),
            "_quality_status": pa.array(closed["status"].astype(np.uint8)),
            "_quality_flags": pa.array(closed["flags"]),
            "_quality_reason": pool["_quality_reason"].take(closed["worst_row"]),
        }
        for aggregate in self._options.aggregates:
            made[aggregate.name] = self._accumulators[aggregate.field].result(closed, aggregate.fn)
        rows = with_columns(pool.take(closed["last_row"]), made)
        rows = mark(rows, why == PARTIAL, Status.uncertain, 0, "window_partial")
        return mark(rows, why == JUMPED, Status.uncertain, 0, "clock_jump")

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
        if head["sizes"]:
            partials = from_ipc(tables[: head["sizes"][0]])
            self._open = {name: to_numpy(partials[name]) for name in partials.schema.names}
            self._pool = from_ipc(tables[head["sizes"][0] :])


def _compacted(rows: pa.RecordBatch) -> pa.RecordBatch:
    """`rows` with no dictionary entry that they do not use, so that the pool cannot creep."""
    names = [field.name for field in rows.schema if pa.types.is_dictionary(field.type)]
    return with_columns(rows, {n: rows[n].dictionary_decode().dictionary_encode() for n in names})


def _result_column(aggregate: Aggregate, setup: StepSetup) -> Column:
    is_count, unit = aggregate.fn == "count", None
    if aggregate.field is None:
        if not is_count and not setup.checks.excused:
            setup.error(f"{aggregate.fn} needs a field; add one")
    elif (source := setup.at("field").column(aggregate.field)) and not is_count:
        unit = source.unit
        if source.type != FieldType("bool"):
            setup.at("field").number(aggregate.field)
    kind = FieldType("u64" if is_count else "f64")
    return Column(aggregate.id or derived_id(aggregate.name), aggregate.name, kind, unit)


def _first_closing(life: Ints, window: Ints, closings: Ints) -> Ints:
    """For each window, the first closing of its life whose floor is above it, or -1."""
    count = len(closings)
    lives = np.concatenate([closings[:, 0], life])
    order = np.lexsort((np.concatenate([closings[:, 1], window]), lives))
    # The sort is stable, so a closing at a window's own number comes before it and is passed.
    places = np.append(np.flatnonzero(order < count), len(order))
    windows = np.flatnonzero(order >= count)
    following = np.append(order, -1)[places[np.searchsorted(places, windows)]]
    cause = np.empty(len(life), np.int64)
    same_life = (following >= 0) & (lives[following] == lives[order[windows]])
    cause[order[windows] - count] = np.where(same_life, following, -1)
    return cause


def _asset_ranks(life: Ints, keys: dict[int, str]) -> Ints:
    """Orders lives by their assets' values: null first, NaN last."""

    def sortable(key: str) -> list[tuple[Any, ...]]:
        return [(0,) if v is None else (2,) if v != v else (1, v) for v in json.loads(key)]

    lives, places = np.unique(life, return_inverse=True)
    own = [keys[number] for number in lives.tolist()]
    ranks = {key: rank for rank, key in enumerate(sorted(set(own), key=sortable))}
    return np.array([ranks[key] for key in own], np.int64)[places]
