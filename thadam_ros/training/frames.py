"""An episode's frames: when it begins, which sample each frame takes, and where one is lacking."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.evaluation.columns import Column, join_input, sample_key, values_of
from thadam_ros.evaluation.tables import Tables
from thadam_ros.join.join import Join, JoinOptions, RunSamples, joined
from thadam_ros.join.matching import match
from thadam_ros.join.neighbours import Neighbours, SampleIndex
from thadam_ros.model.arrays import Array, Ints, Mask, floats_of, is_null, to_numpy
from thadam_ros.model.findings import format_span
from thadam_ros.model.times import LATEST, SECOND, format_time
from thadam_ros.signals.shapes import TableShape
from thadam_ros.timing.gaps import GAP_FACTOR, Cadence, Period, RisingTimes
from thadam_ros.timing.grid import Grid
from thadam_ros.timing.leaps import Leaps
from thadam_ros.timing.losses import SHORTEST_GAP
from thadam_ros.training.config import DatasetConfig
from thadam_ros.training.episodes import Episode
from thadam_ros.training.features import TASK, Element

LONGEST_EPISODE = 2048 * SECOND
"""Beyond this, LeRobot's float32 timestamps miss their frames."""
PROMPT = SECOND
"""A stream whose next sample comes this soon after an episode's start is taken to start with it."""
_NEAR_SAMPLES = 100


class LeftOutError(Exception):
    """An episode gives no frames, for this reason."""


@dataclass
class Frames:
    """Those of one episode. `times` are nanoseconds into its recording, on the chosen clock."""

    episode: Episode
    samples: RunSamples
    times: Ints
    waited_for: str | None = None
    """What made it begin well after its start."""
    values: dict[str, Array] = field(default_factory=dict)
    """A row for each frame: a feature's numbers, a camera's position, or a task."""
    ages: dict[str, Array] = field(default_factory=dict)
    """The seconds between each frame and its feature's farthest sample."""
    gaps: list[tuple[range, str]] = field(default_factory=list)
    """Frames that cannot be used, and why."""

    def log_time(self, frame: int) -> int:
        """That of a frame."""
        return self.samples.log_time(int(self.times[frame]))

    def when(self, time: int) -> str:
        """A time for people."""
        return f"{time / SECOND:.3f} s ({format_time(self.samples.log_time(time))})"

    def add_gaps(self, is_lacking: Mask, what: str, times: Ints) -> None:
        """Note each stretch of these frames, with the one of `times` at which it begins."""
        for gap in stretches_of(is_lacking):
            self.gaps.append((gap, f"{what} {self.when(int(times[gap.start]))}"))


def stretches_of(is_marked: Mask) -> list[range]:
    """Each unbroken stretch of the places that are marked."""
    edges = np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


class _Stream(NamedTuple):
    """Columns of one feature that have the same samples."""

    feature: str
    columns: Sequence[Column]
    offset: int
    is_sensor: bool

    @property
    def label(self) -> str:
        first = self.columns[0]
        return first.bound.signal.source.text if self.columns[1:] else first.label


@contextmanager
def sampling(
    tables: Tables, config: DatasetConfig, elements: Mapping[str, Sequence[Element]]
) -> Iterator[Sampler]:
    """Reads the samples of every feature."""
    streams = []
    for key, own in elements.items():
        groups: dict[object, list[Column]] = {}
        for column in dict.fromkeys(element.column for element in own):
            groups.setdefault((sample_key(column), column.matching), []).append(column)
        feature = config.features.get(key)
        for group in groups.values():
            shape = TableShape(group[0].table.schema)
            measures = shape.is_sensor or bool(shape.joints)
            is_sensor = measures and not shape.is_event_driven(group[0].bound.signal.source.text)
            is_camera = bool(feature and feature.topic)
            offset = feature.offset if feature else 0
            streams.append(_Stream(key, group, offset, is_sensor or is_camera))
    inputs = [join_input(own.columns) for own in streams]
    with joined(tables.source, inputs, JoinOptions(config.clock, config.fps), "lerobot") as join:
        yield Sampler(join, config, elements, streams)


