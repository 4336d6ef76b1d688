"""The join behind `align` and `export`: several series on one time base.

DuckDB finds each row's neighbours, and spills to disk when it must. It is given only numbers: of
each series, of each sample, and its time.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.join.clocks import CLOCKS, Pairing, RunClocks, StampReader, choose_clocks
from thadam_ros.join.database import JOIN_MEMORY, database, read_result
from thadam_ros.join.inputs import METHODS, JoinInput
from thadam_ros.join.loading import LoadedInput
from thadam_ros.join.matching import match
from thadam_ros.join.series import SelectedTimes, Series, SeriesKey
from thadam_ros.model.arrays import Array, Ints, Mask, is_null, nullable, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, Warnings, suggest
from thadam_ros.model.findings import counted
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays, rows_per_batch
from thadam_ros.timing.grid import Grid, check_grid
from thadam_ros.timing.offsets import NO_STAMP, Axis, Moments, Offsets
from thadam_ros.timing.timeline import places_in

log = logging.getLogger(__name__)

_BATCH_ROWS = 32_768

Block = dict[str, Array]


class JoinOptions(NamedTuple):
    """What the user has chosen for a whole join, and what its caller needs of it."""

    clock: str | None = None
    rate: float | None = None
    needs_moments: bool = False
    """Whether rows need their `Moments`."""
    needs_all_rows: bool = False
    """Whether the rows that are not selected come too, for a function with a memory."""

    def check(self, method: str) -> None:
        """Raise UsageError for what no source could make right."""
        for what, value, choices in (("method", method, METHODS), ("clock", self.clock, CLOCKS)):
            if value is not None and value not in choices:
                raise UsageError(f"there is no {what} {value!r}; {suggest(value, choices)}")
        if self.rate is not None:
            Grid(self.rate)


class JoinedBatch(NamedTuple):
    """Some rows of a join, all of one series, with each input's values and their age in seconds."""

    series: Series
    time: pa.Array
    elapsed: pa.Array
    """Seconds into the recording."""
    keys: NamedArrays
    """`_recording`, `_run`, and the identity levels of the first input."""
    values: list[NamedArrays]
    ages: list[pa.Array]
    is_selected: Mask
    moments: Moments | None


@contextmanager
def joined(
    source: Source, inputs: Sequence[JoinInput], options: JoinOptions, purpose: str
) -> Iterator[Join]:
    """The inputs matched to the first one's selected samples, or to a grid over their span."""
    base = inputs[0]
    for other in inputs[1:]:
        if extra := [level for level in other.levels if level not in base.levels]:
            raise UsageError(
                f"{other.table.dataset} has a row for each {extra[0]}, and {base.table.dataset} "
                f"does not say which; put {other.table.dataset} first, or give both that level"
            )
    with database(source.scratch, purpose, JOIN_MEMORY) as db:
        yield Join(db, source, inputs, options)


