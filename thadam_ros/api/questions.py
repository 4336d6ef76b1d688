"""The questions as Python functions. The package exports these names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import pyarrow as pa

from thadam_ros.checks.judging import Judge
from thadam_ros.checks.rules import load_rules, rules_from
from thadam_ros.config.expect import Rules
from thadam_ros.conversion.sources import bag_config
from thadam_ros.join.inputs import Matching
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.errors import IncompleteError, UsageError, suggest
from thadam_ros.model.findings import Finding
from thadam_ros.model.instants import DurationLike, MomentLike
from thadam_ros.model.warnings import Warnings
from thadam_ros.questions.align import answer_align
from thadam_ros.questions.export import ExportQuestion, answer_export
from thadam_ros.questions.extract import answer_points, find_bulky, write_images
from thadam_ros.questions.output import Rows, Writer, save_rows, write_parquet, writer_for
from thadam_ros.questions.plot import write_plot
from thadam_ros.questions.sql import answer_sql
from thadam_ros.questions.tf import TfQuestion, answer_poses, answer_tree, write_tum
from thadam_ros.source.selection import Selection, TagsLike, optional_duration
from thadam_ros.source.source import Source

if TYPE_CHECKING:
    from typing_extensions import Unpack

AnyPath = str | os.PathLike[str]
RulesLike = AnyPath | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
_NOT_PARQUET = (".tsv", ".json", ".xlsx")


class SourceOptions(TypedDict, total=False):
    """The keywords that choose what is read from a source, as the commands' options do.

    A source is a bag, a data folder, or a folder of either. What cannot be read of it is logged as
    a warning. A function with an `output` writes that file a little at a time and returns None,
    and otherwise it returns a table.

    A duration can be text such as `"100ms"`, a number of seconds or a `timedelta`. As `start` or
    `end`, such text and a `timedelta` are offsets into each recording, while a `datetime` or a
    number is a log time.
    """

    recording: str | Sequence[str] | None
    start: MomentLike | None
    end: MomentLike | None
    last: DurationLike | None
    tag: TagsLike
    msg_dirs: AnyPath | Sequence[AnyPath]
    distro: str | None


@contextmanager
def open_source(
    path: AnyPath, output: AnyPath | None, options: SourceOptions, warns: bool = True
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
    )
    folders = options.get("msg_dirs", ())
    listed = [folders] if isinstance(folders, (str, os.PathLike)) else folders
    definitions = bag_config(msg_dirs=list(map(Path, listed)), distro=options.get("distro"))
    # Beside the output, because the default temporary folder is often held in memory.
    beside = None if output is None else Path(output).resolve().parent
    is_usable = beside and beside.is_dir() and not beside.is_relative_to(Path(path).resolve())
    with Source(Path(path), selection, definitions, beside if is_usable else None) as source:
        try:
            yield source
        except UsageError as error:
            # What is asked for may be among what is missing.
            if source.unfinished:
                raise IncompleteError("\n".join([str(error), *source.unfinished])) from error
            raise
    warn = Warnings(None if warns else lambda _: None)
    for problem in source.problems:
        warn(problem)


def align_writer(output: Path, raw_text: bool) -> Writer:
    """Parquet for any extension that names no other format."""
    if output.suffix.lower() in _NOT_PARQUET:
        raise UsageError(
            f"{output} names a format that is not written; use .parquet, .csv or .jsonl"
        )
    return writer_for(output, raw_text, default=write_parquet)


def _deliver(rows: Rows, output: AnyPath | None, writer: Writer | None) -> pa.Table | None:
    if output is None or writer is None:
        return rows.table()
    save_rows(rows, Path(output), writer)
    return None


def _writer(output: AnyPath | None, raw_text: bool, **others: Writer) -> Writer | None:
    return None if output is None else writer_for(Path(output), raw_text, **others)


def sql(
    source: AnyPath,
    query: str | None = None,
    *,
    output: AnyPath | None = None,
    raw_text: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Run a SQL query in DuckDB, in which each topic is a table. With none, list their columns.

    >>> thadam_ros.sql("bags", "SELECT count(*) AS messages FROM odom").to_pylist()
    [{'messages': 402}]
    """
    writer = _writer(output, raw_text)
    with open_source(source, output, options) as opened, answer_sql(opened, query) as rows:
        return _deliver(rows, output, writer)


