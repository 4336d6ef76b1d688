"""A topic's images as a video that a browser plays, with each frame at its own time."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thadam_ros.images.footage import Footage
from thadam_ros.images.pictures import Converter, Decoder, Picture, Size
from thadam_ros.images.video import Encoding, encoding_video
from thadam_ros.model.arrays import Ints, nanoseconds, to_numpy
from thadam_ros.model.errors import IncompleteError, Problem, UsageError, unread
from thadam_ros.model.findings import counted, format_span
from thadam_ros.model.times import SECOND
from thadam_ros.questions.output import check_output, replacing_output
from thadam_ros.source.needs import Beyond, Needed
from thadam_ros.source.source import Source
from thadam_ros.timing.offsets import Offsets

_H264 = Encoding("libx264", "yuv420p", {"crf": "20", "preset": "veryfast", "bf": "0"})
_TICKS_A_SECOND = 10_000
_TICK = SECOND // _TICKS_A_SECOND


class _Take(NamedTuple):
    """The selected images of one run, and their times in ticks from the first."""

    recording: str
    positions: Ints
    ticks: Ints


def write_clip(source: Source, topic: str, path: Path) -> str:
    """Write the selected images, with runs and recordings end to end. Returns what was written."""
    check_output(path)
    source.load(Needed.named([topic], beyond=Beyond.NOTHING))
    with Footage(source, topic) as footage:
        source.name_absent(footage.table)
        takes = list(_takes(source, footage))
        steps = np.concatenate([[], *(np.diff(own.ticks) for own in takes)])
        usual = int(np.median(steps)) if len(steps) else _TICKS_A_SECOND
        problems: list[Problem] = []
        pictures = _pictures(footage, topic, takes, usual, problems)
        first = next(pictures, None)
        if not first and problems:
            raise IncompleteError(*problems)
        if not first:
            raise UsageError(f"the selection has no image of {topic}")
        # H.264 needs even numbers of pixels.
        converter = Converter(Size(*(own + own % 2 for own in first[1].size)))
        rate = Fraction(_TICKS_A_SECOND, usual)
        count = 0
        with (
            replacing_output(path) as draft,
            encoding_video(draft, _H264, converter.size, rate, Fraction(1, _TICKS_A_SECOND)) as add,
        ):
            for tick, picture in chain([first], pictures):
                colours = converter.shaded(picture) if picture.is_depth else converter.rgb(picture)
                add(converter.yuv(colours), tick - first[0])
                count += 1
    source.problems += problems
    return f"{counted(count, 'frame')} in {format_span((tick - first[0] + usual) * _TICK)}"


def _takes(source: Source, footage: Footage) -> Iterator[_Take]:
    """Stamps say best when each was taken, if they rise and do not jump."""
    parts = source.selected_runs(footage.table, ["_header_time"])
    for (recording, _), own in groupby(parts, lambda part: (part.recording, part.run.number)):
        columns = [
            [
                to_numpy(part.rows["_position"]),
                part.steady_times,
                nanoseconds(part.rows["_header_time"]),
            ]
            for part in own
        ]
        positions, times, stamps = np.hstack(columns)
        if (np.diff(stamps) > 0).all() and Offsets([(times, stamps)]).is_unbroken:
            times = stamps
        ranks = np.arange(len(times))
        ticks = np.maximum.accumulate((times - times[0] + _TICK // 2) // _TICK - ranks) + ranks
        yield _Take(recording, positions, ticks)


def _pictures(
    footage: Footage, topic: str, takes: list[_Take], pause: int, problems: list[Problem]
) -> Iterator[tuple[int, Picture]]:
    decoder = Decoder(topic)
    start = 0
    number = 0
    for recording, positions, ticks in takes:
        for tick, message in zip(
            ticks.tolist(), footage.messages(recording, positions), strict=True
        ):
            try:
                picture = decoder.decode(message)
            except ValueError as error:
                problems.append(unread(None, f"{topic}: image {number} is left out: {error}"))
            else:
                yield start + tick, picture
            number += 1
        start += int(ticks[-1]) + pause
