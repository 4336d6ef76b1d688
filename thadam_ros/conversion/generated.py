"""Converting bags that have no pipeline yet, into a data folder or into memory."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.copies import keeping_copies
from thadam_ros.bags.recordings import find_all_bags, find_bags
from thadam_ros.config.document import read_options
from thadam_ros.config.pipeline import Pipeline, read_pipeline_text
from thadam_ros.config.sources import BagConfig, BagSource
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.identity import BagIdentity, without_copies
from thadam_ros.conversion.jobs import bag_definitions, naming
from thadam_ros.conversion.pipeline import BagConversion
from thadam_ros.conversion.runner import run_recording
from thadam_ros.conversion.sources import (
    DESK_MIN_FREE_DISK,
    ConvertOptions,
    SourceBag,
    check_outside,
    check_times,
    converted_epochs,
    converted_splits,
    sample_bags,
)
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.generate.datasets import generated_pipeline
from thadam_ros.generate.pipeline_file import (
    GENERATED_FILE,
    add_datasets,
    known_tables,
    new_file,
    sources_block,
)
from thadam_ros.generate.proposals import GenerationOptions, History, Proposal
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.generate.variants import propose
from thadam_ros.generate.yaml_edit import YamlEditor, flow
from thadam_ros.incidents.time_range import TimeRange
from thadam_ros.model.counts import Control, Result
from thadam_ros.model.errors import Problem, UsageError, Warnings
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.options import ParquetOptions
from thadam_ros.store.records import Checkpoint, TableKey
from thadam_ros.system import disk
from thadam_ros.tables.output import MemoryOutput
from thadam_ros.tables.table import TableSetup
from thadam_ros.tables.table_set import any_source

log = logging.getLogger(__name__)

_PORTABLE_SINK = {"id": "parquet", "kind": "parquet", "config": {"portable": True}}


@dataclass(frozen=True)
class Draft:
    """A pipeline file, and a problem for each topic that could not be given a dataset."""

    text: str
    proposals: list[Proposal]
    problems: list[Problem]


def draft_pipeline(
    samples: Sequence[TopicSample],
    generation: GenerationOptions,
    text: str,
    path: Path,
    history: History,
) -> Draft:
    """Add datasets for `samples` to `text`, which is or will be at `path`."""
    proposals, problems = propose(samples, generation, known_tables(text, str(path), history))
    text, used = add_datasets(text, str(path), proposals, history)
    _tell_notes(used)
    return Draft(text, proposals, problems)


def _tell_notes(proposals: Sequence[Proposal]) -> None:
    tell = Warnings(level=logging.INFO)
    for proposal in proposals:
        for note in proposal.notes:
            tell(f"{proposal.topic}: {note}")


def bag_source(id: str, paths: Sequence[str], config: BagConfig) -> dict[str, Any]:
    """A bag source as a pipeline file spells it."""
    return {"id": id, "kind": "rosbag2", "config": {"paths": list(paths), **config.plain()}}


def made_portable(pipeline: Pipeline) -> Pipeline:
    """`pipeline` with every sink portable."""
    return pipeline.with_sink_options(ParquetOptions.model_validate({"portable": True}).plain())


@keeping_copies()
def convert_bags(
    bags: Sequence[Path],
    data_dir: Path,
    generation: GenerationOptions,
    options: ConvertOptions,
    portable: bool = False,
) -> Result:
    """Generate `pipeline.yaml` in `data_dir`, or add to the one there, and run it."""
    config = options.bag
    grouped = converted_splits(data_dir, options)
    recordings = find_all_bags(bags, grouped)
    check_outside(data_dir, recordings)
    with DataFolder(data_dir) as folder:
        path = folder.root / GENERATED_FILE
        done = converted_epochs(folder, options)
        opened = (Bag(files, config.reader) for files in recordings)
        samples = sample_bags(opened, config, Path(), options.control, done)
        if options.control.stop.is_set():
            return Result(folder.root, interrupted=True)
        text = _file_to_extend(path, [os.path.abspath(bag) for bag in bags], config, portable)
        draft = draft_pipeline(samples.topics, generation, text, path, folder.schemas)
        problems = samples.all_problems()
        if not draft.proposals:
            if not problems:
                where = " on the chosen topics" if config.model_fields_set else ""
                log.warning("there are no messages%s", where)
            if not (samples.left_out and path.exists()):
                return Result(folder.root, problems=list(map(str, problems)))

        pipeline = Pipeline.parse(draft.text, path)
        if portable:
            pipeline = made_portable(pipeline)
        work = [SourceBag(pipeline.options.sources[0].id, config, files) for files in recordings]
        run = BagConversion(pipeline, folder, work, samples, options)
        disk.replace_file(path, draft.text.encode())
        result = run.run()
    result.add_problems(problems)
    return result


def _file_to_extend(path: Path, bags: list[str], config: BagConfig, portable: bool) -> str:
    """The file to add to. Its one source is rewritten to say what was converted, and how."""
    has_sinks = False
    if path.exists():
        text = read_pipeline_text(path)
        options = read_options(text, str(path))
        source, *others = options.sources
        if others or not isinstance(source, BagSource):
            raise UsageError(
                f"{path} was not made by convert; pass it with --config, or use another folder"
            )
        # Earlier bags stay listed only if they were converted with these same settings.
        if source.config.model_copy(update={"paths": []}).plain() == config.plain():
            bags = [*source.config.paths, *bags]
        editor = YamlEditor(text)
        distinct = list(dict.fromkeys(bags))
        editor.replace("sources", sources_block(bag_source(source.id, distinct, config)))
        has_sinks = "sinks" in options.model_fields_set
    else:
        general = {"data_dir": ".", "min_free_disk": DESK_MIN_FREE_DISK}
        editor = YamlEditor(new_file(general, bag_source("bag", bags, config)))
    if portable and not has_sinks:
        editor.append(("sinks",), [_PORTABLE_SINK], [f"- {flow(_PORTABLE_SINK)}"])
    return editor.text()


@keeping_copies()
def read_tables(
    path: Path, config: BagConfig, generation: GenerationOptions
) -> dict[str, pa.Table]:
    """The tables that `convert_bags` would write, by topic. What cannot be read is logged.

    A topic's second table, for another type or encoding, is under its dataset's id.
    """
    bags = list(map(Bag, find_bags(path)))
    samples = sample_bags(bags, config, Path())
    check_times(config, (bag.contents for bag in bags))
    proposals, _ = propose(samples.topics, generation)
    plans = generated_pipeline(proposals).tables if proposals else []
    _tell_notes(proposals)

    output = MemoryOutput()
    warn = Warnings()
    identities = [BagIdentity.of(bag, {}, len(bags) > 1) for bag in bags if bag.files.files]
    distinct, overlaps, _ = without_copies(identities, {})
    for files in (identity.files for identity in distinct):
        with samples.open(files, "auto") as bag:
            definitions = bag_definitions(bag, config, Path())
            context = DatasetContext(bag.id, "", definitions, naming(files, warn))
            times = TimeRange(bag, config.start, config.end)
            _read_into_memory(bag, plans, TableSetup(context, output), times)
            samples.problems += bag.problems
    for problem in (*samples.all_problems(), *overlaps):
        warn(problem)
    tables: dict[str, pa.Table] = {}
    for plan in plans:
        key = plan.id if plan.match.topic in tables else plan.match.topic
        tables[key] = plan.layout.for_reading(output.rows[plan.name])
    return tables


def _read_into_memory(
    bag: Bag, plans: Sequence[TablePlan], setup: TableSetup, times: TimeRange
) -> None:
    epoch = bag.id.epoch.hex()
    starts = [(plan, Checkpoint(TableKey(plan.sink.id, plan.id, epoch), "")) for plan in plans]
    for _ in run_recording(bag, starts, setup, any_source, times, Control()):
        pass  # Rows in memory need no commit.
