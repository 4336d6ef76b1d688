"""The questions as Python functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import pyarrow as pa

from thadam_ros.checks.judging import Judge
from thadam_ros.checks.rules import RulesLike, given_rules
from thadam_ros.conversion.sources import bag_config
from thadam_ros.join.inputs import Matching
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.errors import IncompleteError, UsageError, Warnings, suggest
from thadam_ros.model.findings import Finding
from thadam_ros.model.options import AnyPath, DurationLike, MomentLike, Paths, listed
from thadam_ros.questions.align import answer_align
from thadam_ros.questions.export import ExportQuestion, answer_export
from thadam_ros.questions.extract import answer_points, find_bulky, write_images
from thadam_ros.questions.output import Delivery, write_parquet
from thadam_ros.questions.plot import write_plot
from thadam_ros.questions.sql import answer_sql
from thadam_ros.questions.tf import TfQuestion, answer_poses, answer_tree, write_tum
from thadam_ros.source.selection import Selection, TagsLike, optional_limit
from thadam_ros.source.source import Source

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NOT_PARQUET = (".tsv", ".json", ".xlsx")


class SourceOptions(TypedDict, total=False):
    """The keywords that choose what is read from a source, as the commands' options do.

    A source is a bag, a data folder, or a folder of those. What cannot be read of it is logged as
    a warning. A function with an `output` writes that file a little at a time and returns None,
    and otherwise it returns a table.

    A duration can be text such as `"100ms"`, a number of seconds or a `timedelta`. As `start` or
    `end`, such text and a `timedelta` are offsets into each recording, while a `datetime` or a
    number is a log time. A `tolerance` or a `max_gap` of `"none"` lifts that limit.
    """

    recording: str | Sequence[str] | None
    start: MomentLike | None
    end: MomentLike | None
    last: DurationLike | None
    tag: TagsLike
    run: int | Sequence[int] | None
    msg_dirs: Paths
    distro: str | None


@contextmanager
def open_source(
    path: AnyPath, output: Delivery, options: SourceOptions, warns: bool = True
) -> Iterator[Source]:
    """A source, whose problems are logged once the question is answered."""
    known = SourceOptions.__annotations__
    for name in options.keys() - known.keys():
        raise TypeError(f"there is no keyword {name!r}; {suggest(name, known)}")
    selection = Selection.of(
        options.get("recording"),
        options.get("start"),
        options.get("end"),
        options.get("last"),
        options.get("tag"),
        options.get("run"),
    )
    definitions = bag_config(msg_dirs=options.get("msg_dirs", ()), distro=options.get("distro"))
    # Beside the output, because the default temporary folder is often held in memory.
    beside = output.path and output.path.resolve().parent
    is_usable = beside and beside.is_dir() and not beside.is_relative_to(Path(path).resolve())
    with Source(Path(path), selection, definitions, beside if is_usable else None) as source:
        try:
            yield source
        except UsageError as error:
            # What is asked for may be among what is missing.
            if source.unfinished:
                raise IncompleteError(str(error), *source.unfinished) from error
            raise
    output.is_incomplete = bool(source.problems)
    warn = Warnings(None if warns else lambda _: None)
    for problem in source.problems:
        warn(problem)


def sql(
    source: AnyPath,
    query: str | None = None,
    *,
    output: AnyPath | Delivery | None = None,
    raw_text: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Run a SQL query in DuckDB, in which each topic is a table. With none, list their columns.

    >>> thadam_ros.sql("bags", "SELECT count(*) AS messages FROM odom").to_pylist()
    [{'messages': 402}]
    """
    output = Delivery.of(output, raw_text)
    writer = output.writer()
    with open_source(source, output, options) as opened, answer_sql(opened, query) as rows:
        return output.deliver(rows, writer)


