"""What `thadam tf` answers: the tree, or one frame's poses in another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.join.series import GridSpan, Series
from thadam_ros.model.arrays import (
    Ints,
    timestamps,
)
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import tf_topics
from thadam_ros.questions.output import Rows
from thadam_ros.source.needs import Needed
from thadam_ros.source.selection import Span
from thadam_ros.source.source import Source
from thadam_ros.tf.buffer import Edge, TfBuffer, load_buffers
from thadam_ros.tf.lookup import MAX_GAP, Lookups, Reach
from thadam_ros.tf.series import BATCH_ROWS, POSE_FIELDS, TfSeries, stamped_messages
from thadam_ros.timing.grid import Grid, check_grid
from thadam_ros.timing.offsets import Axis, Moments
from thadam_ros.timing.timeline import Run

_TREE = pa.schema(
    [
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
    needs_a_pose: bool = False
    """Whether it is an error if every lookup fails."""


def answer_tree(source: Source, namespace: str | None) -> Rows:
    """A row for each edge, from the roots down. Rates are in Hz, and gaps in seconds."""
    source.load(Needed.named(tf_topics(namespace)))
    lines = [
        {"_recording": recording, "_run": run, **line}
        for (recording, run), buffer in load_buffers(source, namespace).items()
        if buffer.run in source.spans[recording].runs
        for line in _edges(buffer, source.spans[recording])
    ]
    batch = pa.RecordBatch.from_pylist(lines, pa.schema([*source.key_fields, *_TREE]))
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
            timing = _timing(buffer.run, edge, parent, span)
            if not timing["transforms"] and edge.static:
                count = int((edge.static.open()[1]["parent"] == parent).sum())
                timing = {"transforms": count, "static": True}
            if timing["transforms"]:
                yield {"parent": names[parent], "child": names[child], "static": False, **timing}


def _timing(run: Run, edge: Edge, parent: int, span: Span) -> dict[str, Any]:
    count = 0
    longest = 0
    ends: list[int] = []
    leaps = edge.offsets.leaps(run.leaps)
    for stamps, records in edge.history.blocks() if edge.history else ():
        is_selected = span.holds(run.steady_times(records["log_time"]))
        own = leaps.steady_times(stamps[(records["parent"] == parent) & is_selected])
        if len(own):
            count += len(own)
            longest = max(longest, int(np.diff(own, prepend=ends[-1] if ends else own[0]).max()))
            ends = [ends[0] if ends else int(own[0]), int(own[-1])]
    if count < 2:
        return {"transforms": count}
    rate = (count - 1) * SECOND / max(ends[1] - ends[0], 1)
    return {"transforms": count, "rate": rate, "longest_gap": longest / SECOND}


def answer_poses(source: Source, question: TfQuestion) -> Rows:
    """A row for each time, with the pose or the reason why there is none."""
    if question.on and question.rate:
        raise UsageError("give either a topic whose stamps to use or a rate, not both")
    grid = None if question.rate is None else Grid(question.rate)
    source.load(Needed.named([*tf_topics(question.namespace), *filter(None, [question.on])]))
    buffers = load_buffers(source, question.namespace)
    reach = Reach(MAX_GAP if question.max_gap is None else question.max_gap)
    series = TfSeries(source, buffers, (question.target, question.frame), reach)
    if question.on:
        source.name_absent(table := source.table(question.on))
        timed = _at_messages(stamped_messages(source, table), series, question.on)
    else:
        timed = _at_own_times(source, series, question.times, grid)
    keys = source.key_fields
    schema = pa.schema([("time", TIMESTAMP), ("t", pa.float64()), *keys, *POSE_FIELDS])

    def batches() -> Iterator[pa.RecordBatch]:
        for key, axis, times, asked in timed:
            columns = series.poses(key, asked) | {
                "time": timestamps(times),
                "t": pa.array(axis.elapsed(times) / SECOND),
                "_recording": pa.repeat(key[0], len(times)),
                "_run": pa.repeat(key[1], len(times)),
            }
            yield pa.RecordBatch.from_arrays([columns[c] for c in schema.names], schema=schema)
        series.conclude(question.needs_a_pose)

    return Rows(schema, batches())


class _Times(NamedTuple):
    """Some rows of one run: their times, and those on TF's clock."""

    key: tuple[str, int]
    axis: Axis
    times: Ints
    asked: Lookups


def _at_messages(stamped: Sequence[Series], series: TfSeries, name: str) -> Iterator[_Times]:
    for own in stamped:
        key = own.key.recording, own.key.run
        offsets = own.offsets("header")
        axis = Axis.of(own.span.timeline, own.run, offsets)
        for log_times, samples in own.blocks():
            rows = np.flatnonzero(own.is_selected(log_times))
            stamps = own.stamps(log_times, samples, "header")
            for part in np.array_split(rows, len(rows) // BATCH_ROWS + 1) if len(rows) else ():
                moments = Moments(log_times[part], stamps[part], offsets)
                yield _Times(key, axis, stamps[part], series.lookups_for(key, moments, name, False))


def _at_own_times(
    source: Source, series: TfSeries, given: Ints | None, grid: Grid | None
) -> Iterator[_Times]:
    for key, chain in series.chains.items():
        span = source.spans[key[0]]
        run = chain.buffer.run
        axis = Axis.of(span.timeline, run, chain.offsets)
        own = series.own_times(key)
        if given is not None:
            starts = range(0, len(given) if run in span.runs else 0, BATCH_ROWS)
            parts: Iterable[Ints] = (given[start : start + BATCH_ROWS] for start in starts)
        elif grid:
            parts = _on_grid(grid, own, GridSpan(span, run, chain.offsets), axis)
        else:
            parts = (stamps[span.holds(run.steady_times(log_times))] for log_times, stamps in own)
        yield from (_Times(key, axis, times, Lookups(times)) for times in parts if len(times))


def _on_grid(
    grid: Grid, own: Iterable[tuple[Ints, Ints]], ends: GridSpan, axis: Axis
) -> Iterator[Ints]:
    for log_times, stamps in own:
        ends.add(log_times, stamps)
    parts = [rows for span in ends.selected for rows in grid.rows_between(*span, axis.leaps)]
    check_grid(parts)
    for rows in parts:
        yield from grid.times(rows, BATCH_ROWS)
