"""Live capture without its sources: the queue before the WAL, and the thread of the tables."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.live.builder import TableBuilder
from thadam_ros.store.folder import STAGING, DataFolder
from thadam_ros.store.records import FileEntry, RunState
from thadam_ros.system import disk
from thadam_ros.wal.queue import WalQueue
from thadam_ros.wal.snapshot import take_snapshot

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 5.0
_WAKE_BYTES = 6 * 2**20
"""Once the WAL has grown by this much, the tables do not wait for their next turn."""
_STOP_SECONDS = 4.0
"""Launch sends SIGTERM five seconds after SIGINT."""
_BACKLOG_SECONDS = 2.4
"""How much of that may go to reading the backlog, which leaves time to commit it."""
_FLUSH_SECONDS = 60.0


class Capture:
    """Owns a data folder, and turns the messages that sources put into `queue` into its tables.

    `start` has a thread call `step`. Without it, tables are built only when the caller asks.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        data_dir: Path,
        on_file: Callable[[FileEntry], None] = lambda file: None,
    ) -> None:
        with ExitStack() as cleanup:
            self.folder = cleanup.enter_context(DataFolder(data_dir))
            self.builder = TableBuilder(self.folder, pipeline, on_file)
            cleanup.pop_all()
        self.wal = self.builder.wal
        self.topics = self.builder.topics
        self.free_bytes = disk.free_bytes(self.folder.root)
        self.error: str | None = None
        """Why the tables' thread failed at its last turn."""
        self._is_removed = False
        self._building = threading.Lock()
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._appended_at_step = 0
        self._wake_bytes = min(_WAKE_BYTES, self.wal.options.max_disk // 16)
        self._thread = threading.Thread(target=self._work, name="thadam-tables", daemon=True)
        self.queue = WalQueue(self.wal, self.builder.spool, self.topics, self._on_write)

    def start(self, stop: threading.Event) -> None:
        """Build the tables in the background from now on. If the folder is removed, set `stop`."""
        self._stop = stop
        self._thread.start()

    def step(self) -> None:
        """Take one turn at the tables, on the caller's thread."""
        self._appended_at_step = self.wal.appended
        with self._building:
            self.builder.step()
            self.free_bytes = disk.free_bytes(self.folder.root)

    def _on_write(self) -> None:
        if self.wal.appended - self._appended_at_step >= self._wake_bytes:
            self._wake.set()

    def _work(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            if self._check_removed():
                self._stop.set()
                return
            try:
                self.step()
                self.error = None
            except Exception as error:  # Capture goes on, and the WAL keeps the backlog.
                self.error = f"tables cannot be built for now: {error!r} [table.failed]"
                self.builder.live.warn(self.error)
                self._stopping.wait(_LONGEST_PAUSE_SECONDS)
                continue
            if not self._stopping.is_set():
                self._wake.wait(self._pause())

    def _check_removed(self) -> bool:
        with suppress(OSError):  # A disk that fails is another matter, and is reported as one.
            self._is_removed = self.folder.is_removed() or not self.wal.folder.is_dir()
        return self._is_removed

    def _pause(self) -> float:
        """The seconds until there is something to do."""
        if not (self.builder.lister.is_done or self.folder.pending):
            return _SHORTEST_PAUSE_SECONDS
        due_at = min((table.due_at for table in self.builder.tables), default=math.inf)
        return min(max(due_at - time.monotonic(), _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    def flush(self, timeout: float = _FLUSH_SECONDS) -> list[str]:
        """Put all that has been received into finished files. Returns what stood in the way."""
        deadline = time.monotonic() + timeout
        if not self.queue.wait(timeout / 2):
            return ["the WAL is not keeping up [wal.stalled]"]
        if not self._building.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return ["the tables are still busy with their backlog"]
        try:
            return self.builder.flush()
        except OSError as error:
            return [str(error)]
        except Exception as error:
            return [f"{error!r} [table.failed]"]
        finally:
            self._building.release()

    def snapshot(self) -> Path:
        """Keep what the WAL retains as a bag, and return its path."""
        self.queue.wait(_FLUSH_SECONDS)
        with self._building:
            return take_snapshot(self.wal, self.folder.root, self.folder.root / STAGING)

    def stop(self) -> int:
        """Commit what can be in the time that launch allows, and return the exit status."""
        self._stopping.set()
        self.builder.follower.deadline.set(_BACKLOG_SECONDS)
        self._wake.set()

        # On its own thread, so that a stalled disk cannot keep the process from ending.
        outcomes: list[list[str]] = []
        closer = threading.Thread(
            target=lambda: outcomes.append(self._close()), name="thadam-stop", daemon=True
        )
        closer.start()
        closer.join(_STOP_SECONDS)
        errors = outcomes[0] if outcomes else ["the disk did not answer in time"]
        if self._is_removed:
            log.error(
                "%s or its wal folder was removed during capture, and what was not yet in "
                "finished files may be lost; start again [disk.removed]",
                self.folder.root,
            )
            return 1
        if not errors:
            rows = sum(table.checkpoint.counts.written for table in self.builder.tables)
            log.info("stopped; %d rows have been written to %s", rows, self.folder.root)
            return 0
        for error in errors:
            log.error("%s; the rest is kept for the next start or `thadam recover`", error)
        if self.queue.queued_bytes:
            log.error("messages that had not reached the disk will not outlast a reboot")
        return 1

    def _close(self) -> list[str]:
        is_written = self.queue.close(_STOP_SECONDS / 2)
        self.wal.roll()
        if self._thread.is_alive():
            self._thread.join()
        if self._check_removed() and self.folder.is_removed():
            self.folder.close()
            return []
        errors = self.flush(_STOP_SECONDS)
        if not errors and self.builder.follower.slowest() < self.wal.end:
            errors.append("there was no time to finish the backlog")
        if not is_written:
            errors.append("the disk was too slow for the last messages [wal.stalled]")
        with self._building:
            self.builder.close(RunState.FAILED if errors else RunState.STOPPED)
        self.folder.close()
        return errors
