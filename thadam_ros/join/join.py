"""The join behind `align` and `export`: several series on one time base.

DuckDB finds each row's neighbours, and spills to disk when it must. It is given only numbers: of
the recording and asset, of the sample, and its time.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.join.clocks import CLOCKS, SimTime, TimeFaults, choose_clocks
from thadam_ros.join.database import JOIN_MEMORY, database, read_result
from thadam_ros.join.inputs import METHODS, JoinInput, NamedArrays, ValueSpool
from thadam_ros.join.matching import SubjectVariety, match
from thadam_ros.model.arrays import Array, Ints, is_null, keep_rows, nanoseconds, nullable, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.source.source import Source
from thadam_ros.store.tables import matching_tables

log = logging.getLogger(__name__)

MAX_GRID_ROWS = 10**9
_MIN_RATE = 1e-9
_BATCH_ROWS = 32_768
_BATCH_BYTES = 16 * 2**20


class JoinedBatch(NamedTuple):
    """Some rows of a join. Each input has its values, and their age in seconds."""

    time: pa.Array
    offset: pa.Array
    """Seconds into the recording."""
    keys: NamedArrays
    """`_recording`, and the identity levels of the first input."""
    values: list[NamedArrays]
    ages: list[pa.Array]


def check_join_options(clock: str | None, method: str, rate: float | None) -> None:
    """Raise UsageError for what no source could make right."""
    for what, value, choices in (("method", method, METHODS), ("clock", clock, CLOCKS)):
        if value is not None and value not in choices:
            raise UsageError(f"there is no {what} {value!r}; {suggest(value, choices)}")
    if rate is not None:
        step_of(rate)


def step_of(rate: float) -> int:
    """The nanoseconds between rows at a rate in Hz."""
    if not _MIN_RATE <= rate <= SECOND:
        raise UsageError(f"a rate of {rate} Hz is not possible; give a positive one")
    return round(SECOND / rate)


def check_grid(rows: int) -> None:
    """Refuse a rate that gives too many rows."""
    if rows > MAX_GRID_ROWS:
        raise UsageError(
            f"that rate gives {rows:,} rows, and the limit is {MAX_GRID_ROWS:,}; lower it, "
            "or if a stamp is wild use --clock log"
        )


@contextmanager
def joined(
    source: Source, inputs: Sequence[JoinInput], clock: str | None, rate: float | None, purpose: str
) -> Iterator[Iterator[JoinedBatch]]:
    """The inputs matched to the first one's selected samples, or to a grid over their span."""
    base = inputs[0]
    for other in inputs[1:]:
        if extra := [level for level in other.levels if level not in base.levels]:
            raise UsageError(
                f"{other.table.dataset} has a row for each {extra[0]}, and {base.table.dataset} "
                f"does not say which; put {other.table.dataset} first, or give both that level"
            )
    tables = list({id(one.table): one.table for one in inputs}.values())
    clocks = choose_clocks(tables, clock)
    sim_time = None
    if clock == "sim":
        sim_time = SimTime(
            next(iter(matching_tables(source.tables, CLOCK_TOPIC)), None), source.scratch
        )
    with database(source.scratch, purpose, JOIN_MEMORY) as db:
        yield _Join(db, source, inputs, rate).run(clocks, sim_time)


