"""A checked pipeline, ready to run."""

from __future__ import annotations

import base64
import logging
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from thadam_ros.config.document import Document
from thadam_ros.config.file import PipelineFile
from thadam_ros.config.parameters import with_parameters_dataset
from thadam_ros.config.sources import BagSource, LiveSource, MqttSource
from thadam_ros.config.tables import TablePlan
from thadam_ros.config.triggers import MANUAL, FollowedTag
from thadam_ros.datasets.options import DatasetOptions
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.model.errors import Checks, ConfigError, KeyPath, Mistake, ThadamError, UsageError
from thadam_ros.model.options import are_reversed, digest
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.statistics import sources_of
from thadam_ros.signals.syntax import Expression, Signal
from thadam_ros.store.folder import RESERVED
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.records import INCIDENTS
from thadam_ros.system.disk import default_data_dir
from thadam_ros.system.text import decode_text
from thadam_ros.transforms.base import StepOptions
from thadam_ros.transforms.lookup_table import MAX_TABLE_BYTES
from thadam_ros.upload.options import UploadSink

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**20

MoreChecks = Callable[["Pipeline", Checks], None]


class LackingStepError(ThadamError):
    """A stored pipeline has a step that is not installed here, or that takes other options now."""


def read_pipeline_text(path: Path, kind: str = "pipeline") -> str:
    """The text of a pipeline file. Raises UsageError if it cannot be read as text."""
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 4 MiB; split it into several pipelines")
        return decode_text(raw)
    except OSError as error:
        raise UsageError(f"the {kind} file {path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise ConfigError([Mistake((), "config.syntax", str(error), str(path))]) from None


class Pipeline:
    """A pipeline file's options, checked against each other, and the tables that they make.

    Paths in `options` are relative to `base`. `files` holds the enrich tables, read once.
    """

    def __init__(
        self, options: PipelineFile, base: Path, files: dict[str, bytes], checks: Checks
    ) -> None:
        self.options = options = with_parameters_dataset(options)
        self.base = base
        self.files = files
        self.generated: frozenset[str] = frozenset()
        """The ids of the datasets that came from automatic capture."""
        declared = {dataset.id for dataset in options.datasets}
        self.steps_on_generated = [own for own in options.transforms if own.dataset not in declared]
        """The user's steps for such datasets, whether or not those have come yet."""
        self.node_id = options.pipeline.node_id or socket.gethostname()
        self.sources = {source.id: source for source in options.sources}
        self.sinks = [sink for sink in options.sinks if isinstance(sink, SinkOptions)]
        """Those that hold tables."""
        self.uploads = {
            sink.id: sink.config
            for sink in options.sinks
            if isinstance(sink, UploadSink) and sink.config
        }
        """There are none unless it was loaded for capture."""
        self.datasets = [
            DatasetPlan(dataset, checks.at("datasets", i))
            for i, dataset in enumerate(options.datasets)
        ]
        self._check_names(checks)
        self._check_sources(checks)
        self._check_references(checks)
        self._check_uploads(checks)
        self._check_triggers(checks)
        self.tables = list(self._tables(checks))

    @classmethod
    def load(
        cls, path: Path, more_checks: MoreChecks | None = None, for_capture: bool = False
    ) -> Pipeline:
        """Read and check a pipeline file. Raises ConfigError with every mistake."""
        return cls.parse(read_pipeline_text(path), path, more_checks, for_capture)

    @classmethod
    def parse(
        cls, text: str, path: Path, more_checks: MoreChecks | None = None, for_capture: bool = False
    ) -> Pipeline:
        """Check the text of a pipeline file. Raises ConfigError with every mistake.

        `path` is where the text is, or will be. Uploads are read only `for_capture`.
        """
        document = Document(text, str(path), for_capture)
        options = document.options()
        checks = Checks(excused=frozenset(document.excused))
        pipeline = cls(options, path.absolute().parent, {}, checks)
        for i, sink in enumerate(options.sinks):
            lacks_config = isinstance(sink, UploadSink) and not sink.config
            if for_capture and lacks_config and "config" not in checks.excused:
                message = "an object_store sink needs its URL; add config: { url: ... }"
                checks.at("sinks", i).error(message, "config.missing")
        if for_capture and pipeline.is_live:
            pipeline._refuse_lookups(checks)
        if more_checks:
            more_checks(pipeline, checks)
        document.raise_errors(checks.problems)
        for warning in document.warnings:
            log.warning("%s", warning)
        return pipeline

    def changed(self, **sections: Any) -> Pipeline:
        """This pipeline with some sections of its file replaced."""
        options = self.options.model_copy(update=sections)
        pipeline = self.of(options, self.base, dict(self.files))
        pipeline.generated = self.generated
        pipeline.steps_on_generated = self.steps_on_generated
        return pipeline

    def with_sink_options(self, options: dict[str, Any]) -> Pipeline:
        """This pipeline with these keys changed in the config of every Parquet sink."""
        sinks = {sink.id: sink for sink in self.options.sinks}
        for sink in self.sinks:
            config = sink.config.model_copy(update=options)
            sinks[sink.id] = sink.model_copy(update={"config": config})
        return self.changed(sinks=list(sinks.values()))

    def with_labels(self, node_id: str | None, tags: Mapping[str, str]) -> Pipeline:
        """This pipeline with another name for its node, if one is given, and with more tags."""
        if not (node_id or tags):
            return self
        general = self.options.pipeline
        changes = {"node_id": node_id or general.node_id, "tags": {**general.tags, **tags}}
        return self.changed(pipeline=general.model_copy(update=changes))

    def stored(self) -> dict[str, Any]:
        """JSON-like data from which `restore` rebuilds it anywhere. It holds no credentials."""
        general = {**self.options.pipeline.plain(), "node_id": self.node_id}
        return {
            "options": self.options.plain() | {"pipeline": general},
            "base": str(self.base),
            "generated": sorted(self.generated),
            "steps_on_generated": [step.plain() for step in self.steps_on_generated],
            "files": {name: base64.b64encode(raw).decode() for name, raw in self.files.items()},
        }

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Pipeline:
        """The pipeline that `stored` describes. Raises LackingStepError."""
        files = {name: base64.b64decode(text) for name, text in stored["files"].items()}
        plain = stored["options"]
        own = plain | {"transforms": stored.get("steps_on_generated", [])}
        try:
            options = PipelineFile.model_validate(plain)
            steps = PipelineFile.model_validate(own).transforms if own["transforms"] else []
        except ValidationError as failure:
            error = failure.errors()[0]
            why = error.get("ctx", {}).get("error") or f"{error['loc'][-1]}: {error['msg']}"
            raise LackingStepError(f"the pipeline that recorded it cannot run: {why}") from None
        pipeline = cls.of(options, Path(stored["base"]), files)
        pipeline.generated = frozenset(stored["generated"])
        pipeline.steps_on_generated = steps
        return pipeline

    @classmethod
    def of(cls, options: PipelineFile, base: Path, files: dict[str, bytes]) -> Pipeline:
        """The pipeline with these options. Raises ConfigError with every mistake."""
        checks = Checks(excused=frozenset({"config"}))
        pipeline = cls(options, base, files, checks)
        if checks.problems:
            raise ConfigError(list(dict.fromkeys(checks.problems)))
        return pipeline

    @property
    def data_dir(self) -> Path:
        """The folder that it writes to."""
        given = self.options.pipeline.data_dir
        return self.base / given if given else default_data_dir()

    @property
    def ros_source(self) -> LiveSource | None:
        """Its `ros2_live` source, if it has one."""
        return next((s for s in self.options.sources if isinstance(s, LiveSource)), None)

    @property
    def is_automatic(self) -> bool:
        """Whether it generates datasets for the topics that it has none for."""
        return bool(self.ros_source and self.ros_source.config.auto_datasets)

    @property
    def fixed_tags(self) -> dict[str, str]:
        """The tags that follow no signal."""
        tags = self.options.pipeline.tags
        return {key: value for key, value in tags.items() if isinstance(value, str)}

    @property
    def followed_tags(self) -> dict[str, str]:
        """The signal of each tag that follows one."""
        tags = self.options.pipeline.tags
        return {key: tag.signal for key, tag in tags.items() if isinstance(tag, FollowedTag)}

    @cached_property
    def tag_topics(self) -> list[str]:
        """The topics that those signals read."""
        signals = (
            s for text in self.followed_tags.values() for s in parse_expression(text).signals
        )
        return [topic for signal in signals for topic in sources_of(signal)]

    @property
    def followed(self) -> dict[KeyPath, Expression]:
        """The expressions of its triggers and tags, by where the file has each."""
        texts: dict[KeyPath, str | None] = {}
        for i, trigger in enumerate(self.options.triggers):
            if trigger.when:
                texts["triggers", i, "when"] = trigger.condition or trigger.when.signal
            texts["triggers", i, "while"] = trigger.during
        texts |= {("pipeline", "tags", key): text for key, text in self.followed_tags.items()}
        return {path: parse_expression(text) for path, text in texts.items() if text}

    @property
    def judged(self) -> dict[KeyPath, Expression]:
        """Those of its rules, likewise."""
        rules = enumerate(self.options.expect)
        return {
            ("expect", i): parse_expression(own.expression) for i, own in rules if own.expression
        }

    @property
    def is_live(self) -> bool:
        """Whether any source is not a bag."""
        return not all(isinstance(source, BagSource) for source in self.options.sources)

    @property
    def has_bags(self) -> bool:
        """Whether any source is a bag."""
        return any(isinstance(source, BagSource) for source in self.options.sources)

    def paths(self, texts: Iterable[str]) -> list[Path]:
        """Paths from the pipeline file, with relative ones taken to be under `base`."""
        return [self.base / text for text in texts]

    def tables_of(self, source: str) -> list[TablePlan]:
        """The tables that the source with this id feeds."""
        return [table for table in self.tables if table.match.source == source]

    @cached_property
    def config_hash(self) -> str:
        """A hash of what decides the rows and their form, not where they come from or go."""
        return digest(sorted((table.name, table.settings) for table in self.tables))

    def _read_file(self, name: str) -> bytes:
        if name not in self.files:
            with (self.base / name).open("rb") as stream:
                self.files[name] = stream.read(MAX_TABLE_BYTES + 1)
        return self.files[name]

    def _tables(self, checks: Checks) -> Iterable[TablePlan]:
        steps_by_dataset: dict[str, list[tuple[StepOptions, Checks]]] = {}
        for i, step in enumerate(self.options.transforms):
            steps_by_dataset.setdefault(step.dataset, []).append((step, checks.at("transforms", i)))
        by_topic: dict[tuple[str, str], list[DatasetOptions]] = {}
        for options in self.options.datasets:
            by_topic.setdefault((options.match.source, options.match.topic), []).append(options)
        for i, dataset in enumerate(self.datasets):
            name = dataset.options.id
            match = dataset.options.match
            siblings = [other for other in by_topic[match.source, match.topic] if other.id != name]
            place = checks.at("datasets", i)
            sinks = [sink for sink in self.sinks if _allows(sink.config.datasets, name)]
            if not sinks:
                if not checks.problems and not _lost_options(checks):
                    place.error(f"no sink takes {name}; add it to a sink's datasets, or remove it")
                # Building a table is what checks its steps, so it needs some sink.
                sinks = self.sinks[:1]
            for sink in sinks:
                steps = [
                    (step, step_checks)
                    for step, step_checks in steps_by_dataset.get(name, ())
                    if _allows(step.sinks, sink.id)
                ]
                table = TablePlan(sink, dataset, steps, self._read_file, place)
                table.siblings = siblings
                yield table

    def _check_names(self, checks: Checks) -> None:
        options = self.options
        sections: dict[str, Sequence[Any]] = {
            "sources": options.sources,
            "datasets": options.datasets,
            "sinks": options.sinks,
            "triggers": options.triggers,
        }
        for section, items in sections.items():
            seen: dict[str, int] = {}
            for i, item in enumerate(items):
                first = seen.setdefault(item.id.lower(), i)
                if first != i:
                    message = f"{item.id!r} collides with {items[first].id!r} above; rename one"
                    checks.at(section, i, "id").error(message, "config.duplicate")
        for i, sink in enumerate(options.sinks):
            name = sink.id.lower()
            if name in RESERVED or (name == INCIDENTS and options.triggers):
                message = f"the folder {sink.id} is taken; choose another id"
                checks.at("sinks", i, "id").error(message)

    def _check_sources(self, checks: Checks) -> None:
        for i, source in enumerate(self.options.sources):
            place = checks.at("sources", i)
            if isinstance(source, LiveSource) and source is not self.ros_source:
                place.error("a pipeline has one ros2_live source; merge their topics")
            elif isinstance(source, MqttSource):
                if not source.config and "config" not in checks.excused:
                    message = "an mqtt source needs its broker; add config: { url: ... }"
                    place.error(message, "config.missing")
            elif isinstance(source, BagSource) and are_reversed(
                source.config.start, source.config.end
            ):
                place.at("config", "start").error("start is after end; swap them")
        if not self.options.datasets and not self.is_automatic and not _lost_options(checks):
            message = "there are no datasets; add some, or set auto_datasets: true on a live source"
            checks.at("datasets").error(message, "config.missing")

    def _check_references(self, checks: Checks) -> None:
        options = self.options
        datasets = dict.fromkeys(dataset.id for dataset in options.datasets)
        sinks = [sink.id for sink in self.sinks]
        for i, dataset in enumerate(options.datasets):
            source = self.sources.get(dataset.match.source)
            if source is None:
                place = checks.at("datasets", i, "match", "source")
                place.unknown("source", dataset.match.source, self.sources)
            elif isinstance(source, MqttSource) and dataset.decode != "json":
                checks.at("datasets", i, "decode").error("MQTT payloads are JSON; set decode: json")
        for i, step in enumerate(options.transforms):
            place = checks.at("transforms", i, "dataset")
            if step.dataset not in datasets and not self.is_automatic:
                place.unknown("dataset", step.dataset, datasets)
            elif "/" in step.dataset:
                id = step.dataset.strip("/").replace("/", "_")
                place.error(f"this is a topic; write the id of its dataset, such as {id}")
            for j, name in enumerate(step.sinks or ()):
                if name not in sinks:
                    checks.at("transforms", i, "sinks", j).unknown("sink", name, sinks)
        for i, sink in enumerate(options.sinks):
            listed = sink.config.datasets if isinstance(sink, SinkOptions) else None
            for j, name in enumerate(listed or ()):
                if name not in datasets:
                    place = checks.at("sinks", i, "config", "datasets", j)
                    place.unknown("dataset", name, datasets)

    def _check_uploads(self, checks: Checks) -> None:
        sinks = [sink.id for sink in self.sinks]
        if not sinks and not _lost_options(checks):
            message = "there is no Parquet sink to upload from; add { id: parquet, kind: parquet }"
            checks.at("sinks").error(message, "config.missing")
        targets = set()
        for i, sink in enumerate(self.options.sinks):
            if not (upload := self.uploads.get(sink.id)) or not isinstance(sink, UploadSink):
                continue
            place = checks.at("sinks", i, "config")
            if upload.source and upload.source not in sinks:
                place.at("from").unknown("Parquet sink", upload.source, sinks)
            elif not upload.source and len(sinks) > 1 and "from" not in checks.excused:
                place.error(f"say which sink to upload; add from: {sinks[0]}", "config.missing")
            sent = (upload.target, upload.source or next(iter(sinks), None))
            if sent in targets:
                place.error(
                    "a sink above sends the same files there; remove one", "config.duplicate"
                )
            targets.add(sent)

    def _refuse_lookups(self, checks: Checks) -> None:
        """A rule on a lookup alone is left to `check`, as one with `tf` is."""
        for path, expression in (self.followed | self.judged).items():
            is_left = path[0] == "expect" and isinstance(expression.root, Signal)
            for signal in [own for own in expression.signals if own.frames and not is_left][:1]:
                message = (
                    "the node cannot look TF up; use a topic with the pose, or run this on a bag"
                )
                checks.at(*path).error(str(signal.source.error(message)))

    def _check_triggers(self, checks: Checks) -> None:
        for i, trigger in enumerate(self.options.triggers):
            has_test = trigger.when or trigger.during or {"when", "while"} & checks.excused
            if not has_test and trigger.id != MANUAL:
                message = f"only the trigger {MANUAL} fires with no test; add when or while"
                checks.at("triggers", i).error(message, "config.missing")


def _allows(listed: Sequence[str] | None, name: str) -> bool:
    """Whether an optional list of ids lets `name` in. With no list, every id is let in."""
    return not listed or name in listed


def _lost_options(checks: Checks) -> bool:
    """Whether mistakes were taken out of the file, which may be why something is missing.

    `config` does not count: a stored pipeline always lacks that of its MQTT sources.
    """
    return bool(checks.excused - {"config"})
