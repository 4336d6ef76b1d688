"""When a stream of samples is there for an episode, and how long each of its samples holds.

Samples expire as in any question. But a sensor has a rate however little of it there is, and so
have commands that flow through the demonstrations, although they pause between those.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_high

import numpy as np

from thadam_ros.evaluation.columns import Column
from thadam_ros.join.inputs import Matching
from thadam_ros.join.neighbours import Neighbours, SampleIndex
from thadam_ros.model.arrays import Ints
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.timing.gaps import GAP_FACTOR, Cadence, Period
from thadam_ros.timing.losses import SHORTEST_GAP

PROMPT = SECOND
"""A stream whose next sample comes this soon after an episode's start is taken to start with it."""
_NEAR_SAMPLES = 100


@dataclass
class Stream:
    """Columns of one feature that have the same samples."""

    feature: str
    columns: Sequence[Column]
    offset: int
    is_sensor: bool
    flow_limit: int = LATEST
    """How long a sample holds, if it is no sensor and flows through the episodes."""

    @property
    def topic(self) -> str:
        """What its signals begin with."""
        return self.columns[0].bound.signal.source.text

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.topic if self.columns[1:] else self.columns[0].label

    @property
    def matching(self) -> Matching:
        """That of all its columns."""
        return self.columns[0].matching

    def learn_flow(self, episodes: Iterable[tuple[SampleIndex, Period]]) -> None:
        """It flows if it keeps a rate through at least half of these."""
        limits = []
        for index, period in episodes:
            cadence = _cadence(index, period)
            is_throughout = 2 * (cadence.last - cadence.first) >= period.end - period.start
            is_prompt = cadence.first - period.start <= PROMPT
            flows = cadence.is_steady(is_stamped=False) and (is_throughout or is_prompt)
            limits.append(cadence.longest_allowed if flows else LATEST)
        found = [own for own in limits if own < LATEST]
        self.flow_limit = median_high(found) if found and 2 * len(found) >= len(limits) else LATEST


class Feed:
    """One stream in one episode."""

    def __init__(
        self, stream: Stream, index: SampleIndex, period: Period, is_latched: bool
    ) -> None:
        self.stream = stream
        self._index = index
        self._period = period
        self._times = _times_of(index)
        if stream.matching.tolerance is not None:
            self._limit = stream.matching.tolerance
        elif is_latched:
            self._limit = LATEST
        else:
            self._limit = self._sensor_limit() if stream.is_sensor else stream.flow_limit

    def _sensor_limit(self) -> int:
        if (cadence := _cadence(self._index, self._period)).interval:
            return cadence.longest_allowed
        first, last = np.searchsorted(self._times, [self._period.start, self._period.end])
        steps = np.sort(np.diff(self._times[max(first - _NEAR_SAMPLES, 0) : last + _NEAR_SAMPLES]))
        usual = int(steps[(len(steps) - 1) // 2]) if len(steps) else 0
        return max(GAP_FACTOR * usual, SHORTEST_GAP)

    def first_frame(self) -> int:
        """The time from which the episode has it. A sensor that is long out is not waited for."""
        start = self._period.start
        before, _, limits = self.around(np.array([start]))
        if before.exists[0] and before.ages[0] <= limits[0]:
            return start
        place = np.searchsorted(self._times, start + self.stream.offset, "right")
        following = (
            int(self._times[place]) - self.stream.offset if place < len(self._times) else LATEST
        )
        is_out = self.stream.is_sensor and following - start > PROMPT
        return start if before.exists[0] and (is_out or following > self._period.end) else following

    def last_frame(self, run_end: int) -> int:
        """The last time at which it needs nothing from beyond the end of its run."""
        last = int(self._times[-1]) if len(self._times) else run_end
        is_blended = self.stream.matching.method == "linear"
        lacks_next = is_blended and run_end - last <= min(self._limit, PROMPT)
        return (last if lacks_next else run_end) - self.stream.offset

    def around(self, times: Ints) -> Neighbours:
        """The samples beside these frames."""
        around = self._index.around(times + self.stream.offset, None)
        usual = (
            around.limits if self.stream.matching.tolerance is None else np.full(len(times), LATEST)
        )
        return around._replace(limits=np.minimum(usual, self._limit))


def _times_of(index: SampleIndex) -> Ints:
    return index.by_time.open()[0] if index.by_time.count else np.zeros(0, np.int64)


def _cadence(index: SampleIndex, period: Period) -> Cadence:
    times = _times_of(index)
    first, last = np.searchsorted(times, [period.start, period.end], "right")
    cadence = Cadence(period)
    cadence.add(np.unique(times[first:last]))
    cadence.finish()
    return cadence
