"""The `wal` section of the pipeline file."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, field_validator

from thadam_ros.model.options import (
    MIB,
    Duration,
    OnFull,
    Options,
    PositiveDuration,
    PositiveSize,
    parse_duration,
)
from thadam_ros.model.times import SECOND


class FsyncInterval(Options):
    """How often the WAL is synced to the disk."""

    interval: PositiveDuration = Field(SECOND // 2, description="How often the WAL is synced.")


class WalOptions(Options):
    """How large the WAL may grow, how often it is synced, and how long its files are kept.

    The node makes room when the WAL reaches three quarters of its `max_disk`, or when the disk
    nears `min_free_disk`. For the oldest WAL file, it tries these in order:

    - The tables that still need the file commit early, even below `min_free_disk`.
    - The file is removed, even if `retain_for` has not passed.
    - A table that has failed is moved past the file, and those messages are counted as `skipped`.
    - If a table is only waiting for room, `on_full` decides. `drop_oldest` moves it past the file.

    Syncing, `retain_for` and the finishing of files go by a steady clock, so a paused simulator or
    a wall clock that leaps does not disturb them. `retain_for` starts again at each restart. After
    a failed sync, a file is written again and checked before it is trusted.
    """

    max_disk: PositiveSize = Field(2048 * MIB, description="The most room that the WAL may take.")
    segment_bytes: PositiveSize = Field(
        16 * MIB, description="The size of each WAL file, up to an eighth of `max_disk`."
    )
    fsync: FsyncInterval | Literal["always", "never"] = Field(
        FsyncInterval(),
        description="When the WAL is forced to the disk, which decides what a power cut costs. "
        "A commit always syncs it.",
    )
    retain_for: Duration | None = Field(
        None,
        description="Keep WAL files this long after they are in Parquet, for snapshots and "
        "`thadam replay`.",
    )
    on_full: OnFull = Field(
        "block", description="Whether a full WAL drops new messages, or gives up its oldest."
    )

    @field_validator("fsync", mode="before")
    @classmethod
    def _check_policy(cls, value: Any) -> Any:
        """Give one message for a wrong policy, where pydantic would give one for each form."""
        if isinstance(value, dict) and set(value) <= {"interval"}:
            if parse_duration(value.get("interval", "1s")):
                return value
        elif value in ("always", "never"):
            return value
        raise ValueError("this is not an fsync policy; write always, never or { interval: 500ms }")
