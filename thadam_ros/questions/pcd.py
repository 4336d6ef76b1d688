"""Writing points as one binary PCD file, which PCL, Open3D and CloudCompare open."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, list_lengths, owners_of, ranks_of, scalars, to_numpy
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.findings import counted
from thadam_ros.questions.output import Rows
from thadam_ros.questions.points import ENVELOPE

_PLACE = ("x", "y", "z")
_FARTHEST_IN_32_BITS = 16_384
"""Up to so many metres, a float of 32 bits is right to a millimetre. Most readers want those."""


def write_pcd(scratch: Path, rows: Rows, stream: BinaryIO) -> str:
    """Its head must say how many points there are, so they wait in `scratch` first."""
    schema = pa.schema([own for own in rows.schema if own.name not in ENVELOPE])
    lengths = dict.fromkeys(schema.names, 1)
    count = 0
    farthest = 0.0
    path = str(scratch / "points")
    with pa.ipc.new_stream(path, schema) as spool:
        for batch in (own.select(schema.names) for own in rows.batches):
            spool.write_batch(batch)
            count += len(batch)
            for name in (own.name for own in schema if pa.types.is_list(own.type)):
                lengths[name] = int(list_lengths(batch[name]).max(initial=lengths[name]))
            for axis in (to_numpy(scalars(batch[name])) for name in _PLACE if name in lengths):
                farthest = np.abs(axis[np.isfinite(axis)]).max(initial=farthest)
    if not count:
        raise ThadamError("there are no points to write; check --start and --end")
    types = {own.name: _dtype(own, farthest) for own in schema}
    stream.write(_head(types, lengths, count).encode())
    record = np.dtype([(name, kind, (lengths[name],)) for name, kind in types.items()])
    with pa.OSFile(path) as file:
        for batch in pa.ipc.open_stream(file):
            points = np.empty(len(batch), record)
            for name in types:
                _fill(points[name], batch[name])
            stream.write(points.tobytes())
    return counted(count, "point")


def _dtype(field: pa.Field, farthest: float) -> np.dtype[Any]:
    kind = field.type.value_type if pa.types.is_list(field.type) else field.type
    if field.name in _PLACE and kind == pa.float64() and farthest < _FARTHEST_IN_32_BITS:
        return np.dtype("<f4")
    return (
        np.dtype("u1")
        if kind == pa.bool_()
        else to_numpy(pa.array([], kind)).dtype.newbyteorder("<")
    )


def _head(types: dict[str, np.dtype[Any]], lengths: dict[str, int], count: int) -> str:
    lines: dict[str, list[Any]] = {
        "VERSION": ["0.7"],
        "FIELDS": [re.sub(r"\W", "_", name, flags=re.ASCII) or "_" for name in types],
        "SIZE": [own.itemsize for own in types.values()],
        "TYPE": [own.kind.upper() for own in types.values()],
        "COUNT": list(lengths.values()),
        "WIDTH": [count],
        "HEIGHT": [1],
        "VIEWPOINT": [0, 0, 0, 1, 0, 0, 0],
        "POINTS": [count],
        "DATA": ["binary"],
    }
    return "".join(f"{key} {' '.join(map(str, values))}\n" for key, values in lines.items())


def _fill(target: Array, column: pa.Array) -> None:
    """What a point lacks is NaN, or else 0."""
    empty = np.nan if target.dtype.kind == "f" else 0
    counts = list_lengths(column) if pa.types.is_list(column.type) else np.ones(len(column), int)
    target[:] = empty
    target[owners_of(counts), ranks_of(counts)] = to_numpy(scalars(column), empty)
