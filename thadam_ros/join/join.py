"""The join behind `align` and `export`: several series on one time base.

The rows and the samples are sorted by numbers alone: those of each series, of each sample, and its
time. Their values wait in a spool.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.join.clocks import CLOCKS, Pairing, RunClocks, StampReader, choose_clocks
from thadam_ros.join.inputs import JoinInput
from thadam_ros.join.loading import LoadedInput
from thadam_ros.join.matching import match
from thadam_ros.join.neighbours import SampleIndex
from thadam_ros.join.series import GridSpan, Series, SeriesKey
from thadam_ros.join.sorting import in_order
from thadam_ros.model.arrays import Array, Ints, Mask, is_null, nullable, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, Warnings, suggest
from thadam_ros.model.findings import counted
from thadam_ros.model.times import SECOND
from thadam_ros.signals.terms import METHODS
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays, rows_per_batch
from thadam_ros.system.disk import scratch_folder
from thadam_ros.timing.gaps import Expiry
from thadam_ros.timing.grid import Grid, check_grid
from thadam_ros.timing.offsets import NO_STAMP, Axis, Moments, Offsets
from thadam_ros.timing.timeline import Run, places_in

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
    keeps_order: bool = False
    """Whether each series' rows come as they arrived, and not in the order of their times."""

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


class RunSamples(NamedTuple):
    """Each input's samples in one run of a join that has a grid, by their `t` in nanoseconds."""

    run: Run
    axis: Axis
    offsets: Offsets
    """Those of the clock that `t` is on."""
    indexes: list[SampleIndex]

    def elapsed(self, steady: int) -> int:
        """The `t` of a steady time."""
        times = self.offsets.stamps_at(self.run.log_times(np.array([steady])))
        return int(self.axis.elapsed(times)[0])

    def log_time(self, elapsed: int) -> int:
        """The log time of a `t`."""
        time = self.axis.leaps.log_time(elapsed + self.axis.origin)
        return int(self.offsets.log_times_at(np.array([time]))[0])


@contextmanager
def joined(source: Source, inputs: Sequence[JoinInput], options: JoinOptions) -> Iterator[Join]:
    """The inputs matched to the first one's selected samples, or to a grid over their span."""
    base = inputs[0]
    for other in inputs[1:]:
        if extra := [level for level in other.levels if level not in base.levels]:
            raise UsageError(
                f"{other.table.dataset} has a row for each {extra[0]}, and {base.table.dataset} "
                f"does not say which; put {other.table.dataset} first, or give both that level"
            )
    with scratch_folder(source.scratch) as scratch:
        yield Join(scratch, source, inputs, options)


