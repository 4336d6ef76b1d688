"""Writing an incident's bag, and having a data folder's next commit put it in place."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable
from itertools import chain

from thadam_ros.incidents.triggers import Window
from thadam_ros.model.batch import Message, RecordingId
from thadam_ros.model.options import digest
from thadam_ros.model.times import format_time
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.incidents import FACTS_FILE, Incident
from thadam_ros.store.records import INCIDENTS, Attachment
from thadam_ros.system import disk
from thadam_ros.wal.bag_folder import write_bag


def key_of(window: Window, recording: RecordingId) -> str:
    """A hash of all that decides what an incident holds."""
    when = (window.fired, window.start, window.end, window.after_position)
    return digest(recording.epoch.hex(), window.trigger, when, window.topics)[:16]


def stage_incident(
    folder: DataFolder,
    recording: RecordingId,
    window: Window,
    latched: Iterable[Message],
    messages: Iterable[Message],
    is_complete: Callable[[], bool],
) -> tuple[str, Incident]:
    """Return its path and its facts. `is_complete` is asked once the messages have been read."""
    key = key_of(window, recording)
    name = _free_name(folder, window, key)
    draft = folder.new_staged_bag()
    # Logged at the window's start, or a player would wait out the hours in between.
    first = (message._replace(log_time=window.start) for message in latched)
    try:
        write_bag(draft, name, chain(first, messages))
        times = (window.fired, window.start, window.end)
        incident = Incident(window.trigger, *times, is_complete(), recording.name, key)
        disk.replace_file(draft / FACTS_FILE, incident.encode())
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    path = f"{INCIDENTS}/{name}"
    attachment = Attachment(path, recording.epoch.hex(), disk.bytes_under(draft, ""), key)
    folder.pending.attachments[str(draft.relative_to(folder.root))] = attachment
    return path, incident


def _free_name(folder: DataFolder, window: Window, key: str) -> str:
    """Simulated clocks come to the same times again and again, so a name may be taken."""
    time = format_time(window.fired).replace("-", "").replace(":", "")
    path = f"{INCIDENTS}/{time}_{window.trigger}"
    known = (*folder.catalog.attachments(INCIDENTS), *folder.pending.attachments.values())
    is_taken = (folder.root / path).exists() or any(other.path == path for other in known)
    return f"{time}{f'-{key[:8]}' * is_taken}_{window.trigger}"
