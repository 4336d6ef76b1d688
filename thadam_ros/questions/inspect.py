"""What `inspect` says about a data folder or a bag, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thadam_ros.bags.bag import Bag, find_bags
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.generate.sampling import TopicSample, first_messages
from thadam_ros.messages.codecs import decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Problem, UsageError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.source.source import recordings_in, united_tables
from thadam_ros.store.footers import log_time_range
from thadam_ros.store.reader import FolderReader, RecordingInfo
from thadam_ros.store.tables import StoredTable
from thadam_ros.system import disk


def summarise_folder(root: Path, folders: Sequence[FolderReader]) -> dict[str, Any]:
    """The tables, live topics and disk use of a data folder, or of the `folders` under a root.

    `rows` counts the files that are there now, and `accounting` all that was ever committed.
    """
    unfinished = [str(own.problem) for folder in folders for own in folder.unfinished()]
    stored = {table.name: table for table in united_tables(folders, lambda _: True)}
    top = next((own for own in folders if own.root == root), None) or FolderReader(root)
    counts = {name: TableCounts() for name in top.schemas}
    problems: list[Problem | str] = []
    for name, checkpoint in (pair for own in top.checkpoints.values() for pair in own.items()):
        counts[name] = counts.get(name, TableCounts()) + checkpoint.counts
        for topic, why in checkpoint.left_out.items():
            problems.append(f"{topic} is left out of {checkpoint.key.dataset}: {why}")
    for entry in top.entries.values():
        problems += [*entry.problems, *(f"{entry.path}: {own}" for own in entry.left_out.values())]
    tables = [
        {
            "table": name,
            **_files(stored.get(name)),
            "accounting": counts[name].plain() if name in counts else None,
        }
        for name in sorted({*stored, *counts})
    ]
    areas = sorted(entry for entry in root.iterdir() if entry.is_dir())
    return {
        "tables": tables,
        "recordings": [_describe(info) for info in recordings_in(folders, list(stored.values()))],
        "topics": {topic: count.summary() for topic, count in sorted(top.live_topics().items())},
        "problems": list(dict.fromkeys(map(str, [*problems, *top.catalog_problems]))),
        "unfinished": unfinished,
        "disk": {area.name: disk.bytes_under(area, "") for area in areas},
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


def _files(table: StoredTable | None) -> dict[str, Any]:
    versions = table.versions if table else []
    rows = []
    sizes = []
    times: list[int] = []
    for tree, path in ((version.tree, path) for version in versions for path in version.files):
        with suppress(FileNotFoundError):
            footer = tree.open(path).metadata
            sizes.append(tree.info(path).size or 0)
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
                    "problems": list(map(str, bag.problems)),
                }
            )
    return {"bags": bags}
