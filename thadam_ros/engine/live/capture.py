"""Live capture without its sources: the WAL, the tables behind it, and their thread."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.live.live_tables import SETTINGS_NOTE, LiveTables, live_plans
from thadam_ros.engine.live.topic_counts import TOPICS_NOTE, TopicCount, add_counts, as_dropped
from thadam_ros.engine.tables.schemas import check_schemas
from thadam_ros.generate.automatic import AutoDatasets
from thadam_ros.model.batch import START
from thadam_ros.model.errors import ThadamError
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.system import disk
from thadam_ros.wal.log import Wal
from thadam_ros.wal.queue import WalQueue
from thadam_ros.wal.snapshot import take_snapshot
from thadam_ros.wal.spool import Spool

log = logging.getLogger(__name__)

EPOCH_NOTE = "live_epoch"
_TICK_SECONDS = 5.0
_WAKE_BYTES = 6 * 2**20
_STOP_SECONDS = 4.0
"""Launch sends SIGTERM five seconds after SIGINT."""
_FLUSH_SECONDS = 60.0


def open_tables(
    folder: DataFolder, wanted: Pipeline | None, sim_time: bool = False
) -> tuple[Wal, LiveTables]:
    """Recover the WAL and the tables. If the settings changed, the backlog gets the old ones.

    With no `wanted` pipeline, the one that the folder remembers goes on.
    """
    stored = folder.note(SETTINGS_NOTE)
    former = Pipeline.restore(stored) if stored else None
    first = former or wanted
    if first is None:
        raise ThadamError(f"{folder.root} has never been used for live capture")
    automatic = None
    if any(_is_automatic(pipeline) for pipeline in (former, wanted)):
        automatic = AutoDatasets(folder.root, sim_time)

    def complete(pipeline: Pipeline) -> Pipeline:
        return automatic.merged(pipeline) if automatic and _is_automatic(pipeline) else pipeline

    current = complete(wanted) if wanted else first
    is_changed = former is not None and _shape(former) != _shape(current)
    if former and is_changed:
        # The old settings have one chance at the backlog, which a full sink must not cost them.
        former = former.with_sink_options({"max_disk": None})
    check_schemas(folder, live_plans(current) if wanted else ())
    counted = (folder.note(TOPICS_NOTE) or {}).get("cursor", START)
    wal = Wal(
        folder.root / "wal", current.options.wal, current.options.pipeline.min_free_disk, counted
    )
    if not folder.note(EPOCH_NOTE):
        folder.set_note(EPOCH_NOTE, os.urandom(16).hex())
    tables = LiveTables(
        folder, wal, bytes.fromhex(folder.note(EPOCH_NOTE)), former or current, automatic
    )
    _salvage(Spool(wal, folder.note(EPOCH_NOTE)), wal, tables, may_drop=wanted is not None)
    if former and wanted:
        if is_changed:
            log.info("the pipeline has changed; its backlog is finished under the old settings")
            tables.advance()
            current = complete(wanted)
        tables.adopt(current)
    tables.commit(())
    if not folder.catalog.note(EPOCH_NOTE):
        raise ThadamError(
            f"nothing can be written to {folder.root}; check its room and permissions"
        )
    return wal, tables


def _salvage(spool: Spool, wal: Wal, tables: LiveTables, may_drop: bool) -> None:
    """Take in what was waiting for the disk when the last process ended, making room if need be."""
    refused_at = None
    while True:
        try:
            spool.salvage()
            return
        except (OSError, disk.NoRoomError) as error:
            why = str(error)
        if refused_at == wal.end:
            break
        refused_at = wal.end
        wal.roll()
        tables.advance()
        tables.commit(tables.tables)
        tables.trim()
    if not may_drop:
        tables.discard()
        raise ThadamError(f"messages still wait in {spool.folder}; make room and try again: {why}")
    tables.count_dropped(dropped := spool.abandon())
    log.warning("%d messages from before the restart are dropped: %s", dropped.total(), why)


def _is_automatic(pipeline: Pipeline | None) -> bool:
    return bool(pipeline and pipeline.ros_source and pipeline.ros_source.config.auto_datasets)


def _shape(pipeline: Pipeline) -> object:
    """All that decides which rows the WAL's messages give."""
    return pipeline.config_hash, pipeline.node_id, pipeline.ros_source


