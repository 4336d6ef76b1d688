"""Writing folders that rosbag2 plays: an incident's messages, or a snapshot of the WAL."""

from __future__ import annotations

import time
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from mcap.writer import CompressionType, Writer

from thadam_ros.bags import mcap_format as mcap
from thadam_ros.bags.discovery import split_number
from thadam_ros.bags.latched import is_latched
from thadam_ros.bags.mcap_reader import McapSplit
from thadam_ros.bags.split import BagContents
from thadam_ros.messages.codecs import codec_for
from thadam_ros.model.batch import Channel, Message
from thadam_ros.model.errors import ThadamError
from thadam_ros.system import disk
from thadam_ros.version import VERSION
from thadam_ros.wal.latched import as_received
from thadam_ros.wal.log import Wal
from thadam_ros.wal.scan import WalFile, read_messages
from thadam_ros.wal.wal_file import LATCHED_QOS, write_whole

OTHERS_BAG = "mqtt"
"""rosbag2 plays no bag of mixed encodings, so what came from MQTT goes into this one, inside it."""
SPLIT_BYTES = 128 * 2**20

Splits = Mapping[Path, BagContents]
_Splits = dict[Path, BagContents]


def write_bag(folder: Path, name: str, messages: Iterable[Message]) -> None:
    """Write these messages as a new bag, and sync it. Its splits are named after `name`."""
    with ExitStack() as cleanup:
        outer = _BagWriter(folder, name, cleanup)
        inner = None
        for message in messages:
            if message.channel.origin and not _is_ros(message.channel):
                inner = inner or _BagWriter(folder / OTHERS_BAG, OTHERS_BAG, cleanup)
                inner.add(message)
            else:
                outer.add(message)
        for writer in filter(None, (inner, outer)):
            writer.finish()


def _is_ros(channel: Channel) -> bool:
    return codec_for(channel).dialect is not None


def join_bags(folder: Path, name: str, parts: Sequence[Path]) -> None:
    """Make one new bag of several that `write_bag` has written. It shares their files."""
    folder.mkdir()
    found = [
        (path, _contents(path))
        for part in parts
        for path in sorted(part.glob("*.mcap"), key=lambda path: split_number(path) or 0)
    ]
    splits = {}
    for number, (path, contents) in enumerate([own for own in found if own[1].counts] or found[:1]):
        disk.link_or_copy(path, split := folder / f"{name}_{number}.mcap")
        splits[split] = contents
    if inner := [part / OTHERS_BAG for part in parts if (part / OTHERS_BAG).is_dir()]:
        join_bags(folder / OTHERS_BAG, OTHERS_BAG, inner)
    finish_bag(folder, splits)


class _BagWriter:
    """One bag, a split at a time."""

    def __init__(self, folder: Path, name: str, cleanup: ExitStack) -> None:
        folder.mkdir()
        self._folder = folder
        self._name = name
        self._cleanup = cleanup
        self._splits: dict[Path, BagContents] = {}
        self._volatile: set[str] = set()

    def _begin_split(self, profile: str) -> None:
        path = self._folder / f"{self._name}_{len(self._splits)}.mcap"
        self._stream = self._cleanup.enter_context(path.open("wb"))
        self._writer = Writer(self._stream, compression=CompressionType.NONE)
        self._writer.start(profile, f"thadam_ros {VERSION}")
        self._ids: dict[tuple[Channel, bool], int] = {}
        self._size = 0
        self._contents = BagContents()
        self._splits[path] = self._contents

    def _end_split(self) -> None:
        if self._splits:
            writer: Any = self._writer
            writer.finish()
            self._stream.close()

    def add(self, message: Message) -> None:
        time, channel, payload, publish_time, sequence = message
        if not self._splits or self._size >= SPLIT_BYTES:
            self._end_split()
            self._begin_split(codec_for(channel).profile)
        id = self._ids.get((channel, is_latched(channel))) or self._register(channel)
        self._writer.add_message(id, time, payload, publish_time, sequence)
        self._size += len(payload)
        contents = self._contents
        contents.counts[channel] += 1
        contents.start = time if contents.start is None else min(contents.start, time)
        contents.end = max(contents.end or 0, time)

    def _register(self, channel: Channel) -> int:
        schema = 0
        if channel.type_name:
            definition = (channel.type_name, channel.schema_encoding, channel.schema)
            schema = self._writer.register_schema(*definition)
        metadata = {mcap.QOS_KEY: LATCHED_QOS if is_latched(channel) else ""}
        if channel.schema_encoding == "ros1msg":
            metadata = {"latching": str(int(is_latched(channel))), "md5sum": channel.type_hash}
        if channel.is_mismatched:
            metadata[mcap.MISMATCH_KEY] = "true"
        id = self._writer.register_channel(channel.topic, channel.encoding, schema, metadata)
        self._ids[channel, is_latched(channel)] = id
        if not is_latched(channel):
            self._volatile.add(channel.topic)
        return id

    def finish(self) -> None:
        if not self._splits:
            self._begin_split("ros2")
        self._end_split()
        finish_bag(self._folder, self._splits, self._volatile)


