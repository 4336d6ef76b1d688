"""Findings that only follow from another one, and so are not reported."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from thadam_ros.model.findings import Finding
from thadam_ros.timing.timeline import intersection

_SILENCES = ("gap", "tf_gap", "late_start", "early_end", "rate_drop")


def without_echoes(findings: Sequence[Finding]) -> Iterator[Finding]:
    """The findings that none of the others explains."""
    causes = [
        own for own in findings if own.code in ("messages_lost", "rejected", "tf_two_publishers")
    ]
    for found in findings:
        if not any(own.topic == found.topic and _explains(own, found) for own in causes):
            yield found


def _explains(cause: Finding, found: Finding) -> bool:
    if cause.code == "tf_two_publishers":
        return found.code == "stamp_backwards" and _child(found) in (None, _child(cause))
    if cause.code == "rejected" and found.code in _SILENCES and found.spans:
        # Messages that gave no rows did come.
        return all(
            2 * sum(last - first for first, last in intersection([span], cause.spans))
            > span[1] - span[0]
            for span in found.spans
        )
    return found.code == "messages_missing"


def _child(found: Finding) -> str | None:
    return found.evidence.series.get("child_frame_id") if found.evidence else None
