"""What `thadam tf` answers: the tree, or one frame's poses in another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from thadam_ros.join.join import check_grid, step_of
from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import (
    Ints,
    is_null,
    keep_rows,
    nanoseconds,
    timestamps,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import tf_topics
from thadam_ros.questions.output import Rows
from thadam_ros.signals.series import members_at
from thadam_ros.source.selection import Span
from thadam_ros.source.source import Source
from thadam_ros.store.tables import StoredTable
from thadam_ros.tf.buffer import POSE_COLUMNS, TfBuffer, load_buffers
from thadam_ros.tf.lookup import BATCH_ROWS, POSE_FIELDS, TfSeries

_TREE = pa.schema(
    [
        ("_recording", pa.string()),
        ("parent", pa.string()),
        ("child", pa.string()),
        ("static", pa.bool_()),
        ("transforms", pa.int64()),
        ("rate", pa.float64()),
        ("longest_gap", pa.float64()),
    ]
)


@dataclass(frozen=True)
class TfQuestion:
    """Whose pose is wanted, and at which times. By default, those of the fastest edge."""

    target: str
    frame: str
    on: str | None = None
    rate: float | None = None
    times: Ints | None = None
    max_gap: int | None = None
    namespace: str | None = None


def answer_tree(source: Source, namespace: str | None) -> Rows:
    """A row for each edge, from the roots down. Rates are in Hz, and gaps in seconds."""
    source.load_named(tf_topics(namespace))
    lines = [
        {"_recording": recording, **line}
        for recording, buffer in load_buffers(source, namespace).items()
        for line in _edges(buffer, source.spans[recording])
    ]
    batch = pa.RecordBatch.from_pylist(lines, _TREE)
    if not source.recording_fields:
        batch = batch.drop_columns(["_recording"])
    return Rows(batch.schema, iter([batch]))


def _edges(buffer: TfBuffer, span: Span) -> Iterator[dict[str, Any]]:
    names = list(buffer.frames)

    def lineage(frame: int) -> list[str]:
        frames = [frame]
        while (edge := buffer.edges.get(frames[-1])) and next(iter(edge.parents)) not in frames:
            frames.append(next(iter(edge.parents)))
        return [names[number] for number in reversed(frames)]

    for child in sorted(buffer.edges, key=lineage):
        edge = buffer.edges[child]
        for parent in edge.parents:
            timing = _timing(edge.history, parent, span) if edge.history else {"transforms": 1}
            if timing["transforms"]:
                yield {
                    "parent": names[parent],
                    "child": names[child],
                    "static": not edge.history,
                    **timing,
                }


def _timing(history: SampleFile, parent: int, span: Span) -> dict[str, Any]:
    count = 0
    longest = 0
    ends: list[int] = []
    for start in range(0, history.count, BATCH_ROWS):
        stamps, records = history.part(start, BATCH_ROWS)
        own = stamps[(records["parent"] == parent) & span.holds(records["log_time"])]
        if len(own):
            count += len(own)
            longest = max(longest, int(np.diff(own, prepend=ends[-1] if ends else own[0]).max()))
            ends = [ends[0] if ends else int(own[0]), int(own[-1])]
    if count < 2:
        return {"transforms": count}
    rate = (count - 1) * SECOND / (ends[1] - ends[0])
    return {"transforms": count, "rate": rate, "longest_gap": longest / SECOND}


def answer_poses(source: Source, question: TfQuestion) -> Rows:
    """A row for each time, with the pose or the reason why there is none."""
    if question.on and question.rate:
        raise UsageError("give either a topic whose stamps to use or a rate, not both")
    source.load_named([*tf_topics(question.namespace), *filter(None, [question.on])])
    buffers = load_buffers(source, question.namespace)
    series = TfSeries(source, buffers, question.target, question.frame, question.max_gap)
    table = source.table(question.on) if question.on else None
    schema = pa.schema(
        [("time", TIMESTAMP), ("t", pa.float64()), *source.recording_fields, *POSE_FIELDS]
    )

    def batches() -> Iterator[pa.RecordBatch]:
        origins: dict[str, int] = {}
        timed = _stamps_of(source, table) if table else _own_times(source, series, question)
        for name, times, first_log_time in timed:
            offset = first_log_time - source.spans[name].recording_start
            origin = origins.setdefault(name, int(times[0]) - offset)
            columns = series.poses(name, times) | {
                "time": timestamps(times),
                "t": pa.array((times - origin) / SECOND),
                "_recording": pa.repeat(name, len(times)),
            }
            yield pa.RecordBatch.from_arrays([columns[c] for c in schema.names], schema=schema)
        series.report_failures()

    return Rows(schema, batches())


_Times = Iterator[tuple[str, Ints, int]]
"""A recording, some times in it, and the log time that goes with the first of those."""


def _stamps_of(source: Source, table: StoredTable) -> _Times:
    """Each selected message's header stamp."""
    if not members_at(table.schema.names, ["header", "stamp"]) and not any(
        rows["_header_time"].null_count < len(rows) for rows in table.batches(["_header_time"])
    ):
        raise UsageError(f"{table.dataset} has no header stamps; use --rate, or another topic")
    last = None
    for batch in source.selected_rows(table, ["_header_time", "_position"]):
        name = batch["_recording"][0].as_py()
        positions = to_numpy(batch["_position"])
        is_new = np.diff(positions, prepend=-1) != 0
        is_new[0] = (name, positions[0]) != last
        last = name, positions[-1]
        if len(rows := keep_rows(batch, is_new)):
            yield name, nanoseconds(rows["_header_time"]), int(nanoseconds(rows["_log_time"])[0])


