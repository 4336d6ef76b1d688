"""`auto_datasets`: datasets generated as topics appear, and kept in pipeline.yaml."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from thadam_ros.config.pipeline import Pipeline, read_pipeline_text
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.generate.pipeline_file import GENERATED_FILE, add_datasets, new_file
from thadam_ros.generate.proposals import GenerationOptions, propose
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.topics import matches
from thadam_ros.system import disk

log = logging.getLogger(__name__)

LIVE_SOURCE = {"id": "robot", "kind": "ros2_live", "config": {"auto_datasets": True}}


class AutoDatasets:
    """The file is the memory that keeps ids fixed across restarts, and users may edit it."""

    def __init__(self, root: Path, sim_time: bool = False) -> None:
        self._path = root / GENERATED_FILE
        self._choices = GenerationOptions(sim_time=sim_time)
        exists = self._path.exists()
        self._text = (
            read_pipeline_text(self._path) if exists else new_file({"data_dir": "."}, LIVE_SOURCE)
        )
        self._is_saved = exists

    def pipeline(self) -> Pipeline:
        """The file as a pipeline of its own, which is what runs when there is no config."""
        pipeline = Pipeline.parse(self._text, self._path)
        pipeline.generated = frozenset(dataset.id for dataset in pipeline.options.datasets)
        return pipeline

    def merged(self, pipeline: Pipeline) -> Pipeline:
        """`pipeline` with the file's datasets for the topics that its own do not match."""
        assert pipeline.ros_source is not None
        options, file, own = pipeline.options, self.pipeline().options, self._own(pipeline)
        taken = {
            dataset.id.lower()
            for dataset in options.datasets
            if dataset.id not in pipeline.generated
        }
        source = {"source": pipeline.ros_source.id}
        added = {
            dataset.id: dataset.model_copy(
                update={"match": dataset.match.model_copy(update=source)}
            )
            for dataset in file.datasets
            if dataset.id.lower() not in taken and not _covered(own, dataset.match.topic)
        }
        steps = [
            step.with_files_under(self._path.parent)
            for step in file.transforms
            if step.dataset in added
        ]
        # A generated dataset that the file has since lost stays until the pipeline is next loaded.
        result = pipeline.changed(
            datasets=[*(d for d in options.datasets if d.id not in added), *added.values()],
            transforms=[
                *(step for step in options.transforms if step.dataset not in added),
                *steps,
            ],
        )
        result.generated = pipeline.generated | set(added)
        return result

    def extended(
        self, pipeline: Pipeline, samples: Sequence[TopicSample]
    ) -> tuple[Pipeline, list[str]]:
        """`pipeline` with datasets for these channels, and a line for each that can have none."""
        own = self._own(pipeline)
        samples = [sample for sample in samples if not _covered(own, sample.channel.topic)]
        proposals, problems = propose(samples, self._choices)
        if not proposals:
            return pipeline, problems
        may_save = self._take_in_edits()
        reserved = [dataset.id for dataset in pipeline.options.datasets]
        text, used = add_datasets(self._text, str(self._path), proposals, reserved)
        for proposal in used:
            for note in ("has a generated dataset", *proposal.notes):
                log.info("%s: %s", proposal.topic, note)
        self._text, self._is_saved = text, not may_save or (self._is_saved and text == self._text)
        if not used and all(_covered(pipeline.options.datasets, p.topic) for p in proposals):
            return pipeline, problems
        return self.merged(pipeline), problems

    def _take_in_edits(self) -> bool:
        """Read the file again. False if it is now broken, and so must not be written over."""
        if self._is_saved and self._path.exists():
            try:
                if (text := read_pipeline_text(self._path)) != self._text:
                    Pipeline.parse(text, self._path)
                    self._text = text
            except ThadamError as error:
                log.warning("new datasets are not saved until this is mended: %s", error)
                return False
        return True

    def save(self) -> None:
        if not self._is_saved:
            disk.replace_file(self._path, self._text.encode())
            self._is_saved = True

    @staticmethod
    def _own(pipeline: Pipeline) -> list[DatasetOptions]:
        source = pipeline.ros_source.id if pipeline.ros_source else None
        datasets = pipeline.options.datasets
        return [d for d in datasets if d.id not in pipeline.generated and d.match.source == source]


def _covered(datasets: Sequence[DatasetOptions], topic: str) -> bool:
    return any(matches(dataset.match.topic, topic) for dataset in datasets)
