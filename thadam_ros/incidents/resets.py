"""Where a bag's clock is set back, as it is when a simulator is restarted.

A bag need not be stored in the order of its times, and one message may be stamped wrongly. So the
clock counts as set back only where two messages of a channel are earlier than the two before them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import CLOCK_JUMP

_MAX_RESETS = 10_000


class ClockResets(NamedTuple):
    """The last position before each reset, in order."""

    positions: list[int]
    is_certain: bool
    """False if the times also go back elsewhere, so that a message may be in the wrong run."""


class ResetSearch:
    """A step is a message that is well before the one stored ahead of it, on any channel."""

    def __init__(self) -> None:
        self._time: int | None = None
        self._steps = 0
        self._last_step = START
        self._tails: dict[Channel, Ints] = {}
        self._found: dict[int, int] = {}
        """For the first position of each new run, the last that is known to be before it."""

    def add(self, batch: MessageBatch) -> None:
        """Take in the next messages. Raises UnreadableError if there are too many resets."""
        if not len(batch):
            return
        before = batch.log_time[0] if self._time is None else self._time
        is_step = np.diff(batch.log_time, prepend=before) < -CLOCK_JUMP
        last_steps = np.maximum.accumulate(np.where(is_step, batch.position, self._last_step))
        self._time = int(batch.log_time[-1])
        self._steps += int(is_step.sum())
        self._last_step = int(last_steps[-1])
        facts = np.stack([batch.log_time, batch.position, last_steps])
        for index in batch.counts():
            channel = batch.channels[index]
            own = np.hstack(
                [self._tails.get(channel, facts[:, :0]), facts[:, batch.channel == index]]
            )
            self._tails[channel] = own[:, -3:].copy()
            for old, new in _falls(*own):
                self._found[new] = max(self._found.get(new, START), old)
                if len(self._found) > _MAX_RESETS:
                    raise UnreadableError(f"its log times go back over {_MAX_RESETS:,} times")

    def result(self) -> ClockResets:
        """Several channels that fall around one position show one reset."""
        positions: list[int] = []
        for new, old in sorted(self._found.items()):
            if not positions or old > positions[-1]:
                positions.append(new - 1)
        return ClockResets(positions, not positions or self._steps == len(positions))


def _falls(times: Ints, positions: Ints, last_steps: Ints) -> Iterator[tuple[int, int]]:
    """Where one channel goes back: its last position before that, and where the new run begins."""
    highs = np.minimum(times[:-3], times[1:-2])
    lows = np.maximum(times[2:-1], times[3:])
    for row in np.flatnonzero(highs - lows > CLOCK_JUMP) + 2:
        old = int(positions[row - 1])
        yield old, int(last_steps[row] if last_steps[row] > old else positions[row])
