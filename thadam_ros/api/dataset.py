"""A stored table as an Arrow dataset, for other libraries to read."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.dataset as ds

from thadam_ros.api.sources import AccessOptions, places_of
from thadam_ros.model.columns import PARTITION
from thadam_ros.source.folders import united_tables
from thadam_ros.source.needs import Needed
from thadam_ros.source.selection import Selection
from thadam_ros.store.footers import day_of
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.tables import VersionFolder, find_table, old_names_of, reconciled
from thadam_ros.system.disk import Scratch

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger(__name__)


def open_dataset(
    data_dir: str | os.PathLike[str], dataset: str, **access: Unpack[AccessOptions]
) -> ds.Dataset:
    """Open one table of a data folder or of an upload's URL, without reading its rows yet.

    `dataset` is a dataset's id or its exact topic, or `sink/dataset` if several sinks have it.
    Files of older schema versions are given the newest one's columns. Arrow can add, drop and
    widen columns as it scans, but not rename them, so a version from before a rename is held in
    memory. So are a node's newest rows, which are in no file yet. A node that compacts or
    expires files may remove those of an open dataset; open it again then, or use `sql`.

    >>> _ = thadam_ros.convert("bags", "out")
    >>> thadam_ros.open_dataset("out", "/odom").count_rows()
    402
    """
    places = places_of([data_dir], access, AccessOptions)
    with Scratch() as scratch:
        contents = places.look(scratch)
        contents.folders = contents.folders or list(map(FolderReader, places.paths))
        folders = contents.readers(Selection(), Needed.named([dataset], with_rows=False), scratch)
        for own in (own for folder in folders for own in folder.unfinished()):
            log.warning("%s", own.problem)
        # Given an id, no other table's files need be listed.
        id = re.fullmatch(r"(?:[\w-]+/)?([\w-]+)", dataset)
        tables = united_tables(folders, lambda _: True, id[1]) if id else []
        if not any(dataset in (table.dataset, table.name) for table in tables):
            tables = united_tables(folders, lambda name: name == dataset)
        table = find_table(tables, dataset)
        parts = [part for own in table.versions for part in _open_version(own, table.schema)]
    return parts[0] if len(parts) == 1 else ds.dataset(parts)


def _open_version(version: VersionFolder, newest: pa.Schema) -> Iterator[ds.Dataset]:
    """The files that will outlast this call are read later, if they can be, and the others now."""
    schema = newest.append(pa.field(PARTITION, pa.string()))
    can_wait = _can_scan_as(version.schema, newest)
    later = [path for path in version.files if can_wait and version.tree.is_lasting(path)]
    if later:
        yield version.tree.dataset(later, schema)
    if now := sorted({*version.files} - {*later}):
        old_names = [*old_names_of(version.schema, newest), PARTITION]
        batches = [
            reconciled(
                rows.append_column(PARTITION, pa.repeat(day_of(path), len(rows))), old_names, schema
            )
            for path in now
            for rows in version.tree.open(path).iter_batches()
        ]
        yield ds.InMemoryDataset(batches, schema)


def _can_scan_as(old: pa.Schema, new: pa.Schema) -> bool:
    """Whether Arrow, which matches columns by name, reads `old` files rightly as `new`."""
    for old_name, field in zip(old_names_of(old, new), new, strict=True):
        is_renamed = old_name and old_name != field.name
        reuses_a_name = not old_name and field.name in old.names
        if is_renamed or reuses_a_name:
            return False
    same_time_unit: bool = old.field(0).type == new.field(0).type
    return same_time_unit
