"""What keeps a folder bounded while the node runs: expiry, compaction and upload."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.housekeeping import expiry
from thadam_ros.housekeeping.compaction import Compactor, StoppedError
from thadam_ros.model.errors import ThadamError, UsageError, Warnings
from thadam_ros.model.times import SECOND
from thadam_ros.store.inventory import Backlog, Inventory
from thadam_ros.system import disk
from thadam_ros.system.disk import Room
from thadam_ros.system.process import Rest
from thadam_ros.upload.uploader import Uploader

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 30.0
_RESTS_PER_TURN = 50
"""A search that finds nothing to do is followed by a rest this many times as long."""
_SPARE_BYTES = 128 * 2**20
"""Uploaded files are deleted this far ahead of `min_free_disk`, so that nothing else gives way."""
_JOIN_SECONDS = 0.5
_ROTATIONS_REMEMBERED = 3
"""A full sink deletes at each rotation, so after this many without, it is full no more."""
_LEAST_REMEMBERED_SECONDS = 30.0


def upload_targets(pipeline: Pipeline) -> dict[str, list[str]]:
    """The URLs that each area is sent to."""
    targets: dict[str, list[str]] = {}
    for upload in pipeline.uploads.values():
        for area in upload.areas([sink.id for sink in pipeline.sinks]):
            targets.setdefault(area, []).append(upload.target)
    return targets


def housekeeping_settings(pipeline: Pipeline) -> object:
    """All of a pipeline that housekeeping depends on."""
    options = pipeline.options
    return options.sinks, options.incidents, options.pipeline.min_free_disk


@dataclass
class Task:
    """Work that a thread repeats, and how it is going. `turn` says whether it found any to do."""

    name: str
    turn: Callable[[], bool]
    error: str | None = None
    failing_since: float = math.inf
    """On the steady clock."""
    needs_user: bool = False
    """Whether waiting will not cure its error."""
    thread: threading.Thread | None = field(default=None, repr=False)


class HousekeepingStatus(NamedTuple):
    """Housekeeping at one moment. The uploads are known by their sinks' ids."""

    tasks: Sequence[Task]
    backlogs: Mapping[str, Backlog]
    unsendable: Mapping[str, Sequence[str]]
    """A line on each file that cannot be sent."""
    deleted_unsent: int
    is_losing_unsent: bool
    """Whether something was deleted unsent lately, and the upload has not caught up since."""