class Sampler:
    """Gives each episode's frames."""

    def __init__(
        self,
        join: Join,
        config: DatasetConfig,
        elements: Mapping[str, Sequence[Element]],
        streams: Sequence[_Stream],
    ) -> None:
        self._join = join
        self._config = config
        self._elements = elements
        self._streams = streams
        self._grid = Grid(float(config.rate))

    def frames(self, episode: Episode) -> Frames:
        """Raises LeftOutError if there are none."""
        samples = self._join.samples_in(episode.info.name, episode.run)
        if samples is None:
            raise LeftOutError(f"{self._streams[0].label} has no sample in it")
        period = Period(samples.elapsed(episode.start), samples.elapsed(episode.end))
        if period.end - period.start > LONGEST_EPISODE:
            raise LeftOutError(
                f"it lasts {format_span(period.end - period.start)}, and LeRobot reads up to "
                f"{LONGEST_EPISODE // SECOND:,} s; mark its demonstrations with episodes"
            )
        latched = episode.info.latched_topics
        feeds = [
            _Feed(stream, index, period, stream.columns[0].bound.signal.source.text in latched)
            for stream, index in zip(self._streams, samples.indexes, strict=True)
        ]
        latest = max(feeds, key=lambda own: own.begins)
        run_end = samples.elapsed(episode.timeline.runs[episode.run - 1].end)
        last = min(period.end, *(own.last_frame(run_end) for own in feeds))
        if latest.begins > last:
            raise LeftOutError(f"{latest.stream.label} has no sample in it")
        (rows,) = self._grid.rows_between(0, last - latest.begins, Leaps())
        frames = Frames(episode, samples, latest.begins + next(self._grid.times(rows, len(rows))))
        if latest.begins - samples.elapsed(max(episode.start, episode.held[0])) > PROMPT:
            frames.waited_for = latest.stream.label
        self._fill(frames, feeds)
        return frames

    def _fill(self, frames: Frames, feeds: Sequence[_Feed]) -> None:
        found = {}
        for feed, loaded in zip(feeds, self._join.inputs, strict=True):
            stream = feed.stream
            around = feed.around(frames.times)
            values, ages, _ = match(loaded, around)
            has_sample = ~is_null(ages)
            heard = frames.times + stream.offset - around.before.ages
            frames.add_gaps(~has_sample, f"{stream.label} is silent after", heard)
            oldest = frames.ages.get(stream.feature, 0)
            frames.ages[stream.feature] = np.fmax(oldest, np.abs(floats_of(ages)))
            for column, value in values_of(stream.columns, values, ages).items():
                found[column] = value.members, has_sample
        for key, elements in self._elements.items():
            columns = []
            for element in elements:
                members, has_sample = found[element.column]
                plain, is_good = self._plain(key, members[element.member])
                what = "is empty" if key == TASK else "is null or not finite"
                frames.add_gaps(has_sample & ~is_good, f"{element.label} {what} at", frames.times)
                columns.append(plain)
            frames.values[key] = np.stack(columns, axis=1)

    def _plain(self, key: str, values: pa.Array) -> tuple[Array, Mask]:
        """Some values as the dataset takes them, and which of those are good."""
        if key == TASK:
            texts = np.array([(text or "").strip() for text in values.to_pylist()], object)
            return texts, texts != ""
        if self._config.features[key].topic:
            return to_numpy(values, 0), ~is_null(values)
        with np.errstate(over="ignore"):
            numbers = floats_of(values).astype(np.float32)
        return numbers, np.isfinite(numbers)


class _Feed:
    """One stream in one episode.

    Its samples expire as in any question. But a sensor has a rate however little of it there is,
    and so has any topic that flows evenly through the episode, even one of commands.
    """

    def __init__(
        self, stream: _Stream, index: SampleIndex, period: Period, is_latched: bool
    ) -> None:
        self.stream = stream
        self._index = index
        self._matching = stream.columns[0].matching
        self._start = period.start + stream.offset
        every = index.by_time.open()[0] if index.by_time.count else np.zeros(0, np.int64)
        first = int(np.searchsorted(every, self._start, "right"))
        last = int(np.searchsorted(every, period.end + stream.offset, "right"))
        self._last_sample = int(every[-1]) if len(every) else LATEST
        self._limit = LATEST
        if self._matching.tolerance is None and not is_latched:
            inside = Period(self._start, period.end + stream.offset)
            near = every[max(first - _NEAR_SAMPLES, 0) : last + _NEAR_SAMPLES]
            self._limit = _longest_silence(
                every[first:last], inside, near if stream.is_sensor else None
            )
        following = int(every[first]) - stream.offset if first < len(every) else LATEST
        is_waited_for = not first or (
            following - period.start <= PROMPT and not self._is_fresh(int(every[first - 1]))
        )
        self.begins = following if is_waited_for else period.start
        """The first time at which a frame can take a sample of it."""

    def _is_fresh(self, sample: int) -> bool:
        """Whether the last sample before the episode is still good at its start."""
        limit = self._matching.tolerance
        if limit is None:
            (usual,) = self._index.around(np.array([self._start]), None).limits
            limit = min(int(usual), self._limit)
        return self._start - sample <= limit

    def last_frame(self, run_end: int) -> int:
        """The last time at which it needs nothing from beyond the end of its run."""
        limit = min(
            self._limit if self._matching.tolerance is None else self._matching.tolerance, PROMPT
        )
        lacks_next = self._matching.method == "linear" and run_end - self._last_sample <= limit
        return (self._last_sample if lacks_next else run_end) - self.stream.offset

    def around(self, times: Ints) -> Neighbours:
        """The samples beside these frames."""
        asked = times + self.stream.offset
        around = self._index.around(asked, None)
        # A command from well before the episode is no part of its flow, and holds.
        is_of_flow = self.stream.is_sensor | (
            self._start - (asked - around.before.ages) <= self._limit
        )
        return around._replace(
            limits=np.minimum(around.limits, np.where(is_of_flow, self._limit, LATEST))
        )


def _longest_silence(times: Ints, period: Period, of_sensor: Ints | None) -> int:
    """How long the samples of a stream hold that has these times in an episode.

    `of_sensor` has those around them too, if it must have a rate.
    """
    cadence = Cadence(period)
    cadence.add(np.unique(RisingTimes().of(times)))
    cadence.finish()
    if of_sensor is None:
        return cadence.longest_allowed if cadence.is_steady(is_stamped=False) else LATEST
    if cadence.interval:
        return cadence.longest_allowed
    steps = np.sort(np.diff(of_sensor))
    usual = int(steps[(len(steps) - 1) // 2]) if len(steps) else 0
    return max(GAP_FACTOR * usual, SHORTEST_GAP)