def _own_times(source: Source, series: TfSeries, question: TfQuestion) -> _Times:
    for name in series.buffers:
        selected = _selected_stamps(source, series, name)
        if question.times is not None:
            yield from _given_times(question.times, name, selected)
        elif question.rate is None:
            yield from selected
        else:
            yield from _grid(selected, step_of(question.rate))


def _selected_stamps(source: Source, series: TfSeries, name: str) -> _Times:
    for stamps, log_times in series.stamps(name):
        if (own := source.spans[name].holds(log_times)).any():
            yield name, stamps[own], int(log_times[own][0])


def _given_times(times: Ints, name: str, selected: _Times) -> _Times:
    _, stamps, log_time = next(selected, (name, np.zeros(1, np.int64), 0))
    for start in range(0, len(times), BATCH_ROWS):
        yield name, times[start : start + BATCH_ROWS], log_time + int(times[start] - stamps[0])


def _grid(selected: _Times, step: int) -> _Times:
    """Whole multiples of the step, from the first selected stamp to the last."""
    ends = [
        (name, int(stamps[0]), int(stamps[-1]), log_time) for name, stamps, log_time in selected
    ]
    if not ends:
        return
    name, first, _, log_time = ends[0]
    grid = range(first + -first % step, ends[-1][2] + 1, step)
    check_grid(len(grid))
    for start in range(0, len(grid), BATCH_ROWS):
        part = grid[start : start + BATCH_ROWS]
        yield name, part.start + np.arange(len(part)) * step, log_time + part.start - first


def write_tum(rows: Rows, stream: BinaryIO) -> None:
    """The trajectory format that evo reads. Lookups that failed are left out."""
    if "_recording" in rows.schema.names:
        raise UsageError("a .tum file holds one trajectory; choose it with --recording")
    for batch in rows.batches:
        found = keep_rows(batch, is_null(batch["error"]))
        poses = zip(*(found[name].to_pylist() for name in POSE_COLUMNS), strict=True)
        for time, pose in zip(to_numpy(found["time"]).tolist(), poses, strict=True):
            seconds = f"{Decimal(time).scaleb(-9):f}"
            stream.write(f"{seconds} {' '.join(map(repr, pose))}\n".encode())
