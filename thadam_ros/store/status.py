"""The file through which a running node tells `thadam status` how it is.

The node holds a lock on it for as long as it runs. It is written over in place and never synced, so
that a month of seconds does not wear the disk.
"""

from __future__ import annotations

import fcntl
import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OK = 0
WARN = 1
ERROR = 2
LEVEL_NAMES = ("OK", "WARN", "ERROR")
STATUS_FILE = "state/status.json"
_STALE_SECONDS = 5.0
_READS = 10
_RETRY_SECONDS = 0.02

Figures = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Condition:
    """One status of `/diagnostics`."""

    name: str
    level: int
    message: str
    values: dict[str, Any]


class StatusFile:
    """The node's side of the file."""

    def __init__(self, root: Path) -> None:
        self._fd = os.open(root / STATUS_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        self._size = os.fstat(self._fd).st_size
        self._lock = threading.Lock()
        self.write("", [Condition("capture", WARN, "starting", {})], {})
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def write(self, node_id: str, conditions: list[Condition], figures: Figures) -> None:
        """Say how the node is now. If that fails, readers find the file stale."""
        plain = [vars(condition) for condition in conditions]
        facts = {
            "at": time.monotonic(),
            "node_id": node_id,
            "conditions": plain,
            "figures": figures,
        }
        data = json.dumps(facts).encode().ljust(self._size)
        self._size = len(data)
        with self._lock, suppress(OSError):
            os.pwrite(self._fd, data, 0)

    def close(self) -> None:
        """Say that no node is running."""
        with self._lock:
            os.close(self._fd)
            self._fd = -1


@dataclass(frozen=True)
class NodeStatus:
    """What a running node last said."""

    node_id: str
    conditions: list[Condition]
    figures: Figures = field(default_factory=dict)


def is_node_running(root: Path) -> bool:
    """Whether a node is running on a folder."""
    try:
        with (root / STATUS_FILE).open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except BlockingIOError:
        return True
    return False


def read_status(root: Path) -> NodeStatus | None:
    """The status of the node that is running on a folder, or None if there is none."""
    if not is_node_running(root):
        return None
    with (root / STATUS_FILE).open("rb", buffering=0) as stream:
        for _ in range(_READS):
            stream.seek(0)
            with suppress(ValueError, LookupError, TypeError):  # It was being written.
                facts = json.loads(stream.read())
                if time.monotonic() - facts["at"] < _STALE_SECONDS:
                    conditions = [Condition(**condition) for condition in facts["conditions"]]
                    return NodeStatus(facts["node_id"], conditions, facts.get("figures", {}))
            time.sleep(_RETRY_SECONDS)
    message = "the node is running, but has stopped reporting; check its log and the disk"
    return NodeStatus("", [Condition("capture", ERROR, message, {})])
