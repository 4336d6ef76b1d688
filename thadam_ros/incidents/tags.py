"""The recent values of tags, so that an incident that is cut later gets those of its end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from thadam_ros.model.batch import START
from thadam_ros.store.attachments import TagChange


class TagHistory:
    """The changes since the clock was last set back. With none `saved`, it begins at `tags`."""

    def __init__(self, saved: Iterable[Iterable[Any]] | None, tags: Mapping[str, str]) -> None:
        self.changes = _from_the_start(tags) if saved is None else [TagChange(*c) for c in saved]

    def add(self, change: TagChange) -> None:
        """Take in the next change."""
        self.changes.append(change)

    def at(self, log_time: int) -> dict[str, str]:
        """The tags that were in force at a time which has not been forgotten."""
        values = {own.key: own.value for own in self.changes if own.log_time <= log_time}
        return {key: value for key, value in sorted(values.items()) if value}

    def forget(self, log_time: int) -> None:
        """Nobody will ask about an earlier time than this."""
        later = [own for own in self.changes if own.log_time > log_time]
        self.changes = [*_from_the_start(self.at(log_time)), *later]


def _from_the_start(tags: Mapping[str, str]) -> list[TagChange]:
    return [TagChange(key, value, 0, START) for key, value in tags.items()]
