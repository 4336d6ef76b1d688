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
        free = disk.free_bytes(self._path) - size
        return free >= self.min_free + spare or self._can_overdraw(size, spare, free)

    def take(self, size: int, spare: int = 0) -> bool:
        """`has`, for bytes that are then written."""
        if not (self.min_free or spare):
            return True
        free = disk.free_bytes(self._path) - size
        if free >= self.min_free + spare:
            return True
        is_allowed = self._can_overdraw(size, spare, free)
        self.overdraft -= size * is_allowed
        return is_allowed

    def _can_overdraw(self, size: int, spare: int, free: int) -> bool:
        return min(self.overdraft - size, free) > min(spare, self.headroom // 2)
