"""Per-asset state for the steps that have it: keys, clocks and the limit on their number."""

from __future__ import annotations

import json
from collections import OrderedDict
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import Array, keep_rows, to_numpy
from thadam_ros.model.columns import Columns
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup, values_of

MAX_ASSETS = 100_000
_STATE_BYTES = 700


class AssetOptions(StepOptions):
    """The keys of a step that treats each asset's rows on their own."""

    by: list[str] = Field(
        [], description="Columns that, with the identity levels, say which rows are of one asset."
    )


def asset_columns(options: AssetOptions, setup: StepSetup) -> Columns:
    """The identity levels, then the `by` fields."""
    chosen = [column for column in setup.columns if column.role == "identity"]
    for i, name in enumerate(options.by):
        column = setup.at("by", i).column(name)
        if column and column.type.depth:
            setup.at("by", i).error(f"{name} is a list; group by single values")
        elif column and column not in chosen:
            chosen.append(column)
    return tuple(chosen)


def plain_values(array: pa.Array) -> list[Any]:
    """Scalars as values that JSON can hold and that keep their order."""
    if pa.types.is_timestamp(array.type):
        array = array.view(pa.int64())
    if pa.types.is_dictionary(array.type) or array.type == pa.string():
        encoded = array.dictionary_encode()
        words = [*encoded.dictionary.to_pylist(), None]
        return _take(words, to_numpy(encoded.indices, -1))
    if array.type == pa.binary():
        return [None if value is None else value.hex() for value in array.to_pylist()]
    values: list[Any] = array.to_pylist() if array.null_count else to_numpy(array).tolist()
    return values


def asset_keys(rows: pa.RecordBatch, columns: Columns) -> list[str]:
    """Each row's asset, as the JSON text of its values. Python works once for each asset."""
    if not columns:
        return ["[]"] * len(rows)
    codes = np.zeros(len(rows), np.int64)
    for column in columns:
        encoded = values_of(rows, column.name).dictionary_encode()
        codes = codes * (len(encoded.dictionary) + 1) + to_numpy(encoded.indices, -1) + 1
        _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
    distinct = [values_of(rows, column.name).take(first_rows) for column in columns]
    assets = zip(*map(plain_values, distinct), strict=True)
    # Adding zero turns -0.0 into 0.0, so that the two are one asset.
    keys = [json.dumps([v + 0.0 if type(v) is float else v for v in asset]) for asset in assets]
    return _take(keys, codes)


def _take(items: list[Any], indexes: Array) -> list[Any]:
    values: list[Any] = np.array(items, object)[indexes].tolist()
    return values


State = TypeVar("State")
"""What a `Selector` remembers about one asset: a dataclass with slots, which JSON can hold."""


class Selector(Step, Generic[State]):
    """A step that keeps some of each asset's rows.

    Past `MAX_ASSETS`, the asset that was seen longest ago is forgotten.
    """

    state_type: type[State]

    def __init__(self, options: AssetOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        self._by = asset_columns(options, setup)
        self._assets: OrderedDict[str, State] = OrderedDict()

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        times = to_numpy(rows["_log_time"]).tolist()
        selected = self._select(rows, asset_keys(rows, self._by), times)
        keep = np.zeros(len(rows), bool)
        keep[selected] = True
        return keep_rows(rows, keep)

    def _select(self, rows: pa.RecordBatch, keys: list[str], times: list[int]) -> list[int]:
        """The indexes of the rows to keep, given each row's asset and log time."""
        raise NotImplementedError

    def _start(self, key: str, state: State) -> None:
        self._assets[key] = state
        self._assets.move_to_end(key)
        if len(self._assets) > MAX_ASSETS:
            self._assets.popitem(last=False)

    def bytes_per_asset(self) -> int:
        return _STATE_BYTES if self._by else 0

    def save(self) -> bytes:
        values = attrgetter(*vars(self.state_type)["__slots__"])
        return json.dumps([(key, values(state)) for key, state in self._assets.items()]).encode()

    def load(self, state: bytes) -> None:
        saved = json.loads(state)
        self._assets = OrderedDict((key, self.state_type(*values)) for key, values in saved)
