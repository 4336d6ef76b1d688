"""A dict that keeps only its latest entries."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(kept: dict[Key, Value], later: Iterable[tuple[Key, Value]], limit: int) -> None:
    """Bring a dict up to date. It stays oldest first, and forgets what is past the limit."""
    for key, value in later:
        kept.pop(key, None)
        kept[key] = value
        while len(kept) > limit:
            del kept[next(iter(kept))]
