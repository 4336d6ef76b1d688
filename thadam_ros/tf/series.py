"""One frame's pose in another, over time, as rows that look like a table's."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from thadam_ros.datasets.event_times import DOMAINS, guess_domains
from thadam_ros.join.inputs import NamedArrays
from thadam_ros.model.arrays import Ints, nullable, timestamps
from thadam_ros.model.columns import TIME_COLUMNS, TIMESTAMP
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.times import DAY
from thadam_ros.source.source import Source
from thadam_ros.tf.buffer import POSE_COLUMNS, TfBuffer
from thadam_ros.tf.lookup import ERRORS, OK, fastest_edge, lookup

log = logging.getLogger(__name__)

BATCH_ROWS = 16_384
POSE_FIELDS = [*((name, pa.float64()) for name in POSE_COLUMNS), ("error", pa.string())]
_ENVELOPE = [
    ("_recording", pa.string()),
    ("_time_domain", pa.string()),
    *((column.name, TIMESTAMP) for column in TIME_COLUMNS),
]


class TfSeries:
    """The pose of `frame` in `target`. Its own rows are at the stamps of the fastest edge."""

    schema = pa.schema([*POSE_FIELDS, *_ENVELOPE])

    def __init__(
        self,
        source: Source,
        buffers: Mapping[str, TfBuffer],
        target: str,
        frame: str,
        max_gap: int | None = None,
    ) -> None:
        self.dataset = f"tf[{target},{frame}]"
        self.buffers = buffers
        self.failures = Counter[str]()
        self._source = source
        self._frames = target.removeprefix("/"), frame.removeprefix("/")
        self._max_gap = max_gap
        known = sorted({name for buffer in buffers.values() for name in buffer.frame_names()})
        for name in self._frames:
            if name not in known:
                raise UsageError(f"there is no frame {name!r}; {suggest(name, known)}")
        self._edges = {
            name: fastest_edge(buffer, *self._frames) for name, buffer in buffers.items()
        }

    def poses(self, recording: str, times: Ints) -> NamedArrays:
        """The pose at each time, or nulls and the error."""
        poses = np.zeros((len(POSE_COLUMNS), len(times)))
        errors = np.full(len(times), ERRORS.index("not_connected"))
        if recording in self.buffers:
            poses, errors = lookup(self.buffers[recording], *self._frames, times, self._max_gap)
        failed = errors != OK
        counts = np.bincount(errors[failed], minlength=len(ERRORS)).tolist()
        self.failures += Counter(dict(zip(ERRORS, counts, strict=True)))
        columns = {
            name: nullable(axis, failed) for name, axis in zip(POSE_COLUMNS, poses, strict=True)
        }
        return columns | {"error": pa.array(ERRORS).take(nullable(errors, ~failed))}

    def stamps(self, recording: str) -> Iterator[tuple[Ints, Ints]]:
        """The times of its own rows, and their log times. A static chain has one row."""
        edge = self._edges[recording]
        if edge is None:
            span = self._source.spans[recording]
            time = np.array([max(span.bounds[0], span.recording_start)])
            yield time, time
            return
        for start in range(0, edge.count, BATCH_ROWS):
            stamps, records = edge.part(start, BATCH_ROWS)
            yield stamps.copy(), records["log_time"].copy()

    def on_own_clock(self, recording: str, times: Ints) -> Ints:
        """Times as they are or, if TF is on another clock, that clock at those log times."""
        edge = self._edges.get(recording)
        if edge is None or not len(times):
            return times
        stamps, records = edge.open()
        is_foreign = (times < stamps[0] - DAY) | (times > stamps[-1] + DAY)
        if not is_foreign.any():
            return times
        every = max(len(stamps) // BATCH_ROWS, 1)
        log_times = np.maximum.accumulate(records["log_time"][::every])
        shifts = stamps[::every] - log_times
        drift = np.interp(times - log_times[0], log_times - log_times[0], shifts - shifts[0])
        return np.where(is_foreign, times + shifts[0] + drift.astype(np.int64), times)

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of its own rows."""
        needs_poses = any(not name.startswith("_") for name in names)
        for recording in self.buffers:
            for stamps, log_times in self.stamps(recording):
                poses = self.poses(recording, stamps) if needs_poses else {}
                columns = poses | envelope(recording, stamps, log_times)
                yield pa.RecordBatch.from_pydict({name: columns[name] for name in names})

    def report_failures(self) -> None:
        """Say how many lookups failed, and why."""
        for error, count in self.failures.items():
            log.warning("%s: %d lookups failed with %s", self.dataset, count, error)


def envelope(recording: str, stamps: Ints, log_times: Ints) -> NamedArrays:
    """The envelope columns of lookups at these stamps."""
    return {
        "_recording": pa.repeat(recording, len(stamps)),
        "_time_domain": pa.array(DOMAINS).take(guess_domains(stamps, log_times)),
        "_log_time": timestamps(log_times),
        "_publish_time": pa.nulls(len(stamps), TIMESTAMP),
        "_header_time": timestamps(stamps),
        "_event_time": timestamps(stamps),
    }
