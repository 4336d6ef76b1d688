"""The ways to say when: a log time, or an offset into each recording."""

from __future__ import annotations

import re
from datetime import datetime, timedelta
from decimal import Decimal

from thadam_ros.model.options import parse_duration
from thadam_ros.model.times import LATEST, SECOND, TimeFormat, format_time

Moment = int | str
"""Nanoseconds since 1970, or as text such as `5000ns`, an offset from a recording's start."""
MomentLike = int | float | str | datetime | timedelta
DurationLike = int | float | str | timedelta


def duration_of(value: DurationLike) -> int:
    """The nanoseconds in text with a unit, a number of seconds or a timedelta. Or ValueError."""
    if isinstance(value, timedelta):
        return parse_duration(f"{value // timedelta(microseconds=1)}us")
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return parse_duration(f"{Decimal(str(value)):f}s")
    return parse_duration(value)


def parse_moment(value: object) -> Moment:
    """Raises ValueError with the remedy. A whole number is nanoseconds, and a fraction seconds."""
    if isinstance(value, timedelta):
        return f"{duration_of(value)}ns"
    text = value.isoformat() if isinstance(value, datetime) else str(value).strip()
    if re.fullmatch(r"[0-9.]+ ?[a-z]+", text):
        return f"{parse_duration(text)}ns"
    is_seconds = re.fullmatch(r"[0-9]+\.[0-9]*", text)
    is_other_fraction = not is_seconds and "." in text and ":" not in text
    time = None if is_other_fraction else TimeFormat("s" if is_seconds else None).parse(text)
    if time is None:
        raise ValueError(
            f"{value!r} is not a time; write an offset like 10s, whole nanoseconds, "
            "or one like 2026-01-31T12:00:00Z"
        )
    return time


def log_time_of(moment: Moment | None, recording_start: int | None) -> int | None:
    """The log time that a moment is in a recording."""
    if isinstance(moment, str):
        return min((recording_start or 0) + parse_duration(moment), LATEST)
    return moment


def are_reversed(start: Moment | None, end: Moment | None) -> bool:
    """Whether a start is after an end, whatever the recording."""
    if start is None or type(start) is not type(end):
        return False
    return (log_time_of(start, 0) or 0) > (log_time_of(end, 0) or 0)


def mistaken_offset(moment: Moment | None, start: int | None, end: int | None) -> str | None:
    """A warning, if a small number was probably meant as seconds into a recording."""
    if not isinstance(moment, int) or start is None or end is None or not 0 < moment < start:
        return None
    if moment < _LARGEST_MISTAKE:
        typed = str(moment)
        unit = "nanoseconds"
    elif moment < _LARGEST_MISTAKE * SECOND < start:
        typed = str(moment / SECOND)
        unit = "seconds"
    else:
        return None
    return (
        f"the time {typed} is in {unit} since 1970, and the recording runs from "
        f"{format_time(start)} to {format_time(end)}; for an offset into it, write {typed}s"
    )


_LARGEST_MISTAKE = 10**6
