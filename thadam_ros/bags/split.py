"""What every storage format provides for one file of a bag."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from thadam_ros.bags.needs import EVERYTHING, Needs
from thadam_ros.model.batch import START, Channel, MessageBatch
from thadam_ros.model.times import LATEST

BATCH_BYTES = 20 * 2**20
Report = Callable[[str], None]
"""Is told of each part of a file that cannot be read."""


def offers_latching(qos_profiles: str) -> bool:
    """Whether all of a bag's `offered_qos_profiles` are transient local, in either spelling.

    A bag does not say which publisher sent a message, so with any other none is known as latched.
    """
    offered = set(re.findall(r"durability:\s*(\w+)", qos_profiles))
    return bool(offered) and offered <= {"1", "transient_local"}


@dataclass
class BagContents:
    """How many messages each channel has, and the range of their log times."""

    counts: Counter[Channel] = field(default_factory=Counter)
    start: int | None = None
    end: int | None = None
    advertised: set[Channel] = field(default_factory=set)
    """The channels that it lists, with messages or without."""

    @classmethod
    def of(cls, batches: Iterable[MessageBatch]) -> BagContents:
        """The contents found by reading every batch."""
        contents = cls()
        for batch in filter(len, batches):
            for index, count in batch.counts().items():
                contents.counts[batch.channels[index]] += count
            contents.add(cls(start=int(batch.log_time.min()), end=int(batch.log_time.max())))
        return contents

    @property
    def empty_topics(self) -> tuple[str, ...]:
        """The topics that it lists, and has no messages on."""
        heard = {channel.topic for channel in self.counts}
        return tuple(sorted({channel.topic for channel in self.advertised} - heard))

    def add(self, other: BagContents) -> None:
        """Count `other` in as well."""
        self.counts += other.counts
        self.advertised |= other.advertised
        starts = [time for time in (self.start, other.start) if time is not None]
        ends = [time for time in (self.end, other.end) if time is not None]
        self.start = min(starts, default=None)
        self.end = max(ends, default=None)


class Split(Protocol):
    """One file of a bag. What cannot be read is reported, and the rest is still delivered."""

    @property
    def progress(self) -> float:
        """How much has been read, from 0 to 1."""

    def distro(self) -> str | None:
        """The ROS distro that recorded it, if the file says."""

    def read_contents(self) -> BagContents:
        """The file's channels, message counts and time range."""

    def position_at(self, share: float) -> int:
        """A position with about this share of the file up to it. It is START if none is known."""

    def batches(
        self,
        after: int = START,
        needs: Needs = EVERYTHING,
        batch_bytes: int = BATCH_BYTES,
        until: int = LATEST,
    ) -> Iterator[MessageBatch]:
        """Messages past position `after`, in stored order.

        Those that are unwanted, or past position `until`, may be left out.
        """
