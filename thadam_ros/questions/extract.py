"""Finding a topic of images or points, and writing images as a folder of files with an index."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from thadam_ros.images.pixels import RAW_COLUMNS, holds_images, image_file
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, unread
from thadam_ros.questions.output import (
    Rows,
    check_new_folder,
    replacing_output,
    save_rows,
    write_parquet,
)
from thadam_ros.questions.points import MESSAGE_TIMES, is_cloud, is_scan
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.needs import Beyond, Needed
from thadam_ros.source.source import Source
from thadam_ros.store.tables import StoredTable

_OTHER_VIDEOS = (".avi", ".gif", ".mkv", ".mov", ".webm")


def find_bulky(source: Source, topic: str, others: Sequence[str] = ()) -> tuple[StoredTable, bool]:
    """A topic's table, and whether it holds points and not images. `others` are loaded too."""
    beyond = Beyond.NEIGHBOURS if others else Beyond.NOTHING
    source.load(
        Needed.named(
            [topic, *others], with_blobs=True, beyond=beyond, only_selected_values=not others
        )
    )
    table = source.table(topic)
    names = set(table.schema.names)
    has_points = is_scan(names) or is_cloud(names)
    if not (has_points or holds_images(names)):
        kinds = "an Image, a CompressedImage, a PointCloud2 or a LaserScan"
        raise UsageError(f"{topic} is not {kinds}; use export")
    if not is_scan(names) and "data" not in names:
        raise UsageError(
            f"{table.name} does not hold the bytes of {topic}; give the bag itself, "
            "or convert it with --with-blobs"
        )
    source.name_absent(table)
    return table, has_points


def write_images(source: Source, table: StoredTable, folder: Path) -> int:
    """Write each selected image and `index.parquet` into a new folder. Returns their number."""
    if folder.suffix.lower() in _OTHER_VIDEOS:
        raise UsageError(f"{folder} names a video that is not written; end it in .mp4")
    check_new_folder(folder)
    times = [(name, TIMESTAMP) for name in MESSAGE_TIMES]
    schema = pa.schema(
        [*times, *source.key_fields, ("frame_id", pa.string()), ("file", pa.string())]
    )
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with replacing_output(folder) as draft:
        draft.mkdir()
        index = Rows(schema, _write_each(source, table, draft, schema))
        save_rows(index, draft / "index.parquet", write_parquet)
        return sum(1 for _ in draft.iterdir()) - 1


def _write_each(
    source: Source, table: StoredTable, folder: Path, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    names = table.schema.names
    details = [name for name in (*RAW_COLUMNS, "format") if name in names]
    frame = TableShape(table.schema).frame
    number = 0
    for part in source.selected_runs(table, [*MESSAGE_TIMES, "data", *details, *frame]):
        rows = part.rows
        files: list[str | None] = []
        for row in range(len(rows)):
            message = rows.select(["data", *details]).slice(row, 1).to_pylist()[0]
            try:
                extension, content = image_file(message)
                files.append(f"{number:06d}.{extension}")
                (folder / f"{number:06d}.{extension}").write_bytes(content)
            except ValueError as error:
                source.problems.append(
                    unread(None, f"{table.dataset}: image {number} is left out: {error}")
                )
                files.append(None)
            number += 1
        columns = {"file": pa.array(files, pa.string()), "_recording": rows["_recording"]}
        columns["_run"] = pa.repeat(part.run.number, len(rows))
        columns["frame_id"] = rows[frame[0]] if frame else pa.nulls(len(rows), pa.string())
        columns |= {name: rows[name].cast(TIMESTAMP) for name in MESSAGE_TIMES}
        yield pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)
