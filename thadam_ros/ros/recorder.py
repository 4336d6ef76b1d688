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
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.task import Future
from std_msgs.msg import String
from std_srvs.srv import Trigger

from thadam_ros.config.sources import LiveSource
from thadam_ros.engine.live.capture import Capture
from thadam_ros.engine.live.health import DEAF, Health
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND
from thadam_ros.ros.graph import Graph
from thadam_ros.ros.shm_ports import mend_open_ports
from thadam_ros.ros.sim_clock import SimClock
from thadam_ros.store.catalog import TableKey
from thadam_ros.store.parquet_writer import StagedFile

log = logging.getLogger(__name__)

DRAIN_SECONDS = 1 / 25
"""Quiet topics are drained half as often, which leaves 20 ms of the promised 100 to store them."""
_DRAINS_PER_POLL, _SECONDS_PER_MEND = 8, 3
_SEGMENT_HISTORY = 1000


class Recorder:
    def __init__(self, node: Any, capture: Capture, source: LiveSource, sim_time: bool) -> None:
        self._node, self._capture = node, capture
        self._paused = False
        pipeline = capture.tables.pipeline
        matched = [table.match.topic for table in pipeline.tables_of(source.id)]
        folders = pipeline.paths(source.config.msg_dirs)
        self._graph = Graph(node, source.config, matched, folders, capture.counts)
        self._sim_clock = SimClock(node) if sim_time else None
        self._health = Health(capture)
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._from_threads: deque[Callable[[], None]] = deque()

        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        history = QoSProfile(depth=_SEGMENT_HISTORY, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._segments = node.create_publisher(String, "~/segments", history)
        capture.tables.on_file = self._on_file
        node.create_service(Trigger, "~/flush", self._slow_service(self._flush))
        node.create_service(
            Trigger, "~/snapshot", self._slow_service(lambda: str(capture.snapshot()))
        )
        node.create_service(Trigger, "~/pause", lambda _, reply: self._pause(True, reply))
        node.create_service(Trigger, "~/resume", lambda _, reply: self._pause(False, reply))

    def run(self, stop: threading.Event) -> None:
        """Capture until `stop` is set. The clock that paces it is steady."""
        with ThreadPoolExecutor(1, "thadam-graph") as watcher:
            turn, due, second = 0, time.monotonic(), 0
            polling = watcher.submit(self._graph.poll)
            while not stop.is_set():
                self.drain(quiet_too=turn % 2 == 0)
                self.catch_up()
                if turn % _DRAINS_PER_POLL == 0 and polling.done():
                    polling.result()
                    polling = watcher.submit(self._graph.poll)
                elif turn % _DRAINS_PER_POLL == _DRAINS_PER_POLL // 2:
                    self._executor.spin_once(timeout_sec=0)
                if int(due) != second:
                    second = int(due)
                    self._report()
                    if second % _SECONDS_PER_MEND == 0:
                        watcher.submit(mend_open_ports)
                # The odd turns are only for busy topics.
                step = 2 if turn % 2 == 0 and self._graph.is_quiet() else 1
                turn, due = turn + step, max(due + step * DRAIN_SECONDS, now := time.monotonic())
                time.sleep(due - now)
            self.drain()

    def drain(self, quiet_too: bool = True) -> None:
        entries = self._graph.drain(quiet_too)
        if self._sim_clock:
            entries = self._sim_clock.restamp(entries)
        if self._paused:
            for topic, count in Counter(entry[4].channel.topic for entry in entries).items():
                self._capture.counts[topic].paused += count
        elif entries:
            self._capture.intake.put(entries)

    def catch_up(self) -> None:
        """Do what other threads have left for this one."""
        while self._from_threads:
            self._from_threads.popleft()()

    def _on_file(self, key: TableKey, segment: StagedFile) -> None:
        facts = {
            "path": str(self._capture.folder.root / segment.final),
            "sink": key.sink,
            "dataset": key.dataset,
            "quarantine": segment.final.startswith("quarantine/"),
            "rows": segment.rows,
            "bytes": segment.size,
            "start": segment.start,
            "end": segment.end,
        }
        self._from_threads.append(lambda: self._segments.publish(String(data=json.dumps(facts))))

    def _slow_service(self, work: Callable[[], str]) -> Callable[[Any, Any], Awaitable[Any]]:
        """A service that waits for the disk. It does so on a thread, while drains go on."""

        def attempt(reply: Any, done: Any) -> None:
            try:
                reply.success, reply.message = True, work()
            except (ThadamError, OSError) as error:
                reply.success, reply.message = False, str(error)
            finally:
                self._from_threads.append(lambda: done.set_result(None))

        async def serve(request: Any, reply: Any) -> Any:
            self.drain()
            done = Future(executor=self._executor)
            threading.Thread(target=attempt, args=(reply, done), daemon=True).start()
            await done
            return reply

        return serve

    def _flush(self) -> str:
        if troubles := self._capture.flush():
            raise ThadamError("; ".join(troubles))
        return "all that was received is in finished files"

    def _pause(self, paused: bool, reply: Any) -> Any:
        self.drain()
        self._paused = paused
        reply.success, reply.message = True, "paused" if paused else "capturing"
        log.info("%s", reply.message)
        return reply

    def _report(self) -> None:
        if deaf := self._graph.seems_deaf():
            self._graph.warn(DEAF)
        if not self._diagnostics.get_subscription_count():
            return
        array = DiagnosticArray()
        now = self._sim_clock.now if self._sim_clock else time.time_ns()
        array.header.stamp.sec, array.header.stamp.nanosec = divmod(now, SECOND)
        array.status = [
            DiagnosticStatus(
                level=bytes([condition.level]),
                name=f"{self._node.get_name()}: {condition.name}",
                message=condition.message,
                hardware_id=self._capture.tables.pipeline.node_id,
                values=[
                    KeyValue(key=key, value=str(value)) for key, value in condition.values.items()
                ],
            )
            for condition in self._health.conditions(self._paused, deaf)
        ]
        self._diagnostics.publish(array)
