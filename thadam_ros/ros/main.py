"""Starting the `thadam_capture` node on its parameters, and the one that `init --live` needs."""

from __future__ import annotations

import logging
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.signals import SignalHandlerOptions

from thadam_ros.api.bags import foresee
from thadam_ros.capture.builder import News
from thadam_ros.capture.capture import Capture
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig, LiveConfig, LiveTopic, MqttSource
from thadam_ros.config.topics import TopicSelection
from thadam_ros.config.triggers import parse_tags
from thadam_ros.conversion.generated import convert_bags
from thadam_ros.conversion.pipeline import run_bags, run_pipeline
from thadam_ros.conversion.sources import ConvertOptions, bag_config
from thadam_ros.generate.automatic import AutoDatasets, options_for_node
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import Control, Result, TopicCounts
from thadam_ros.model.errors import ThadamError, UsageError, Warnings, printable
from thadam_ros.model.topics import matches, matches_any
from thadam_ros.mqtt.source import MqttSources, check_mqtt_sources
from thadam_ros.ros.graph import Graph
from thadam_ros.ros.recorder import TAG_PREFIX, Recorder, tags_in
from thadam_ros.ros.shm_ports import REPAIR_PARAMETER, taking_over_ports, wants_repair
from thadam_ros.system.disk import default_data_dir
from thadam_ros.system.process import favour_latency, stop_on_signals

log = logging.getLogger(__name__)

ReadAgain = Callable[[], tuple[Pipeline, Path]]
"""Reads the pipeline file again, and gives its data folder too."""

NODE_NAME = "thadam_capture"
_NO_LOG_FILE = ("--ros-args", "--disable-external-lib-logs", "--")
"""rclpy writes that file while it holds the GIL, so a stalled disk would stop every thread."""
LISTEN_SECONDS = 4.0
_PARAMETERS = {
    "config": ("", "The pipeline file. With none, every topic gets a generated dataset."),
    "data_dir": ("", "Where to write, in place of the pipeline's data_dir."),
    "bag": ("", "Read this bag instead of live topics, and then exit."),
    "topics": ("", "Only these topic filters, separated by commas."),
    "exclude": ("", "None of these topic filters, separated by commas."),
    "node_id": ("", "The robot's name, in place of the pipeline's node_id."),
    "tags": ("", "Labels for what is recorded, such as mission=m42,site=lab."),
    "with_blobs": (False, "Generate datasets for images and the like too, with their bytes."),
    REPAIR_PARAMETER: (True, "Repair Fast DDS's shared-memory ports after a crash."),
}


@contextmanager
def ros_node(
    name: str, arguments: Sequence[str] = (), repairs_ports: bool = False
) -> Iterator[Any]:
    """Start ROS, with one node.

    Signals are left to the caller: once rclpy has handled one, nothing can be published.
    """
    try:
        rclpy.init(
            args=[name, *_NO_LOG_FILE, *arguments], signal_handler_options=SignalHandlerOptions.NO
        )
    except RuntimeError as error:
        raise UsageError(f"ROS cannot start: {error}") from error
    try:
        node = _create_node(name, repairs_ports)
        yield node
        node.destroy_node()
    finally:
        rclpy.shutdown()


def _create_node(name: str, repairs_ports: bool) -> Any:
    try:
        with taking_over_ports() if repairs_ports else nullcontext() as removed:
            node = rclpy.create_node(
                name,
                allow_undeclared_parameters=True,
                automatically_declare_parameters_from_overrides=True,
            )
        # A parameter that is declared from its override may have any type.
        if not isinstance(node.get_parameter("use_sim_time").value, bool):
            raise TypeError("use_sim_time is true or false")
    except Exception as error:  # rclpy's errors have no common base.
        raise ThadamError(
            f"the ROS node cannot be created: {error}; check its name and parameters, "
            "ROS_DOMAIN_ID and the middleware's settings"
        ) from error
    for path in removed or ():
        node.get_logger().warning(f"deleted {path}, a Fast DDS port that a crash left unfinished")
    return node


def capture_live(
    pipeline: Pipeline,
    data_dir: Path,
    stop: threading.Event,
    read_again: ReadAgain,
    may_repair: bool,
) -> int:
    """Run the node for `thadam run`."""
    repairs_ports = may_repair and wants_repair(())
    with ros_node(NODE_NAME, (), repairs_ports) as node:
        return _capture(node, pipeline, data_dir, stop, read_again, repairs_ports)


def _capture(
    node: Any,
    pipeline: Pipeline,
    data_dir: Path,
    stop: threading.Event,
    read_again: ReadAgain,
    repairs_ports: bool,
) -> int:
    sim_time = bool(node.get_parameter("use_sim_time").value)
    _check_one_clock(pipeline, sim_time)
    news: deque[News] = deque()
    capture = Capture.open(pipeline, data_dir, news.append)
    mqtt = MqttSources(capture)

    def reload() -> Pipeline:
        new, new_dir = read_again()
        if new_dir.resolve() != data_dir.resolve():
            raise UsageError("data_dir has changed, which takes a restart; put it back, or restart")
        _check_one_clock(new, sim_time)
        check_mqtt_sources(new)
        capture.reload(new)
        mqtt.follow(new)
        return new

    recorder = None
    try:
        capture.start(stop, sim_time)
        with closing(mqtt):
            mqtt.follow(pipeline)
            favour_latency()
            log.info("writing to %s", capture.folder.root)
            recorder = Recorder(node, capture, news, reload)
            recorder.run(stop, repairs_ports)
    finally:
        status = capture.stop()
    if recorder:
        recorder.catch_up()
    return status


