"""A table's accounting, and the record of what it rejected."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, to_numpy


@dataclass
class TableCounts:
    """Where a table's messages and rows went.

    matched = accepted + duplicate + rejected + skipped, and
    rows + window_rows = written + filtered + rows_rejected + aggregated + late.
    """

    matched: int = 0
    accepted: int = 0
    duplicate: int = 0
    rejected: int = 0
    skipped: int = 0

    rows: int = 0
    window_rows: int = 0
    written: int = 0
    filtered: int = 0
    rows_rejected: int = 0
    aggregated: int = 0
    late: int = 0

    uncertain: int = 0
    bad: int = 0
    unstored_rejects: int = 0
    files: int = 0
    quarantine_files: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_plain(cls, counts: dict[str, Any]) -> TableCounts:
        values: dict[str, Any] = {
            name: Counter(value) if isinstance(value, dict) else value
            for name, value in counts.items()
        }
        return cls(**values)

    def count_written(self, rows: pa.RecordBatch) -> None:
        self.written += len(rows)
        if rows["_quality_reason"].null_count < len(rows):
            _, uncertain, bad = np.bincount(to_numpy(rows["_quality_status"]), minlength=3).tolist()
            self.uncertain, self.bad = self.uncertain + uncertain, self.bad + bad
            for entry in rows["_quality_reason"].drop_null().value_counts().to_pylist():
                self.reasons[entry["values"]] += entry["counts"]

    def plain(self) -> dict[str, Any]:
        return {k: dict(v) if isinstance(v, Counter) else v for k, v in vars(self).items()}

    def __add__(self, other: TableCounts) -> TableCounts:
        return TableCounts(
            **{name: value + getattr(other, name) for name, value in vars(self).items()}
        )


@dataclass(frozen=True)
class Rejects:
    """Messages, or rows of messages, that failed for one reason. It never quotes a payload."""

    position: Ints
    log_time: Ints
    topic: list[str]
    code: str
    reason: str
