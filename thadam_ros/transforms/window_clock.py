"""The sequential half of `window`: which windows each row joins, and when they close.

Window k is `[k * slide, k * slide + size)`. A *run* is one asset's unbroken history; a clock
jump or an eviction ends it, and the asset's next row begins another.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from thadam_ros.timing.runs import goes_back
from thadam_ros.transforms import assets

_CLOSE_ALL = 2**63 - 1
"""A floor that is above every window."""

# Why a window closed.
ON_TIME = 0
PARTIAL = 1
JUMPED = 2


@dataclass(slots=True)
class AssetRun:
    """The clocks of one asset, since it was first seen or its time last jumped."""

    number: int
    now: int
    """The greatest ingest time."""
    newest: int
    """The greatest window time."""
    floor: int
    """The first window that is still open."""
    late_since: int | None = None
    watched: bool = False
    """Whether it is in the heap of runs that may go idle."""


@dataclass
class WindowUpdate:
    """Which windows a batch's rows join, and which windows they close.

    The first four lists are parallel, with one entry for each row taken.
    """

    rows: list[int] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)
    floors: list[int] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    closings: list[tuple[int, int, int, int]] = field(default_factory=list)
    """A run's number, its new floor, the row that raised it, and why."""
    keys: dict[int, str] = field(default_factory=dict)
    """The asset of each run that closed a window."""

    def raise_floor(self, key: str, run: AssetRun, floor: int, row: int, why: int) -> None:
        """Close the run's windows below `floor`."""
        run.floor = floor
        self.closings.append((run.number, floor, row, why))
        self.keys[run.number] = key


class WindowClock:
    """Follows each asset's time, to decide which of its windows are open."""

    def __init__(self, size: int, slide: int, lateness: int, idle: int | None) -> None:
        self._size = size
        self._slide = slide
        self._lateness = lateness
        self._idle = idle
        self._runs: OrderedDict[str, AssetRun] = OrderedDict()
        self._runs_begun = 0
        self._watch: list[tuple[int, int, str]] = []
        """A heap of (time, number, key) of each watched run. It was last seen then, or since."""

    def advance(
        self, keys: list[str], log_times: list[int], event_times: list[int | None] | None
    ) -> WindowUpdate:
        """Take rows in arrival order. With no `event_times` the windows are of ingest time."""
        update = WindowUpdate()
        # The loop below runs for every row, so what it needs is held in locals.
        runs = self._runs
        watch = self._watch
        idle = self._idle
        slide = self._slide
        open_for = self._size + self._lateness
        take_row = update.rows.append
        take_run = update.runs.append
        take_floor = update.floors.append
        take_time = update.times.append

        window_times = log_times if event_times is None else event_times
        rows = zip(keys, log_times, window_times, strict=True)
        for row, (key, ingest, window_time) in enumerate(rows):
            if watch and idle and ingest - watch[0][0] >= idle:
                self._close_idle(ingest - idle, row, update)
            if window_time is None:
                continue
            time = window_time
            run = runs.get(key)
            if run is None or goes_back(run.now, ingest):
                run = self._begin_run(key, ingest, time, row, update)
            else:
                runs.move_to_end(key)
                if ingest > run.now:
                    run.now = ingest
                elif event_times is None:
                    time = run.now
            if time > run.newest:
                run.newest = time
                floor = (time - open_for) // slide + 1
                if floor > run.floor:
                    update.raise_floor(key, run, floor, row, ON_TIME)
            if time // slide < run.floor:
                if run.late_since is None:
                    run.late_since = run.now
                if run.now - run.late_since < open_for:
                    continue
                run = self._begin_run(key, ingest, time, row, update)
            run.late_since = None
            if idle and not run.watched:
                run.watched = True
                heapq.heappush(watch, (run.now, run.number, key))
            take_row(row)
            take_run(run.number)
            take_floor(run.floor)
            take_time(time)
        if len(watch) > 2 * len(runs):
            self._rebuild_watch()
        return update

    def finish(self) -> WindowUpdate:
        """Close every open window as partial, because no more rows will come."""
        update = WindowUpdate()
        for key, run in self._runs.items():
            update.raise_floor(key, run, _CLOSE_ALL, row=0, why=PARTIAL)
        self._runs.clear()
        self._watch.clear()
        return update

    def _begin_run(
        self, key: str, ingest: int, time: int, row: int, update: WindowUpdate
    ) -> AssetRun:
        previous = self._runs.pop(key, None)
        if previous is not None:
            update.raise_floor(key, previous, _CLOSE_ALL, row, JUMPED)
        elif len(self._runs) >= assets.MAX_ASSETS:
            evicted_key, evicted = self._runs.popitem(last=False)
            update.raise_floor(evicted_key, evicted, _CLOSE_ALL, row, PARTIAL)
        self._runs_begun += 1
        floor = (time - self._size - self._lateness) // self._slide + 1
        run = AssetRun(self._runs_begun, ingest, time, floor)
        self._runs[key] = run
        return run

    def _close_idle(self, cutoff: int, row: int, update: WindowUpdate) -> None:
        """Close the windows of each run that has had no row since `cutoff`."""
        while self._watch and self._watch[0][0] <= cutoff:
            _, number, key = heapq.heappop(self._watch)
            run = self._runs.get(key)
            if run is None or run.number != number:
                continue
            if run.now > cutoff:
                heapq.heappush(self._watch, (run.now, number, key))
            else:
                run.watched = False
                update.raise_floor(key, run, run.newest // self._slide + 1, row, ON_TIME)

    def _rebuild_watch(self) -> None:
        runs = self._runs.items()
        self._watch[:] = sorted((run.now, run.number, key) for key, run in runs if run.watched)

    def save(self) -> dict[str, Any]:
        """Its state, as data that JSON can hold. In the stored form, runs are called lives."""
        runs = [
            [key, run.number, run.now, run.newest, run.floor, run.late_since, run.watched]
            for key, run in self._runs.items()
        ]
        return {"born": self._runs_begun, "lives": runs}

    def load(self, state: dict[str, Any]) -> None:
        """Go on from a state that `save` returned."""
        self._runs_begun = state["born"]
        self._runs = OrderedDict((key, AssetRun(*values)) for key, *values in state["lives"])
        self._rebuild_watch()
