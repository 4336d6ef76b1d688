"""The spans of log time for which a log does not have all that was published."""

from __future__ import annotations

import threading

_MAX_HOLES = 1000


class Holes:
    """Any thread may add to it. Past its limit, the oldest are taken for one."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._open_since: int | None = None
        self._lock = threading.Lock()

    def open(self, start: int) -> None:
        """Note that messages are missing from this time on, until `close`."""
        self._open_since = start

    def close(self, end: int) -> None:
        """End the span that `open` began."""
        if self._open_since is not None:
            self.add(min(self._open_since, end), end)
        self._open_since = None

    def add(self, start: int, end: int) -> None:
        """Note that messages may be missing in this span, which includes both ends."""
        with self._lock:
            self._spans.append((start, end))
            if len(self._spans) > _MAX_HOLES:
                starts, ends = zip(*self._spans[:2], strict=True)
                self._spans[:2] = [(min(starts), max(ends))]

    def overlap(self, start: int, end: int) -> bool:
        """Whether messages may be missing in this span."""
        since = self._open_since
        if since is not None and since <= end:
            return True
        with self._lock:
            return any(first <= end and last >= start for first, last in self._spans)

    def clear(self) -> None:
        """Forget them all, since the clock has been set back."""
        with self._lock:
            self._spans.clear()
