"""Cutting an incident out of a log, and having a data folder's next commit put it in place."""

from __future__ import annotations

import heapq
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Protocol

from thadam_ros.bags.latched import LatchedMessages
from thadam_ros.bags.split import Wanted
from thadam_ros.config.topics import TopicSelection
from thadam_ros.incidents.triggers import Window
from thadam_ros.model.batch import Channel, Message, MessageBatch, RecordingId
from thadam_ros.model.options import digest
from thadam_ros.model.times import format_time
from thadam_ros.store.attachments import Incident
from thadam_ros.store.folder import Folder
from thadam_ros.store.records import EPISODE_KEY, FACTS_FILE, INCIDENTS, Attachment, Changes
from thadam_ros.system import disk
from thadam_ros.wal.bag_folder import join_bags, write_bag
from thadam_ros.wal.received import Route, is_event

_PARTS = "state/episodes"


class Log(Protocol):
    """What an incident is cut from: the WAL, the ring or a bag."""

    def route(self, channel: Channel) -> Route | None:
        """Where the node stores a channel of this log."""

    def latched(self, window: Window) -> list[Message]:
        """The last latched messages from before the window."""

    def batches(self, window: Window, wanted: Wanted) -> Iterator[MessageBatch]:
        """The wanted messages in the window, and any others that are on its clock."""

    def has_all(self, window: Window) -> bool:
        """Whether it is known to have lacked nothing of the window, once that has been read."""


class NewIncident(NamedTuple):
    """An incident that has been cut. `path` is relative to the data folder."""

    path: str
    facts: Incident


def key_of(window: Window, recording: RecordingId) -> str:
    """A hash of all that decides what an incident holds."""
    when = (window.fired, window.start, window.end, window.after_position)
    key = digest(recording.epoch.hex(), window.trigger, when, window.topics)[:16]
    return EPISODE_KEY * window.is_episode + key


def stage_incident(
    folder: Folder,
    recording: RecordingId,
    window: Window,
    selection: TopicSelection,
    logs: Sequence[Log],
) -> NewIncident:
    """Write a window's bag, with the topics that the selection gives it."""
    key = key_of(window, recording)
    name = _free_name(folder, window, key)
    draft = folder.new_staged_bag()
    try:
        if window.parts:
            write_part(folder.root, window, window.end, selection, logs)
            window.is_whole &= all(map(Path.is_dir, _parts(folder.root, window)))
            join_bags(draft, name, _parts(folder.root, window))
        else:
            write_bag(draft, name, messages_in(window, selection, logs))
            window.is_whole &= all(log.has_all(window) for log in logs)
        times = (window.fired, window.start, window.end)
        incident = Incident(
            window.trigger,
            *times,
            window.is_whole,
            recording.name,
            key,
            window.tags,
            window.released,
        )
        disk.replace_file(draft / FACTS_FILE, incident.encode())
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    path = f"{INCIDENTS}/{name}"
    attachment = Attachment(path, recording.epoch.hex(), disk.bytes_under(draft, ""), key)
    folder.add(Changes(attachments={str(draft.relative_to(folder.root)): attachment}))
    return NewIncident(path, incident)


def write_part(
    root: Path, window: Window, until: int, selection: TopicSelection, logs: Sequence[Log]
) -> None:
    """Write a long episode ahead, up to this log time, so that the logs need not keep that."""
    part = replace(window.rest, end=until)
    path = _folder_of_parts(root, window) / str(window.parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path, ignore_errors=True)  # A crash may have come before its commit.
    with disk.replacing(path, path.parent / uuid.uuid4().hex) as draft:
        write_bag(draft, "part", messages_in(part, selection, logs))
    for parent in path.parents[1:3]:
        disk.sync(parent)
    window.is_whole &= all(log.has_all(part) for log in logs)
    window.parts += 1
    window.written_until = until


def remove_parts(root: Path, kept: Iterable[Window]) -> None:
    """Remove those of all episodes but these, once their incidents are in place."""
    for path in {*(root / _PARTS).glob("*")} - {_folder_of_parts(root, own) for own in kept}:
        shutil.rmtree(path, ignore_errors=True)


def _folder_of_parts(root: Path, window: Window) -> Path:
    return root / _PARTS / digest(window.trigger, window.fired, window.after_position)[:16]


def _parts(root: Path, window: Window) -> list[Path]:
    return [_folder_of_parts(root, window) / str(number) for number in range(window.parts)]


def messages_in(
    window: Window, selection: TopicSelection, logs: Sequence[Log]
) -> Iterator[Message]:
    """What a window's bag holds: the last latched messages before it, and then those within it."""

    def is_wanted(log: Log, channel: Channel) -> bool:
        route = log.route(channel)
        if route is None or route is Route.NOWHERE or is_event(channel):
            return False
        return selection.is_in_incident(window.topics, channel, route)

    def inside(log: Log) -> Iterator[Message]:
        wanted = cache(partial(is_wanted, log))
        for batch in log.batches(window, wanted):
            yield from batch.between(window.start, window.end).on(wanted).messages()

    earlier = () if window.parts else logs
    latched = (own for log in earlier for own in log.latched(window) if is_wanted(log, own.channel))
    # Logged at the window's start, or a player would wait out the hours in between.
    yield from (own._replace(log_time=window.start) for own in LatchedMessages(latched).messages())
    yield from heapq.merge(*map(inside, logs), key=attrgetter("log_time"))


def time_in_name(log_time: int) -> str:
    """A time as the name of a bag has it."""
    return format_time(log_time).replace("-", "").replace(":", "")


def _free_name(folder: Folder, window: Window, key: str) -> str:
    """Simulated clocks come to the same times again and again, so a name may be taken."""
    time = time_in_name(window.fired)
    path = f"{INCIDENTS}/{time}_{window.trigger}"
    known = (*folder.catalog.attachments(INCIDENTS), *folder.pending_attachments())
    is_taken = (folder.root / path).exists() or any(other.path == path for other in known)
    return f"{time}{f'-{key.removeprefix(EPISODE_KEY)[:8]}' * is_taken}_{window.trigger}"
