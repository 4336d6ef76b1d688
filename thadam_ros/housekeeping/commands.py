"""Compaction, upload and the removal of recordings by hand, on a folder that no node owns."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from thadam_ros.config.file import PipelineFile
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.generate.pipeline_file import GENERATED_FILE
from thadam_ros.housekeeping.compaction import Compacted, Compactor, StoppedError
from thadam_ros.model.counts import Control
from thadam_ros.model.errors import IncompleteError, ThadamError, UsageError, suggest
from thadam_ros.store.catalog import Catalog
from thadam_ros.store.folder import DataFolder
from thadam_ros.store.history import folder_name
from thadam_ros.store.inventory import Backlog, Inventory
from thadam_ros.store.naming import recordings_named
from thadam_ros.store.options import ParquetOptions, SinkOptions
from thadam_ros.store.reader import FolderReader, RecordingInfo
from thadam_ros.store.records import INCIDENTS, Attachment, Changes, FileEntry, TableKey
from thadam_ros.store.unfinished import problems_left
from thadam_ros.system.disk import NoRoomError, Room
from thadam_ros.upload.destinations import SendError
from thadam_ros.upload.options import UploadOptions
from thadam_ros.upload.uploader import Uploader, check_not_inside

log = logging.getLogger(__name__)

_RETRY_SECONDS = (1, 2, 4)
_POLL_SECONDS = 0.1


@contextmanager
def owning(data_dir: Path, makes_room: bool = False) -> Iterator[Inventory]:
    """Own a data folder that exists, with all its files listed."""
    Catalog(data_dir, writable=False).close()  # It refuses what is no data folder.
    with DataFolder(data_dir, makes_room) as folder:
        inventory = Inventory(folder)
        inventory.complete()
        yield inventory


@contextmanager
def _recording_uploads(folder: DataFolder) -> Iterator[None]:
    try:
        yield
    finally:
        try:
            folder.catalog.save()
        except NoRoomError:
            log.warning("the disk is too full to record this; a second run compares each file")


def _sinks_of(folder: DataFolder) -> list[str]:
    return sorted({table.partition("/")[0] for table in folder.schemas})


def compact(data_dir: Path, portable_too: bool, control: Control) -> Compacted:
    """Merge every day of every sink."""
    with (
        owning(data_dir) as inventory,
        Compactor(inventory, Room(data_dir), control.stop) as compactor,
    ):
        folder = inventory.folder
        configs = _sink_options(folder)
        days = [(sink, day) for sink in _sinks_of(folder) for day in inventory.all_days(sink)]
        portable = {
            folder_name(table, number)
            for table, versions in folder.schemas.items()
            for number, version in enumerate(versions, 1)
            if version.dialect.is_portable and not portable_too
        }
        chosen = [(sink, day) for sink, day in days if day.rpartition("/")[0] not in portable]
        if len(chosen) < len(days):
            log.info("Iceberg may refer to the portable tables' files; --portable-too merges them")
        with suppress(StoppedError):
            for number, (sink, day) in enumerate(chosen):
                control.progress(number / len(chosen), 0)
                compactor.compact(day, configs.get(sink, ParquetOptions()))
        compactor.done.problems += map(str, problems_left(folder))
        return compactor.done


def _sink_options(folder: DataFolder) -> dict[str, ParquetOptions]:
    """Each sink's options, by the pipeline that the folder keeps, if it keeps one."""
    if settings := folder.catalog.live_settings():
        # Its steps do not matter here, and may be of a package that is not installed.
        options = PipelineFile.model_validate(settings.pipeline["options"] | {"transforms": []})
    elif (folder.root / GENERATED_FILE).exists():
        options = Pipeline.load(folder.root / GENERATED_FILE).options
    else:
        return {}
    return {sink.id: sink.config for sink in options.sinks if isinstance(sink, SinkOptions)}


class Uploaded(NamedTuple):
    """What one pass has sent, and a line on each thing that the URL still lacks."""

    sent: Backlog
    problems: list[str]


def upload(data_dir: Path, options: UploadOptions, control: Control) -> Uploaded:
    """Send all that the URL does not have."""
    check_not_inside(options, data_dir)
    with owning(data_dir, makes_room=True) as inventory, _recording_uploads(inventory.folder):
        sinks = _sinks_of(inventory.folder)
        if options.source and options.source not in sinks:
            remedy = suggest(options.source, sinks)
            raise UsageError(f"there is no sink {options.source!r}; {remedy}")
        uploader = Uploader(
            inventory, options, options.areas(sinks), control.stop, is_one_pass=True
        )
        # On a thread, so that Ctrl-C need not wait for a slow file.
        with ThreadPoolExecutor(1) as pool, closing(uploader):
            sending = pool.submit(_send_all, uploader, control.stop)
            while not control.stop.is_set() and not wait([sending], _POLL_SECONDS).done:
                pass
        if not control.stop.is_set():
            sending.result()
        left = problems_left(inventory.folder)
        for line in left:
            log.warning("%s", line)
        return Uploaded(uploader.sent, [*uploader.problems.values(), *map(str, left)])


def _send_all(uploader: Uploader, stop: threading.Event) -> None:
    pauses = iter(_RETRY_SECONDS)
    while True:
        try:
            if not uploader.step():
                return
            pauses = iter(_RETRY_SECONDS)
        except SendError as error:
            pause = next(pauses, None)
            if pause is None or stop.wait(pause):
                raise ThadamError(
                    f"{uploader.options.url} cannot be written to: {error}; run again to go on"
                ) from error


@dataclass(frozen=True)
class Removal:
    """One recording, and what of it would be deleted."""

    recording: RecordingInfo
    tables: list[TableKey]
    files: list[FileEntry]
    incidents: list[Attachment]
    unsent: int
    """How many of its files and incidents wait for some upload."""


def plan_removal(inventory: Inventory, names: Sequence[str]) -> list[Removal]:
    """What removing these recordings would delete. Each name must mean just one."""
    folder = inventory.folder
    recordings = FolderReader(folder.root).recordings()
    chosen = {}
    for name in names:
        found = recordings_named(recordings, name)
        if len(found) > 1:
            raise UsageError(
                f"{name} could be {', '.join(info.name for info in found)}; name the one"
            )
        (info,) = found
        # Or else a second `remove run_1` would take run_10.
        if not info.is_named(name) and info.name.startswith(name):
            raise UsageError(f"{name} is only the start of {info.name}; to remove that, name it")
        chosen[info.epoch] = info
    keys = folder.catalog.checkpoints()
    states = inventory.outbox.states
    plans = []
    for epoch, info in chosen.items():
        tables = [key for key in keys if key.epoch == epoch]
        files = [file for key in tables for file in folder.catalog.files(key)]
        incidents = [own for own in folder.catalog.attachments_of(epoch) if own.area == INCIDENTS]
        paths = [own.path for own in files] + [own.path for own in incidents]
        plans.append(Removal(info, tables, files, incidents, sum(map(bool, map(states, paths)))))
    return plans


def remove(folder: DataFolder, plans: Sequence[Removal]) -> None:
    """Delete them in one commit. Live capture keeps its cursors, or the WAL would refill it."""
    live = folder.catalog.live_settings()
    for plan in plans:
        if live and live.epoch == plan.recording.epoch:
            paths = [own.path for own in plan.files] + [own.path for own in plan.incidents]
            folder.add(Changes(deleted_files=paths))
        else:
            folder.forget(plan.tables, [plan.recording.epoch])
    folder.commit()
    folder.catalog.save()
    for problem in folder.stuck_problems():
        raise IncompleteError(problem)