def export(
    source: AnyPath,
    signals: str | Sequence[str],
    *,
    on: str | None = None,
    rate: float | None = None,
    clock: str | None = None,
    method: str = "previous",
    tolerance: DurationLike | None = None,
    namespace: str | None = None,
    output: AnyPath | None = None,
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
    writer = _writer(output, raw_text, html=write_plot)
    matching = Matching(method, optional_duration("tolerance", tolerance))
    texts = [signals] if isinstance(signals, str) else signals
    question = ExportQuestion(texts, on, rate, clock, matching, namespace)
    with open_source(source, output, options) as opened, answer_export(opened, question) as rows:
        return _deliver(rows, output, writer)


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
    output: AnyPath | None = None,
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
    writer = None if output is None else align_writer(Path(output), raw_text)
    matching = Matching(method, optional_duration("tolerance", tolerance))
    names = [on, others] if isinstance(others, str) else [on, *others]
    with (
        open_source(data_dir, output, options) as opened,
        answer_align(opened, names, matching, clock, rate, drop_bad) as rows,
    ):
        return _deliver(rows, output, writer)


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
    output: AnyPath | None = None,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Look up the pose of `frame` in `target` over time, as `thadam tf` does.

    `times` are the stamps to look up, as nanoseconds or timestamps, such as another table's
    `time` column. A lookup that fails gives nulls, and says why in the column `error`.

    >>> poses = thadam_ros.lookup_transform("bags/monday.mcap", "map", "odom", rate=0.1)
    >>> poses["translation.x"].to_pylist()
    [5.0, 5.1, 5.2]
    """
    writer = _writer(output, False, tum=write_tum)
    stamps = None if times is None else _stamps(times)
    gap = optional_duration("max_gap", max_gap)
    question = TfQuestion(target, frame, on, rate, stamps, gap, namespace)
    with open_source(source, output, options) as opened:
        return _deliver(answer_poses(opened, question), output, writer)


def _stamps(times: Any) -> Ints:
    array = times.combine_chunks() if isinstance(times, pa.ChunkedArray) else pa.array(times)
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_integer(array.type)
    if len(array) and (array.null_count or not is_time):
        raise UsageError("times must be whole nanoseconds or timestamps, with no nulls")
    return nanoseconds(array if pa.types.is_timestamp(array.type) else array.cast(pa.int64()))


def tf_tree(
    source: AnyPath, *, namespace: str | None = None, **options: Unpack[SourceOptions]
) -> pa.Table:
    """List each edge of the TF tree, and whether it is static or else its rate and longest gap.

    >>> thadam_ros.tf_tree("bags/monday.mcap")["child"].to_pylist()
    ['odom', 'base_link', 'camera', 'lidar']
    """
    with open_source(source, None, options) as opened:
        return answer_tree(opened, namespace).table()


def extract(
    source: AnyPath, topic: str, output: AnyPath | None = None, **options: Unpack[SourceOptions]
) -> pa.Table | None:
    """Write an image topic's files into the new folder `output`, or give a cloud topic's points.

    >>> points = thadam_ros.extract("bags/monday.mcap", "/points", last=1)
    >>> points.select(["x", "y", "z"]).to_pylist()
    [{'x': 1.0, 'y': 0.0, 'z': 20.0}, {'x': 0.0, 'y': 2.0, 'z': 20.0}]
    """
    with open_source(source, output, options) as opened:
        table, is_cloud = find_bulky(opened, topic)
        if is_cloud:
            writer = _writer(output, False)
            points = answer_points(opened, table, for_text=writer not in (None, write_parquet))
            return _deliver(points, output, writer)
        if output is None:
            raise UsageError(f"{topic} holds images; name the folder to write them to")
        write_images(opened, table, Path(output))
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
    given = given_rules(rules)
    with open_source(source, None, options, warns=False) as opened:
        return Judge(opened, given).findings()


def given_rules(rules: RulesLike) -> Rules:
    """The rules that the user has named or passed, if any."""
    if rules is None:
        return Rules()
    return load_rules(Path(rules)) if isinstance(rules, (str, os.PathLike)) else rules_from(rules)