class Join:
    """Making one reads the inputs, chooses the clocks, and puts the samples in order."""

    def __init__(
        self,
        scratch: Path,
        source: Source,
        inputs: Sequence[JoinInput],
        options: JoinOptions,
    ) -> None:
        self._options = options
        self._scratch = scratch
        self._tell = source.tell
        self._grid = None if options.rate is None else Grid(options.rate)
        self._matched = range(0 if self._grid else 1, len(inputs))
        """The inputs that need matching. Without a grid, the first gives the rows."""
        reader = StampReader(source, options.clock, scratch)
        self.inputs = [
            LoadedInput(source, one, reader, scratch / f"input{i}", i not in self._matched)
            for i, one in enumerate(inputs)
        ]
        self._pairings = list(map(self._pairing, sorted(self.inputs[0].series)))
        runs = groupby(self._pairings, lambda own: _run_of(own.leader))
        self._by_run = {run: list(own) for run, own in runs}
        self._clocks = self._choose_clocks()
        self._warn_of_untimed()
        self._rows = self._grid_rows(self._grid) if self._grid else self._own_rows()
        self._indexes = {number: self._index(number) for number in self._matched}

    @property
    def clock_names(self) -> list[str]:
        """The clocks that its rows are on."""
        return sorted({own.name for own in self._clocks.values()})

    def samples_in(self, recording: str, run: int) -> RunSamples | None:
        """For a caller that has times of its own. It is None if the first input has none there."""
        if not (pairings := self._by_run.get((recording, run))):
            return None
        first = self.inputs[0].input
        if pairings[1:]:
            raise UsageError(
                f"{first.table.dataset} has a row for each {first.levels[0]}; choose one of those"
            )
        series, partners = pairings[0]
        clocks = self._clocks[recording, run]
        offsets = series.offsets() if clocks.are_rows_on_stamps else Offsets()
        indexes = [self._indexes[number][own] for number, own in enumerate(partners)]
        return RunSamples(series.run, clocks.axis(clocks.are_rows_on_stamps), offsets, indexes)

    def _pairing(self, key: SeriesKey) -> Pairing:
        asset = dict(zip(self.inputs[0].input.levels, key.asset, strict=True))
        partners = [
            one.series.get(key._replace(asset=tuple(asset[level] for level in one.input.levels)))
            for one in self.inputs
        ]
        return Pairing(self.inputs[0].series[key], partners)

    def _choose_clocks(self) -> dict[tuple[str, int], RunClocks]:
        names = [one.input.table.dataset for one in self.inputs]
        return {
            run: choose_clocks(names, own, self._options.clock, bool(self._grid), self._tell)
            for run, own in self._by_run.items()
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

    def _shares_rows(self, number: int) -> bool:
        """Whether an input is from the table that gives the rows."""
        return not self._grid and self.inputs[number].input.table is self.inputs[0].input.table

    def _own_rows(self) -> Iterator[Block]:
        """The first input's samples. `other` is their `t` on the clock that the rows are not on."""
        has_other_clock = any(len(set(own.are_on_stamps)) > 1 for own in self._clocks.values())
        for code, pairing in enumerate(self._pairings):
            series = pairing.leader
            clocks = self._clocks[_run_of(series)]
            for log_times, samples in series.blocks():
                is_on_stamps = clocks.are_rows_on_stamps
                times = _times(series, is_on_stamps, log_times, samples)
                elapsed = _elapsed(clocks.axis(is_on_stamps), times)
                block = {"time": times, "t": elapsed, "n": samples["number"]}
                if has_other_clock:
                    other = not is_on_stamps
                    block["other"] = _matching_times(
                        series, other, clocks.axis(other), log_times, samples
                    )
                if any(map(self._shares_rows, self._matched)):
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
            offsets = series.offsets() if clocks.are_rows_on_stamps else Offsets()
            ends = GridSpan(series.span, series.run, offsets)
            for log_times, samples in series.blocks():
                ends.add(log_times, _times(series, clocks.are_rows_on_stamps, log_times, samples))
            axis = clocks.axis(clocks.are_rows_on_stamps)
            for first, last in ends.whole if self._options.needs_all_rows else ends.selected:
                for rows in grid.rows_between(first, last, axis.leaps):
                    parts.append((rows, code, axis, ends.selected))
        check_grid(part[0] for part in parts)
        return (
            self._with_keys(
                {"time": times, "t": axis.elapsed(times), "n": times},
                code,
                places_in(selected, times) >= 0,
            )
            for rows, code, axis, selected in parts
            for times in grid.times(rows, _BATCH_ROWS)
        )

    def _with_keys(self, block: Block, code: int, is_selected: Mask) -> Block:
        block |= {"k": np.full(len(is_selected), code, np.int32), "selected": is_selected}
        if self._options.needs_all_rows:
            return block
        return {name: values[is_selected] for name, values in block.items()}

    def _index(self, number: int) -> dict[Series | None, SampleIndex]:
        """That of each series of an input. The one of None is empty."""
        one = self.inputs[number]
        path = self._scratch / f"index{number}"
        path.mkdir()
        indexes: dict[Series | None, SampleIndex] = {None: SampleIndex(path / "none", Expiry())}
        listed = [series for series in one.series.values() if _run_of(series) in self._clocks]

        def blocks() -> Iterator[Block]:
            for code, series in enumerate(listed):
                clocks = self._clocks[_run_of(series)]
                is_on_stamps = clocks.are_on_stamps[number]
                times_of = partial(_matching_times, series, is_on_stamps, clocks.axis(is_on_stamps))
                indexes[series] = SampleIndex(path / str(code), one.expiry(series, times_of))
                for log_times, samples in series.blocks():
                    if self._shares_rows(number):
                        indexes[series].by_row.append(samples["row"], samples["number"])
                    times = times_of(log_times, samples)
                    block = {"k": np.full(len(times), code), "t": times, "n": samples["number"]}
                    yield {name: own[times != NO_STAMP] for name, own in block.items()}

        for code, batch in self._in_order(blocks(), _BATCH_ROWS):
            indexes[listed[code]].by_time.append(to_numpy(batch["t"]), to_numpy(batch["n"]))
        return indexes

    def _in_order(
        self, blocks: Iterator[Block], size: int, keys: Sequence[str] = ("k", "t", "n")
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Sorted, in batches of one `k` each. NO_STAMP becomes null."""
        batches = (
            pa.RecordBatch.from_pydict(
                {key: nullable(own, own == NO_STAMP) for key, own in block.items()}
            )
            for block in blocks
        )
        for batch in in_order(batches, keys, self._scratch / "keys"):
            codes = to_numpy(batch["k"])
            starts = np.union1d(np.flatnonzero(np.diff(codes)) + 1, range(0, len(batch), size))
            for start, end in pairwise([*starts, len(batch)]):
                yield int(codes[start]), batch.slice(start, end - start)

    def batches(self) -> Iterator[JoinedBatch]:
        """The rows, in order of recording, run, asset and time."""
        size = rows_per_batch(one.spool for one in self.inputs)
        keys = ("k", "n") if self._options.keeps_order else ("k", "t", "n")
        for code, batch in self._in_order(self._rows, size, keys):
            yield self._joined(self._pairings[code], batch)
        for one in self.inputs:
            if one.expired:
                is_default = one.input.matching.tolerance is None
                why = "its topic had fallen silent; --tolerance none holds a sample for ever"
                why = why if is_default else "it had no sample within the tolerance"
                log.warning(
                    "%s is null in %s, as %s", one.input.label, counted(one.expired, "row"), why
                )

    def _joined(self, pairing: Pairing, batch: pa.RecordBatch) -> JoinedBatch:
        series, partners = pairing
        clocks = self._clocks[_run_of(series)]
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
                is_alike = clocks.are_on_stamps[number] == clocks.are_rows_on_stamps
                times = to_numpy(batch["t" if is_alike else "other"], NO_STAMP)
                rows = to_numpy(batch["row"]) if self._shares_rows(number) else None
                found, age, is_expired = match(
                    one, self._indexes[number][partner].around(times, rows)
                )
                one.expired += int((is_expired & is_selected).sum())
            else:
                found = one.spool.fetch(batch["n"])
                age = nullable(np.zeros(len(batch)), timeless)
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
