"""One wide table from several datasets, on a common time base.

DuckDB finds each row's neighbours, and spills to disk when it must. It is given only keys, row
numbers and integer times, under names made up here. The fields wait in scratch files.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thadam_ros.analysis.align_clocks import CLOCKS, choose_clocks
from thadam_ros.analysis.align_inputs import AlignInput
from thadam_ros.analysis.interpolation import NamedArrays, interpolate
from thadam_ros.analysis.outputs import check_output
from thadam_ros.analysis.tables import find_table, find_tables
from thadam_ros.model.arrays import Array, Mask, is_null, nullable, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.model.options import parse_duration
from thadam_ros.model.times import SECOND
from thadam_ros.system import disk
from thadam_ros.system.extras import import_extra
from thadam_ros.system.scratch import scratch_folder

log = logging.getLogger(__name__)

METHODS = ("previous", "nearest", "linear")
MAX_GRID_ROWS = 10**9
MEMORY_LIMIT = "1GB"
_BATCH_ROWS = 32_768
_MIN_RATE = 1e-9
_OTHER_FORMATS = (".csv", ".tsv", ".json", ".xlsx")


def align(
    data_dir: str | os.PathLike[str],
    on: str,
    others: str | Sequence[str] = (),
    *,
    clock: str | None = None,
    method: str = "previous",
    tolerance: str | None = None,
    rate: float | None = None,
    drop_bad: bool = False,
    output: str | os.PathLike[str] | None = None,
) -> pa.Table | None:
    """Match `others` to the rows of `on`, or all of them to a grid of `rate` Hz over its span.

    The table is returned, or with `output` written to that Parquet file a little at a time.
    """
    _check_choice("method", method, METHODS)
    if output is not None:
        check_output(Path(output))
    if clock:
        _check_choice("clock", clock, CLOCKS)
    if rate is not None and not _MIN_RATE <= rate <= SECOND:
        raise UsageError(f"a rate of {rate} Hz is not possible; give a positive one")
    if output is not None and Path(output).suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"the output is Parquet; name it {Path(output).with_suffix('.parquet')}")
    try:
        max_age = None if tolerance is None else parse_duration(tolerance)
    except ValueError as error:
        raise UsageError(f"tolerance: {error}") from None
    duckdb = import_extra("duckdb", "duckdb", "align")
    names = [on, others] if isinstance(others, str) else [on, *others]
    inputs = _find_inputs(Path(data_dir), names)
    for source in inputs if rate else inputs[1:]:
        if method == "linear":
            source.check_blendable()
        if source.is_exploded:
            log.warning(
                "%s has several rows for each message, and the last is the one matched",
                source.prefix,
            )
    clocks = choose_clocks([source.table for source in inputs], clock)

    # Beside the output, because the default temporary folder is often held in memory.
    beside = None if output is None else Path(output).absolute().parent
    with scratch_folder(beside) as scratch, _database(duckdb, scratch) as db:
        join = _Join(db, inputs, method, max_age, rate)
        batches = join.run(scratch, clocks, drop_bad)
        if output is None:
            return pa.Table.from_batches(batches, join.schema)
        draft = scratch / "output"
        with pq.ParquetWriter(draft, join.schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch)
        disk.sync(draft)
        os.replace(draft, output)
    return None


@contextmanager
def _database(duckdb: Any, scratch: Path) -> Iterator[Any]:
    """A DuckDB connection, whose errors come out as ours."""
    settings = {
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": str(scratch),
        "preserve_insertion_order": False,
    }
    try:
        with duckdb.connect(str(scratch / "align.db"), config=settings) as db:
            db.execute("SET enable_progress_bar = false")
            yield db
    except (duckdb.Error, RuntimeError, pa.ArrowException) as error:
        # DuckDB reports Ctrl-C as an error of its own.
        if "interrupt" in str(error).lower():
            raise KeyboardInterrupt from None
        first_line = str(error).partition("\n")[0]
        raise ThadamError(f"the join failed: {first_line}") from error


def _check_choice(what: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"there is no {what} {value!r}; {suggest(value, choices)}")


def _find_inputs(data_dir: Path, names: Sequence[str]) -> list[AlignInput]:
    tables = find_tables(data_dir)
    inputs = [AlignInput(find_table(tables, name)) for name in names]
    if len({source.prefix for source in inputs}) < len(inputs):
        raise UsageError("a dataset is named twice; name each one once")
    return inputs


class _Matches(NamedTuple):
    """What one dataset gives to each row of a batch."""

    values: NamedArrays
    age: Array
    """Nanoseconds from the match to the row, so negative for a match that comes after it."""
    usable: Mask
    """Whether there is a match, within the tolerance."""


class _Join:
    """The SQL that finds each row's neighbours, and the rows that are made from them."""

    def __init__(
        self,
        db: Any,
        inputs: list[AlignInput],
        method: str,
        max_age: int | None,
        rate: float | None,
    ) -> None:
        base = inputs[0]
        self._db = db
        self._inputs = inputs
        self._base = base
        self._method = method
        self._max_age = max_age
        self._rate = rate
        for other in inputs[1:]:
            if extra := [level for level in other.levels if level not in base.levels]:
                raise UsageError(
                    f"{other.prefix} has a row for each {extra[0]}, and {base.prefix} does not say "
                    f"which; align on {other.prefix}, or give both that identity level"
                )
        fields = [("time", TIMESTAMP)]
        fields += [(name, pa.string()) for name in ("_recording", *base.levels)]
        for source in inputs:
            fields += [source.output_field(field) for field in source.fields]
            fields.append((f"{source.prefix}._age", pa.float64()))
        self.schema = pa.schema(fields)

    def run(
        self, scratch: Path, clocks: Mapping[str, str], drop_bad: bool
    ) -> Iterator[pa.RecordBatch]:
        """Join the inputs, and give the aligned rows in order of key and time."""
        keys = [f"k{i}" for i in range(len(self._base.levels) + 1)]
        for number, source in enumerate(self._inputs):
            incoming = source.spool(scratch / str(number), clocks, self._base.levels, drop_bad)
            self._db.register("incoming", incoming)
            self._db.execute(f"CREATE TABLE t{number} AS FROM incoming")
            self._db.unregister("incoming")
        if self._rate is None:
            self._db.execute("CREATE TABLE base AS SELECT *, n AS before0, t AS before0_t FROM t0")
        else:
            self._make_grid(", ".join(keys), round(SECOND / self._rate))

        for number, source in enumerate(self._inputs):
            if not self._gives_the_rows(number):
                self._find_neighbours(number, source.keys(self._base.levels))
        result = self._db.sql(f"FROM base ORDER BY {', '.join(keys)}, t, n")
        read = getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader
        return (self._output_rows(batch, keys) for batch in read(_BATCH_ROWS))

    def _gives_the_rows(self, number: int) -> bool:
        """Whether the output has this input's own rows, which then need no matching."""
        return number == 0 and self._rate is None

    def _make_grid(self, keys: str, step: int) -> None:
        """Make rows at whole multiples of the step, within each recording and asset's span."""
        self._db.execute(
            f"CREATE TABLE spans AS SELECT {keys}, "
            f"min(t) + ({step} - min(t) % {step}) % {step} AS origin, "
            f"(max(t) - origin) // {step} + 1 AS size "
            f"FROM t0 WHERE t IS NOT NULL GROUP BY {keys} HAVING max(t) >= origin"
        )
        total, longest = self._db.execute("SELECT sum(size), max(size) FROM spans").fetchone()
        if (total or 0) > MAX_GRID_ROWS:
            raise UsageError(
                f"that rate gives {total:,} rows, and the limit is {MAX_GRID_ROWS:,}; lower it, "
                "or if a stamp is wild use --clock log"
            )
        self._db.execute(
            f"CREATE TABLE base AS SELECT {keys}, origin + i * {step} AS t, i AS n "
            f"FROM spans JOIN range({longest or 0}) steps(i) ON i < size"
        )

    def _find_neighbours(self, number: int, keys: list[str]) -> None:
        """Add to `base` the number and time of an input's rows on either side of each row.

        Of rows with one time, the last is the one before, and the first the one after.
        """
        same = " AND ".join(f"b.{key} = o.{key}" for key in keys)
        sides = [("before", "max", ">=")]
        if self._method != "previous":
            sides.append(("after", "min", "<="))
        for side, pick, order in sides:
            self._db.execute(
                "CREATE OR REPLACE TABLE base AS "
                f"SELECT b.*, o.n AS {side}{number}, o.t AS {side}{number}_t "
                "FROM base b ASOF LEFT JOIN "
                f"(SELECT {', '.join(keys)}, t, {pick}(n) AS n "
                f"FROM t{number} WHERE t IS NOT NULL GROUP BY ALL) o "
                f"ON {same} AND b.t {order} o.t"
            )

    def _output_rows(self, batch: pa.RecordBatch, keys: list[str]) -> pa.RecordBatch:
        arrays = [batch["t"].view(TIMESTAMP), *(batch[key] for key in keys)]
        for number, source in enumerate(self._inputs):
            arrays += self._match(batch, number, source)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _match(self, batch: pa.RecordBatch, number: int, source: AlignInput) -> list[pa.Array]:
        """One input's columns of the output: its fields, then their age in seconds."""
        matches = self._neighbours(batch, f"before{number}", source)
        if f"after{number}_t" in batch.schema.names:
            after = self._neighbours(batch, f"after{number}", source)
            if self._method == "nearest":
                matches = _nearest(matches, after)
            else:
                matches = _linear(matches, after, source.subjects)
        unmatched = None if self._gives_the_rows(number) else ~matches.usable
        kept = pa.array(np.arange(len(batch)), mask=unmatched)
        fields = [array.take(kept) for array in matches.values.values()]
        return [*fields, nullable(matches.age / SECOND, ~matches.usable)]

    def _neighbours(self, batch: pa.RecordBatch, column: str, source: AlignInput) -> _Matches:
        values = source.fetch(batch[column])
        times = batch[f"{column}_t"]
        age = to_numpy(batch["t"]) - to_numpy(times)
        usable = ~is_null(times) & ~is_null(batch["t"])
        if self._max_age is not None:
            usable &= np.abs(age) <= self._max_age
        return _Matches(values, age, usable)


def _nearest(before: _Matches, after: _Matches) -> _Matches:
    use_after = after.usable & (~before.usable | (-after.age < before.age))
    condition = pa.array(use_after)
    values = {
        name: pc.if_else(condition, after.values[name], earlier)
        for name, earlier in before.values.items()
    }
    age = np.where(use_after, after.age, before.age)
    return _Matches(values, age, before.usable | use_after)


def _linear(before: _Matches, after: _Matches, subjects: Sequence[str]) -> _Matches:
    """Between two rows in different frames there is no value."""
    usable = before.usable & after.usable
    for name in subjects:
        differs = to_numpy(pc.not_equal(before.values[name], after.values[name]))
        usable &= ~differs | (before.age == 0)
    interval = np.maximum(before.age - after.age, 1)
    share = np.where(usable, before.age / interval, 0.0)
    values = interpolate(before.values, after.values, share)
    status = "_quality_status"
    values[status] = _worse(before.values[status], after.values[status])
    return _Matches(values, before.age, usable)


def _worse(first: pa.Array, second: pa.Array) -> pa.Array:
    return pc.if_else(pc.or_(pc.equal(second, "bad"), pc.equal(first, "good")), second, first)