def finish_bag(bag: Path, splits: Splits, volatile: Collection[str] = ()) -> None:
    """Write a bag's metadata.yaml, and sync all of it. No player may latch `volatile` topics."""
    metadata = {"rosbag2_bagfile_information": _metadata(splits, volatile)}
    (bag / "metadata.yaml").write_text(yaml.safe_dump(metadata, sort_keys=False))
    for path in (*bag.iterdir(), bag):
        disk.sync(path)


def _metadata(splits: Splits, volatile: Collection[str]) -> dict[str, Any]:
    """Version 5, which every rosbag2 since Humble reads."""
    total = BagContents()
    for contents in splits.values():
        total.add(contents)
    channels = [channel for own in splits.values() for channel in own.counts]
    latched = {c.topic for c in channels} - {c.topic for c in channels if not is_latched(c)}
    latched -= set(volatile)
    return {
        "version": 5,
        "storage_identifier": "mcap",
        **_span(total),
        "topics_with_message_count": [
            {"topic_metadata": _topic(channel, latched), "message_count": count}
            for channel, count in total.counts.items()
        ],
        "compression_format": "",
        "compression_mode": "",
        "relative_file_paths": [split.name for split in splits],
        "files": [{"path": split.name, **_span(contents)} for split, contents in splits.items()],
    }


def _span(contents: BagContents) -> dict[str, Any]:
    return {
        "starting_time": {"nanoseconds_since_epoch": contents.start or 0},
        "duration": {"nanoseconds": (contents.end or 0) - (contents.start or 0)},
        "message_count": contents.counts.total(),
    }


def _topic(channel: Channel, latched: Collection[str]) -> dict[str, str]:
    return {
        "name": channel.topic,
        "type": channel.type_name,
        "serialization_format": channel.encoding,
        "offered_qos_profiles": LATCHED_QOS if channel.topic in latched else "",
    }


def take_snapshot(wal: Wal, root: Path, staging: Path) -> Path:
    """Keep the WAL as a bag under `root`, building it in `staging`, and return the bag's path.

    The WAL's files are hard-linked where the file system can, so this takes no time or room.
    rosbag2 plays no bag of mixed encodings, so MQTT messages go into a second bag inside it.
    """
    wal.roll()
    wal.sync()
    files = wal.closed_files()
    latched = wal.latched.messages()
    if not files and not latched:
        raise ThadamError("the WAL is empty; set wal.retain_for to keep recent messages in it")
    snapshots = root / "snapshots"
    bag = snapshots / _free_name(snapshots)
    snapshots.mkdir(exist_ok=True)
    with disk.replacing(bag, staging / bag.name) as draft:
        draft.mkdir()
        splits = _write_splits(draft, files, latched)
        if len({_is_ros(channel) for own in splits.values() for channel in own.counts}) > 1:
            splits, others = _part_by_encoding(draft, splits)
            finish_bag(draft / OTHERS_BAG, others)
        finish_bag(draft, splits)
    disk.sync(root)
    return bag


def _part_by_encoding(bag: Path, splits: _Splits) -> tuple[_Splits, _Splits]:
    """Move what is of MQTT into the inner bag, and return the splits of the outer and the inner."""
    outer: _Splits = {}
    inner: _Splits = {}
    (bag / OTHERS_BAG).mkdir()
    for split, contents in splits.items():
        if all(map(_is_ros, contents.counts)):
            outer[split] = contents
            continue
        messages = read_messages(split, {})
        split.unlink()
        is_ros = [_is_ros(stream.channel) for stream in messages.stream]
        other = bag / OTHERS_BAG / f"{OTHERS_BAG}_{len(inner)}.mcap"
        for path, own, wanted in ((split, outer, True), (other, inner, False)):
            if rows := [row for row, flag in enumerate(is_ros) if flag == wanted]:
                write_whole(path, messages.take(rows))
                own[path] = _contents(path)
    return outer, inner


def _free_name(snapshots: Path) -> str:
    stamp = time.strftime("snapshot_%Y_%m_%d-%H_%M_%S", time.gmtime())
    name = stamp
    while (snapshots / name).exists():
        name = f"{stamp}-{uuid.uuid4().hex[:4]}"
    return name


def _write_splits(bag: Path, files: Sequence[WalFile], latched: Sequence[Message]) -> _Splits:
    """Put the latched messages and then the files into `bag`, and return what each split holds."""
    splits = {}
    for number, file in enumerate(files, 1 if latched else 0):
        split = bag / f"{bag.name}_{number}.mcap"
        disk.link_or_copy(file.path, split)
        splits[split] = _contents(split)
    if not latched:
        return splits
    # Logged at the snapshot's start, or a player would wait out the hours in between.
    newest = max(message.log_time for message in latched)
    start = next((contents.start or 0 for contents in splits.values()), newest)
    first = bag / f"{bag.name}_0.mcap"
    write_whole(first, replace(as_received(latched), log_time=[start] * len(latched)))
    return {first: _contents(first), **splits}


def _contents(split: Path) -> BagContents:
    return McapSplit(split, lambda _: None).read_contents()
