"""The tables that generation must fit in with: a pipeline file's, and a data folder's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.model.columns import DERIVED_IDS, FIRST_FIELD_ID, Column
from thadam_ros.store.catalog import reading_catalog
from thadam_ros.store.history import Feed, SchemaVersion, origin_key

History = Mapping[str, Sequence[SchemaVersion]]
"""Each table's schema versions, by its name."""


@dataclass
class KnownTable:
    """A dataset that exists. One that is only in a folder's history may still be widened."""

    id: str
    feed: Feed | None
    columns: dict[str, Column]
    """By their `origin_key`."""
    next_id: int = 0
    is_in_file: bool = False
    explode: str | None = None
    fingerprints: Sequence[str] = field(default_factory=list)
    """Of the types that it was generated for. If their fields differ now, the user chose so."""

    def column_for(self, origin: str, name: str) -> Column | None:
        """The column that holds a field. Release 0.1's are known by name alone."""
        return self.columns.get(origin_key(origin)) or self.columns.get(origin_key(None, name))


def tables_in_history(history: History) -> list[KnownTable]:
    """A table for each dataset that a data folder has had."""
    tables: dict[str, KnownTable] = {}
    for name, versions in history.items():
        id = name.partition("/")[2]
        table = tables.setdefault(id, KnownTable(id, None, {}))
        for version in versions:
            table.feed = version.feed or table.feed
            own = [c for c in version.columns if FIRST_FIELD_ID <= c.id < DERIVED_IDS.start]
            ids = {column.id for column in own}
            table.columns = {key: c for key, c in table.columns.items() if c.id not in ids}
            table.columns |= {origin_key(column.origin, column.name): column for column in own}
            table.next_id = max([table.next_id, *(id + 1 for id in ids)])
    return list(tables.values())


def table_in_file(dataset: DatasetOptions, fingerprints: Sequence[str]) -> KnownTable:
    """A dataset of the pipeline file."""
    feed = Feed(dataset.match.topic, dataset.decode, dataset.match.types or [])
    columns = {origin_key(f.origin): Column(f.id, f.name, f.type) for f in dataset.fields}
    explode = str(dataset.explode.path) if dataset.explode else None
    return KnownTable(dataset.id, feed, columns, 0, True, explode, fingerprints)


def read_history(data_dir: Path) -> History:
    """The history of a data folder, which need not exist yet."""
    with reading_catalog(data_dir) as catalog:
        return catalog.schemas() if catalog else {}
