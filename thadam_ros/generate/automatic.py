"""`auto_datasets`: datasets generated as topics appear, and kept in pipeline.yaml."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from thadam_ros.config.pipeline import Pipeline, read_pipeline_text
from thadam_ros.config.sources import LiveConfig
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.generate.pipeline_file import GENERATED_FILE, add_datasets, known_tables, new_file
from thadam_ros.generate.proposals import GenerationOptions, History
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.generate.variants import propose
from thadam_ros.model.errors import Code, ConfigError, Problem, ThadamError
from thadam_ros.model.topics import has_wildcard
from thadam_ros.system import disk

log = logging.getLogger(__name__)

LIVE_SOURCE = {"id": "robot", "kind": "ros2_live", "config": {"auto_datasets": True}}


class AutoDatasets:
    """Generates a dataset for each new topic, and keeps them in the data folder's pipeline.yaml.

    The file is the memory that keeps ids fixed across restarts, and users may edit it.
    """

    def __init__(self, root: Path, history: History, level: int = logging.INFO) -> None:
        """Each new dataset is logged at this `level`."""
        self._level = level
        self._path = root / GENERATED_FILE
        self._history = history
        self._is_saved = self._path.exists()
        if self._is_saved:
            self._text = read_pipeline_text(self._path)
        else:
            self._text = new_file({"data_dir": "."}, LIVE_SOURCE)

    def pipeline(self, for_capture: bool = False) -> Pipeline:
        """The file as a pipeline of its own, which is what runs when there is no config."""
        pipeline = Pipeline.parse(self._text, self._path, for_capture=for_capture)
        pipeline.generated = frozenset(dataset.id for dataset in pipeline.options.datasets)
        return pipeline

    def merged(self, pipeline: Pipeline, takes_edits: bool = True) -> Pipeline:
        """`pipeline` with the file's datasets for the topics that the user's do not match.

        Unless it `takes_edits`, those that it has already stay as they are.
        """
        assert pipeline.ros_source is not None
        options = pipeline.options
        file_options = self.pipeline().options
        user_datasets = _user_datasets(pipeline)
        taken_ids = {
            dataset.id.lower()
            for dataset in options.datasets
            if not (takes_edits and dataset.id in pipeline.generated)
        }
        added = {
            dataset.id: _with_source(dataset, pipeline.ros_source.id)
            for dataset in file_options.datasets
            if dataset.id.lower() not in taken_ids
            and not _covered(user_datasets, dataset.match.topic)
        }
        added_steps = [
            step.with_files_under(self._path.parent)
            for step in file_options.transforms
            if step.dataset in added
        ]
        # A generated dataset that the file has since lost stays until the pipeline is next loaded.
        kept = [dataset for dataset in options.datasets if dataset.id not in added]
        kept_ids = {dataset.id for dataset in kept}
        kept_steps = [step for step in options.transforms if step.dataset in kept_ids]
        # With no config, the user's steps are in the file itself.
        in_file = [step.canonical() for step in added_steps]
        own_steps = [
            step
            for step in pipeline.steps_on_generated
            if step.dataset not in kept_ids and step.canonical() not in in_file
        ]
        result = pipeline.changed(
            datasets=[*kept, *added.values()], transforms=[*kept_steps, *added_steps, *own_steps]
        )
        result.generated = pipeline.generated | set(added)
        return result

    def extended(
        self, pipeline: Pipeline, samples: Sequence[TopicSample]
    ) -> tuple[Pipeline, list[Problem]]:
        """`pipeline` with datasets for these channels, and a problem for each that has none.

        A topic whose dataset does not fit the user's steps gets none, and holds up no other.
        """
        may_save = self._take_in_edits()
        before = self._text, self._is_saved
        try:
            return self._extended(pipeline, samples, may_save)
        except ConfigError as error:
            self._text, self._is_saved = before
            why = error.problems[0].message
        first, *others = topics = list(dict.fromkeys(own.channel.topic for own in samples))
        if not others:
            message = f"{first} gets no dataset, as a step does not fit it: {why}"
            return pipeline, [Problem(Code.LEFT_OUT, message, first)]
        problems = []
        for half in (topics[: len(topics) // 2], topics[len(topics) // 2 :]):
            pipeline, more = self.extended(
                pipeline, [s for s in samples if s.channel.topic in half]
            )
            problems += more
        return pipeline, problems

    def _extended(
        self, pipeline: Pipeline, samples: Sequence[TopicSample], may_save: bool
    ) -> tuple[Pipeline, list[Problem]]:
        user_datasets = _user_datasets(pipeline)
        wanted = [sample for sample in samples if not _covered(user_datasets, sample.channel.topic)]
        known = known_tables(self._text, str(self._path), self._history)
        live = pipeline.ros_source.config if pipeline.ros_source else LiveConfig()
        options = options_for_node([topic.name for topic in live.topics or ()], live.with_blobs)
        proposals, problems = propose(wanted, options, known)
        if not proposals:
            return pipeline, problems
        reserved = [dataset.id for dataset in pipeline.options.datasets]
        text, used = add_datasets(self._text, str(self._path), proposals, self._history, reserved)
        if not may_save:
            self._is_saved = True  # So that `save` leaves the user's broken file alone.
        elif text != self._text:
            self._is_saved = False
        self._text = text
        if not used and all(_covered(pipeline.options.datasets, p.topic) for p in proposals):
            return pipeline, problems
        merged = self.merged(pipeline, takes_edits=False)
        for proposal in used:
            for note in ("has a generated dataset", *proposal.notes):
                log.log(self._level, "%s: %s", proposal.topic, note)
        return merged, problems

    def _take_in_edits(self) -> bool:
        """Read the file again. False if it is now broken, and so must not be written over."""
        if self._is_saved and self._path.exists():
            try:
                text = read_pipeline_text(self._path)
                if text != self._text:
                    Pipeline.parse(text, self._path)
                    self._text = text
            except ThadamError as error:
                log.warning("new datasets are not saved until this is fixed: %s", error)
                return False
        return True

    def save(self) -> None:
        """Write the file, if it is new or has gained datasets."""
        if not self._is_saved:
            disk.replace_file(self._path, self._text.encode())
            self._is_saved = True


def options_for_node(topics: Sequence[str], with_blobs: bool) -> GenerationOptions:
    """How the node generates datasets. A topic that is asked for by name keeps its bytes."""
    return GenerationOptions(
        with_blobs,
        blob_topics=[topic for topic in topics if not has_wildcard(topic)],
        blob_remedy="to keep them, name the topic under topics before its dataset is generated",
    )


def _user_datasets(pipeline: Pipeline) -> list[DatasetOptions]:
    """The datasets of the live source that were not generated."""
    source = pipeline.ros_source.id if pipeline.ros_source else None
    return [
        dataset
        for dataset in pipeline.options.datasets
        if dataset.id not in pipeline.generated and dataset.match.source == source
    ]


def _with_source(dataset: DatasetOptions, source: str) -> DatasetOptions:
    match = dataset.match.model_copy(update={"source": source})
    return dataset.model_copy(update={"match": match})


def _covered(datasets: Sequence[DatasetOptions], topic: str) -> bool:
    return any(dataset.match.accepts(topic) for dataset in datasets)
