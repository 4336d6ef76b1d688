"""A camera's pictures in one episode, as a video with one picture for each frame."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from thadam_ros.images.footage import Footage
from thadam_ros.images.pictures import (
    DEPTH_SHIFT,
    FARTHEST,
    Converter,
    Decoder,
    Frame,
    Picture,
    Size,
)
from thadam_ros.images.video import Encoding, encoding_video
from thadam_ros.model.arrays import Array, Ints
from thadam_ros.model.errors import UsageError
from thadam_ros.training.config import SMALLEST_SIDE, Feature, VideoOptions
from thadam_ros.training.statistics import count_levels

_KEY_FRAME_EVERY = 2
"""Training reads frames at random, and each read decodes from a key frame."""
_AV1_PRESET = 12
_LOSSLESS = "lossless=1"
_SAME_SHAPE = 0.01


class PictureError(Exception):
    """The pictures of these frames cannot be used."""

    def __init__(self, frames: range, why: str) -> None:
        super().__init__(why)
        self.frames = frames


class Look(NamedTuple):
    """What a camera's pictures are in the whole dataset. The first of them decides."""

    first: Size
    size: Size
    is_depth: bool


class Shot(NamedTuple):
    """A camera's video of one episode, and how many of its pixels have each value."""

    path: Path
    look: Look
    levels: Array


class _Converted(NamedTuple):
    """The picture of some frames, as the statistics have it and as the encoder does."""

    frames: range
    look: Look
    pixels: Array
    frame: Frame


class Camera:
    """One of a dataset."""

    def __init__(
        self, topic: str, feature: Feature, footage: Footage, options: VideoOptions, rate: Fraction
    ) -> None:
        self.topic = topic
        self.look: Look | None = None
        """Set it once a shot is in the dataset."""
        self._feature = feature
        self._footage = footage
        self._options = options
        self._rate = rate
        self._decoder = Decoder(topic)

    def shoot(self, recording: str, positions: Ints, path: Path) -> Shot:
        """Write the images at these positions as a video. Raises PictureError."""
        pictures = self._pictures(recording, positions)
        first = next(pictures)
        look = first.look
        levels: Any = 0
        with encoding_video(path, self._encoding(look), look.size, self._rate) as add:
            for frames, _, pixels, frame in chain([first], pictures):
                levels += len(frames) * count_levels(pixels)
                for number in frames:
                    add(frame, number)
        return Shot(path, look, levels)

    def _pictures(self, recording: str, positions: Ints) -> Iterator[_Converted]:
        """Each image once. At one that cannot be used, it finds how many follow, and raises."""
        firsts = np.flatnonzero(np.diff(positions, prepend=-1)).tolist()
        messages = self._footage.messages(recording, positions[firsts])
        look = self.look
        converter = None
        failure: PictureError | None = None
        for (first, end), message in zip(
            pairwise([*firsts, len(positions)]), messages, strict=True
        ):
            try:
                picture = self._decoder.decode(message)
                look = look or self._look_of(picture)
                converter = converter or Converter(look.size)
                pixels, frame = self._converted(picture, look, converter)
            except ValueError as error:
                failure = failure or PictureError(range(first, end), str(error))
                failure.frames = range(failure.frames.start, end)
                continue
            if failure:
                break
            yield _Converted(range(first, end), look, pixels, frame)
        if failure:
            raise failure

    def _look_of(self, picture: Picture) -> Look:
        feature = self._feature
        size = Size(*feature.size) if feature.size else picture.size
        is_depth = picture.is_depth if feature.depth is None else feature.depth
        is_odd = size.width % 2 or size.height % 2
        if min(size) < SMALLEST_SIDE or (is_odd and self._options.codec == "h264" and not is_depth):
            raise UsageError(
                f"{self.topic} would be a video of {size} pixels, which cannot be encoded; give it "
                f"a size of even numbers from {SMALLEST_SIDE}"
            )
        return Look(picture.size, size, is_depth)

    def _converted(self, picture: Picture, look: Look, converter: Converter) -> tuple[Array, Frame]:
        if picture.size != look.first:
            change = f"its size has changed from {look.first} to {picture.size}"
            stretch = (
                picture.size.width * look.first.height / picture.size.height / look.first.width
            )
            if abs(stretch - 1) > _SAME_SHAPE:
                raise ValueError(f"{change}, which is another shape")
            if not self._feature.size:
                raise ValueError(f"{change}; give the camera a size to have both scaled")
        if look.is_depth:
            millimetres = converter.millimetres(picture)
            return millimetres, converter.coded(millimetres)
        if picture.is_depth and self._feature.depth is None:
            raise ValueError("it holds depth, and the camera's first picture does not")
        rgb = converter.rgb(picture)
        return rgb.to_ndarray(), converter.yuv(rgb)

    def _encoding(self, look: Look) -> Encoding:
        """Frames stay in order, so that one episode's video can follow another's."""
        common = {"g": str(_KEY_FRAME_EVERY)}
        if look.is_depth:
            settings = f"{_LOSSLESS}:bframes=0:open-gop=0:log-level=none"
            return Encoding("libx265", "gray12le", common | {"x265-params": settings})
        common["crf"] = str(self._options.crf)
        if self._options.codec == "h264":
            return Encoding("libx264", "yuv420p", common | {"bf": "0"})
        return Encoding("libsvtav1", "yuv420p", common | {"preset": str(_AV1_PRESET)})

    def description(self, fps: float) -> dict[str, Any]:
        """Its entry among the features of `info.json`."""
        assert self.look
        width, height = self.look.size
        is_depth = self.look.is_depth
        channels = 1 if is_depth else 3
        codec = "hevc" if is_depth else self._options.codec
        video: dict[str, Any] = {"height": height, "width": width, "channels": channels, "fps": fps}
        video |= {"codec": codec, "pix_fmt": self._encoding(self.look).form}
        info: dict[str, Any] = {f"video.{name}": value for name, value in video.items()}
        info |= {"video.g": _KEY_FRAME_EVERY, "video.crf": self._options.crf}
        info |= {"video.preset": _AV1_PRESET if codec == "av1" else None}
        info |= {"has_audio": False, "is_depth_map": is_depth}
        if is_depth:
            info |= {
                "depth_unit": "mm",
                "video.extra_options": {"x265-params": _LOSSLESS},
                "video.depth_min": 0.0,
                "video.depth_max": FARTHEST / 1000,
                "video.shift": DEPTH_SHIFT / 1000,
                "video.use_log": True,
            }
        shape = {"shape": [height, width, channels], "names": ["height", "width", "channels"]}
        return {"dtype": "video", **shape, "info": info}
