"""The running node: its drain loop, its services and what it publishes.

The executor is only given a turn between drains, which costs much less than letting it run them
from a timer. The graph is polled on another thread, because a new topic means importing its
package, and messages that wait for a drain would die with the process.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.task import Future
from std_msgs.msg import String
from std_srvs.srv import Trigger

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.live.capture import Capture
from thadam_ros.engine.live.health import SILENT, Health
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.ros.graph import Graph, TopicSelection
from thadam_ros.ros.shm_ports import repair_open_ports
from thadam_ros.ros.sim_clock import SimClock
from thadam_ros.store.records import FileEntry

log = logging.getLogger(__name__)

DRAIN_SECONDS = 1 / 25
"""Quiet topics are drained half as often, which leaves 20 ms of the promised 100 to store them."""
_DRAINS_PER_POLL = 8
_SECONDS_PER_REPAIR = 3
_SEGMENT_HISTORY = 1000


class Recorder:
    """Drains a live source's topics into a capture, and speaks for the capture in ROS.

    The capture puts each finished file into `new_files`, to be announced from this thread.
    """

    def __init__(
        self,
        node: Any,
        pipeline: Pipeline,
        capture: Capture,
        new_files: deque[FileEntry],
        sim_time: bool,
    ) -> None:
        source = pipeline.ros_source
        assert source is not None
        matched = [table.match.topic for table in pipeline.tables_of(source.id)]
        selection = TopicSelection(source.config, matched)
        self._node = node
        self._node_id = pipeline.node_id
        self._capture = capture
        self._new_files = new_files
        self._paused = False
        self._paused_at = 0
        self._graph = Graph(node, selection, pipeline.paths(source.config.msg_dirs), capture.topics)
        self._sim_clock = SimClock(node) if sim_time else None
        self._health = Health(capture)
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._answered: deque[Future] = deque()
        """The slow services whose threads have finished."""

        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        history = QoSProfile(depth=_SEGMENT_HISTORY, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._segments = node.create_publisher(String, "~/segments", history)
        node.create_service(Trigger, "~/flush", self._slow_service(self._flush))
        node.create_service(Trigger, "~/snapshot", self._slow_service(self._snapshot))
        node.create_service(Trigger, "~/pause", lambda _, reply: self._pause(True, reply))
        node.create_service(Trigger, "~/resume", lambda _, reply: self._pause(False, reply))

    def run(self, stop: threading.Event, repairs_ports: bool) -> None:
        """Capture until `stop` is set. The clock that paces it is steady."""
        turn = 0
        due = time.monotonic()
        reported_second = 0
        with ThreadPoolExecutor(1, "thadam-graph") as watcher:
            polling = watcher.submit(self._graph.poll)
            while not stop.is_set():
                is_even = turn % 2 == 0
                self.drain(quiet_too=is_even)
                self.catch_up()
                if turn % _DRAINS_PER_POLL == 0 and polling.done():
                    polling.result()
                    polling = watcher.submit(self._graph.poll)
                elif turn % _DRAINS_PER_POLL == _DRAINS_PER_POLL // 2:
                    self._executor.spin_once(timeout_sec=0)
                if int(due) != reported_second:
                    reported_second = int(due)
                    self._report()
                    if repairs_ports and reported_second % _SECONDS_PER_REPAIR == 0:
                        watcher.submit(repair_open_ports)
                # The odd turns are only for busy topics.
                step = 2 if is_even and self._graph.is_quiet() else 1
                turn += step
                due = max(due + step * DRAIN_SECONDS, time.monotonic())
                self._graph.wait(until=due)
            self.drain()

    def drain(self, quiet_too: bool = True) -> None:
        """Take the waiting messages, and hand them to the capture unless it is paused."""
        messages = self._graph.drain(quiet_too)
        if self._sim_clock:
            messages = self._sim_clock.restamp(messages)
        if self._paused:
            for topic, count in messages.by_topic().items():
                self._capture.topics[topic].paused += count
        else:
            self._capture.queue.put(messages)

    def catch_up(self) -> None:
        """Do what other threads have left for this one."""
        while self._new_files:
            self._announce(self._new_files.popleft())
        while self._graph.left_out:
            self._capture.builder.reported.append(self._graph.left_out.popleft())
        while self._answered:
            self._answered.popleft().set_result(None)

    def _announce(self, file: FileEntry) -> None:
        facts = {
            "path": str(self._capture.folder.root / file.path),
            "sink": file.key.sink,
            "dataset": file.key.dataset,
            "quarantine": file.is_quarantine,
            "rows": file.rows,
            "bytes": file.size,
            "start": file.start,
            "end": file.end,
        }
        self._segments.publish(String(data=json.dumps(facts)))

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

    def _pause(self, paused: bool, reply: Any) -> Any:
        self.drain()
        if paused and not self._paused:
            self._paused_at = self._now()
            self._capture.builder.pauses.append((self._paused_at, LATEST))
        elif self._paused and not paused:
            self._capture.builder.pauses.append((self._paused_at, self._now()))
        self._paused = paused
        reply.success = True
        reply.message = "paused" if paused else "capturing"
        log.info("%s", reply.message)
        return reply

    def _now(self) -> int:
        """The log time that a message would get."""
        return self._sim_clock.now if self._sim_clock else time.time_ns()

    def _report(self) -> None:
        silent = self._graph.is_silent()
        if silent:
            self._graph.warn(SILENT)
        if not self._diagnostics.get_subscription_count():
            return
        array = DiagnosticArray()
        array.header.stamp.sec, array.header.stamp.nanosec = divmod(self._now(), SECOND)
        array.status = [
            DiagnosticStatus(
                level=bytes([condition.level]),
                name=f"{self._node.get_name()}: {condition.name}",
                message=condition.message,
                hardware_id=self._node_id,
                values=[
                    KeyValue(key=key, value=str(value)) for key, value in condition.values.items()
                ],
            )
            for condition in self._health.conditions(self._paused, silent)
        ]
        self._diagnostics.publish(array)
