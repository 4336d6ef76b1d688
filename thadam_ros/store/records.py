"""What the catalog remembers. A path is relative to the data folder unless it names a bag."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from thadam_ros.model.batch import START, RecordingId
from thadam_ros.model.counts import TableCounts, TopicCount
from thadam_ros.model.errors import Problem, all_rejected
from thadam_ros.store.history import SchemaVersion
from thadam_ros.system.machine import Machine
from thadam_ros.timing.timeline import KnownLeap

QUARANTINE = "quarantine"
INCIDENTS = "incidents"
INCIDENT_FOLDER = f"{INCIDENTS}/*T*Z*_*"
"""A pattern that tells an incident from a table in a sink of that name."""
TAGS = "_thadam/tags"
MANIFESTS = "_thadam/recordings"
CARRIED = "rows:"
"""How the name of a state begins that holds rows which wait for their table's next file."""
REBUILT = "rebuilt"
"""The `settings` of a checkpoint that was made from footers, after the catalog was lost."""
FACTS_FILE = "incident.json"
EPISODE_KEY = "episode:"
"""How the key of an incident begins that is an episode."""


class TableKey(NamedTuple):
    """One table of one recording. `epoch` is the recording's, in hexadecimal."""

    sink: str
    dataset: str
    epoch: str

    @property
    def table(self) -> str:
        """The table's name, which is also its first folder."""
        return f"{self.sink}/{self.dataset}"


class FileState(Enum):
    """What was last known of a committed file. Users may move or delete one at any time."""

    PRESENT = "present"
    UNREADABLE = "unreadable"
    """It has one of our names, but no footer from which to learn its rows and ranges."""
    GONE = "gone"
    """It was not there when its room was counted."""


@dataclass(frozen=True)
class FileEntry:
    """A committed Parquet file. `start` and `end` are log times, and both ranges are inclusive."""

    path: str
    key: TableKey
    rows: int
    size: int
    start: int
    end: int
    first_position: int
    last_position: int
    state: FileState = FileState.PRESENT
    parts: int = 1
    """How many files were merged to make it."""
    age: int = field(default=0, compare=False)
    """The nanoseconds since it was written, as of when this entry was made."""
    survey: str | None = field(default=None, compare=False)
    """Its times as `Survey.save` gives them, which spares a question reading them."""

    @property
    def area(self) -> str:
        """Its top folder: its sink's, or the quarantine."""
        return self.path.partition("/")[0]

    @property
    def is_quarantine(self) -> bool:
        """Whether it holds rejects, and not rows of the table."""
        return self.path.startswith(f"{QUARANTINE}/")


class StagedFile(NamedTuple):
    """A whole, synced file in staging, and the entry that it gets once it is committed."""

    staged: str
    entry: FileEntry


class Attachment(NamedTuple):
    """What a recording has beside its tables: an incident's folder, or a file of tags."""

    path: str
    epoch: str
    size: int
    key: str = ""
    """For an incident, a hash of what it was cut for."""

    @property
    def area(self) -> str:
        """`INCIDENTS` or `TAGS`."""
        return self.path.rpartition("/")[0]


class UploadState(Enum):
    """How far a file has got on its way to one URL."""

    WAITING = "waiting"
    TRIED = "tried"
    """It may be there already."""
    STUCK = "stuck"
    """It could not be sent, and is passed over until it gets another turn."""
    SENT = "sent"


class UploadUpdate(NamedTuple):
    """A file's new state for one URL."""

    url: str
    path: str
    state: UploadState


@dataclass(frozen=True)
class Checkpoint:
    """All that a table of one recording needs in order to go on as if it had never stopped."""

    key: TableKey
    settings: str
    cursor: int = START
    finished: bool = False
    counts: TableCounts = field(default_factory=TableCounts)
    unreadable: Mapping[str, Problem] = field(default_factory=dict)
    """Topics whose messages were skipped, and why."""
    states: Mapping[str, bytes] = field(default_factory=dict)
    files: tuple[StagedFile, ...] = ()
    """The files that become visible with this checkpoint."""

    @property
    def left_out(self) -> Mapping[str, Problem]:
        """What the table should have rows of and has none, and why."""
        counts = self.counts
        if self.unreadable or counts.accepted or not counts.rejected:
            return self.unreadable
        return {"its topic": all_rejected(None, "")}

    def after(self, earlier: Checkpoint | None) -> Checkpoint:
        """This checkpoint, standing also for an earlier one that was never committed."""
        return replace(self, files=earlier.files + self.files) if earlier else self


def matched_messages(
    checkpoints: Iterable[Checkpoint], schemas: Mapping[str, Sequence[SchemaVersion]]
) -> Counter[str]:
    """How many of one recording's messages its tables were given, by their topic filters."""
    by_feed = Counter[tuple[str, str]]()
    for checkpoint in checkpoints:
        # Several tables may take one topic's messages.
        feed = next((own.feed for own in schemas.get(checkpoint.key.table, [])[-1:]), None)
        key = feed.topic if feed else checkpoint.key.dataset, str(feed)
        by_feed[key] = max(by_feed[key], checkpoint.counts.matched)
    counts = Counter[str]()
    for (name, _), count in by_feed.items():
        counts[name] += count
    return counts


