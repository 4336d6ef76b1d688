"""An episode's frames: when it begins, which sample each frame takes, and where one is lacking."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from thadam_ros.evaluation.columns import Column, sample_key
from thadam_ros.evaluation.tables import Tables
from thadam_ros.join.join import Join, JoinOptions, RunSamples, joined
from thadam_ros.model.arrays import Array, Ints, Mask, floats_of, is_null, to_numpy
from thadam_ros.model.findings import format_span
from thadam_ros.model.times import SECOND, format_time
from thadam_ros.signals.calls import Members
from thadam_ros.timing.gaps import Period
from thadam_ros.timing.grid import Grid
from thadam_ros.timing.leaps import Leaps
from thadam_ros.training.config import TASK, DatasetConfig
from thadam_ros.training.episodes import Episode
from thadam_ros.training.features import Element
from thadam_ros.training.feeds import PROMPT, Feed, Stream

LONGEST_EPISODE = 2048 * SECOND
"""Beyond this, LeRobot's float32 timestamps miss their frames."""


class LeftOutError(Exception):
    """An episode gives no frames, for this reason."""


@dataclass
class Frames:
    """Those of one episode. `times` are nanoseconds into its recording, on the chosen clock."""

    episode: Episode
    samples: RunSamples
    times: Ints
    remarks: list[str] = field(default_factory=list)
    """How it differs from what its condition marks."""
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

    def causes(self) -> list[str]:
        """Why it is not whole, if it is not, in the order of their times."""
        gaps = sorted(self.gaps, key=lambda own: own[0].start)
        return list(dict.fromkeys(why for _, why in gaps))

    def good_stretches(self) -> list[range]:
        """Those between the gaps that are known so far."""
        is_good = np.ones(len(self.times), bool)
        for gap, _ in self.gaps:
            is_good[gap.start : gap.stop] = False
        return _stretches_of(is_good)

    def add_gaps(self, is_lacking: Mask, what: str, times: Ints) -> None:
        """Note each stretch of these frames, with the one of `times` at which it begins."""
        for gap in _stretches_of(is_lacking):
            self.gaps.append((gap, f"{what} {self.when(int(times[gap.start]))}"))


def _stretches_of(is_marked: Mask) -> list[range]:
    """Each unbroken stretch of the places that are marked."""
    edges = np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


@contextmanager
def sampling(
    tables: Tables,
    config: DatasetConfig,
    elements: Mapping[str, Sequence[Element]],
    episodes: Sequence[Episode],
) -> Iterator[Sampler]:
    """Reads the samples of every feature, for these episodes."""
    streams: list[Stream] = []
    for key, own in elements.items():
        groups: dict[object, list[Column]] = {}
        for column in dict.fromkeys(element.column for element in own):
            groups.setdefault((sample_key(column), column.matching), []).append(column)
        streams += [Stream.of(key, group, config.features.get(key)) for group in groups.values()]
    inputs = [own.input() for own in streams]
    with joined(tables.source, inputs, JoinOptions(config.clock, config.fps)) as join:
        runs = (join.samples_in(own.info.name, own.run) for own in episodes)
        pairs = zip(runs, episodes, strict=True)
        periods = [(run, _period(run, own)) for run, own in pairs if run and not own.flaw]
        for number, stream in enumerate(streams):
            if not stream.is_sensor:
                stream.learn_flow((run.indexes[number], period) for run, period in periods)
        yield Sampler(join, config, elements, streams)


def _period(samples: RunSamples, episode: Episode) -> Period:
    """An episode on the chosen clock."""
    return Period(samples.elapsed(episode.start), samples.elapsed(episode.end))


class Sampler:
    """Gives each episode's frames."""

    def __init__(
        self,
        join: Join,
        config: DatasetConfig,
        elements: Mapping[str, Sequence[Element]],
        streams: Sequence[Stream],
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
        period = _period(samples, episode)
        if period.end - period.start > LONGEST_EPISODE:
            raise LeftOutError(
                f"it lasts {format_span(period.end - period.start)}, and LeRobot reads up to "
                f"{LONGEST_EPISODE // SECOND:,} s; mark its demonstrations with episodes"
            )
        inputs = zip(self._streams, self._join.inputs, samples.indexes, strict=True)
        feeds = [Feed(stream, loaded, index, period) for stream, loaded, index in inputs]
        latest = max(feeds, key=Feed.first_frame)
        first = latest.first_frame()
        run_end = samples.elapsed(episode.timeline.runs[episode.run - 1].end)
        last = min(own.last_frame(run_end) for own in feeds)
        if first > last:
            raise LeftOutError(f"{latest.stream.label} has no sample in it")
        (rows,) = self._grid.rows_between(0, last - first, Leaps())
        times = first + next(self._grid.times(rows, len(rows)))
        frames = Frames(episode, samples, times)
        if first - period.start > PROMPT:
            remark = f"begins only at {frames.when(first)}, with {latest.stream.label}"
            is_mostly_lost = first - period.start > period.end - first
            if episode.is_marked and is_mostly_lost and self._config.on_gap == "skip":
                raise LeftOutError(f"it {remark}, when most of it is over")
            frames.remarks.append(remark)
        self._fill(frames, feeds)
        return frames

    def _fill(self, frames: Frames, feeds: Sequence[Feed]) -> None:
        found: dict[Column, tuple[Members, Mask]] = {}
        for feed in feeds:
            stream = feed.stream
            values, ages, heard, is_frozen = feed.match(frames.times)
            has_sample = ~is_null(ages)
            frames.add_gaps(~has_sample, f"{stream.label} is silent after", heard)
            frames.add_gaps(has_sample & is_frozen, f"{stream.topic} repeats a stamp at", heard)
            oldest = frames.ages.get(stream.feature, 0)
            frames.ages[stream.feature] = np.fmax(oldest, np.abs(floats_of(ages)))
            found |= {column: (own.members, has_sample) for column, own in values.items()}
        for key, elements in self._elements.items():
            columns = []
            for element in elements:
                members, has_sample = found[element.column]
                plain, is_good = self._plain(key, members[element.member])
                what = "is empty" if key == TASK else "is missing or not finite"
                frames.add_gaps(has_sample & ~is_good, f"{element.label} {what} at", frames.times)
                columns.append(plain)
            frames.values[key] = np.stack(columns, axis=1)

    def _plain(self, key: str, values: pa.Array) -> tuple[Array, Mask]:
        """Some values as the dataset takes them, and which of those are good."""
        if key == TASK:
            texts = np.array([(text or "").strip() for text in values.to_pylist()], object)
            # A task that is announced as a demonstration begins is that of all of it.
            prompt = int(self._config.rate * PROMPT / SECOND)
            if len(texts) > 2 * prompt and texts[prompt]:
                texts[:prompt] = texts[prompt]
            return texts, texts != ""
        if self._config.features[key].topic:
            return to_numpy(values, 0), ~is_null(values)
        with np.errstate(over="ignore"):
            numbers = floats_of(values).astype(np.float32)
        return numbers, np.isfinite(numbers)
