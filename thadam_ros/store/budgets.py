"""The sinks' disk budgets."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from thadam_ros.model.options import format_size
from thadam_ros.store.catalog import Checkpoint
from thadam_ros.store.options import SinkOptions
from thadam_ros.system.disk import Budget, NoRoomError

log = logging.getLogger(__name__)


class SinkBudgets:
    """For one commit: each folder is counted once, as users may have emptied it since the last."""

    def __init__(self, root: Path, sinks: Sequence[SinkOptions]) -> None:
        self._sinks = {sink.id: sink.config for sink in sinks}
        self._budgets = {
            s.id: Budget(root / s.id, s.config.max_disk) for s in sinks if s.config.max_disk
        }
        self._claimed = dict.fromkeys(self._budgets, 0)

    def claim(self, checkpoint: Checkpoint) -> None:
        """Find room for a checkpoint's files, or raise NoRoomError."""
        sink = checkpoint.key.sink
        size = sum(s.size for s in checkpoint.segments if s.final.startswith(f"{sink}/"))
        if not size or (budget := self._budgets.get(sink)) is None:
            return
        needed = self._claimed[sink] + size
        if needed > budget.room and self._sinks[sink].on_full == "drop_oldest":
            log.info(
                "%s is full: its %d oldest files were deleted",
                sink,
                len(budget.drop_oldest(needed)),
            )
        elif needed > budget.room:
            raise NoRoomError(
                f"the sink {sink} is at its max_disk of {format_size(budget.limit)}; "
                "move finished files away, or raise it [sink.full]"
            )
        self._claimed[sink] = needed
