"""The poses of one frame in another, as rows that look like a table's."""

from __future__ import annotations

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from thadam_ros.datasets.fields import DOMAINS, guess_domains
from thadam_ros.join.clocks import StampReader
from thadam_ros.join.inputs import FirstRows, JoinInput, Matching, SourceTable
from thadam_ros.join.loading import LoadedInput
from thadam_ros.join.series import Series
from thadam_ros.model.arrays import Ints, Mask, nullable, timestamps
from thadam_ros.model.columns import TIME_COLUMNS, TIMESTAMP
from thadam_ros.model.errors import ThadamError, UsageError, Warnings, suggest
from thadam_ros.model.findings import counted
from thadam_ros.signals.columns import members_at
from thadam_ros.signals.shapes import POSE_COLUMNS
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays
from thadam_ros.store.tables import StoredTable
from thadam_ros.tf.buffer import Buffers
from thadam_ros.tf.lookup import ERRORS, OK, Chain, Lookups, Reach, lookup
from thadam_ros.timing.offsets import NO_STAMP, Moments, Offsets, describe_distance, describe_times
from thadam_ros.timing.timeline import Run, intersection

log = logging.getLogger(__name__)

BATCH_ROWS = 16_384
POSE_FIELDS = [*((name, pa.float64()) for name in POSE_COLUMNS), ("error", pa.string())]

_ENVELOPE = [
    ("_topic", pa.string()),
    ("_position", pa.int64()),
    ("_time_domain", pa.string()),
    ("_quality_status", pa.string()),
    *((column.name, TIMESTAMP) for column in TIME_COLUMNS),
]


