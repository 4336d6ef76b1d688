"""Running a pipeline over bags, and converting bags that have no pipeline yet."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles, find_bags
from thadam_ros.config.document import read_options
from thadam_ros.config.pipeline import Pipeline, read_pipeline_text
from thadam_ros.config.sources import BagConfig, BagSource, LiveSource
from thadam_ros.engine.offline.conversion import BagConversion, Result
from thadam_ros.engine.offline.jobs import Workers, bag_definitions
from thadam_ros.engine.offline.recording import Control
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.generate.pipeline_file import GENERATED_FILE, add_datasets, new_file, sources_block
from thadam_ros.generate.proposals import GenerationOptions, Proposal, propose
from thadam_ros.generate.sampling import TopicSample, sample_bag
from thadam_ros.generate.yaml_edit import Editor, flow
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.topics import matches
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.options import ParquetOptions
from thadam_ros.system import disk

log = logging.getLogger(__name__)

DESK_MIN_FREE_DISK = "64MiB"


@dataclass(frozen=True)
class Run:
    """How bags are to be run. `overrides` are keys of a bag source's config."""

    overrides: dict[str, Any] = field(default_factory=dict)
    overwrite: bool = False
    workers: Workers = field(default_factory=Workers)
    control: Control = field(default_factory=Control)


def bag_sources(
    pipeline: Pipeline, bags: Sequence[Path], overrides: dict[str, Any]
) -> Iterator[tuple[str, BagConfig, BagFiles]]:
    """The recordings of each bag source. `bags`, if any, stand in for every ROS source."""
    for source in pipeline.options.sources:
        if isinstance(source, LiveSource) and bags:
            live = source.config
            topics = [topic.name for topic in live.topics] if live.topics else None
            config = BagConfig(topics=topics, exclude=live.exclude, msg_dirs=live.msg_dirs)
        elif isinstance(source, BagSource):
            config = source.config
        else:
            continue
        paths = bags or pipeline.paths(config.paths)
        if not paths:
            raise UsageError(f"the source {source.id} has no paths; add some, or give --bag")
        config = config.model_copy(update=overrides)
        yield from ((source.id, config, files) for path in paths for files in find_bags(path))


def sample_bags(
    recordings: Sequence[BagFiles], config: BagConfig, base: Path
) -> tuple[list[TopicSample], list[str]]:
    """Samples of the selected channels, and what could not be read while taking them."""
    samples, problems, known = [], [], set()
    for files in recordings:
        with Bag(files, config.reader) as bag:
            definitions = bag_definitions(bag, config, base)
            samples += sample_bag(bag, definitions, lambda channel: config.selects(channel.topic))
            problems += bag.problems
            known |= {channel.topic for channel in bag.survey.counts}
    for pattern in config.topics or ():
        if known and not any(matches(pattern, topic) for topic in known):
            log.warning("no topic matches %s; %s", pattern, suggest(pattern, sorted(known)))
    return samples, problems


def run_bags(pipeline: Pipeline, data_dir: Path, bags: Sequence[Path], run: Run) -> Result:
    work = list(bag_sources(pipeline, bags, run.overrides))
    if not work:
        raise UsageError("the pipeline has no ROS source for the bag to stand in for; add one")
    _check_outside(data_dir, [files for _, _, files in work])
    with DataFolder(data_dir) as folder:
        problems: list[str] = []
        automatic = None
        if (live := pipeline.ros_source) and live.config.auto_datasets and bags:
            own = [(config, files) for source, config, files in work if source == live.id]
            samples, _ = sample_bags([files for _, files in own], own[0][0], pipeline.base)
            automatic = AutoDatasets(folder.root)
            pipeline, problems = automatic.extended(automatic.merged(pipeline), samples)
        conversion = BagConversion(pipeline, folder, work, run.overwrite)
        if automatic:
            automatic.save()
        result = conversion.run(run.control, run.workers)
    result.problems += problems
    return result


