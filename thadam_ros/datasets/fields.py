"""Reading one declared field: its pointer, its joint name and its unit."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.datasets.options import FieldOptions
from thadam_ros.datasets.units import UnitConversion, parse_unit
from thadam_ros.messages.coerce import coerce
from thadam_ros.messages.view import Read, View, split_dots
from thadam_ros.model.arrays import (
    is_null,
    list_lengths,
    map_scalars,
    nullable,
    offsets_of,
    owners_of,
    ranks_of,
    scalars,
    to_numpy,
)
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.errors import Checks
from thadam_ros.model.times import NANOSECONDS, TimeFormat


class FieldReader:
    def __init__(self, options: FieldOptions, checks: Checks) -> None:
        self.options = options
        self.pointer = options.pointer
        kind, is_time = options.type, options.type.base == "ts"
        self.clock = TimeFormat(options.unit if is_time else None)
        unit = None if is_time else options.convert_to or options.unit
        self.column = Column(options.id, options.name, kind, unit)
        self._conversion = self._check_units(checks)
        wanted = FieldType("f64", kind.depth) if self._conversion else kind
        self.read_as = wanted.listed if options.by_name is not None else wanted

        stars = split_dots(self.pointer.tokens).count("*")
        if options.by_name is not None and (stars or not self.pointer.tokens):
            checks.at("by_name").error("by_name needs `from` to point at one array, like /position")
        elif stars > kind.depth:
            checks.at("type").error(
                f"each * in the pointer gives a list; declare {FieldType(kind.base, stars)}"
            )

    def read(self, view: View) -> Read:
        result = view.read(self.pointer.tokens, self.read_as, self.clock)
        if self.options.by_name is not None:
            result = self._named(view, result)
        return self._converted(result, self._conversion) if self._conversion else result

    def _named(self, view: View, lists: Read) -> Read:
        *above, last = self.pointer.tokens
        sibling = (*above, ".".join([*last.split(".")[:-1], "name"]))
        names = view.read(sibling, FieldType("str", 1), self.clock).values
        counts, lengths = list_lengths(names), list_lengths(lists.values)
        hits = np.flatnonzero(to_numpy(pc.equal(names.flatten(), self.options.by_name)))
        rows, first = np.unique(owners_of(counts)[hits], return_index=True)
        index = np.full(len(counts), -1, np.int64)
        index[rows] = ranks_of(counts)[hits[first]]
        missing = (index < 0) | (counts != lengths)
        picked = Read(lists.values.flatten()).take(offsets_of(lengths)[:-1] + index, missing)
        return picked.also(lists.faults)

    def _converted(self, raw: Read, conversion: UnitConversion) -> Read:
        numbers = scalars(raw.values)
        with np.errstate(all="ignore"):
            values = conversion(to_numpy(numbers))
            if self.options.type.is_integer:
                whole = np.rint(values)
                values = np.where(np.isclose(values, whole, rtol=1e-12, atol=1e-9), whole, values)
        converted = map_scalars(raw.values, nullable(values, is_null(numbers)))
        return coerce(converted, self.options.type, self.clock).also(raw.faults)

    def nulls(self, count: int) -> Read:
        return Read(pa.nulls(count, self.options.type.arrow))

    def _check_units(self, checks: Checks) -> UnitConversion | None:
        kind, unit, target = self.options.type, self.options.unit, self.options.convert_to
        if kind.base == "ts" and unit not in (None, "rfc3339", *NANOSECONDS):
            checks.at("unit").unknown("time encoding", unit or "", ("rfc3339", *NANOSECONDS))
        if target and not (unit and kind.is_number):
            checks.at("convert_to").error(
                "convert_to needs a numeric field and its `unit`; add that"
            )
        elif unit and kind.base != "ts":
            key = "unit"
            try:
                parse_unit(unit)
                key = "convert_to"
                return UnitConversion.between(unit, target) if target else None
            except ValueError as error:
                checks.at(key).error(str(error), "config.unit")
        return None
