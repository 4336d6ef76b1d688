"""The running node: its drain loop, its clock, its services and its tags.

The executor is only given a turn between drains, which costs much less than letting it run them
from a timer. The graph is polled on another thread, because a new topic means importing its
package, and messages that wait for a drain would die with the process.
"""

from __future__ import annotations

import json
import logging
import math
import struct
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Any

from rcl_interfaces.msg import SetParametersResult
from rclpy.executors import SingleThreadedExecutor
from rclpy.task import Future
from std_srvs.srv import SetBool, Trigger

from thadam_ros.capture.builder import News
from thadam_ros.capture.capture import Capture
from thadam_ros.capture.health import QUIET_SECONDS, SILENT
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.topics import LOG_TOPIC, TopicSelection, live_selection
from thadam_ros.config.triggers import MANUAL, checked_tags
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.times import SECOND
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.ros.announcer import Announcer, OwnMessages
from thadam_ros.ros.graph import Graph
from thadam_ros.ros.parameter_watch import ParameterWatch
from thadam_ros.ros.publishers import Reach, publishers_of
from thadam_ros.ros.shm_ports import repair_open_ports
from thadam_ros.ros.take import RawSubscription, message_class
from thadam_ros.ros.topic import MAX_DEPTH
from thadam_ros.wal.received import Received

log = logging.getLogger(__name__)

DRAIN_SECONDS = 1 / 25
"""Slow topics are drained half as often. What waits for a drain is what `kill -9` costs."""
_DRAINS_PER_POLL = 8
_SECONDS_PER_REPAIR = 3
_REPORT_SECONDS = 1.5
"""Diagnostics follow each tick of the capture's health, and come by themselves if that is stuck."""
_STUCK_POLL_SECONDS = 30
_PAUSED_SECONDS = 2.0
TAG_PREFIX = "tags."
_CLOCK_BYTES = 12


