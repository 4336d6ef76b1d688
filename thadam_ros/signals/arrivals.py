"""A term's samples as a `Follower` takes them: one for each series, with how long it holds."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Array,
    Ints,
    concat_rows,
    from_ipc,
    group_rows,
    keep_rows,
    list_lengths,
    nullable,
    offsets_of,
    owners_of,
    ranks_of,
    spread,
    to_ipc,
    to_numpy,
    with_columns,
)
from thadam_ros.model.columns import TIMESTAMP, FieldType
from thadam_ros.model.recent import remember
from thadam_ros.model.times import LATEST
from thadam_ros.signals.calls import Angle, Members
from thadam_ros.signals.columns import members_at
from thadam_ros.signals.expression import VALUE, BoundExpression, value_columns
from thadam_ros.signals.mixing import Mixture, are_of_others, describe_mixture, labels_in
from thadam_ros.signals.picks import GOAL_IDS, names_signal
from thadam_ros.signals.series import BoundSignal, Scope
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.terms import matching_of
from thadam_ros.timing.gaps import Cadence
from thadam_ros.timing.holding import Holding

MAX_SERIES = 10_000
QUALIFIER = "\x1f"
"""In a series' name, what follows this is needed only to tell it from a namesake."""
_ELEMENTS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Arrivals:
    """Samples in order of time.

    The `rows` have a `time` that never leaps, a `position`, an event `stamp`, the `limit` for which
    each holds, a `series` and the `value_columns`.
    """

    rows: pa.RecordBatch
    angles: Mapping[str, Angle] = field(default_factory=dict)
    kind: str = ""
    """What tells its series apart, if it has several."""
    is_whole: bool = False
    """Whether a message lists all the series that there are. Each then has a row with no series."""
    is_latched: bool = False

    def __getitem__(self, column: str) -> Ints:
        return to_numpy(self.rows[column])

    @property
    def members(self) -> Members:
        """Its values."""
        names = members_at(self.rows.schema.names, [VALUE])
        return {member: self.rows[name] for member, name in names.items()}

    def take(self, rows: Array) -> Arrivals:
        """Some of them, by their numbers or by a mask."""
        own = keep_rows(self.rows, rows) if rows.dtype == bool else self.rows.take(rows)
        return replace(self, rows=own)

    def changed(self, **columns: Ints) -> Arrivals:
        """These with other numbers in some columns."""
        arrays = {name: pa.array(values) for name, values in columns.items()}
        return replace(self, rows=with_columns(self.rows, arrays))

    def after(self, earlier: Arrivals | None) -> Arrivals:
        """Those and then these. Samples from before a topic changed its type are left behind."""
        if earlier is None or earlier.rows.schema != self.rows.schema:
            return self
        return replace(self, rows=concat_rows([earlier.rows, self.rows]))

    def save(self) -> dict[str, Any]:
        """As data that JSON can hold."""
        return vars(self) | {"rows": base64.b64encode(to_ipc(self.rows)).decode()}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> Arrivals:
        """Those that `save` gave."""
        rows = from_ipc(base64.b64decode(saved["rows"]))
        angles = {name: Angle(*angle) for name, angle in saved["angles"].items()}
        return cls(**{**saved, "rows": rows, "angles": angles})


class TermRows(NamedTuple):
    """The next rows of a term's table, and what is known of them."""

    rows: pa.RecordBatch
    times: Ints
    """Their log times, less any leaps."""
    scope: Scope
    is_latched: bool
    assets: Sequence[str] | None = None


