"""Sorting any number of rows in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa

from thadam_ros.join.database import database, read_result

_FEW_BYTES = 24 * 2**20
"""Up to this much is sorted in memory, which is quicker than starting DuckDB."""
_MEMORY = "192MB"
"""Less than a user's query gets, since a join's values pass through memory beside it."""
_BATCH_ROWS = 32_768


def in_order(
    batches: Iterator[pa.RecordBatch], keys: Sequence[str], path: Path
) -> Iterator[pa.RecordBatch]:
    """Rows sorted by some columns, with nulls last. If they are many, they wait in a file."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size > _FEW_BYTES:
            with pa.ipc.new_stream(str(path), batch.schema) as writer:
                for own in chain(held, batches):
                    writer.write_batch(own)
            held.clear()
            yield from _sorted_file(path, keys)
    if held:
        rows = pa.Table.from_batches(held).combine_chunks()
        held.clear()
        rows = rows.sort_by([(key, "ascending") for key in keys])
        yield from filter(len, rows.to_batches(_BATCH_ROWS))


def _sorted_file(path: Path, keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with database(path.parent, "sorting", _MEMORY) as db, pa.OSFile(str(path)) as file:
        relation = db.from_arrow(pa.ipc.open_stream(file)).order(", ".join(keys))
        yield from read_result(relation, _BATCH_ROWS)