class Recorder:
    """Drains a live source's topics into a capture, and speaks for the capture in ROS.

    The capture puts each finished file and incident into `news`, to be announced from this thread.
    `reload` reads the pipeline file again, and has the capture and the other sources follow it.
    """

    def __init__(
        self, node: Any, capture: Capture, news: deque[News], reload: Callable[[], Pipeline]
    ) -> None:
        self._node = node
        self._capture = capture
        self._state = capture.sources
        self._news = news
        self._reload_sources = reload
        self._reloading = threading.Lock()
        self._graph = Graph(node, *_subscriptions(capture.pipeline), capture.topics)
        self._sim_clock = SimClock(node) if node.get_parameter("use_sim_time").value else None
        self._own = OwnMessages(node)
        self._announcer = Announcer(node, capture.folder.root, capture.pipeline.node_id, self._own)
        own = publishers_of(node, self._announcer.own_topic)
        self._reach = Reach(own[0].gid if own else b"")
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._parameters = ParameterWatch(node)
        self._answered: deque[Future] = deque()
        """The slow services whose threads have finished."""
        self._clock_shown: tuple[object, float] = None, 0.0
        """What /clock shows, and since when on the steady clock."""
        self._reported_at = -math.inf
        self._polled_at = time.monotonic()
        node.create_service(Trigger, "~/flush", self._slow_service(self._flush))
        node.create_service(Trigger, "~/snapshot", self._slow_service(self._snapshot))
        node.create_service(Trigger, "~/reload", self._slow_service(self._reload))
        node.create_service(Trigger, "~/trigger", lambda _, reply: self._trigger(reply))
        node.create_service(SetBool, "~/record", self._record)
        node.create_service(Trigger, "~/pause", lambda _, reply: self._pause(True, reply))
        node.create_service(Trigger, "~/resume", lambda _, reply: self._pause(False, reply))
        node.add_on_set_parameters_callback(self._set_parameters)

    def run(self, stop: threading.Event, repairs_ports: bool) -> None:
        """Capture until `stop` is set. The clock that paces it is steady."""
        turn = 0
        due = time.monotonic()
        repair_at = due + _SECONDS_PER_REPAIR if repairs_ports else math.inf
        self._parameters.follow(_parameter_nodes(self._capture.pipeline))
        with ThreadPoolExecutor(1, "thadam-graph") as watcher, self._parameters:
            polling = watcher.submit(self._graph.poll)
            while not stop.is_set():
                is_even = turn % 2 == 0
                self.drain(quiet_too=is_even)
                self.catch_up()
                if turn % _DRAINS_PER_POLL == 0 and polling.done():
                    polling.result()
                    polling = watcher.submit(self._graph.poll)
                    self._polled_at = due
                elif turn % _DRAINS_PER_POLL == _DRAINS_PER_POLL // 2:
                    self._executor.spin_once(timeout_sec=0)
                if (
                    self._capture.ticked_at > self._reported_at
                    or due - self._reported_at > _REPORT_SECONDS
                ):
                    self._report()
                if due >= repair_at:
                    repair_at = due + _SECONDS_PER_REPAIR
                    watcher.submit(repair_open_ports)
                # The odd turns are only for busy topics.
                step = 2 if is_even and self._graph.is_quiet() else 1
                turn += step
                due = max(due + step * DRAIN_SECONDS, time.monotonic())
                self._graph.wait(until=due)
            self.drain()

    def drain(self, quiet_too: bool = True) -> None:
        """Take the waiting messages, and hand them to the capture."""
        began = self._now()
        quiet_too |= self._sim_clock is not None  # Seconds of its time may pass between two drains.
        messages = self._graph.drain(quiet_too)
        if self._sim_clock:
            messages = self._sim_clock.restamp(messages)
        if messages:
            keeps_diagnostics = self._graph.keeps_own_diagnostics
            self._capture.put(*self._own.sift(messages, keeps_diagnostics))
        if quiet_too:
            self._keep_parameters()
            self._capture.delivered_until = min(began, self._now())

    def _keep_parameters(self) -> None:
        """They wait for a simulated clock to begin."""
        rows = self._parameters.rows
        if rows and (now := self._now()):
            self._capture.keep_parameters([rows.popleft() for _ in range(len(rows))], now)

    def catch_up(self) -> None:
        """Do what other threads have left for this one."""
        while self._news:
            self._announcer.announce(self._news.popleft())
        while self._graph.reports:
            self._capture.report(self._graph.reports.popleft())
        while self._answered:
            self._answered.popleft().set_result(None)

    def _slow_service(self, work: Callable[[], str]) -> Callable[[Any, Any], Awaitable[Any]]:
        """A service that waits for the disk. It does so on a thread, while drains go on."""

        def attempt(reply: Any, done: Any) -> None:
            try:
                reply.message = work()
                reply.success = True
            except (ThadamError, OSError) as error:
                reply.message = str(error)
            finally:
                self._answered.append(done)

        async def serve(request: Any, reply: Any) -> Any:
            self.drain()
            done = Future(executor=self._executor)
            threading.Thread(target=attempt, args=(reply, done), daemon=True).start()
            await done
            return reply

        return serve

    def _flush(self) -> str:
        if errors := self._capture.flush():
            raise ThadamError("; ".join(errors))
        return "all that was received is in finished files"

    def _snapshot(self) -> str:
        return str(self._capture.snapshot())

    def _reload(self) -> str:
        with self._reloading:
            try:
                pipeline = self._reload_sources()
            except (ThadamError, OSError) as error:
                log.warning("the pipeline is not reloaded, and the old one goes on: %s", error)
                raise
            self._graph.select(*_subscriptions(pipeline))
            self._parameters.follow(_parameter_nodes(pipeline))
        log.info("the pipeline is reloaded")
        return "reloaded"

    def _trigger(self, reply: Any) -> Any:
        self.drain()
        reply.success = not self._capture.is_paused
        if reply.success:
            self._capture.fire(MANUAL, self._now(), self._now())
            reply.message = "fired; the incident is announced once its window has passed"
        else:
            reply.message = "the node is paused, and has nothing to keep; resume it first"
        return reply

    def _record(self, request: Any, reply: Any) -> Any:
        self.drain()
        try:
            self._capture.record(request.data, self._now())
            reply.success = True
            reply.message = "recording" if request.data else "ended; its incident will be announced"
        except ThadamError as error:
            reply.message = str(error)
        return reply

    def _pause(self, paused: bool, reply: Any) -> Any:
        self.drain()
        if paused:
            self._capture.pause(self._now())
        else:
            self._capture.resume(self._now())
        reply.success = True
        reply.message = "paused" if paused else "capturing"
        log.info("%s", reply.message)
        return reply

    def _set_parameters(self, parameters: list[Any]) -> Any:
        """A tag needs no declaration, and every other parameter does."""
        try:
            for name in (parameter.name for parameter in parameters):
                if not (name.startswith(TAG_PREFIX) or self._node.has_parameter(name)):
                    raise UsageError(f"there is no parameter {name}; a tag is set as tags.NAME")
            tags = tags_in({parameter.name: parameter.value for parameter in parameters})
        except UsageError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self.drain()
        self._capture.set_tags(tags, self._now())
        return SetParametersResult(successful=True)

    def _now(self) -> int:
        """The log time that a message would get."""
        return self._sim_clock.now if self._sim_clock else time.time_ns()

    def _is_simulator_paused(self) -> bool:
        """Whether /clock has run, stands still, and has a publisher. A crashed one has none."""
        captured = self._graph.captures.get(CLOCK_TOPIC)
        shown = self._sim_clock.now if self._sim_clock else captured and captured.last_payload
        now = time.monotonic()
        if shown != self._clock_shown[0]:
            self._clock_shown = shown, now
        stands_still = bool(shown) and now - self._clock_shown[1] > _PAUSED_SECONDS
        return stands_still and bool(self._node.count_publishers(CLOCK_TOPIC))

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        state = self._state
        state.is_silent = self._graph.is_silent()
        if state.is_silent:
            self._graph.warn(SILENT)
        state.unpublished = self._graph.unpublished(QUIET_SECONDS)
        state.unanswered = self._parameters.unanswered(QUIET_SECONDS)
        state.errors["parameters"] = self._parameters.error
        state.left_out = self._graph.left_out.copy()
        publishers = self._graph.publishers()
        state.has_publishers = any(own for topic, own in publishers.items() if topic != LOG_TOPIC)
        state.unreachable = self._reach.problem(publishers, self._capture.monitor.activity)
        if state.unreachable:
            self._graph.warn(state.unreachable)
        state.is_simulator_paused = self._is_simulator_paused()
        is_stuck = self._reported_at - self._polled_at > _STUCK_POLL_SECONDS
        state.errors["graph"] = "the thread that finds topics is stuck" if is_stuck else None
        self._announcer.report(self._capture, self._now())


