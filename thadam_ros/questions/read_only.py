"""Refusing SQL that could write a file.

A statement's type does not tell: `EXPLAIN ANALYZE` runs what it wraps, a `WITH` may hold a `COPY`,
and some table functions write logs. So the query's own words are looked at, as DuckDB splits them.
"""

from __future__ import annotations

import re
from itertools import dropwhile, pairwise
from typing import Any

from thadam_ros.model.errors import UsageError
from thadam_ros.system.extras import import_extra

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
