"""What `--start`, `--end` and `--last` select of a recording."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

from thadam_ros.model.errors import UsageError
from thadam_ros.model.options import Moment, parse_duration
from thadam_ros.model.times import DAY, LATEST, SECOND, YEAR_2000, format_time
from thadam_ros.timing.timeline import Stretches, Timeline, intersection

_LARGEST_COUNT = 10**6
"""A whole number below this is meant as seconds, unless the recording ends as early."""
_SMALLEST_WALL_TIME = 10**17
"""Seconds, milliseconds and microseconds since 1970 are all below this."""


def stretches_of(
    timeline: Timeline,
    start: Moment | None,
    end: Moment | None,
    last: int | None = None,
    within: Stretches = ((-LATEST, LATEST),),
) -> Stretches:
    """The steady times that are selected. A log time is taken in each run that has it."""
    stretches = timeline.stretches_between(
        start if isinstance(start, int) else -LATEST, end if isinstance(end, int) else LATEST
    )
    offsets = [
        min(timeline.start + parse_duration(moment), LATEST) if isinstance(moment, str) else default
        for moment, default in ((start, -LATEST), (end, LATEST))
    ]
    stretches = intersection(intersection(stretches, within), [(offsets[0], offsets[1])])
    if last is not None and stretches:
        first = min(timeline.end, stretches[-1][1]) - last
        stretches = intersection(stretches, [(max(first, -LATEST), LATEST)])
    return stretches


def check_moments(
    start: Moment | None, end: Moment | None, spans: Sequence[tuple[int, int]]
) -> None:
    """Refuse a number that is a log time of no recording. `spans` has the ends of each one's."""
    for moment in (start, end):
        if isinstance(moment, int) and moment > 0 and spans:
            is_start = moment is start
            if all(_cannot_be_meant(moment, is_start, *span) for span in spans):
                raise UsageError(_remedy(moment, min(spans)[0], max(last for _, last in spans)))


def _cannot_be_meant(moment: int, is_start: bool, first: int, last: int) -> bool:
    if last >= YEAR_2000:
        # It may have begun in 1970, or with a stray time.
        return moment < _SMALLEST_WALL_TIME and not 0 < first <= moment
    if moment >= YEAR_2000:
        return is_start
    could_be_offset = moment < first and moment <= last - first
    return could_be_offset or (moment < _LARGEST_COUNT and last >= SECOND // 10)


def _remedy(moment: int, first: int, last: int) -> str:
    is_whole = moment < _LARGEST_COUNT or (moment % 1000 and moment < _SMALLEST_WALL_TIME)
    typed = str(moment) if is_whole else f"{Decimal(moment).scaleb(-9).normalize():f}"
    remedy = f"for an offset into it, write {typed}s"
    if first - DAY <= moment * SECOND <= last + DAY and last >= YEAR_2000:
        remedy = f"for seconds since 1970, write {moment}.0"
    elif moment > last:
        remedy = "give a log time within it, or an offset such as 10s"
    return (
        f"a time with no unit counts from 1970, and the log times here are from "
        f"{format_time(first)} to {format_time(last)}; {remedy}"
    )
