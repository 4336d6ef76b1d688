"""`on_change`: keep a row when a watched field has moved, or a heartbeat is due."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import is_null, list_lengths, offsets_of, to_numpy
from thadam_ros.model.options import Options, PositiveDuration, or_text
from thadam_ros.model.times import CLOCK_JUMP
from thadam_ros.transforms.assets import AssetOptions, Selector, plain_values
from thadam_ros.transforms.base import StepSetup, values_of

_NAN = "NaN"
"""Stands in for NaN among numbers, because it equals itself."""


class Watched(Options):
    field: str
    deadband: float = Field(0, ge=0, strict=True)


class OnChangeOptions(AssetOptions):
    kind: Literal["on_change"]
    fields: list[Annotated[Watched, or_text(Watched, "field")]] = Field(min_length=1)
    heartbeat: PositiveDuration | None = None


class OnChange(Selector):
    """An asset's state is its greatest time, and the time and values of its last kept row."""

    options_type = OnChangeOptions

    def __init__(self, options: OnChangeOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._watched = options.fields
        self._heartbeat = options.heartbeat or math.inf
        for i, watched in enumerate(options.fields):
            if watched.deadband:
                setup.at("fields", i).number(watched.field, lists=True)
            else:
                setup.at("fields", i).column(watched.field)

    def _select(self, rows: pa.RecordBatch, keys: list[str], times: list[int]) -> list[int]:
        assets, heartbeat, kept = self._assets, self._heartbeat, []
        deadbands = list(enumerate(watched.deadband for watched in self._watched))
        columns = [_comparable(values_of(rows, watched.field)) for watched in self._watched]
        for row, (key, time, values) in enumerate(
            zip(keys, times, zip(*columns, strict=True), strict=True)
        ):
            state = assets.get(key)
            if state is None or state[0] - time > CLOCK_JUMP:
                self._start(key, [time, time, values])
                kept.append(row)
                continue
            assets.move_to_end(key)
            if time > state[0]:
                state[0] = time
            if state[0] - state[1] < heartbeat:
                last = state[2]
                for i, deadband in deadbands:
                    new, old = values[i], last[i]
                    if new != old and (not deadband or _differs(new, old, deadband)):
                        break
                else:
                    continue
            state[1], state[2] = state[0], values
            kept.append(row)
        return kept


def _comparable(array: pa.Array) -> list[Any]:
    if pa.types.is_list(array.type):
        flat = _comparable(array.flatten())
        lists: list[Any] = [
            flat[a:b] for a, b in pairwise(offsets_of(list_lengths(array)).tolist())
        ]
        for row in np.flatnonzero(is_null(array)):
            lists[row] = None
        return lists
    values = plain_values(array)
    if pa.types.is_floating(array.type):
        for row in np.flatnonzero(np.isnan(to_numpy(array))):
            values[row] = _NAN
    return values


def _differs(new: Any, old: Any, deadband: float) -> bool:
    try:
        return bool(abs(new - old) > deadband)
    except TypeError:
        if type(new) is list and type(old) is list and len(new) == len(old):
            return any(map(_differs, new, old, [deadband] * len(new)))
        return bool(new != old)
