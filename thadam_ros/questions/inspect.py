"""What `inspect` says about a data folder or a bag, as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.samples import FirstMessages
from thadam_ros.bags.split import BATCH_BYTES, EVERYTHING
from thadam_ros.bags.survey import SurveyedBag
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.codecs import decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Problem, UsageError
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.source.folders import RecordingFiles, bags_under, recordings_in, united_tables
from thadam_ros.source.needs import Needed
from thadam_ros.source.places import Places
from thadam_ros.source.selection import Selection
from thadam_ros.source.timelines import timeline_of
from thadam_ros.store.footers import log_time_range
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.tables import StoredTable
from thadam_ros.system import disk
from thadam_ros.system.disk import Scratch
from thadam_ros.timing.survey import Survey
from thadam_ros.timing.timeline import Timeline


def summarise(places: Places, config: BagConfig) -> dict[str, Any]:
    """What one path or URL has."""
    summary: dict[str, Any] = {}
    with Scratch() as scratch:
        contents = places.look(scratch)
        left = list(contents.problems)
        if contents.folders:
            folders = contents.readers(Selection(), Needed(), scratch)
            # Its WAL can be read, but a crashed node's folder needs `recover` all the same.
            left += [
                own.problem for each in {*contents.folders, *folders} for own in each.unfinished()
            ]
            summary = _summarise_folders(places, folders)
        for path in contents.bag_paths:
            summary["bags"] = _summarise_bags(path, config, contents.address)
    return summary | (
        {"unfinished": sorted(set(map(str, left)))} if left or contents.folders else {}
    )


def _summarise_folders(places: Places, folders: Sequence[FolderReader]) -> dict[str, Any]:
    """The tables, live topics and disk use of one data folder, or the tables of several.

    `rows` counts those that can be read now, and `accounting` all that there have ever been.
    """
    added = {path for folder in folders for path in folder.added}
    stored = {table.name: table for table in united_tables(folders, lambda _: True)}
    top = [own for own in folders if own.label == places.label]
    counts = {name: TableCounts() for own in top for name in own.schemas}
    problems: list[Problem | str] = []
    checkpoints = [each for own in top for each in own.checkpoints.values()]
    for name, checkpoint in (pair for own in checkpoints for pair in own.items()):
        counts[name] = counts.get(name, TableCounts()) + checkpoint.counts
        for topic, why in checkpoint.left_out.items():
            problems.append(f"{topic} is left out of {checkpoint.key.dataset}: {why}")
    for entry in (each for own in top for each in own.entries.values()):
        problems += [*entry.problems, *(f"{entry.path}: {own}" for own in entry.left_out.values())]
    tables = [
        {
            "table": name,
            **_files(stored.get(name), added),
            "accounting": counts[name].plain() if name in counts else None,
        }
        for name in sorted({*stored, *counts})
    ]
    problems += [each for own in top for each in own.catalog_problems]
    topics = {topic: count for own in top for topic, count in own.live_topics().items()}
    areas = sorted(entry for root in places.paths for entry in root.iterdir() if entry.is_dir())
    return {
        "tables": tables,
        "recordings": _recordings(folders, list(stored.values())),
        "topics": {topic: count.summary() for topic, count in sorted(topics.items())},
        "problems": list(dict.fromkeys(map(str, problems))),
        "disk": {area.name: disk.bytes_under(area, "") for area in areas},
        "free_disk": next(map(disk.free_bytes, places.paths), None),
    }


def _recordings(
    folders: Sequence[FolderReader], tables: Sequence[StoredTable]
) -> list[dict[str, Any]]:
    recordings = recordings_in(folders, tables)
    by_recording = RecordingFiles(recordings).divide_all(tables, recordings)
    return [
        {
            "recording": info.name,
            "path": info.path and str(info.path),
            "node_id": info.node_id,
            **_times(None if info.start is None else timeline_of(info, by_recording[info.name])),
            "messages": info.messages,
        }
        for info in recordings
    ]


def _times(timeline: Timeline | None) -> dict[str, Any]:
    """A recording's first and last log time, the time that passed between them, and its runs."""
    if timeline is None:
        return {"start": None, "end": None, "length": None, "runs": []}

    def ends(start: int, end: int) -> dict[str, int]:
        times = {"start": timeline.log_time(start), "end": timeline.log_time(end)}
        return times | {"length": end - start}

    runs = [
        {
            "run": run.number,
            **ends(run.start, run.end),
            "offset": run.start - timeline.start,
            "went_back": run.cause or None,
        }
        for run in timeline.runs
    ]
    return ends(timeline.start, timeline.end) | {"runs": runs}


