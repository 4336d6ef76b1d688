"""What an MQTT source subscribes to, and what it remembers of that between restarts.

Subscriptions do not overlap, since some brokers send a copy for each that matches.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from xxhash import xxh3_64_intdigest

from thadam_ros.system import disk

_MAX_TOPICS = 2**16


def without_overlaps(filters: Mapping[str, int]) -> dict[str, int]:
    """Filters, with their QoS, that cover all of these. Two that overlap become one wider one."""
    cover = dict(filters)
    while pair := next((pair for pair in combinations(cover, 2) if _overlap(*pair)), None):
        qos = max(cover.pop(name) for name in pair)
        wider = _covering(*pair)
        cover[wider] = max(qos, cover.get(wider, 0))
    return cover


def _overlap(first: str, second: str) -> bool:
    if first.startswith("$") != second.startswith("$"):
        return False  # No wildcard matches a topic of the broker's own.
    levels = first.split("/")
    others = second.split("/")
    for level, other in zip(levels, others, strict=False):
        if "#" in (level, other):
            return True
        if level != other and "+" not in (level, other):
            return False
    shorter, longer = sorted((levels, others), key=len)
    return longer[len(shorter) :] in ([], ["#"])


def _covering(first: str, second: str) -> str:
    levels = first.split("/")
    others = second.split("/")
    merged: list[str] = []
    for level, other in zip(levels, others, strict=False):
        if "#" in (level, other):
            return "/".join([*merged, "#"])
        merged.append(level if level == other else "+")
    return "/".join(merged if len(levels) == len(others) else [*merged, "#"])


class SourceMemory:
    """The filters that the broker's session has, and a hash of each topic's last payload.

    Losing it costs no message: a retained one is then stored once more.
    """

    def __init__(self, path: Path) -> None:
        self.filters: list[str] = []
        self._path = path
        self._last: dict[str, int] = {}
        self._saved = b""
        self._lock = threading.Lock()
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(path.read_bytes())
            self.filters = list(map(str, saved["filters"]))
            self._last = dict(saved["last"])

    def is_news(self, topic: str, payload: bytes, is_retained: bool, was_queued: bool) -> bool:
        """Take note of a message. False if it is only the broker repeating a retained one.

        With `was_queued`, the broker has kept the topic's messages for us while we were away.
        """
        digest = xxh3_64_intdigest(payload)
        with self._lock:
            last = self._last.pop(topic, None)
            is_repeat = last == digest or (was_queued and last is not None)
            self._last[topic] = digest
            if len(self._last) > _MAX_TOPICS:
                del self._last[next(iter(self._last))]
        return not (is_retained and is_repeat)

    def save(self) -> None:
        """Write it to its file. Every message that it has noted must be in the WAL."""
        with self._lock:
            data = json.dumps({"filters": self.filters, "last": self._last}).encode()
        if data != self._saved:
            with suppress(OSError):
                disk.replace_file(self._path, data)
                self._saved = data
