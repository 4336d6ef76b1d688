"""Warnings that are given once, and what to do about the findings that flood a table."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from thadam_ros.config.tables import TablePlan
from thadam_ros.model.counts import TableCounts

log = logging.getLogger(__name__)


def floods(table: TablePlan, counts: TableCounts) -> Iterator[str]:
    """A warning for each reason that hits over half of a table's rows."""
    for reason, count in counts.reasons.items():
        if 2 * count > counts.written:
            remedy = table.remedies[reason.partition(":")[0]]
            yield f"{table.id}: over half of the rows are flagged {reason}; {remedy}"
