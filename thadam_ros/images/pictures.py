"""From an image message to a frame that an encoder takes: colours as RGB, or depth."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from thadam_ros.images.pixels import (
    ImageMessage,
    depth_pixels,
    extension_of,
    is_compressed_depth,
    raw_pixels,
    row_step,
)
from thadam_ros.model.arrays import Array
from thadam_ros.system.process import import_extra

Frame = Any
"""A `VideoFrame` of PyAV."""

FARTHEST = 2**16 - 1
"""The greatest depth, in millimetres."""
DEPTH_SHIFT = 1000
"""Depth is coded by the logarithm of its millimetres plus this, so near things get finer steps."""
DEPTH_CODES = 2**12

_DEPTH_ENCODINGS = ("16UC1", "32FC1", "64FC1")
_FORMATS = {
    **dict.fromkeys(("mono8", "8UC1"), "gray"),
    **dict.fromkeys(("mono16", *_DEPTH_ENCODINGS), "gray16le"),
    "rgb8": "rgb24",
    "rgba8": "rgba",
    **dict.fromkeys(("bgr8", "8UC3"), "bgr24"),  # OpenCV's order is BGR.
    **dict.fromkeys(("bgra8", "8UC4"), "bgra"),
    "rgb16": "rgb48le",
    "rgba16": "rgba64le",
    "bgr16": "bgr48le",
    "bgra16": "bgra64le",
    **{f"bayer_{order}8": f"bayer_{order}8" for order in ("rggb", "bggr", "gbrg", "grbg")},
    **{f"bayer_{order}16": f"bayer_{order}16le" for order in ("rggb", "bggr", "gbrg", "grbg")},
    **dict.fromkeys(("yuv422", "uyvy"), "uyvy422"),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), "yuyv422"),
    **{name: name for name in ("nv12", "nv21", "nv24")},
}
"""FFmpeg's name for each encoding of ROS that can be converted."""
_DECODERS = {"jpg": "mjpeg", "png": "png", "tiff": "tiff"}
_IN_PAIRS = ("bayer", "uyvy", "yuyv", "nv")
_JPEG_END = b"\xff\xd9"


def pyav() -> Any:
    """The package `av`."""
    return import_extra("av", "av", "video")


