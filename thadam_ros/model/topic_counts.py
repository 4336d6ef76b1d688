"""What happened to each live topic's messages before they reached any table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass
class TopicCount:
    """One live topic's accounting, in which received = stored + dropped."""

    stored: int = 0
    dropped: int = 0
    paused: int = 0
    lost: int = 0
    """Messages that sequence numbers prove never arrived."""
    loss_unknown: int = 0
    """Occasions on which a loss could not have been seen."""

    def summary(self) -> dict[str, int | None]:
        """The counts as `inspect` shows them. `lost_upstream` is None where it is unknown."""
        was_heard = self.stored or self.dropped or self.paused
        return {
            "received": self.stored + self.dropped,
            "stored": self.stored,
            "dropped": self.dropped,
            "ignored_while_paused": self.paused,
            "lost_upstream": None if self.loss_unknown or not was_heard else self.lost,
            "lost_upstream_at_least": self.lost,
        }


def describe_loss(summary: Mapping[str, int | None]) -> str:
    """A summary's upstream loss in words."""
    if summary["lost_upstream"] is not None:
        return str(summary["lost_upstream"])
    at_least = summary["lost_upstream_at_least"]
    return f"unknown (at least {at_least})" if at_least else "unknown"


class TopicCounts:
    """Every live topic's counts, for as long as the data folder lasts.

    It needs no lock, because no two threads raise the same count at once: the tables' thread
    raises `stored`, the WAL's queue `dropped`, and the topic's source the others.
    """

    def __init__(self, saved: Mapping[str, TopicCount]) -> None:
        self._counts = {topic: replace(count) for topic, count in saved.items()}

    def __getitem__(self, topic: str) -> TopicCount:
        if topic not in self._counts:
            self._counts.setdefault(topic, TopicCount())
        return self._counts[topic]

    def add_dropped(self, messages: Mapping[str, int]) -> None:
        """Count messages that were received and could not be stored."""
        for topic, count in messages.items():
            self[topic].dropped += count

    def snapshot(self) -> dict[str, TopicCount]:
        """A copy that later messages do not change."""
        return {topic: replace(count) for topic, count in self._counts.copy().items()}