def portable(pipeline: Pipeline) -> Pipeline:
    """`pipeline` with every sink portable."""
    return pipeline.with_sink_options(ParquetOptions.model_validate({"portable": True}).plain())


@dataclass(frozen=True)
class Draft:
    """A pipeline file, and a line for each topic that could not be given a dataset."""

    text: str
    proposals: list[Proposal]
    problems: list[str]


def draft_pipeline(
    samples: Sequence[TopicSample], choices: GenerationOptions, text: str, path: Path
) -> Draft:
    """Add datasets for `samples` to `text`, which is or will be at `path`."""
    proposals, problems = propose(samples, choices)
    text, used = add_datasets(text, str(path), proposals)
    for proposal in used:
        for note in proposal.notes:
            log.info("%s: %s", proposal.topic, note)
    return Draft(text, proposals, problems)


def bag_source(id: str, paths: Sequence[str], config: BagConfig) -> dict[str, Any]:
    return {"id": id, "kind": "rosbag2", "config": {"paths": list(paths), **config.plain()}}


def convert_bags(
    bags: Sequence[Path], data_dir: Path, choices: GenerationOptions, is_portable: bool, run: Run
) -> Result:
    """Generate `pipeline.yaml` in `data_dir`, or add to the one there, and run it."""
    config = BagConfig().model_copy(update=run.overrides)
    recordings = [files for path in bags for files in find_bags(path)]
    _check_outside(data_dir, recordings)
    with DataFolder(data_dir) as folder:
        path = folder.root / GENERATED_FILE
        paths = [os.path.abspath(bag) for bag in bags]
        samples, problems = sample_bags(recordings, config, Path())
        draft = draft_pipeline(samples, choices, _file_for(path, paths, config, is_portable), path)
        problems += draft.problems
        if not draft.proposals:
            if not problems:
                log.warning(
                    "there are no messages%s", " on the chosen topics" * bool(run.overrides)
                )
            return Result(folder.root, problems=problems)
        pipeline = Pipeline.parse(draft.text, path)
        pipeline = portable(pipeline) if is_portable else pipeline
        source = pipeline.options.sources[0].id
        work = [(source, config, files) for files in recordings]
        conversion = BagConversion(pipeline, folder, work, run.overwrite)
        disk.replace_file(path, draft.text.encode())
        result = conversion.run(run.control, run.workers)
    result.problems = list(dict.fromkeys([*result.problems, *problems]))
    return result


def _file_for(path: Path, bags: list[str], config: BagConfig, is_portable: bool) -> str:
    """The file to add to. Its one source is rewritten to say what was converted, and how."""
    sinks = []
    if path.exists():
        text = read_pipeline_text(path)
        options = read_options(text, str(path))
        source, *others = options.sources
        if others or not isinstance(source, BagSource):
            raise UsageError(
                f"{path} was not made by convert; pass it with --config, or use another folder"
            )
        # Earlier bags stay listed only if they were converted with these same settings.
        same = source.config.model_copy(update={"paths": []}).plain() == config.plain()
        editor, paths = Editor(text), dict.fromkeys([*(source.config.paths if same else ()), *bags])
        editor.replace("sources", sources_block(bag_source(source.id, list(paths), config)))
        is_portable = is_portable and "sinks" not in options.model_fields_set
    else:
        general = {"data_dir": ".", "min_free_disk": DESK_MIN_FREE_DISK}
        editor = Editor(new_file(general, bag_source("bag", bags, config)))
    if is_portable:
        sinks = [{"id": "parquet", "kind": "parquet", "config": {"portable": True}}]
    editor.append(("sinks",), sinks, [f"- {flow(sink)}" for sink in sinks])
    return editor.text()


def _check_outside(data_dir: Path, recordings: Sequence[BagFiles]) -> None:
    for files in recordings:
        if files.path.is_dir() and data_dir.resolve().is_relative_to(files.path.resolve()):
            raise UsageError(
                f"{data_dir} is inside the bag {files.path}; choose a folder outside it"
            )
