"""Where a bag's clock is set back, as it is when a simulator is restarted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.engine.result import Control
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.times import CLOCK_JUMP, LATEST
from thadam_ros.wal.events import is_event

_BATCH_BYTES = 4 * 2**20
_MAX_RUNS = 10_000


@dataclass
class ClockRun:
    """The messages past position `after`, up to `last`, and their range of log times."""

    after: int
    last: int
    start: int
    end: int

    def within(self, batch: MessageBatch) -> MessageBatch:
        """Those of these messages that belong to it."""
        return batch.keep((batch.position > self.after) & (batch.position <= self.last))


def clock_runs(bag: Bag, control: Control) -> list[ClockRun]:
    """A bag's runs in stored order. There is always one. Raises UnreadableError for too many.

    A bag need not be stored in the order of its times, so a step back is taken for a new run only
    in a bag where the times of a single channel go back too.
    """
    runs: list[ClockRun] = []
    last_times: dict[Channel, int] = {}
    is_set_back = False
    previous = LATEST
    for whole in bag.batches(batch_bytes=_BATCH_BYTES):
        if control.stop.is_set():
            break
        batch = whole.on(lambda channel: not is_event(channel))
        if not len(batch):
            continue
        is_set_back |= _goes_back(batch, last_times)
        steps = np.diff(batch.log_time, prepend=previous if runs else batch.log_time[0])
        room = _MAX_RUNS + 1 - max(len(runs), 1)
        _extend(runs, batch, np.flatnonzero(steps < -CLOCK_JUMP)[:room].tolist())
        if is_set_back and len(runs) > _MAX_RUNS:
            raise UnreadableError(f"its log times go back {_MAX_RUNS:,} times or more")
        previous = int(batch.log_time[-1])
    if is_set_back:
        return runs
    start = min((run.start for run in runs), default=0)
    end = max((run.end for run in runs), default=0)
    return [ClockRun(START, LATEST, start, end)]


def _goes_back(batch: MessageBatch, last_times: dict[Channel, int]) -> bool:
    """Whether any channel's own times go back. It brings `last_times` up to date."""
    found = False
    for index in batch.counts():
        channel = batch.channels[index]
        times = batch.log_time[batch.channel == index]
        steps = np.diff(times, prepend=last_times.get(channel, times[0]))
        found |= bool((steps < -CLOCK_JUMP).any())
        last_times[channel] = int(times[-1])
    return found


def _extend(runs: list[ClockRun], batch: MessageBatch, jumps: list[int]) -> None:
    """Add the next messages, with a new run at each of the rows in `jumps`."""
    for number, times in enumerate(np.split(batch.log_time, jumps)):
        if not len(times):
            continue
        start, end = int(times.min()), int(times.max())
        if not runs:
            runs.append(ClockRun(START, LATEST, start, end))
        elif number:
            runs[-1].last = int(batch.position[jumps[number - 1]]) - 1
            runs.append(ClockRun(runs[-1].last, LATEST, start, end))
        else:
            runs[-1].start = min(runs[-1].start, start)
            runs[-1].end = max(runs[-1].end, end)