class TermReader:
    """Turns rows into arrivals. `levels` are the table's identity columns."""

    def __init__(
        self, bound: BoundExpression, schema: pa.Schema, levels: Sequence[str] = ()
    ) -> None:
        self.bound = bound
        self._shape = shape = TableShape(schema)
        signal = bound.signal
        self._tolerance = matching_of(signal)[1]
        self._depth = max(FieldType.of(own).depth for own in bound.types.values())
        listed = (
            own for own in bound.signals.values() if any(map(pa.types.is_list, own.types.values()))
        )
        names = next((names_signal(own.signal, schema) for own in listed), None)
        self._names = BoundSignal(names, schema) if names and self._depth else None

        owner = shape.owner or shape.log[:1]
        is_chosen = bool(owner) and any(test.column.text == owner[0] for test in signal.tests)
        owner = [] if is_chosen or (signal.age and not signal.path) else owner
        self._told_by = [*levels, *owner[:1]]
        self._qualifier = owner[1:]
        are_goals = self._names and self._names.members[""].replace("_", ".") == GOAL_IDS.replace(
            "_", "."
        )
        element = "goal" if are_goals else "name" if self._names else "index"
        self._has_senders = element == "name"
        whose = ["status"] if shape.diagnostic else ["logger"] if shape.log else owner
        self.kind = " and ".join([*levels, *whose[: bool(owner)], *[element] * bool(self._depth)])
        """What tells its series apart, if it has several."""
        self.is_of_events = bool(shape.log) and self._tolerance is None and not signal.age
        """Whether its samples hold for no time."""
        self._is_whole = self.kind in ("goal", "index")
        self._mixture = Mixture(schema, bound.takes_all_joints)
        self._mixture.columns = []
        if self.kind or signal.tests or (signal.age and not signal.path):
            self._mixture.frame = []
        needed = [*self._told_by, *self._qualifier, *shape.diagnostic[:1], *self._mixture.frame]
        needed += ["_topic", "_header_time"]
        self.columns = [*bound.columns, *(self._names.columns if self._names else ()), *needed]
        """The columns that it must be given."""

    def read(self, part: TermRows, holdings: dict[str, Holding]) -> Iterator[Arrivals]:
        """The samples in the next rows. `holdings` are those of each sender, and are kept up."""
        if self._depth > 1:
            raise self.bound.signal.source.error(
                "this is a list of lists; pick from it, as with [0]"
            )
        kept, members = self.bound.samples(part.rows, part.assets, part.scope)
        is_wanted = are_of_others(part.rows, self._shape, self.bound.signal)
        if not is_wanted.all():
            members = {name: own.filter(is_wanted[kept]) for name, own in members.items()}
            kept = kept & is_wanted
        if not kept.any():
            return
        rows = keep_rows(part.rows, kept)
        self._mixture.observe(part.scope.recording, rows)
        names = None
        if self._names:
            found = self._names.samples(part.rows, part.assets, part.scope)
            names = spread(found.members[""], found.rows).filter(kept)
        columns = {
            "time": part.times[kept],
            "position": rows["_position"],
            "stamp": rows["_event_time"].cast(TIMESTAMP),
            "limit": self._limits(
                part._replace(rows=rows, times=part.times[kept]), names, holdings
            ),
            "series": _joined(" ", [rows[name] for name in self._told_by], len(rows)),
        }
        whole = pa.RecordBatch.from_pydict(columns | value_columns(members))
        qualifiers = [rows[name] for name in self._qualifier]
        for own, of_rows in (
            self._by_element(whole, names) if self._depth else [(whole, slice(None))]
        ):
            named = _qualified(
                own, [q if isinstance(of_rows, slice) else q.take(of_rows) for q in qualifiers]
            )
            yield Arrivals(
                named, self.bound.empty.angles, self.kind, self._is_whole, part.is_latched
            )

    def check_unmixed(self) -> None:
        """Raise SignalError if its samples so far are those of several sensors that take turns."""
        source = self.bound.signal.source
        if found := self._mixture.mixed():
            facts, test = describe_mixture(source.text, *found)
            remedy = f"choose one, as in '{source.text}{test}'"
            if self.bound.takes_all_joints and found[0] in self._shape.joints:
                remedy = "pick a joint, or compare the whole list to follow each joint"
            raise source.error(f"{facts}; {remedy}")

    def _limits(self, part: TermRows, names: pa.Array | None, holdings: dict[str, Holding]) -> Ints:
        """A line of a log is an event, and holds for no time."""
        rows = part.rows
        if self._tolerance is not None:
            return np.full(len(rows), self._tolerance)
        if self._shape.log or part.is_latched:
            return np.full(len(rows), 0 if self._shape.log else LATEST)
        senders = {name: rows[name] for name in (*self._told_by, *self._qualifier, "_topic")}
        if names is not None and self._has_senders and pa.types.is_list(names.type):
            senders["_first"] = labels_in(names)
        limits = np.empty(len(rows), np.int64)
        for key, chosen in group_rows(pa.RecordBatch.from_pydict(senders), list(senders)):
            numbers = np.arange(len(rows))[chosen]

            def is_steady(cadence: Cadence, row: int, numbers: Ints = numbers) -> bool:
                topic, stamp = (rows[name][numbers[row]] for name in ("_topic", "_header_time"))
                return self._shape.is_steady(topic.as_py(), cadence, stamp.is_valid)

            holding = holdings.get(sender := json.dumps(key), Holding())
            limits[chosen] = holding.limits(part.times[chosen], is_steady)
            remember(holdings, [(sender, holding)], MAX_SERIES)
        return limits

    def _by_element(
        self, whole: pa.RecordBatch, names: pa.Array | None
    ) -> Iterator[tuple[pa.RecordBatch, Ints | slice]]:
        """A row for each element of the lists, a few at a time, with the row that each is from."""
        lists = [name for name in whole.schema.names if pa.types.is_list(whole[name].type)]
        lengths = list_lengths(whole[lists[0]])
        if lengths.max() > MAX_SERIES:
            message = f"its lists have over {MAX_SERIES:,} elements; use a function such as @min"
            raise self.bound.signal.source.error(message)
        step = max(_ELEMENTS_AT_ONCE // max(int(lengths.max()), 1), 1)
        for start in range(0, len(whole), step):
            part = whole.slice(start, step)
            counts = lengths[start : start + step]
            owners = owners_of(counts + self._is_whole)
            ranks = ranks_of(counts + self._is_whole) - self._is_whole
            changes = {name: _elements(part[name], counts, owners, ranks) for name in lists}
            labels = nullable(ranks, ranks < 0).cast(pa.string())
            if names is not None:
                own = _elements(_decoded(names.slice(start, step)), counts, owners, ranks)
                labels = pc.coalesce(_as_text(own), labels)
            if self._told_by:
                labels = _joined(" ", [part["series"].take(owners), labels], len(owners))
            rows = with_columns(part.drop_columns(lists).take(owners), changes | {"series": labels})
            yield rows, owners + start


def _elements(lists: pa.Array, counts: Ints, owners: Ints, ranks: Ints) -> pa.Array:
    """Those at these places. A list that has not `counts` of them gives nulls."""
    own = list_lengths(lists)
    missing = (ranks < 0) | (own != counts)[owners]
    return lists.flatten().take(pa.array(offsets_of(own)[owners] + ranks, mask=missing))


def _decoded(values: pa.Array) -> pa.Array:
    return values.dictionary.take(values.indices) if pa.types.is_dictionary(values.type) else values


def _as_text(names: pa.Array) -> pa.Array:
    if names.type != pa.binary():
        return names.cast(pa.string())
    coded = names.dictionary_encode()
    return pa.array([own.hex() for own in coded.dictionary.to_pylist()], pa.string()).take(
        coded.indices
    )


def _joined(separator: str, texts: Sequence[pa.Array], count: int) -> pa.Array:
    if not texts:
        return pa.nulls(count, pa.string())
    return pc.binary_join_element_wise(
        *(own.cast(pa.string()).fill_null("") for own in texts), separator
    )


def _qualified(rows: pa.RecordBatch, qualifiers: Sequence[pa.Array]) -> pa.RecordBatch:
    """No series has an empty name, which stands for the condition as a whole."""
    series = rows["series"]
    series = pc.if_else(pc.equal(series, ""), "(no name)", series)
    return with_columns(
        rows, {"series": _joined(QUALIFIER, [series, *qualifiers], 0) if qualifiers else series}
    )
