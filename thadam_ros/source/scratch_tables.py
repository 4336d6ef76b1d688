"""Converting what a question needs of some bags, into a folder that is soon thrown away."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.pipeline import BagConversion
from thadam_ros.conversion.projection import Projection, Window
from thadam_ros.conversion.sources import (
    DESK_MIN_FREE_DISK,
    BagSamples,
    ConvertOptions,
    SourceBag,
    sample_bags,
)
from thadam_ros.generate.datasets import generated_pipeline
from thadam_ros.generate.proposals import GenerationOptions
from thadam_ros.generate.variants import propose
from thadam_ros.model.counts import Control
from thadam_ros.model.errors import Problem, Warnings
from thadam_ros.model.progress import WATCHER
from thadam_ros.model.times import EARLIEST, LATEST
from thadam_ros.source.needs import Needed
from thadam_ros.source.selection import Selection, Span
from thadam_ros.store.folder import DataFolder
from thadam_ros.timing.timeline import Timeline

_SINKS = [{"id": "parquet", "config": {"compression": "lz4"}}]


@dataclass
class ScratchTables:
    """What was learnt of some bags while their tables were made."""

    samples: BagSamples
    problems: list[Problem] = field(default_factory=list)
    timelines: dict[str, Timeline] = field(default_factory=dict)
    """Each recording's, by its epoch, if the question needs those."""
    unread: Mapping[str, Collection[str]] = field(default_factory=dict)
    """Each dataset's columns that have no values."""


def convert_to_scratch(
    bags: Sequence[Bag],
    root: Path,
    config: BagConfig,
    needed: Needed,
    selection: Selection,
    warns_of_flags: bool,
) -> ScratchTables:
    """Which log times are selected of a bag is known only once it has been read.

    So that is guessed from its ends, and the bags are read again if a guess was wrong.
    """
    samples = sample_bags(bags, config, Path())
    proposals, _ = propose(samples.topics, GenerationOptions(needed.with_blobs))
    if not proposals:
        return ScratchTables(samples, samples.problems)
    general = {"min_free_disk": DESK_MIN_FREE_DISK}
    pipeline = generated_pipeline(proposals, pipeline=general, sinks=_SINKS)
    whole = Projection.of(pipeline.tables, proposals, samples.topics, needed.columns)
    work = [SourceBag("bag", config, bag.files) for bag in bags]
    warn = Warnings()

    def convert(windows: Mapping[Bag, Window]) -> ScratchTables:
        options = ConvertOptions(
            control=Control(progress=WATCHER.get()),
            warns_of_flags=warns_of_flags,
            surveys=needed.with_runs or selection.limits_time,
            projections={bag.files: whole._replace(window=windows.get(bag)) for bag in bags},
        )
        with DataFolder(root, is_scratch=True) as folder:
            conversion = BagConversion(pipeline, folder, work, samples, options, warn)
            conversion.run()
        timelines = {epoch: Timeline(own) for epoch, own in conversion.surveys.items()}
        problems = [*samples.problems, *conversion.problems]
        return ScratchTables(samples, problems, timelines, whole.unread)

    has_times = (selection.start, selection.end, selection.last) != (None, None, None)
    if not (has_times and needed.only_selected_values):
        return convert({})
    guesses = {bag: _guess_window(selection, bag) for bag in bags}
    tables = convert(guesses)
    timelines = ((tables.timelines.get(bag.id.epoch.hex()), guesses[bag]) for bag in bags)
    if all(_covers(window, selection.span_of(own)) for own, window in timelines if own):
        return tables
    shutil.rmtree(root)
    return convert({})


def _guess_window(selection: Selection, bag: Bag) -> Window:
    """The log times that are selected of a bag, if it is one run with no leap or stray time."""
    stretches = selection.span_of(Timeline.between(bag.contents.start, bag.contents.end)).stretches
    return (stretches[0][0], stretches[-1][1]) if stretches else (LATEST, EARLIEST)


def _covers(window: Window, span: Span) -> bool:
    first, last = window
    return span.timeline.is_plain and all(first <= a and b <= last for a, b in span.stretches)
