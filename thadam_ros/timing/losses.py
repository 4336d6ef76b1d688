"""Messages that are missing here and there, told from intervals that are whole multiples of one."""

from __future__ import annotations

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.findings import Episodes, format_rate
from thadam_ros.model.times import SECOND

_FIRST_INTERVALS = 200
_FEWEST_INTERVALS = 30
_TOLERANCE = 0.25
_FITTING_SHARE = 0.9
_SINGLE_SHARE = 0.15
_LONGEST_LOSS = 20
"""A silence of more than this many mean intervals is a gap, unless it is also short."""
SHORTEST_GAP = SECOND // 5
IN_A_HEAP = SECOND // 500
"""Messages that were held up together come closer than this."""
_FEWEST_LOSSES = 5
_LEAST_SHARE = 0.01
_FEWEST_IN_A_SPELL = 20
_SPELL_SHARE = 0.05
_MILD_SLOWDOWN = 0.4
_PATTERNS_OF_A_RATE = 2


def base_interval(times: Ints) -> int | None:
    """The interval at which these were sent, if nearly all others are multiples of it."""
    intervals = np.diff(times)
    if len(intervals) < _FEWEST_INTERVALS:
        return None
    short = np.quantile(intervals, _SINGLE_SHARE / 2)
    singles = intervals[(intervals > short / 2) & (intervals < 1.6 * short)]
    if len(singles) < _SINGLE_SHARE * len(intervals):
        return None
    base = int(singles.mean())
    multiples = intervals / base
    if base < IN_A_HEAP and multiples.mean() > 1 / _SINGLE_SHARE:
        return None
    fits = np.abs(multiples - np.rint(multiples)) <= _TOLERANCE
    return base if fits.mean() >= _FITTING_SHARE else None


class Losses:
    """Counts what one stream misses, on one clock."""

    def __init__(self) -> None:
        self.interval: int | None = None
        self.received = 0
        self.missing = 0
        self.when = Episodes()
        self._received_by_first = 0
        self._received_by_last = 0
        self._fitting = 0
        self._longest = 0.0
        self._patterns: set[tuple[int, int]] = set()
        """A few of the ways in which it has gone: so many came, and then so many did not."""
        self._is_known = False
        self._waiting: Ints = np.zeros((2, 0), np.int64)

    def add(self, times: Ints, log_times: Ints) -> None:
        """Take in the next messages, by their times on that clock."""
        if self._is_known and not self.interval:
            return
        self._waiting = np.hstack([self._waiting, [times, log_times]])
        if self._is_known or self._waiting.shape[1] > _FIRST_INTERVALS:
            self.count_waiting()

    def count_waiting(self) -> None:
        """Count all that it has been given, though that may be too little to learn from."""
        times, log_times = self._waiting
        if not self._is_known:
            self._is_known = True
            first = times[: _FIRST_INTERVALS + 1]
            self.interval = base_interval(first)
            if self.interval:
                mean = np.minimum(np.diff(first), _LONGEST_LOSS * self.interval).mean()
                self._longest = max(_LONGEST_LOSS * mean, SHORTEST_GAP) / self.interval
        self._waiting = self._waiting[:, -1:].copy()
        if not self.interval:
            return
        multiples = np.diff(times) / self.interval
        odd = np.flatnonzero(np.abs(multiples - 1) > _TOLERANCE)
        whole = np.rint(multiples[odd])
        fits = np.abs(multiples[odd] - whole) <= _TOLERANCE
        self._fitting += len(multiples) - int((~fits).sum())
        # A message that is merely late is made up for by the short intervals after it.
        self.missing += int((whole[(whole >= 0) & (whole <= self._longest)] - 1).sum())
        is_loss = fits & (whole > 1) & (whole <= self._longest)
        if len(lost := odd[is_loss]):
            if len(self._patterns) <= _PATTERNS_OF_A_RATE:
                came = np.diff(self.received + lost + 1, prepend=self._received_by_last)
                patterns = zip(came.tolist(), (whole[is_loss] - 1).tolist(), strict=True)
                self._patterns |= set(list(patterns)[not self.when :])
            if not self.when:
                self._received_by_first = self.received + int(lost[0])
            self._received_by_last = self.received + int(lost[-1]) + 1
            self.when.add(log_times[lost], log_times[lost + 1])
        self.received += len(multiples)

    @property
    def is_measured(self) -> bool:
        """Whether the stream has kept to its interval well enough for a count."""
        return bool(self.received) and self._fitting >= _FITTING_SHARE * self.received

    @property
    def share(self) -> float:
        """How much of what was sent is missing."""
        return max(self.missing, 0) / max(self.received + self.missing, 1)

    @property
    def is_lossy(self) -> bool:
        """Whether that is more than the odd one."""
        is_spell = self.when.count >= _FEWEST_IN_A_SPELL and self._share_meanwhile >= _SPELL_SHARE
        return is_spell or (self.when.count >= _FEWEST_LOSSES and self.share >= _LEAST_SHARE)

    @property
    def _share_meanwhile(self) -> float:
        """How much is missing from the first loss to the last."""
        missing = max(self.missing, 0)
        return missing / max(self._received_by_last - self._received_by_first + missing, 1)

    @property
    def is_regular(self) -> bool:
        """Whether it leaves out beats as evenly as can be, like a lower rate on the same ticks."""
        return len(self._patterns) <= _PATTERNS_OF_A_RATE

    def account_for(self, drops: Episodes, slowest: float) -> bool:
        """Whether a stream's slowdowns, to this rate in Hz, are only the worst of these losses."""
        is_mild = slowest * (self.interval or 0) > _MILD_SLOWDOWN * SECOND
        return is_mild and 2 * drops.count < self.when.count

    def describe(self, subject: str) -> str:
        """What is missing, in words."""
        assert self.interval
        sent = self.received + self.missing + 1
        share = f"{self.share:.0%}" if self.share >= _LEAST_SHARE else "under 1%"
        message = (
            f"{subject} ({format_rate(SECOND / self.interval)}) misses {share} of its "
            f"messages here and there: {self.missing:,} of {sent:,}"
        )
        if 4 * self.share < 3 * self._share_meanwhile:
            message += f", which is {self._share_meanwhile:.0%} while it lasts"
        return message
