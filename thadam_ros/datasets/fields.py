"""Reading a batch's fields and event times, and keeping track of the messages that fail."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.datasets.options import FieldOptions, Time
from thadam_ros.datasets.units import UnitConversion, parse_unit
from thadam_ros.messages.coerce import coerce
from thadam_ros.messages.json_view import JsonView
from thadam_ros.messages.view import Fault, Pointer, ReadResult, View, split_dots
from thadam_ros.model.arrays import (
    Ints,
    Mask,
    is_null,
    labels,
    list_lengths,
    map_scalars,
    nullable,
    offsets_of,
    place_of,
    scalars,
    to_numpy,
)
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.counts import Rejects
from thadam_ros.model.errors import Checks
from thadam_ros.model.times import DAY, NANOSECONDS, YEAR_2000, TimeFormat

_TIME_ENCODINGS = ("rfc3339", *NANOSECONDS)
DOMAINS = ("utc", "sim", "unknown")
_UTC, _SIM, _UNKNOWN = range(len(DOMAINS))
_BARE_STAMP = Pointer(("stamp",))
"""ROS itself leaves this at zero in /parameter_events, until a node has heard /clock."""
_FAULT_CAUSES = {
    Fault.KIND: ("decode.type_mismatch", "holds a value of another kind"),
    Fault.RANGE: ("schema.narrowing", "holds a value outside the range of its type"),
    Fault.BAD_TIME: ("decode.invalid_time", "is not a time in its unit, or has no UTC offset"),
}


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
        lengths = list_lengths(lists.values)
        index = place_of(names, self.options.by_name or "")
        missing = (index < 0) | (list_lengths(names) != lengths)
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


class RawTimes(NamedTuple):
    """Each row's event time as it was read."""

    values: Ints
    absent: Mask
    are_stamps: bool = False
    """Whether they are ROS stamps, for which 0 may mean that none was set."""


class EventTimes(NamedTuple):
    """Each row's event time and its `_time_domain`, and what is wrong with it."""

    values: Ints
    domains: pa.Array
    missing: Mask
    skewed: Mask


def guess_domains(times: Ints, log_times: Ints) -> Ints:
    """For each time, the place in DOMAINS of the clock that it appears to be on."""
    is_near = np.abs(times - log_times) <= DAY
    return np.where(times < YEAR_2000, _SIM, np.where(is_near, _UTC, _UNKNOWN))


def judge(rule: Time, raw: RawTimes, log_times: Ints, static: Mask) -> EventTimes:
    """Apply a dataset's `time` rule. A `static` row holds for all time, so is never late."""
    is_auto = rule.domain == "auto"
    values = raw.values
    missing = raw.absent
    if raw.are_stamps and (is_auto or rule.domain == "utc"):
        unset = (values == 0) & (static | ~missing)
        is_optional = static
        if is_auto:
            unset &= log_times >= YEAR_2000  # A simulation does begin at zero.
            is_optional = static | (rule.field == _BARE_STAMP)
        values = np.where(unset & is_optional, log_times, values)
        missing = (missing | unset) & ~(unset & is_optional)

    if is_auto:
        codes = guess_domains(np.where(missing, log_times, values), log_times)
        domains = labels(DOMAINS, codes)
        on_wall_clock = codes != _SIM
    else:
        domains = labels([rule.domain], np.zeros(len(values), np.int32))
        on_wall_clock = np.full(len(values), rule.domain == "utc")

    skewed = np.zeros(len(values), bool)
    if rule.max_skew is not None:
        is_far = (values > log_times + rule.max_skew) | (values < log_times - rule.max_skew)
        skewed = is_far & on_wall_clock & ~missing & ~static
    return EventTimes(values, domains, missing, skewed)


class Rejections:
    """Collects the rejected messages of one batch, each with the first cause found for it."""

    def __init__(self, count: int) -> None:
        self._cause_number = np.zeros(count, np.int32)
        """For each message, its cause's place in `_causes`, counted from 1; 0 if it has none."""
        self._causes: list[tuple[str, str]] = []

    @property
    def valid(self) -> Mask:
        """Which messages have not been rejected so far."""
        valid: Mask = self._cause_number == 0
        return valid

    def reject(self, messages: Ints, code: str, reason: str) -> None:
        """Reject these messages. One that is already rejected keeps its first cause."""
        fresh = messages[self._cause_number[messages] == 0]
        if len(fresh):
            self._causes.append((code, reason))
            self._cause_number[fresh] = len(self._causes)

    def reject_faults(self, read: ReadResult, messages: Ints, subject: str) -> None:
        """Reject the messages whose values in `read` did not fit."""
        if read.faults is not None:
            for fault, (code, reason) in _FAULT_CAUSES.items():
                self.reject(messages[read.faults == fault], code, f"{subject} {reason}")

    def rejects(self, batch: MessageBatch, excused: Mask) -> list[Rejects]:
        """The rejected messages of `batch` by cause, less those that are `excused`."""
        found = []
        for number, (code, reason) in enumerate(self._causes, 1):
            rejected = (self._cause_number == number) & ~excused
            part = batch.take(np.flatnonzero(rejected))
            if len(part):
                topics = [part.channels[index].topic for index in part.channel.tolist()]
                found.append(Rejects(part.position, part.log_time, topics, code, reason))
        return found
