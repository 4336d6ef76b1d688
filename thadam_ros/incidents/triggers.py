"""When a trigger fires, and the windows of log time that its firings keep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.config.triggers import TriggerOptions, When
from thadam_ros.model.arrays import Ints, Mask
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import matches
from thadam_ros.signals.lasting import Turn
from thadam_ros.tables.raw import RawSamples
from thadam_ros.timing.leaps import Leap, Leaps
from thadam_ros.transforms.filter import column_test

Firing = tuple[str, int]
"""A trigger's id, and the log time at which it fired."""
EpisodeTurn = tuple[str, Turn]
"""A trigger's id, and when its episode began or ended, in log time."""


def passing_messages(when: When, samples: RawSamples) -> tuple[Ints, Mask]:
    """The log time of each message that has samples, and whether any of those passes the test."""
    values = samples.only_values()
    try:
        test = column_test(Column(0, "it", FieldType.of(values.type)), when.test)
    except ValueError as error:
        raise UsageError(str(error)) from None
    passes = test(pa.RecordBatch.from_pydict({"it": values}))
    firsts = np.flatnonzero(np.diff(samples.positions, prepend=START))
    return samples.log_times[firsts], np.logical_or.reduceat(passes, firsts)


@dataclass
class Edge:
    """Finds when a test has turned true and has stayed so for `hold`."""

    hold: int
    is_true: bool = False
    due: int | None = None
    """When it will have held, if it stays true."""

    def add(self, times: Ints, passes: Mask, leaps: Leaps) -> list[int]:
        """Take in the next results, and return the log times at which it fired."""
        fired = []
        turns = np.flatnonzero(passes != np.append(self.is_true, passes[:-1]))
        for time, is_true in zip(times[turns].tolist(), passes[turns].tolist(), strict=True):
            fired += self.advance(time - 1) if self.hold else self.advance(LATEST)
            self.is_true = is_true
            self.due = leaps.after(time, self.hold) if is_true else None
        return fired + self.advance(int(times[-1]) if self.hold else LATEST)

    def advance(self, now: int) -> list[int]:
        """Learn that there is no more result until this time."""
        due = self.due
        if due is None or due > now:
            return []
        self.due = None
        return [due]


class SilenceTest(NamedTuple):
    """A trigger that fires once its topic has been silent for longer than `limit`."""

    trigger: str
    topic: str
    limit: int

    def takes(self, channel: Channel) -> bool:
        """Whether a channel is of its topic."""
        return matches(self.topic, channel.topic)


class Silences:
    """Finds when the `silent_for` triggers fire. A topic that was never heard is not silent.

    A test that `former` had too goes on from where it was.
    """

    def __init__(self, triggers: Sequence[TriggerOptions], former: Silences | None = None) -> None:
        self.tests = [
            SilenceTest(own.id, own.when.topic, own.when.silent_for + own.hold)
            for own in triggers
            if own.when and own.when.topic and own.when.silent_for
        ]
        heard = former._heard_at.items() if former else ()
        self._heard_at: dict[SilenceTest, int] = {t: at for t, at in heard if t in self.tests}

    def feed(self, batch: MessageBatch) -> list[Firing]:
        """Take in the next messages, whose payloads are not looked at."""
        fired = []
        for test in self.tests:
            if len(times := batch.on(test.takes).log_time):
                before = np.append(self._heard_at.get(test, times[0]), times[:-1])
                self._heard_at[test] = int(times[-1])
                ends = before[times - before > test.limit] + test.limit
                fired += [(test.trigger, time) for time in ends.tolist()]
        return fired

    def advance(self, now: int) -> list[Firing]:
        """Learn that there is no more message until this time."""
        silent = [test for test, at in self._heard_at.items() if now - at > test.limit]
        return [(test.trigger, self._heard_at.pop(test) + test.limit) for test in silent]


