"""Cutting incidents from the WAL and the ring."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np

from thadam_ros.capture.backlog import BATCH_BYTES
from thadam_ros.config.topics import TopicSelection
from thadam_ros.incidents.cutting import stage_incident
from thadam_ros.incidents.deadline import Deadline, OutOfTimeError
from thadam_ros.incidents.triggers import Window
from thadam_ros.model.batch import START, Message, MessageBatch, RecordingId
from thadam_ros.model.times import CLOCK_JUMP
from thadam_ros.model.topics import matches_any
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.incidents import Incident
from thadam_ros.wal.events import is_event
from thadam_ros.wal.latched import LatchedMessages
from thadam_ros.wal.log import Wal
from thadam_ros.wal.reader import WalFile, WalReader
from thadam_ros.wal.received import Route
from thadam_ros.wal.ring import Ring

log = logging.getLogger(__name__)


class LiveCut:
    """One incident, as the logs have it now. `now` is the log time that they have reached.

    Unless `is_witness`, this process cannot say that they have all of the window.
    """

    def __init__(
        self,
        window: Window,
        now: int,
        is_witness: bool,
        selection: TopicSelection,
        deadline: Deadline,
    ) -> None:
        self._window = window
        self._now = now
        self._selection = selection
        self._deadline = deadline
        self._may_be_complete = is_witness and window.end <= now

    def stage(
        self, folder: DataFolder, recording: RecordingId, wal: Wal, ring: Ring | None
    ) -> tuple[str, Incident]:
        """Write its bag, and return its path and its facts. Raises OutOfTimeError."""
        window = self._window
        logs = {Route.WAL: wal} | ({Route.RING: ring} if ring else {})
        files = {route: own.files for route, own in logs.items()}
        latched = [
            m for route, own in logs.items() for m in self._latched(own, files[route], route)
        ]
        streams = [self._messages(own, route) for route, own in files.items()]

        def is_complete() -> bool:
            span = (window.start, window.end)
            uses_ring = ring and any(matches_any(window.topics or (), t) for t in list(ring.topics))
            has_holes = wal.holes.overlap(*span) or (
                ring and uses_ring and ring.holes.overlap(*span)
            )
            return self._may_be_complete and not has_holes

        merged = heapq.merge(*streams, key=attrgetter("log_time"))
        first = LatchedMessages(latched).messages()
        return stage_incident(folder, recording, window, first, merged, is_complete)

    def _latched(self, source: Wal, files: Sequence[WalFile], route: Route) -> list[Message]:
        """The last latched messages from before the window."""
        window = self._window
        removed = source.latched.messages()
        if window.after_position == START:  # Or else their times may be those of an earlier run.
            removed = [m for m in removed if not window.start <= m.log_time <= self._now]
        latched = LatchedMessages(removed)
        for batch in self._batches([file for file in files if file.may_be_latched], counts=False):
            is_earlier = batch.log_time < window.start
            if route is Route.WAL:
                is_earlier &= batch.position <= window.last_position
                is_earlier |= batch.position <= window.after_position
            latched.add(batch.keep(is_earlier))
        is_wanted = self._selection.is_in_incident
        return [m for m in latched.messages() if is_wanted(window.topics, m.channel, route)]

    def _messages(self, files: Sequence[WalFile], route: Route) -> Iterator[Message]:
        window = self._window
        is_wanted = self._selection.is_in_incident
        chosen = [file for file in files if file.may_overlap(window.start, window.end)]
        reached = 0
        for batch in self._batches(chosen, counts=True):
            if route is Route.WAL:
                positions = batch.position
                is_on_clock = (positions > window.after_position) & (
                    positions <= window.last_position
                )
            else:
                # The ring has positions of its own, so the jump itself must be found in it.
                peaks = np.maximum(np.maximum.accumulate(batch.log_time), reached)
                is_on_clock = np.logical_and.accumulate(peaks - batch.log_time <= CLOCK_JUMP)
                reached = int(peaks[-1])
            own = batch.keep(is_on_clock).between(window.start, window.end)
            yield from own.on(
                lambda c: not is_event(c) and is_wanted(window.topics, c, route)
            ).messages()
            if route is Route.RING and not is_on_clock[-1]:
                return

    def _batches(self, files: Sequence[WalFile], counts: bool) -> Iterator[MessageBatch]:
        """`counts` says whether what cannot be read of these files makes it incomplete."""

        def report(path: Path, what: str) -> None:
            if counts:
                self._may_be_complete = False
                log.warning("an incident lacks part of %s: %s", path, what)

        for batch in WalReader(report).batches(files, START, BATCH_BYTES):
            if self._deadline.has_passed:
                raise OutOfTimeError("there is no time left")
            yield batch
