"""Writing a folder in LeRobot's format v3.0, an episode at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from thadam_ros.images.video import JoinedVideo
from thadam_ros.model.arrays import Array
from thadam_ros.model.times import SECOND
from thadam_ros.system.disk import Closing
from thadam_ros.training.cameras import Camera, Shot
from thadam_ros.training.config import OWN_COLUMNS, DatasetConfig
from thadam_ros.training.frames import LONGEST_EPISODE
from thadam_ros.training.statistics import AllNumbers, Statistics, of_numbers, of_pictures

INFO_FILE = "meta/info.json"
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA = f"data/{_PLACE}.parquet"
_VIDEO = f"videos/{{video_key}}/{_PLACE}.mp4"
_EPISODES = f"meta/episodes/{_PLACE}.parquet"
_FILES_IN_A_CHUNK = 1000
_DATA_MIB = 100
_HELD_ROW_BYTES = 32 * 2**20
_EPISODES_IN_A_FILE = 250
_TASK_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": held,
            "metadata": None,
        }
        for name, kind, held in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}
"""LeRobot reads the tasks with pandas, and needs their texts as the index."""


class _Place(NamedTuple):
    """Where a file stands in its sequence."""

    chunk_index: int
    file_index: int

    @classmethod
    def of(cls, number: int) -> _Place:
        return cls(*divmod(number, _FILES_IN_A_CHUNK))

    def new_path(self, root: Path, pattern: str, **more: str) -> Path:
        path = root / pattern.format(**self._asdict(), **more)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def columns(self, prefix: str) -> dict[str, Any]:
        return {f"{prefix}/{name}": value for name, value in self._asdict().items()}


class _Videos(Closing):
    """The files of one camera."""

    def __init__(self, root: Path, key: str, rate: Fraction, max_bytes: int) -> None:
        self.levels: Any = 0
        self._root = root
        self._key = key
        self._rate = rate
        self._max_bytes = max_bytes
        self._number = -1
        self._file: JoinedVideo | None = None

    def add(self, shot: Shot, count: int) -> dict[str, Any]:
        """Returns the columns that say where the episode is."""
        file = self._file
        if (
            file is None
            or file.size + shot.path.stat().st_size > self._max_bytes
            or (file.frames + count) / self._rate * SECOND > LONGEST_EPISODE
        ):
            self.finish()
            self._number += 1
            path = _Place.of(self._number).new_path(self._root, _VIDEO, video_key=self._key)
            file = self._file = JoinedVideo(path, self._rate)
        file.append(shot.path, count)
        self.levels += shot.levels
        prefix = f"videos/{self._key}"
        return _Place.of(self._number).columns(prefix) | {
            f"{prefix}/from_timestamp": float((file.frames - count) / self._rate),
            f"{prefix}/to_timestamp": float(file.frames / self._rate),
        }

    def finish(self) -> None:
        if self._file:
            self._file.finish()

    def close(self) -> None:
        if self._file:
            self._file.close()


class DatasetWriter(Closing):
    """Fills the new folder `root`, which is whole once it is `finish`ed.

    `names` has those of each feature's numbers.
    """

    def __init__(
        self,
        root: Path,
        scratch: Path,
        config: DatasetConfig,
        names: Mapping[str, Sequence[str]],
        cameras: Mapping[str, Camera],
    ) -> None:
        self.episodes = 0
        self.frames = 0
        self._root = root
        self._config = config
        self._names = names
        self._cameras = cameras
        self._videos = {
            key: _Videos(root, key, config.rate, config.video.file_size) for key in cameras
        }
        widths = {key: len(own) for key, own in names.items()} | dict.fromkeys(OWN_COLUMNS, 1)
        self._numbers = {
            key: AllNumbers(scratch / f"numbers{number}", width)
            for number, (key, width) in enumerate(widths.items())
        }
        self._tasks: dict[str, int] = {}
        self._rows: list[pa.RecordBatch] = []
        self._row_bytes = 0
        self._data_files = 0
        self._described: list[dict[str, Any]] = []

    def close(self) -> None:
        for videos in self._videos.values():
            videos.close()

    def add(
        self, values: Mapping[str, Array], tasks: Sequence[str], shots: Mapping[str, Shot]
    ) -> None:
        """Add an episode, which has a task and a row of each feature's `values` for each frame."""
        count = len(tasks)
        numbers = np.arange(count)
        rate = self._config.rate
        own: dict[str, Array] = {
            "timestamp": (numbers * rate.denominator / rate.numerator).astype(np.float32),
            "frame_index": numbers,
            "episode_index": np.full(count, self.episodes),
            "index": numbers + self.frames,
            "task_index": np.array([self._tasks.setdefault(t, len(self._tasks)) for t in tasks]),
        }
        columns = {key: values[key] for key in self._names}
        columns |= {name: column[:, None] for name, column in own.items()}
        self._rows.append(pa.record_batch({key: _column(own) for key, own in columns.items()}))
        self._row_bytes += self._rows[-1].nbytes

        row = {"episode_index": self.episodes, "tasks": list(dict.fromkeys(tasks)), "length": count}
        row |= _Place.of(self._data_files).columns("data")
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + count}
        statistics = {key: of_numbers(column) for key, column in columns.items()}
        for key, column in columns.items():
            self._numbers[key].add(column)
        for key, shot in shots.items():
            row |= self._videos[key].add(shot, count)
            statistics[key] = of_pictures(shot.levels, count)
        row |= {f"stats/{key}/{n}": v for key, own in statistics.items() for n, v in own.items()}
        self._described.append(row | self._place_of_episode().columns("meta/episodes"))
        self.frames += count
        self.episodes += 1
        if self._row_bytes >= _HELD_ROW_BYTES:
            self._write_rows()
        if len(self._described) == _EPISODES_IN_A_FILE:
            self._write_episodes()

    def _place_of_episode(self) -> _Place:
        return _Place.of((self.episodes - len(self._described)) // _EPISODES_IN_A_FILE)

    def _write_rows(self) -> None:
        path = _Place.of(self._data_files).new_path(self._root, _DATA)
        with pq.ParquetWriter(path, self._rows[0].schema) as writer:
            for batch in self._rows:
                writer.write_batch(batch)
        self._data_files += 1
        self._rows = []
        self._row_bytes = 0

    def _write_episodes(self) -> None:
        path = self._place_of_episode().new_path(self._root, _EPISODES)
        pq.write_table(pa.Table.from_pylist(self._described), path)
        self._described = []

    def finish(self) -> None:
        """Write all that is left. It must have an episode."""
        if self._rows:
            self._write_rows()
        if self._described:
            self._write_episodes()
        statistics: dict[str, Statistics] = {
            k: own.statistics() for k, own in self._numbers.items()
        }
        for key, videos in self._videos.items():
            videos.finish()
            statistics[key] = of_pictures(videos.levels, self.frames)
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        metadata = {"pandas": json.dumps(_TASK_INDEX)}
        pq.write_table(pa.table(tasks, metadata=metadata), self._root / "meta/tasks.parquet")
        (self._root / "meta/stats.json").write_text(json.dumps(statistics, indent=2))
        (self._root / INFO_FILE).write_text(json.dumps(self._info(), indent=2))

    def _info(self) -> dict[str, Any]:
        config = self._config
        fps = int(config.rate) if config.rate.denominator == 1 else float(config.rate)
        features: dict[str, Any] = {
            key: self._cameras[key].description(fps)
            if key in self._cameras
            else {"dtype": "float32", "shape": [len(self._names[key])], "names": self._names[key]}
            for key in config.features
        }
        for name in OWN_COLUMNS:
            kind = "float32" if name == "timestamp" else "int64"
            features[name] = {"dtype": kind, "shape": [1], "names": None}
        return {
            "codebase_version": "v3.0",
            "robot_type": config.robot_type,
            "fps": fps,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "splits": {"train": f"0:{self.episodes}"},
            "chunks_size": _FILES_IN_A_CHUNK,
            "data_files_size_in_mb": _DATA_MIB,
            "video_files_size_in_mb": max(config.video.file_size // 2**20, 1),
            "data_path": _DATA,
            "video_path": _VIDEO if self._cameras else None,
            "features": features,
        }


def _column(values: Array) -> pa.Array:
    """LeRobot stores a feature of one number as a plain column."""
    flat = pa.array(values.ravel())
    return pa.FixedSizeListArray.from_arrays(flat, values.shape[1]) if values.shape[1] > 1 else flat
