"""When a stream of samples is there for an episode, and how long each of its samples holds.

Samples expire as in any question. But a sensor has a rate however little of it there is, and so
have commands that flow through the demonstrations, although they pause between those. Latching
says nothing here, as ros2_control often latches its joints.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median_high
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.evaluation.columns import PASSED, Column, join_input, values_of
from thadam_ros.join.inputs import JoinInput, Matching
from thadam_ros.join.loading import LoadedInput
from thadam_ros.join.matching import match
from thadam_ros.join.neighbours import SampleIndex
from thadam_ros.model.arrays import Ints, Mask, floats_of, is_null, nanoseconds
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.formula import Value
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.rows import RunRows
from thadam_ros.source.spool import NamedArrays
from thadam_ros.tf.series import TfSeries
from thadam_ros.timing.gaps import FEWEST_INTERVALS, GAP_FACTOR, Cadence, Period
from thadam_ros.timing.losses import SHORTEST_GAP
from thadam_ros.training.config import Feature

_STAMP = "_header_time"
PROMPT = SECOND
"""A stream whose next sample comes this soon after an episode's start is taken to start with it."""
_NEAR_SAMPLES = 100
_SLOWEST_UNEVEN_FLOW = SECOND // 10
"""Messages that keep no rate and are farther apart than this are sent on change."""
_OLDEST_READING = 2 * SECOND
"""However slow a sensor is, its sample holds no longer."""


@dataclass
class Stream:
    """Columns of one feature that have the same samples."""

    feature: str
    columns: Sequence[Column]
    offset: int
    is_sensor: bool
    is_velocity: bool
    """Whether it is a Twist. One of zeros holds, as a joystick falls silent after it."""
    flow_limit: int = LATEST
    """How long a sample holds, if it is no sensor and flows through the episodes."""

    @classmethod
    def of(cls, key: str, columns: Sequence[Column], feature: Feature | None) -> Stream:
        """One of a feature, or with none of the task."""
        table = columns[0].table
        shape = TableShape(table.schema)
        measures = shape.is_sensor or shape.joints or (isinstance(table, TfSeries) and table.moves)
        is_command = shape.is_event_driven(columns[0].bound.signal.source.text)
        is_sensor = bool(feature and (feature.topic or (measures and not is_command)))
        is_velocity = any(shape.find(holds_numbers, f"{own}angular.z") for own in ("", "twist."))
        return cls(key, columns, feature.offset if feature else 0, is_sensor, is_velocity)

    def input(self) -> JoinInput:
        """What a join reads of it. A TF lookup that fails is no sample."""
        whole = join_input(self.columns, passed=[_STAMP] * self.is_sensor)
        if not isinstance(whole.table, TfSeries):
            return whole

        def pick(part: RunRows) -> tuple[Mask, NamedArrays]:
            is_found = is_null(part.rows["error"])
            kept, values = whole.pick(part)
            found = {name: own.filter(is_found[kept]) for name, own in values.items()}
            return kept & is_found, found

        return replace(whole, columns=[*whole.columns, "error"], pick=pick)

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
        """It flows if it does so in at least half of these."""
        limits = [
            _flow_limit(_within(_times_of(index), period), period, self.is_velocity)
            for index, period in episodes
        ]
        found = [own for own in limits if own < LATEST]
        self.flow_limit = median_high(found) if found and 2 * len(found) >= len(limits) else LATEST


def _flow_limit(times: Ints, period: Period, is_velocity: bool) -> int:
    """A stream flows if it goes on for half of an episode, or for a second from its start."""
    if len(times) <= FEWEST_INTERVALS:
        return LATEST
    cadence = _cadence(times, period)
    steps = np.diff(times)
    usual = cadence.interval or int(np.quantile(steps, 0.75))
    if not cadence.interval and usual > _SLOWEST_UNEVEN_FLOW:
        return LATEST
    limit = max(cadence.longest_allowed, 0 if cadence.interval else 2 * GAP_FACTOR * usual)
    is_mostly_there = 2 * steps[steps <= limit].sum() >= period.end - period.start
    first_pause = times[np.argmax(np.append(steps, LATEST) > limit)]
    has_begun = times[0] - period.start <= PROMPT <= first_pause + usual - times[0]
    return limit if is_mostly_there or has_begun or is_velocity else LATEST


class Matched(NamedTuple):
    """What a stream has for some frames."""

    values: dict[Column, Value]
    ages: pa.Array
    """The seconds from each sample to its frame, or null where none holds."""
    heard: Ints
    """The time of the last sample before each, whether or not it holds."""
    is_frozen: Mask


