"""A recording's manifest: what the catalog knows of it, for those who have only an upload.

It counts each table's files, so a reader can tell an upload that is whole from one that is not, and
can pass over files that arrive after it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from thadam_ros.model.arrays import Ints
from thadam_ros.model.batch import START
from thadam_ros.model.columns import LEVEL_FIELD_IDS
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.options import digest
from thadam_ros.model.topics import has_wildcard, is_static_tf, matches
from thadam_ros.signals.fixes import has_fix
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.footers import day_of, file_stem, numbers_in
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import (
    MANIFESTS,
    TAGS,
    Checkpoint,
    NodeRun,
    Pause,
    RecordingEntry,
    TableKey,
    matched_messages,
)
from thadam_ros.store.unfinished import unfinished_bags
from thadam_ros.timing.survey import Survey
from thadam_ros.timing.timeline import Timeline
from thadam_ros.version import MANIFEST_FORMAT

_NEWEST_FILE = (
    "sink = ? AND dataset = ? AND epoch = ? AND +area = sink ORDER BY last_time DESC LIMIT 1"
)


class Reach(NamedTuple):
    """How far the files of a table that a node still feeds have every row."""

    cursor: int
    last: tuple[int, int] | None
    """The position and the log time of a late message before that, if one is known."""


@dataclass(frozen=True)
class TableFacts:
    """One table of the recording."""

    checkpoint: Checkpoint
    topic: str
    """Its topic filter."""
    has_fix: bool
    is_sparse: bool
    """Whether a row may still be the newest of its series after many files."""
    reach: Reach | None
    last_day: str
    """That of its newest file."""
    is_sent: bool
    """Whether none of its files was still waiting."""


@dataclass(frozen=True)
class Manifest:
    """It is replaced whole whenever the upload has caught up."""

    format: int
    recording: RecordingEntry
    tables: dict[str, TableFacts]
    tag_files: int
    matched: dict[str, int]
    is_live: bool
    is_plain: bool
    """Whether its time is known never to have gone back or leapt."""
    node_runs: list[NodeRun]
    extents: dict[int, tuple[int, int]]
    """Log times that each node run's rows reach from and to, by its place from 1."""
    pauses: list[Pause]
    topics: dict[str, TopicCount]

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """By the table's name."""
        return {name: facts.checkpoint for name, facts in self.tables.items()}

    @property
    def path(self) -> str:
        """Where an upload has it. A bag has one for each set of tables that is made of it."""
        variant = "" if self.is_live else f"-{digest(sorted(self.tables))[:8]}"
        return f"{MANIFESTS}/{file_stem(self.recording.id)}{variant}.json"

    def united(self, other: Manifest) -> Manifest:
        """One for the tables of two conversions of a bag. `other` has no more of them."""
        if other.tables.keys() <= self.tables.keys():
            return self
        is_unfinished = self.recording.is_unfinished or other.recording.is_unfinished
        return replace(
            self,
            recording=replace(self.recording, is_unfinished=is_unfinished),
            tables=other.tables | self.tables,
            matched=other.matched | self.matched,
            is_plain=self.is_plain and other.is_plain,
        )

    def slowest(self, is_wanted: Callable[[str], bool]) -> Reach | None:
        """That of the wanted table which is furthest behind, if any other table is ahead of it."""
        reaches = {name: own.reach for name, own in self.tables.items() if own.reach}
        furthest = max((own.cursor for own in reaches.values()), default=START)
        behind = (own for name, own in reaches.items() if is_wanted(name) and own.cursor < furthest)
        return min(behind, key=lambda own: own.cursor, default=None)

    def encode(self) -> str:
        """The content of its file. JSON's escapes stand for the bytes that are not UTF-8."""
        return json.dumps(_adapter().dump_python(self), default=_plain)

    @classmethod
    def decode(cls, data: bytes, name: str) -> Manifest:
        """That which the file `name` has."""
        try:
            plain = json.loads(data.replace(rb"\udc", rb"\\x"))
            if plain["format"] > MANIFEST_FORMAT:
                raise UsageError(f"{name} is from a newer release; upgrade thadam_ros")
            return _adapter().validate_python(plain)
        except (ValueError, LookupError, TypeError):
            message = f"{name} is damaged; delete it, and upload again to have it written"
            raise ThadamError(message) from None


@cache
def _adapter() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)