def tags_in(parameters: Mapping[str, Any]) -> dict[str, str]:
    """The tags among some parameters' values. ROS may have made a number or a switch of one."""
    pairs = []
    for name, value in parameters.items():
        if name.startswith(TAG_PREFIX):
            if not isinstance(value, (str, int, float, NoneType)):
                raise UsageError(f"{name} takes one value, and not a list")
            text = (
                "" if value is None else json.dumps(value) if not isinstance(value, str) else value
            )
            pairs.append((name.removeprefix(TAG_PREFIX), text))
    return checked_tags(pairs)


def _subscriptions(pipeline: Pipeline) -> tuple[TopicSelection, list[Path]]:
    """The topics to subscribe to, and the folders of their definitions."""
    source = pipeline.ros_source
    return live_selection(pipeline), pipeline.paths(source.config.msg_dirs if source else ())


def _parameter_nodes(pipeline: Pipeline) -> list[str]:
    return pipeline.ros_source.config.parameters if pipeline.ros_source else []


class SimClock:
    """Follows /clock. As everywhere in ROS, the time is 0 until its first message."""

    def __init__(self, node: Any) -> None:
        # rclpy's own subscription costs half a core at 1 kHz, and nothing here reads its clock.
        for subscription in list(node.subscriptions):
            if subscription.msg_type.__name__ == "Clock":
                node.destroy_subscription(subscription)
        kind = message_class("rosgraph_msgs/msg/Clock")
        self._subscription = RawSubscription(node, CLOCK_TOPIC, kind, False, False, MAX_DEPTH)
        self._heard_at = [0]
        """When each recent /clock message was received, on the wall clock."""
        self._times = [0]

    @property
    def now(self) -> int:
        """The last value of /clock."""
        return self._times[-1]

    def restamp(self, messages: Received) -> Received:
        """Give each message the last /clock value that was received before it."""
        stale = len(self._heard_at) - 1
        for payload, info in self._subscription.take():
            if len(payload) >= _CLOCK_BYTES:
                is_little_endian = payload[1]
                seconds, rest = struct.unpack_from("<iI" if is_little_endian else ">iI", payload, 4)
                self._heard_at.append(info["received_timestamp"])
                self._times.append(max(seconds * SECOND + rest, 0))
        ticks = [max(bisect_right(self._heard_at, at) - 1, 0) for at in messages.log_time]
        stamped = replace(messages, log_time=[self._times[tick] for tick in ticks])
        del self._heard_at[:stale]
        del self._times[:stale]
        return stamped
