"""Topics whose type differs between recordings, so that a question could overlook some.

Types that fit one table share it, each with its own columns. Others have tables of their own.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from thadam_ros.model.errors import UsageError
from thadam_ros.store.tables import StoredTable

_MAX_SHOWN = 3


def describe_types(table: StoredTable, others: Sequence[StoredTable]) -> str:
    """Why one table of a topic is not all of it."""
    topic = next(iter(table.first_topics))
    names = " and ".join(other.dataset for other in others)
    return f"{topic} has messages of several types, and {table.dataset} lacks those in {names}"


def refuse_columns_of_one_type(tables: Mapping[str, StoredTable], names: Collection[str]) -> None:
    """`tables` has each recording's part of one table. A type that only gains fields passes."""
    asked = _payload(names)
    has_them = {name: bool(filled_columns(table, asked)) for name, table in tables.items() if asked}
    holder = next((name for name, has in has_them.items() if has), None)
    if holder is None or all(has_them.values()):
        return
    every = _payload(tables[holder].schema.names)
    theirs = set(filled_columns(tables[holder], every))
    for name in (name for name, has in has_them.items() if not has):
        table = tables[name]
        own = filled_columns(table, every)
        columns = (column for rows in table.batches(asked) for column in rows.columns)
        if own and theirs.isdisjoint(own) and all(c.null_count == len(c) for c in columns):
            shown = ", ".join(own[:_MAX_SHOWN]) + " and more" * (len(own) > _MAX_SHOWN)
            raise UsageError(
                f"{table.dataset} has {asked[0]} in {holder}, but is of another type in {name}, "
                f"with {shown}; ask for the columns of both, or for each with --recording"
            )


def _payload(names: Iterable[str]) -> list[str]:
    """Types that have nothing else in common share their header."""
    return [name for name in names if not name.startswith(("_", "header.", "header_"))]


def filled_columns(table: StoredTable, names: Sequence[str]) -> list[str]:
    """Those of these columns that have a value in a table's first row."""
    row = table.first_row(names)
    return [name for name in names if row and not row[name].null_count]