class Size(NamedTuple):
    """That of a picture, in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width} x {self.height}"


class Picture(NamedTuple):
    """A decoded image. One that `is_depth` has millimetres, and 0 where there is none."""

    frame: Frame
    is_depth: bool

    @property
    def size(self) -> Size:
        """Its own."""
        return Size(self.frame.width, self.frame.height)


def check_encoding(encoding: str) -> None:
    """Raise ValueError unless raw images of this encoding can be converted."""
    if encoding not in _FORMATS:
        raise ValueError(f"the encoding {encoding!r} cannot be converted to colours or depth")


class Decoder:
    """Decodes the images of one topic."""

    def __init__(self, topic: str) -> None:
        self._av = pyav()
        self._is_named_depth = "depth" in topic.lower()
        self._codecs: dict[str, Any] = {}

    def decode(self, message: ImageMessage | None) -> Picture:
        """Raises ValueError for what is missing or damaged, or cannot be converted."""
        if message is None:
            raise ValueError("its message cannot be read")
        if (encoding := message.get("encoding")) is not None:
            frame = self._raw(message, encoding)
        elif is_compressed_depth(message):
            encoding = "16UC1"
            frame = _frame_of(_millimetres(depth_pixels(message)), "gray16le")
        else:
            encoding, _, how = (message["format"] or "").partition(";")
            frame = self._compressed(message, encoding, how)
        is_deep = frame.format.name.startswith("gray16")
        return Picture(frame, is_deep and (encoding in _DEPTH_ENCODINGS or self._is_named_depth))

    def _raw(self, message: ImageMessage, encoding: str) -> Frame:
        check_encoding(encoding)
        if encoding.startswith("nv"):
            return _semi_planar(message, encoding)
        pixels = raw_pixels(message)
        is_depth = encoding in _DEPTH_ENCODINGS
        return _frame_of(_millimetres(pixels) if is_depth else pixels, _FORMATS[encoding])

    def _compressed(self, message: ImageMessage, encoding: str, how: str) -> Frame:
        content = message["data"] or b""
        name = _DECODERS.get(extension_of(content) or "")
        if name is None:
            raise ValueError(f"its format is {message['format']!r}, and it is no JPEG, PNG or TIFF")
        if name == "mjpeg" and content.endswith(b"\0") and _JPEG_END not in content:
            raise ValueError("its JPEG is cut short")
        try:
            if name not in self._codecs:
                self._codecs[name] = self._av.CodecContext.create(name, "r")
                self._codecs[name].options = {"err_detect": "explode"}
                self._codecs[name].thread_count = 1
            packet = self._av.Packet(content)
            packet.is_keyframe = True  # Or a PNG is added to the one before it.
            (frame,) = self._codecs[name].decode(packet)
        except (self._av.FFmpegError, ValueError):
            self._codecs.pop(name, None)
            raise ValueError("its compressed data is damaged") from None
        # image_transport compresses a mosaic as it is, and gives OpenCV the order that it names.
        if encoding.startswith("bayer") and frame.format.name.startswith("gray"):
            check_encoding(encoding)
            gray = "gray16le" if encoding.endswith("16") else "gray"
            return _frame_of(frame.to_ndarray(format=gray), _FORMATS[encoding])
        if "compressed rgb" in how:
            return _frame_of(frame.to_ndarray(format="rgb24"), "bgr24")
        return frame


def _millimetres(depths: Array) -> Array:
    """Floats are metres, and NaN or infinity stands for no depth."""
    if depths.dtype.kind != "f":
        return depths.astype(np.uint16, copy=False)
    known = np.where(np.isfinite(depths), depths, 0).clip(0, FARTHEST / 1000)
    millimetres: Array = np.rint(known * 1000).astype(np.uint16)
    return millimetres


def _frame_of(pixels: Array, form: str) -> Frame:
    height, width = pixels.shape[:2]
    rows = np.ascontiguousarray(pixels).reshape(height, -1).view(np.uint8)
    return _filled(Size(width, height), form, [rows])


def _semi_planar(message: ImageMessage, form: str) -> Frame:
    """The rows of luma are followed by those of both chromas: half as many, or twice as long."""
    size = Size(message["width"], message["height"])
    data = np.frombuffer(message["data"] or b"", np.uint8)
    count = 3 * size.height if form == "nv24" else size.height + size.height // 2
    if not size.width * size.height:
        raise ValueError(f"it has {size} pixels")
    step = row_step(message["step"], count, size.width, len(data))
    rows = np.resize(data, (count, step))
    chroma = rows[size.height :]
    chroma = chroma.reshape(size.height, -1)[:, : 2 * size.width] if form == "nv24" else chroma
    return _filled(size, form, [rows[: size.height, : size.width], chroma])


def _filled(size: Size, form: str, planes: list[Array]) -> Frame:
    if form.startswith(_IN_PAIRS) and (size.width % 2 or size.height % 2):
        raise ValueError(f"it has {size} pixels, and its encoding needs even numbers")
    frame = pyav().VideoFrame(*size, form)
    for plane, rows in zip(frame.planes, planes, strict=True):
        target = np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
        width = min(rows.shape[1], plane.line_size)
        target[:, :width] = rows[:, :width]
    return frame


class Converter:
    """Brings pictures to one size, and to an encoder's format."""

    def __init__(self, size: Size) -> None:
        self.size = size
        reformatter = pyav().video.reformatter.VideoReformatter
        self._to_rgb = reformatter()
        self._scaler = reformatter()
        self._to_yuv = reformatter()

    def rgb(self, picture: Picture) -> Frame:
        """Its colours. A JPEG's own YUV is not a video's, so all colours pass through these."""
        frame = self._to_rgb.reformat(picture.frame, format="rgb24")
        return self._scaler.reformat(frame, *self.size, interpolation="AREA")

    def yuv(self, rgb: Frame) -> Frame:
        """What a colour video holds: BT.601, in its limited range."""
        return self._to_yuv.reformat(
            rgb, format="yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG"
        )

    def millimetres(self, picture: Picture) -> Array:
        """Its depths. None is blended in scaling, as between near and far there is nothing."""
        if not picture.frame.format.name.startswith("gray16"):
            raise ValueError("it holds no depth")
        depths: Array = picture.frame.to_ndarray(format="gray16le")
        if picture.size == self.size:
            return depths
        columns, rows = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(picture.size, self.size, strict=True)
        )
        return depths[np.ix_(rows, columns)]

    def coded(self, millimetres: Array) -> Frame:
        """What a depth video holds."""
        return _frame_of(_depth_codes().take(millimetres), "gray12le")

    def shaded(self, picture: Picture) -> Frame:
        """Depth as colours to look at: near is bright, and no depth is black."""
        millimetres = self.millimetres(picture)
        shades = 255 * DEPTH_SHIFT // (millimetres // 2 + np.int32(DEPTH_SHIFT)) * (millimetres > 0)
        return self.rgb(Picture(_frame_of(shades.astype(np.uint8), "gray"), is_depth=False))


@cache
def _depth_codes() -> Array:
    shares = np.log1p(np.arange(FARTHEST + 1) / DEPTH_SHIFT) / math.log1p(FARTHEST / DEPTH_SHIFT)
    codes: Array = np.rint(shares * (DEPTH_CODES - 1)).astype(np.uint16)
    return codes
