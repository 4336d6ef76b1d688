"""Writing MP4 files with PyAV: encoding frames, and joining videos without encoding them again."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from thadam_ros.images.pictures import Frame, Size, pyav
from thadam_ros.model.errors import ThadamError
from thadam_ros.system.disk import Closing

_BT601 = 6
_LIMITED_RANGE = 1
"""FFmpeg's numbers for what `Converter.yuv` gives."""


class Encoding(NamedTuple):
    """An encoder of FFmpeg, the format that it is given, and its options."""

    encoder: str
    form: str
    options: Mapping[str, str]


@contextmanager
def _failing_plainly() -> Iterator[None]:
    try:
        yield
    except pyav().FFmpegError as error:
        raise ThadamError(f"a video cannot be written: {error.strerror}") from error


class _Output(Closing):
    """An MP4 that is whole once it is `finish`ed. Its index comes first, for streaming."""

    def __init__(self, path: Path) -> None:
        self.container = pyav().open(str(path.absolute()), "w", "mp4", {"movflags": "faststart"})

    def finish(self) -> None:
        with _failing_plainly():
            self.container.close()

    def close(self) -> None:
        with suppress(ThadamError):  # Whatever came first is the error to tell.
            self.finish()


@contextmanager
def encoding_video(
    path: Path, encoding: Encoding, size: Size, rate: Fraction, tick: Fraction | None = None
) -> Iterator[Callable[[Frame, int], None]]:
    """Gives a function that adds a frame at so many ticks, which by default are frames."""
    os.environ.setdefault("SVT_LOG", "0")  # Or each video prints a page of AV1's settings.
    with _failing_plainly(), _Output(path) as output:
        stream = output.container.add_stream(encoding.encoder, rate, dict(encoding.options))
        stream.width, stream.height = size
        stream.pix_fmt = encoding.form
        stream.codec_context.time_base = stream.time_base = tick = tick or 1 / rate
        if encoding.form.startswith("yuv"):
            stream.codec_context.colorspace = _BT601
            stream.codec_context.color_range = _LIMITED_RANGE

        def mux(packets: list[Any]) -> None:
            for packet in packets:
                packet.duration = round(1 / rate / packet.time_base)
                output.container.mux(packet)

        def add(frame: Frame, ticks: int) -> None:
            frame.time_base = tick
            frame.pts = ticks
            frame.pict_type = 0  # A JPEG would otherwise ask for a key frame.
            mux(stream.encode(frame))

        yield add
        mux(stream.encode())
        output.finish()


class JoinedVideo(_Output):
    """Videos of one encoding and rate, end to end."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        super().__init__(path)
        self.frames = 0
        self.size = 0
        """The bytes of all that it was given."""
        self._rate = rate
        self._stream: Any = None

    def append(self, path: Path, count: int) -> None:
        """Add a video, which must have just this many frames, each in its place."""
        numbers = []
        with _failing_plainly(), pyav().open(str(path.absolute())) as video:
            (stream,) = video.streams.video
            if self._stream is None:
                self._stream = self.container.add_stream_from_template(stream, opaque=True)
                self._stream.time_base = stream.time_base
            period = 1 / self._rate / stream.time_base
            for packet in (own for own in video.demux(stream) if own.size):
                numbers.append(packet.pts / period)
                packet.pts += int(self.frames * period)
                packet.dts += int(self.frames * period)
                packet.stream = self._stream
                self.container.mux(packet)
        # LeRobot would give the wrong pictures, with no error.
        if numbers != list(range(count)):
            raise ThadamError(f"the encoder did not give {count:,} frames, each at its time")
        self.frames += count
        self.size += path.stat().st_size
