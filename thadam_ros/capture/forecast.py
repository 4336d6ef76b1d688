"""How long the disk will let the recording go on, at the present rate."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.model.times import SECOND
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import SinkOptions

SAMPLE_SECONDS = 5.0
_SAMPLES = 25
_FEWEST_INTERVALS = 3
_FIRST_RATIO = 0.25
"""The bytes of Parquet for each byte of WAL, until files show it. It errs on the low side."""
_KEPT_GAINS = 100
_FORESIGHT = 100
"""A rate must have lasted a hundredth of the time that it foretells, or as long as is sampled."""
_STALLED_UPLOAD = 600 * SECOND


class _Sample(NamedTuple):
    """Seconds on the steady clock, the disk's free bytes, and all that the WAL has taken in."""

    at: float
    free: int
    appended: int
    logged: int
    """With what the ring has."""


class _Growth(NamedTuple):
    """How a sink grows for each byte of WAL, and how much it has that could go to make room."""

    sink: SinkOptions
    size: int
    ratio: float
    spare: int
    lasts: float
    """The seconds until its files expire as fast as they come."""


class TimeLeft(NamedTuple):
    """The seconds until nothing more can be kept, and what will be full then."""

    seconds: float = math.inf
    what: str = "the disk"


class Forecast:
    """The tables' thread calls `measure`, and another calls `sample`."""

    def __init__(self) -> None:
        self.time_left = TimeLeft()
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._gains: dict[str, deque[tuple[int, int]]] = {}
        """For each sink, the WAL's intake and all that the sink had gained, whenever it grew."""
        self._last_sizes: dict[str, int] = {}
        self._growths: list[_Growth] = []
        self._floor = 0

    def measure(self, inventory: Inventory, pipeline: Pipeline, appended: int) -> None:
        """Look at the sinks. Hold the folder's lock."""
        self._growths = [self._growth(inventory, sink, appended) for sink in pipeline.sinks]
        can_overdraw = any(sink.config.on_full == "drop_oldest" for sink in pipeline.sinks)
        self._floor = 0 if can_overdraw else pipeline.options.pipeline.min_free_disk

    def _growth(self, inventory: Inventory, sink: SinkOptions, appended: int) -> _Growth:
        size = inventory.listed_bytes(sink.id)
        gains = self._gains.setdefault(sink.id, deque([(appended, 0)], _KEPT_GAINS))
        if (gain := size - self._last_sizes.get(sink.id, size)) > 0:
            gains.append((appended, gains[-1][1] + gain))
        self._last_sizes[sink.id] = size
        intake = gains[-1][0] - gains[0][0]
        ratio = (gains[-1][1] - gains[0][1]) / intake if intake else _FIRST_RATIO
        waiting = [
            inventory.outbox.backlog(url, [sink.id]) for url in inventory.targets.get(sink.id, ())
        ]
        is_uploading = waiting and all(own.age < _STALLED_UPLOAD for own in waiting)
        if sink.config.on_full == "drop_oldest" or is_uploading:
            ratio = 0
        lasts = math.inf
        if sink.config.keep_for and not waiting:
            oldest = next(inventory.oldest_first(sink.id), None)
            lasts = (sink.config.keep_for - (oldest.age if oldest else 0)) / SECOND
        spare = size - max(own.size for own in waiting) if waiting else 0
        return _Growth(sink, size, ratio, max(spare, 0), lasts)

    def sample(self, at: float, free: int, appended: int, logged: int) -> None:
        """Take the next look at the disk, if it is due."""
        if self._samples and at - self._samples[-1].at < SAMPLE_SECONDS:
            return
        self._samples.append(_Sample(at, free, appended, logged))
        if len(self._samples) <= _FEWEST_INTERVALS:
            return
        pairs = list(pairwise(self._samples))
        intake = statistics.median((b.appended - a.appended) / (b.at - a.at) for a, b in pairs)
        # Only a fall that goes on and on is another recorder, and not a download or a build.
        falls = sorted((a.free - b.free - b.logged + a.logged) / (b.at - a.at) for a, b in pairs)
        of_others = max(falls[len(falls) // 4], 0)
        growths = self._growths
        room = free - self._floor + sum(own.spare for own in growths)
        seconds = _seconds(room, of_others, intake, growths)
        if len(self._samples) < _SAMPLES and seconds > _FORESIGHT * (at - self._samples[0].at):
            seconds = _seconds(room, 0, intake, growths)
        limits = [
            TimeLeft(
                _seconds(limit - own.size + own.spare, 0, intake, [own]), f"the sink {own.sink.id}"
            )
            for own in growths
            if (limit := own.sink.config.max_disk)
        ]
        self.time_left = min([TimeLeft(seconds), *limits])


def _seconds(room: float, of_others: float, intake: float, growths: Sequence[_Growth]) -> float:
    """How long some room lasts. The rates are in bytes a second."""
    rate = of_others + intake * sum(own.ratio for own in growths)
    seconds = max(room, 0) / rate if rate > 0 else math.inf
    ending = [own for own in growths if own.lasts < seconds]
    if not ending:
        return seconds
    taken = intake * sum(own.ratio * max(own.lasts, 0) for own in ending)
    return _seconds(room - taken, of_others, intake, [own for own in growths if own not in ending])
