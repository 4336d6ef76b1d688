"""A signal bound to a table's columns, which picks its samples out of batches of rows."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Mask,
    group_rows,
    is_null,
    keep_rows,
    nanoseconds,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP, unit_of
from thadam_ros.model.errors import suggest
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.recent import remember
from thadam_ros.model.times import LATEST, YEAR_2000
from thadam_ros.signals.columns import column_named, find_members, members_at
from thadam_ros.signals.functions import FUNCTIONS, Angle, Call, Function, Members, WrongInputError
from thadam_ros.signals.mixing import labels_in
from thadam_ros.signals.picks import Names, Picks
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import RowTest, Signal, Word
from thadam_ros.signals.validity import Validity
from thadam_ros.timing.runs import count_before_reset

_MAX_SERIES = 100_000
_MAX_SEEN = 500


def has_value(column: pa.Array, text: str) -> Mask:
    """Which rows have the value that `text` spells. Raises ValueError if none of its type can."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    try:
        return to_numpy(pc.equal(column, pa.scalar(text).cast(column.type)))
    except pa.ArrowException as error:
        raise ValueError(f"{text!r} cannot be compared with a column of {column.type}") from error


class Samples(NamedTuple):
    """Which rows of a batch are samples of a signal, and its values in just those."""

    rows: Mask
    members: Members


class Scope(NamedTuple):
    """What is known of the recording that some rows are from."""

    recording: str = ""
    run: int | None = None
    """Their run. If it is not given, one begins wherever their own times go back."""
    facts: RecordingFacts = NO_FACTS


_NO_SCOPE = Scope()


@dataclass
class _Memory:
    """What the functions keep of one series, and the greatest times that it has had."""

    now: int
    kept: list[list[Any]]
    sim_time: int = 0
    position: int = LATEST

    def take(self, times: pa.RecordBatch, facts: RecordingFacts) -> int:
        """Go on through the next samples until a run begins, and return how many that is."""
        log_times = nanoseconds(times["_log_time"])
        positions = to_numpy(times["_position"])
        stamps = nanoseconds(times["_event_time"])
        counts = [count_before_reset(log_times, self.now)]
        ticks = np.flatnonzero(~is_null(times["_event_time"]) & (stamps < YEAR_2000))
        if len(ticks):
            counts += ticks[count_before_reset(stamps[ticks], self.sim_time) :][:1].tolist()
        else:  # It has no stamps that would show a simulator's reset.
            resets = facts.resets()
            place = bisect_right(resets, min(self.position, int(positions[0])))
            counts += np.searchsorted(positions, resets[place : place + 1]).tolist()
        count = min(counts)
        self.now = int(log_times[:count].max(initial=self.now))
        self.sim_time = int(stamps[ticks[ticks < count]].max(initial=self.sim_time))
        self.position = int(positions[count - 1])
        return count


def needs_origin(signal: Signal) -> bool:
    """Whether a signal is measured from its recording's GPS origin."""
    functions = (FUNCTIONS.get(word.text) for word in signal.functions)
    return any(function and function.needs_origin for function in functions)


