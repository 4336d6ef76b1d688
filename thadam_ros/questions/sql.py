"""SQL that only reads, over a view for each dataset and the tables that every source has.

A statement's type does not tell: `EXPLAIN ANALYZE` runs what it wraps, a `WITH` may hold a `COPY`,
and some table functions write logs. So the query's own words are looked at, as DuckDB splits them.
"""

from __future__ import annotations

import glob
import logging
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import dropwhile, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.join.database import (
    QUERY_MEMORY,
    database,
    keeps_nanoseconds,
    literal,
    quoted,
    read_result,
)
from thadam_ros.model.arrays import Array, Ints, group_rows, nanoseconds, to_numpy
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import NANOSECONDS
from thadam_ros.questions.output import Rows
from thadam_ros.source.needs import Beyond, Needed
from thadam_ros.source.rows import TIMING_COLUMNS
from thadam_ros.source.selection import ALL_TIME, Span
from thadam_ros.source.source import Source
from thadam_ros.source.type_changes import describe_types
from thadam_ros.store.footers import log_time_range, recording_of
from thadam_ros.store.tables import StoredTable, VersionFolder, old_names_of
from thadam_ros.system.process import import_extra

log = logging.getLogger(__name__)

_BATCH_ROWS = 8192
_BULKY_BATCH_ROWS = 16
_MICROSECOND = NANOSECONDS["us"]
_TIMING = "_recording, _topic, _position, epoch_ns(_log_time)"
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_WANTS_ALL = re.compile(r"\b(show|information_schema|duckdb_\w+)\b", re.IGNORECASE)
_WANTS_TOTALS = re.compile(r"\brecordings\b", re.IGNORECASE)
_COUNT_OF_ROWS = re.compile(r"\bcount\s*\(\s*\*\s*\)")
_SIMPLE_QUERY = re.compile(
    r'\s*select\s.*\sfrom\s+("?)(?P<table>\w+)\1(\s+(where|group|having|order|limit)\s.*)?[\s;]*',
    re.DOTALL,
)
_MAY_READ_ANY = re.compile(r"[*#&]|\b(columns|table|(un)?pivot\w*|describe|show|summarize)\b")
_RECORDINGS = pa.schema(
    [
        ("_recording", pa.string()),
        ("path", pa.string()),
        ("node_id", pa.string()),
        ("start", TIMESTAMP),
        ("end", TIMESTAMP),
        ("messages", pa.int64()),
    ]
)
_INCIDENTS = pa.schema(
    [
        ("trigger", pa.string()),
        ("fired", TIMESTAMP),
        ("start", TIMESTAMP),
        ("end", TIMESTAMP),
        ("path", pa.string()),
        ("complete", pa.bool_()),
        ("_recording", pa.string()),
        ("released", TIMESTAMP),
        ("tags", pa.map_(pa.string(), pa.string())),
    ]
)
_READING = (
    "select", "from", "with", "values", "table", "pivot", "unpivot", "pivot_wider", "pivot_longer",
    "describe", "desc", "show", "summarize", "(",
)  # fmt: skip
_CHANGING = ("INSERT", "UPDATE", "DELETE", "MERGE_INTO")
_READING_FUNCTION = re.compile(
    r"(read|parquet|duckdb|pragma|icu|pg)_\w+|json_(each|tree)|range|generate_series|unnest|glob"
    r"|repeat|repeat_row|summary|sniff_csv|query_table"
)
_WORD = re.compile(r'"((?:[^"]|"")*)"|(\w+|\S)')
_REMEDY = "give one query that only reads, such as SELECT; -o writes its result"


