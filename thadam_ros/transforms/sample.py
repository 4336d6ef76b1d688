"""`sample`: keep every Nth row of an asset, or rows some time apart."""

from __future__ import annotations

from typing import Literal

import pyarrow as pa

from thadam_ros.model.options import Count, Duration
from thadam_ros.model.times import CLOCK_JUMP
from thadam_ros.transforms.assets import AssetOptions, Selector
from thadam_ros.transforms.base import StepSetup


class SampleOptions(AssetOptions):
    kind: Literal["sample"]
    every_n: Count | None = None
    min_interval: Duration | None = None


class Sample(Selector):
    """An asset's state is its greatest time, its rows so far and when it last kept one."""

    options_type = SampleOptions

    def __init__(self, options: SampleOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._every, self._interval = options.every_n or 1, options.min_interval or 0
        if options.every_n is None and options.min_interval is None and not setup.checks.excused:
            setup.error("sample needs a rule; add every_n, min_interval or both")

    def _select(self, rows: pa.RecordBatch, keys: list[str], times: list[int]) -> list[int]:
        assets, every, interval, kept = self._assets, self._every, self._interval, []
        for row, (key, time) in enumerate(zip(keys, times, strict=True)):
            state = assets.get(key)
            if state is None or state[0] - time > CLOCK_JUMP:
                self._start(key, [time, 1, time])
                kept.append(row)
                continue
            assets.move_to_end(key)
            if time > state[0]:
                state[0] = time
            if not state[1] % every and state[0] - state[2] >= interval:
                state[2] = state[0]
                kept.append(row)
            state[1] += 1
        return kept
