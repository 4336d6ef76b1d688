"""A PointCloud2 topic as a table with a row for each point."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.analysis.query.images import MESSAGE_TIMES
from thadam_ros.analysis.source import Source
from thadam_ros.analysis.tables import StoredTable
from thadam_ros.analysis.writing import Rows
from thadam_ros.model.arrays import Array, make_list
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.signals.columns import column_named

_DATATYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))
_FIELD_PARTS = ("name", "offset", "datatype", "count")
_LAYOUT = ["height", "width", "point_step", "row_step", "is_bigendian", "data"]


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
    for rows in source.selected_rows(table, described):
        for cloud in rows.select(described).to_pylist():
            for field in _fields(*cloud.values(), for_text=for_text):
                dtype, is_list = types.get(field.name, (field.dtype, False))
                types[field.name] = (
                    np.promote_types(dtype, field.dtype),
                    is_list or field.length > 1,
                )
    recording = [("_recording", pa.string())] if len(source.spans) > 1 else []
    fields = [*((name, TIMESTAMP) for name in MESSAGE_TIMES), *recording, ("cloud", pa.int64())]
    for name, (dtype, is_list) in types.items():
        kind = pa.from_numpy_dtype(dtype)
        fields.append((name, pa.list_(kind) if is_list else kind))
    schema = pa.schema(fields)
    return Rows(schema, _points(source, table, described, schema, for_text))


def _fields(
    names: list[str], offsets: list[int], datatypes: list[int], counts: list[int], *, for_text: bool
) -> Iterator[_PointField]:
    """A name that is taken gets a suffix. Fields of no known type are left out."""
    taken = {*MESSAGE_TIMES, "_recording", "cloud"}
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
    number = 0
    for rows in source.selected_rows(table, [*MESSAGE_TIMES, *described, *_LAYOUT]):
        for row in range(len(rows)):
            cloud = rows.select([*described, *_LAYOUT]).slice(row, 1).to_pylist()[0]
            count = cloud["height"] * cloud["width"]
            try:
                fields = list(_fields(*(cloud[name] for name in described), for_text=for_text))
                if len(fields) < len(cloud[described[0]]):
                    source.problems.append(
                        f"{table.dataset}: a field of an unknown type is left out"
                    )
                values = {field.name: _read(cloud, field) for field in fields} if count else {}
            except ValueError as error:
                source.problems.append(f"{table.dataset}: cloud {number} is left out: {error}")
                values = {}
            if values:
                constants = {name: rows[name][row] for name in (*MESSAGE_TIMES, "_recording")}
                constants["cloud"] = pa.scalar(number)
                arrays = [
                    pa.repeat(constants[f.name], count).cast(f.type)
                    if f.name in constants
                    else _column(values.get(f.name), f.type, count)
                    for f in schema
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)
            number += 1


def _read(cloud: dict[str, Any], field: _PointField) -> Array:
    """A field's values, with a row for each point. Raises ValueError if they are not all there."""
    dtype = field.dtype.newbyteorder(">" if cloud["is_bigendian"] else "<")
    point_step = cloud["point_step"]
    row_bytes = cloud["width"] * point_step
    row_step = cloud["row_step"] if cloud["height"] > 1 else row_bytes
    data = bytes(cloud["data"] or b"")
    if field.offset + field.length * dtype.itemsize > point_step:
        raise ValueError(f"its field {field.name} does not fit in point_step")
    if row_step < row_bytes or len(data) < (cloud["height"] - 1) * row_step + row_bytes:
        raise ValueError("its data is shorter than its height, width and steps say")
    shape = (cloud["height"], cloud["width"], field.length)
    values: Array = np.ndarray(
        shape, dtype, data, field.offset, (row_step, point_step, dtype.itemsize)
    )
    return values.astype(field.dtype).reshape(-1, field.length)


def _column(values: Array | None, kind: pa.DataType, count: int) -> pa.Array:
    if values is None:
        return pa.nulls(count, kind)
    flat = pa.array(values.ravel())
    if pa.types.is_list(kind):
        flat = make_list(np.full(count, values.shape[1]), flat)
    return flat.cast(kind, safe=False)