@contextmanager
def answer_sql(source: Source, query: str | None) -> Iterator[Rows]:
    """A query's result or, with none, the views and their columns."""
    text = query or "show"
    words = re.findall(r"[\w-]+", text) + re.findall(r"\w+", text)
    wants_all = bool(_WANTS_ALL.search(text))
    wants_totals = wants_all or bool(_WANTS_TOTALS.search(text))
    needed = Needed() if wants_all else Needed.named(words)
    if wants_totals:
        needed = Needed(is_read=needed.is_named)
    built_in = [name for name in _BUILT_IN if wants_all or name in text.lower()]
    needed = replace(needed, with_span=wants_totals, with_tags="tags" in built_in)
    if _names_all_it_reads(text) and not built_in:
        typed = text.lower()
        needed = replace(
            needed,
            columns=lambda _, schema: [name for name in schema.names if name.lower() in typed],
            with_runs="_run" in typed,
        )
    source.load(replace(needed, beyond=Beyond.NOTHING, only_selected_values=True))
    with database(source.scratch, "sql", QUERY_MEMORY) as db:
        names = _create_views(db, source, built_in)
        if query is None:
            yield _listing(db, names)
            return
        check_only_reads(db, query)
        _check_tables(source, _words(query))
        try:
            relation = db.sql(query)
        except Exception as error:
            if missing := re.search(r'Table with name "?([^\s"]+)"? does not exist', str(error)):
                source.table(missing[1])  # It raises, and knows of topics that have no view.
            if str(error).startswith("Binder Error"):
                _refuse_unquoted_column(source, query)
            raise
        relation = _writable(relation)
        kinds = dict(zip(relation.columns, map(str, relation.types), strict=True))
        if not keeps_nanoseconds() and "TIMESTAMP WITH TIME ZONE" in kinds.values():
            log.info("times are cut to microseconds, as DuckDB before 2.0 has no finer ones")
        is_bulky = any("BLOB" in kind for name, kind in kinds.items() if name != "_event_id")
        reader = read_result(relation, _BULKY_BATCH_ROWS if is_bulky else _BATCH_ROWS)
        yield Rows(reader.schema, iter(reader))


def _names_all_it_reads(query: str) -> bool:
    """Whether it is a simple query of one table, which can read no column without spelling it.

    That takes no `*` or `#1`, no alias for the table, and no use of its name as a whole row.
    """
    text = _COUNT_OF_ROWS.sub("", query.lower())
    words = Counter(re.findall(r"\w+", text))
    simple = _SIMPLE_QUERY.fullmatch(text)
    is_alone = simple and words["select"] == words["from"] == words[simple["table"]] == 1
    return bool(is_alone) and not _MAY_READ_ANY.search(text)


def _writable(relation: Any) -> Any:
    """The same rows with a name of its own for each column, and with intervals as seconds."""
    if len(set(relation.columns)) < len(relation.columns):
        relation = relation.project("*")  # DuckDB numbers the names that repeat.
    kinds = zip(map(quoted, relation.columns), map(str, relation.types), strict=True)
    seconds = [f"epoch({name}) AS {name}" for name, kind in kinds if kind == "INTERVAL"]
    return relation.project(f"* REPLACE ({', '.join(seconds)})") if seconds else relation


def _check_tables(source: Source, words: Sequence[str]) -> None:
    """Refuse a query that overlooks one of a topic's types, and name the recordings it lacks."""
    names = [word.strip('"') for word in words]
    # `sink.table` asks for that table and no other.
    bare = {name for before, name in pairwise(["", *names]) if before not in (".", "as")}
    variants: list[StoredTable] = []
    for table in (own for own in source.tables if own.dataset.lower() in names):
        source.check_columns(table, [own for own in table.schema.names if own.lower() in names])
        others = source.other_types(table)
        missed = [other for other in others if other.dataset.lower() not in names]
        if missed and table.dataset.lower() in bare:
            choices = " and ".join(other.dataset for other in others)
            raise UsageError(
                f"{describe_types(table, missed)}; ask {table.sink}.{table.dataset} for the one "
                f"and {choices} for the rest, or unite them with UNION ALL BY NAME"
            )
        variants += others
        if not (others or table in variants):
            source.name_absent(table)


def _refuse_unquoted_column(source: Source, query: str) -> None:
    """Raise UsageError if the query has a column's dotted name with no quotes around it."""
    columns = {name for table in source.tables for name in table.schema.names}
    for name in re.findall(r"\w+\.[\w.]+", _QUOTED.sub(" ", query)):
        if name in columns:
            raise UsageError(f'the dots in {name} are part of its name; write it as "{name}"')


