"""Making a dataset of a source's episodes, and accounting for each of them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.evaluation.conditions import Finder
from thadam_ros.evaluation.tables import Settings, Tables
from thadam_ros.images.footage import Footage
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import IncompleteError, UsageError
from thadam_ros.model.progress import WATCHER
from thadam_ros.model.times import SECOND
from thadam_ros.questions.output import check_folder_output, replacing_folder
from thadam_ros.signals.parser import parse_expression
from thadam_ros.source.needs import Beyond
from thadam_ros.source.source import Source
from thadam_ros.tf.lookup import Reach
from thadam_ros.training.cameras import Camera, PictureError
from thadam_ros.training.config import TASK, DatasetConfig
from thadam_ros.training.dataset import INFO_FILE, DatasetWriter
from thadam_ros.training.episodes import Episode, find_episodes
from thadam_ros.training.features import elements_of, expressions_of
from thadam_ros.training.frames import Frames, LeftOutError, Sampler, sampling

log = logging.getLogger(__name__)

SOURCES_FILE = "meta/sources.parquet"
REPEATS = "repeats."
AGE = "age."
_FEWEST_SECONDS = 1
_ACCOUNT = [
    ("episode_index", pa.int64()),
    ("recording", pa.string()),
    ("path", pa.string()),
    ("run", pa.int64()),
    ("start", TIMESTAMP),
    ("end", TIMESTAMP),
    ("t", pa.float64()),
    ("frames", pa.int64()),
    ("tags", pa.map_(pa.string(), pa.string())),
    ("left_out", pa.string()),
]


def _check_output(path: Path, inputs: list[Path], overwrite: bool) -> None:
    """Refuse to replace anything but a dataset, and that unless it is asked for."""
    check_folder_output(path, inputs)
    if path.exists() and any(path.iterdir()):
        if not (path / INFO_FILE).is_file():
            raise UsageError(
                f"{path} is no LeRobot dataset, and is not written over; name a new folder"
            )
        if not overwrite:
            raise UsageError(f"{path} exists; name a new folder, or replace it with --overwrite")


def export_dataset(source: Source, config: DatasetConfig, path: Path, overwrite: bool) -> pa.Table:
    """Write the folder `path`. Returns a row for each episode, and for each that is left out."""
    _check_output(path, source.places.paths, overwrite)
    tables = Tables(source, Settings(clock=config.clock, reach=Reach(minds_gaps=True)))
    tables.load(expressions_of(config), Beyond.ALL, of_episodes=True)
    finder = Finder(tables, parse_expression(config.episodes)) if config.episodes else None
    if config.task.text is not None and not config.task.text.strip():
        log.warning("the task is empty; say what the robot does, if the policy is to read that")
    with ExitStack() as stack:
        cameras = {
            key: Camera(
                own.topic,
                own,
                stack.enter_context(Footage(source, own.topic)),
                config.video,
                config.rate,
            )
            for key, own in config.features.items()
            if own.topic
        }
        elements = elements_of(tables, config)
        if not (episodes := find_episodes(source, finder)):
            why = f"{config.episodes} never holds" if finder else "the selection is empty"
            raise UsageError(f"there is no episode, as {why}")
        sampler = stack.enter_context(sampling(tables, config, elements, episodes))
        draft = stack.enter_context(replacing_folder(path, overwrite))
        names = {
            key: [element.name for element in elements[key]]
            for key in config.features
            if key not in cameras
        }
        writer = stack.enter_context(DatasetWriter(draft, source.scratch, config, names, cameras))
        export = _Export(source, config, sampler, cameras, writer)
        for number, episode in enumerate(episodes, 1):
            before = writer.frames
            export.add(episode)
            WATCHER.get()(number / len(episodes), writer.frames - before)
        if not writer.episodes:
            raise IncompleteError(
                *source.problems,
                *export.warnings(),
                "no episode can be used, so nothing is written",
            )
        writer.finish()
        account = export.account()
        pq.write_table(account, draft / SOURCES_FILE)
    for line in export.warnings():
        log.warning("%s", line)
    return account


class _Export:
    """Adds episodes to a dataset."""

    def __init__(
        self,
        source: Source,
        config: DatasetConfig,
        sampler: Sampler,
        cameras: Mapping[str, Camera],
        writer: DatasetWriter,
    ) -> None:
        self._left_out: list[str] = []
        self._has_gaps = False
        self._source = source
        self._config = config
        self._sampler = sampler
        self._cameras = cameras
        self._writer = writer
        self._rows: list[dict[str, Any]] = []

    def account(self) -> pa.Table:
        repeats = [(REPEATS + key, pa.int64()) for key in self._cameras]
        ages = [(AGE + key, pa.float64()) for key in self._config.features]
        return pa.Table.from_pylist(self._rows, pa.schema([*_ACCOUNT, *repeats, *ages]))

    def warnings(self) -> Iterator[str]:
        """A line on each episode that is left out, and on what concerns them all."""
        yield from self._left_out
        if self._has_gaps and self._config.on_gap == "skip":
            yield "on_gap: split keeps the good stretches, and a tolerance allows silences"
        kept = [row for row in self._rows if "frames" in row]
        for key, camera in self._cameras.items():
            repeats = sum(row[REPEATS + key] for row in kept)
            if 2 * repeats > self._writer.frames:
                share = repeats / self._writer.frames
                yield f"{share:.0%} of the frames repeat a picture of {camera.topic}; lower fps"

    def add(self, episode: Episode) -> None:
        row = self._row_of(episode)
        name = f"the episode at {row['t']:.3f} s of {episode.info.name}"
        try:
            if episode.flaw:
                raise LeftOutError(episode.flaw)
            frames = self._sampler.frames(episode)
            for why in self._add_stretches(frames, self._fixed_task(episode)):
                log.warning("%s is split, as %s", name, why)
        except LeftOutError as error:
            self._rows.append(row | {"left_out": str(error)})
            self._left_out.append(f"{name} is left out: {error}")
            return
        for remark in (*episode.remarks, *frames.remarks):
            log.warning("%s %s", name, remark)

    def _row_of(self, episode: Episode) -> dict[str, Any]:
        info = episode.info
        timeline = episode.timeline
        return {
            "recording": info.name,
            "path": self._source.contents.address(info.path) if info.path else info.folder.label,
            "run": episode.run,
            "start": timeline.log_time(episode.start),
            "end": timeline.log_time(episode.end),
            "t": (episode.start - timeline.start) / SECOND,
            "tags": episode.tags,
        }

    def _fixed_task(self, episode: Episode) -> str | None:
        task = self._config.task
        if task.tag and task.tag not in episode.tags:
            raise LeftOutError(f"it has no tag {task.tag}, and so no task")
        return episode.tags[task.tag] if task.tag else task.text

    def _add_stretches(self, frames: Frames, task: str | None) -> list[str]:
        """Add all of it, or the good stretches if it may be split. Returns why it was."""
        done = 0
        while stretch := next((own for own in self._stretches(frames) if own.start >= done), None):
            if self._add(frames, stretch, task):
                done = stretch.stop
        causes = frames.causes()
        if not done:
            self._has_gaps = True
            raise LeftOutError(causes[0])
        return causes

    def _stretches(self, frames: Frames) -> list[range]:
        """The frames that make episodes, by the gaps that are known so far."""
        if not frames.gaps:
            return frames.good_stretches()
        stretches = frames.good_stretches() if self._config.on_gap == "split" else []
        return [own for own in stretches if len(own) >= self._config.rate * _FEWEST_SECONDS]

    def _add(self, frames: Frames, stretch: range, task: str | None) -> bool:
        """Whether it was added. If not, its frames have one more gap."""
        rows = slice(stretch.start, stretch.stop)
        values = {key: own[rows] for key, own in frames.values.items()}
        shots = {}
        for number, (key, camera) in enumerate(self._cameras.items()):
            path = self._source.scratch / f"shot{number}.mp4"
            try:
                shots[key] = camera.shoot(frames.episode.info.name, values[key][:, 0], path)
            except PictureError as error:
                gap = stretch[error.frames.start : error.frames.stop]
                when = frames.when(int(frames.times[gap.start]))
                frames.gaps.append((gap, f"the image of {camera.topic} at {when} is bad: {error}"))
                return False
        tasks = values[TASK][:, 0].tolist() if task is None else [task] * len(stretch)
        row = self._row_of(frames.episode) | {
            "episode_index": self._writer.episodes,
            "start": frames.log_time(stretch[0]),
            "end": frames.log_time(stretch[-1]),
            "t": frames.times[stretch[0]] / SECOND,
            "frames": len(stretch),
        }
        row |= {AGE + key: frames.ages[key][rows].max() for key in self._config.features}
        for key, shot in shots.items():
            self._cameras[key].look = shot.look
            row[REPEATS + key] = np.count_nonzero(np.diff(values[key][:, 0]) == 0)
        self._writer.add(values, tasks, shots)
        self._rows.append(row)
        return True
