"""The node's WAL or its ring as a log that windows are cut from."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence

from thadam_ros.bags.latched import LatchedMessages
from thadam_ros.bags.split import Wanted
from thadam_ros.incidents.triggers import Window
from thadam_ros.model.batch import START, Channel, Message, MessageBatch
from thadam_ros.model.errors import Problem
from thadam_ros.system.process import Deadline, OutOfTimeError
from thadam_ros.timing.runs import count_before_reset
from thadam_ros.wal.log import Wal
from thadam_ros.wal.logs import Ring
from thadam_ros.wal.reader import LIVE_BATCH_BYTES, WalReader
from thadam_ros.wal.received import Route
from thadam_ros.wal.scan import WalFile

log = logging.getLogger(__name__)


class LiveLog:
    """Some of its files, at the log time `now`. Reading them raises OutOfTimeError.

    `was_given_all` says whether they were given all of a window, which they may since have lost.
    """

    def __init__(
        self,
        wal: Wal,
        files: Sequence[WalFile],
        now: int,
        was_given_all: Callable[[Window], bool],
        deadline: Deadline,
    ) -> None:
        self._wal = wal
        self._is_ring = isinstance(wal, Ring)
        self._files = files
        self._now = now
        self._was_given_all = was_given_all
        self._deadline = deadline
        self._problems: list[Problem] = []

    def route(self, channel: Channel) -> Route:
        return Route.RING if self._is_ring else Route.WAL

    def latched(self, window: Window) -> list[Message]:
        removed = self._wal.latched.messages()
        if window.after_position == START:  # Or else their times may be those of an earlier run.
            removed = [m for m in removed if not window.start <= m.log_time <= self._now]
        latched = LatchedMessages(removed)
        for batch in self._read([file for file in self._files if file.may_be_latched]):
            is_earlier = batch.log_time < window.start if self._is_ring else window.follows(batch)
            latched.add(batch.keep(is_earlier))
        return latched.messages()

    def batches(self, window: Window, wanted: Wanted) -> Iterator[MessageBatch]:
        reached = 0
        files = [file for file in self._files if file.may_overlap(window.start, window.end)]
        for batch in self._read(files):
            if not self._is_ring:
                yield batch.keep(window.is_on_its_clock(batch))
                continue
            # The ring has positions of its own, and forgets its runs when the node is restarted.
            count = count_before_reset(batch.log_time, reached)
            yield batch.take(slice(count))
            if count < len(batch):
                return
            reached = int(batch.log_time.max(initial=reached))

    def has_all(self, window: Window) -> bool:
        span = (window.start, window.end)
        damage = [own for own in dict.fromkeys(self._problems) if own.may_overlap(*span)]
        for problem in damage:
            log.warning("an incident lacks part of %s", problem)
        return self._was_given_all(window) and not damage

    def _read(self, files: Sequence[WalFile]) -> Iterator[MessageBatch]:
        for batch in WalReader(self._problems.append).batches(files, START, LIVE_BATCH_BYTES):
            if self._deadline.has_passed:
                raise OutOfTimeError("there is no time left")
            yield batch
