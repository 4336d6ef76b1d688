"""An image topic as a folder of files with an index, and a cloud topic as a table of points."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, make_list
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, unread
from thadam_ros.questions.images import RAW_COLUMNS, image_file, row_step
from thadam_ros.questions.output import Rows, replacing_output, save_rows, write_parquet
from thadam_ros.signals.columns import column_named
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.store.tables import StoredTable

_IMAGE_COLUMNS = ({"format"}, {"encoding", "height", "width", "step", "is_bigendian"})
_CLOUD_COLUMNS = {"height", "width", "point_step", "row_step", "is_bigendian"}
MESSAGE_TIMES = ["_log_time", "_publish_time", "_header_time"]
_DATATYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))
_FIELD_PARTS = ("name", "offset", "datatype", "count")
_LAYOUT = ["height", "width", "point_step", "row_step", "is_bigendian", "data"]


def find_bulky(source: Source, topic: str) -> tuple[StoredTable, bool]:
    """A topic's table, and whether it holds point clouds and not images."""
    source.load_named([topic], with_blobs=True)
    table = source.table(topic)
    names = set(table.schema.names)
    is_cloud = names >= _CLOUD_COLUMNS
    if not (is_cloud or any(names >= columns for columns in _IMAGE_COLUMNS)):
        raise UsageError(f"{topic} is not an Image, a CompressedImage or a PointCloud2; use export")
    if "data" not in names:
        raise UsageError(
            f"{table.name} does not hold the bytes of {topic}; give the bag itself, "
            "or convert it with --with-blobs"
        )
    source.name_absent(table)
    return table, is_cloud


def write_images(source: Source, table: StoredTable, folder: Path) -> int:
    """Write each selected image and `index.parquet` into a new folder. Returns their number."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and is not written over; name a new folder")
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
    frame = column_named(names, "header.frame_id")
    number = 0
    for part in source.selected_runs(
        table, [*MESSAGE_TIMES, "data", *details, *filter(None, [frame])]
    ):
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
        columns["frame_id"] = rows[frame] if frame else pa.nulls(len(rows), pa.string())
        columns |= {name: rows[name].cast(TIMESTAMP) for name in MESSAGE_TIMES}
        yield pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)


class _PointField(NamedTuple):
    """One field of a cloud's points."""

    name: str
    offset: int
    dtype: np.dtype[Any]
    length: int


def answer_points(source: Source, table: StoredTable, for_text: bool) -> Rows:
    """Each selected cloud's points. A field that only some clouds have is null in the others.

    `for_text` gives a colour that is packed into a float as an integer, since many of those floats
    are NaN, whose bits no text keeps.
    """
    described = [column_named(table.schema.names, f"fields.{part}") or "" for part in _FIELD_PARTS]
    if not all(described):
        raise UsageError(f"{table.name} lacks some of the columns under `fields`; keep them all")
    types: dict[str, tuple[np.dtype[Any], bool]] = {}
    for part in source.selected_runs(table, described):
        for cloud in part.rows.select(described).to_pylist():
            for field in _fields(*cloud.values(), for_text=for_text):
                dtype, is_list = types.get(field.name, (field.dtype, False))
                types[field.name] = (
                    np.promote_types(dtype, field.dtype),
                    is_list or field.length > 1,
                )
    fields = [
        *((name, TIMESTAMP) for name in MESSAGE_TIMES),
        *source.key_fields,
        ("cloud", pa.int64()),
    ]
    for name, (dtype, is_list) in types.items():
        kind = pa.from_numpy_dtype(dtype)
        fields.append((name, pa.list_(kind) if is_list else kind))
    schema = pa.schema(fields)
    return Rows(schema, _points(source, table, described, schema, for_text))


def _fields(
    names: list[str], offsets: list[int], datatypes: list[int], counts: list[int], *, for_text: bool
) -> Iterator[_PointField]:
    """A name that is taken gets a suffix. Fields of no known type are left out."""
    taken = {*MESSAGE_TIMES, "_recording", "_run", "cloud"}
    for name, offset, datatype, count in zip(names, offsets, datatypes, counts, strict=True):
        unique = name
        while unique in taken:
            unique += "_"
        taken.add(unique)
        if datatype in _DATATYPES:
            kind = _DATATYPES[datatype]
            is_colour = for_text and kind == "f4" and name in ("rgb", "rgba")
            yield _PointField(unique, offset, np.dtype("u4" if is_colour else kind), max(count, 1))


def _points(
    source: Source, table: StoredTable, described: list[str], schema: pa.Schema, for_text: bool
) -> Iterator[pa.RecordBatch]:
    for part, numbers in _numbered(source, table, [*MESSAGE_TIMES, *described, *_LAYOUT]):
        rows = part.rows
        for row, number in enumerate(numbers):
            cloud = rows.select([*described, *_LAYOUT]).slice(row, 1).to_pylist()[0]
            count = cloud["height"] * cloud["width"]
            try:
                fields = list(_fields(*(cloud[name] for name in described), for_text=for_text))
                if len(fields) < len(cloud[described[0]]):
                    source.problems.append(
                        unread(None, f"{table.dataset}: a field of an unknown type is left out")
                    )
                values = {field.name: _read(cloud, field) for field in fields} if count else {}
            except ValueError as error:
                source.problems.append(
                    unread(None, f"{table.dataset}: cloud {number} is left out: {error}")
                )
                values = {}
            if values:
                constants = {name: rows[name][row] for name in (*MESSAGE_TIMES, "_recording")}
                constants |= {"_run": pa.scalar(part.run.number), "cloud": pa.scalar(number)}
                arrays = [
                    pa.repeat(constants[f.name], count).cast(f.type)
                    if f.name in constants
                    else _column(values.get(f.name), f.type, count)
                    for f in schema
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _numbered(
    source: Source, table: StoredTable, names: Sequence[str]
) -> Iterator[tuple[RunRows, list[int]]]:
    """The selected messages, with each one's number in its recording, whatever is selected."""
    counts = Counter[str]()
    for part in source.runs(table, names):
        is_selected = source.spans[part.recording].holds(part.steady_times)
        yield (
            part.keep(is_selected),
            (counts[part.recording] + np.flatnonzero(is_selected)).tolist(),
        )
        counts[part.recording] += len(part.rows)


def _read(cloud: dict[str, Any], field: _PointField) -> Array:
    """A field's values, with a row for each point. Raises ValueError if they are not all there."""
    dtype = field.dtype.newbyteorder(">" if cloud["is_bigendian"] else "<")
    point_step = cloud["point_step"]
    data = bytes(cloud["data"] or b"")
    if field.offset + field.length * dtype.itemsize > point_step:
        raise ValueError(f"its field {field.name} does not fit in point_step")
    step = row_step(cloud["row_step"], cloud["height"], cloud["width"] * point_step, len(data))
    shape = (cloud["height"], cloud["width"], field.length)
    values: Array = np.ndarray(shape, dtype, data, field.offset, (step, point_step, dtype.itemsize))
    return values.astype(field.dtype).reshape(-1, field.length)


def _column(values: Array | None, kind: pa.DataType, count: int) -> pa.Array:
    if values is None:
        return pa.nulls(count, kind)
    flat = pa.array(values.ravel())
    if pa.types.is_list(kind):
        flat = make_list(np.full(count, values.shape[1]), flat)
    return flat.cast(kind, safe=False)
