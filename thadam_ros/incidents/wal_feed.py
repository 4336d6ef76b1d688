"""Triggers and tags while capturing. They follow the WAL, and are committed with its cursor."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from thadam_ros.capture.backlog import Backlog
from thadam_ros.capture.latched_rows import LatchedRows
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.topics import live_selection
from thadam_ros.incidents.deadline import Deadline, OutOfTimeError
from thadam_ros.incidents.old_cut import LiveCut
from thadam_ros.incidents.triggers import Window
from thadam_ros.incidents.watch import Watch
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import TopicCounts
from thadam_ros.model.times import CLOCK_JUMP, LATEST, SECOND
from thadam_ros.model.warnings import Warnings
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.incidents import Incident
from thadam_ros.store.records import LiveProgress
from thadam_ros.store.tags import stage_tags
from thadam_ros.system.disk import NoRoomError
from thadam_ros.wal.events import is_event
from thadam_ros.wal.reader import WalFile, files_before
from thadam_ros.wal.ring import RING, Ring

log = logging.getLogger(__name__)

_LATE_MESSAGES = SECOND // 4
"""Topics are drained in turns, so one's message may follow another's that is this much newer."""
_LATE_FIRINGS = 3 * SECOND // 2
"""A silence is found only once a second, so its event comes up to this long after its time."""
_SPARE_PRE_ROLL = 5 * SECOND
_SUBSCRIBING = SECOND
_BRIEF_ABSENCE = 2 * SECOND
"""A `hold` runs on through a restart that is no longer than this."""
_RETRY_SECONDS = 10.0


class LiveWatcher:
    """Feeds a `Watch`, cuts its incidents, and knows which files those may still need.

    An incident is complete only if this process has seen the whole of its window.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        folder: DataFolder,
        backlog: Backlog,
        saved: LiveProgress,
        topics: TopicCounts,
    ) -> None:
        state = json.loads(saved.watch)
        self.now: int = state.get("now", 0)
        """The log time that the WAL has been followed to."""
        self.ring: Ring | None = None
        self.cut: list[tuple[str, Incident]] = []
        """The incidents that wait for a commit, by their paths."""
        self.error: str | None = None
        """Why an incident that is due could not be written."""
        self.mismatches: Sequence[str] = ()
        """A line on each trigger and tag whose key matches nothing."""
        self.make_room: Callable[[int], None] = lambda size: None
        """It is called before this many bytes are written, if the disk seems to lack them."""
        self._folder = folder
        self._wal = backlog.wal
        self._recording = backlog.recording
        self._topics = topics
        self._warn = Warnings()
        self._retry_at = 0.0
        self._has_jumped = False
        self._restarted_after: int | None = self._wal.end
        self._unseen_until: int | None = self._wal.end
        """The last position from before this process, until that has been passed."""
        self.latched = LatchedRows(folder, self._recording.epoch, state)
        self._configure(pipeline, state)

    def adopt(self, pipeline: Pipeline) -> None:
        """Go on under another pipeline. Incidents that are under way keep their windows."""
        wanted = self._wanted
        self._configure(pipeline, self.watch.save())
        if self._wanted != wanted:  # A topic may be new, and so lack its past.
            self._wal.holes.add(-LATEST, self.now + _SUBSCRIBING)

    def _configure(self, pipeline: Pipeline, state: dict[str, object]) -> None:
        options = pipeline.options
        self.watch = Watch(pipeline, Definitions(), state)
        self._selection = live_selection(pipeline)
        self._wanted = (list(pipeline.sources.values()), self._selection.stored)
        self._is_on_ros_time = pipeline.ros_source is not None
        self._pre_roll: int | None = None
        if options.triggers:
            self._pre_roll = max(trigger.before for trigger in self.watch.triggers.values())
        budget = options.incidents.ring_max_disk
        if self.ring:
            self.ring.configure(budget, self._wal)
        elif any(t.topics for t in options.triggers) or (self._folder.root / RING).exists():
            self.ring = Ring(self._folder.root, budget, self._wal, self._topics)

    def begin_at(self, log_time: int) -> None:
        """Learn when this process began to capture, if that is known before its first message."""
        self._wal.holes.add(-LATEST, log_time)
        self._unseen_until = None

    def feed(self, batch: MessageBatch) -> None:
        """Take in the WAL's next messages."""
        self.latched.add(batch)
        while len(batch):
            # MQTT's log times are on the wall clock even when those of ROS are not.
            timed = batch.on(lambda c: not (c.origin if self._is_on_ros_time else is_event(c)))
            peaks = np.maximum(np.maximum.accumulate(timed.log_time), self.now)
            jumps = np.flatnonzero(peaks - timed.log_time > CLOCK_JUMP)
            count = int(jumps[0]) if len(jumps) else len(timed)
            last = int(timed.position[count]) - 1 if len(jumps) else int(batch.position[-1])
            if len(timed):
                self._note_restart(int(timed.log_time[0]), int(timed.position[0]) - 1)
            self.watch.feed(batch.keep(batch.position <= last))
            if count:
                self._note_beginning(timed.take(slice(count)))
                self._set_clock(int(peaks[count - 1]), last)
            if len(jumps):
                self._set_clock(int(timed.log_time[count]), last)
            batch = batch.after(last)
        for problem in self.watch.problems.values():
            self._warn(problem)

    def _note_beginning(self, batch: MessageBatch) -> None:
        if self._unseen_until is not None and len(own := batch.after(self._unseen_until)):
            self.begin_at(int(own.log_time[0]) - 1)

    def _note_restart(self, now: int, cursor: int) -> None:
        if self._restarted_after is not None and cursor >= self._restarted_after:
            self._restarted_after = None
            if now - self.now > _BRIEF_ABSENCE:
                self.watch.advance(self.now)
                self.watch.cancel_holds()

    def advance(self, now: int, cursor: int) -> None:
        """Learn that the clock showed `now` when the WAL ended at `cursor`."""
        self._note_restart(now, cursor)
        self._set_clock(now, cursor)

    def _set_clock(self, now: int, cursor: int) -> None:
        if now < self.now - CLOCK_JUMP:
            self.watch.set_clock_back(cursor, self.now, now)
            self._wal.holes.clear()
            self._wal.holes.add(-LATEST, now - 1)
            self._has_jumped = True
            self.now = now
        self.now = max(self.now, now)
        self.watch.advance(self._ago(_LATE_MESSAGES))
        if self.ring:
            self.ring.wanted = [(window.start, window.end) for window in self._pending]

    def _ago(self, duration: int) -> int:
        return self.watch.leaps.after(self.now, -duration)

    @property
    def _pending(self) -> list[Window]:
        return self.watch.windows.pending

    def seconds_until_due(self) -> float:
        """How long, if the clock runs on, until an incident can be cut."""
        due = min((window.final_at for window in self._pending), default=LATEST) + _LATE_FIRINGS
        return max((due - self.now) / SECOND, self._retry_at - time.monotonic())

    def cut_due(self, deadline: Deadline, everything: bool = False) -> None:
        """Stage the incidents that can grow no more, or with `everything` all that have fired."""
        self.mismatches = self.watch.mismatches()
        if everything:
            self.watch.advance(self.now)
        elif time.monotonic() < self._retry_at:
            return
        try:
            for window in list(self._pending):
                if everything or window.final_at < self._ago(_LATE_FIRINGS):
                    self._cut(window, deadline)
            self.error = None
        except (OSError, NoRoomError, OutOfTimeError) as error:
            self.error = f"an incident cannot be written yet: {error} [incident.failed]"
            self._warn(self.error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _cut(self, window: Window, deadline: Deadline) -> None:
        files = [*self._wal.files, *(self.ring.files if self.ring else ())]
        size = sum(file.size for file in files if file.may_overlap(window.start, window.end))
        if not self._wal.room.has(size):
            self.make_room(size)
        if not self._wal.room.has(size):
            raise NoRoomError("the disk is at its min_free_disk")
        # Until this process has met a message of its own, it cannot vouch for any time.
        is_witness = self._unseen_until is None and window.last_position == LATEST
        cut = LiveCut(window, self.now, is_witness, self._selection, deadline)
        self.cut.append(cut.stage(self._folder, self._recording.id, self._wal, self.ring))
        self._pending.remove(window)

    def expendable(self, files: Sequence[WalFile]) -> Sequence[WalFile]:
        """The first of a log's files, which no incident can need."""
        if self._folder.pending.attachments:
            return ()
        starts = [window.start for window in self._pending]
        if self._pre_roll is not None:
            starts.append(self._ago(self._pre_roll + _SPARE_PRE_ROLL))
        return files_before(files, min(starts)) if starts else files

    def trim_ring(self) -> None:
        """Remove what no incident can need any more."""
        if not self.ring or self._folder.pending.attachments:
            return
        if self._has_jumped and all(w.last_position == LATEST for w in self._pending):
            self.ring.clear()
            self.ring.holes.clear()
            self.ring.holes.add(-LATEST, self.now + _SPARE_PRE_ROLL)
            self._has_jumped = False
        for file in self.expendable(self.ring.closed_files()):
            self.ring.remove(file)

    def save(self) -> str:
        """Its state for the next commit, which also gets the new rows of tags."""
        with suppress(OSError):  # They stay in the state until there is room.
            if self.watch.tag_changes:
                stage_tags(self._folder, self._recording.id, self.watch.tag_changes)
                self.watch.tag_changes = []
        return json.dumps({**self.watch.save(), **self.latched.save(), "now": self.now})
