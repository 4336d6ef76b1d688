"""Reading one declared field: its pointer, its joint name and its unit."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.datasets.options import FieldOptions
from thadam_ros.datasets.units import UnitConversion, parse_unit
from thadam_ros.messages.coerce import coerce
from thadam_ros.messages.json_view import JsonView
from thadam_ros.messages.view import ReadResult, View, split_dots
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

_TIME_ENCODINGS = ("rfc3339", *NANOSECONDS)


class FieldReader:
    """Reads one declared field from a view. Making one checks the field's options."""

    def __init__(self, options: FieldOptions, checks: Checks) -> None:
        self.options = options
        self.pointer = options.pointer
        kind = options.type
        if kind.base == "ts":
            self.clock = TimeFormat(options.unit)
            unit = None
        else:
            self.clock = TimeFormat()
            unit = options.convert_to or options.unit
        self.column = Column(options.id, options.name, kind, unit, origin=options.origin)
        self._conversion = self._check_units(checks)
        wanted = FieldType("f64", kind.depth) if self._conversion else kind
        self.read_as = wanted.listed if options.by_name is not None else wanted
        self._check_pointer(checks)

    def _check_pointer(self, checks: Checks) -> None:
        kind = self.options.type
        stars = split_dots(self.pointer.tokens).count("*")
        if self.options.as_text and kind.base != "str":
            checks.at("type").error(f"as_text gives text; declare {FieldType('str', kind.depth)}")
        if self.options.by_name is not None and (stars or not self.pointer.tokens):
            checks.at("by_name").error("by_name needs `from` to point at one array, like /position")
        elif stars > kind.depth:
            checks.at("type").error(
                f"each * in the pointer gives a list; declare {FieldType(kind.base, stars)}"
            )

    def read(self, view: View) -> ReadResult:
        """The field's value in each row of `view`. May raise NoSuchPathError."""
        if self.options.as_text and isinstance(view, JsonView):
            result = view.read_as_text(self.pointer.tokens, self.read_as)
        else:
            result = view.read(self.pointer.tokens, self.read_as, self.clock)
        if self.options.by_name is not None:
            result = self._pick_by_name(view, result)
        return self._converted(result, self._conversion) if self._conversion else result

    def _pick_by_name(self, view: View, lists: ReadResult) -> ReadResult:
        """From each list, the element whose entry in the sibling `name` list is `by_name`."""
        *above, last = self.pointer.tokens
        sibling = (*above, ".".join([*last.split(".")[:-1], "name"]))
        names = view.read(sibling, FieldType("str", 1), self.clock).values
        counts = list_lengths(names)
        lengths = list_lengths(lists.values)
        hits = np.flatnonzero(to_numpy(pc.equal(names.flatten(), self.options.by_name)))
        rows, first = np.unique(owners_of(counts)[hits], return_index=True)
        index = np.full(len(counts), -1, np.int64)
        index[rows] = ranks_of(counts)[hits[first]]
        missing = (index < 0) | (counts != lengths)
        elements = ReadResult(lists.values.flatten())
        picked = elements.take(offsets_of(lengths)[:-1] + index, missing)
        return picked.with_faults(lists.faults)

    def _converted(self, raw: ReadResult, conversion: UnitConversion) -> ReadResult:
        numbers = scalars(raw.values)
        with np.errstate(all="ignore"):
            values = conversion(to_numpy(numbers))
            if self.options.type.is_integer:
                whole = np.rint(values)
                values = np.where(np.isclose(values, whole, rtol=1e-12, atol=1e-9), whole, values)
        converted = map_scalars(raw.values, nullable(values, is_null(numbers)))
        return coerce(converted, self.options.type, self.clock).with_faults(raw.faults)

    def nulls(self, count: int) -> ReadResult:
        """A column of `count` nulls of the field's type."""
        return ReadResult(pa.nulls(count, self.options.type.arrow))

    def _check_units(self, checks: Checks) -> UnitConversion | None:
        """Report mistakes in `unit` and `convert_to`, and return the conversion they ask for."""
        kind = self.options.type
        unit = self.options.unit
        target = self.options.convert_to
        if kind.base == "ts" and unit is not None and unit not in _TIME_ENCODINGS:
            checks.at("unit").unknown("time encoding", unit, _TIME_ENCODINGS)
        if target and not (unit and kind.is_number):
            checks.at("convert_to").error(
                "convert_to needs a numeric field and its `unit`; add that"
            )
            return None
        if not unit or kind.base == "ts":
            return None
        try:
            parse_unit(unit)
        except ValueError as error:
            checks.at("unit").error(str(error), "config.unit")
            return None
        if not target:
            return None
        try:
            return UnitConversion.between(unit, target)
        except ValueError as error:
            checks.at("convert_to").error(str(error), "config.unit")
            return None
