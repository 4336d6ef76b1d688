"""The questions about tables, transforms, images and points, as Python functions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import pyarrow as pa

from thadam_ros.api.sources import MatchOptions, Output, SourceOptions, open_source
from thadam_ros.join.inputs import Matching
from thadam_ros.model.arrays import Ints, nanoseconds
from thadam_ros.model.errors import UsageError
from thadam_ros.model.options import (
    DurationLike,
    Paths,
    listed,
    optional_limit,
)
from thadam_ros.model.topics import tf_topics
from thadam_ros.questions.align import answer_align
from thadam_ros.questions.clip import write_clip
from thadam_ros.questions.extract import find_bulky, write_images
from thadam_ros.questions.output import Delivery, write_parquet
from thadam_ros.questions.pcd import write_pcd
from thadam_ros.questions.points import answer_points
from thadam_ros.questions.sql import answer_sql
from thadam_ros.questions.tf import TfQuestion, answer_poses, answer_tree
from thadam_ros.questions.trajectories import write_tum
from thadam_ros.tf.moving import Mover

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NOT_PARQUET = (".tsv", ".json", ".xlsx")


class _TextOptions(SourceOptions, total=False):
    raw_text: bool


class _TreeOptions(SourceOptions, total=False):
    namespace: str | None


class _LookupOptions(_TreeOptions, total=False):
    on: str | None
    rate: float | None
    max_gap: DurationLike | None


class _ExtractOptions(_TreeOptions, total=False):
    frame: str | None


@overload
def sql(
    source: Paths, query: str | None = None, *, output: None = None, **options: Unpack[_TextOptions]
) -> pa.Table: ...
@overload
def sql(
    source: Paths, query: str | None = None, *, output: Output, **options: Unpack[_TextOptions]
) -> None: ...
def sql(
    source: Paths,
    query: str | None = None,
    *,
    output: Output | None = None,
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


@overload
def align(
    data_dir: Paths,
    on: str,
    others: str | Sequence[str] = (),
    *,
    output: None = None,
    **options: Unpack[MatchOptions],
) -> pa.Table: ...
@overload
def align(
    data_dir: Paths,
    on: str,
    others: str | Sequence[str] = (),
    *,
    output: Output,
    **options: Unpack[MatchOptions],
) -> None: ...
def align(
    data_dir: Paths,
    on: str,
    others: str | Sequence[str] = (),
    *,
    clock: str | None = None,
    method: str = "previous",
    tolerance: DurationLike | None = None,
    rate: float | None = None,
    drop_bad: bool = False,
    output: Output | None = None,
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


@overload
def lookup_transform(
    source: Paths,
    target: str,
    frame: str,
    times: Any = None,
    *,
    output: None = None,
    **options: Unpack[_LookupOptions],
) -> pa.Table: ...
@overload
def lookup_transform(
    source: Paths,
    target: str,
    frame: str,
    times: Any = None,
    *,
    output: Output,
    **options: Unpack[_LookupOptions],
) -> None: ...
def lookup_transform(
    source: Paths,
    target: str,
    frame: str,
    times: Any = None,
    *,
    on: str | None = None,
    rate: float | None = None,
    max_gap: DurationLike | None = None,
    namespace: str | None = None,
    output: Output | None = None,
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


@overload
def tf_tree(source: Paths, *, output: None = None, **options: Unpack[_TreeOptions]) -> pa.Table: ...
@overload
def tf_tree(source: Paths, *, output: Output, **options: Unpack[_TreeOptions]) -> None: ...
def tf_tree(
    source: Paths,
    *,
    namespace: str | None = None,
    output: Output | None = None,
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


@overload
def extract(
    source: Paths, topic: str, output: None = None, **options: Unpack[_ExtractOptions]
) -> pa.Table: ...
@overload
def extract(
    source: Paths, topic: str, output: Output, **options: Unpack[_ExtractOptions]
) -> None: ...
def extract(
    source: Paths,
    topic: str,
    output: Output | None = None,
    *,
    frame: str | None = None,
    namespace: str | None = None,
    **options: Unpack[SourceOptions],
) -> pa.Table | None:
    """Write an image topic's files into the new folder `output`, or give a topic's points.

    An `output` that ends in `.mp4` is a video. The points of a cloud or a laser scan are in their
    own frame, or else are moved into `frame`.

    >>> points = thadam_ros.extract("bags/monday.mcap", "/points", last=1)
    >>> points.select(["x", "y", "z"]).to_pylist()
    [{'x': 1.0, 'y': 0.0, 'z': 20.0}, {'x': 0.0, 'y': 2.0, 'z': 20.0}]
    """
    output = Delivery.of(output)
    with open_source(source, output, options) as opened:
        if output.path and output.path.suffix.lower() == ".mp4" and not frame:
            output.tell(write_clip(opened, topic, output.path))
            return None
        table, has_points = find_bulky(opened, topic, tf_topics(namespace) if frame else ())
        if has_points:
            pcd = partial(write_pcd, opened.scratch)
            writer = output.writer(pcd=pcd)
            mover = Mover(opened, table, frame, namespace) if frame else None
            for_text = output.is_text(writer) and writer is not pcd
            return output.deliver(answer_points(opened, table, for_text, mover), writer)
        if frame:
            raise UsageError(f"{topic} holds images, and --frame moves points; leave it out")
        if output.path is None:
            raise UsageError(f"{topic} holds images; name the folder to write them to, as with -o")
        output.tell(f"{write_images(opened, table, output.path):,} images and index.parquet")
        return None