class BoundSignal:
    """Evaluates a signal. Making one checks it against the table, and raises SignalError."""

    def __init__(self, signal: Signal, schema: pa.Schema) -> None:
        self.signal = signal
        self.members = find_members(signal, schema.names)
        """The columns that it reads its values from, by the rest of their names."""
        self._tested = [self._tested_column(test, schema) for test in signal.tests]
        self._validity = Validity(schema, self.members.values())
        self._picks = Picks(signal, schema, self._note)
        self.key_lists = tuple(self._picks.key_lists.values())
        """The columns that its keys and indexes are looked up in."""
        self._functions = [self._function(word) for word in signal.functions]
        self._memories: dict[str, _Memory] = {}
        self._names: dict[str, Names] = {}
        self._unmatched: dict[Word, dict[str, None]] = {}
        self._matched: set[Word] = set()

        self._angles = [_angle_of(self.members.get("", ""), schema)]
        """What each function is given, and then what the last one gives."""
        for function in self._functions:
            self._angles.append(function.angle(self._angles[-1]))
        last = self._angles[-1]
        self.periods = {"": last.turn} if last.wraps else {}
        """A whole turn, for each of its columns that is an angle which wraps."""
        if not self._functions:
            self.periods = periods_of(self.members, schema)
        self.has_memory = any(function.has_memory for function in self._functions)
        self.has_state = self.has_memory or self._picks.has_named_index
        """Whether a sample can depend on earlier ones of its series."""
        shape = TableShape(schema)
        of_lists = all(pa.types.is_list(schema.field(own).type) for own in self.members.values())
        self.takes_all_joints = bool(shape.joints) and of_lists and not signal.picks
        # Several sensors may share a topic, and so may several sets of joints.
        senders = [*shape.frame, *shape.joints[: self.takes_all_joints]] if self.has_memory else []
        self._owner = [*shape.owner, *senders] if self.has_state else []

        needed = [*self.members.values(), *self._tested, *self.key_lists, *self._validity.columns]
        names = list(dict.fromkeys([*needed, *self._owner, "_log_time", "_event_time"]))
        self.columns = list(dict.fromkeys([*names, "_position"]))
        """The columns that `samples` must be given."""
        empty = pa.RecordBatch.from_pylist([], pa.schema(map(schema.field, names)))
        self.types = {name: values.type for name, values in self.samples(empty).members.items()}
        """The type of each of its columns, by the rest of the name."""

    def _tested_column(self, test: RowTest, schema: pa.Schema) -> str:
        name = column_named(schema.names, test.column.text)
        if name is None:
            remedy = suggest(test.column.text, members_at(schema.names, ()))
            message = f"there is no column {test.column.text!r}; {remedy}"
            raise self.signal.error(test.column.at, message)
        return name

    def _function(self, word: Word) -> Function:
        if word.text not in FUNCTIONS:
            message = f"there is no function {word.text}; {suggest(word.text, FUNCTIONS)}"
            raise self.signal.error(word.at, message)
        return FUNCTIONS[word.text]

    def samples(
        self, rows: pa.RecordBatch, assets: Sequence[str] | None = None, scope: Scope = _NO_SCOPE
    ) -> Samples:
        """The signal in the table's next rows. Each of the `assets` has series of its own."""
        if not (self.has_state and len(rows) and (self._owner or assets is not None)):
            return self._of_series(rows, "", scope)
        labels = {name: labels_in(rows[name]) for name in self._owner}
        keys = pa.RecordBatch.from_pydict(labels | {"_asset": pa.array(assets or [""] * len(rows))})
        kept = np.zeros(len(rows), bool)
        places = []
        parts = []
        for (*owner, asset), chosen in group_rows(keys, keys.schema.names):
            numbers = np.arange(len(rows))[chosen]
            own = rows if isinstance(chosen, slice) else rows.select(self.columns).take(numbers)
            found = self._of_series(own, asset + (json.dumps(owner) if owner else ""), scope)
            kept[numbers] = found.rows
            places.append(numbers[found.rows])
            parts.append(found.members)
        order = np.argsort(np.concatenate(places))
        members = {
            name: pa.concat_arrays([part[name] for part in parts]).take(order) for name in parts[0]
        }
        return Samples(kept, members)

    def _of_series(self, rows: pa.RecordBatch, series: str, scope: Scope) -> Samples:
        members = {own: self._validity.measured(rows, name) for own, name in self.members.items()}
        kept = self._passing_tests(rows)
        names = self._names.get(scope.recording + series, {})
        members = self._picks.apply(rows, members, kept, names)
        if names:
            remember(self._names, [(scope.recording + series, names)], _MAX_SERIES)
        if not kept.all():
            members = {member: values.filter(kept) for member, values in members.items()}
        if not self._functions:
            return Samples(kept, members)

        event_time = keep_rows(rows.select(["_event_time"]), kept)["_event_time"].cast(TIMESTAMP)
        if not (self.has_memory and kept.any()):
            fresh: list[list[Any]] = [[] for _ in self._functions]
            return Samples(kept, {"": self._apply(members, event_time, fresh, scope)})
        times = keep_rows(rows.select(["_log_time", "_event_time", "_position"]), kept)
        parts = [
            self._apply({m: own[run] for m, own in members.items()}, event_time[run], memory, scope)
            for run, memory in self._runs(series, scope, times)
        ]
        return Samples(kept, {"": pa.concat_arrays(parts)})

    def _passing_tests(self, rows: pa.RecordBatch) -> Mask:
        kept = np.ones(len(rows), bool)
        for test, name in zip(self.signal.tests, self._tested, strict=True):
            try:
                passing = has_value(rows[name], test.value.text)
            except ValueError as error:
                raise self.signal.error(test.value.at, str(error)) from None
            self._note(test.value, bool(passing.any()), rows[name])
            kept &= passing
        return kept

    def _apply(
        self, members: Members, event_time: pa.Array, kept: list[list[Any]], scope: Scope
    ) -> pa.Array:
        steps = zip(self.signal.functions, self._functions, kept, self._angles, strict=False)
        for word, function, memory, angle in steps:
            try:
                with np.errstate(all="ignore"):
                    call = Call(members, event_time, memory, angle, scope.facts)
                    members = {"": function.apply(call)}
            except WrongInputError as error:
                given = str(members[""].type) if "" in members else ", ".join(list(members)[:12])
                message = f"{word.text} needs {error}, and is given {given}"
                raise self.signal.error(word.at, message) from None
        return members[""]

    def _runs(
        self, series: str, scope: Scope, times: pa.RecordBatch
    ) -> Iterator[tuple[slice, list[list[Any]]]]:
        """A series' samples in each run, with the memory that they go on from."""
        key = series if scope.run is None else f"{scope.recording} {scope.run} {series}"
        memory = self._memories.get(key)
        start = 0
        while start < len(times):
            memory = memory or _Memory(-LATEST // 2, [[] for _ in self._functions])
            count = len(times) if scope.run else memory.take(times.slice(start), scope.facts)
            remember(self._memories, [(key, memory)], _MAX_SERIES)
            if count:
                yield slice(start, start + count), memory.kept
            start += count
            memory = None

    def _note(self, word: Word, is_found: bool, candidates: pa.Array) -> None:
        if is_found:
            self._matched.add(word)
        elif word not in self._matched and len(candidates):
            seen = self._unmatched.setdefault(word, {})
            distinct = candidates.unique().drop_null()[: _MAX_SEEN - len(seen)]
            seen |= dict.fromkeys(map(str, distinct.to_pylist()))

    def check_matched(self) -> None:
        """Once all rows are read, raise for a key or a tested value that none of them had."""
        for word, seen in self._unmatched.items():
            if word not in self._matched:
                message = f"no row has {word.text!r}; {suggest(word.text, seen)}"
                raise self.signal.error(word.at, message)

    def save(self) -> str:
        """Its state, as JSON for `load`: each series' memory, and then each one's names."""
        memories = [
            [key, m.now, m.kept, m.sim_time, m.position] for key, m in self._memories.items()
        ]
        return json.dumps([*memories, *self._names.items()])

    def load(self, saved: str) -> None:
        """Go on from what `save` gave."""
        entries = json.loads(saved)
        self._memories = {key: _Memory(*rest) for key, *rest in entries if len(rest) > 1}
        self._names = {key: rest[0] for key, *rest in entries if len(rest) == 1}


def periods_of(columns: Mapping[str, str], schema: pa.Schema) -> dict[str, float]:
    """A whole turn, by the key of each of these columns that is an angle which wraps."""
    angles = {key: _angle_of(name, schema) for key, name in columns.items()}
    return {key: angle.turn for key, angle in angles.items() if angle.wraps}


def _angle_of(name: str, schema: pa.Schema) -> Angle:
    """What a column is known to be. The `theta` of a pose in a plane is a heading."""
    prefix = name.removesuffix("theta")
    wraps = name != prefix and {f"{prefix}x", f"{prefix}y"} <= set(schema.names)
    wraps = wraps and pa.types.is_floating(schema.field(name).type)
    is_in_degrees = bool(name) and unit_of(schema.field(name)) == "deg"
    return Angle(360.0 if is_in_degrees else math.tau, wraps)
