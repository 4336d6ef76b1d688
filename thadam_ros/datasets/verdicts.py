"""Which messages of a batch were rejected, each for the first reason found."""

from __future__ import annotations

import numpy as np

from thadam_ros.messages.view import Fault, Read
from thadam_ros.model.arrays import Ints, Mask
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import Rejects

_REJECTIONS = {
    Fault.KIND: ("decode.type_mismatch", "holds a value of another kind"),
    Fault.RANGE: ("schema.narrowing", "holds a value outside the range of its type"),
    Fault.BAD_TIME: ("decode.invalid_time", "is not a time in its unit, or has no UTC offset"),
}


class Verdicts:
    def __init__(self, count: int) -> None:
        self._verdict = np.zeros(count, np.int32)
        self._causes: list[tuple[str, str]] = []

    @property
    def sound(self) -> Mask:
        sound: Mask = self._verdict == 0
        return sound

    def reject(self, messages: Ints, code: str, reason: str) -> None:
        fresh = messages[self._verdict[messages] == 0]
        if len(fresh):
            self._causes.append((code, reason))
            self._verdict[fresh] = len(self._causes)

    def judge(self, read: Read, messages: Ints, subject: str) -> None:
        """Reject the messages whose values in `read` did not fit."""
        if read.faults is not None:
            for fault, (code, reason) in _REJECTIONS.items():
                self.reject(messages[read.faults == fault], code, f"{subject} {reason}")

    def rejects(self, batch: MessageBatch, excused: Mask) -> list[Rejects]:
        found = []
        for number, (code, reason) in enumerate(self._causes, 1):
            if len(part := batch.take(np.flatnonzero((self._verdict == number) & ~excused))):
                topics = [part.channels[index].topic for index in part.channel.tolist()]
                found.append(Rejects(part.position, part.log_time, topics, code, reason))
        return found
