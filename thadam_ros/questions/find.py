"""The spans in which a condition holds, and each of them cut out as a bag."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from thadam_ros.evaluation.conditions import Finder
from thadam_ros.evaluation.tables import Settings, Tables
from thadam_ros.join.sorting import in_order
from thadam_ros.model.arrays import split_rows, timestamps, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.findings import some_of
from thadam_ros.model.times import SECOND
from thadam_ros.questions.cutting import Cut, Cutter
from thadam_ros.questions.output import Rows
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.spans import check_condition_form, series_label
from thadam_ros.source.needs import Beyond
from thadam_ros.source.source import Source, warn_of_absence
from thadam_ros.source.spool import NamedArrays

log = logging.getLogger(__name__)

_SPANS = pa.schema(
    [
        ("recording", pa.string()),
        ("start", TIMESTAMP),
        ("end", TIMESTAMP),
        ("t", pa.float64()),
        ("duration", pa.float64()),
        ("series", pa.string()),
    ]
)


@dataclass(frozen=True)
class FindQuestion:
    """A condition, and what becomes of its spans. Durations are in nanoseconds."""

    condition: str
    hold: int = 0
    merge: int | None = None
    namespace: str | None = None
    cut: Cut | None = None


@contextmanager
def answer_find(source: Source, question: FindQuestion) -> Iterator[Rows]:
    """A row for each span, in order of recording and start. `start` and `end` are log times."""
    condition = parse_expression(question.condition)
    check_condition_form(condition)
    tables = Tables(source, Settings(namespace=question.namespace))
    tables.load([condition], Beyond.ALL if question.hold or question.merge else Beyond.NEIGHBOURS)
    finder = Finder(tables, condition)
    cutter = Cutter(source, question.cut) if question.cut else None
    more = [("run", pa.int64())] * source.has_runs + [("bag", pa.string())] * bool(cutter)
    schema = pa.schema([*_SPANS, *more])
    names: dict[str, None] = {}

    def spans() -> Iterator[pa.RecordBatch]:
        unheard = {
            own.source.text: [info.name for info in source.unconverted] for own in condition.signals
        }
        unknown = []
        for number, recording in enumerate(tables.recordings):
            for series, starts, ends in finder.spans(recording, question.hold, question.merge):
                labels = pa.array(series, pa.string())
                names.update(dict.fromkeys(labels.unique().to_pylist()))
                columns = {"start": starts, "finish": ends, "series": labels}
                yield pa.RecordBatch.from_pydict({"k": np.full(len(starts), number), **columns})
            for name in {own.source.text for own in finder.unheard}:
                unheard[name].append(recording)
            unknown += [recording] * (not finder.unheard and not finder.was_known)
        finder.check_matched()
        if not any(source.spans[own].recorded for own in tables.recordings):
            log.warning("the selection has no part of any recording")
        for name, recordings in (pair for pair in unheard.items() if pair[1]):
            warn_of_absence(name, recordings)
        if unknown:
            log.warning(
                "the condition is unknown throughout %s, as its values are null", some_of(unknown)
            )
        tables.conclude(needs_a_pose=True)

    ordered = in_order(spans(), ("k", "start", "series", "finish"), source.scratch / "spans")
    first = next(ordered, None)  # A mistake shows before any of the answer does.
    namesakes = Counter(map(series_label, names))
    labels = {name: series_label(name, namesakes[series_label(name)] > 1) or None for name in names}

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in chain([first], ordered) if first else ():
            for (number,), own in split_rows(batch, ["k"]):
                columns = _described(source, tables.recordings[int(number)], own, labels, cutter)
                yield pa.RecordBatch.from_arrays(
                    [columns[name] for name in schema.names], schema=schema
                )

    with closing(cutter) if cutter else nullcontext():
        yield Rows(schema, batches())


def _described(
    source: Source,
    recording: str,
    spans: pa.RecordBatch,
    labels: Mapping[str, str | None],
    cutter: Cutter | None,
) -> NamedArrays:
    timeline = source.spans[recording].timeline
    starts = to_numpy(spans["start"])
    ends = to_numpy(spans["finish"])
    series = spans["series"].dictionary_encode()
    names = pa.array([labels[name] for name in series.dictionary.to_pylist()], pa.string())
    bags = (
        [cutter.cut(recording, *span) for span in zip(starts.tolist(), ends.tolist(), strict=True)]
        if cutter
        else []
    )
    return {
        "recording": pa.repeat(recording, len(starts)),
        "start": timestamps(starts - timeline.shifts_of(starts)),
        "end": timestamps(ends - timeline.shifts_of(ends)),
        "t": pa.array((starts - timeline.start) / SECOND),
        "duration": pa.array((ends - starts) / SECOND),
        "series": names.take(series.indices),
        "run": pa.array(timeline.run_numbers(starts)),
        "bag": pa.array(bags, pa.string()),
    }
