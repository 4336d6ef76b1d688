"""`on_change`: keep a row when a watched field has moved, or a heartbeat is due."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import is_null, list_lengths, offsets_of, to_numpy
from thadam_ros.model.options import Options, PositiveDuration, or_text
from thadam_ros.timing.runs import goes_back
from thadam_ros.transforms.assets import AssetOptions, Selector, plain_values
from thadam_ros.transforms.base import StepSetup, values_of

_NAN = "NaN"
"""Stands in for NaN among numbers, because it equals itself."""


class Watched(Options):
    """A field to watch. A change of no more than its deadband does not count."""

    field: str = Field(description="The column's name.")
    deadband: float = Field(
        0, ge=0, strict=True, description="A change of no more than this does not count."
    )


class OnChangeOptions(AssetOptions):
    """Keep a row when a watched field has changed, or when a heartbeat is due.

    Null differs from any value, and NaN equals NaN. Two lists differ if their lengths do, or any of
    their elements.
    """

    fields: list[Annotated[Watched, or_text(Watched, "field")]] = Field(
        min_length=1, description="The columns to watch. Plain text stands for `field`."
    )
    heartbeat: PositiveDuration | None = Field(
        None,
        description="Also keep a row that comes this long, or longer, after the last one kept.",
    )


@dataclass(slots=True)
class _ChangeState:
    """One asset's clock, and its last kept row."""

    now: int
    """Its greatest log time."""
    kept_at: int
    kept_values: Sequence[Any]


class OnChange(Selector[_ChangeState]):
    """Drops the rows that say nothing new since their asset's last kept row."""

    options_type = OnChangeOptions
    state_type = _ChangeState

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
        assets = self._assets
        heartbeat = self._heartbeat
        deadbands = list(enumerate(watched.deadband for watched in self._watched))
        columns = [_comparable(values_of(rows, watched.field)) for watched in self._watched]
        values_by_row = zip(*columns, strict=True)
        kept = []
        for row, (key, time, values) in enumerate(zip(keys, times, values_by_row, strict=True)):
            state = assets.get(key)
            if state is None or goes_back(state.now, time):
                self._start(key, _ChangeState(now=time, kept_at=time, kept_values=values))
                kept.append(row)
                continue
            assets.move_to_end(key)
            if time > state.now:
                state.now = time
            if state.now - state.kept_at < heartbeat:
                kept_values = state.kept_values
                for i, deadband in deadbands:
                    new = values[i]
                    old = kept_values[i]
                    if new != old and (not deadband or _differs(new, old, deadband)):
                        break
                else:
                    continue
            state.kept_at = state.now
            state.kept_values = values
            kept.append(row)
        return kept


def _comparable(array: pa.Array) -> list[Any]:
    """A column as Python values that JSON can hold and that `!=` can compare."""
    if pa.types.is_list(array.type):
        flat = _comparable(array.flatten())
        offsets = offsets_of(list_lengths(array)).tolist()
        lists: list[Any] = [flat[start:end] for start, end in pairwise(offsets)]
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
