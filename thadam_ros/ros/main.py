"""Starting and stopping the `thadam_capture` node."""

from __future__ import annotations

import logging
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.signals import SignalHandlerOptions

from thadam_ros.api import bag_overrides
from thadam_ros.config.pipeline import Pipeline, default_data_dir
from thadam_ros.config.sources import LiveTopic
from thadam_ros.engine.live.capture import Capture
from thadam_ros.engine.offline.bag_runs import Run, convert_bags, run_bags
from thadam_ros.engine.offline.conversion import Result
from thadam_ros.engine.offline.recording import Control
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.generate.proposals import GenerationOptions
from thadam_ros.model.errors import ThadamError, UsageError, printable
from thadam_ros.model.topics import matches
from thadam_ros.mqtt.source import mqtt_sources
from thadam_ros.ros.recorder import Recorder
from thadam_ros.ros.shm_ports import taking_over_ports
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
    """Signals are left to the caller: once rclpy has handled one, nothing can be published."""
    try:
        rclpy.init(
            args=[name, *_NO_LOG_FILE, *arguments], signal_handler_options=SignalHandlerOptions.NO
        )
    except RuntimeError as error:
        raise UsageError(f"ROS cannot start: {error}") from error
    try:
        with taking_over_ports():
            node = rclpy.create_node(name)
        yield node
        node.destroy_node()
    finally:
        rclpy.shutdown()


def capture_live(pipeline: Pipeline, data_dir: Path, stop: threading.Event) -> int:
    """Run the node for `thadam run`."""
    with ros_node(NODE_NAME) as node:
        return _capture(node, pipeline, data_dir, stop)


def _capture(node: Any, pipeline: Pipeline, data_dir: Path, stop: threading.Event) -> int:
    sim_time = bool(node.get_parameter("use_sim_time").value)
    capture, recorder = Capture(pipeline, data_dir, sim_time), None
    try:
        with mqtt_sources(pipeline, capture):
            favour_latency()
            log.info("writing to %s", capture.folder.root)
            if pipeline.ros_source:
                recorder = Recorder(node, capture, pipeline.ros_source, sim_time)
                recorder.run(stop)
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
    try:
        with stop_on_signals(stop := threading.Event()), ros_node(NODE_NAME, arguments) as node:
            package.addHandler(handler := _RosLog(node.get_logger()))
            try:
                return _run(node, stop)
            except (ThadamError, OSError) as error:
                log.error("%s", error)
                return getattr(error, "exit_status", 1)
            finally:
                package.removeHandler(handler)
    except ThadamError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status


def _run(node: Any, stop: threading.Event) -> int:
    given = {name: _declare(node, name) for name in _PARAMETERS}
    config, data_dir, bag = (
        Path(str(given[name])).expanduser() if given[name] else None
        for name in ("config", "data_dir", "bag")
    )
    filters = [_filters(given[name]) for name in ("topics", "exclude")]
    overrides = bag_overrides(filters[0], filters[1], None, None, (), None)
    run = Run(overrides, control=Control(stop))
    if config is None:
        data_dir = data_dir or default_data_dir()
        if bag:
            return _conclude(convert_bags([bag], data_dir, GenerationOptions(), False, run))
        pipeline = AutoDatasets(data_dir).pipeline()
        if pipeline.ros_source is None:
            raise UsageError(f"{data_dir} holds converted bags; give live capture another data_dir")
    else:
        pipeline = Pipeline.load(config)
        data_dir = data_dir or pipeline.data_dir
    if bag or pipeline.has_bags:
        status = _conclude(run_bags(pipeline, data_dir, [bag] if bag else [], run))
        if bag or stop.is_set() or not pipeline.is_live:
            return status
    return _capture(node, _narrowed(pipeline, *filters), data_dir, stop)


def _declare(node: Any, name: str) -> Any:
    descriptor = ParameterDescriptor(
        description=_PARAMETERS[name], dynamic_typing=True, read_only=True
    )
    return node.declare_parameter(name, "", descriptor).value


def _filters(value: Any) -> list[str] | None:
    """A string array, or one string such as `/a,/b` or `[/a, /b]`."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return re.findall(r"[^\s,\[\]'\"]+", text) or None


def _narrowed(pipeline: Pipeline, topics: list[str] | None, exclude: list[str] | None) -> Pipeline:
    """`pipeline` with the node's parameters in its live source. QoS overrides stay."""
    if (source := pipeline.ros_source) is None or not (topics or exclude):
        return pipeline
    changes: dict[str, Any] = {"exclude": [*source.config.exclude, *(exclude or ())]}
    if topics:
        entries = source.config.topics or []
        changes["topics"] = [
            e for e in entries if any(matches(name, e.name) for name in topics)
        ] + [
            next((e for e in entries if matches(e.name, name)), LiveTopic(name=name)).model_copy(
                update={"name": name}
            )
            for name in topics
        ]
    changed = source.model_copy(update={"config": source.config.model_copy(update=changes)})
    return pipeline.changed(
        sources=[changed if s is source else s for s in pipeline.options.sources]
    )


def _conclude(result: Result) -> int:
    for name, counts in result.tables.items():
        log.info("%s: %d rows in %d files", result.data_dir / name, counts.written, counts.files)
    for problem in result.problems:
        log.warning("%s", problem)
    return result.exit_status()


class _RosLog(logging.Handler):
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