class Capture:
    """Sources put entries into `intake`, and keep their own counts in `counts`."""

    def __init__(self, pipeline: Pipeline, data_dir: Path, sim_time: bool = False) -> None:
        self.counts: dict[str, TopicCount] = {}
        self._working, self._wake = threading.Lock(), threading.Event()
        self._stopping = False
        self._read = 0
        with ExitStack() as cleanup:
            self.folder = cleanup.enter_context(DataFolder(data_dir))
            self.wal, self.tables = open_tables(self.folder, pipeline, sim_time)
            cleanup.pop_all()
        self.free_bytes = disk.free_bytes(self.folder.root)
        self._wake_bytes = min(_WAKE_BYTES, self.wal.options.max_disk // 16)
        spool = Spool(self.wal, self.folder.note(EPOCH_NOTE))
        self.intake = WalQueue(self.wal, spool, self._on_write)
        self.tables.session_counts = self._session_counts
        self._thread = threading.Thread(target=self._work, name="thadam-tables", daemon=True)
        self._thread.start()

    def _session_counts(self) -> dict[str, TopicCount]:
        return add_counts(self.counts, as_dropped(self.intake.dropped()))

    def _on_write(self) -> None:
        if self.wal.appended - self._read >= self._wake_bytes:
            self._wake.set()

    def _work(self) -> None:
        while not self._stopping:
            self._wake.clear()
            self._read = self.wal.appended
            with self._working:
                try:
                    self.tables.advance()
                    self.tables.commit_due()
                    self.tables.trim()
                    self.free_bytes = disk.free_bytes(self.folder.root)
                except Exception as error:  # Capture goes on, and the WAL keeps the backlog.
                    self.tables.warn(f"tables cannot be built for now: {error!r} [table.failed]")
            next_due = min((table.due_at for table in self.tables.tables), default=float("inf"))
            if not self._stopping:
                self._wake.wait(min(max(next_due - time.monotonic(), 0.01), _TICK_SECONDS))

    def flush(self, timeout: float = _FLUSH_SECONDS) -> list[str]:
        """Put all that has been received into finished files. Returns what stood in the way."""
        deadline = time.monotonic() + timeout
        if not self.intake.wait(timeout / 2):
            return ["the WAL is not keeping up [wal.stalled]"]
        if not self._working.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return ["the tables are still busy with their backlog"]
        try:
            self.tables.advance(retry=True)
            self.tables.commit(self.tables.tables)
            self.tables.trim()
        except OSError as error:
            return [str(error)]
        finally:
            self._working.release()
        troubles = [f"{t.plan.name}: {t.trouble}" for t in self.tables.tables if t.trouble]
        return troubles + ["some files could not be put in place"] * self.folder.owes_files

    def snapshot(self) -> Path:
        self.intake.wait(_FLUSH_SECONDS)
        with self._working:
            return take_snapshot(self.wal, self.folder.root, self.folder.root / STAGING)

    def stop(self) -> int:
        """Commit what can be in the time that launch allows, and return the exit status."""
        self._stopping, troubles = True, ["the disk did not answer in time"]
        self.tables.deadline = time.monotonic() + _STOP_SECONDS * 0.6
        self._wake.set()

        def finish() -> None:
            is_written = self.intake.close(_STOP_SECONDS / 2)
            self.wal.roll()
            self._thread.join()
            found = self.flush(_STOP_SECONDS)
            if not found and time.monotonic() > self.tables.deadline and self.wal.files:
                found = ["there was no time to finish the backlog"]
            if not is_written:
                found.append("the disk was too slow for the last messages [wal.stalled]")
            self.tables.discard()
            self.folder.close()
            troubles[:] = found

        # On its own thread, so that a stalled disk cannot keep the process from ending.
        closer = threading.Thread(target=finish, name="thadam-stop", daemon=True)
        closer.start()
        closer.join(_STOP_SECONDS)
        for trouble in troubles:
            log.error("%s; the rest is kept for the next start or `thadam recover`", trouble)
        if troubles and self.intake.queued:
            log.error("messages that had not reached the disk will not outlast a reboot")
        if not troubles:
            rows = sum(table.checkpoint.counts.written for table in self.tables.tables)
            log.info("stopped; %d rows have been written to %s", rows, self.folder.root)
        return 1 if troubles else 0
