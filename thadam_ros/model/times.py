"""Times as nanoseconds since 1970, and reading them exactly."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

SECOND = 10**9
NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND}
DAY = 86_400 * SECOND
YEAR_2000 = 946_684_800 * SECOND
"""A time before this is taken to be simulated."""
EARLIEST = -(2**63)
LATEST = 2**63 - 1

_EPOCH = datetime(1970, 1, 1)
_MAX_EXPONENT = 20
"""A number with a greater power of ten is past LATEST in any unit, so it is not scaled."""
_OFFSET = r"[Zz]|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?"
_RFC3339 = re.compile(
    rf"(\d{{4}})-(\d\d)-(\d\d)[Tt ](\d\d):(\d\d):([0-5]\d|60)(?:\.(\d+))?({_OFFSET})?", re.ASCII
)
_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,60}|\.\d{1,60})([eE][+-]?\d{1,3})?", re.ASCII)


def offset_seconds(text: str) -> int:
    """The seconds that a UTC offset such as +02:00 is ahead of UTC."""
    if not re.fullmatch(_OFFSET, text):
        raise ValueError(f"{text!r} is not a UTC offset; write one like '+02:00' or 'Z'")
    if text in "Zz":
        return 0
    minutes = text[3:].removeprefix(":") or "0"
    seconds = int(text[1:3]) * 3600 + int(minutes) * 60
    return -seconds if text[0] == "-" else seconds


@dataclass(frozen=True)
class TimeFormat:
    """How a payload spells a time. With no `unit`, numbers are ns and text may be RFC 3339."""

    unit: str | None = None
    default_offset: str | None = None

    @property
    def scale(self) -> int | None:
        """Nanoseconds in one unit; None if numbers are not expected."""
        return NANOSECONDS.get(self.unit or "ns")

    def parse(self, value: str | int | Decimal) -> int | None:
        """The time in nanoseconds, or None if `value` is not one."""
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            time = self._from_text(value) if self.unit in (None, "rfc3339") else None
        else:
            number = Decimal(value)
            if self.scale is None or not number.is_finite() or number.adjusted() > _MAX_EXPONENT:
                return None
            time = round(number * self.scale)
        return time if time is not None and abs(time) <= LATEST else None

    def _from_text(self, text: str) -> int | None:
        match = _RFC3339.fullmatch(text)
        if not match:
            return None
        offset = match[8] or self.default_offset
        if not offset:
            return None
        year, month, day, hour, minute, second = map(int, match.groups()[:6])
        try:
            since = datetime(year, month, day, hour, minute) - _EPOCH
        except ValueError:
            return None
        seconds = since.days * 86_400 + since.seconds + second - offset_seconds(offset)
        fraction = match[7] or ""
        return seconds * SECOND + int(fraction.ljust(9, "0")[:9])


def format_time(nanoseconds: int) -> str:
    """A time as RFC 3339 text in UTC, to the millisecond."""
    moment = _EPOCH + timedelta(microseconds=nanoseconds // 1000)
    return moment.isoformat(timespec="milliseconds") + "Z"


def date_of(time: int) -> str:
    """The day of a log time in UTC, such as 2026-06-01."""
    return format_time(time).partition("T")[0]
