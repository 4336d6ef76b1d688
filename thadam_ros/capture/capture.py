"""Live capture without its sources: the queues before the logs, and the threads behind them."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

from thadam_ros.capture.builder import News, TableBuilder
from thadam_ros.capture.forecast import Forecast
from thadam_ros.capture.health import Health, Rises, SourceState
from thadam_ros.capture.latched import HeldMessages
from thadam_ros.capture.metrics import MetricsServer, check_metrics
from thadam_ros.capture.monitor import Monitor
from thadam_ros.capture.recovery import Recovery, end_if_foreign
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.housekeeping.background import Housekeeping, housekeeping_settings
from thadam_ros.model.errors import Problem, ThadamError
from thadam_ros.model.findings import format_span
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.model.topics import PARAMETERS_TOPIC
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.store.records import NodeRunState
from thadam_ros.store.status import StatusFile
from thadam_ros.system import disk
from thadam_ros.tables.live import configure_logs
from thadam_ros.timing.leaps import LeapFinder
from thadam_ros.wal.bag_folder import take_snapshot
from thadam_ros.wal.log import Wal
from thadam_ros.wal.logs import Logs
from thadam_ros.wal.queue import WalQueue
from thadam_ros.wal.received import Event, Received, Route, text_payload, text_stream

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS = 0.01
_USUAL_PAUSE_SECONDS = 5.0
_EPISODE_PAUSE_SECONDS = 1.0
"""The ring must hold an episode's cameras for this long, before a turn writes them ahead."""
_PAUSE_SECONDS_PER_TABLE = 0.75
_MAX_TABLES_PAUSE_SECONDS = 30.0
"""A turn costs each table the same however few its messages, so many tables take fewer turns."""
_WAKE_BYTES = 6 * 2**20
"""Once the WAL has grown by this much, the tables do not wait for their next turn."""
_LEAST_WAKE_BYTES = 128 * 2**10
_STOP_SECONDS = 4.0
"""Launch sends SIGTERM five seconds after SIGINT."""
_BACKLOG_SECONDS = 2.4
"""How much of that may go to reading the backlog, which leaves time to commit it."""
_INCIDENT_SECONDS = 3.3
"""When an incident that is still being cut is left for the next start."""
_FLUSH_SECONDS = 60.0
_TICK_SECONDS = 1.0
_CATCH_UP_SECONDS = 0.2
_UNDRAINED = SECOND // 4
"""How long a source that does not report its clock may hold a message."""
_PARAMETERS = text_stream(PARAMETERS_TOPIC)


