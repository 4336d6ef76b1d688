"""What every storage format provides for one file of a bag."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from thadam_ros.model.batch import START, Channel, MessageBatch

BATCH_BYTES = 20 * 2**20
Report = Callable[[str], None]
Wanted = Callable[[Channel], bool]


def everything(channel: Channel) -> bool:
    return True


@dataclass
class BagContents:
    """How many messages each channel has, and the range of their log times."""

    counts: Counter[Channel] = field(default_factory=Counter)
    start: int | None = None
    end: int | None = None

    @classmethod
    def of(cls, batches: Iterable[MessageBatch]) -> BagContents:
        total = cls()
        for batch in filter(len, batches):
            for index, count in batch.counts().items():
                total.counts[batch.channels[index]] += count
            total.add(cls(start=int(batch.log_time.min()), end=int(batch.log_time.max())))
        return total

    def add(self, other: BagContents) -> None:
        self.counts += other.counts
        self.start = min((t for t in (self.start, other.start) if t is not None), default=None)
        self.end = max((t for t in (self.end, other.end) if t is not None), default=None)


class Split(Protocol):
    """One file. What cannot be read is reported, and the rest is still delivered."""

    @property
    def progress(self) -> float: ...

    def distro(self) -> str | None:
        """The ROS distro that recorded it, if the file says."""

    def survey(self) -> BagContents: ...

    def batches(
        self, after: int = START, wanted: Wanted = everything, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[MessageBatch]:
        """Messages past position `after`, in stored order. Unwanted ones may be left out."""
