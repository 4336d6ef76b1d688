"""The sequential half of `window`: which windows each row joins, and when they close.

Window k is `[k * slide, k * slide + size)`. A *life* is one asset's unbroken history; a clock
jump or an eviction ends it, and the asset's next row begins another.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from thadam_ros.model.times import CLOCK_JUMP
from thadam_ros.transforms import assets

ALL = 2**63 - 1
ON_TIME, PARTIAL, JUMPED = range(3)


@dataclass(slots=True)
class AssetRun:
    number: int
    now: int
    """The greatest ingest time."""
    newest: int
    """The greatest window time."""
    floor: int
    """The first window that is still open."""
    late_since: int | None = None
    watched: bool = False


@dataclass
class Schedule:
    """What a batch's rows did. The four lists are parallel, one entry for each row taken."""

    rows: list[int] = field(default_factory=list)
    lives: list[int] = field(default_factory=list)
    floors: list[int] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    closings: list[tuple[int, int, int, int]] = field(default_factory=list)
    """AssetRun, its new floor, the row that raised it, and why."""
    keys: dict[int, str] = field(default_factory=dict)
    """The asset of each life that closed a window."""


class WindowClock:
    def __init__(self, size: int, slide: int, lateness: int, idle: int | None) -> None:
        self._size, self._slide, self._lateness, self._idle = size, slide, lateness, idle
        self._assets: OrderedDict[str, AssetRun] = OrderedDict()
        self._born = 0
        self._watch: list[tuple[int, int, str]] = []
        """A heap of when each watched life was last seen, at the latest."""

    def advance(
        self, keys: list[str], log_times: list[int], event_times: list[int | None] | None
    ) -> Schedule:
        """Take rows in arrival order. With no `event_times` the windows are of ingest time."""
        plan, known, watch, idle = Schedule(), self._assets, self._watch, self._idle
        slide, reach = self._slide, self._size + self._lateness
        take_row, take_life = plan.rows.append, plan.lives.append
        take_floor, take_time = plan.floors.append, plan.times.append
        rows = zip(keys, log_times, log_times if event_times is None else event_times, strict=True)
        for row, (key, ingest, given) in enumerate(rows):
            if watch and idle and ingest - watch[0][0] >= idle:
                self._close_idle(ingest - idle, row, plan)
            if (time := given) is None:
                continue
            life = known.get(key)
            if life is None or life.now - ingest > CLOCK_JUMP:
                life = self._begin(key, ingest, time, row, plan)
            else:
                known.move_to_end(key)
                if ingest > life.now:
                    life.now = ingest
                elif event_times is None:
                    time = life.now
            if time > life.newest:
                life.newest = time
                if (floor := (time - reach) // slide + 1) > life.floor:
                    self._raise_floor(key, life, floor, row, ON_TIME, plan)
            if time // slide < life.floor:
                if life.late_since is None:
                    life.late_since = life.now
                if life.now - life.late_since < reach:
                    continue
                life = self._begin(key, ingest, time, row, plan)
            life.late_since = None
            if idle and not life.watched:
                life.watched = True
                heapq.heappush(watch, (life.now, life.number, key))
            take_row(row)
            take_life(life.number)
            take_floor(life.floor)
            take_time(time)
        if len(watch) > 2 * len(known):
            self._rebuild_watch()
        return plan

    def finish(self) -> Schedule:
        plan = Schedule()
        for key, life in self._assets.items():
            self._raise_floor(key, life, ALL, 0, PARTIAL, plan)
        self._assets.clear()
        self._watch.clear()
        return plan

    def _begin(self, key: str, ingest: int, time: int, row: int, plan: Schedule) -> AssetRun:
        if (old := self._assets.pop(key, None)) is not None:
            self._raise_floor(key, old, ALL, row, JUMPED, plan)
        elif len(self._assets) >= assets.MAX_ASSETS:
            self._raise_floor(*self._assets.popitem(last=False), ALL, row, PARTIAL, plan)
        self._born += 1
        floor = (time - self._size - self._lateness) // self._slide + 1
        life = self._assets[key] = AssetRun(self._born, ingest, time, floor)
        return life

    def _close_idle(self, last_seen: int, row: int, plan: Schedule) -> None:
        while self._watch and self._watch[0][0] <= last_seen:
            _, number, key = heapq.heappop(self._watch)
            life = self._assets.get(key)
            if life is None or life.number != number:
                continue
            if life.now > last_seen:
                heapq.heappush(self._watch, (life.now, number, key))
            else:
                life.watched = False
                self._raise_floor(key, life, life.newest // self._slide + 1, row, ON_TIME, plan)

    @staticmethod
    def _raise_floor(
        key: str, life: AssetRun, floor: int, row: int, why: int, plan: Schedule
    ) -> None:
        life.floor = floor
        plan.closings.append((life.number, floor, row, why))
        plan.keys[life.number] = key

    def _rebuild_watch(self) -> None:
        lives = self._assets.items()
        self._watch[:] = sorted((life.now, life.number, key) for key, life in lives if life.watched)

    def save(self) -> dict[str, Any]:
        lives = [
            [key, life.number, life.now, life.newest, life.floor, life.late_since, life.watched]
            for key, life in self._assets.items()
        ]
        return {"born": self._born, "lives": lives}

    def load(self, state: dict[str, Any]) -> None:
        self._born = state["born"]
        self._assets = OrderedDict((key, AssetRun(*values)) for key, *values in state["lives"])
        self._rebuild_watch()
