"""The values that a standard message itself calls invalid or unknown, which are read as null.

A message's type is told from its columns, so that any pipeline's tables get the same.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import (
    Array,
    Mask,
    any_leaf,
    floats_of,
    leaves,
    map_scalars,
    nullable,
    scalars,
    to_numpy,
)
from thadam_ros.model.columns import FieldType, unit_of
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.columns import column_named
from thadam_ros.signals.fixes import FIX_COLUMNS, have_fix
from thadam_ros.signals.picks import element_at

_UNKNOWN_CELL = -1
_MEASURES_WITH_VARIANCE = (
    "temperature",
    "fluid_pressure",
    "illuminance",
    "relative_humidity",
    "range",
)
_IMU_QUANTITIES = ("orientation", "angular_velocity", "linear_acceleration")


class _Rule(NamedTuple):
    """Some columns are invalid where a test of others says so."""

    targets: Sequence[str]
    inputs: Sequence[str]
    test: Callable[..., Mask]
    """Is given a target and the inputs. It marks rows, or else each number in a target's lists."""
    is_by_number: bool = False
    compares_units: bool = False


def _for_each_number(target: pa.Array, values: pa.Array) -> Array:
    _, rows = leaves(target)
    return floats_of(values) if rows is None else floats_of(values)[rows]


def _out_of_range(ranges: pa.Array, least: pa.Array, most: pa.Array) -> Mask:
    """A ranger of one fixed distance gives only infinities. Limits that are both 0 are not set."""
    values = floats_of(scalars(ranges))
    low, high = (_for_each_number(ranges, limit) for limit in (least, most))
    invalid: Mask = (values == 0) | ((low < high) & ((values < low) | (values > high)))
    return invalid


def _has_no_estimate(_: pa.Array, covariance: pa.Array) -> Mask:
    missing: Mask = floats_of(element_at(covariance, 0)) == -1
    return missing


def _is_all_zero(target: pa.Array, *_: pa.Array) -> Mask:
    return ~any_leaf(target, floats_of(scalars(target)) != 0)


def _is_uncalibrated(_: pa.Array, intrinsics: pa.Array, *others: pa.Array) -> Mask:
    uncalibrated: Mask = floats_of(element_at(intrinsics, 0)) == 0
    return uncalibrated


def _has_no_fix(_: pa.Array, latitude: pa.Array, longitude: pa.Array, status: pa.Array) -> Mask:
    """NaN is left as it is."""
    north, east = (
        np.nan_to_num(floats_of(axis), nan=1, posinf=1, neginf=1) for axis in (latitude, longitude)
    )
    return ~have_fix(north, east, to_numpy(status))


def _is_unknown_cell(cells: pa.Array, *_: pa.Array) -> Mask:
    unknown: Mask = to_numpy(scalars(cells)) == _UNKNOWN_CELL
    return unknown


_RULES = [
    _Rule(["ranges"], ["range_min", "range_max"], _out_of_range, True, True),
    _Rule(["range"], ["min_range", "max_range"], _out_of_range, True, True),
    *(_Rule([own], [f"{own}_covariance"], _has_no_estimate) for own in _IMU_QUANTITIES),
    *(
        _Rule([f"{own}_covariance"], [f"{own}.x"], _is_all_zero)
        for own in (*_IMU_QUANTITIES, "magnetic_field")
    ),
    *(_Rule(["variance"], [own], _is_all_zero) for own in _MEASURES_WITH_VARIANCE),
    # Foxglove's has no status, and the type of its covariance is never negative.
    _Rule(FIX_COLUMNS, ["latitude", "longitude", "position_covariance_type"], _has_no_fix),
    _Rule(FIX_COLUMNS, ["latitude", "longitude", "status.status"], _has_no_fix),
    _Rule(
        ["position_covariance"], ["position_covariance_type"], lambda _, kind: to_numpy(kind) == 0
    ),
    _Rule(["d", "k", "r", "p"], ["k", "binning_x"], _is_uncalibrated),
    _Rule(["data"], ["info.resolution", "info.width"], _is_unknown_cell, True),
]


class Validity:
    """Reads some of a table's columns as measurements."""

    def __init__(self, schema: pa.Schema, names: Collection[str]) -> None:
        numeric = [own.name for own in schema if holds_numbers(_scalar_type(own.type))]
        self._rules: dict[str, tuple[_Rule, list[str]]] = {}
        for rule in _RULES:
            inputs = [column_named(numeric, name) or "" for name in rule.inputs]
            for target in _targets(rule, numeric) if all(inputs) else ():
                if target in names and _fits(rule, schema, target, inputs):
                    self._rules[target] = rule, inputs
        self.columns = [name for _, inputs in self._rules.values() for name in inputs]
        """The other columns that it needs."""

    def measured(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        """A column, with null for each invalid value."""
        column = rows[name]
        if name not in self._rules:
            return column
        rule, inputs = self._rules[name]
        invalid = rule.test(column, *(rows[own] for own in inputs))
        if not invalid.any():
            return column
        values = scalars(column) if rule.is_by_number else column
        values = values.take(nullable(np.arange(len(values)), invalid))
        return map_scalars(column, values) if rule.is_by_number else values


def _scalar_type(kind: pa.DataType) -> pa.DataType:
    return _scalar_type(kind.value_type) if pa.types.is_list(kind) else kind


def _targets(rule: _Rule, names: Sequence[str]) -> list[str]:
    parts = ("", ".x", ".y", ".z", ".w", ".echoes")
    found = (column_named(names, target + part) for target in rule.targets for part in parts)
    return list(filter(None, found))


def _fits(rule: _Rule, schema: pa.Schema, target: str, inputs: Sequence[str]) -> bool:
    """A pipeline may have given the same names other shapes, or other units."""
    fields = [schema.field(name) for name in inputs]
    depths = [FieldType.of(own.type).depth for own in fields]
    wanted = [int(name.lower() == "k" or name.endswith("_covariance")) for name in inputs]
    units = {unit_of(own) or "m" for own in (schema.field(target), *fields)}
    return depths == wanted and (len(units) == 1 or not rule.compares_units)
