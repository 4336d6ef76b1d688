"""The node's own ROS parameters, and what they do to its pipeline."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import LiveConfig, LiveTopic
from thadam_ros.config.triggers import parse_tags
from thadam_ros.conversion.sources import bag_config
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.options import checked
from thadam_ros.model.topics import matches, matches_any
from thadam_ros.ros.recorder import TAG_PREFIX, tags_in
from thadam_ros.ros.shm_ports import REPAIR_PARAMETER
from thadam_ros.system.disk import default_data_dir

log = logging.getLogger(__name__)

_PARAMETERS = {
    "config": ("", "The pipeline file. With none, every topic gets a generated dataset."),
    "data_dir": ("", "Where to write, in place of the pipeline's data_dir."),
    "bag": ("", "Read this bag instead of live topics, and then exit."),
    "topics": ("", "Only these topic filters, separated by commas."),
    "exclude": ("", "None of these topic filters, separated by commas."),
    "node_id": ("", "The robot's name, in place of the pipeline's node_id."),
    "tags": ("", "Labels for what is recorded, such as mission=m42,site=lab."),
    "with_blobs": (False, "Generate datasets for images and the like too, with their bytes."),
    "parameters": ("", "Nodes whose parameters are kept in a table, separated by commas."),
    "start_paused": (False, "Record nothing until the service ~/resume is called."),
    REPAIR_PARAMETER: (True, "Repair Fast DDS's shared-memory ports after a crash."),
}
_OF_ROS = ("use_sim_time", "start_type_description_service", "qos_overrides.", TAG_PREFIX)
"""How the names of its other parameters begin."""


class Parameters:
    """Declares the parameters, and checks what they were given. Raises UsageError."""

    def __init__(self, node: Any) -> None:
        given = {name: _declare(node, name) for name in _PARAMETERS}
        self.config = _path(given["config"])
        self.bag = _path(given["bag"])
        self.selection = bag_config(
            topics=_filters(given["topics"]), exclude=_filters(given["exclude"])
        )
        self.node_id = None if given["node_id"] == "" else str(given["node_id"])
        for name, (default, _) in _PARAMETERS.items():
            if isinstance(default, bool) and not isinstance(given[name], bool):
                raise UsageError(f"{name} is true or false")
        self.with_blobs: bool = given["with_blobs"]
        self.start_paused: bool = given["start_paused"]
        self._nodes = checked(LiveConfig, {"parameters": _filters(given["parameters"])}).parameters
        for name in node.get_parameters_by_prefix(""):
            if name not in _PARAMETERS and not name.startswith(_OF_ROS):
                remedy = suggest(name, [*_PARAMETERS, "use_sim_time"])
                log.warning("there is no parameter %s, so it has no effect; %s", name, remedy)
        listed = given["tags"] if isinstance(given["tags"], list) else str(given["tags"]).split(",")
        by_name = node.get_parameters_by_prefix(TAG_PREFIX.rstrip("."))
        self.tags = tags_in({TAG_PREFIX + key: own.value for key, own in by_name.items()})
        self.tags |= parse_tags([pair for pair in map(str, listed) if pair.strip()])
        self._data_dir = _path(given["data_dir"])

    def data_dir(self, pipeline: Pipeline | None = None) -> Path:
        """Where to write."""
        return self._data_dir or (
            pipeline.data_dir if pipeline and self.config else default_data_dir()
        )

    def pipeline(self) -> Pipeline:
        """Read the pipeline file, or else the generated one, and give it the parameters' labels."""
        if self.config:
            pipeline = Pipeline.load(self.config, for_capture=not self.bag)
        else:
            pipeline = AutoDatasets(self.data_dir(), {}).pipeline(for_capture=True)
            if pipeline.ros_source is None:
                raise UsageError(
                    f"{self.data_dir()} holds converted bags; give live capture another data_dir"
                )
        pipeline = pipeline.with_labels(self.node_id, self.tags)
        given = {"with_blobs": self.with_blobs, "parameters": self._nodes}
        changes = {key: value for key, value in given.items() if value}
        return _with_source(pipeline, changes) if changes else pipeline

    def narrowed(self, pipeline: Pipeline) -> Pipeline:
        """`pipeline` with `topics` and `exclude` in its live source."""
        source = pipeline.ros_source
        selection = self.selection
        if source is None or not (selection.topics or selection.exclude):
            return pipeline
        changes: dict[str, Any] = {"exclude": [*source.config.exclude, *selection.exclude]}
        if selection.topics:
            changes["topics"] = _narrowed_topics(source.config.topics or [], selection.topics)
        return _with_source(pipeline, changes)


def _declare(node: Any, name: str) -> Any:
    default, about = _PARAMETERS[name]
    if node.has_parameter(name):  # The node declares what it is given, so that tags are found.
        node.undeclare_parameter(name)
    descriptor = ParameterDescriptor(description=about, dynamic_typing=True, read_only=True)
    return node.declare_parameter(name, default, descriptor).value


def _path(value: Any) -> Path | None:
    return Path(str(value)).expanduser() if value else None


def _filters(value: Any) -> list[str] | None:
    """A string array, or one string such as `/a,/b` or `[/a, /b]`."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return re.findall(r"[^\s,\[\]'\"]+", text) or None


def _with_source(pipeline: Pipeline, changes: dict[str, Any]) -> Pipeline:
    source = pipeline.ros_source
    if source is None:
        return pipeline
    changed = source.model_copy(update={"config": source.config.model_copy(update=changes)})
    sources = [changed if other is source else other for other in pipeline.options.sources]
    return pipeline.changed(sources=sources)


def _narrowed_topics(entries: Sequence[LiveTopic], filters: Sequence[str]) -> list[LiveTopic]:
    """An entry for each filter, and those that the filters cover. All keep their QoS overrides."""
    narrowed = [entry for entry in entries if matches_any(filters, entry.name)]
    for name in filters:
        covering = next((e for e in entries if matches(e.name, name)), LiveTopic(name=name))
        narrowed.append(covering.model_copy(update={"name": name}))
    return narrowed
