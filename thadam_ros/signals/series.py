"""A signal bound to a table's columns, which picks its samples out of batches of rows."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
    no_rows,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP, FieldType, field_id, unit_of
from thadam_ros.model.constants import ConstantValue
from thadam_ros.model.errors import suggest
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.recent import remember
from thadam_ros.model.times import LATEST, YEAR_2000
from thadam_ros.signals.calls import Angle, Call, Members
from thadam_ros.signals.columns import column_named, find_members, members_at
from thadam_ros.signals.functions import FUNCTIONS, Function, apply_function
from thadam_ros.signals.mixing import labels_in
from thadam_ros.signals.picks import Names, Picks
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import Applied, Node, RowTest, Signal, Word, walk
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


NO_SCOPE = Scope()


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


def needs_origin(node: Node) -> bool:
    """Whether any of it is measured from its recording's GPS origin."""
    return any(function.needs_origin for function in _functions_in(node))


def needs_earlier_samples(node: Node) -> bool:
    """Whether any of it remembers what came before."""
    return any(function.has_memory for function in _functions_in(node))


def _functions_in(node: Node) -> Iterator[Function]:
    words = (w for own in walk(node) if isinstance(own, (Signal, Applied)) for w in own.functions)
    return (FUNCTIONS[word.text] for word in words)


class BoundSignal:
    """Evaluates a signal. Making one checks it against the table, and raises SignalError."""

    def __init__(
        self, signal: Signal, schema: pa.Schema, angles: Mapping[str, Angle] | None = None
    ) -> None:
        """`angles` say what its columns are, if the schema cannot."""
        self.signal = signal
        self.members = find_members(signal, schema.names)
        """The columns that it reads its values from, by the rest of their names."""
        self._tested = [self._tested_column(test, schema) for test in signal.tests]
        self._is_age_of_tf = bool(signal.frames and signal.age)
        self._validity = Validity(schema, self.members.values())
        self._picks = Picks(signal, schema, self._note)
        self.key_lists = tuple(self._picks.key_lists.values())
        """The columns that its keys and indexes are looked up in."""
        self._functions = [FUNCTIONS[word.text] for word in signal.functions]
        self._field_id = field_id(schema.field(self.members[""])) if "" in self.members else 0
        is_single = (
            "" in self.members and FieldType.of(schema.field(self.members[""]).type).base == "f32"
        )
        self.is_single = is_single and all(own.keeps_digits for own in self._functions)
        """Whether its values are 32-bit floats, though a function may have widened them."""
        self._memories: dict[str, _Memory] = {}
        self._names: dict[str, Names] = {}
        self._unmatched: dict[Word, dict[str, None]] = {}
        self._matched: set[Word] = set()

        read = angles or {own: _angle_of(name, schema) for own, name in self.members.items()}
        self._angles = [read.get("", Angle())]
        """What each function is given, and then what the last one gives."""
        for function in self._functions:
            self._angles.append(function.angle(self._angles[-1]))
        self.angles = {"": self._angles[-1]} if self._functions else read
        """What each of its columns is as an angle."""
        self.has_memory = any(function.has_memory for function in self._functions)
        self.has_state = self.has_memory or self._picks.has_named_index
        """Whether a sample can depend on earlier ones of its series."""
        shape = TableShape(schema)
        of_lists = all(pa.types.is_list(schema.field(own).type) for own in self.members.values())
        self.takes_all_joints = bool(shape.joints) and of_lists and not self._picks.picks
        # Several sensors may share a topic, and so may several sets of joints.
        senders = [*shape.frame, *shape.joints[: self.takes_all_joints]] if self.has_memory else []
        self._owner = [*shape.owner, *senders] if self.has_state else []

        needed = [*self.members.values(), *self._tested, *self.key_lists, *self._validity.columns]
        needed += ["error"] * self._is_age_of_tf
        names = list(dict.fromkeys([*needed, *self._owner, "_log_time", "_event_time"]))
        self.columns = list(dict.fromkeys([*names, "_position"]))
        """The columns that `samples` must be given."""
        empty = no_rows(pa.schema(map(schema.field, names)))
        self.types = {name: values.type for name, values in self.samples(empty).members.items()}
        """The type of each of its columns, by the rest of the name."""

    def _tested_column(self, test: RowTest, schema: pa.Schema) -> str:
        name = column_named(schema.names, test.column.text)
        if name is None:
            remedy = suggest(test.column.text, members_at(schema.names, ()))
            message = f"there is no column {test.column.text!r}; {remedy}"
            raise self.signal.error(test.column.at, message)
        return name

    def constant(self, name: Word, scope: Scope) -> ConstantValue | None:
        """A constant of its field's message type, or None if that type is not known."""
        if (constants := scope.facts.constants()) is None:
            return None
        known = constants.of(self._field_id)
        if own := constants.instead_of(name.text, self._field_id):
            raise name.error(f"{name.text} is for another field; {suggest(name.text, own)}")
        if (value := known.get(name.text)) is not None:
            return value
        if name.text in known:
            raise name.error(f"{name.text} changes its value in this recording; write the number")
        if known:
            raise name.error(f"there is no constant {name.text}; {suggest(name.text, known)}")
        raise name.error(
            f"no constants are known for {self.signal.label}, as its type has none or its table is "
            "from an older release; write a number, or text in quotes"
        )

    def check_label(self, text: Word, scope: Scope) -> None:
        """Raise SignalError for text that its `@label` never is."""
        labels = self._labels(self.signal.functions[0], scope)
        if labels and text.text not in labels.values():
            raise text.error(
                f"there is no label {text.text!r}; {suggest(text.text, labels.values())}"
            )

    def _labels(self, word: Word, scope: Scope) -> Mapping[ConstantValue, str] | None:
        if word is not self.signal.functions[0]:
            return {}
        constants = scope.facts.constants()
        return constants.labels(self._field_id) if constants else None

    def samples(
        self, rows: pa.RecordBatch, assets: Sequence[str] | None = None, scope: Scope = NO_SCOPE
    ) -> Samples:
        """The signal in the table's next rows. Each of the `assets` has series of its own."""
        if not (self.has_state and len(rows) and (self._owner or assets is not None)):
            return self._of_series(rows, "", scope)
        labels = {name: labels_in(rows[name]) for name in self._owner}
        named = pa.repeat("", len(rows)) if assets is None else pa.array(assets)
        keys = pa.RecordBatch.from_pydict(labels | {"_asset": named})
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
        # A lookup that failed is no news of a frame.
        kept = is_null(rows["error"]) if self._is_age_of_tf else np.ones(len(rows), bool)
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
        for word, memory, angle in zip(self.signal.functions, kept, self._angles, strict=False):
            labels = partial(self._labels, word, scope)
            call = Call(members, event_time, memory, angle, scope.facts, labels)
            members = {"": apply_function(word, call)}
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
        return json.dumps([*memories, *self._names.items()], default=np.ndarray.tolist)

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
