"""The Python API. The package exports these names."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from pydantic import ValidationError

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import find_bags
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.offline import bag_runs
from thadam_ros.engine.offline.conversion import Result
from thadam_ros.engine.offline.jobs import Workers, bag_definitions
from thadam_ros.engine.offline.recording import Control
from thadam_ros.engine.tables.processor import TableProcessor
from thadam_ros.engine.tables.routing import Router
from thadam_ros.generate.pipeline_file import new_file
from thadam_ros.generate.proposals import GenerationOptions
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import UsageError
from thadam_ros.model.warnings import Warnings

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Names = str | Sequence[str] | None
Folders = PathLike | Sequence[PathLike]


def convert(
    bags: Folders,
    output: PathLike,
    *,
    config: PathLike | None = None,
    topics: Names = None,
    exclude: Names = None,
    start: int | str | None = None,
    end: int | str | None = None,
    msg_dirs: Folders = (),
    distro: str | None = None,
    with_blobs: bool = False,
    joints_by_name: bool = False,
    portable: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    overwrite: bool = False,
    control: Control | None = None,
) -> Result:
    """Convert bags to Parquet in `output`, as `thadam convert` does.

    Input that cannot be read does not raise: it is listed in the result's `problems`.
    """
    if jobs < 1:
        raise UsageError("jobs must be at least 1")
    overrides = bag_overrides(topics, exclude, start, end, msg_dirs, distro)
    run = bag_runs.Run(overrides, overwrite, Workers(jobs, scheduler), control or Control())
    if config is None:
        choices = GenerationOptions(with_blobs, joints_by_name)
        return bag_runs.convert_bags(_paths(bags), Path(output), choices, portable, run)
    if with_blobs or joints_by_name:
        raise UsageError(
            "--with-blobs and --joints-by-name shape generated datasets; drop --config"
        )
    pipeline = Pipeline.load(Path(config))
    pipeline = bag_runs.portable(pipeline) if portable else pipeline
    return bag_runs.run_bags(pipeline, Path(output), _paths(bags), run)


def read_bag(
    path: PathLike,
    topics: Names = None,
    *,
    msg_dirs: Folders = (),
    distro: str | None = None,
    with_blobs: bool = False,
) -> dict[str, pa.Table]:
    """Each topic of a bag as the table that `convert` would write, in memory.

    What cannot be read is logged as a warning and left out.
    """
    config = BagConfig().model_copy(
        update=bag_overrides(topics, None, None, None, msg_dirs, distro)
    )
    recordings, name, warn = find_bags(Path(path)), Path("generated.yaml"), Warnings()
    empty = new_file({"name": "memory"}, bag_runs.bag_source("bag", (), config))
    samples, problems = bag_runs.sample_bags(recordings, config, Path())
    draft = bag_runs.draft_pipeline(samples, GenerationOptions(with_blobs), empty, name)
    tables = Pipeline.parse(draft.text, name).tables if draft.proposals else []
    router = Router(tables, lambda source, channel: True)
    rows: list[list[pa.RecordBatch]] = [[] for _ in tables]
    for files in recordings:
        with Bag(files) as bag:
            context = DatasetContext(bag.id, "", bag_definitions(bag, config, Path()), warn)
            stages = [TableProcessor(table, context, TableCounts(), {}) for table in tables]
            for batch in bag.batches(wanted=router.wants):
                for number, part in router.split(batch).items():
                    produce = stages[number].process(part)
                    rows[number] += produce.rows
                    for rejects in produce.rejects:
                        warn(f"{rejects.topic[0]}: some messages are left out: {rejects.reason}")
            problems += bag.problems
    for problem in (*problems, *draft.problems):
        warn(problem)
    return {
        table.match.topic: table.layout.for_reading(own)
        for table, own in zip(tables, rows, strict=True)
    }


def bag_overrides(
    topics: Names,
    exclude: Names,
    start: int | str | None,
    end: int | str | None,
    msg_dirs: Folders,
    distro: str | None,
) -> dict[str, object]:
    """Those keys of a bag source's config that were given, checked."""
    folders = [os.path.abspath(folder) for folder in _paths(msg_dirs)]
    if absent := [folder for folder in folders if not os.path.isdir(folder)]:
        raise UsageError(f"the folder of definitions {absent[0]} does not exist")
    given = {
        "topics": _names(topics),
        "exclude": _names(exclude),
        "start": start,
        "end": end,
        "msg_dirs": folders or None,
        "distro": distro,
    }
    try:
        config = BagConfig.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as failure:
        lines = (
            f"{e['loc'][0]}: {e.get('ctx', {}).get('error', e['msg'])}" for e in failure.errors()
        )
        raise UsageError("\n".join(lines)) from None
    if config.start is not None and config.end is not None and config.start > config.end:
        raise UsageError("the start is after the end; swap them")
    return {key: getattr(config, key) for key in config.model_fields_set}


def _names(names: Names) -> list[str] | None:
    return [names] if isinstance(names, str) else None if names is None else list(names)


def _paths(paths: Folders) -> list[Path]:
    return [Path(paths)] if isinstance(paths, (str, os.PathLike)) else [Path(p) for p in paths]
