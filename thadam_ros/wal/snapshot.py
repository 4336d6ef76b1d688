"""Keeping the retained WAL as an ordinary rosbag2 folder."""

from __future__ import annotations

import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import yaml

from thadam_ros.bags.mcap_reader import McapSplit
from thadam_ros.bags.split import BagContents
from thadam_ros.model.errors import ThadamError
from thadam_ros.system import disk
from thadam_ros.wal.log import Wal
from thadam_ros.wal.wal_file import LATCHED_QOS, write_whole


def take_snapshot(wal: Wal, root: Path, staging: Path) -> Path:
    """Keep the WAL as a bag under `root`, building it in `staging`, and return the bag's path.

    The WAL's files are hard-linked where the file system can, so this takes no time or room.
    """
    wal.roll()
    wal.sync()
    files = wal.closed_files()
    latched = wal.latched_before(files[0].first_frame if files else 2**62)
    if not files and not latched:
        raise ThadamError("the WAL is empty; set wal.retain_for to keep recent messages in it")
    stamp = base = time.strftime("snapshot_%Y_%m_%d-%H_%M_%S", time.gmtime())
    while (root / "snapshots" / base).exists():
        base = f"{stamp}-{uuid.uuid4().hex[:4]}"
    draft = staging / base
    draft.mkdir()
    try:
        splits = [draft / f"{base}_{n}.mcap" for n in range(len(files) + bool(latched))]
        for file, split in zip(files, splits[bool(latched) :], strict=True):
            try:
                os.link(file.path, split)
            except OSError:
                shutil.copyfile(file.path, split)
        surveys = [McapSplit(split, lambda _: None).survey() for split in splits[bool(latched) :]]
        if latched:
            # Logged at the snapshot's start, or a player would wait out the hours in between.
            start = surveys[0].start if surveys else max(entry[0] for entry in latched)
            write_whole(splits[0], [(start or 0, *entry[1:]) for entry in latched])
            surveys.insert(0, McapSplit(splits[0], lambda _: None).survey())
        topics = {entry[4].channel.topic for entry in wal.latched_before(2**62)}
        metadata = {"rosbag2_bagfile_information": _metadata(splits, surveys, topics)}
        (draft / "metadata.yaml").write_text(yaml.safe_dump(metadata, sort_keys=False))
        for path in (*draft.iterdir(), draft):
            disk.sync(path)
        (root / "snapshots").mkdir(exist_ok=True)
        os.rename(draft, root / "snapshots" / base)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for folder in (root / "snapshots", root):
        disk.sync(folder)
    return root / "snapshots" / base


def _metadata(splits: list[Path], surveys: list[BagContents], latched: set[str]) -> dict[str, Any]:
    """Version 5, which every rosbag2 since Humble reads."""

    def span(survey: BagContents) -> dict[str, Any]:
        return {
            "starting_time": {"nanoseconds_since_epoch": survey.start or 0},
            "duration": {"nanoseconds": (survey.end or 0) - (survey.start or 0)},
            "message_count": survey.counts.total(),
        }

    total = BagContents()
    for survey in surveys:
        total.add(survey)
    topics = [
        {
            "topic_metadata": {
                "name": channel.topic,
                "type": channel.type_name,
                "serialization_format": channel.encoding,
                "offered_qos_profiles": LATCHED_QOS if channel.topic in latched else "",
            },
            "message_count": count,
        }
        for channel, count in total.counts.items()
    ]
    return {
        "version": 5,
        "storage_identifier": "mcap",
        **span(total),
        "topics_with_message_count": topics,
        "compression_format": "",
        "compression_mode": "",
        "relative_file_paths": [split.name for split in splits],
        "files": [{"path": s.name, **span(v)} for s, v in zip(splits, surveys, strict=True)],
    }
