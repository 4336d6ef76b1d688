"""A camera's images by their positions, straight from a bag or from a table that kept them.

A source is loaded without its bulky bytes, so only the images that are used are ever read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Needs
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.images.pictures import check_encoding
from thadam_ros.images.pixels import RAW_COLUMNS, ImageMessage, holds_images
from thadam_ros.model.arrays import Ints, to_numpy
from thadam_ros.model.errors import UsageError
from thadam_ros.source.source import Source
from thadam_ros.store.tables import StoredTable, VersionFolder, old_names_of, reconciled
from thadam_ros.system.disk import Closing
from thadam_ros.tables.raw_rows import RawRows

_COLUMNS = ("_position", "data", "format", *RAW_COLUMNS)
_BATCH_BYTES = 4 * 2**20

_Reader = Callable[[Ints], Iterator[pa.RecordBatch]]
"""Gives the rows at some rising positions, in order, and perhaps others."""


class Footage(Closing):
    """That of one topic. Making one raises UsageError if it has no images that can be converted."""

    def __init__(self, source: Source, topic: str) -> None:
        self.table = source.table(topic)
        if not holds_images(self.table.schema.names):
            raise UsageError(f"{topic} is neither an Image nor a CompressedImage")
        self._source = source
        self._topic = topic
        self._tables = source.by_recording(self.table)
        self._open = ExitStack()
        self._reader: tuple[str, _Reader] | None = None
        if "encoding" in self.table.schema.names:
            self._check_encodings()

    def _check_encodings(self) -> None:
        for part in self._source.selected_runs(self.table, ["encoding"]):
            try:
                for encoding in part.rows["encoding"].unique().drop_null().to_pylist():
                    check_encoding(encoding)
            except ValueError as error:
                raise UsageError(f"{self._topic} in {part.recording}: {error}") from None

    def close(self) -> None:
        self._open.close()
        self._reader = None

    def messages(self, recording: str, positions: Ints) -> Iterator[ImageMessage | None]:
        """The image at each position, or None if it cannot be read. A repeat is the same object."""
        read = self._reader_of(recording)
        for rising in np.split(positions, np.flatnonzero(np.diff(positions) < 0) + 1):
            wanted, counts = np.unique(rising, return_counts=True)
            found = _messages_at(wanted, read(wanted))
            for message, count in zip(found, counts.tolist(), strict=True):
                yield from [message] * count

    def _reader_of(self, recording: str) -> _Reader:
        if self._reader and self._reader[0] == recording:
            return self._reader[1]
        self.close()
        table = self._tables[recording]
        versions = [own for own in table.versions if own.files]
        if all("data" in own.schema.names for own in versions):
            self._reader = recording, _RowGroups(table, versions).rows
        elif bag := self._source.bag_of(self._source.info(recording)):
            definitions = bag_definitions(bag, self._source.definitions, Path())
            topic = next(table.batches(["_topic"], 1))["_topic"][0].as_py()
            rows = RawRows(topic, definitions, lambda _: _COLUMNS, with_blobs=True)
            self._reader = recording, partial(_rows_in_bag, self._open.enter_context(bag), rows)
        else:
            raise UsageError(
                f"the tables of {recording} do not hold the images of {self._topic}; give its bags "
                "or its incidents, or capture or convert it with its blobs"
            )
        return self._reader[1]


def _messages_at(wanted: Ints, batches: Iterator[pa.RecordBatch]) -> Iterator[ImageMessage | None]:
    done = 0
    for batch in batches:
        rows = batch.select([name for name in _COLUMNS if name in batch.schema.names])
        positions = to_numpy(rows["_position"])
        for row in np.flatnonzero(np.isin(positions, wanted)).tolist():
            if (place := int(np.searchsorted(wanted, positions[row]))) >= done:
                yield from [None] * (place - done)
                yield rows.slice(row, 1).to_pylist()[0]
                done = place + 1
    yield from [None] * (len(wanted) - done)


def _rows_in_bag(bag: Bag, raw: RawRows, wanted: Ints) -> Iterator[pa.RecordBatch]:
    for batch in bag.batches(int(wanted[0]) - 1, Needs(raw.takes), _BATCH_BYTES, int(wanted[-1])):
        yield from raw.rows(batch.keep(np.isin(batch.position, wanted)))


class _Group(NamedTuple):
    """A row group, and the positions that it spans."""

    first: int
    last: int
    version: VersionFolder
    path: Path
    number: int


class _RowGroups:
    """Those of one recording's table."""

    def __init__(self, table: StoredTable, versions: Sequence[VersionFolder]) -> None:
        self._schema = pa.schema([own for own in table.schema if own.name in _COLUMNS])
        self._groups = []
        for version, path in ((own, path) for own in versions for path in own.files):
            file = version.tree.open(path)
            for number in range(file.num_row_groups):
                positions = file.read_row_group(number, ["_position"])["_position"].to_numpy()
                self._groups.append(_Group(positions.min(), positions.max(), version, path, number))
        self._groups.sort(key=lambda own: own.first)

    def rows(self, wanted: Ints) -> Iterator[pa.RecordBatch]:
        for first, last, version, path, number in self._groups:
            if np.searchsorted(wanted, first) < np.searchsorted(wanted, last, "right"):
                names = old_names_of(version.schema, self._schema)
                group = version.tree.open(path).read_row_group(number, list(filter(None, names)))
                yield from (reconciled(own, names, self._schema) for own in group.to_batches())
