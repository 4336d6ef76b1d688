"""Keeping the retained WAL as an ordinary rosbag2 folder."""

from __future__ import annotations

import os
import shutil
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from thadam_ros.bags.mcap_reader import McapSplit
from thadam_ros.bags.split import BagContents
from thadam_ros.model.batch import Message
from thadam_ros.model.errors import ThadamError
from thadam_ros.system import disk
from thadam_ros.wal.bag_folder import OTHERS_BAG, finish_bag
from thadam_ros.wal.latched import as_received
from thadam_ros.wal.log import Wal
from thadam_ros.wal.reader import WalFile
from thadam_ros.wal.repair import read_messages
from thadam_ros.wal.wal_file import write_whole

_Splits = dict[Path, BagContents]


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
    draft = staging / _free_name(snapshots)
    draft.mkdir()
    try:
        splits = _write_splits(draft, files, latched)
        encodings = {channel.encoding for own in splits.values() for channel in own.counts}
        if len(encodings) > 1:
            splits, others = _part_by_encoding(draft, splits)
            finish_bag(draft / OTHERS_BAG, others)
        finish_bag(draft, splits)
        snapshots.mkdir(exist_ok=True)
        os.rename(draft, snapshots / draft.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    disk.sync(snapshots)
    disk.sync(root)
    return snapshots / draft.name


def _part_by_encoding(bag: Path, splits: _Splits) -> tuple[_Splits, _Splits]:
    """Move what is not CDR into the inner bag, and return the splits of the outer and the inner."""
    outer: _Splits = {}
    inner: _Splits = {}
    (bag / OTHERS_BAG).mkdir()
    for split, contents in splits.items():
        if all(channel.encoding == "cdr" for channel in contents.counts):
            outer[split] = contents
            continue
        messages = read_messages(split, {})
        split.unlink()
        is_ros = [stream.channel.encoding == "cdr" for stream in messages.stream]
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
