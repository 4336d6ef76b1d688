"""What one pass of the log clock covers: its ends without the stray times, and its leaps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.batch import SPLIT_SHIFT
from thadam_ros.model.times import DAY, LATEST, SECOND, YEAR_2000
from thadam_ros.timing.leaps import Leap
from thadam_ros.timing.tracks import JITTER

_STRAY_DISTANCE = 60 * SECOND
_STRAY_FACTOR = 4
_MOST_STRAYS_TOGETHER = 20
_ZERO_FACTOR = 5
_SMALLEST_GUESSED_LEAP = 60 * SECOND
_LONGEST_USUAL_PAUSE = 600 * SECOND
_MOST_CHANCE = 0.02
_RHYTHM_TOLERANCE = 0.3
_TOLERANCES = SECOND // 200, SECOND // 40
_IN_RHYTHM_SHARE = 2 / 3


class Extent:
    """The log times of some stretches, of any topics, between which the clock was not set back."""

    def __init__(self, stretches: Array) -> None:
        stretches = stretches[np.argsort(stretches["low"], kind="stable")]
        reached = np.maximum.accumulate(stretches["high"])
        firsts = np.append(0, np.flatnonzero(stretches["low"][1:] - reached[:-1] > JITTER) + 1)
        lows = stretches["low"][firsts]
        highs = np.maximum.reduceat(stretches["high"], firsts)
        first, last = _body(lows, highs, np.add.reduceat(stretches["count"], firsts))

        self.start = int(lows[first])
        self.end = int(highs[last])
        self.silences = np.stack([highs[first:last], lows[first + 1 : last + 1]], axis=1)
        """The two ends of each time in which no topic had a message."""
        is_inside = (stretches["low"] >= self.start) & (stretches["high"] <= self.end)
        self.first_position = int(stretches["first_position"][is_inside].min())
        self.last_position = int(stretches["last_position"][is_inside].max())
        self.strays: Array = stretches[~is_inside]

    def are_wrong(self, positions: Ints, log_times: Ints) -> Mask:
        """Which log times cannot be true. A stray one may be, if it came before or after all."""
        is_early = (log_times < self.start) & (
            (positions > self.first_position) | (log_times < self.start - DAY) | (log_times == 0)
        )
        is_late = (log_times > self.end) & (
            (positions < self.last_position) | (log_times - DAY > self.end)
        )
        wrong: Mask = is_early | is_late
        return wrong


def _body(lows: Ints, highs: Ints, counts: Ints) -> tuple[int, int]:
    """The first and the last of some groups of messages that are not stray."""
    # Messages are logged at 0 until a simulated clock is first heard, however many they are.
    if len(lows) > 1 and highs[0] == 0:
        spacing = (highs[-1] - lows[1]) // counts[1:].sum()
        if lows[1] > _ZERO_FACTOR * spacing:
            first, last = _body(lows[1:], highs[1:], counts[1:])
            return first + 1, last + 1
    totals = np.cumsum(counts)
    first, last = np.searchsorted(totals, np.array([0.25, 0.75]) * totals[-1]).tolist()
    far = max(_STRAY_DISTANCE, _STRAY_FACTOR * (int(highs[last]) - int(lows[first])))
    flowing = np.flatnonzero((counts > _MOST_STRAYS_TOGETHER) & (highs - lows > JITTER))
    first = int(flowing.min(initial=first))
    last = int(flowing.max(initial=last))
    breaks = np.flatnonzero(lows[1:] - highs[:-1] > min(far, LATEST))
    return (
        int(breaks[breaks < first].max(initial=-1)) + 1,
        int(breaks[breaks >= last].min(initial=len(lows) - 1)),
    )


class Heard(NamedTuple):
    """One topic in one extent: its usual interval, and its stretches on each clock."""

    interval: int
    log_times: Array
    stamps: Array


def guess_leaps(extent: Extent, topics: Sequence[Heard], is_bag: bool) -> Iterator[Leap]:
    """The silences of all topics that were no silences, because the clock was set forward.

    A node knows of its leaps, so in what it has recorded only the leap out of 1970 is guessed.
    """
    for start, end in extent.silences.tolist():
        is_certain = start < YEAR_2000 <= end
        if not (is_bag or is_certain):
            continue
        crossings = [own for topic in topics if (own := _crossing(topic, start, end))]
        fastest = min(crossings, default=None)
        size = end - start - 1
        if fastest and fastest.excess > JITTER:
            in_rhythm = [own for own in crossings if own.fits(fastest.excess)]
            if len(in_rhythm) - 1 >= _IN_RHYTHM_SHARE * (len(crossings) - 1):
                size = min(size, fastest.excess)
                is_certain |= _shows_leap(in_rhythm, size)
        if is_certain or (end - start > DAY and not any(c.is_new_split for c in crossings)):
            yield Leap(start + (end - start - size) // 2, size)


class _Crossing(NamedTuple):
    """What one topic that was flowing did across a silence of all."""

    interval: int
    excess: int
    """How much longer than usual its next message took."""
    is_new_split: bool
    running_stamp: int | None
    """One of its stamps, if those went on as though there had been no silence."""

    @property
    def tolerance(self) -> int:
        return int(np.clip(_RHYTHM_TOLERANCE * self.interval, *_TOLERANCES))

    def fits(self, size: int) -> bool:
        """Whether it keeps its interval, once a leap of this size is taken out."""
        return abs(self.excess - size) <= self.tolerance


def _crossing(topic: Heard, start: int, end: int) -> _Crossing | None:
    stretches = topic.log_times
    place = int(np.searchsorted(stretches["first"], start, "right"))
    if not 0 < place < len(stretches) or stretches["last"][place - 1] < start - 2 * topic.interval:
        return None
    old, new = stretches[place - 1 : place + 1]
    excess = int(new["first"] - old["last"]) - topic.interval
    stamps = topic.stamps
    # The few messages that waited in a queue while the recorder stood still do not go on.
    across = stamps[(stamps["first_log_time"] <= start) & (stamps["last_log_time"] - JITTER > end)]
    lag = across["last_log_time"] - across["last"] - (across["first_log_time"] - across["first"])
    running = across["last"][(lag > excess // 2) & (across["high"] > across["low"])]
    is_new_split = old["last_position"] >> SPLIT_SHIFT != new["first_position"] >> SPLIT_SHIFT
    return _Crossing(
        topic.interval, excess, is_new_split, int(running[0]) if len(running) else None
    )


def _shows_leap(crossings: Sequence[_Crossing], size: int) -> bool:
    """Stamps that go on are proof, unless a simulator that was paused can have made them."""
    if stamps := [own.running_stamp for own in crossings if own.running_stamp]:
        return min(stamps) >= YEAR_2000
    # A recorder that is paused leaves topics in rhythm by chance, and always those of one rate.
    fastest = min(own.interval for own in crossings)
    slower = {
        round(own.interval / fastest): own for own in crossings if own.interval > 1.5 * fastest
    }
    chance = math.prod(min(2 * own.tolerance / own.interval, 1) for own in slower.values())
    smallest = _SMALLEST_GUESSED_LEAP if chance <= _MOST_CHANCE else _LONGEST_USUAL_PAUSE
    return size >= smallest - JITTER and not any(own.is_new_split for own in crossings)
