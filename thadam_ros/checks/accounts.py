"""What a data folder knows of a recording beyond its rows, and the findings that follow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.compute as pc

from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.arrays import keep_rows, nanoseconds, to_numpy
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.findings import Episodes, Finding, counted, finding
from thadam_ros.signals.shapes import first_of, group_rows, is_event_topic
from thadam_ros.source.selection import Span
from thadam_ros.store.catalog import Catalog, CatalogDamagedError, reading_catalog
from thadam_ros.store.parquet_writer import DROPS_ROWS_KEY
from thadam_ros.store.reader import RecordingInfo, epoch_in_name
from thadam_ros.store.records import (
    QUARANTINE,
    Checkpoint,
    FileEntry,
    NodeRun,
    Pause,
    RecordingEntry,
)
from thadam_ros.store.tables import TABLE_FILES, StoredTable, open_file
from thadam_ros.store.unfinished import slowest_cursor

_QUARANTINE_COLUMNS = ["_log_time", "_recording", "topic", "error_code", "reason"]
_ALWAYS_HAVE_ELEMENTS = ("child_frame_id", "hardware_id")
"""Tables with these have a row for each transform or status, and a message has at least one."""


@dataclass
class Accounts:
    """One recording's part of the catalog. A copy of the tables alone has an empty one."""

    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    """By the table's name."""
    files: list[FileEntry] = field(default_factory=list)
    expired_until: int | None = None
    runs: list[NodeRun] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    topics: Mapping[str, TopicCount] = field(default_factory=dict)
    slowest_cursor: int | None = None
    """How far the slowest table has got, if some have not committed all that others have."""


class AccountsReader:
    """Reads each recording's accounts from a data folder."""

    def __init__(self, root: Path) -> None:
        self.problem: str | None = None
        self._root = root
        self._entries: dict[str, RecordingEntry] = {}
        self._checkpoints: dict[str, dict[str, Checkpoint]] = {}
        try:
            with reading_catalog(root) as catalog:
                self._entries = catalog.recordings() if catalog else {}
                for key, checkpoint in catalog.checkpoints().items() if catalog else ():
                    self._checkpoints.setdefault(key.epoch, {})[key.table] = checkpoint
        except CatalogDamagedError as error:
            self.problem = str(error)

    def of(self, info: RecordingInfo) -> Accounts:
        """The accounts of one recording."""
        if info.epoch not in self._entries:
            return Accounts()
        accounts = Accounts(
            self._checkpoints.get(info.epoch, {}),
            expired_until=self._entries[info.epoch].expired_until,
        )
        with Catalog(self._root, writable=False) as catalog:
            if catalog.lists_all_files():
                accounts.files = catalog.files_of_recording(info.epoch)
            if live := catalog.live_recordings().get(info.epoch):
                accounts.runs = catalog.node_runs(info.epoch)
                accounts.pauses = catalog.pauses()
                accounts.topics = catalog.topic_counts(info.epoch)
                slowest = slowest_cursor(live, accounts.checkpoints.values())
                if live == catalog.live_settings() and slowest < catalog.live_progress().cursor:
                    accounts.slowest_cursor = slowest
        return accounts


def timing_obstacle(table: StoredTable, accounts: Accounts) -> str | None:
    """Why a table's rows do not show when each message came, if they do not."""
    dropped = f"the steps of {table.dataset} drop or merge rows"
    checkpoint = accounts.checkpoints.get(table.name)
    if checkpoint is None:
        footer = open_file(table.files[0]).metadata.metadata
        return dropped if DROPS_ROWS_KEY.encode() in footer else None
    counts = checkpoint.counts
    if counts.filtered or counts.aggregated or counts.late:
        return dropped
    is_exploded = counts.rows != counts.accepted
    if is_exploded and not any(name in table.schema.names for name in _ALWAYS_HAVE_ELEMENTS):
        return f"{table.dataset} has a row for each element, and so none for an empty message"
    return None


def input_findings(info: RecordingInfo) -> Iterator[Finding]:
    """What could not be read of a recording, and the topics that have nothing to read."""
    whole = None if info.start is None else Episodes.of(info.start, info.end or info.start)
    for line in info.problems:
        yield finding("damaged", None, line)
    for topic, line in info.left_out.items():
        yield finding("topic_unreadable", topic, line)
    for line in info.not_captured:
        topic = line.partition(" ")[0]
        yield finding("topic_unreadable", topic if topic.startswith("/") else None, line)
    for topic in info.empty_topics:
        if not is_event_topic(topic):
            yield finding("topic_empty", topic, f"{topic} is listed, but has no messages", whole)
    if info.start is None and not (info.problems or info.is_unfinished):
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


def reject_findings(
    root: Path, info: RecordingInfo, accounts: Accounts, span: Span
) -> Iterator[Finding]:
    """What is in the quarantine, by topic and error code."""
    episodes: dict[tuple[str, ...], Episodes] = {}
    reasons: dict[tuple[str, ...], str] = {}
    seen: set[str] = set()
    for path in _quarantine_files(root, info, accounts):
        with suppress(FileNotFoundError):
            for rows in open_file(path).iter_batches(columns=_QUARANTINE_COLUMNS):
                seen.add(str(path.parents[1].relative_to(root / QUARANTINE)))
                times = nanoseconds(rows["_log_time"])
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
            message = f"{name} rejected {checkpoint.counts.quarantined:,}, whose files are gone"
            yield finding("rejected", None, message)


def _quarantine_files(root: Path, info: RecordingInfo, accounts: Accounts) -> list[Path]:
    if accounts.files:
        return sorted(root / file.path for file in accounts.files if file.is_quarantine)
    paths = (root / QUARANTINE).glob(TABLE_FILES)
    return sorted(path for path in paths if (epoch_in_name(path) or "")[:8] == info.name[-8:])
