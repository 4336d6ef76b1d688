"""`sample`: keep every Nth row of an asset, or rows some time apart."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa
from pydantic import Field

from thadam_ros.model.options import Count, Duration
from thadam_ros.timing.runs import goes_back
from thadam_ros.transforms.assets import AssetOptions, Selector
from thadam_ros.transforms.base import StepSetup


class SampleOptions(AssetOptions):
    """Keep every Nth row of each asset, or rows at least some time apart, or both."""

    every_n: Count | None = Field(
        None, description="Keep an asset's first row, and every Nth after it."
    )
    min_interval: Duration | None = Field(
        None,
        description="Of those, keep the rows that come at least this long after the last one kept.",
    )


@dataclass(slots=True)
class _SampleState:
    """How far one asset has come."""

    now: int
    """Its greatest log time."""
    rows_seen: int
    kept_at: int
    """What `now` was when a row was last kept."""


class Sample(Selector[_SampleState]):
    """Thins each asset's rows by count and by log time."""

    options_type = SampleOptions
    state_type = _SampleState

    def __init__(self, options: SampleOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._every_n = options.every_n or 1
        self._min_interval = options.min_interval or 0
        if options.every_n is None and options.min_interval is None and not setup.checks.excused:
            setup.error("sample needs a rule; add every_n, min_interval or both")

    def _select(self, rows: pa.RecordBatch, keys: list[str], times: list[int]) -> list[int]:
        assets = self._assets
        every_n = self._every_n
        min_interval = self._min_interval
        kept = []
        for row, (key, time) in enumerate(zip(keys, times, strict=True)):
            state = assets.get(key)
            if state is None or goes_back(state.now, time):
                self._start(key, _SampleState(now=time, rows_seen=1, kept_at=time))
                kept.append(row)
                continue
            assets.move_to_end(key)
            if time > state.now:
                state.now = time
            if not state.rows_seen % every_n and state.now - state.kept_at >= min_interval:
                state.kept_at = state.now
                kept.append(row)
            state.rows_seen += 1
        return kept
