"""The recordings of a data folder: their names, spans and sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow.parquet as pq

from thadam_ros.model.errors import ThadamError, UsageError, suggest
from thadam_ros.store.catalog import CatalogDamagedError, reading_catalog
from thadam_ros.store.listing import log_time_range
from thadam_ros.store.parquet_writer import EPOCH_DIGITS, FILE_NAME, NODE_KEY
from thadam_ros.store.tables import StoredTable, open_file


@dataclass
class RecordingInfo:
    """One recording. `name` is what its rows have in `_recording`, and the times are log times."""

    name: str
    start: int | None = None
    end: int | None = None
    epoch: str = ""
    path: Path | None = None
    node_id: str | None = None
    messages: int | None = None
    problems: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """A line on each topic that should have rows and has none."""
    empty_topics: Sequence[str] = ()
    not_captured: Sequence[str] = ()
    """What a node has said of topics that it could not capture."""
    is_unfinished: bool = False
    """Whether its folder has yet to put some of it into tables."""
    root: Path = Path()
    """The data folder that holds it."""

    def is_named(self, name: str) -> bool:
        """Whether this is its name, its title or its bag's path."""
        is_its_path = self.path is not None and self.path.resolve() == Path(name).resolve()
        return is_its_path or name in (self.name, self.name.rpartition("-")[0])

    def widen(self, start: int, end: int) -> None:
        """Take in more of its span."""
        self.start = start if self.start is None else min(self.start, start)
        self.end = end if self.end is None else max(self.end, end)


def recordings_in(roots: Sequence[Path], tables: Sequence[StoredTable]) -> list[RecordingInfo]:
    """Those of several data folders, oldest first. One that two folders hold is refused."""
    found: dict[str, RecordingInfo] = {}
    for root in roots:
        own = [
            replace(table, versions=[v for v in table.versions if v.folder.parents[1] == root])
            for table in tables
        ]
        for info in list_recordings(root, own):
            if (other := found.setdefault(info.name, info)) is not info:
                raise UsageError(
                    f"{other.root} and {root} both hold the recording {info.name}, whose rows "
                    "would count twice; read one of them"
                )
    return sorted(found.values(), key=lambda info: (info.start or 0, info.name))


def list_recordings(root: Path, tables: Sequence[StoredTable]) -> list[RecordingInfo]:
    """Oldest first. The catalog knows the most, but a copy of the tables alone will do."""
    found = {}
    with suppress(CatalogDamagedError):
        found = {info.name: info for info in _from_catalog(root)}
    complete = {info.epoch[:EPOCH_DIGITS] for info in found.values() if info.start is not None}
    opened = set()
    for path in (path for table in tables for path in table.files):
        epoch = epoch_in_name(path)
        if epoch in complete and epoch in opened:
            continue
        with suppress(FileNotFoundError, *([ThadamError] if epoch in complete else [])):
            footer = open_file(path).metadata
            name = recording_of(footer)
            info = found.setdefault(name, RecordingInfo(name))
            info.node_id = (
                info.node_id or footer.metadata.get(NODE_KEY.encode(), b"").decode() or None
            )
            if epoch not in complete:
                info.widen(*log_time_range(footer))
            opened.add(epoch)
    for info in found.values():
        info.root = root
    return sorted(found.values(), key=lambda info: (info.start or 0, info.name))


def epoch_in_name(path: Path) -> str | None:
    """The start of the epoch of a file's recording, unless the file has been renamed."""
    name = FILE_NAME.fullmatch(path.name)
    return name["epoch"] if name else None


def recording_of(footer: pq.FileMetaData) -> str:
    """The `_recording` of all the rows in one of our files."""
    name: bytes = footer.metadata[b"thadam.wal_range"].rpartition(b":")[0]
    return name.decode()


def _from_catalog(root: Path) -> Iterator[RecordingInfo]:
    with reading_catalog(root) as catalog:
        if catalog is None:
            return
        entries = catalog.recordings()
        live = catalog.live_recordings()
        is_listed = catalog.lists_all_files()
        names = {epoch: {run.node_id for run in catalog.node_runs(epoch)} for epoch in live}
        feeds = {
            name: versions[-1].feed for name, versions in catalog.schemas().items() if versions
        }
        by_topic: dict[str, Counter[object]] = {epoch: Counter() for epoch in entries}
        left_out = {epoch: dict(entry.left_out) for epoch, entry in entries.items()}
        for key, checkpoint in catalog.checkpoints().items():
            for topic, why in checkpoint.unreadable.items():
                left_out.setdefault(key.epoch, {})[topic] = f"{topic} is left out: {why}"
            # Several tables may take one topic's messages.
            feed = str(feeds.get(key.table) or key.dataset)
            counts = by_topic.setdefault(key.epoch, Counter())
            counts[feed] = max(counts[feed], checkpoint.counts.matched)
    for epoch, entry in entries.items():
        is_live = epoch in live
        # Up to release 0.2, a renamed node had rows under each name. The footers tell them apart.
        has_span = not is_live or (is_listed and names[epoch] <= {entry.title})
        yield RecordingInfo(
            entry.id.name,
            entry.start if has_span else None,
            entry.end if has_span else None,
            epoch,
            entry.path,
            node_id=entry.title if is_live else None,
            messages=by_topic[epoch].total(),
            problems=[line for line in entry.problems if not is_live or "/wal/" in line],
            left_out=left_out[epoch],
            empty_topics=entry.empty_topics,
            not_captured=[line for line in entry.problems if is_live and "/wal/" not in line],
        )


def recordings_named(recordings: Sequence[RecordingInfo], name: str) -> list[RecordingInfo]:
    """Those with this name, bag path or title; or else those whose names begin so."""
    exact = [info for info in recordings if info.is_named(name)]
    found = exact or [info for info in recordings if name and info.name.startswith(name)]
    if not found:
        remedy = suggest(name, (info.name for info in recordings))
        raise UsageError(f"there is no recording {name!r}; {remedy}")
    return found