class _Join:
    """The SQL that finds each row's neighbours, and the rows that are made from them."""

    def __init__(
        self, db: Any, source: Source, inputs: Sequence[JoinInput], rate: float | None
    ) -> None:
        self._db = db
        self._source = source
        self._inputs = inputs
        self._rate = rate
        self._key_names = ["_recording", *inputs[0].levels]
        self._codes: list[dict[str, int]] = [{} for _ in self._key_names]
        """For each key column, the number that stands for each of its values."""
        self._spools: list[ValueSpool] = []

    def run(self, clocks: Mapping[str, str], sim_time: SimTime | None) -> Iterator[JoinedBatch]:
        """Join the inputs, and give the rows in order of key and time."""
        db = self._db
        for number in range(len(self._inputs)):
            self._load(number, clocks, sim_time)
        keys = ", ".join(f"k{i}" for i in range(len(self._key_names)))
        if self._rate is None:
            db.execute(f"CREATE VIEW base AS SELECT {keys}, t, n FROM t0 WHERE selected")
        else:
            self._make_grid(keys, step_of(self._rate))
        origins = self._origins()
        table = "base"
        for number in range(0 if self._rate else 1, len(self._inputs)):
            table = self._find_neighbours(table, number)
        ranks = enumerate(map(_ranks, self._codes))
        order = [f"{places}[k{i} + 1]" for i, places in ranks if len(places) > 1]
        result = db.sql(f"FROM {table} ORDER BY {', '.join([*order, 't', 'n'])}")
        row_bytes = sum(spool.widest_row for spool in self._spools) + 8
        size = min(max(_BATCH_BYTES // row_bytes, 1), _BATCH_ROWS)
        return (
            self._joined(batch.slice(start, size), origins)
            for batch in read_result(result, _BATCH_ROWS)
            for start in range(0, len(batch), size)
        )

    def _load(self, number: int, clocks: Mapping[str, str], sim_time: SimTime | None) -> None:
        """Make the table `t<number>` of an input's keys, times `t` and sample numbers `n`."""
        one = self._inputs[number]
        is_blended = one.matching.method == "linear" and not self._gives_the_rows(number)
        compared = [*one.subjects, *one.key_lists] if is_blended else []
        subjects = {f"_subject.{name}": name for name in compared}
        spool = ValueSpool(
            self._source.scratch / f"values{number}",
            one.types | {key: one.table.schema.field(name).type for key, name in subjects.items()},
        )
        self._spools.append(spool)
        key_names = ["_recording", *one.levels]
        time_names = {f"_{'event' if c == 'sim' else c}_time" for c in clocks.values()}
        needed = [*one.columns, *key_names, *time_names, "_log_time", *one.subjects, *compared]
        variety = SubjectVariety(one, key_names)
        faults = TimeFaults(one.table.dataset)
        fields = [(key, pa.int32()) for key in self._keys_of(number)]
        schema = pa.schema(
            [*fields, ("t", "int64"), ("n", "int64"), ("log", "int64"), ("selected", "bool")]
        )
        path = self._source.scratch / "keys"
        with pa.ipc.new_stream(str(path), schema) as writer:
            for batch in one.table.batches(
                list(dict.fromkeys([*needed, *(["_time_domain"] if sim_time else [])]))
            ):
                kept, values = one.pick(batch)
                rows = keep_rows(batch, kept)
                if not len(rows):
                    continue
                if not self._gives_the_rows(number):
                    variety.observe(rows)
                times = sim_time.times(rows) if sim_time else _times(rows, clocks)
                faults.observe(rows["_recording"][0].as_py(), times)
                columns = [*(self._encoded(name, rows[name]) for name in key_names), times]
                columns.append(np.arange(spool.count, spool.count + len(rows)))
                columns += [nanoseconds(rows["_log_time"]), self._source.is_selected(rows)]
                writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))
                spool.add(values | {key: rows[name] for key, name in subjects.items()}, len(rows))
        spool.close()
        one.after_reading()
        variety.judge()
        faults.warn()
        with pa.OSFile(str(path)) as file:
            self._db.register("incoming", pa.ipc.open_stream(file))
            kept_columns = "*" if number == 0 else "* EXCLUDE (log, selected)"
            self._db.execute(f"CREATE TABLE t{number} AS SELECT {kept_columns} FROM incoming")
            self._db.unregister("incoming")

    def _keys_of(self, number: int) -> list[str]:
        """An input's key columns in SQL, numbered as the first input's are."""
        names = ["_recording", *self._inputs[number].levels]
        return [f"k{self._key_names.index(name)}" for name in names]

    def _encoded(self, name: str, values: pa.Array) -> Array:
        codes = self._codes[self._key_names.index(name)]
        encoded = values.dictionary_encode()
        own = [codes.setdefault(word, len(codes)) for word in encoded.dictionary.to_pylist()]
        numbers: Array = np.array(own, np.int32)[to_numpy(encoded.indices)]
        return numbers

    def _gives_the_rows(self, number: int) -> bool:
        """Whether the output has this input's own samples, which then need no matching."""
        return number == 0 and self._rate is None

    def _origins(self) -> Ints:
        """For each recording, where its start would be on the clock of the join."""
        names = list(self._codes[0])
        origins = np.zeros(len(names), np.int64)
        query = (
            "SELECT k0, min(t), arg_min(log, (t, n)) FROM t0 "
            "WHERE selected AND t IS NOT NULL GROUP BY k0"
        )
        for code, time, log_time in self._db.execute(query).fetchall():
            origins[code] = time - (log_time - self._source.spans[names[code]].recording_start)
        return origins

    def _make_grid(self, keys: str, step: int) -> None:
        """Make rows at whole multiples of the step, within each recording and asset's span."""
        self._db.execute(
            f"CREATE TABLE spans AS SELECT {keys}, "
            f"min(t) + ({step} - min(t) % {step}) % {step} AS origin, "
            f"(max(t) - origin) // {step} + 1 AS size "
            f"FROM t0 WHERE selected AND t IS NOT NULL GROUP BY {keys} HAVING max(t) >= origin"
        )
        total, longest = self._db.execute("SELECT sum(size), max(size) FROM spans").fetchone()
        check_grid(total or 0)
        self._db.execute(
            f"CREATE TABLE base AS SELECT {keys}, origin + i * {step} AS t, i AS n "
            f"FROM spans JOIN range({longest or 0}) steps(i) ON i < size"
        )

    def _find_neighbours(self, table: str, number: int) -> str:
        """A new table that adds the number and time of an input's samples on each side of a row.

        Of samples with one time, the last is the one before, and the first the one after.
        """
        keys = self._keys_of(number)
        same = " AND ".join(f"b.{key} = o.{key}" for key in keys)
        sides = [("before", "max", ">=")]
        if self._inputs[number].matching.method != "previous":
            sides.append(("after", "min", "<="))
        for side, pick, order in sides:
            self._db.execute(
                f"CREATE TABLE with_{side}{number} AS "
                f"SELECT b.*, o.n AS {side}{number}, o.t AS {side}{number}_t "
                f"FROM {table} b ASOF LEFT JOIN "
                f"(SELECT {', '.join(keys)}, t, {pick}(n) AS n "
                f"FROM t{number} WHERE t IS NOT NULL GROUP BY ALL) o "
                f"ON {same} AND b.t {order} o.t"
            )
            if table != "base":
                self._db.execute(f"DROP TABLE {table}")
            table = f"with_{side}{number}"
        return table

    def _joined(self, batch: pa.RecordBatch, origins: Ints) -> JoinedBatch:
        keys = {
            name: pa.array(list(codes), pa.string()).take(batch[f"k{i}"])
            for i, (name, codes) in enumerate(zip(self._key_names, self._codes, strict=True))
        }
        timeless = is_null(batch["t"])
        offset = (to_numpy(batch["t"]) - origins[to_numpy(batch["k0"])]) / SECOND
        result = JoinedBatch(batch["t"].view(TIMESTAMP), nullable(offset, timeless), keys, [], [])
        for number, (one, spool) in enumerate(zip(self._inputs, self._spools, strict=True)):
            if self._gives_the_rows(number):
                result.values.append(spool.fetch(batch["n"]))
                result.ages.append(nullable(np.zeros(len(batch)), timeless))
            else:
                values, age = match(batch, number, one, spool)
                result.values.append(values)
                result.ages.append(age)
        return result


def _ranks(codes: Mapping[str, int]) -> list[int]:
    """For each code, the place of its word in alphabetical order."""
    places = {word: place for place, word in enumerate(sorted(codes))}
    return [places[word] for word in codes]


def _times(rows: pa.RecordBatch, clocks: Mapping[str, str]) -> pa.Array:
    """Each row's nanoseconds on the clock of its recording."""
    clock = clocks[rows["_recording"][0].as_py()]
    return rows[f"_{clock}_time"].cast(TIMESTAMP).view(pa.int64())
