"""Subscriptions that do not overlap, since some brokers send a copy for each that matches."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations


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
