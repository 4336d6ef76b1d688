"""How deep a topic's queue should be, given the sizes of its messages."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low

MAX_DEPTH = 4000
"""Past 5,000 Fast DDS stops queueing and loses the newest messages, not the oldest."""
MIN_DEPTH = 32
QUEUE_BYTES = 64 * 2**20
_SIZES = 32


class QueueDepth:
    """Follows a topic's usual message size, up and down. One large message changes nothing.

    The middleware keeps for good the memory of a queue that once filled, so large messages get a
    shallow one.
    """

    def __init__(self, fixed: int | None, is_bulky: bool) -> None:
        self.value = fixed or (MIN_DEPTH if is_bulky else MAX_DEPTH)
        self._is_fixed = bool(fixed) or is_bulky
        self._sizes: list[int] = []

    def update(self, payloads: Sequence[bytes]) -> bool:
        """Take in the latest messages, and say whether the depth has changed."""
        if self._is_fixed:
            return False
        self._sizes += map(len, payloads[-_SIZES:])
        if len(self._sizes) < _SIZES:
            return False
        usual = median_low(self._sizes[-_SIZES:])
        self._sizes.clear()
        fitting = min(max(QUEUE_BYTES // max(usual, 1), MIN_DEPTH), MAX_DEPTH)
        if self.value / 2 <= fitting <= self.value * 2:
            return False
        self.value = fitting
        return True
