"""A recording's manifest: what the catalog knows of it, for those who have only an upload.

It counts each table's files, so a reader can tell an upload that is whole from one that is not, and
can pass over files that arrive after it.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

import numpy as np
from pydantic import TypeAdapter

from thadam_ros.model.batch import START, RecordingId
from thadam_ros.model.columns import LEVEL_FIELD_IDS
from thadam_ros.model.counts import TopicCount
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.topics import has_wildcard, is_static_tf, matches
from thadam_ros.signals.fixes import has_fix
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.footers import file_stem
from thadam_ros.store.history import SchemaVersion
from thadam_ros.store.records import (
    MANIFESTS,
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


@dataclass(frozen=True)
class TableFacts:
    """One table of the recording."""

    checkpoint: Checkpoint
    topic: str
    """Its topic filter."""
    has_fix: bool
    is_sparse: bool
    """Whether a row may still be the newest of its series after many files."""
    whole_until: int | None
    """The position up to which its files have every row, if a node may add more."""
    is_sent: bool
    """Whether none of its files was still waiting."""


@dataclass(frozen=True)
class Manifest:
    """It is replaced whole whenever the upload has caught up."""

    format: int
    recording: RecordingEntry
    tables: dict[str, TableFacts]
    matched: dict[str, int]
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


def manifest_path(id: RecordingId) -> str:
    """Where an upload has a recording's."""
    return f"{MANIFESTS}/{file_stem(id)}.json"


def manifests_of(
    catalog: Catalog, epochs: Collection[str] | None, unsent: Collection[TableKey]
) -> Iterator[Manifest]:
    """Those of some recordings, or with None of all. The `unsent` tables have files that wait."""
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
        tables = {
            name: _facts(catalog, entry, own, schemas.get(name, []), name in fed, own.key in unsent)
            for name, own in ((own.key.table, own) for own in checkpoints)
        }
        runs = catalog.node_runs(epoch)
        numbers = {run.number for run in runs}
        yield Manifest(
            MANIFEST_FORMAT,
            replace(
                entry, splits=(), first_hashes=(), last_hashes={}, is_unfinished=epoch in unfinished
            ),
            tables,
            dict(matched_messages(checkpoints, schemas)),
            _is_plain(catalog, entry, checkpoints, goes_on),
            runs,
            _extents(catalog, epoch, runs) if runs else {},
            [pause for pause in catalog.pauses() if pause.node_run in numbers],
            catalog.topic_counts(epoch),
        )


def _facts(
    catalog: Catalog,
    entry: RecordingEntry,
    checkpoint: Checkpoint,
    versions: list[SchemaVersion],
    is_fed: bool,
    is_waiting: bool,
) -> TableFacts:
    feed = versions[-1].feed if versions else None
    topic = feed.topic if feed else "#"
    columns = [column for version in versions for column in version.columns]
    is_latched = is_static_tf(topic) or any(matches(topic, own) for own in entry.latched_topics)
    has_assets = has_wildcard(topic) or any(own.id in LEVEL_FIELD_IDS for own in columns)
    whole_until = catalog.in_files_until(checkpoint) if is_fed else None
    return TableFacts(
        checkpoint, topic, has_fix(columns), is_latched or has_assets, whole_until, not is_waiting
    )


def _extents(catalog: Catalog, epoch: str, runs: list[NodeRun]) -> dict[int, tuple[int, int]]:
    ranges = catalog.file_ranges(epoch)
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