def _files(table: StoredTable | None, added: Collection[Path]) -> dict[str, Any]:
    versions = table.versions if table else []
    rows = {}
    sizes = []
    times: list[int] = []
    for tree, path in ((version.tree, path) for version in versions for path in version.files):
        with suppress(FileNotFoundError):
            footer = tree.open(path).metadata
            sizes += [] if path in added else [tree.info(path).size or 0]
            rows[path] = footer.num_rows
            times += log_time_range(footer)
    return {
        "folders": [version.folder.name for version in versions],
        "rows": sum(rows.values()),
        "rows_in_wal": sum(count for path, count in rows.items() if path in added),
        "files": len(sizes),
        "bytes": sum(sizes),
        "start": min(times, default=None),
        "end": max(times, default=None),
    }


def _decoding_problem(
    channel: Channel, first: MessageBatch, definitions: Definitions
) -> str | None:
    """Why a channel cannot be read, or why none of its `first` messages can."""
    sample = TopicSample.of(channel, definitions)
    if sample.problem or not len(first):
        return sample.problem
    failures = decoder_for(channel, sample.decode, definitions)(first).failures
    if sum(len(rows) for rows, _, _ in failures) < len(first):
        return None
    _, _, reason = failures[0]
    return f"its first messages fail: {reason}; check --distro and --msg-dir"


def _measure_traffic(bag: Bag, definitions: Definitions) -> tuple[Counter[Channel], Survey]:
    """Each channel's bytes, and its times. No bag records the sizes, so this reads all of it."""
    sizes = Counter[Channel]()
    surveyed = SurveyedBag(bag, definitions)
    for batch in surveyed.batches(START, EVERYTHING, BATCH_BYTES, LATEST):
        totals = np.bincount(batch.channel, batch.size)
        for index in batch.counts():
            sizes[batch.channels[index]] += int(totals[index])
    return sizes, surveyed.survey


def _rate(timeline: Timeline | None, survey: Survey, topic: str, messages: int) -> float | None:
    """A topic's mean rate in Hz, if its messages span any time."""
    if timeline is None or not messages or topic not in survey.log_times:
        return None
    own = survey.log_times[topic].stretches()
    first = timeline.steady(topic, own["first_position"], own["low"]).min()
    length = int(timeline.steady(topic, own["last_position"], own["high"]).max() - first)
    return (messages - 1) * SECOND / length if length else None


def _summarise_bags(
    path: Path, config: BagConfig, address: Callable[[Path], str]
) -> list[dict[str, Any]]:
    """Each bag at `path`, with its topics and whether they can be decoded."""
    if any(path.glob(f"{PARTITION}=*")) or any(path.glob(f"*/{PARTITION}=*")):
        raise UsageError(f"{path} is only part of a data folder; give the folder above the sink's")
    bags = []
    for files in bags_under(path):
        with Bag(files) as bag:
            definitions = bag_definitions(bag, config, Path())
            contents = bag.contents
            first = FirstMessages(bag, lambda _: True)
            sizes, survey = _measure_traffic(bag, definitions)
            timeline = Timeline(survey) if survey.log_times else None
            heard = {channel.topic for channel in contents.counts}
            silent = {c.topic: c for c in contents.advertised if c.topic not in heard}
            counts = {**contents.counts, **dict.fromkeys(silent.values(), 0)}
            topics = [
                {
                    "topic": channel.topic,
                    "type": channel.type_name,
                    "encoding": channel.encoding,
                    "messages": count,
                    "rate": _rate(timeline, survey, channel.topic, count),
                    "bytes": sizes[channel],
                    "problem": _decoding_problem(
                        channel, first.first_messages(channel), definitions
                    ),
                }
                for channel, count in sorted(counts.items(), key=lambda pair: pair[0].topic)
            ]
            bags.append(
                {
                    "path": address(files.path),
                    "recording": bag.id.name,
                    "storage": sorted({file.storage for file in files.files}),
                    "splits": len(files.files),
                    **_times(timeline),
                    "topics": topics,
                    "problems": list(map(str, bag.problems)),
                }
            )
    return bags