@dataclass
class Window:
    """An incident that is yet to be cut. Its log times include both ends."""

    trigger: str
    fired: int
    start: int
    end: int
    topics: list[str] | None
    final_at: int
    """The last log time at which another firing can make it longer."""
    after_position: int = START
    last_position: int = LATEST
    """Messages outside these positions are from before or after the clock was set back."""
    tags: dict[str, str] | None = None
    """Those that were in force at its end, once that is known."""
    is_episode: bool = False
    released: int | None = None
    """When an episode's condition ceased to hold."""
    is_whole: bool = True
    """False once it is known to lack something, whatever the logs still have."""
    parts: int = 0
    """How many parts of a long episode have been written ahead."""
    written_until: int = -1
    """The last log time of those."""

    @property
    def is_open(self) -> bool:
        """Whether it is an episode that is still going on."""
        return self.is_episode and self.released is None

    @property
    def rest(self) -> Window:
        """What is not written yet."""
        return replace(self, start=max(self.start, self.written_until + 1))

    def release(self, time: int, end: int) -> None:
        """End an episode, unless its `max_length` has done so."""
        self.is_whole &= end <= self.end
        self.end = self.final_at = min(self.end, end)
        self.released = min(time, self.end)

    def cut_off(self, time: int) -> None:
        """End an episode that is going on, as nobody can tell what follows."""
        self.is_whole = False
        last = max(time, self.fired)
        self.release(last, last)

    def follows(self, batch: MessageBatch) -> Mask:
        """Which of these messages came before it."""
        is_earlier = (batch.log_time < self.start) & (batch.position <= self.last_position)
        return is_earlier | (batch.position <= self.after_position)

    def is_on_its_clock(self, batch: MessageBatch) -> Mask:
        """Which of these messages are parted from it by no reset of the clock."""
        return (batch.position > self.after_position) & (batch.position <= self.last_position)


class Windows:
    """Turns firings and episodes into windows, by each trigger's `cooldown` and `max_length`."""

    def __init__(self, pending: list[Window], last_fired: dict[str, int], leaps: Leaps) -> None:
        self._leaps = leaps
        self.pending = pending
        self.last_fired = last_fired

    def fire(self, trigger: TriggerOptions, time: int, after_position: int) -> None:
        """Keep the window around this time, unless the trigger is cooling down."""
        after = self._leaps.after
        steady = self._leaps.steady
        last = self.last_fired.get(trigger.id)
        if last is not None and abs(steady(time) - steady(last)) < trigger.cooldown:
            return
        self.last_fired[trigger.id] = time
        start = max(after(time, -trigger.pre_roll), 0)
        end = min(after(time, trigger.post_roll), LATEST)
        own = (w for w in reversed(self.pending) if w.trigger == trigger.id and not w.is_episode)
        if (window := next(own, None)) and self._can_merge(window, trigger, start, end):
            window.end = max(window.end, end)
        else:
            window = Window(trigger.id, time, start, end, trigger.topics, end, after_position)
            self.pending.append(window)
        longest = after(window.start, trigger.merged_length - trigger.post_roll)
        latest = min(after(window.end, trigger.pre_roll), longest)
        can_fire_again = after(time, trigger.cooldown) <= latest
        window.final_at = max(window.end, latest) if can_fire_again else window.end

    def _can_merge(self, window: Window, trigger: TriggerOptions, start: int, end: int) -> bool:
        return (
            window.last_position == LATEST
            and window.topics == trigger.topics
            and window.start <= start <= window.end
            and end <= self._leaps.after(window.start, trigger.merged_length)
        )

    @property
    def open(self) -> list[Window]:
        """The episodes that are going on."""
        return [window for window in self.pending if window.is_open]

    def begin(self, trigger: TriggerOptions, time: int, after_position: int) -> Window:
        """Begin an episode."""
        start = max(self._leaps.after(time, -(trigger.before or 0)), 0)
        end = self._leaps.after(start, trigger.max_length) if trigger.max_length else LATEST
        end = min(max(end, time), LATEST)
        window = Window(
            trigger.id, time, start, end, trigger.topics, end, after_position, is_episode=True
        )
        self.pending.append(window)
        return window

    def release(self, trigger: TriggerOptions, time: int, is_sure: bool = True) -> None:
        """End this trigger's episode, if one is going on."""
        for window in (own for own in self.open if own.trigger == trigger.id):
            window.is_whole &= is_sure
            window.release(time, self._leaps.after(time, trigger.after or 0))

    def shift(self, leap: Leap) -> None:
        """The clock has been set forward, so what was still to come will show a later time."""
        for window in self.pending:
            if window.last_position == LATEST:
                window.end = min(leap.shifted(window.end), LATEST)
                window.final_at = min(leap.shifted(window.final_at), LATEST)

    def close_all(self, last_position: int) -> None:
        """The clock has been set back after this position, so every window has ended."""
        self.last_fired.clear()
        for window in self.pending:
            window.last_position = min(window.last_position, last_position)
            window.final_at = -LATEST
