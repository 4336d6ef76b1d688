"""The file that an image message becomes, and where the rows of an image or a cloud lie."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Collection
from typing import Any

import numpy as np

from thadam_ros.model.arrays import Array, Ints, owners_of, ranks_of
from thadam_ros.system.process import import_extra

_MAGICS = {b"\xff\xd8\xff": "jpg", b"\x89PNG": "png", b"II*\0": "tiff", b"MM\0*": "tiff"}
_AS_PNG = ("rgb8", "bgr8", "rgba8", "bgra8", "mono8", "8UC1", "8UC3", "mono16", "16UC1")
_NAMED = re.compile(r"(rgba|bgra|rgb|bgr|mono|bayer_[a-z]{4})(8|16)")
_CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_OPENCV = re.compile(r"(8[US]|16[US]|32[SF]|64F)C(\d{0,3})")
RAW_COLUMNS = ["encoding", "height", "width", "step", "is_bigendian"]
ImageMessage = dict[str, Any]
"""`data`, and either the `RAW_COLUMNS` or `format`."""
_DEPTH_HEAD = struct.Struct("<iff")
"""What `compressedDepth` has before its image: a format, and two numbers that give metres."""
_RVL_HEAD = struct.Struct("<II")
_MAX_PIXELS = 2**27


def holds_images(columns: Collection[str]) -> bool:
    """Whether these are the columns of an image. Foxglove's is always little-endian."""
    return "format" in columns or {*columns, "is_bigendian"} >= set(RAW_COLUMNS)


def image_file(message: ImageMessage) -> tuple[str, bytes]:
    """The extension and the content for a message of either type. Raises ValueError."""
    if message.get("encoding") is not None:
        return _encoded(raw_pixels(message), message["encoding"])
    content = bytes(message["data"] or b"")
    if not is_compressed_depth(message):
        return extension_of(content) or "bin", content
    is_float = message["format"].startswith("32FC1")
    if not is_float and extension_of(image := content[_DEPTH_HEAD.size :]) == "png":
        return "png", image
    return _encoded(depth_pixels(message), "32FC1" if is_float else "16UC1")


def is_compressed_depth(message: ImageMessage) -> bool:
    """Whether it has the form of the transport `compressedDepth`."""
    is_named = "compresseddepth" in (message["format"] or "").lower()
    return is_named and not extension_of(message["data"] or b"")


def row_step(declared: int, rows: int, row_bytes: int, size: int) -> int:
    """How far apart the rows are in `size` bytes. Raises ValueError if that cannot be told.

    Drivers often declare 0, or the size of the whole. Bytes that are just enough fit only one way.
    """
    if size == rows * row_bytes or (rows == 1 and size >= row_bytes):
        return row_bytes
    if declared < row_bytes or size < (rows - 1) * declared + row_bytes:
        raise ValueError(
            f"{size:,} bytes are not {rows:,} rows of {row_bytes:,} bytes, {declared:,} apart"
        )
    return declared


def extension_of(content: bytes) -> str | None:
    """That of the format which some bytes begin as."""
    return next((name for magic, name in _MAGICS.items() if content.startswith(magic)), None)


def _encoded(pixels: Array, encoding: str) -> tuple[str, bytes]:
    stream = io.BytesIO()
    if encoding not in _AS_PNG:
        np.save(stream, pixels, allow_pickle=False)
        return "npy", stream.getvalue()
    if encoding.startswith("bgr") or encoding == "8UC3":  # OpenCV's order is BGR.
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    _pillow().fromarray(np.ascontiguousarray(pixels)).save(stream, "PNG", compress_level=3)
    return "png", stream.getvalue()


def _pillow() -> Any:
    return import_extra("PIL.Image", "pillow", "reading and writing PNG")


def depth_pixels(message: ImageMessage) -> Array:
    """Millimetres, or the metres of a `32FC1` image with NaN for no depth. Raises ValueError."""
    content = message["data"] or b""
    image = content[_DEPTH_HEAD.size :]
    is_png = extension_of(image) == "png"
    if not (is_png or message["format"].rstrip().endswith("rvl")):
        raise ValueError("its compressedDepth data is neither PNG nor RVL")
    values = _png_pixels(image) if is_png else _rvl_pixels(image)
    if not message["format"].startswith("32FC1"):
        return values
    _, scale, offset = _DEPTH_HEAD.unpack_from(content)
    with np.errstate(all="ignore"):
        metres = np.where(values > 0, scale / (values - np.float64(offset)), np.nan)
    return metres.astype(np.float32)


def _png_pixels(content: bytes) -> Array:
    pillow = _pillow()
    try:
        return np.asarray(pillow.open(io.BytesIO(content), formats=["PNG"]))
    except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ValueError(f"its PNG cannot be read: {error}") from None


def _rvl_pixels(content: bytes) -> Array:
    """RVL has counts of empty and of filled pixels in turn, and each filled one as a change."""
    width, height = _RVL_HEAD.unpack_from(content.ljust(_RVL_HEAD.size, b"\0"))
    if not 0 < width * height <= _MAX_PIXELS:
        raise ValueError(f"its RVL data claims {width:,} by {height:,} pixels")
    numbers = _rvl_numbers(content[_RVL_HEAD.size :])
    is_filled = np.zeros(width * height, bool)
    is_change = np.zeros(len(numbers), bool)
    pixel = place = 0
    while pixel < len(is_filled):
        empty, filled = [*numbers[place : place + 2].tolist(), 0, 0][:2]
        pixel += empty + filled
        place += 2 + filled
        if place > len(numbers) or pixel > len(is_filled):
            raise ValueError("its RVL data does not fit its size")
        is_filled[pixel - filled : pixel] = is_change[place - filled : place] = True
    changes = numbers[is_change]
    pixels = np.zeros(len(is_filled), np.uint16)
    pixels[is_filled] = np.cumsum((changes >> 1) ^ -(changes & 1))
    return pixels.reshape(height, width)


def _rvl_numbers(content: bytes) -> Ints:
    """Each has three bits in a nibble, lowest first, and the fourth bit says that more follow."""
    words = np.frombuffer(content, "<u4", len(content) // 4).astype(np.int64)
    nibbles = (words[:, None] >> np.arange(28, -1, -4) & 15).ravel()
    lengths = np.diff(np.flatnonzero(nibbles < 8), prepend=-1)
    parts = (nibbles[: lengths.sum()] & 7) << 3 * np.minimum(ranks_of(lengths), 10)
    return np.bincount(owners_of(lengths), parts).astype(np.int64)


def raw_pixels(message: ImageMessage) -> Array:
    """Rows, columns and any channels. An encoding that is not known gives all of its bytes."""
    height = message["height"]
    step = message["step"]
    data = bytes(message["data"] or b"")
    kind, channels = _pixel_type(message["encoding"])
    dtype = np.dtype(("<", ">")[bool(message.get("is_bigendian"))] + kind)
    width = message["width"] if channels else step or message["width"]
    if not (height and width):
        raise ValueError(f"it has {height} rows of {width} pixels")
    step = row_step(
        step or width * (not channels), height, width * max(channels, 1) * dtype.itemsize, len(data)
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
