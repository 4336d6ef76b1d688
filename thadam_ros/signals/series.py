"""A signal bound to a table's columns, which picks its samples out of batches of rows."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Array,
    Ints,
    Mask,
    keep_rows,
    list_lengths,
    offsets_of,
    place_of,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import nearest, suggest
from thadam_ros.model.times import CLOCK_JUMP
from thadam_ros.signals.functions import FUNCTIONS, Call, Function, Members, WrongInputError
from thadam_ros.signals.syntax import Pick, RowTest, Signal, Word

_KEY_LISTS = ("name", "names", "joint_names", "key")
_MAX_SERIES = 100_000
_MAX_SEEN = 500


def column_named(names: Sequence[str], dotted: str) -> str | None:
    """The column with this name, which a portable table spells with underscores."""
    return next((name for name in (dotted, dotted.replace(".", "_")) if name in names), None)


def members_at(names: Sequence[str], path: Sequence[str]) -> dict[str, str]:
    """The column at a path, or else those under it, each by the rest of its name."""
    dotted = ".".join(path)
    if not path:
        return {name: name for name in names if not name.startswith("_")}
    if name := column_named(names, dotted):
        return {"": name}
    prefixes = [f"{dotted}."]
    if not any("." in name for name in names):
        prefixes.append(dotted.replace(".", "_") + "_")
    return {name[len(p) :]: name for p in prefixes for name in names if name.startswith(p)}


def find_members(signal: Signal, names: Sequence[str]) -> dict[str, str]:
    """`members_at` the signal's path. Raises, with the nearest name, at the first wrong part."""
    path = [word.text for word in signal.path]
    if members := members_at(names, path):
        return members
    known = max(
        count for count in range(len(path) or 1) if not count or members_at(names, path[:count])
    )
    if not path:
        raise signal.error(signal.source.at, "it has no columns but those of the envelope")
    under = members_at(names, path[:known])
    choices = dict.fromkeys(rest.partition(".")[0] for rest in under if rest)
    if not any("." in name for name in names) and (whole := nearest("_".join(path[known:]), under)):
        choices = {whole: None}
    word = signal.path[known]
    remedy = suggest(word.text, choices) if choices else f"{'.'.join(path[:known])} has no parts"
    raise signal.error(word.at, f"there is no {word.text!r} here; {remedy}")


def key_list_for(signal: Signal, pick: Pick, schema: pa.Schema) -> str:
    """The list of names that stands nearest to the signal's column."""
    path = [word.text for word in signal.path]
    for length in range(len(path), -1, -1):
        for key in _KEY_LISTS:
            name = column_named(schema.names, ".".join([*path[:length], key]))
            if name and pa.types.is_list(schema.field(name).type):
                return name
    message = f"no list of names stands beside it to look {pick.word.text!r} up in; use an index"
    raise signal.error(pick.word.at, message)


def key_lists_of(schema: pa.Schema) -> list[str]:
    """The lists of text that name the elements of a table's other lists."""
    endings = tuple(f"{joint}{key}" for joint in "._" for key in _KEY_LISTS)
    return [
        field.name
        for field in schema
        if f".{field.name}".endswith(endings)
        and pa.types.is_list(field.type)
        and field.type.value_type == pa.string()
    ]


def element_at(lists: pa.Array, index: Ints | int) -> pa.Array:
    """An element of each list, counted from its end if negative. Null where there is none."""
    lengths = list_lengths(lists)
    ranks = np.where(np.less(index, 0), lengths + index, index)
    missing = (ranks < 0) | (ranks >= lengths)
    return lists.flatten().take(pa.array(offsets_of(lengths)[:-1] + ranks, mask=missing))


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


@dataclass
class _Memory:
    """What the functions keep of one asset, and the greatest log time that it has had."""

    now: int
    kept: list[list[Any]]