def _create_views(db: Any, source: Source, built_in: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each view's name, plain and as SQL.

    Each table is `sink.dataset`, and the first sink's also has the bare name.
    """
    _create_functions(db, source)
    sinks = Counter(table.dataset for table in source.tables)
    names: dict[str, str] = {}
    for table in source.tables:
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted(table.sink)}")
        view = f"{quoted(table.sink)}.{quoted(table.dataset)}"
        if sinks[table.dataset] > 1:
            names[f"{table.sink}.{table.dataset}"] = view
        db.execute(f"CREATE VIEW {view} AS {_select(db, table, source)}")
        if table.dataset not in names:
            names[table.dataset] = quoted(table.dataset)
            db.execute(f"CREATE VIEW IF NOT EXISTS {quoted(table.dataset)} AS FROM {view}")
    db.execute("CREATE SCHEMA IF NOT EXISTS thadam")
    taken = {name.lower() for name in names}
    for name in built_in:
        db.register("incoming", _BUILT_IN[name](source))
        db.execute(f"CREATE TABLE IF NOT EXISTS thadam.{name} AS FROM incoming")
        db.unregister("incoming")
        db.execute(f"CREATE VIEW IF NOT EXISTS {name} AS FROM thadam.{name}")
        shown = f"thadam.{name}" if name in taken else name
        names[shown] = shown
    return list(names.items())


def _create_functions(db: Any, source: Source) -> None:
    """Where steady time is not log time, the views ask the timelines about each row."""
    if _are_plain(source):
        return
    # DuckDB 1 cuts times to microseconds.
    lost = 0 if keeps_nanoseconds() else _MICROSECOND - 1

    def by_recording(
        columns: Sequence[pa.ChunkedArray], ask: Callable[[Span, Ints], Array]
    ) -> Ints:
        arrays = [column.combine_chunks() for column in columns]
        rows = pa.RecordBatch.from_arrays(arrays, list(TIMING_COLUMNS))
        answers = np.zeros(len(rows), np.int64)
        for (name,), own in group_rows(rows, ["_recording"]) if len(rows) else ():
            if span := source.spans.get(name):
                answers[own] = ask(span, span.steady_times(rows.take(np.arange(len(rows))[own])))
        return answers

    def create(name: str, ask: Callable[[Span, Ints], Array]) -> None:
        def function(recording: Any, topic: Any, position: Any, log_time: Any) -> pa.Array:
            return pa.array(by_recording((recording, topic, position, log_time), ask))

        db.create_function(
            name, function, ["VARCHAR", "VARCHAR", "BIGINT", "BIGINT"], "BIGINT", type="arrow"
        )

    create("thadam_run", lambda span, times: span.timeline.run_numbers(times + lost))
    create("thadam_selected", lambda span, times: span.holds(times) | span.holds(times + lost))


def _are_plain(source: Source) -> bool:
    return all(span.timeline.is_plain for span in source.spans.values())


def _select(db: Any, table: StoredTable, source: Source) -> str:
    """Every version's files, under the newest one's names."""
    newest = table.schema
    parts = []
    for version in table.versions:
        olds = old_names_of(version.schema, newest)
        columns = ", ".join(
            f"{quoted(old) if old else 'NULL'} AS {quoted(new)}"
            for old, new in zip(olds, newest.names, strict=True)
        )
        columns += f", thadam_run({_TIMING}) AS _run" if source.has_runs else ""
        rows = _scan(db, version)
        parts.append(f"SELECT {columns} FROM {rows} WHERE {_condition(source, version)}")
    return " UNION ALL ".join(parts)


def _scan(db: Any, version: VersionFolder) -> str:
    """A version's files as SQL. Arrow reads a bucket, for which DuckDB would fetch an extension."""
    paths = version.files or [version.example or version.folder]
    copies = list(filter(None, map(version.tree.local_copy, paths)))
    if len(copies) == len(paths):
        files = ", ".join(literal(glob.escape(own)) for own in copies)
        return f"read_parquet([{files}], hive_partitioning = false)"
    name = f"files_{uuid.uuid4().hex}"
    db.register(name, version.tree.dataset(paths, version.schema))
    return name


def _condition(source: Source, version: VersionFolder) -> str:
    """The test for those rows of a version that are selected."""
    if not version.files or all(own.stretches == ALL_TIME for own in source.spans.values()):
        return "true" if version.files else "false"
    if not _are_plain(source):
        return f"thadam_selected({_TIMING}) = 1"
    step = 1 if keeps_nanoseconds() else _MICROSECOND
    outside = {} if step == 1 else _just_outside(version, source.spans)
    cases = []
    for name, span in source.spans.items():
        tests = [
            f"epoch_ns(_log_time) BETWEEN {first // step * step} AND {last}"
            for first, last in span.stretches
        ]
        test = " OR ".join(tests) or "false"
        if positions := outside.get(name):
            test = f"({test}) AND _position NOT IN ({', '.join(map(str, sorted(positions)))})"
        cases.append(f"WHEN {literal(name)} THEN {test}")
    return f"CASE _recording {' '.join(cases)} END" if cases else "false"


def _just_outside(version: VersionFolder, spans: Mapping[str, Span]) -> dict[str, set[int]]:
    """The positions of each recording's rows that miss its span by less than DuckDB 1 can see."""
    found: dict[str, set[int]] = {}
    for path in version.files:
        with suppress(FileNotFoundError):
            file = version.tree.open(path)
            name = recording_of(file.metadata).name
            if name not in spans:
                continue
            ends = np.array(spans[name].stretches, np.int64).ravel() // _MICROSECOND
            first, last = (time // _MICROSECOND for time in log_time_range(file.metadata))
            if ((first <= ends) & (ends <= last)).any():
                for rows in file.iter_batches(columns=["_log_time", "_position"]):
                    times = nanoseconds(rows["_log_time"])
                    is_near = np.isin(times // _MICROSECOND, ends) & ~spans[name].holds(times)
                    positions = to_numpy(rows["_position"])[is_near]
                    found.setdefault(name, set()).update(positions.tolist())
    return found


def _listing(db: Any, views: list[tuple[str, str]]) -> Rows:
    lines = [
        {"view": name, "column": column, "type": kind}
        for name, view in views
        for column, kind, *_ in db.execute(f"DESCRIBE {view}").fetchall()
    ]
    batch = pa.RecordBatch.from_pylist(lines)
    return Rows(batch.schema, iter([batch]))


def _recordings(source: Source) -> pa.Table:
    rows = [
        vars(info)
        | {"_recording": info.name, "path": _text(info.path and source.contents.address(info.path))}
        for info in source.recordings
    ]
    return pa.Table.from_pylist(rows, _RECORDINGS)


def _text(path: object) -> str | None:
    return None if path is None else os.fsencode(str(path)).decode(errors="replace")


def _tags(source: Source) -> pa.Table:
    """All of a recording's, since a tag that was set before the selection holds within it."""
    tags = source.tags()
    if not source.selection.limits_recordings:
        return tags
    selected = {info.id.key for info in source.recordings}
    keys = [RecordingId.named(name).key for name in tags["_recording"].to_pylist()]
    return tags.filter(pa.array([key in selected for key in keys], pa.bool_()))


def _incidents(source: Source) -> pa.Table:
    rows = [
        vars(incident)
        | {"path": _text(folder.tree.address(path)), "_recording": incident.recording}
        for folder in source.folders
        for path, incident in folder.incidents(source.problems).items()
        if source.selects(incident)
    ]
    return pa.Table.from_pylist(rows, _INCIDENTS)


_BUILT_IN = {"recordings": _recordings, "tags": _tags, "incidents": _incidents}
"""What gives each table that every source has, with the rows of the selected recordings."""


def check_only_reads(db: Any, query: str) -> None:
    """Raise UsageError unless `query` is one statement, and writes nothing."""
    words = _words(query)
    while words[-1:] == [";"]:
        words.pop()
    is_one_query = ";" not in words and _first_word(words) in _READING
    after_copy = dropwhile(lambda word: word != "copy", words)
    if not is_one_query or "to" in after_copy:
        raise UsageError(_REMEDY)
    if any(statement.type.name in _CHANGING for statement in db.extract_statements(query)):
        raise UsageError(_REMEDY)
    called = {name.strip('"') for name, following in pairwise(words) if following == "("}
    doubtful = [name for name in called if not _READING_FUNCTION.fullmatch(name)]
    listing = """SELECT function_name FROM duckdb_functions()
        WHERE function_type = 'table' AND list_contains(?, function_name)"""
    if doubtful and (found := db.execute(listing, [doubtful]).fetchone()):
        raise UsageError(f"{found[0]} can do more than read; {_REMEDY}")


def _words(query: str) -> list[str]:
    """How each token begins, in lower case. A quoted name keeps its quotes, and comments go."""
    duckdb = import_extra("duckdb", "duckdb", "sql")
    data = query.encode(errors="replace")
    tokens = [*duckdb.tokenize(data.decode()), (len(data), None)]
    return [
        word[0].lower()
        for (start, kind), (end, _) in pairwise(tokens)
        if kind != duckdb.token_type.comment
        and (word := _WORD.search(data[start:end].decode(errors="replace")))
    ]


def _first_word(words: list[str]) -> str:
    """That of the statement itself, after any `EXPLAIN` and its options."""
    if words[:1] == ["explain"]:
        has_options = words[1:2] == ["("] and words[2:3] in (["analyze"], ["format"])
        words = words[words.index(")") + 1 :] if has_options and ")" in words else words[1:]
        words = list(dropwhile(lambda word: word in ("analyze", "analyse"), words))
    return words[0] if words else ""
