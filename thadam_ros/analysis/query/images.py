"""An image topic as a folder of files, with an index."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.analysis.source import Source
from thadam_ros.analysis.tables import StoredTable
from thadam_ros.analysis.writing import Rows, drafting, save_rows, write_parquet
from thadam_ros.model.arrays import Array
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.signals.columns import column_named
from thadam_ros.system.extras import import_extra

MESSAGE_TIMES = ["_log_time", "_publish_time", "_header_time"]
_MAGICS = {b"\xff\xd8\xff": "jpg", b"\x89PNG": "png", b"II*\0": "tiff", b"MM\0*": "tiff"}
_AS_PNG = ("rgb8", "bgr8", "rgba8", "bgra8", "mono8", "8UC1", "8UC3", "mono16", "16UC1")
_NAMED = re.compile(r"(rgba|bgra|rgb|bgr|mono|bayer_[a-z]{4})(8|16)")
_CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_OPENCV = re.compile(r"(8[US]|16[US]|32[SF]|64F)C(\d{0,3})")
_RAW_COLUMNS = ["encoding", "height", "width", "step", "is_bigendian"]


def write_images(source: Source, table: StoredTable, folder: Path) -> int:
    """Write each selected image and `index.parquet` into a new folder. Returns their number."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and is not written over; name a new folder")
    recording = [("_recording", pa.string())] if len(source.spans) > 1 else []
    times = [(name, TIMESTAMP) for name in MESSAGE_TIMES]
    schema = pa.schema([*times, *recording, ("frame_id", pa.string()), ("file", pa.string())])
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with drafting(folder) as draft:
        draft.mkdir()
        index = Rows(schema, _write_each(source, table, draft, schema))
        return save_rows(index, draft / "index.parquet", write_parquet)


def _write_each(
    source: Source, table: StoredTable, folder: Path, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    names = table.schema.names
    details = _RAW_COLUMNS if "encoding" in names else []
    frame = column_named(names, "header.frame_id")
    number = 0
    for rows in source.selected_rows(
        table, [*MESSAGE_TIMES, "data", *details, *filter(None, [frame])]
    ):
        files: list[str | None] = []
        for row in range(len(rows)):
            message = rows.select(["data", *details]).slice(row, 1).to_pylist()[0]
            try:
                extension, content = _encoded(message) if details else _as_it_is(message["data"])
                files.append(f"{number:06d}.{extension}")
                (folder / f"{number:06d}.{extension}").write_bytes(content)
            except ValueError as error:
                source.problems.append(f"{table.dataset}: image {number} is left out: {error}")
                files.append(None)
            number += 1
        columns = {"file": pa.array(files, pa.string()), "_recording": rows["_recording"]}
        columns["frame_id"] = rows[frame] if frame else pa.nulls(len(rows), pa.string())
        columns |= {name: rows[name].cast(TIMESTAMP) for name in MESSAGE_TIMES}
        yield pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)


def _as_it_is(data: bytes | None) -> tuple[str, bytes]:
    content = bytes(data or b"")
    return next(
        (name for magic, name in _MAGICS.items() if content.startswith(magic)), "bin"
    ), content


def _encoded(message: dict[str, Any]) -> tuple[str, bytes]:
    pixels = _pixels(message)
    stream = io.BytesIO()
    if message["encoding"] not in _AS_PNG:
        np.save(stream, pixels, allow_pickle=False)
        return "npy", stream.getvalue()
    if message["encoding"].startswith("bgr"):
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    image = import_extra("PIL.Image", "pillow", "writing PNG")
    image.fromarray(np.ascontiguousarray(pixels)).save(stream, "PNG", compress_level=3)
    return "png", stream.getvalue()


def _pixels(message: dict[str, Any]) -> Array:
    """Rows, columns and any channels. An encoding that is not known gives all of its bytes."""
    height = message["height"]
    step = message["step"]
    data = bytes(message["data"] or b"")
    kind, channels = _pixel_type(message["encoding"])
    dtype = np.dtype(("<", ">")[bool(message["is_bigendian"])] + kind)
    width = message["width"] if channels else step
    row_bytes = width * max(channels, 1) * dtype.itemsize
    if not (height and width) or step < row_bytes or len(data) < (height - 1) * step + row_bytes:
        raise ValueError(
            f"{len(data):,} bytes are not {height} rows of {width} pixels, {step} bytes apart"
        )
    if not channels:  # Those such as NV12 have more planes after the first `height` rows.
        content = np.frombuffer(data, dtype)
        return content if len(data) % step else content.reshape(-1, step)
    shape = (height, width, channels)
    strides = (step, channels * dtype.itemsize, dtype.itemsize)
    pixels: Array = np.ndarray(shape, dtype, data, strides=strides).astype(dtype.newbyteorder("="))
    return pixels if channels > 1 else pixels[..., 0]


def _pixel_type(encoding: str) -> tuple[str, int]:
    """NumPy's code for a channel, and the number of channels; 0 if the encoding is not known."""
    if named := _NAMED.fullmatch(encoding):
        return f"u{int(named[2]) // 8}", _CHANNELS.get(named[1], 1)
    if general := _OPENCV.fullmatch(encoding):
        letter = {"U": "u", "S": "i", "F": "f"}[general[1][-1]]
        return f"{letter}{int(general[1][:-1]) // 8}", int(general[2] or 1)
    return "u1", 2 if encoding in ("yuv422", "yuv422_yuy2", "uyvy", "yuyv") else 0
