"""Starting and stopping the `thadam_capture` node."""

from __future__ import annotations

import logging
import re
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.signals import SignalHandlerOptions

from thadam_ros.config.pipeline import Pipeline, default_data_dir
from thadam_ros.config.sources import BagConfig, LiveTopic
from thadam_ros.engine.live.capture import Capture
from thadam_ros.engine.offline.bag_runs import run_bags
from thadam_ros.engine.offline.generated import convert_bags
from thadam_ros.engine.offline.options import RunOptions, bag_config
from thadam_ros.engine.result import Control, Result
from thadam_ros.engine.run import run_pipeline
from thadam_ros.generate.automatic import AutoDatasets, options_for_node
from thadam_ros.model.errors import ThadamError, UsageError, printable
from thadam_ros.model.topics import matches, matches_any
from thadam_ros.model.warnings import Warnings
from thadam_ros.mqtt.source import mqtt_sources
from thadam_ros.ros.recorder import Recorder
from thadam_ros.ros.repair_switch import REPAIR_PARAMETER, wants_repair
from thadam_ros.ros.shm_ports import taking_over_ports
from thadam_ros.store.records import FileEntry
from thadam_ros.system.process import favour_latency, stop_on_signals

log = logging.getLogger(__name__)

NODE_NAME = "thadam_capture"
_NO_LOG_FILE = ("--ros-args", "--disable-external-lib-logs", "--")
"""rclpy writes that file while it holds the GIL, so a stalled disk would stop every thread."""
_PARAMETERS = {
    "config": "The pipeline file. With none, every topic gets a generated dataset.",
    "data_dir": "Where to write, in place of the pipeline's data_dir.",
    "bag": "Read this bag instead of live topics, and then exit.",
    "topics": "Only these topic filters, separated by commas.",
    "exclude": "None of these topic filters, separated by commas.",
}


@contextmanager
def ros_node(name: str, arguments: Sequence[str] = ()) -> Iterator[Any]:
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
        node = _create_node(name, wants_repair(arguments))
        yield node
        node.destroy_node()
    finally:
        rclpy.shutdown()


def _create_node(name: str, repairs_ports: bool) -> Any:
    try:
        with taking_over_ports() if repairs_ports else nullcontext() as removed:
            node = rclpy.create_node(name)
    except Exception as error:  # rclpy's errors have no common base.
        raise ThadamError(
            f"the ROS node cannot be created: {error}; check its name and parameters, "
            "ROS_DOMAIN_ID and the middleware's settings"
        ) from error
    for path in removed or ():
        node.get_logger().warning(f"deleted {path}, a Fast DDS port that a crash left unfinished")
    return node


def capture_live(pipeline: Pipeline, data_dir: Path, stop: threading.Event) -> int:
    """Run the node for `thadam run`."""
    with ros_node(NODE_NAME) as node:
        return _capture(node, pipeline, data_dir, stop, wants_repair(()))


def _capture(
    node: Any, pipeline: Pipeline, data_dir: Path, stop: threading.Event, repairs_ports: bool
) -> int:
    sim_time = bool(node.get_parameter("use_sim_time").value)
    # With no ROS source nothing is announced, so nothing need be kept.
    new_files: deque[FileEntry] = deque(maxlen=None if pipeline.ros_source else 0)
    capture = Capture(pipeline, data_dir, new_files.append)
    recorder = None
    try:
        capture.start(stop)
        with mqtt_sources(pipeline, capture):
            favour_latency()
            log.info("writing to %s", capture.folder.root)
            if pipeline.ros_source:
                recorder = Recorder(node, pipeline, capture, new_files, sim_time)
                recorder.run(stop, repairs_ports)
            else:
                stop.wait()
    finally:
        status = capture.stop()
    if recorder:
        recorder.catch_up()
    return status


def run_node(arguments: Sequence[str]) -> int:
    """Run the node on its ROS parameters, and return the exit status."""
    package = logging.getLogger("thadam_ros")
    package.setLevel(logging.INFO)
    stop = threading.Event()
    try:
        with stop_on_signals(stop), ros_node(NODE_NAME, arguments) as node:
            handler = _RosLog(node.get_logger())
            package.addHandler(handler)
            try:
                return _run(node, stop, wants_repair(arguments))
            except (ThadamError, OSError) as error:
                log.error("%s", error)
                return getattr(error, "exit_status", 1)
            finally:
                package.removeHandler(handler)
    except ThadamError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status


def _run(node: Any, stop: threading.Event, repairs_ports: bool) -> int:
    about = "Repair Fast DDS's shared-memory ports after a crash."
    descriptor = ParameterDescriptor(description=about, dynamic_typing=True, read_only=True)
    node.declare_parameter(REPAIR_PARAMETER, True, descriptor)
    given = {name: _declare(node, name) for name in _PARAMETERS}
    config = _path(given["config"])
    bag = _path(given["bag"])
    selection = bag_config(topics=_filters(given["topics"]), exclude=_filters(given["exclude"]))
    options = RunOptions(selection, control=Control(stop))
    if config:
        pipeline = Pipeline.load(config)
        data_dir = _path(given["data_dir"]) or pipeline.data_dir
    else:
        data_dir = _path(given["data_dir"]) or default_data_dir()
        if bag:
            generation = options_for_node(selection.topics or ())
            return _conclude(convert_bags([bag], data_dir, generation, options))
        pipeline = AutoDatasets(data_dir, {}).pipeline()
        if pipeline.ros_source is None:
            raise UsageError(f"{data_dir} holds converted bags; give live capture another data_dir")
    return run_pipeline(
        pipeline,
        bag,
        convert=lambda bags: run_bags(pipeline, data_dir, bags, options),
        report=_conclude,
        capture=lambda: _capture(
            node, _narrowed(pipeline, selection), data_dir, stop, repairs_ports
        ),
    )


def _path(value: Any) -> Path | None:
    return Path(str(value)).expanduser() if value else None


def _declare(node: Any, name: str) -> Any:
    descriptor = ParameterDescriptor(
        description=_PARAMETERS[name], dynamic_typing=True, read_only=True
    )
    return node.declare_parameter(name, "", descriptor).value


def _filters(value: Any) -> list[str] | None:
    """A string array, or one string such as `/a,/b` or `[/a, /b]`."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return re.findall(r"[^\s,\[\]'\"]+", text) or None


def _narrowed(pipeline: Pipeline, selection: BagConfig) -> Pipeline:
    """`pipeline` with the node's `topics` and `exclude` in its live source."""
    source = pipeline.ros_source
    if source is None or not (selection.topics or selection.exclude):
        return pipeline
    changes: dict[str, Any] = {"exclude": [*source.config.exclude, *selection.exclude]}
    if selection.topics:
        changes["topics"] = _narrowed_topics(source.config.topics or [], selection.topics)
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
