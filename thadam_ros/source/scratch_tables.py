"""Converting what a question needs of some bags, into a folder that is soon thrown away."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.pipeline import BagConversion
from thadam_ros.conversion.projection import Projection
from thadam_ros.conversion.sources import (
    DESK_MIN_FREE_DISK,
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
from thadam_ros.source.selection import Selection
from thadam_ros.store.folder import DataFolder
from thadam_ros.timing.timeline import Timeline

_SECTIONS = {
    "pipeline": {"min_free_disk": DESK_MIN_FREE_DISK},
    "sinks": [{"id": "parquet", "config": {"compression": "lz4"}}],
}


class ScratchTables:
    """Making one samples the bags, and `convert` writes their tables."""

    def __init__(self, bags: Sequence[Bag], config: BagConfig, needed: Needed) -> None:
        self.samples = sample_bags(bags, config, Path())
        self.problems: list[Problem] = []
        self.timelines: dict[str, Timeline] = {}
        """Each recording's, by its epoch, if the question needs those."""
        self.unread: Mapping[str, Collection[str]] = {}
        """Each dataset's columns that have no values."""
        self._bags = bags
        self._work = [SourceBag("bag", config, bag.files) for bag in bags]
        self._needed = needed
        self._warn = Warnings()

    def convert(self, root: Path, selection: Selection, warns_of_flags: bool) -> None:
        """Which log times are selected is known only once a bag has been read.

        So that is guessed from its ends, and it is read again if the guess was wrong.
        """
        needed = self._needed
        self.problems = list(self.samples.problems)
        proposals, _ = propose(self.samples.topics, GenerationOptions(needed.with_blobs))
        if not proposals:
            return
        self._pipeline = generated_pipeline(proposals, **_SECTIONS)
        whole = Projection.of(self._pipeline.tables, proposals, self.samples.topics, needed.columns)
        self.unread = whole.unread
        options = ConvertOptions(
            control=Control(progress=WATCHER.get()),
            warns_of_flags=warns_of_flags,
            surveys=needed.with_runs or selection.limits_time,
        )
        guesses = {}
        if needed.only_selected_values and selection.limits_time:
            guesses = {bag: _guess_window(selection, bag) for bag in self._bags}
        problems = self._run(root, options, _projections(self._bags, whole, guesses))
        if not all(self._covers(window, selection, bag) for bag, window in guesses.items()):
            shutil.rmtree(root)
            problems = self._run(root, options, _projections(self._bags, whole, {}))
        self.problems += problems

    def _run(
        self, root: Path, options: ConvertOptions, projections: Mapping[BagFiles, Projection]
    ) -> list[Problem]:
        options = replace(options, projections=projections)
        with DataFolder(root, is_scratch=True) as folder:
            conversion = BagConversion(
                self._pipeline, folder, self._work, self.samples, options, self._warn
            )
            conversion.run()
        self.timelines = {epoch: Timeline(own) for epoch, own in conversion.surveys.items()}
        return conversion.problems

    def _covers(self, window: tuple[int, int], selection: Selection, bag: Bag) -> bool:
        timeline = self.timelines.get(bag.id.epoch.hex())
        if timeline is None or window == (EARLIEST, LATEST):  # It gave no table, or all values.
            return True
        first, last = window
        selected = selection.span_of(timeline).stretches
        return timeline.is_plain and all(first <= start and end <= last for start, end in selected)


def _guess_window(selection: Selection, bag: Bag) -> tuple[int, int]:
    """The log times that are selected of a bag, if it is one run with no leap or stray time."""
    if (selection.start, selection.end, selection.last) == (None, None, None):
        return EARLIEST, LATEST
    stretches = selection.span_of(Timeline.between(bag.contents.start, bag.contents.end)).stretches
    return (stretches[0][0], stretches[-1][1]) if stretches else (LATEST, EARLIEST)


def _projections(
    bags: Sequence[Bag], whole: Projection, windows: Mapping[Bag, tuple[int, int]]
) -> dict[BagFiles, Projection]:
    return {bag.files: whole._replace(window=windows.get(bag, whole.window)) for bag in bags}