class BoundSignal:
    """Evaluates a signal. Making one checks it against the table, and raises SignalError."""

    def __init__(self, signal: Signal, schema: pa.Schema) -> None:
        self.signal = signal
        self._members = find_members(signal, schema.names)
        self._tested = [self._tested_column(test, schema) for test in signal.tests]
        self._key_lists = {
            pick: key_list_for(signal, pick, schema) for pick in signal.picks if pick.place is None
        }
        self.key_lists = tuple(self._key_lists.values())
        """The columns that its keys are looked up in."""
        self._functions = [self._function(word) for word in signal.functions]
        self._memories: OrderedDict[str, _Memory] = OrderedDict()
        self._unmatched: dict[Word, dict[str, None]] = {}
        self._matched: set[Word] = set()

        self.period: float | None = None
        """A whole turn, if it is an angle that wraps."""
        for function in self._functions:
            self.period = function.period(self.period)
        self.has_memory = any(function.has_memory for function in self._functions)
        needed = [*self._members.values(), *self._tested, *self._key_lists.values()]
        self.columns = list(dict.fromkeys([*needed, "_log_time", "_event_time"]))
        """The columns that `samples` must be given."""
        empty = pa.RecordBatch.from_pylist([], pa.schema(map(schema.field, self.columns)))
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

    def samples(self, rows: pa.RecordBatch, assets: Sequence[str] | None = None) -> Samples:
        """The signal in the table's next rows. Each of the `assets` is a series of its own."""
        members = {member: rows[name] for member, name in self._members.items()}
        kept = self._passing_tests(rows)
        for number, pick in enumerate(self.signal.picks):
            index: Ints | int | None = pick.place
            if index is None:
                index = self._places(rows, number, kept)
                kept &= index >= 0
            members = self._picked(members, pick, index)
        if not kept.all():
            members = {member: values.filter(kept) for member, values in members.items()}
        if not self._functions:
            return Samples(kept, members)
        times = keep_rows(rows.select(["_log_time", "_event_time"]), kept)
        event_time = times["_event_time"].cast(TIMESTAMP)
        if not (self.has_memory and kept.any()):
            fresh: list[list[Any]] = [[] for _ in self._functions]
            return Samples(kept, {"": self._apply(members, event_time, fresh)})
        keys = None if assets is None else np.array(assets, object)[kept]
        log_time = to_numpy(times["_log_time"].cast(TIMESTAMP))
        parts = []
        order = []
        for run, memory in self._runs(keys, log_time):
            own = {member: values.take(run) for member, values in members.items()}
            parts.append(self._apply(own, event_time.take(run), memory.kept))
            order.append(run)
        return Samples(kept, {"": pa.concat_arrays(parts).take(np.argsort(np.concatenate(order)))})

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

    def _places(self, rows: pa.RecordBatch, number: int, kept: Mask) -> Ints:
        """Where a pick's key is in each row. A nested list of keys takes the earlier picks too."""
        pick = self.signal.picks[number]
        keys = rows[self._key_lists[pick]]
        for earlier in self.signal.picks[:number]:
            if pa.types.is_list(keys.type.value_type) and earlier.place is not None:
                keys = element_at(keys, earlier.place)
        if pa.types.is_list(keys.type.value_type):
            raise self.signal.error(pick.word.at, "its names are in lists of lists; index it first")
        places = place_of(keys, pick.word.text)
        if kept.any():
            self._note(pick.word, bool((places[kept] >= 0).any()), keys.filter(kept).flatten())
        return places

    def _picked(self, members: Members, pick: Pick, index: Ints | int) -> Members:
        lists = {name: values for name, values in members.items() if pa.types.is_list(values.type)}
        if not lists:
            raise self.signal.error(pick.word.at, "this is not a list, so it has no elements")
        is_nested = any(pa.types.is_list(values.type.value_type) for values in lists.values())
        if pick.place is None and is_nested:
            raise self.signal.error(
                pick.word.at, "this is a list of lists; index it before the key"
            )
        return {name: element_at(values, index) for name, values in lists.items()}

    def _apply(self, members: Members, event_time: pa.Array, kept: list[list[Any]]) -> pa.Array:
        for word, function, memory in zip(
            self.signal.functions, self._functions, kept, strict=True
        ):
            try:
                with np.errstate(all="ignore"):
                    members = {"": function.apply(Call(members, event_time, memory))}
            except WrongInputError as error:
                given = str(members[""].type) if "" in members else ", ".join(list(members)[:12])
                message = f"{word.text} needs {error}, and is given {given}"
                raise self.signal.error(word.at, message) from None
        return members[""]

    def _runs(self, keys: Array | None, log_time: Ints) -> Iterator[tuple[Ints, _Memory]]:
        """Each asset's samples, cut at each clock jump, with the memory that they go on from."""
        encoded = pa.array([""] * len(log_time) if keys is None else keys).dictionary_encode()
        codes = to_numpy(encoded.indices)
        groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        for key, rows in zip(encoded.dictionary.to_pylist(), groups, strict=True):
            rest = rows
            while len(rest):
                times = log_time[rest]
                memory = self._memory(key, int(times[0]))
                reached = np.maximum(np.maximum.accumulate(times), memory.now)
                jumps = np.flatnonzero(reached - times > CLOCK_JUMP)
                count = int(jumps[0]) if len(jumps) else len(rest)
                memory.now = int(reached[count - 1])
                yield rest[:count], memory
                rest = rest[count:]

    def _memory(self, key: str, time: int) -> _Memory:
        memory = self._memories.pop(key, None)
        if memory is None or memory.now - time > CLOCK_JUMP:
            memory = _Memory(time, [[] for _ in self._functions])
        self._memories[key] = memory
        if len(self._memories) > _MAX_SERIES:
            self._memories.popitem(last=False)
        return memory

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
        """Its functions' memory, as JSON for `load`."""
        return json.dumps([[key, m.now, m.kept] for key, m in self._memories.items()])

    def load(self, saved: str) -> None:
        """Go on from what `save` gave."""
        entries = json.loads(saved)
        self._memories = OrderedDict((key, _Memory(now, kept)) for key, now, kept in entries)
