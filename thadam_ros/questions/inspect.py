"""What `inspect` says about a data folder or a bag, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.grouping import find_bags
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.generate.sampling import TopicSample, first_messages
from thadam_ros.messages.codecs import decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.counts import TableCounts, TopicCount
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.source.folders import data_folders, united_tables
from thadam_ros.store.catalog import CATALOG, Catalog, CatalogDamagedError
from thadam_ros.store.listing import log_time_range
from thadam_ros.store.reader import RecordingInfo, recordings_in
from thadam_ros.store.tables import StoredTable, open_file
from thadam_ros.store.unfinished import unfinished_work
from thadam_ros.system import disk


@dataclass
class _Accounts:
    """What a catalog says was committed. A copy of the tables alone has none of it."""

    tables: dict[str, TableCounts] = field(default_factory=dict)
    topics: Mapping[str, TopicCount] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def summarise_folder(root: Path) -> dict[str, Any]:
    """A data folder's tables, live topics and disk use.

    `rows` counts the files that are there now, and `accounting` all that was ever committed.
    """
    try:
        accounts = _read_accounts(root) if (root / CATALOG).exists() else _Accounts()
    except CatalogDamagedError as error:
        accounts = _Accounts(problems=[str(error)])
    roots = data_folders(root)
    unfinished = [own.message for folder in roots for own in unfinished_work(folder)]
    stored = {table.name: table for table in united_tables(roots, lambda _: True)}
    tables = [
        {
            "table": name,
            **_files(stored.get(name)),
            "accounting": accounts.tables[name].plain() if name in accounts.tables else None,
        }
        for name in sorted({*stored, *accounts.tables})
    ]
    folders = sorted(entry for entry in root.iterdir() if entry.is_dir())
    return {
        "tables": tables,
        "recordings": [_describe(info) for info in recordings_in(roots, list(stored.values()))],
        "topics": {topic: count.summary() for topic, count in sorted(accounts.topics.items())},
        "problems": list(dict.fromkeys(accounts.problems)),
        "unfinished": unfinished,
        "disk": {folder.name: disk.bytes_under(folder, "") for folder in folders},
        "free_disk": disk.free_bytes(root),
    }


def _describe(info: RecordingInfo) -> dict[str, Any]:
    return {
        "recording": info.name,
        "path": info.path and str(info.path),
        "node_id": info.node_id,
        "start": info.start,
        "end": info.end,
        "messages": info.messages,
    }


def _read_accounts(root: Path) -> _Accounts:
    with Catalog(root, writable=False) as catalog:
        checkpoints = catalog.checkpoints()
        tables = {name: TableCounts() for name in catalog.schemas()}
        accounts = _Accounts(tables, catalog.live_progress().topics)
        recordings = catalog.recordings()
    for key, checkpoint in checkpoints.items():
        tables[key.table] = tables.get(key.table, TableCounts()) + checkpoint.counts
        for topic, why in checkpoint.left_out.items():
            accounts.problems.append(f"{topic} is left out of {key.dataset}: {why}")
    for recording in recordings.values():
        accounts.problems += recording.problems
        accounts.problems += [f"{recording.path}: {line}" for line in recording.left_out.values()]
    return accounts


def _files(table: StoredTable | None) -> dict[str, Any]:
    versions = table.versions if table else []
    rows = []
    sizes = []
    times: list[int] = []
    for path in chain.from_iterable(version.files for version in versions):
        with suppress(FileNotFoundError):
            footer = open_file(path).metadata
            sizes.append(path.stat().st_size)
            rows.append(footer.num_rows)
            times += log_time_range(footer)
    return {
        "folders": [version.folder.name for version in versions],
        "rows": sum(rows),
        "files": len(sizes),
        "bytes": sum(sizes),
        "start": min(times, default=None),
        "end": max(times, default=None),
    }


def _decoding_problem(
    channel: Channel, first: MessageBatch | None, definitions: Definitions
) -> str | None:
    """Why a channel cannot be read, or why none of its `first` messages can."""
    sample = TopicSample.of(channel, definitions)
    if sample.problem or first is None:
        return sample.problem
    failures = decoder_for(channel, sample.decode, definitions)(first).failures
    if sum(len(rows) for rows, _, _ in failures) < len(first):
        return None
    _, _, reason = failures[0]
    return f"its first messages fail: {reason}; check --distro and --msg-dir"


@dataclass
class _Traffic:
    """A channel's bytes, and its first and last log time."""

    size: int = 0
    first: int = LATEST
    last: int = -LATEST

    def rate(self, messages: int) -> float | None:
        """Its mean rate in Hz, if its messages span any time."""
        return (
            (messages - 1) * SECOND / (self.last - self.first) if self.last > self.first else None
        )


def _measure_traffic(bag: Bag) -> dict[Channel, _Traffic]:
    """No bag records its topics' sizes, so this reads all of it."""
    found: dict[Channel, _Traffic] = defaultdict(_Traffic)
    for batch in bag.batches():
        for index in batch.counts():
            own = batch.channel == index
            traffic = found[batch.channels[index]]
            traffic.size += int(batch.size[own].sum())
            traffic.first = min(traffic.first, int(batch.log_time[own].min()))
            traffic.last = max(traffic.last, int(batch.log_time[own].max()))
    return found


def summarise_bags(path: Path, config: BagConfig) -> dict[str, Any]:
    """Each bag at `path`, with its topics and whether they can be decoded."""
    if any(path.glob(f"{PARTITION}=*")) or any(path.glob(f"*/{PARTITION}=*")):
        raise UsageError(f"{path} is only part of a data folder; give the folder above the sink's")
    bags = []
    for files in find_bags(path):
        with Bag(files) as bag:
            definitions = bag_definitions(bag, config, Path())
            contents = bag.contents
            with Bag(files) as own:
                first = first_messages(own, contents.counts)
            traffic = _measure_traffic(bag)
            heard = {channel.topic for channel in contents.counts}
            silent = {c.topic: c for c in contents.advertised if c.topic not in heard}
            counts = {**contents.counts, **dict.fromkeys(silent.values(), 0)}
            topics = [
                {
                    "topic": channel.topic,
                    "type": channel.type_name,
                    "encoding": channel.encoding,
                    "messages": count,
                    "rate": traffic[channel].rate(count),
                    "bytes": traffic[channel].size,
                    "problem": _decoding_problem(channel, first.get(channel), definitions),
                }
                for channel, count in sorted(counts.items(), key=lambda pair: pair[0].topic)
            ]
            bags.append(
                {
                    "path": str(files.path),
                    "recording": bag.id.name,
                    "storage": sorted({file.storage for file in files.files}),
                    "splits": len(files.files),
                    "start": contents.start,
                    "end": contents.end,
                    "topics": topics,
                    "problems": bag.problems,
                }
            )
    return {"bags": bags}
