"""Triggers and tags while capturing. They follow the WAL, and are committed with its cursor."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.topics import live_selection
from thadam_ros.incidents.cutting import NewIncident, remove_parts, stage_incident, write_part
from thadam_ros.incidents.live_log import LiveLog
from thadam_ros.incidents.triggers import Window
from thadam_ros.incidents.watch import Watch
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import MessageBatch, RecordingId
from thadam_ros.model.errors import Warnings
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.model.topics import matches_any
from thadam_ros.signals.facts import FactSearch
from thadam_ros.store.attachments import stage_tags
from thadam_ros.store.folder import Folder
from thadam_ros.system.disk import NoRoomError
from thadam_ros.system.process import Deadline, OutOfTimeError
from thadam_ros.tables.following import LATE_MESSAGES
from thadam_ros.timing.runs import count_before_reset, goes_back
from thadam_ros.wal.bag_folder import SPLIT_BYTES
from thadam_ros.wal.log import Holes, Wal
from thadam_ros.wal.logs import Logs, Reset, Ring
from thadam_ros.wal.reader import files_before
from thadam_ros.wal.received import is_event
from thadam_ros.wal.scan import WalFile

_LATE_FIRINGS = 3 * SECOND // 2
"""A silence is found only once a second, so its event comes up to this long after its time."""
_SPARE_PRE_ROLL = 5 * SECOND
_SUBSCRIBING = SECOND
_RETRY_SECONDS = 10.0
_CROWDED_SECONDS = 60.0
_CROWDED = (
    "an incident is losing messages, as the ring has no room for them; raise "
    "incidents.ring_max_disk, or make room on the disk [ring.full]"
)
_PARTS_IN_A_LOG = 4
"""An episode is written ahead each time that it takes up this share of a log."""


class WalFeed:
    """Feeds a `Watch`, cuts its incidents, and knows which files those may still need.

    An incident is complete only if this process has seen the whole of its window. `make_room` is
    called before so many bytes are written, if the disk seems to lack them.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        folder: Folder,
        logs: Logs,
        saved: Mapping[str, Any],
        search: FactSearch,
        make_room: Callable[[int], None],
    ) -> None:
        self.now: int = saved.get("now", 0)
        """The log time that the WAL has been followed to."""
        self.cut: list[NewIncident] = []
        """The incidents that wait for a commit."""
        self.has_new_parts = False
        """Whether some of an episode has been written ahead, and waits for a commit."""
        self.queued_since: Callable[[], int] = lambda: LATEST
        """Gives the first log time that has yet to reach the ring. It may be set."""
        self.error: str | None = None
        """Why an incident that is due could not be written."""
        self.warnings: Sequence[str] = ()
        """A line on each trigger and tag whose key matches nothing, and on a ring that is full."""
        self.search = search
        self._make_room = make_room
        self._folder = folder
        self._logs = logs
        self._wal = logs.wal
        self._warn = Warnings()
        self._retry_at = 0.0
        self._crowded_until = 0.0
        self._reset: Reset | None = None
        """That of the clock, while the ring still has what came before it."""
        self._ended_whole: list[Window] = []
        """Those that had ended by then, and of which the WAL lacked nothing."""
        self._restarted_after: int | None = self._wal.end
        self._unseen_until: int | None = self._wal.end
        """The last position from before this process, until that has been passed."""
        self._configure(pipeline, saved)

    def adopt(self, pipeline: Pipeline) -> None:
        """Go on under another pipeline. Incidents that are under way keep their windows."""
        wanted = self._wanted
        self._configure(pipeline, self.watch.save())
        if self._wanted != wanted:  # A topic may be new, and so lack its past.
            self._wal.holes.add(-LATEST, self.now + _SUBSCRIBING)

    def _configure(self, pipeline: Pipeline, state: Mapping[str, Any]) -> None:
        options = pipeline.options
        self.watch = Watch(pipeline, Definitions(), state, self.search.facts)
        self._selection = live_selection(pipeline)
        self._wanted = (list(pipeline.sources.values()), self._selection.stored)
        self._is_on_ros_time = pipeline.ros_source is not None
        self._pre_roll: int | None = None
        if options.triggers:
            self._pre_roll = max(trigger.reach for trigger in self.watch.triggers.values())

    def begin_at(self, log_time: int) -> None:
        """Learn when this process began to capture, if that is known before its first message."""
        self._wal.holes.add(-LATEST, log_time)
        self._unseen_until = None

    def feed(self, batch: MessageBatch) -> None:
        """Take in the WAL's next messages."""
        self.search.feed(batch)
        while len(batch):
            # MQTT's log times are on the wall clock even when those of ROS are not.
            timed = batch.on(lambda c: not (c.origin if self._is_on_ros_time else is_event(c)))
            count = count_before_reset(timed.log_time, self.now)
            has_reset = count < len(timed)
            last = int(timed.position[count]) - 1 if has_reset else int(batch.position[-1])
            if len(timed):
                self._note_restart(int(timed.log_time[0]), int(timed.position[0]) - 1)
            self.watch.feed(batch.keep(batch.position <= last))
            if count:
                self._note_beginning(timed.take(slice(count)))
                self._set_clock(int(timed.log_time[:count].max(initial=self.now)), last)
            if has_reset:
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
            self.watch.restart(self.now, now)

    def advance(self, now: int, cursor: int) -> None:
        """Learn that the clock showed `now` when the WAL ended at `cursor`."""
        self._note_restart(now, cursor)
        self._set_clock(now, cursor)

    def _set_clock(self, now: int, cursor: int) -> None:
        if goes_back(self.now, now):
            self.watch.set_clock_back(cursor, self.now, now)
            self._ended_whole = [
                window
                for window in self._pending
                if self._reset is None
                and window.end <= self.now
                and self._has_seen(window.rest, self._wal.holes)
            ]
            self._wal.holes.clear()
            self._wal.holes.add(-LATEST, now - 1)
            self._reset = Reset(self.now, now)
            self.now = now
        self.now = max(self.now, now)
        self.watch.advance(self._ago(LATE_MESSAGES))
        self._keep_in_ring()

    def _keep_in_ring(self) -> None:
        if ring := self._logs.ring:
            ring.wanted = [(window.rest.start, window.end) for window in self._pending]

    def _ago(self, duration: int) -> int:
        return self.watch.leaps.after(self.now, -duration)

    @property
    def _pending(self) -> list[Window]:
        return self.watch.windows.pending

    def seconds_until_due(self) -> float:
        """How long, if the clock runs on, until an incident can be cut."""
        due = min((window.final_at for window in self._pending), default=LATEST) + _LATE_FIRINGS
        return max((due - self.now) / SECOND, self._retry_at - time.monotonic())

    def cut_due(self, recording: RecordingId, deadline: Deadline, everything: bool = False) -> None:
        """Stage the incidents that can grow no more, or with `everything` all that have fired.

        Episodes that are growing too long for the logs are written ahead.
        """
        self.warnings = [*self.watch.mismatches(), *self._crowding()]
        if everything:
            self.watch.advance(self.now)
            self.watch.cut_off_episodes(self.now)
        settled = min(self._ago(_LATE_FIRINGS), self.queued_since())
        due = [window for window in self._pending if everything or window.final_at < settled]
        for window in (own for own in due if own.is_open):  # It is at its max_length.
            window.cut_off(window.end)
        self.watch.label(due)
        self.watch.tag_history.forget(min([settled, *(window.end for window in self._pending)]))
        if not everything and time.monotonic() < self._retry_at:
            return
        try:
            for window in due:
                self.has_new_parts |= bool(window.parts)
                logs = self._logs_for(window, deadline)
                self.cut.append(
                    stage_incident(self._folder, recording, window, self._selection, logs)
                )
                self._pending.remove(window)
            for window in (own for own in self._pending if self._is_long(own, settled)):
                logs = self._logs_for(window, deadline)
                write_part(self._folder.root, window, settled - 1, self._selection, logs)
                self.has_new_parts = True
            self.error = None
        except (OSError, NoRoomError, OutOfTimeError) as error:
            self.error = f"an incident cannot be written yet: {error} [incident.failed]"
            self._warn(self.error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _is_long(self, window: Window, settled: int) -> bool:
        """Whether it is an episode that has settled messages, and takes up much of a log."""
        if not (window.is_episode and window.rest.start < settled <= window.end):
            return False
        return any(
            _bytes_of(window, own) >= min(SPLIT_BYTES, own.options.max_disk // _PARTS_IN_A_LOG)
            for own in self._logs
        )

    def _logs_for(self, window: Window, deadline: Deadline) -> list[LiveLog]:
        """The logs to write the rest of a window from. Raises NoRoomError if it would not fit."""
        size = sum(_bytes_of(window, own) for own in self._logs)
        if not self._wal.room.has(size):
            self._make_room(size)
        if not self._wal.room.has(size):
            raise NoRoomError("the disk is at its min_free_disk")
        return [self._wal_for(window, deadline), *self._ring_for(window, deadline)]

    def _has_seen(self, window: Window, holes: Holes) -> bool:
        """Until this process has met a message of its own, it cannot vouch for any time."""
        return self._unseen_until is None and not holes.overlap(window.start, window.end)

    def _wal_for(self, window: Window, deadline: Deadline) -> LiveLog:
        def has_all(part: Window) -> bool:
            if window.last_position != LATEST:
                return window in self._ended_whole
            return part.end <= self.now and self._has_seen(part, self._wal.holes)

        return LiveLog(self._wal, self._wal.files, self.now, has_all, deadline)

    def _ring_for(self, window: Window, deadline: Deadline) -> Iterator[LiveLog]:
        if not (ring := self._logs.ring):
            return
        queued = self.queued_since()
        is_earlier = window.last_position != LATEST if self._reset else None
        files, holes = ring.run_of(window.rest.start, window.end, is_earlier)

        def has_all(part: Window) -> bool:
            is_written = not part.start <= queued <= part.end
            return not _uses(ring, part) or bool(
                is_written and holes and self._has_seen(part, holes)
            )

        yield LiveLog(ring, files, self.now, has_all, deadline)

    def _crowding(self) -> list[str]:
        """A line, for a while after the ring has given up messages that an incident wanted."""
        ring = self._logs.ring
        rests = (window.rest for window in self._pending)
        if ring and any(_uses(ring, w) and ring.crowded_out.overlap(w.start, w.end) for w in rests):
            self._crowded_until = time.monotonic() + _CROWDED_SECONDS
            self._warn(_CROWDED)
        return [_CROWDED] if time.monotonic() < self._crowded_until else []

    def note_commit(self) -> None:
        """Learn that the catalog has all that it has written."""
        self.has_new_parts = False
        self._keep_in_ring()
        if self.cut:
            remove_parts(self._folder.root, self._pending)

    def expendable(self, files: Sequence[WalFile]) -> Sequence[WalFile]:
        """The first of a log's files, which no incident can need."""
        if self.has_new_parts or self._folder.pending_attachments():
            return ()
        starts = [window.rest.start for window in self._pending]
        if self._pre_roll is not None:
            starts.append(self._ago(self._pre_roll + _SPARE_PRE_ROLL))
        return files_before(files, min(starts)) if starts else files

    def trim_ring(self) -> None:
        """Remove what no incident can need any more."""
        ring = self._logs.ring
        if not ring or self._folder.pending_attachments():
            return
        if self._reset and all(window.last_position == LATEST for window in self._pending):
            ring.remove_earlier_run(self._reset)
            self._reset = None
        for file in () if self._reset else self.expendable(ring.closed_files()):
            ring.remove(file)

    def save(self, recording: RecordingId) -> dict[str, Any]:
        """Its state for the next commit, which also gets the new rows of tags."""
        with suppress(OSError):  # They stay in the state until there is room.
            if self.watch.tag_changes:
                stage_tags(self._folder, recording, self.watch.tag_changes)
                self.watch.tag_changes = []
        return {**self.watch.save(), "now": self.now, **self.search.save()}


def _uses(ring: Ring, window: Window) -> bool:
    """Whether a window has topics that are in the ring."""
    return any(matches_any(window.topics or (), topic) for topic in list(ring.topics))


def _bytes_of(window: Window, wal: Wal) -> int:
    """The size of a log's files that may have what is not written of a window."""
    start = window.rest.start
    return sum(file.size for file in wal.files if file.may_overlap(start, window.end))