class Housekeeping:
    """Uploads and compacts on threads of its own, once started. The caller calls `expire`."""

    def __init__(self, inventory: Inventory, pipeline: Pipeline, room: Room) -> None:
        self._inventory = inventory
        self._room = room
        self._pipeline = pipeline
        self._stop = threading.Event()
        self._warn = Warnings()
        self.rest = Rest(_RESTS_PER_TURN)
        """What a thread that calls `expire` again and again should wait for."""
        sinks = [sink.id for sink in pipeline.sinks]
        self.uploaders = {
            id: Uploader(inventory, upload, upload.areas(sinks), self._stop)
            for id, upload in pipeline.uploads.items()
        }
        self._backlogs = dict.fromkeys(self.uploaders, Backlog())
        with inventory.folder.lock:
            self._deleted_unsent = inventory.outbox.deleted_unsent()
        self._is_losing_unsent = False
        self._lost_at = -math.inf
        self.tasks = {id: Task(f"the upload {id}", own.step) for id, own in self.uploaders.items()}
        if any(sink.config.compact_after is not None for sink in pipeline.sinks):
            self.tasks[""] = Task("compaction", self._compact)

    def status(self) -> HousekeepingStatus:
        """A snapshot, which any thread may take."""
        tasks = [replace(task) for task in self.tasks.values()]
        unsendable = {id: list(own.problems.copy().values()) for id, own in self.uploaders.items()}
        losses = (self._deleted_unsent, self._is_losing_unsent)
        return HousekeepingStatus(tasks, self._backlogs, unsendable, *losses)

    def start(self) -> None:
        """Work in the background from now on."""
        for task in self.tasks.values():
            task.thread = threading.Thread(
                target=self._repeat, args=(task,), name="thadam-housekeeping", daemon=True
            )
            task.thread.start()

    @property
    def is_stopped(self) -> bool:
        """Whether it has been told to stop."""
        return self._stop.is_set()

    def stop(self) -> None:
        """Give up what is in hand. Once the folder's lock is next free, it is not used again."""
        self._stop.set()
        for uploader in self.uploaders.values():
            uploader.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        for task in self.tasks.values():
            if task.thread:
                task.thread.join(max(deadline - time.monotonic(), 0))

    def _repeat(self, task: Task) -> None:
        pause = 0.0
        backoff = _IDLE_SECONDS
        while not self._stop.wait(pause):
            try:
                pause = 0 if task.turn() else _IDLE_SECONDS
            except StoppedError:
                return
            except Exception as error:
                self._note_failure(task, error)
                pause = backoff
                backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
                continue
            if task.error:
                log.info("%s works again", task.name)
            task.error = None
            task.failing_since = math.inf
            backoff = _IDLE_SECONDS

    def _note_failure(self, task: Task, error: Exception) -> None:
        why = str(error) if isinstance(error, (ThadamError, OSError)) else repr(error)
        message = f"{task.name} has failed, and will be tried again: {why}"
        if task.error is None and not self._stop.is_set():
            log.warning("%s", message)
        task.failing_since = min(task.failing_since, time.monotonic())
        task.needs_user = isinstance(error, UsageError)
        task.error = message

    def _compact(self) -> bool:
        inventory = self._inventory
        with inventory.folder.lock:
            if self._stop.is_set() or not inventory.folder.catalog.lists_all_files():
                return False
            due = [
                (day, sink.config)
                for sink in self._pipeline.sinks
                if sink.config.compact_after is not None
                for day in inventory.loose_days(sink.id, sink.config.compact_after)
            ]
        if due:
            with Compactor(inventory, self._room, self._stop) as compactor:
                for day, options in due:
                    compactor.compact(day, options)
            for problem in compactor.done.problems:
                self._warn(problem)
        return False

    def expire(self) -> None:
        """Delete what is due, and measure what waits for upload. Hold the folder's lock."""
        try:
            with self.rest.after():
                has_deleted = self._delete_due()
                self._measure_backlogs()
        except (OSError, ThadamError) as error:
            self._warn(f"old files cannot be deleted for now: {error}")
            return
        if has_deleted:
            self.rest.end()

    def _measure_backlogs(self) -> None:
        if self.uploaders:
            self._backlogs = {id: uploader.backlog() for id, uploader in self.uploaders.items()}
            deleted = self._inventory.outbox.deleted_unsent()
            if deleted > self._deleted_unsent:
                self._lost_at = time.monotonic()
            elif not any(backlog.files for backlog in self._backlogs.values()):
                self._lost_at = -math.inf
            self._deleted_unsent = deleted
            ages = [sink.config.rotation.max_age / SECOND for sink in self._pipeline.sinks]
            lately = max(_ROTATIONS_REMEMBERED * max(ages, default=0), _LEAST_REMEMBERED_SECONDS)
            self._is_losing_unsent = time.monotonic() - self._lost_at < lately

    def _delete_due(self) -> bool:
        inventory = self._inventory
        options = self._pipeline.options
        deleted = 0
        for uploader in self.uploaders.values():
            uploader.prepare()
        for sink in self._pipeline.sinks:
            if sink.config.keep_for:
                deleted += expiry.expire_old(inventory, sink.id, sink.config.keep_for)
            uploads = [u for u in self._pipeline.uploads.values() if u.source in (None, sink.id)]
            ages = [upload.keep_sent_for for upload in uploads]
            if ages and None not in ages:
                deleted += expiry.expire_sent(inventory, sink.id, max(age or 0 for age in ages))
        expiry.limit_incidents(inventory, options.incidents.max_disk)
        if self.uploaders:
            short = (
                options.pipeline.min_free_disk
                + _SPARE_BYTES
                - disk.free_bytes(inventory.folder.root)
            )
            if short > 0:
                expiry.free_room(inventory, [sink.id for sink in self._pipeline.sinks], short)
        return deleted > 0
