"""A recording's time as every question sees it.

*Steady time* is log time with the runs laid end to end, the leaps taken out, and each time that
cannot be true moved to where its message is stored. So it never goes back, and a message's run
follows from it. In most recordings it is just the log time.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Array, Ints, Mask
from thadam_ros.model.times import LATEST, YEAR_2000
from thadam_ros.model.topics import CLOCK_TOPIC, is_tf_topic
from thadam_ros.timing.extent import Extent, Heard, guess_leaps
from thadam_ros.timing.leaps import Leap, Leaps
from thadam_ros.timing.runs import NEAR, Reset, find_log_resets, find_stamp_resets
from thadam_ros.timing.survey import Survey
from thadam_ros.timing.tracks import JITTER, STRETCH, Flow, ends_of, steps_between

Stretches = Sequence[tuple[int, int]]
"""Spans of time that include both their ends, in order and apart."""


class KnownLeap(NamedTuple):
    """A leap that a node has seen, with the position at which it did."""

    position: int
    start: int
    size: int


@dataclass(frozen=True)
class Run:
    """One run, between two steady times. Runs are numbered from 1."""

    number: int
    start: int
    end: int
    cause: str = ""
    """What went back to begin it: `log time`, `/clock` or `stamps`."""
    fall: int = 0
    """How far that went back."""
    leaps: Leaps = field(default_factory=Leaps)
    """Those of the log clock, since it was last set back."""
    shift: int = 0

    def steady_times(self, log_times: Ints) -> Ints:
        """The steady times of some of its log times that are true."""
        return self.leaps.steady_times(log_times) + self.shift

    def log_times(self, steady_times: Ints) -> Ints:
        """What the log clock showed at some of its steady times."""
        return self.leaps.log_times(steady_times - self.shift)


@dataclass
class _Pass:
    """One pass of the log clock, which ends when that is set back."""

    extent: Extent
    leaps: Leaps
    shift: int

    def steady(self, log_time: int) -> int:
        return self.leaps.steady(log_time) + self.shift

    @property
    def start(self) -> int:
        return self.steady(self.extent.start)

    @property
    def end(self) -> int:
        return self.steady(self.extent.end)


class _Handover(NamedTuple):
    """How one topic's messages change runs, between two steady times around a reset."""

    first: int
    last: int
    run_start: int
    positions: Ints
    is_new: Mask
    """For the messages before all those positions, and then from each on."""


