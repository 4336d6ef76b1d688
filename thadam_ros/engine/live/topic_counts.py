"""What happened to each live topic's messages before they reached any table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

TOPICS_NOTE = "topics"


@dataclass
class TopicCount:
    """received = stored + dropped. `lost` is what sequence numbers prove never arrived."""

    stored: int = 0
    dropped: int = 0
    paused: int = 0
    lost: int = 0
    blind: int = 0
    """Messages before which a loss could not have been seen."""

    def __add__(self, other: TopicCount) -> TopicCount:
        return TopicCount(
            **{name: count + getattr(other, name) for name, count in vars(self).items()}
        )

    def summary(self) -> dict[str, int | None]:
        """`lost_upstream` is None, for unknown, unless every loss would have been seen."""
        return {
            "received": self.stored + self.dropped,
            "stored": self.stored,
            "dropped": self.dropped,
            "ignored_while_paused": self.paused,
            "lost_upstream": None if self.blind else self.lost,
            "lost_upstream_at_least": self.lost,
        }


def describe_loss(summary: Mapping[str, int | None]) -> str:
    known, at_least = summary["lost_upstream"], summary["lost_upstream_at_least"]
    if known is not None:
        return str(known)
    return f"unknown (at least {at_least})" if at_least else "unknown"


def add_counts(*parts: Mapping[str, TopicCount]) -> dict[str, TopicCount]:
    total: dict[str, TopicCount] = {}
    for part in parts:
        for topic, count in dict(part).items():
            total[topic] = total.get(topic, TopicCount()) + count
    return total


def as_dropped(messages: Mapping[str, int]) -> dict[str, TopicCount]:
    return {topic: TopicCount(dropped=count) for topic, count in messages.items()}


def counts_to_note(cursor: int, counts: Mapping[str, TopicCount]) -> dict[str, Any]:
    """`cursor` is how far the WAL has been counted into `stored`."""
    return {"cursor": cursor, "counts": {topic: asdict(count) for topic, count in counts.items()}}


def counts_from_note(note: dict[str, Any] | None) -> dict[str, TopicCount]:
    return {topic: TopicCount(**count) for topic, count in note["counts"].items()} if note else {}