def _plain(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(value)
    return value.value if isinstance(value, Enum) else str(value)


def manifests_of(
    catalog: Catalog,
    epochs: Collection[str] | None,
    goes_there: Callable[[str], bool],
    unsent: Collection[TableKey],
) -> Iterator[Manifest]:
    """Those of some recordings, or with None of all, for a URL that some sinks' files go to.

    The `unsent` tables have files that wait.
    """
    live_recordings = catalog.live_recordings()
    schemas = catalog.schemas()
    live = catalog.live_settings()
    unfinished = {own.epoch for own in unfinished_bags(catalog)}
    by_epoch: dict[str, list[Checkpoint]] = {}
    for key, checkpoint in catalog.checkpoints().items():
        by_epoch.setdefault(key.epoch, []).append(checkpoint)
    for epoch, entry in catalog.recordings().items():
        if epochs is not None and epoch not in epochs:
            continue
        checkpoints = by_epoch.get(epoch, [])
        goes_on = live is not None and live.epoch == epoch
        fed = live.tables() if live and goes_on else set()
        ranges = catalog.file_ranges(epoch)
        tables = {}
        for own in (own for own in checkpoints if goes_there(own.key.sink)):
            name = own.key.table
            reach = _reach(catalog.in_files_until(own), ranges) if name in fed else None
            versions = schemas.get(name, [])
            tables[name] = _facts(catalog, entry, own, versions, reach, own.key in unsent)
        attached = catalog.attachments_of(epoch) if goes_there(TAGS) else ()
        runs = catalog.node_runs(epoch)
        numbers = {run.number for run in runs}
        yield Manifest(
            MANIFEST_FORMAT,
            replace(
                entry, splits=(), first_hashes=(), last_hashes={}, is_unfinished=epoch in unfinished
            ),
            tables,
            max((numbers_in(Path(own.path).name).stop for own in attached), default=0),
            dict(matched_messages(checkpoints, schemas)),
            epoch in live_recordings,
            _is_plain(catalog, entry, checkpoints, goes_on),
            runs,
            _extents(ranges, runs) if runs else {},
            [pause for pause in catalog.pauses() if pause.node_run in numbers],
            catalog.topic_counts(epoch),
        )


def _facts(
    catalog: Catalog,
    entry: RecordingEntry,
    checkpoint: Checkpoint,
    versions: list[SchemaVersion],
    reach: Reach | None,
    is_waiting: bool,
) -> TableFacts:
    feed = versions[-1].feed if versions else None
    topic = feed.topic if feed else "#"
    columns = [column for version in versions for column in version.columns]
    is_latched = is_static_tf(topic) or any(matches(topic, own) for own in entry.latched_topics)
    has_assets = has_wildcard(topic) or any(own.id in LEVEL_FIELD_IDS for own in columns)
    newest = catalog.files_where(_NEWEST_FILE, *checkpoint.key)
    return TableFacts(
        checkpoint,
        topic,
        has_fix(columns),
        is_latched or has_assets,
        reach,
        day_of(Path(newest[0].path)) if newest else "",
        not is_waiting,
    )


def _reach(cursor: int, ranges: Ints) -> Reach:
    if not len(earlier := ranges[ranges[:, 1] <= cursor]):
        return Reach(cursor, None)
    _, position, _, log_time = earlier[earlier[:, 1].argmax()].tolist()
    return Reach(cursor, (position, log_time))


def _extents(ranges: Ints, runs: list[NodeRun]) -> dict[int, tuple[int, int]]:
    first, last = np.searchsorted([run.first_position for run in runs], ranges[:, :2].T, "right")
    of_runs = {int(run): ranges[(first == run) & (last == run)] for run in np.unique(first)}
    return {
        run: (int(own[:, 2].min()), int(own[:, 3].max()))
        for run, own in of_runs.items()
        if len(own)
    }


def _is_plain(
    catalog: Catalog, entry: RecordingEntry, checkpoints: list[Checkpoint], goes_on: bool
) -> bool:
    """A recording that goes on may have more files than could be surveyed at each upload."""
    if goes_on:
        watch = json.loads(catalog.live_progress().watch)
        return not (entry.leaps or watch.get("resets") or watch.get("clock_start", START) != START)
    whole = Survey()
    for checkpoint in checkpoints:
        own = Survey()
        for file in catalog.files(checkpoint.key):
            if file.survey:
                own.load(file.survey)
            elif not file.is_quarantine:
                return False
        whole.take_fuller(own)
    return Timeline(whole, bool(entry.path), entry.leaps).is_plain