class Join:
    """Making one reads the inputs, chooses the clocks, and finds each row's neighbours."""

    def __init__(
        self, db: Any, source: Source, inputs: Sequence[JoinInput], options: JoinOptions
    ) -> None:
        self._db = db
        self._options = options
        self._scratch = source.scratch
        self._grid = None if options.rate is None else Grid(options.rate)
        self._matched = range(0 if self._grid else 1, len(inputs))
        """The inputs that need matching. Without a grid, the first gives the rows."""
        reader = StampReader(source, options.clock)
        self.inputs = [
            LoadedInput(source, one, reader, source.scratch / f"input{i}", i not in self._matched)
            for i, one in enumerate(inputs)
        ]
        self._pairings = list(map(self._pairing, sorted(self.inputs[0].series)))
        self._clocks = self._choose_clocks()
        self._codes = [{own: code for code, own in enumerate(one.series)} for one in self.inputs]
        self._first_limits: list[dict[int, int]] = [{} for _ in inputs]
        """How far back the first sample of each series of each input reaches."""
        self._warn_of_untimed()

        self._create("base", self._grid_rows(self._grid) if self._grid else self._own_rows())
        self._table = "base"
        for number in self._matched if self._pairings else ():
            self._create(f"t{number}", self._samples(number))
            self._find_neighbours(number)

    @property
    def clock_names(self) -> list[str]:
        """The clocks that its rows are on."""
        return sorted({own.name for own in self._clocks.values()})

    def _pairing(self, key: SeriesKey) -> Pairing:
        asset = dict(zip(self.inputs[0].input.levels, key.asset, strict=True))
        partners = [
            one.series.get(key._replace(asset=tuple(asset[level] for level in one.input.levels)))
            for one in self.inputs
        ]
        return Pairing(self.inputs[0].series[key], partners)

    def _choose_clocks(self) -> dict[tuple[str, int], RunClocks]:
        names = [one.input.table.dataset for one in self.inputs]
        tell = Warnings(level=logging.INFO)
        return {
            run: choose_clocks(names, list(own), self._options.clock, bool(self._grid), tell)
            for run, own in groupby(self._pairings, lambda own: _run_of(own.leader))
        }

    def _warn_of_untimed(self) -> None:
        warn = Warnings()
        asked = self._options.clock
        for number, one in enumerate(self.inputs):
            count = sum(
                series.count_untimed()
                for series in one.series.values()
                if (clocks := self._clocks.get(_run_of(series)))
                and clocks.are_on_stamps[number]
                and (asked or series.offsets())
            )
            what = f"{one.input.table.dataset} has {count:,} sample(s) with no time on this clock"
            if count and asked:
                warn(f"{what}, which are never matched; --clock log has a time for each")
            elif count:
                warn(f"{what}, or a stray one; they are placed by their log times")

    def _own_rows(self) -> Iterator[Block]:
        """The first input's samples, with their time on the clock of each other input."""
        for code, pairing in enumerate(self._pairings):
            series = pairing.leader
            clocks = self._clocks[_run_of(series)]
            for log_times, samples in series.blocks():
                raw = {False: log_times, True: series.stamps(log_times, samples)}
                elapsed = {own: _elapsed(clocks.axis(own), raw[own]) for own in raw}
                own = clocks.are_rows_on_stamps
                block = {"time": raw[own], "t": elapsed[own], "n": samples["number"]}
                block |= {f"m{i}": elapsed[clocks.are_on_stamps[i]] for i in self._matched}
                if self._matched:
                    block["row"] = samples["row"]
                if self._options.needs_moments:
                    block |= {
                        "log": log_times,
                        "stamp": series.stamps(log_times, samples, "header"),
                    }
                yield self._with_keys(block, code, series.is_selected(log_times))

    def _grid_rows(self, grid: Grid) -> Iterator[Block]:
        """Rows within the span of each series of the first input."""
        parts = []
        for code, (series, _) in enumerate(self._pairings):
            clocks = self._clocks[_run_of(series)]
            ends = SelectedTimes(series.span, series.run)
            for log_times, samples in series.blocks():
                ends.add(log_times, _times(series, clocks.are_rows_on_stamps, log_times, samples))
            axis = clocks.axis(clocks.are_rows_on_stamps)
            for first, last in ends.whole if self._options.needs_all_rows else ends.selected:
                for rows in grid.rows_between(first, last, axis.leaps):
                    parts.append((rows, code, axis, ends.selected))
        check_grid(part[0] for part in parts)
        for rows, code, axis, selected in parts:
            for times in grid.times(rows, _BATCH_ROWS):
                elapsed = axis.elapsed(times)
                block = {"time": times, "t": elapsed, "n": times}
                block |= {f"m{i}": elapsed for i in self._matched}
                yield self._with_keys(block, code, places_in(selected, times) >= 0)

    def _with_keys(self, block: Block, code: int, is_selected: Mask) -> Block:
        partners = self._pairings[code].partners
        codes = {"k": code}
        for number in self._matched:
            partner = partners[number]
            codes[f"k{number}"] = self._codes[number][partner.key] if partner else -1
        block |= {name: np.full(len(is_selected), own, np.int32) for name, own in codes.items()}
        block["selected"] = is_selected
        if self._options.needs_all_rows:
            return block
        return {name: values[is_selected] for name, values in block.items()}

    def _samples(self, number: int) -> Iterator[Block]:
        """An input's samples, each with how far it reaches into the silence after it."""
        one = self.inputs[number]
        empty = np.zeros(0, np.int64)
        yield dict.fromkeys(("k", "m", "n", "row", "hold"), empty)
        for code, series in enumerate(one.series.values()):
            if clocks := self._clocks.get(_run_of(series)):
                is_on_stamps = clocks.are_on_stamps[number]
                times_of = partial(_matching_times, series, is_on_stamps, clocks.axis(is_on_stamps))
                expiry = one.expiry(series, times_of)
                self._first_limits[number][code] = expiry.first_limit
                for log_times, samples in series.blocks():
                    times = times_of(log_times, samples)
                    block = {"k": np.full(len(times), code), "m": times}
                    yield block | {
                        "n": samples["number"],
                        "row": samples["row"],
                        "hold": expiry.limits(times),
                    }

    def _create(self, name: str, blocks: Iterator[Block]) -> None:
        """Make a table, by way of a scratch file. NO_STAMP stands for null."""
        batches = (
            pa.RecordBatch.from_pydict(
                {key: nullable(own, own == NO_STAMP) for key, own in block.items()}
            )
            for block in blocks
        )
        first = next(batches, None)
        if first is None:
            self._pairings = []
            return
        path = self._scratch / "keys"
        with pa.ipc.new_stream(str(path), first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
        with pa.OSFile(str(path)) as file:
            self._db.register("incoming", pa.ipc.open_stream(file))
            self._db.execute(f"CREATE TABLE {name} AS FROM incoming")
            self._db.unregister("incoming")

    def _find_neighbours(self, number: int) -> None:
        """Add to the rows the number and the time of an input's samples on each side.

        Of samples with one time, the last is the one before, and the first the one after. But a
        row that is itself a sample of the input has its own value.
        """
        one = self.inputs[number].input
        sides = [("before", "max", ">=")]
        if one.matching.method != "previous":
            sides.append(("after", "min", "<="))
        has_own_rows = not self._grid and one.table is self.inputs[0].input.table
        for side, pick, order in sides:
            is_own = has_own_rows and side == "before"
            self._db.execute(
                f"CREATE TABLE with_{side}{number} AS "
                f"SELECT b.*, {'coalesce(own.n, o.n)' if is_own else 'o.n'} AS {side}{number}, "
                f"b.m{number} - o.m AS {side}{number}_age, o.hold AS {side}{number}_hold "
                f"FROM {self._table} b ASOF LEFT JOIN "
                f"(SELECT k, m, {pick}(n) AS n, min(hold) AS hold "
                f"FROM t{number} WHERE m IS NOT NULL GROUP BY ALL) o "
                f"ON b.k{number} = o.k AND b.m{number} {order} o.m "
                + (f"LEFT JOIN t{number} own ON b.row = own.row" if is_own else "")
            )
            self._db.execute(f"DROP TABLE {self._table}")
            self._table = f"with_{side}{number}"

    def batches(self) -> Iterator[JoinedBatch]:
        """The rows, in order of recording, run, asset and time."""
        size = rows_per_batch(one.spool for one in self.inputs)
        query = f"FROM {self._table} ORDER BY k, t, n"
        for batch in read_result(self._db.sql(query), _BATCH_ROWS) if self._pairings else ():
            changes = np.flatnonzero(np.diff(to_numpy(batch["k"]))) + 1
            for start, end in pairwise(
                [*np.union1d(changes, np.arange(0, len(batch), size)), len(batch)]
            ):
                yield self._joined(batch.slice(start, end - start))
        for one in self.inputs:
            if one.expired:
                is_default = one.input.matching.tolerance is None
                why = "its topic had fallen silent; --tolerance none holds a sample for ever"
                why = why if is_default else "it had no sample within the tolerance"
                log.warning(
                    "%s is null in %s, as %s", one.input.label, counted(one.expired, "row"), why
                )

    def _joined(self, batch: pa.RecordBatch) -> JoinedBatch:
        series, partners = self._pairings[batch["k"][0].as_py()]
        key = series.key
        names = ["_recording", "_run", *self.inputs[0].input.levels]
        values = [key.recording, key.run, *key.asset]
        keys = {name: pa.repeat(own, len(batch)) for name, own in zip(names, values, strict=True)}
        timeless = is_null(batch["t"])
        elapsed = nullable(to_numpy(batch["t"]) / SECOND, timeless)
        is_selected = to_numpy(batch["selected"])
        moments = self._moments(series, batch) if self._options.needs_moments else None
        result = JoinedBatch(
            series, batch["time"].view(TIMESTAMP), elapsed, keys, [], [], is_selected, moments
        )
        for number, (one, partner) in enumerate(zip(self.inputs, partners, strict=True)):
            if number in self._matched:
                code = self._codes[number][partner.key] if partner else -1
                first_limit = self._first_limits[number].get(code, LATEST)
                found, age, is_expired = match(batch, number, one, first_limit)
                one.expired += int((is_expired & is_selected).sum())
            else:
                found, age = one.spool.fetch(batch["n"]), nullable(np.zeros(len(batch)), timeless)
            result.values.append(found)
            result.ages.append(age)
        return result

    def _moments(self, series: Series, batch: pa.RecordBatch) -> Moments:
        if not self._grid:
            stamps = to_numpy(batch["stamp"], NO_STAMP)
            return Moments(to_numpy(batch["log"]), stamps, series.offsets("header"))
        times = to_numpy(batch["time"])
        is_on_stamps = self._clocks[_run_of(series)].are_rows_on_stamps
        offsets = series.offsets() if is_on_stamps else Offsets()
        return Moments(offsets.log_times_at(times), times, offsets)


def _run_of(series: Series) -> tuple[str, int]:
    return series.key.recording, series.key.run


def _times(series: Series, is_on_stamps: bool, log_times: Ints, samples: Array) -> Ints:
    return series.stamps(log_times, samples) if is_on_stamps else log_times


def _elapsed(axis: Axis, times: Ints) -> Ints:
    return np.where(times == NO_STAMP, NO_STAMP, axis.elapsed(times))


def _matching_times(
    series: Series, is_on_stamps: bool, axis: Axis, log_times: Ints, samples: Array
) -> Ints:
    return _elapsed(axis, _times(series, is_on_stamps, log_times, samples))
