"""Warnings that are given once, and what to do about the findings that flood a table."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from thadam_ros.model.counts import TableCounts

log = logging.getLogger(__name__)

_MAX_WARNINGS = 10_000
_REMEDIES = {
    "missing_time": "have the publisher set its stamps, or use time: { attr: mcap.log_time }",
    "clock_skew": "synchronise the clocks, or raise or remove max_skew",
    "invalid_utf8": "declare the field as bytes to keep it exactly",
    "trailing_bytes": "the definition may not be the one recorded; check --distro and --msg-dir",
    "pose_missing_field": "check the pointers of the pose's fields",
    "pose_not_finite": "the publisher sends NaN or infinity; fix it, or remove the pose step",
    "quaternion_not_unit": "have the publisher normalise it, or raise quaternion_tolerance",
    "missing_frame_id": "have the publisher set it, or set frame_field: null",
    "joint_state_length_mismatch": "have the driver send empty arrays or full ones",
    "duplicate_joint_name": "give each joint a name of its own",
    "joint_state_not_finite": "if NaN means not measured, add allow_nan: [effort]",
    "window_partial": "the recording is short for this window; use a smaller size",
    "clock_jump": "the clock keeps going back; check the source's time",
    "out_of_range": "check the rule's bounds and the field's unit",
}


def floods(dataset: str, tally: TableCounts) -> Iterator[str]:
    """A warning for each reason that hits over half of a table's rows."""
    for reason, count in tally.reasons.items():
        if 2 * count > tally.written:
            remedy = _REMEDIES[reason.partition(":")[0]]
            yield f"{dataset}: over half of the rows are flagged {reason}; {remedy}"
