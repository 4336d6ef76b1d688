"""What follows from a recording's accounts: what it lost or rejected, and when it was whole."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import pyarrow.compute as pc

from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.arrays import first_of, group_rows, keep_rows, to_numpy
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import Code, Problem
from thadam_ros.model.findings import Episodes, Finding, Severity, counted, finding
from thadam_ros.signals.shapes import is_event_topic
from thadam_ros.source.selection import Span
from thadam_ros.store.reader import Accounts, RecordingInfo
from thadam_ros.store.records import (
    QUARANTINE,
)
from thadam_ros.timing.timeline import Timeline

_FINDING_CODES = {Code.UNREAD: "damaged", Code.UNFINISHED: "unfinished", Code.STUCK: "unfinished"}
_QUARANTINE_COLUMNS = ["_log_time", "_position", "_recording", "topic", "error_code", "reason"]


def finding_of(problem: Problem) -> Finding:
    """A problem as `check` reports it. A missing definition is the reader's, and so no error."""
    code = _FINDING_CODES.get(problem.code, "topic_unreadable")
    severity: Severity = "warning" if problem.code is Code.LEFT_OUT else "error"
    return finding(code, problem.topic, problem.text, severity=severity)


def input_findings(
    info: RecordingInfo, timeline: Timeline, unseen: Collection[str]
) -> Iterator[Finding]:
    """What could not be read of a recording, and the topics that have nothing to read."""
    whole = None if info.start is None else Episodes.of(timeline.start, timeline.end)
    for found in map(finding_of, info.problems):
        unjudged = "; its timing is not judged without its bag" * (found.topic in unseen)
        yield replace(found, message=found.message + unjudged)
    for topic in info.empty_topics:
        if not is_event_topic(topic):
            yield finding("topic_empty", topic, f"{topic} is listed, but has no messages", whole)
    is_damaged = any(problem.code is Code.UNREAD for problem in info.problems)
    if info.start is None and not (is_damaged or info.is_unfinished):
        yield finding("topic_empty", None, "there are no messages at all", severity="error")


def loss_findings(
    accounts: Accounts, topics: Mapping[str, TopicChecks], is_whole: bool
) -> Iterator[Finding]:
    """The messages that reached no table. The counts are of the `whole` recording."""
    for topic in sorted({*topics, *accounts.topics}):
        when = topics[topic].values.after_loss if topic in topics else None
        count = accounts.topics.get(topic, TopicCount()) if is_whole else TopicCount()
        causes = [f"{count.lost:,} never reached the recorder"] if count.lost else []
        causes += [f"the recorder dropped {count.dropped:,}"] if count.dropped else []
        if causes or when:
            cause = " and ".join(causes) or "its sequence numbers have gaps"
            yield finding("messages_lost", topic, f"{topic} lost messages: {cause}", when)
    for name, checkpoint in accounts.checkpoints.items():
        counts = checkpoint.counts
        if counts.skipped and not checkpoint.unreadable and is_whole:
            message = f"{name} could not be written, and lost {counted(counts.skipped, 'message')}"
            yield finding("messages_lost", None, message)
        if counts.unstored_rejects and is_whole:
            message = (
                f"{name} rejected {counts.unstored_rejects:,} that the quarantine does not hold"
            )
            yield finding("rejected", None, message)


def reject_findings(info: RecordingInfo, accounts: Accounts, span: Span) -> Iterator[Finding]:
    """What is in the quarantine, by topic and error code."""
    episodes: dict[tuple[str, ...], Episodes] = {}
    reasons: dict[tuple[str, ...], str] = {}
    seen: set[str] = set()
    for path in info.folder.quarantine_files(info, accounts):
        with suppress(FileNotFoundError):
            for rows in info.folder.tree.open(path).iter_batches(columns=_QUARANTINE_COLUMNS):
                seen.add(str(path.parents[1].relative_to(info.folder.root / QUARANTINE)))
                times = span.steady_times(rows, "topic")
                is_own = to_numpy(pc.equal(rows["_recording"], info.name))
                kept = is_own & span.holds(times)
                if kept.any():
                    own = keep_rows(rows, kept)
                    for key, chosen in group_rows(own, ["topic", "error_code"]):
                        episodes.setdefault(key, Episodes()).add(times[kept][chosen])
                        reasons.setdefault(key, own["reason"][first_of(chosen)].as_py())
    for (topic, code), when in episodes.items():
        if topic not in info.left_out:
            what = f"{counted(when.count, 'reject')} in the quarantine"
            message = f"{topic} has {what}, because {reasons[topic, code]} [{code}]"
            yield finding("rejected", topic, message, when)
    for name, checkpoint in accounts.checkpoints.items():
        if checkpoint.counts.quarantine_files and name not in seen:
            message = f"{name} rejected {checkpoint.counts.quarantined:,}, whose files are not here"
            yield finding("rejected", None, message)