def _check_one_clock(pipeline: Pipeline, sim_time: bool) -> None:
    options = pipeline.options
    has_mqtt = any(isinstance(source, MqttSource) for source in options.sources)
    if sim_time and has_mqtt and (options.triggers or options.expect or options.pipeline.tags):
        raise UsageError(
            "MQTT messages are logged on the wall clock, so under use_sim_time triggers, rules "
            "and tags cannot place them; capture MQTT with another node"
        )


def run_node(arguments: Sequence[str]) -> int:
    """Run the node on its ROS parameters, and return the exit status."""
    package = logging.getLogger("thadam_ros")
    package.setLevel(logging.INFO)
    stop = threading.Event()
    repairs_ports = wants_repair(arguments)
    try:
        with stop_on_signals(stop), ros_node(NODE_NAME, arguments, repairs_ports) as node:
            handler = _RosLog(node.get_logger())
            package.addHandler(handler)
            try:
                return _run(node, stop, repairs_ports)
            except (ThadamError, OSError) as error:
                log.error("%s", error)
                return getattr(error, "exit_status", 1)
            finally:
                package.removeHandler(handler)
    except ThadamError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status


def _run(node: Any, stop: threading.Event, repairs_ports: bool) -> int:
    given = Parameters(node)
    options = ConvertOptions(given.selection, control=Control(stop), foresee=foresee)
    if given.bag and not given.config:
        generation = options_for_node(given.selection.topics or (), given.with_blobs)
        options = replace(options, tags=given.tags, node_id=given.node_id)
        return _conclude(convert_bags([given.bag], given.data_dir(), generation, options))

    def read_again() -> tuple[Pipeline, Path]:
        new = given.pipeline()
        return given.narrowed(new), given.data_dir(new)

    pipeline = given.pipeline()
    data_dir = given.data_dir(pipeline)
    return run_pipeline(
        pipeline,
        given.bag,
        convert=lambda bags: run_bags(pipeline, data_dir, bags, options),
        report=_conclude,
        capture=lambda: _capture(
            node, given.narrowed(pipeline), data_dir, stop, read_again, repairs_ports
        ),
    )


def _conclude(result: Result) -> int:
    for name, counts in result.tables.items():
        log.info("%s: %d rows in %d files", result.data_dir / name, counts.written, counts.files)
    warn = Warnings()
    for problem in result.problems:
        warn(problem)
    return result.exit_status()


class _RosLog(logging.Handler):
    """Sends the package's log to the node's logger, and so to /rosout."""

    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy ties a severity to each calling line, so each needs its own.
        text = printable(self.format(record))
        if record.levelno >= logging.ERROR:
            self._logger.error(text)
        elif record.levelno >= logging.WARNING:
            self._logger.warning(text)
        else:
            self._logger.info(text)


def sample_live(choice: BagConfig, with_bulky: bool) -> tuple[list[TopicSample], bool]:
    """A sample of each topic that has a publisher, and whether any had to be left out."""
    selection = {"topics": choice.topics, "exclude": choice.exclude, "auto_datasets": True}
    wanted = TopicSelection(LiveConfig.model_validate(selection | {"with_blobs": with_bulky}))
    folders = [Path(folder) for folder in choice.msg_dirs]
    definitions = Definitions()
    samples: dict[str, TopicSample] = {}
    with ros_node("thadam_init") as node:
        graph = Graph(node, wanted, folders, TopicCounts({}))
        deadline = time.monotonic() + LISTEN_SECONDS
        while time.monotonic() < deadline:
            graph.poll()
            time.sleep(0.1)
            for topic, capture in graph.captures.items():
                channel = capture.channel
                sample = samples.setdefault(topic, TopicSample.of(channel, definitions))
                messages = capture.drain()
                if messages and not sample.is_complete:
                    zeros = [0] * len(messages)
                    batch = MessageBatch.of(
                        [channel], zeros, messages.payload, messages.log_time, zeros
                    )
                    sample.observe(batch, definitions)
    return list(samples.values()), bool(graph.warn.given)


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
        if not isinstance(given["with_blobs"], bool):
            raise UsageError("with_blobs is true or false")
        self.with_blobs = given["with_blobs"]
        listed = given["tags"] if isinstance(given["tags"], list) else str(given["tags"]).split(",")
        by_name = node.get_parameters_by_prefix(TAG_PREFIX.rstrip("."))
        self.tags = parse_tags([pair for pair in map(str, listed) if pair.strip()])
        self.tags |= tags_in({TAG_PREFIX + key: own.value for key, own in by_name.items()})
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
        return _with_source(pipeline, {"with_blobs": True}) if self.with_blobs else pipeline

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