class Timeline:
    """Made from a survey of the whole recording, so that no selection changes it."""

    def __init__(
        self, survey: Survey, is_bag: bool = True, known_leaps: Sequence[KnownLeap] = ()
    ) -> None:
        flows = {topic: Flow(track) for topic, track in survey.log_times.items()}
        stamps = {topic: Flow(track) for topic, track in survey.stamps.items()}
        resets = find_log_resets(flows)
        self.cuts = np.array([_last_position_before(own, flows) for own in resets], np.int64)
        """The last position of each pass of the log clock but the last."""
        self._own_cuts = {topic: _cuts_of(topic, resets, self.cuts) for topic in flows}
        self.is_shuffled = any(flow.is_shuffled for flow in flows.values())
        self.is_out_of_order = self.is_shuffled or any(
            _has_other_falls(topic, flow, resets) for topic, flow in flows.items()
        )
        """Whether some topic's log times go back where no run begins."""
        self.are_cuts_clean = not resets or not (
            self.is_out_of_order or any((own != self.cuts).any() for own in self._own_cuts.values())
        )
        """Whether `cuts` alone say which pass each message is in."""

        self.clock_topic = _clock_topic(stamps)
        """The topic whose times best show a simulator's clock, if there is one."""
        self._passes: list[_Pass] = []
        self._lay_out(flows, stamps, is_bag, known_leaps)
        self._landmarks = self._true_landmarks(survey) if self.has_strays else None
        self.runs = self._find_runs(resets, stamps)
        self._handovers: dict[str, list[_Handover]] = {}
        self._handovers = {
            topic: list(self._find_handovers(topic, flow)) for topic, flow in stamps.items()
        }

    @classmethod
    def between(cls, start: int | None, end: int | None) -> Timeline:
        """That of a recording of which only the ends are known, if even those."""
        timeline = cls(Survey())
        timeline.runs = [Run(1, start or 0, end or start or 0)]
        return timeline

    def _lay_out(
        self,
        flows: Mapping[str, Flow],
        stamps: Mapping[str, Flow],
        is_bag: bool,
        known_leaps: Sequence[KnownLeap],
    ) -> None:
        logged = {topic: self._by_pass(topic, flow.pieces) for topic, flow in flows.items()}
        stamped = {topic: self._by_pass(topic, flow.pieces) for topic, flow in stamps.items()}
        dense = [topic for topic, flow in flows.items() if flow.is_dense]
        pause = min((flows[topic].interval for topic in dense), default=1)
        for number in range(len(self.cuts) + 1) if flows else ():
            extent = Extent(np.concatenate([parts[number] for parts in logged.values()]))
            heard = [
                Heard(
                    flows[topic].interval,
                    np.sort(logged[topic][number], order="first"),
                    stamped[topic][number] if topic in stamped else np.zeros(0, STRETCH),
                )
                for topic in (dense if len(extent.silences) else ())
            ]
            leaps = [
                Leap(start, size)
                for position, start, size in known_leaps
                if np.searchsorted(self.cuts, position) == number
                and extent.start <= start + JITTER < start + size <= extent.end
            ]
            leaps += [
                new
                for new in guess_leaps(extent, heard, is_bag)
                if not any(0 < old.start + old.size // 2 - new.start < new.size for old in leaps)
            ]
            shift = self._passes[-1].end + pause - extent.start if number else 0
            self._passes.append(_Pass(extent, Leaps(sorted(leaps)), shift))

    def _by_pass(self, topic: str, stretches: Array) -> list[Array]:
        """A topic that is silent over a reset may go on where it was. Then only its ends count."""
        if not len(cuts := self._own_cuts[topic]):
            return [stretches]
        passes = [np.searchsorted(cuts, stretches[f"{end}_position"]) for end in ("first", "last")]
        if (is_across := passes[0] != passes[1]).any():
            parts = [stretches[~is_across], *ends_of(stretches[is_across])]
            stretches = np.sort(np.concatenate(parts), order="first_position")
        return np.split(stretches, np.searchsorted(stretches["first_position"], cuts, "right"))

    def _true_landmarks(self, survey: Survey) -> list[Ints]:
        """For each pass, some positions and their log times."""
        marks = survey.landmarks()
        parts = np.split(marks, np.searchsorted(marks[0], self.cuts, "right"), axis=1)
        found = []
        for own, part in zip(self._passes, parts, strict=True):
            extent = own.extent
            kept = part[:, (part[1] >= extent.start) & (part[1] <= extent.end)]
            found.append(np.hstack([[[extent.first_position], [extent.start]], kept]))
        return found

    def _find_runs(self, log_resets: Sequence[Reset], stamps: Mapping[str, Flow]) -> list[Run]:
        if not self._passes:
            return [Run(1, 0, 0)]
        starts = {
            own.start: ("log time", max(fall.size for fall in reset.values()))
            for own, reset in zip(self._passes[1:], log_resets, strict=True)
        }
        of_log_time = list(starts)
        for reset in find_stamp_resets(stamps):
            start = min(
                self.steady_at(fall.new["first_position"], fall.new["first_log_time"], topic)
                for topic, fall in reset.items()
            )
            if start > self._passes[0].start and all(abs(start - t) > NEAR for t in of_log_time):
                cause = CLOCK_TOPIC if CLOCK_TOPIC in reset else "stamps"
                starts[start] = cause, max(fall.size for fall in reset.values())
        starts[self._passes[0].start] = "", 0
        ends = {later.start: own.end for own, later in pairwise(self._passes)}
        ends[LATEST] = self._passes[-1].end
        runs = []
        for number, (start, following) in enumerate(pairwise([*sorted(starts), LATEST]), 1):
            own = self._passes[bisect_right(of_log_time, start)]
            end = ends.get(following, following - 1)
            runs.append(Run(number, start, end, *starts[start], own.leaps, own.shift))
        return runs

    def _find_handovers(self, topic: str, flow: Flow) -> Iterator[_Handover]:
        """Near a reset, messages of both runs arrive. Their stamps say which is which."""
        if len(self.runs) == 1 or flow.is_shuffled:
            return
        steps = steps_between(flow.pieces)
        after = flow.pieces[1:]
        times = self.steady(topic, after["first_position"], after["first_log_time"])
        for old, new in pairwise(self.runs):
            first = max(new.start - NEAR, (old.start + old.end) // 2 + 1)
            last = min(new.start + NEAR, (new.start + new.end) // 2)
            is_turn = (times >= first) & (times <= last) & (2 * np.abs(steps) > new.fall)
            is_turn &= np.abs(steps) < 2 * new.fall + NEAR
            is_fall = steps[is_turn] < 0
            if len(is_fall) and is_fall[0] and is_fall[-1]:
                positions = after["first_position"][is_turn]
                yield _Handover(first, last, new.start, positions, np.append(False, is_fall))

    def widen(self, start: int, end: int) -> None:
        """Learn of the recording's first and last log time, as some of it may be in no table."""
        if len(self._passes) != 1:
            return
        only = self._passes[0]
        strays = only.extent.strays
        if start and not (strays["low"] - JITTER <= start).any():
            self.runs[0] = replace(self.runs[0], start=min(self.start, only.steady(start)))
        if not (strays["high"] + JITTER >= end).any():
            self.runs[-1] = replace(self.runs[-1], end=max(self.end, only.steady(end)))

    @property
    def start(self) -> int:
        """The steady time of its first message that is not stray."""
        return self.runs[0].start

    @property
    def end(self) -> int:
        """That of its last."""
        return self.runs[-1].end

    @property
    def has_strays(self) -> bool:
        """Whether a few log times are far from all the others."""
        return any(len(own.extent.strays) for own in self._passes)

    @property
    def leaps(self) -> list[tuple[int, Leap]]:
        """Each leap forward of the log clock, after its steady time."""
        return [(own.steady(leap.start), leap) for own in self._passes for leap in own.leaps.all]

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is one run, in which steady time is log time."""
        return len(self.runs) == 1 and not (self.has_strays or self.leaps)

    def steady(self, topic: str | None, positions: Ints, log_times: Ints) -> Ints:
        """The steady times of some messages of one topic."""
        if self.is_plain:
            return log_times
        numbers = np.searchsorted(self._own_cuts.get(topic or "", self.cuts), positions)
        times = np.empty_like(log_times)
        for number in np.unique(numbers).tolist():
            rows = numbers == number
            times[rows] = self._steady_in(number, positions[rows], log_times[rows])
        for own in self._handovers.get(topic or "", ()):
            if len(near := np.flatnonzero((times >= own.first) & (times <= own.last))):
                is_new = own.is_new[np.searchsorted(own.positions, positions[near], "right")]
                late = np.minimum(times[near], own.run_start - 1)
                times[near] = np.where(is_new, np.maximum(times[near], own.run_start), late)
        return times

    def _steady_in(self, number: int, positions: Ints, log_times: Ints) -> Ints:
        own = self._passes[number]
        times: Ints = own.leaps.steady_times(log_times) + own.shift
        if self._landmarks and (wrong := own.extent.are_wrong(positions, log_times)).any():
            known, their_times = self._landmarks[number]
            elapsed = own.leaps.steady_times(their_times) + own.shift - own.start
            times[wrong] = own.start + np.interp(positions[wrong], known, elapsed).astype(np.int64)
        return np.clip(times, *self._limits(number))

    def _limits(self, number: int) -> tuple[int, int]:
        """The least and the greatest steady time that a message of a pass gets."""
        own = self._passes[number]
        return own.start if number else -LATEST, LATEST if own is self._passes[-1] else own.end

    def steady_at(self, position: int, log_time: int, topic: str | None = None) -> int:
        """The steady time of what happened at a position, such as a change of a tag."""
        if not self._passes:
            return log_time
        number = int(np.searchsorted(self._own_cuts.get(topic or "", self.cuts), position))
        first, last = self._limits(number)
        own = self._passes[number]
        if number and position < own.extent.first_position:
            return first
        return min(max(own.steady(int(log_time)), first), last)

    @cached_property
    def _later_starts(self) -> Ints:
        return np.array([run.start for run in self.runs[1:]], np.int64)

    def run_numbers(self, steady_times: Ints) -> Ints:
        """The run of each of these times."""
        return np.searchsorted(self._later_starts, steady_times, "right") + 1

    def stretch_of(self, run: Run) -> tuple[int, int]:
        """The least and the greatest steady time that a message of a run can have."""
        last = LATEST if run is self.runs[-1] else self.runs[run.number].start - 1
        return -LATEST if run.number == 1 else run.start, last

    def log_time(self, steady: int) -> int:
        """What the log clock showed at a steady time."""
        run = self.runs[int(self.run_numbers(np.array([steady]))[0]) - 1]
        return run.leaps.log_time(steady - run.shift)

    def shifts_of(self, steady_times: Ints) -> Ints:
        """How far each of these times is ahead of its log time."""
        numbers = self.run_numbers(steady_times)
        shifts = np.empty_like(steady_times)
        for number in np.unique(numbers).tolist():
            own = steady_times[numbers == number]
            shifts[numbers == number] = own - self.runs[number - 1].log_times(own)
        return shifts

    def pass_of(self, steady: int) -> int:
        """How many of the `cuts` come before a steady time."""
        return sum(own.start <= steady for own in self._passes[1:])

    def leaps_of_pass(self, number: int) -> Sequence[Leap]:
        """The leaps of the log clock after so many `cuts`."""
        return self._passes[number].leaps.all if self._passes else ()

    def stretches_between(self, first: int, last: int) -> Stretches:
        """The steady times at which the log clock was between these two, in any run."""
        found = [] if self._passes else [(first, last)]
        for number, own in enumerate(self._passes):
            least, greatest = self._limits(number)
            found.append((max(own.steady(first), least), min(own.steady(last), greatest)))
        return [(start, end) for start, end in found if start <= end]


def _clock_topic(stamps: Mapping[str, Flow]) -> str | None:
    """Without /clock, most topics must have simulated stamps. The longest heard stands for them."""
    if CLOCK_TOPIC in stamps:
        return CLOCK_TOPIC
    running = {topic: flow.pieces for topic, flow in stamps.items() if flow.interval}
    simulated = [topic for topic, own in running.items() if own["high"].max() < YEAR_2000]

    def merit(topic: str) -> tuple[int, bool, int]:
        own = running[topic]
        heard = int((own["last_log_time"] - own["first_log_time"]).sum())
        return heard // NEAR, not is_tf_topic(topic), int(own["count"].sum())

    return max(sorted(simulated), key=merit) if 2 * len(simulated) > len(running) else None


def _last_position_before(reset: Reset, flows: Mapping[str, Flow]) -> int:
    """Topics that do not show a reset may still end just before it."""
    first_new = min(fall.new["first_position"] for fall in reset.values())
    witness = next(iter(reset.values()))
    middle = witness.old["last"] - witness.size // 2
    last = max(
        (f.old["last_position"] for f in reset.values() if f.old["last_position"] < first_new),
        default=first_new - 1,
    )
    for pieces in (flow.pieces for flow in flows.values()):
        is_old = (pieces["last_position"] < first_new) & (pieces["last"] > middle)
        last = pieces["last_position"][is_old].max(initial=last)
    return int(last)


def _cuts_of(topic: str, resets: Sequence[Reset], cuts: Ints) -> Ints:
    """For each reset, the last position before it of one topic's messages."""
    own = [
        min(max(cut, fall.old["last_position"]), fall.new["first_position"] - 1) if fall else cut
        for cut, fall in zip(cuts.tolist(), (reset.get(topic) for reset in resets), strict=True)
    ]
    return np.maximum.accumulate(np.array(own, np.int64))


def _has_other_falls(topic: str, flow: Flow, resets: Sequence[Reset]) -> bool:
    falls = np.count_nonzero(steps_between(flow.pieces) < -JITTER)
    return bool(falls > sum(topic in reset for reset in resets))


def intersection(first: Stretches, second: Stretches) -> list[tuple[int, int]]:
    """The times that are in both."""
    pairs = ((max(a[0], b[0]), min(a[1], b[1])) for a in first for b in second)
    return [(start, end) for start, end in pairs if start <= end]


def places_in(stretches: Stretches, times: Ints) -> Ints:
    """Which of the stretches each time is in, or -1."""
    bounds = np.array(stretches, np.int64).reshape(-1, 2)
    begun = np.searchsorted(bounds[:, 0], times, "right")
    return np.where(begun > np.searchsorted(bounds[:, 1], times), begun - 1, -1)
