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

    interval: PositiveDuration = SECOND // 2


class WalOptions(Options):
    """How large the WAL may grow, how often it is synced, and how long its files are kept."""

    max_disk: PositiveSize = 2048 * MIB
    segment_bytes: PositiveSize = 16 * MIB
    fsync: FsyncInterval | Literal["always", "never"] = FsyncInterval()
    retain_for: Duration | None = Field(None, description="Keep committed files this long.")
    on_full: OnFull = "block"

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
