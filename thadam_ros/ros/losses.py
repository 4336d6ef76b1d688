"""Counting the messages of a topic that never arrived, and knowing when that cannot be done."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from thadam_ros.model.counts import TopicCount
from thadam_ros.ros.publishers import Publisher, publisher_of

SETTLING_SECONDS = 2.0
"""How long the graph can miss a publisher that is coming or going, while its messages arrive."""


class LossCounter:
    """Follows a topic's sequence numbers. Each publisher has its own, which begin at 1.

    They prove nothing unless the middleware names the publisher, or there is only one.
    """

    def __init__(self, count: TopicCount) -> None:
        self._count = count
        self._publishers: set[bytes] = set()
        self._last_numbers: dict[bytes | None, int] = {}
        self._settled_at = 0.0
        """Until then, the messages may be from more publishers than the graph shows."""

    def follow(self, publishers: Sequence[Publisher]) -> None:
        """Learn who publishes now."""
        gids = {publisher.gid for publisher in publishers}
        # A loss shows only when a later message comes, and after some none ever does.
        has_left = not self._publishers <= gids
        if has_left:
            self._unsettle()
        if any(not p.reliable or p.lifespan for p in publishers):
            self.doubt()
        if gids != self._publishers:
            self._last_numbers = {gid: n for gid, n in self._last_numbers.items() if gid in gids}
        self._publishers = gids

    def doubt(self) -> None:
        """Note that a loss could have gone unseen."""
        self._count.loss_unknown = self._count.loss_unknown or 1

    def _unsettle(self) -> None:
        """Forget the last unnamed number, or a jump from it to another's would pass for a loss."""
        self.doubt()
        self._last_numbers.pop(None, None)
        self._settled_at = time.monotonic() + SETTLING_SECONDS

    def continues(self, numbers: Sequence[int]) -> bool:
        """Whether these are just the next numbers of the one publisher that has been heard."""
        first = self._last_numbers.get(None, -1) + 1
        return first > 0 and numbers == list(range(first, first + len(numbers)))

    def gaps(
        self, numbers: list[int], infos: Sequence[dict[str, Any]], in_order: bool
    ) -> list[bool]:
        """Which messages follow a proven loss, which is counted."""
        no_gaps = [False] * len(numbers)
        named = infos[0].get("publisher_gid") is not None
        last = self._last_numbers
        is_alone = len(self._publishers) == 1 and time.monotonic() >= self._settled_at
        if not (numbers[0] and in_order and (named or is_alone)):
            self.doubt()
            last.clear()
            return no_gaps
        if not named and self.continues(numbers):
            last[None] = numbers[-1]
            return no_gaps
        missing = []
        for info, number in zip(infos, numbers, strict=True):
            gid = publisher_of(info)
            if gid not in last and number > 1:
                self.doubt()  # It was publishing before we were there to hear it.
            missing.append(number - last.get(gid, number - 1) - 1)
            last[gid] = number
        if min(missing) < 0:
            self._unsettle()
            return no_gaps
        self._count.lost += sum(missing)
        return [count > 0 for count in missing]
