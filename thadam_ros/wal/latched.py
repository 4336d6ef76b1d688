"""The last messages of latched topics, which a snapshot must begin with."""

from __future__ import annotations

from collections import deque
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

from thadam_ros.wal.received import Received, Stream

_MAX_MESSAGES = 32
_MAX_BYTES = 16 * 2**20


class _Kept(NamedTuple):
    """One message, and the frame that it was written in."""

    frame: int
    message: Received


class LatchedMessages:
    """Keeps a few of each latched stream's messages in memory, after their WAL file has gone."""

    def __init__(self) -> None:
        self._kept: dict[Stream, deque[_Kept]] = {}

    def remember(self, frame: int, messages: Received) -> None:
        """Take note of the latched ones among a frame's messages."""
        for row in compress(range(len(messages)), map(attrgetter("latched"), messages.stream)):
            kept = self._kept.setdefault(messages.stream[row], deque(maxlen=_MAX_MESSAGES))
            kept.append(_Kept(frame, messages.take([row])))
            while len(kept) > 1 and sum(old.message.size for old in kept) > _MAX_BYTES:
                kept.popleft()

    def before(self, frame: int) -> Received:
        """Those that came before `frame`, oldest first."""
        found = [old for kept in self._kept.values() for old in kept if old.frame < frame]
        found.sort(key=attrgetter("frame"))
        return Received.concat([old.message for old in found])
