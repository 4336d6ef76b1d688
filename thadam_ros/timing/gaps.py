"""What a gap is: a silence that is too long for a topic which keeps a steady rate.

`check` and the node report gaps, and a question holds no sample across one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from thadam_ros.model.arrays import Ints, Mask, offsets_of
from thadam_ros.model.findings import (
    MAX_SPANS,
    Episodes,
    Finding,
    finding,
    format_rate,
    format_span,
)
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.timing.losses import IN_A_HEAP, SHORTEST_GAP, base_interval

GRACE = 2 * SECOND
"""How long a recorder may take to connect to every topic, unless the rules say otherwise."""

_FIRST_INTERVALS = 50
FEWEST_INTERVALS = 15
_GROUP = 10
_GROUPED_INTERVALS = 200
_TOLERANCE = 0.3
_STEADY_SHARE = 0.9
_SLOW_FACTOR = 1.8
"""A little under 2, so that a halved rate is found in spite of jitter."""
_DROP_SPAN = 10 * SECOND
_DROP_INTERVALS = 5
GAP_FACTOR = 5
_LONG_SILENCE = SECOND
_MAX_KEPT = 1_000_000


@dataclass(frozen=True)
class Period:
    """Steady times during which everything was being recorded: a run, or a node run's part of it.

    A pause ends one period and begins another of the same `node_run`.
    """

    start: int
    end: int
    grace: int = 0
    node_run: int = 0
    run: int = 1

    @property
    def _margin(self) -> int:
        """Half of a short period is still judged."""
        return min(self.grace, (self.end - self.start) // 4)

    @property
    def judged_start(self) -> int:
        """When the recorder has had time to connect to every topic."""
        return self.start + self._margin

    @property
    def judged_end(self) -> int:
        """Until when every topic should still be heard."""
        return self.end - self._margin

    def judged(self, times: Ints) -> Ints:
        """Those of these rising times that are judged."""
        first = np.searchsorted(times, self.judged_start)
        return times[first : np.searchsorted(times, self.judged_end, "right")]


class RisingTimes:
    """Makes log times that never go back, as those of two publishers can by a little."""

    def __init__(self) -> None:
        self.latest = -LATEST

    def of(self, times: Ints) -> Ints:
        """The next times, each raised to the greatest before it."""
        rising: Ints = np.maximum(np.maximum.accumulate(times), self.latest)
        if len(rising):
            self.latest = int(rising[-1])
        return rising


class FirstStamps:
    """The stamps that a stream begins with. They show its rate, however unevenly it arrives."""

    def __init__(self) -> None:
        self.stamps: Ints = np.zeros(0, np.int64)

    def add(self, stamps: Ints) -> None:
        """Take in those of the next messages."""
        if wanted := _GROUPED_INTERVALS + 1 - len(self.stamps):
            self.stamps = np.append(self.stamps, stamps[:wanted])


class Cadence:
    """Learns a stream's interval from its first messages, and then finds its gaps and slowdowns.

    An interval is judged once the next ten seconds are known, since a slowdown is not many gaps.
    """

    def __init__(
        self,
        period: Period,
        on_gaps: Callable[[Ints], None] = lambda _: None,
        sent: FirstStamps | None = None,
    ) -> None:
        """`on_gaps` is told when each gap begins, even within the grace. `sent` is kept ahead."""
        self.count = 0
        self.first = 0
        self.last = 0
        self.longest = 0
        """The longest time between two messages."""
        self.interval: int | None = None
        """The usual nanoseconds between messages, if the stream is steady."""
        self.is_even = False
        """Whether each interval is near that, and not only the mean of ten."""
        self.is_patchy = False
        """Whether it keeps to a beat but misses much of it, as events seen in a camera's do too."""
        self.longest_allowed = SHORTEST_GAP
        """The longest silence that is no gap."""
        self.gaps = Episodes()
        self.drops = Episodes()
        self.slowest = 0.0
        """The rate in Hz during the slowdowns."""
        self._period = period
        self._on_gaps = on_gaps
        self._sent = sent
        self._is_known = False
        self._last_judged = 0
        """The interval before those that wait."""
        self._waiting: Ints = np.zeros(0, np.int64)
        self._slow_until = -LATEST
        self._long_silences: list[int] = []

    def add(self, times: Ints) -> None:
        """Take in the next rising log times."""
        if not len(times):
            return
        if not self.count:
            self.first = self.last = int(times[0])
        self.longest = max(self.longest, int(np.diff(times, prepend=self.last).max()))
        self.count += len(times)
        self.last = int(times[-1])
        if self._is_known and self.interval is None:
            return
        self._waiting = np.concatenate([self._waiting[-_MAX_KEPT:], times])
        if not self._is_known:
            self._learn(is_last=False)
        self._judge(is_last=False)

    def finish(self, end: int | None = None) -> None:
        """Judge what is left. `end` is that of its period, if that was not known."""
        if end is not None:
            self._period = replace(self._period, end=end)
        if not self._is_known:
            self._learn(is_last=True)
        self._judge(is_last=True)

    def _learn(self, is_last: bool) -> None:
        """A recorder's first messages can come in a heap, so those after the grace count too."""
        judged = self._period.judged(self._waiting)
        if len(judged) <= _GROUPED_INTERVALS and not is_last:
            return
        self._is_known = True
        grouped = judged[: _GROUPED_INTERVALS + 1]
        for times in (self._waiting, judged):
            self.interval = self.interval or _usual_interval(times, _FIRST_INTERVALS, grouped)
        self.is_even = self.interval is not None
        if self.interval:
            self.longest_allowed = max(GAP_FACTOR * self.interval, SHORTEST_GAP)
        elif of_group := _usual_interval(grouped[::_GROUP], _FIRST_INTERVALS, grouped[::_GROUP]):
            # A driver or a network delivers it in small heaps.
            self.interval = max(of_group // _GROUP, 1)
            self.longest_allowed = max(2 * of_group, SHORTEST_GAP)
        elif base_interval(grouped):
            self.is_patchy = True
            self.interval = _mean_interval(grouped)
            self.longest_allowed = max(2 * _GROUP * self.interval, SHORTEST_GAP)
        elif self._sent and len(grouped) > FEWEST_INTERVALS:
            self._learn_from(self._sent.stamps, grouped)

    def _learn_from(self, stamps: Ints, arrivals: Ints) -> None:
        """Stamps that keep a beat count if the messages come at about their pace."""
        even = _usual_interval(stamps, _GROUPED_INTERVALS, stamps)
        interval = even or (base_interval(stamps) and _mean_interval(stamps))
        if interval and abs(_mean_interval(arrivals) - interval) <= _TOLERANCE * interval:
            self.interval = interval
            self.is_patchy = not even
            between_heaps = int(np.sort(np.diff(arrivals))[-3])
            self.longest_allowed = max(2 * _GROUP * interval, 2 * between_heaps, SHORTEST_GAP)

    def _judge(self, is_last: bool) -> None:
        times = self._waiting
        if self.interval is None or len(times) < 2:
            return
        intervals = np.diff(times)
        is_slow = intervals >= _SLOW_FACTOR * self.interval
        ready = len(intervals)
        if not is_last:
            in_time = int(np.searchsorted(times, times[-1] - _DROP_SPAN))
            ready = max(min(in_time, ready - _DROP_INTERVALS), 0)
        slow = np.flatnonzero(is_slow[:ready])
        if len(slow):
            around = np.concatenate([[self._last_judged], intervals, [0]])
            # A topic that has slowed down can still fall silent.
            stands_out = intervals[slow] > GAP_FACTOR * np.maximum(around[slow], around[slow + 2])
            self._note_gaps(slow[~self._note_drops(slow, is_slow) | stands_out])
        if ready:
            self._last_judged = int(intervals[ready - 1])
        self._waiting = times[ready:]

    def _note_drops(self, slow: Ints, is_slow: Mask) -> Mask:
        """Which of the slow intervals lie in ten seconds whose median interval is slow."""
        times = self._waiting
        ends = np.maximum(np.searchsorted(times, times[slow] + _DROP_SPAN), slow + _DROP_INTERVALS)
        is_whole = ends < len(times)
        ends = np.minimum(ends, len(times) - 1)
        totals = offsets_of(is_slow)
        begins_drop = is_whole & (2 * (totals[ends] - totals[slow]) > ends - slow)
        # Messages that come in pairs have as many slow intervals, at their full rate.
        mean_intervals = (times[ends] - times[slow]) / (ends - slow)
        begins_drop &= mean_intervals > (1 + _TOLERANCE) * (self.interval or 0)
        if begins_drop.any():
            first = slow[begins_drop]
            rates = (ends[begins_drop] - first) * SECOND / (times[ends[begins_drop]] - times[first])
            self.slowest = self.slowest or float(np.median(rates))
        until = np.maximum.accumulate(np.where(begins_drop, times[ends], self._slow_until))
        self._slow_until = int(until[-1])
        in_drop: Mask = times[slow] < until
        self.drops.add(times[slow[in_drop]], times[slow[in_drop] + 1])
        return in_drop

    def _note_gaps(self, slow: Ints) -> None:
        starts = self._waiting[slow]
        ends = self._waiting[slow + 1]
        self._on_gaps(starts[ends - starts > self.longest_allowed])
        period = self._period
        judged = np.minimum(ends, period.judged_end) - np.maximum(starts, period.judged_start)
        is_gap = judged > self.longest_allowed
        self.gaps.add(starts[is_gap], ends[is_gap])
        lengths = (ends - starts)[is_gap]
        longest = [*self._long_silences, *lengths[lengths > _LONG_SILENCE].tolist()]
        self._long_silences = sorted(longest)[-MAX_SPANS:]

    @property
    def starts_late(self) -> bool:
        """Whether a steady stream was silent at the period's start."""
        return self.first - self._period.judged_start > self.longest_allowed

    @property
    def ends_early(self) -> bool:
        """Whether a steady stream was silent at the period's end."""
        return self._period.judged_end - self.last > self.longest_allowed

    @property
    def _comes_in_bursts(self) -> bool:
        """Whether it is silent more than once, and for much of the period."""
        silences = list(self._long_silences)
        silences += [self.first - self._period.start] if self.starts_late else []
        silences += [self._period.end - self.last] if self.ends_early else []
        return len(silences) > 1 and 3 * sum(silences) > self._period.end - self._period.start

    def is_steady(self, is_stamped: bool) -> bool:
        """Whether the stream has a rate to keep, if its kind can have one."""
        if is_stamped:
            return self.interval is not None and not self.is_patchy
        # A sensor stamps its messages. Without stamps, only a long and even flow looks like one.
        return self.is_even and self.count > _FIRST_INTERVALS and not self._comes_in_bursts

    def findings(self, topic: str, name: str = "") -> Iterator[Finding]:
        """What a steady topic did wrong, or the stream on it that has this `name`."""
        assert self.interval
        period = self._period
        subject = f"{name or topic} ({format_rate(SECOND / self.interval)})"
        if self.starts_late:
            message = f"{subject} starts {format_span(self.first - period.start)} late"
            yield finding("late_start", topic, message, Episodes.of(period.start, self.first))
        if self.gaps:
            yield finding("gap", topic, f"{subject} {describe_gaps(self.gaps)}", self.gaps)
        if self.drops:
            message = f"{subject} slows to {format_rate(self.slowest)}"
            yield finding("rate_drop", topic, message, self.drops)
        if self.ends_early:
            message = f"{subject} stops {format_span(period.end - self.last)} before the end"
            yield finding("early_end", topic, message, Episodes.of(self.last, period.end))


class Expiry:
    """How long the samples of one stream hold: until the next one, or else until a gap begins."""

    def __init__(
        self,
        periods: Iterable[Iterable[Ints]] = (),
        is_steady: Callable[[Cadence], bool] = lambda _: False,
    ) -> None:
        """Each period has blocks of times, and is taken to end with its last sample."""
        self.first_limit = LATEST
        """How far back its first sample reaches."""
        silences = [np.array([[LATEST], [LATEST]])]
        for blocks in periods:
            starts: list[Ints] = []
            finder = GapFinder(starts.append)
            for block in blocks:
                finder.add(block)
            if is_steady(cadence := finder.finish()):
                # The silences before its first sample and after its last are gaps too.
                self.first_limit = min(self.first_limit, cadence.longest_allowed)
                own = np.concatenate([*starts, [cadence.last]])
                silences.append(np.stack([own, np.full(len(own), cadence.longest_allowed)]))
        every = np.hstack(silences)
        self._starts, self._limits = every[:, np.argsort(every[0])]

    def limits(self, times: Ints) -> Ints:
        """How far a sample reaches into the silence that begins at each of these times."""
        places = np.searchsorted(self._starts, times)
        return np.where(self._starts[places] == times, self._limits[places], LATEST)


class GapFinder:
    """Finds where the gaps of one stream begin, if its period is taken to be its own span."""

    def __init__(self, on_gaps: Callable[[Ints], None]) -> None:
        self._on_gaps = on_gaps
        self._rising = RisingTimes()
        self._cadence: Cadence | None = None

    def add(self, block: Ints) -> None:
        """Take in the next times, of which there is one at least."""
        if self._cadence is None:
            self._cadence = Cadence(Period(int(block[0]), LATEST // 2, GRACE), self._on_gaps)
        before = self._rising.latest
        times = self._rising.of(block)
        self._cadence.add(times[times > np.append(before, times[:-1])])

    def finish(self) -> Cadence:
        """Tell of the last gaps, and return its cadence."""
        assert self._cadence
        self._cadence.finish(self._cadence.last)
        return self._cadence


def _mean_interval(times: Ints) -> int:
    return int(times[-1] - times[0]) // (len(times) - 1)


def _usual_interval(times: Ints, most: int, wider: Ints) -> int | None:
    """The median of the first intervals, if nearly all are near it. `wider` shows up a heap."""
    intervals = np.diff(times[: most + 1])
    if len(intervals) < FEWEST_INTERVALS:
        return None
    median = int(np.median(intervals))
    if median < IN_A_HEAP and len(wider) > 1 and _mean_interval(wider) > 2 * median:
        return None
    is_near = np.abs(intervals - median) <= _TOLERANCE * median
    return median if median > 0 and is_near.mean() >= _STEADY_SHARE else None


def describe_gaps(gaps: Episodes) -> str:
    """The end of a sentence on a stream's silences."""
    if gaps.count == 1:
        return f"is silent for {format_span(gaps.longest)}"
    return f"falls silent {gaps.count:,} times, for up to {format_span(gaps.longest)}"