def export(
    source: AnyPath,
    signals: str | Sequence[str],
    *,
    on: str | None = None,
    rate: float | None = None,
    clock: str | None = None,
    method: str = "previous",
    tolerance: DurationLike | None = None,
    drop_bad: bool = False,
    namespace: str | None = None,
    output: AnyPath | Delivery | None = None,
    raw_text: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Put signals side by side, as `thadam export` does.

    There is a row for each sample of the first signal, for each message of the topic `on`, or at
    `rate` Hz. An `output` that ends in `.html` is a plot.

    >>> table = thadam_ros.export("bags/monday.mcap", ["speed=/cmd_vel.linear.x"], last="500ms")
    >>> table.select(["t", "speed"]).to_pylist()
    [{'t': 19.5, 'speed': 0.5}, {'t': 20.0, 'speed': 0.5}]
    """
    output = Delivery.of(output, raw_text)
    plot = partial(write_plot, Path(source).resolve().name)
    writer = output.writer(html=plot)
    matching = Matching(method, optional_limit("tolerance", tolerance))
    question = ExportQuestion(
        listed(signals),
        on,
        rate,
        clock,
        matching,
        namespace,
        drop_bad,
        writer is plot,
        not output.returns_table,
    )
    with open_source(source, output, options) as opened, answer_export(opened, question) as rows:
        return output.deliver(rows, writer)


def align(
    data_dir: AnyPath,
    on: str,
    others: str | Sequence[str] = (),
    *,
    clock: str | None = None,
    method: str = "previous",
    tolerance: DurationLike | None = None,
    rate: float | None = None,
    drop_bad: bool = False,
    output: AnyPath | Delivery | None = None,
    raw_text: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Join whole datasets in time, as `thadam align` does. `data_dir` may be any source.

    The datasets `others` are matched to the rows of `on`. With `rate`, all of them are matched to
    a grid of that many Hz over the span of `on`.

    >>> wide = thadam_ros.align("bags/monday.mcap", "odom", ["cmd_vel"], end="200ms")
    >>> wide["cmd_vel._age"].to_pylist()
    [0.0, 0.1, 0.2]
    """
    output = Delivery.of(output, raw_text)
    if output.path and output.path.suffix.lower() in _NOT_PARQUET:
        remedy = "use .parquet, .csv or .jsonl"
        raise UsageError(f"{output.path} names a format that is not written; {remedy}")
    writer = output.writer(default=write_parquet)
    matching = Matching(method, optional_limit("tolerance", tolerance))
    names = [on, *listed(others)]
    with (
        open_source(data_dir, output, options) as opened,
        answer_align(opened, names, matching, clock, rate, drop_bad) as rows,
    ):
        return output.deliver(rows, writer)


def lookup_transform(
    source: AnyPath,
    target: str,
    frame: str,
    times: Any = None,
    *,
    on: str | None = None,
    rate: float | None = None,
    max_gap: DurationLike | None = None,
    namespace: str | None = None,
    output: AnyPath | Delivery | None = None,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Look up the pose of `frame` in `target` over time, as `thadam tf` does.

    `times` are the stamps to look up, as nanoseconds or timestamps, such as another table's
    `time` column. A lookup that fails gives nulls, and says why in the column `error`.

    >>> poses = thadam_ros.lookup_transform("bags/monday.mcap", "map", "odom", rate=0.1)
    >>> poses["translation.x"].to_pylist()
    [5.0, 5.1, 5.2]
    """
    output = Delivery.of(output)
    writer = output.writer(tum=write_tum)
    stamps = None if times is None else _stamps(times)
    gap = optional_limit("max_gap", max_gap)
    question = TfQuestion(target, frame, on, rate, stamps, gap, namespace, not output.returns_table)
    with open_source(source, output, options) as opened:
        return output.deliver(answer_poses(opened, question), writer)


def _stamps(times: Any) -> Ints:
    array = times.combine_chunks() if isinstance(times, pa.ChunkedArray) else pa.array(times)
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_integer(array.type)
    if len(array) and (array.null_count or not is_time):
        raise UsageError("times must be whole nanoseconds or timestamps, with no nulls")
    return nanoseconds(array if pa.types.is_timestamp(array.type) else array.cast(pa.int64()))


def tf_tree(
    source: AnyPath,
    *,
    namespace: str | None = None,
    output: AnyPath | Delivery | None = None,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """List each edge of the TF tree, and whether it is static or else its rate and longest gap.

    >>> thadam_ros.tf_tree("bags/monday.mcap")["child"].to_pylist()
    ['odom', 'base_link', 'camera', 'lidar']
    """
    output = Delivery.of(output)
    writer = output.writer()
    with open_source(source, output, options) as opened:
        return output.deliver(answer_tree(opened, namespace), writer)


def extract(
    source: AnyPath,
    topic: str,
    output: AnyPath | Delivery | None = None,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Write an image topic's files into the new folder `output`, or give a cloud topic's points.

    >>> points = thadam_ros.extract("bags/monday.mcap", "/points", last=1)
    >>> points.select(["x", "y", "z"]).to_pylist()
    [{'x': 1.0, 'y': 0.0, 'z': 20.0}, {'x': 0.0, 'y': 2.0, 'z': 20.0}]
    """
    output = Delivery.of(output)
    with open_source(source, output, options) as opened:
        table, is_cloud = find_bulky(opened, topic)
        if is_cloud:
            writer = output.writer()
            return output.deliver(answer_points(opened, table, output.is_text(writer)), writer)
        if output.path is None:
            raise UsageError(f"{topic} holds images; name the folder to write them to, as with -o")
        output.tell(f"{write_images(opened, table, output.path):,} images and index.parquet")
        return None


def check(
    source: AnyPath, rules: RulesLike = None, **options: Unpack[SourceOptions]
) -> list[Finding]:
    """Find what is wrong with each recording. It is good if no finding has the severity `error`.

    `rules` is a rules file's path, or what such a file holds.

    >>> rules = {"expect": [{"topic": "/odom", "min_rate": 50}]}
    >>> [found.code for found in thadam_ros.check("bags/monday.mcap", rules)]
    ['expect.min_rate']
    """
    return judge_source(source, rules, options)[1]


def judge_source(
    source: AnyPath, rules: RulesLike, options: SourceOptions
) -> tuple[list[str], list[Finding]]:
    """The names of a source's recordings, and what `check` finds."""
    given = given_rules(rules)
    with open_source(source, Delivery(None), options, warns=False) as opened:
        judge = Judge(opened, given)
        return [info.name for info in judge.recordings], judge.findings()