class Feed:
    """One stream in one episode."""

    def __init__(
        self, stream: Stream, loaded: LoadedInput, index: SampleIndex, period: Period
    ) -> None:
        self.stream = stream
        self._loaded = loaded
        self._index = index
        self._period = period
        self._times = _times_of(index)
        if stream.matching.tolerance is not None:
            self._limit = stream.matching.tolerance
        elif stream.is_sensor:
            self._limit = min(self._sensor_limit(), _OLDEST_READING)
        else:
            self._limit = stream.flow_limit

    def _sensor_limit(self) -> int:
        if (cadence := _cadence(_within(self._times, self._period), self._period)).interval:
            return cadence.longest_allowed
        first, last = np.searchsorted(self._times, [self._period.start, self._period.end])
        steps = np.sort(np.diff(self._times[max(first - _NEAR_SAMPLES, 0) : last + _NEAR_SAMPLES]))
        usual = int(steps[(len(steps) - 1) // 2]) if len(steps) else 0
        return max(GAP_FACTOR * usual, SHORTEST_GAP)

    def first_frame(self) -> int:
        """The time from which the episode has it. A sensor that is long out is not waited for."""
        start = self._period.start
        before, after = self._beside(start)
        if before is not None and self._has_sample(start):
            return start
        is_late = after > self._period.end or (self.stream.is_sensor and after - start > PROMPT)
        return start if before is not None and is_late else after

    def last_frame(self, run_end: int) -> int:
        """The time until which it does. Commands may end promptly before the episode does."""
        end = min(self._period.end, run_end - self.stream.offset)
        before, _ = self._beside(end)
        if before is None or self._has_sample(end):
            return end
        slack = min(self._limit, PROMPT) if self.stream.is_sensor else PROMPT
        return before if self._period.end - (before + self.stream.offset) <= slack else end

    def _beside(self, frame: int) -> tuple[int | None, int]:
        """The frames' times that would fall on its samples on both sides of this one."""
        offset = self.stream.offset
        place = int(np.searchsorted(self._times, frame + offset, "right"))
        after = int(self._times[place]) - offset if place < len(self._times) else LATEST
        return int(self._times[place - 1]) - offset if place else None, after

    def _has_sample(self, frame: int) -> bool:
        return not self.match(np.array([frame])).ages.null_count

    def match(self, frames: Ints) -> Matched:
        """Its samples for the frames at these times."""
        times = frames + self.stream.offset
        around = self._index.around(times, None)
        limits = np.minimum(around.limits, self._limit)
        if self.stream.is_velocity:
            found, ages, _ = match(
                self._loaded, around._replace(limits=np.full(len(times), LATEST))
            )
            values = values_of(self.stream.columns, found, ages).values()
            numbers = [floats_of(own) for value in values for own in value.members.values()]
            limits = np.where(np.any(numbers, axis=0), limits, LATEST)
        found, ages, _ = match(self._loaded, around._replace(limits=limits))
        heard = times - around.before.ages
        is_frozen = self._are_frozen(found, times)
        return Matched(values_of(self.stream.columns, found, ages), ages, heard, is_frozen)

    def _are_frozen(self, found: NamedArrays, times: Ints) -> Mask:
        """Which frames have a stamp that stands still for longer than a sample holds.

        A sensor whose first two messages share a stamp never gave any of use.
        """
        if not self.stream.is_sensor or len(self._times) < 2:
            return np.zeros(len(times), bool)
        first_two = self._loaded.spool.fetch(pa.array(self._index.by_time.part(0, 2)[1]))
        stamps = nanoseconds(found[PASSED + _STAMP])
        is_new = np.diff(stamps, prepend=0) != 0
        since = np.maximum.accumulate(np.where(is_new, times, times[0]))
        is_frozen: Mask = (times - since > self._limit) & (stamps != 0)
        return is_frozen & (len(first_two[PASSED + _STAMP].unique()) > 1)


def _times_of(index: SampleIndex) -> Ints:
    return index.by_time.open()[0] if index.by_time.count else np.zeros(0, np.int64)


def _within(times: Ints, period: Period) -> Ints:
    first, last = np.searchsorted(times, [period.start, period.end], "right")
    return np.unique(times[first:last])


def _cadence(times: Ints, period: Period) -> Cadence:
    cadence = Cadence(period)
    cadence.add(times)
    cadence.finish()
    return cadence
