"""How much may still be written to a disk that must keep some room for other programs."""

from __future__ import annotations

from pathlib import Path

from thadam_ros.system import disk


class Room:
    """Writing stops at `min_free`, unless it can be repaid by deleting old files.

    Whoever deletes those sets `overdraft` and `headroom` each time that it has done so.
    """

    def __init__(self, path: Path, min_free: int = 0) -> None:
        self.min_free = min_free
        self.overdraft = 0
        """The bytes that may be written below `min_free`."""
        self.headroom = 0
        """The bytes that are kept free above it, if that can be done."""
        self._path = path

    def has(self, size: int, spare: int = 0) -> bool:
        """Whether `size` bytes may be written, leaving `spare` for those who come first."""
        return self._debt_of(size, spare) is not None

    def take(self, size: int, spare: int = 0) -> bool:
        """`has`, for bytes that are then written."""
        debt = self._debt_of(size, spare) if self.min_free or spare else 0
        self.overdraft -= debt or 0
        return debt is not None

    def _debt_of(self, size: int, spare: int) -> int | None:
        """How many of these bytes would be overdrawn, or None if they may not be written."""
        spare = min(spare, self.headroom // 2) if self.headroom else spare
        free = disk.free_bytes(self._path) - size
        if free >= self.min_free + spare:
            return 0
        debt = min(size, max(self.min_free - free, 0))
        return debt if min(self.overdraft - debt, free) > spare else None
