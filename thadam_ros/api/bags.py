"""Converting and reading bags, as Python functions."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.triggers import checked_tags
from thadam_ros.conversion.generated import convert_bags, made_portable, read_tables
from thadam_ros.conversion.jobs import Workers
from thadam_ros.conversion.pipeline import run_bags
from thadam_ros.conversion.sources import ConvertOptions, SourceBag, bag_config
from thadam_ros.generate.proposals import GenerationOptions
from thadam_ros.model.counts import Control, Result
from thadam_ros.model.errors import UsageError
from thadam_ros.model.options import AnyPath, Filters, MomentLike, Paths, listed

if TYPE_CHECKING:
    from thadam_ros.incidents.bag_feed import Foreseen


def foresee(pipeline: Pipeline, bag: SourceBag) -> Foreseen:
    """For `ConvertOptions`. Few conversions need it, so it is loaded only when one does."""
    from thadam_ros.evaluation import foresight

    return foresight.foresee(pipeline, bag)


def convert(
    bags: Paths,
    output: AnyPath,
    *,
    config: AnyPath | None = None,
    topics: Filters = None,
    exclude: Filters = None,
    start: MomentLike | None = None,
    end: MomentLike | None = None,
    msg_dirs: Paths = (),
    distro: str | None = None,
    with_blobs: bool = False,
    joints_by_name: bool = False,
    portable: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    tags: Mapping[str, str] | None = None,
    control: Control | None = None,
) -> Result:
    """Convert bags to Parquet in the data folder `output`, as `thadam convert` does.

    The keywords are the command's options. Input that cannot be read does not raise an error: it
    is listed in the result's `problems`. Pass a `Control` to follow the progress or to stop it.

    >>> result = thadam_ros.convert("bags", "out", tags={"site": "lab"})
    >>> result.tables["parquet/odom"].written, result.problems
    (402, [])
    """
    if jobs is not None and jobs < 1:
        raise UsageError("jobs must be at least 1")
    selection = bag_config(
        topics=topics, exclude=exclude, start=start, end=end, msg_dirs=msg_dirs, distro=distro
    )
    paths = list(map(Path, listed(bags)))
    labels = checked_tags((key, str(value)) for key, value in (tags or {}).items())
    workers = Workers(jobs, scheduler)
    options = ConvertOptions(
        selection, overwrite, workers, control or Control(), labels, foresee=foresee
    )
    if config is None:
        generation = GenerationOptions(with_blobs, joints_by_name)
        return convert_bags(paths, Path(output), generation, options, portable)
    if with_blobs or joints_by_name:
        raise UsageError(
            "--with-blobs and --joints-by-name shape generated datasets; drop --config"
        )
    pipeline = Pipeline.load(Path(config))
    if portable:
        pipeline = made_portable(pipeline)
    return run_bags(pipeline, Path(output), paths, options)


def read_bag(
    path: AnyPath,
    topics: Filters = None,
    *,
    msg_dirs: Paths = (),
    distro: str | None = None,
    with_blobs: bool = False,
    start: MomentLike | None = None,
    end: MomentLike | None = None,
) -> dict[str, pa.Table]:
    """Read a bag into memory, with each topic as the table that `convert` would write.

    The tables are keyed by topic. If a topic has a second table, for another type or encoding,
    that one is under its dataset's id. What cannot be read is logged as a warning and left out.

    >>> tables = thadam_ros.read_bag("bags/monday.mcap", ["/cmd_vel"], end="1s")
    >>> tables["/cmd_vel"]["linear.x"].to_pylist()
    [0.5, 0.5, 0.5]
    """
    selection = bag_config(topics=topics, start=start, end=end, msg_dirs=msg_dirs, distro=distro)
    return read_tables(Path(path), selection, GenerationOptions(with_blobs))
