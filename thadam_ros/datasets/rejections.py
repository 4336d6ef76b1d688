"""Which messages of a batch were rejected, each for the first reason found."""

from __future__ import annotations

import numpy as np

from thadam_ros.messages.view import Fault, ReadResult
from thadam_ros.model.arrays import Ints, Mask
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.counts import Rejects

_FAULT_CAUSES = {
    Fault.KIND: ("decode.type_mismatch", "holds a value of another kind"),
    Fault.RANGE: ("schema.narrowing", "holds a value outside the range of its type"),
    Fault.BAD_TIME: ("decode.invalid_time", "is not a time in its unit, or has no UTC offset"),
}


class Rejections:
    """Collects the rejected messages of one batch, each with the first cause found for it."""

    def __init__(self, count: int) -> None:
        self._cause_number = np.zeros(count, np.int32)
        """For each message, its cause's place in `_causes`, counted from 1; 0 if it has none."""
        self._causes: list[tuple[str, str]] = []

    @property
    def valid(self) -> Mask:
        """Which messages have not been rejected so far."""
        valid: Mask = self._cause_number == 0
        return valid

    def reject(self, messages: Ints, code: str, reason: str) -> None:
        """Reject these messages. One that is already rejected keeps its first cause."""
        fresh = messages[self._cause_number[messages] == 0]
        if len(fresh):
            self._causes.append((code, reason))
            self._cause_number[fresh] = len(self._causes)

    def reject_faults(self, read: ReadResult, messages: Ints, subject: str) -> None:
        """Reject the messages whose values in `read` did not fit."""
        if read.faults is not None:
            for fault, (code, reason) in _FAULT_CAUSES.items():
                self.reject(messages[read.faults == fault], code, f"{subject} {reason}")

    def rejects(self, batch: MessageBatch, excused: Mask) -> list[Rejects]:
        """The rejected messages of `batch` by cause, less those that are `excused`."""
        found = []
        for number, (code, reason) in enumerate(self._causes, 1):
            rejected = (self._cause_number == number) & ~excused
            part = batch.take(np.flatnonzero(rejected))
            if len(part):
                topics = [part.channels[index].topic for index in part.channel.tolist()]
                found.append(Rejects(part.position, part.log_time, topics, code, reason))
        return found
