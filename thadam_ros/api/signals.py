"""The questions that take signals and conditions, as Python functions."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

import pyarrow as pa

from thadam_ros.api.sources import MatchOptions, Output, SourceOptions, open_source
from thadam_ros.conversion.sources import bag_config
from thadam_ros.evaluation.tables import Settings
from thadam_ros.join.inputs import Matching
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import counted, some_of
from thadam_ros.model.options import (
    AnyPath,
    DurationLike,
    Filters,
    Paths,
    listed,
    optional_duration,
    optional_limit,
)
from thadam_ros.questions.cutting import Cut
from thadam_ros.questions.export import Exporter, ExportQuestion
from thadam_ros.questions.find import FindQuestion, answer_find
from thadam_ros.questions.output import Delivery, replacing_output
from thadam_ros.questions.plot import Drawing
from thadam_ros.questions.summary import answer_summary
from thadam_ros.questions.trajectories import write_geojson, write_tum

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _ExportOptions(MatchOptions, total=False):
    on: str | None
    namespace: str | None
    summary: bool
    xy: bool


class _FindOptions(SourceOptions, total=False):
    hold: DurationLike | None
    merge: DurationLike | None
    cut: AnyPath | None
    before: DurationLike | None
    after: DurationLike | None
    topics: Filters
    namespace: str | None
    raw_text: bool


@overload
def export(
    source: Paths,
    signals: str | Sequence[str],
    *,
    output: None = None,
    **options: Unpack[_ExportOptions],
) -> pa.Table: ...
@overload
def export(
    source: Paths,
    signals: str | Sequence[str],
    *,
    output: Output,
    **options: Unpack[_ExportOptions],
) -> None: ...
def export(
    source: Paths,
    signals: str | Sequence[str],
    *,
    on: str | None = None,
    rate: float | None = None,
    clock: str | None = None,
    method: str = "previous",
    tolerance: DurationLike | None = None,
    drop_bad: bool = False,
    namespace: str | None = None,
    summary: bool = False,
    xy: bool = False,
    output: Output | None = None,
    raw_text: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Put signals and expressions side by side, or give their `summary`, as `thadam export` does.

    There is a row for each sample of the first signal, for each message of the topic `on`, or at
    `rate` Hz. An `output` that ends in `.html` is a plot.

    >>> table = thadam_ros.export("bags/monday.mcap", ["speed=/cmd_vel.linear.x"], last="500ms")
    >>> table.select(["t", "speed"]).to_pylist()
    [{'t': 19.5, 'speed': 0.5}, {'t': 20.0, 'speed': 0.5}]
    """
    output = Delivery.of(output, raw_text)
    page = output.path if output.path and output.path.suffix.lower() == ".html" else None
    if xy and not page:
        raise UsageError("--xy shapes a plot; add -o path.html")
    writer = output.writer(html=lambda *_: None, tum=write_tum, geojson=write_geojson)
    is_track = writer in (write_tum, write_geojson)
    if summary and (page or is_track):
        raise UsageError("--summary gives a table; end its file in .csv, .parquet or .jsonl")
    if is_track and len(listed(signals)) > 1:
        raise UsageError(f"{output.path} holds one topic's places and nothing more; name just that")
    settings = Settings(
        Matching(method, optional_limit("tolerance", tolerance)), clock, namespace, drop_bad
    )
    question = ExportQuestion(listed(signals), on, rate, settings, not output.returns_table)
    with open_source(source, output, options) as opened:
        exporter = Exporter(opened, question)
        if summary:
            return output.deliver(answer_summary(exporter), writer)
        if page:
            output.tell(_plot(exporter, page, xy))
            return None
        with exporter.rows(exporter.expressions, by_series=is_track) as rows:
            return output.deliver(rows, writer)


def _plot(exporter: Exporter, path: Path, xy: bool) -> str:
    drawing = Drawing()
    if xy:
        drawing.add_paths(exporter)
    else:
        drawing.add_signals(exporter, exporter.expressions)
    page = drawing.page(f"{some_of(list(drawing.names), 3)} in {exporter.source.title}")
    with replacing_output(path) as draft:
        draft.write_bytes(page)
    return counted(drawing.line_count, "line")


@overload
def find(
    source: Paths, condition: str, *, output: None = None, **options: Unpack[_FindOptions]
) -> pa.Table: ...
@overload
def find(
    source: Paths, condition: str, *, output: Output, **options: Unpack[_FindOptions]
) -> None: ...
def find(
    source: Paths,
    condition: str,
    *,
    hold: DurationLike | None = None,
    merge: DurationLike | None = None,
    cut: AnyPath | None = None,
    before: DurationLike | None = None,
    after: DurationLike | None = None,
    topics: Filters = None,
    namespace: str | None = None,
    output: Output | None = None,
    raw_text: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """List the spans in which a condition holds, as `thadam find` does.

    With `cut`, each is also written as a bag in that new folder.

    >>> spans = thadam_ros.find("bags/monday.mcap", "/odom.twist.twist.linear.x > 0.4")
    >>> spans.select(["t", "duration"]).to_pylist()
    [{'t': 6.5, 'duration': 13.5}]
    """
    output = Delivery.of(output, raw_text)
    writer = output.writer()
    if cut is None and (before, after, topics) != (None, None, None):
        raise UsageError("--before, --after and --topics shape the bags of --cut; add --cut DIR")
    margins = [optional_duration(*pair) or 0 for pair in (("before", before), ("after", after))]
    cutting = (
        None
        if cut is None
        else Cut(Path(cut), margins[0], margins[1], bag_config(topics=topics).topics)
    )
    question = FindQuestion(
        condition,
        optional_duration("hold", hold) or 0,
        optional_duration("merge", merge),
        namespace,
        cutting,
    )
    with open_source(source, output, options) as opened, answer_find(opened, question) as rows:
        return output.deliver(rows, writer)
