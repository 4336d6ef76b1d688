"""One live table, which may fail and come back without disturbing the others."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.engine.tables.writer import Chain, Output
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import SECOND
from thadam_ros.store.catalog import Checkpoint
from thadam_ros.system import disk

log = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY_BLOCKED, _LAST_RETRY_FAILED = 1.0, 5.0, 300.0


class LiveTable:
    """With no chain it stands at `checkpoint`, and the WAL keeps its backlog.

    A table that lacks room is *blocked*, and one with any other error has *failed*.
    """

    def __init__(
        self, plan: TablePlan, context: DatasetContext, output: Output, start: Checkpoint
    ) -> None:
        self.plan, self.context, self.output = plan, context, output
        self.checkpoint = start
        self.is_saved = False
        """Whether the catalog has `checkpoint`."""
        self.chain: Chain | None = None
        self.trouble: str | None = None
        self.is_blocked = False
        self._retry_at, self._pause = 0.0, _FIRST_RETRY
        self.restart_clock()

    def carry_on(self, plan: TablePlan, context: DatasetContext, output: Output) -> bool:
        """Go on under another pipeline, if that leaves this table as it is."""
        own = (
            self.plan.settings,
            self.plan.sink,
            self.context.node_id,
            self.output.folders[plan.name],
        )
        if own != (plan.settings, plan.sink, context.node_id, output.folders[plan.name]):
            return False
        self.output = output
        if self.chain:
            self.chain.relabel(output.config_hash)
        return True

    def restart_clock(self) -> None:
        self.due_at = time.monotonic() + self.plan.sink.config.rotation.max_age / SECOND

    def start(self, at_once: bool = False) -> None:
        """Build the chain if there is none and it is time to try."""
        if self.chain is None and (at_once or time.monotonic() >= self._retry_at):
            with self.guard():
                self.chain = Chain(self.plan, self.context, self.output, self.checkpoint)

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if self.chain:
            self.chain.discard()
        self.chain, self.is_blocked = None, disk.is_lack_of_room(error)
        expected = isinstance(error, (OSError, ThadamError))
        if not self.trouble:
            state = "waits for room" if self.is_blocked else "has failed [table.failed]"
            log.error(
                "%s %s, and will be tried again: %s",
                self.plan.name,
                state,
                error,
                exc_info=None if expected else error,
            )
        self.trouble = str(error) or type(error).__name__
        self._pause = min(
            self._pause, _LAST_RETRY_BLOCKED if self.is_blocked else _LAST_RETRY_FAILED
        )
        self._retry_at, self._pause = time.monotonic() + self._pause, 2 * self._pause

    def committed(self, checkpoint: Checkpoint) -> None:
        if self.trouble and self.chain:
            log.info("%s is being written again", self.plan.name)
            self.trouble, self.is_blocked, self._pause = None, False, _FIRST_RETRY
        self.checkpoint, self.is_saved = replace(checkpoint, segments=[]), True

    def skip(self, cursor: int, messages: int) -> None:
        """Give up on `messages` messages, the last at `cursor`."""
        if self.chain:
            self.chain.discard()
        counts = copy.deepcopy(self.checkpoint.counts)
        counts.matched, counts.skipped = counts.matched + messages, counts.skipped + messages
        self.checkpoint = replace(self.checkpoint, cursor=cursor, counts=counts)
        self.chain, self.is_saved = None, False
        if messages:
            log.warning(
                "%s could not be written, and lost %d messages [wal.skipped]",
                self.plan.name,
                messages,
            )