@dataclass(frozen=True)
class RecordingEntry:
    """A recording that a data folder has rows of. Live capture's has no `path`."""

    epoch: str
    title: str
    path: Path | None = None
    splits: tuple[str, ...] = ()
    """A hash of each of the bag's files."""
    topics: frozenset[str] | None = None
    """The topics that have messages, once they are known for certain."""
    start: int | None = None
    end: int | None = None
    problems: tuple[Problem, ...] = ()
    """What could not be read."""
    first_hashes: tuple[str, ...] = ()
    """For each split, the hashes of its first messages. Release 0.1 recorded none."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """A line for each topic that could be given no dataset."""
    empty_topics: tuple[str, ...] = ()
    """Those that its bag lists, and has no messages on."""
    expired_until: int | None = None
    """The last log time in any of its files that were deleted for age or for room."""
    last_hashes: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    """The log time and the hash of each topic's last message, of those near the bag's end."""
    is_unfinished: bool = False
    """Whether its conversion has begun and not ended. `Changes.unfinished` sets it."""
    latched_topics: frozenset[str] = frozenset()
    leaps: tuple[KnownLeap, ...] = ()
    """Those of the wall clock that the node has seen."""

    @property
    def id(self) -> RecordingId:
        """The name and the epoch that its rows carry."""
        return RecordingId(self.title, bytes.fromhex(self.epoch))

    def with_problems(self, problems: Sequence[Problem]) -> RecordingEntry:
        """This entry with more that could not be read, which may have hidden topics too."""
        if not problems:
            return self
        return replace(
            self, topics=None, problems=tuple(dict.fromkeys([*self.problems, *problems]))
        )


class NodeRunState(Enum):
    """Whether a node run goes on, and if not, how it ended."""

    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"
    """It was told to stop, and could not commit all that it had received."""
    CRASHED = "crashed"


@dataclass(frozen=True)
class NodeRun:
    """A node from start to stop, in wall-clock time. Until it stops, `end` is its last commit."""

    number: int
    node_id: str
    start: int
    end: int
    first_position: int
    """The position that its first message gets."""
    epoch: str
    state: NodeRunState = NodeRunState.RUNNING


class Pause(NamedTuple):
    """Log times during which the node was paused. One that it never resumed from ends at LATEST."""

    node_run: int
    start: int
    end: int


@dataclass(frozen=True)
class LiveSettings:
    """A live recording's epoch, and its pipeline as `Pipeline.stored` gives it."""

    epoch: str
    pipeline: dict[str, Any]
    machine: Machine | None = None
    """The one that records it. Releases up to 0.2 did not say."""

    def tables(self) -> set[str]:
        """The names of its pipeline's tables."""
        options = self.pipeline["options"]
        datasets = [dataset["id"] for dataset in options.get("datasets", ())]
        return {
            f"{sink['id']}/{id}"
            for sink in options.get("sinks", [{"id": "parquet"}])
            for id in sink.get("config", {}).get("datasets") or datasets
        }


@dataclass(frozen=True)
class LiveProgress:
    """Each live topic's counts, and the cursor up to which the WAL is counted in them.

    `watch` is the state of the triggers and tags at that cursor, as JSON.
    """

    cursor: int = START
    topics: Mapping[str, TopicCount] = field(default_factory=dict)
    watch: str = "{}"


@dataclass
class Changes:
    """What one transaction does to the catalog. What is forgotten goes before what is added."""

    found_files: list[FileEntry] = field(default_factory=list)
    """Entries for files that are in place already."""
    completes_listing: bool = False
    deleted_files: list[str] = field(default_factory=list)
    expired_files: list[str] = field(default_factory=list)
    """Those of `deleted_files` whose rows nothing replaces."""
    deleted_unsent: int = 0
    """How many of `deleted_files` were waiting for upload."""
    gone_files: list[str] = field(default_factory=list)
    merged_files: list[str] = field(default_factory=list)
    """Those whose rows are now in one of `found_files`."""
    compacted_days: list[str] = field(default_factory=list)
    attachments: dict[str, Attachment] = field(default_factory=dict)
    """By where each is staged. One that is in place already is under its own path."""
    upload_targets: list[tuple[str, str]] = field(default_factory=list)
    """URLs that are to get all of an area from now on: a sink, `INCIDENTS` or `TAGS`."""
    uploads: list[UploadUpdate] = field(default_factory=list)
    lost_uploads: list[tuple[str, str]] = field(default_factory=list)
    """URLs, each with a file that was sent there and is not there now."""
    forgotten_tables: list[TableKey] = field(default_factory=list)
    forgotten_recordings: list[str] = field(default_factory=list)
    recordings: dict[str, RecordingEntry] = field(default_factory=dict)
    unfinished: dict[str, bool] = field(default_factory=dict)
    """By a recording's epoch."""
    checkpoints: dict[TableKey, Checkpoint] = field(default_factory=dict)
    schemas: dict[str, list[SchemaVersion]] = field(default_factory=dict)
    node_runs: dict[int, NodeRun] = field(default_factory=dict)
    pauses: list[Pause] = field(default_factory=list)
    live_settings: LiveSettings | None = None
    live_progress: LiveProgress | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def copy(self) -> Changes:
        """Changes that can be added to without adding to these."""
        return Changes(**{name: copy.copy(value) for name, value in vars(self).items()})

    def add(self, later: Changes) -> None:
        """Take in more changes. Where both set a value, the later one holds."""
        for name, value in vars(later).items():
            own = getattr(self, name)
            if name == "checkpoints":
                for checkpoint in value.values():
                    self.add_checkpoint(checkpoint)
            elif isinstance(own, dict):
                own.update(value)
            elif type(own) in (list, int):
                setattr(self, name, own + value)
            elif value:
                setattr(self, name, value)

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Save a checkpoint, with the files of any that it supersedes."""
        self.checkpoints[checkpoint.key] = checkpoint.after(self.checkpoints.get(checkpoint.key))

    def expire(self, paths: Sequence[str]) -> None:
        """Delete these files, whose rows nothing replaces."""
        self.deleted_files += paths
        self.expired_files += paths

    @property
    def staged_files(self) -> list[StagedFile]:
        """The files of all the checkpoints."""
        return [file for checkpoint in self.checkpoints.values() for file in checkpoint.files]