class TfSeries:
    """The pose of `frame` in `target`. Its own rows are at the stamps of the fastest edge."""

    schema = pa.schema([*POSE_FIELDS, *_ENVELOPE])

    def __init__(
        self, source: Source, buffers: Buffers, frames: tuple[str, str], reach: Reach
    ) -> None:
        self.dataset = "tf[{},{}]".format(*frames)
        self._source = source
        self._outcomes = Counter[int]()
        self._tell = Warnings(level=logging.INFO)
        target, frame = (name.removeprefix("/") for name in frames)
        known = sorted({name for buffer in buffers.values() for name in buffer.frame_names()})
        for name in (target, frame):
            if name not in known:
                raise UsageError(f"there is no frame {name!r}; {suggest(name, known)}")
        self.chains = {key: Chain(own, target, frame, reach) for key, own in buffers.items()}
        """By recording and run."""
        for chain in self.chains.values():
            names = list(chain.buffer.frames)
            for child, shift in chain.apart.items():
                apart = describe_distance(
                    f"the stamps of the edge to {names[child]}", "the others", shift
                )
                self._tell(f"{self.dataset}: {apart}, so it is matched by log time")
            for child in (child for child, edge in chain.edges.items() if edge.is_mended):
                jump = f"the stamps of the edge to {names[child]} step back or jump"
                self._tell(f"{self.dataset}: {jump}, so it is matched by log time")

    @property
    def moves(self) -> bool:
        """Whether an edge between its frames is not static."""
        return any(chain.fastest.history for chain in self.chains.values())

    def lookups_for(
        self, key: tuple[str, int], moments: Moments, name: str, is_obeyed: bool
    ) -> Lookups:
        """What TF's clock showed at some rows of `name`. If they are `is_obeyed`, their stamps."""
        offsets = self.chains[key].offsets if key in self.chains else Offsets()
        if not offsets:
            return Lookups(moments.log_times)
        distance = None if is_obeyed else moments.offsets.distance_from(offsets)
        if distance is None and (is_obeyed or moments.offsets.is_unbroken):
            return Lookups(np.where(moments.stamps == NO_STAMP, moments.log_times, moments.stamps))
        why = f"the stamps of {name} step back or jump"
        if distance is not None:
            why = describe_distance(describe_times(name, moments.offsets), "those of TF", distance)
        self._tell(f"looking TF up by log time, because {why}")
        return Lookups(offsets.stamps_at(moments.log_times), moments.log_times)

    def poses(
        self, key: tuple[str, int], asked: Lookups, counts: Mask | None = None
    ) -> NamedArrays:
        """The pose at each time, or nulls and the error. `counts` marks those to tell of."""
        poses = np.zeros((len(POSE_COLUMNS), len(asked.stamps)))
        errors = np.full(len(asked.stamps), ERRORS.index("not_connected"))
        if key in self.chains:
            poses, errors = lookup(self.chains[key], asked)
        outcomes, totals = np.unique(
            errors if counts is None else errors[counts], return_counts=True
        )
        self._outcomes.update(dict(zip(outcomes.tolist(), totals.tolist(), strict=True)))
        failed = errors != OK
        columns = {
            name: nullable(axis, failed) for name, axis in zip(POSE_COLUMNS, poses, strict=True)
        }
        return columns | {"error": pa.array(ERRORS).take(nullable(errors, ~failed))}

    def own_times(self, key: tuple[str, int]) -> Iterator[tuple[Ints, Ints]]:
        """The log times of its own rows in a run, and their stamps.

        A static chain has a row where the selection begins, and one for each later change.
        """
        chain = self.chains[key]
        history = chain.fastest.history
        if history:
            for start in range(0, history.count, BATCH_ROWS):
                stamps, records = history.part(start, BATCH_ROWS)
                yield records["log_time"].copy(), stamps
            return
        run = chain.buffer.run
        stretches = self._source.spans[key[0]].stretches
        for first, _ in intersection(stretches, [(run.start, run.end)])[:1]:
            arrivals = [edge.static.open()[0][1:] for edge in chain.edges.values() if edge.static]
            steady = np.unique(np.concatenate([[first], *arrivals]))
            times = run.log_times(steady[(steady >= first) & (steady <= run.end)])
            yield times, times

    def rows_at(
        self, key: tuple[str, int], run: Run, log_times: Ints, asked: Lookups, counts: Mask
    ) -> RunRows:
        """Its rows at these times."""
        stamps = asked.stamps
        count = len(stamps)
        columns = self.poses(key, asked, counts) | {
            "_topic": pa.repeat("/tf", count),
            "_position": pa.array(np.zeros(count, np.int64)),
            "_time_domain": pa.array(DOMAINS).take(guess_domains(stamps, log_times)),
            "_quality_status": pa.repeat("good", count),
            "_log_time": timestamps(log_times),
            "_publish_time": pa.nulls(count, TIMESTAMP),
            "_header_time": timestamps(stamps),
            "_event_time": timestamps(stamps),
        }
        return RunRows(
            key[0], run, pa.RecordBatch.from_pydict(columns), run.steady_times(log_times)
        )

    def runs(self, names: Sequence[str]) -> Iterator[RunRows]:
        """Its own rows, with all their columns."""
        for key, chain in self.chains.items():
            run = chain.buffer.run
            for log_times, stamps in self.own_times(key):
                is_selected = self._source.spans[key[0]].holds(run.steady_times(log_times))
                yield self.rows_at(key, run, log_times, Lookups(stamps), is_selected)

    def within(self, recording: str) -> TfSeries:
        """Its rows of one recording."""
        own = copy.copy(self)
        own.chains = {key: chain for key, chain in self.chains.items() if key[0] == recording}
        return own

    def forget_outcomes(self) -> None:
        """Do not tell of the lookups so far, which are in no answer."""
        self._outcomes.clear()

    def conclude(self, needs_a_pose: bool) -> None:
        """Say how many lookups failed, and why. If it `needs_a_pose` and none gave one, raise."""
        failures = [
            f"{counted(count, 'lookup')} failed with {ERRORS[error]}"
            for error, count in sorted(self._outcomes.items())
            if error != OK
        ]
        if needs_a_pose and failures and not self._outcomes[OK]:
            raise ThadamError(
                f"{self.dataset} has no pose at any of these times: {' and '.join(failures)}; "
                "`thadam tf` with no frames shows the tree"
            )
        for line in failures:
            log.warning("%s: %s", self.dataset, line)


def stamped_messages(source: Source, table: StoredTable) -> list[Series]:
    """The header stamps of a table's messages, in each run."""
    first_of_each = FirstRows()

    def pick(part: RunRows) -> tuple[Mask, NamedArrays]:
        return first_of_each(part, np.ones(len(part.rows), bool)), {}

    readable = SourceTable(source, table)
    messages = JoinInput("", readable, [], pick, {}, Matching(), shown=table.schema.names)
    reader = StampReader(source, None, source.scratch)
    loaded = LoadedInput(source, messages, reader, source.scratch / "on", gives_the_rows=True)
    found = [loaded.series[key] for key in sorted(loaded.series)]
    has_header = members_at(table.schema.names, ["header", "stamp"])
    if not (has_header or any(own.offsets("header") for own in found)):
        raise UsageError(f"{table.dataset} has no header stamps; use --rate, or another topic")
    return found
