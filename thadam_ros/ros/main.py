"""Starting the `thadam_capture` node on its parameters, and the one that `init --live` needs."""

from __future__ import annotations

import logging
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
from rclpy.signals import SignalHandlerOptions

from thadam_ros.api.bags import foresee
from thadam_ros.capture.builder import News
from thadam_ros.capture.capture import Capture
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig, LiveConfig, MqttSource
from thadam_ros.config.topics import TopicSelection
from thadam_ros.conversion.generated import convert_bags
from thadam_ros.conversion.pipeline import run_bags, run_pipeline
from thadam_ros.conversion.sources import ConvertOptions
from thadam_ros.generate.automatic import options_for_node
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import Control, Result, TopicCounts
from thadam_ros.model.errors import ThadamError, UsageError, Warnings, printable
from thadam_ros.mqtt.source import MqttSources, check_mqtt_sources
from thadam_ros.ros.graph import Graph
from thadam_ros.ros.parameters import Parameters
from thadam_ros.ros.recorder import Recorder
from thadam_ros.ros.shm_ports import taking_over_ports, wants_repair
from thadam_ros.system.process import favour_latency, stop_on_signals

log = logging.getLogger(__name__)

ReadAgain = Callable[[], tuple[Pipeline, Path]]
"""Reads the pipeline file again, and gives its data folder too."""

NODE_NAME = "thadam_capture"
_NO_LOG_FILE = ("--ros-args", "--disable-external-lib-logs", "--")
"""rclpy writes that file while it holds the GIL, so a stalled disk would stop every thread."""
LISTEN_SECONDS = 4.0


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
    is_paused: bool = False,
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
        if is_paused:
            capture.pause(0 if sim_time else time.time_ns())
            log.info(
                "paused; the service %s/resume starts recording", node.get_fully_qualified_name()
            )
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
            node,
            given.narrowed(pipeline),
            data_dir,
            stop,
            read_again,
            repairs_ports,
            given.start_paused,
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