class Capture:
    """Owns a data folder and its logs, and turns the messages that sources `put` into its tables.

    `start` has threads call `step` and `tick`. Without it, they run only when the caller asks.
    """

    @classmethod
    def open(
        cls,
        pipeline: Pipeline,
        data_dir: Path,
        announce: Callable[[News], None] = lambda news: None,
    ) -> Capture:
        """Take a data folder over, and recover it. `announce` is told of each file and incident."""
        check_metrics(pipeline.options.metrics)
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(DataFolder(data_dir))
            recovery = Recovery.plan(folder, pipeline, is_new=end_if_foreign(folder, pipeline))
            logs = recovery.open_logs()
            builder = recovery.run(logs, announce)
            status = StatusFile(folder.root)
            folder.on_close(status.close)
            cleanup.pop_all()
        return cls(pipeline, folder, logs, builder, status)

    def __init__(
        self,
        pipeline: Pipeline,
        folder: DataFolder,
        logs: Logs,
        builder: TableBuilder,
        status: StatusFile,
    ) -> None:
        self.pipeline = pipeline
        self.folder = folder
        self.builder = builder
        self.wal = logs.wal
        self.topics = logs.topics
        self.sources = SourceState()
        self.monitor = Monitor(pipeline, builder.feed.search.origin)
        self.housekeeping = Housekeeping(builder.inventory, pipeline, self.wal.room)
        self.error: str | None = None
        """Why the tables' thread failed at its last turn."""
        self.delivered_until: int | None = None
        """A log time by which the ROS source has put all that it received. It sets this."""
        self.stepping_since: float | None = None
        self.ticked_at = time.monotonic()
        self.started_at = time.monotonic()
        self._logs = logs
        self._status = status
        self._forecast = Forecast()
        self._free_bytes = disk.free_bytes(folder.root)
        self._stored_bytes = builder.inventory.total_bytes()
        self._metrics = MetricsServer(lambda: self.health)
        self._rises = Rises()
        self._held = HeldMessages()
        self._leap_finder: LeapFinder | None = None
        self._looking = threading.Lock()
        self._paused_at: int | None = None
        self._is_recording = False
        self._is_removed = False
        self._building = self.folder.lock
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._appended_at_step = 0
        self._wake_bytes = min(_WAKE_BYTES, self.wal.options.max_disk // 16)
        self._thread = threading.Thread(target=self._work, name="thadam-tables", daemon=True)
        self._ticker = threading.Thread(target=self._watch, name="thadam-health", daemon=True)
        self.queue = WalQueue(self.wal, logs.spool, self.topics, self._on_write)
        self._ring_queue: WalQueue | None = None
        self._open_ring()

    def _open_ring(self) -> None:
        ring = self._logs.ring
        if ring and not self._ring_queue:
            self._ring_queue = WalQueue(ring, None, self.topics, lambda: None)
            self.builder.feed.queued_since = self._ring_queue.queued_since

    @property
    def is_paused(self) -> bool:
        """Whether messages are only counted."""
        return self._paused_at is not None

    @property
    def health(self) -> Health:
        """A snapshot. It reads only what other threads replace whole, and takes no lock."""
        topics = self.topics.snapshot()
        tables = self.builder.status()
        return Health(
            at=time.monotonic(),
            options=self.pipeline.options,
            sources=replace(self.sources, errors=self.sources.errors.copy()),
            is_paused=self.is_paused,
            started_at=self.started_at,
            is_clockless=self.delivered_until == 0,
            ticked_at=self.ticked_at,
            stepping_since=self.stepping_since,
            ended_threads=self._ended_threads(),
            queue=self.queue.status(),
            wal_bytes=self.wal.size,
            free_bytes=self._free_bytes,
            stored_bytes=self._stored_bytes,
            metrics_error=self._metrics.error,
            time_left=self._forecast.time_left,
            topics=topics,
            risen=self._rises.lately(topics, tables.tables),
            arrivals=self.monitor.arrivals(),
            tables=tables._replace(errors=[self.error, *tables.errors]),
            housekeeping=self.housekeeping.status(),
        )

    def report(self, problem: Problem) -> None:
        """Have the catalog record what a source could not capture."""
        self.builder.reported.append(problem)

    def start(self, stop: threading.Event, sim_time: bool = False) -> None:
        """Work in the background from now on. If the folder is removed, set `stop`."""
        self._stop = stop
        self.delivered_until = 0 if sim_time else None
        now = 0 if sim_time else time.time_ns()
        if now:
            self.builder.feed.begin_at(now)
            self._leap_finder = LeapFinder()
        self._give_tags(self.pipeline.fixed_tags, now)
        self._metrics.follow(self.pipeline.options.metrics)
        self._thread.start()
        self._ticker.start()
        self.housekeeping.start()

    def put(self, messages: Received, is_own: bool = False) -> None:
        """Take messages, each to where its stream goes. `is_own` says that the node sent them."""
        self.look_for_leap()
        for route, own in messages.by_route().items():
            if route is not Route.NOWHERE:
                self._store(own, route)
            self.monitor.put(own, is_sign_of_life=route is Route.WAL and not is_own)

    def look_for_leap(self) -> None:
        """Record that the wall clock was set forward, ahead of all that bears its new time."""
        with self._looking:
            if leap := self._leap_finder and self._leap_finder.look():
                log.info("the wall clock was set forward by %s", format_span(leap.size))
                self.monitor.leaps.add(leap)
                self.queue.put(Event(leap=leap.size).at(leap.start))

    def _store(self, messages: Received, route: Route) -> None:
        ring = self._logs.ring
        if self.is_paused:
            for topic, count in messages.by_topic().items():
                self.topics[topic].paused += count
            self._held.add(messages, self.pipeline.tag_topics)
        elif route is Route.WAL:
            self._note_losses(messages, self.wal)
            self.queue.put(messages)
        elif ring and self._ring_queue:
            self._note_losses(messages, ring)
            ring.topics.update(stream.channel.topic for stream in messages.counts)
            self._ring_queue.put(messages)

    def _note_losses(self, messages: Received, source: Wal) -> None:
        """What was lost on the way here was sent since its topic was last heard."""
        for row in (
            compress(range(len(messages)), messages.after_gap) if any(messages.after_gap) else ()
        ):
            silence = self.monitor.seconds_since(messages.stream[row].channel.topic)
            source.holes.add(messages.log_time[row] - int(silence * SECOND), messages.log_time[row])

    def pause(self, log_time: int) -> None:
        """Count the messages that are `put` from now on, and do not store them."""
        if not self.is_paused:
            self._paused_at = log_time
            if any(trigger.hold or trigger.during for trigger in self.pipeline.options.triggers):
                self.queue.put(Event(pauses=True).at(log_time))
            self.builder.pauses.append((log_time, LATEST))
            self.wal.holes.open(log_time)
            self._wake.set()

    def resume(self, log_time: int) -> None:
        """End a pause, with the latched messages that came during it."""
        if self._paused_at is not None:
            self.builder.pauses.append((self._paused_at, log_time))
            self._paused_at = None
            self.wal.holes.close(log_time)
            held = self._held.release(log_time)
            for topic, count in held.by_topic().items():
                self.topics[topic].paused -= count
            for route, own in held.by_route().items():
                self._store(own, route)
            self._wake.set()  # Until the catalog has the pause, `check` would take it for a gap.

    def set_tags(self, tags: Mapping[str, str], log_time: int) -> None:
        """Label what is recorded from now on. An empty value ends a tag."""
        if tags:
            self.queue.put(Event(tags=dict(tags)).at(log_time))

    def keep_parameters(self, rows: Sequence[str], log_time: int) -> None:
        """Store values of other nodes' parameters. Like tags, they are kept during a pause too."""
        self.look_for_leap()
        self.topics[PARAMETERS_TOPIC].loss_unknown = 1
        payloads = list(map(text_payload, rows))
        self.queue.put(Received.of(_PARAMETERS, payloads, [log_time] * len(rows)))

    def _give_tags(self, tags: Mapping[str, str], log_time: int) -> None:
        """Set some of the pipeline's tags, and end those that only an earlier one gave."""
        given = sorted(self.pipeline.options.pipeline.tags)
        if tags or self.builder.feed.watch.given != set(given):
            self.queue.put(Event(tags=dict(tags), given=given).at(log_time))

    def fire(self, trigger: str, fired: int, log_time: int) -> None:
        """Have a trigger fire at the log time `fired`, which is `log_time` or a little before."""
        self.look_for_leap()
        self.queue.put(Event(fired={trigger: fired}).at(log_time))
        self._wake.set()

    def record(self, begins: bool, log_time: int) -> None:
        """Begin an episode by hand unless one is going on, or end it. Raises ThadamError."""
        if not (begins or self._is_recording):
            raise ThadamError("no episode was begun")
        if begins and (self.is_paused or not log_time):
            why = "the node is paused" if self.is_paused else "the simulated clock has not begun"
            raise ThadamError(f"{why}, so there is nothing to record")
        self._is_recording = begins
        self.look_for_leap()
        self.queue.put(Event(records=begins).at(log_time))
        self._wake.set()

    def _now(self) -> int:
        delivered = self.delivered_until
        now = time.time_ns() if delivered is None else delivered
        self.look_for_leap()
        return self.monitor.leaps.after(now, -_UNDRAINED) if delivered is None else now

    def step(self) -> None:
        """Take one turn at the tables, on the caller's thread."""
        self._appended_at_step = self.wal.appended
        is_started = self._thread.is_alive()
        now = self._now() if is_started else None
        queues = filter(None, (self.queue, self._ring_queue))
        is_written = all(queue.wait(_CATCH_UP_SECONDS) for queue in queues)
        with self._building:
            self.builder.step(now if is_written else None)
            if not is_started or self.housekeeping.rest.is_over:
                self.housekeeping.expire()
            self._free_bytes = disk.free_bytes(self.folder.root)
            with suppress(ThadamError):  # A catalog that fails is reported by the commits.
                self._forecast.measure(self.builder.inventory, self.pipeline, self.wal.appended)
                self._stored_bytes = self.builder.inventory.total_bytes()

    def tick(self) -> None:
        """Judge the present moment, on the caller's thread."""
        now = self._now()
        for trigger, fired in self.monitor.tick(now, self.sources.is_simulator_paused):
            if not self.is_paused:
                self.fire(trigger, fired, now)
        self._sample_disk()
        self.ticked_at = time.monotonic()

    def _watch(self) -> None:
        while True:
            self.tick()
            self._metrics.follow(self.pipeline.options.metrics)
            health = self.health
            self._status.write(self.pipeline.node_id, health.conditions(), health.figures())
            if self._stopping.wait(_TICK_SECONDS):
                self._metrics.follow(None)
                return

    def _sample_disk(self) -> None:
        logged = sum(own.appended for own in self._logs)
        with suppress(OSError):  # A disk that fails is reported as one.
            free = disk.free_bytes(self.folder.root)
            self._forecast.sample(time.monotonic(), free, self.wal.appended, logged)

    def _ended_threads(self) -> list[str]:
        """The names of those that should be running, and are not."""
        tasks = [task.thread for task in self.housekeeping.tasks.values()]
        of_ring = self._ring_queue.threads if self._ring_queue else ()
        threads = (self._thread, self._ticker, *self.queue.threads, *of_ring, *filter(None, tasks))
        ended = [thread.name for thread in threads if thread.ident and not thread.is_alive()]
        return [] if self._stopping.is_set() or self.housekeeping.is_stopped else ended

    def reload(self, pipeline: Pipeline) -> None:
        """Go on under another pipeline. If that is refused, raise and go on as before."""
        check_metrics(pipeline.options.metrics)
        self.queue.wait(_FLUSH_SECONDS)
        old = self.housekeeping
        with self._building:
            if self._stopping.is_set():
                raise ThadamError("the node is stopping")
            self.builder.reload(pipeline)
            configure_logs(self._logs, pipeline)
            self._open_ring()
            if housekeeping_settings(pipeline) != housekeeping_settings(self.pipeline):
                self.housekeeping = Housekeeping(self.builder.inventory, pipeline, self.wal.room)
            new_tags = pipeline.fixed_tags.items() - self.pipeline.fixed_tags.items()
            self.pipeline = pipeline
        self.monitor.adopt(pipeline)
        self._give_tags(dict(sorted(new_tags)), self._now())
        if self.housekeeping is not old:
            old.stop()
            if self._thread.is_alive():
                self.housekeeping.start()
        self._wake.set()

    def _on_write(self) -> None:
        # Old files are deleted in the tables' turn, which must come before the headroom is gone.
        headroom = max(self.builder.limit.wal_share / 4, _LEAST_WAKE_BYTES)
        if self.wal.appended - self._appended_at_step >= min(self._wake_bytes, headroom):
            self._wake.set()

    def _work(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            if self._check_removed():
                self._stop.set()
                return
            try:
                self.stepping_since = time.monotonic()
                self.step()
                self.stepping_since = None
                self.error = None
            except Exception as error:  # Capture goes on, and the WAL keeps the backlog.
                self.error = f"tables cannot be built for now: {error!r} [table.failed]"
                self.builder.live.warn(self.error)
                self._stopping.wait(_USUAL_PAUSE_SECONDS)
                continue
            if not self._stopping.is_set():
                self._wake.wait(self._seconds_to_next_turn())

    def _check_removed(self) -> bool:
        with suppress(OSError):  # A disk that fails is another matter, and is reported as one.
            self._is_removed = self.folder.is_removed() or not self.wal.folder.is_dir()
        return self._is_removed

    def _seconds_to_next_turn(self) -> float:
        """How long until there is something to do."""
        if not (self.builder.inventory.is_complete or self.folder.has_pending):
            return _SHORTEST_PAUSE_SECONDS
        due_at = min((table.due_at for table in self.builder.tables), default=math.inf)
        for_incident = max(self.builder.feed.seconds_until_due(), _CATCH_UP_SECONDS)
        pause = min(due_at - time.monotonic(), for_incident, self._usual_wait())
        return max(pause, _SHORTEST_PAUSE_SECONDS)

    def _usual_wait(self) -> float:
        if self._is_recording or any(own.during for own in self.pipeline.options.triggers):
            return _EPISODE_PAUSE_SECONDS
        tables = list(self.builder.tables)
        if self.pipeline.options.triggers or any(table.error for table in tables):
            return _USUAL_PAUSE_SECONDS
        for_tables = min(len(tables) * _PAUSE_SECONDS_PER_TABLE, _MAX_TABLES_PAUSE_SECONDS)
        return max(for_tables, _USUAL_PAUSE_SECONDS)

    def flush(self, timeout: float = _FLUSH_SECONDS) -> list[str]:
        """Put all that has been received into finished files. Returns what stood in the way."""
        deadline = time.monotonic() + timeout
        if not self.queue.wait(timeout / 2):
            return ["the WAL is not keeping up [wal.stalled]"]
        if not self._building.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return ["the tables are still busy with their backlog"]
        try:
            return [*self.builder.flush(), *map(str, self.folder.stuck_problems())]
        except OSError as error:
            return [str(error)]
        except Exception as error:
            return [f"{error!r} [table.failed]"]
        finally:
            self._building.release()

    def snapshot(self) -> Path:
        """Keep what the WAL retains as a bag, and return its path."""
        self.queue.wait(_FLUSH_SECONDS)
        with self._building:
            return take_snapshot(self.wal, self.folder.root, self.folder.root / STAGING)

    def stop(self) -> int:
        """Commit what can be in the time that launch allows, and return the exit status."""
        self._stopping.set()
        now = self._now() if self._thread.is_alive() else None
        self.builder.follower.deadline.set(_BACKLOG_SECONDS)
        self._wake.set()

        # On its own thread, so that a stalled disk cannot keep the process from ending.
        outcomes: list[list[str]] = []
        closer = threading.Thread(
            target=lambda: outcomes.append(self._close(now)), name="thadam-stop", daemon=True
        )
        closer.start()
        closer.join(_STOP_SECONDS)
        why = self.builder.hung(_STOP_SECONDS) or ["the disk did not answer in time"]
        errors = outcomes[0] if outcomes else why
        if self._is_removed:
            log.error(
                "%s or its wal folder was removed during capture, and what was not yet in "
                "finished files may be lost; start again [disk.removed]",
                self.folder.root,
            )
            return 1
        if not errors:
            rows = sum(table.checkpoint.counts.written for table in self.builder.tables)
            log.info("stopped; %d rows have been written to %s", rows, self.folder.root)
            return 0
        for error in errors:
            log.error("%s; the rest is kept for the next start or `thadam recover`", error)
        if self.queue.queued_bytes:
            log.error("messages that had not reached the disk will not outlast a reboot")
        return 1

    def _close(self, now: int | None) -> list[str]:
        began = time.monotonic()
        self.housekeeping.stop()
        is_written = self.queue.close(_STOP_SECONDS / 2)
        self.wal.roll()
        if self._ring_queue and self._logs.ring:
            self._ring_queue.close(_CATCH_UP_SECONDS)
            self._logs.ring.roll()
        if self._ticker.is_alive():
            self._ticker.join(_CATCH_UP_SECONDS)
        if self._thread.is_alive():
            self._thread.join()
        if self._check_removed() and self.folder.is_removed():
            self.folder.close()
            return []
        errors = self.flush(_STOP_SECONDS)
        if not errors and self.builder.follower.slowest() < self.wal.end:
            errors.append("there was no time to finish the backlog")
        if not is_written:
            errors.append("the disk was too slow for the last messages [wal.stalled]")
        with self._building:
            self.builder.follower.deadline.set(began + _INCIDENT_SECONDS - time.monotonic())
            errors += self.builder.finish_incidents(now if is_written else None)
            self.builder.close(NodeRunState.FAILED if errors else NodeRunState.STOPPED)
            self.folder.close()
        return errors
