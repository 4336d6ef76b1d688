"""Picking elements out of lists, by the names that stand beside them wherever there are any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, Mask, list_lengths, offsets_of, place_of
from thadam_ros.model.columns import FieldType
from thadam_ros.signals.calls import Members
from thadam_ros.signals.columns import column_named, members_at
from thadam_ros.signals.syntax import Pick, Signal, Word
from thadam_ros.signals.terms import has_wildcard

_KEY_LISTS = ("name", "names", "joint_names", "key", "interface_names")
GOAL_IDS = "status_list.goal_info.goal_id.uuid"

Names = dict[str, str]
"""What one series' indexes stand for, by the number of their pick. "" is for a plain place."""
NoteKey = Callable[[Word, bool, pa.Array], None]
"""Is told whether some rows had a key, and which keys they had."""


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


def distinct_names(keys: pa.Array) -> pa.Array:
    """All that some lists of names have."""
    lists = keys.dictionary if pa.types.is_dictionary(keys.type) else keys
    return lists.flatten().unique().cast(pa.string())


def names_signal(signal: Signal, schema: pa.Schema) -> Signal | None:
    """The signal whose lists say what the elements of this one's are: names, or goals' IDs."""
    picks = signal.picks[:-1] if has_wildcard(signal) else signal.picks
    keyed = replace(signal, picks=[*picks, Pick(Word("*", 0), None)])
    name = _key_lists_by_level(keyed, schema).get(len(picks))
    if not (name or picks) and signal.path and signal.path[0].text.startswith("status_list"):
        name = column_named(schema.names, GOAL_IDS)
    if name is None:
        return None
    depth = FieldType.of(schema.field(name).type).depth
    path = [Word(part, 0) for part in name.split(".")]
    return replace(signal, path=path, picks=picks[: depth - 1], functions=[], age=None)


class Picks:
    """What a signal has in square brackets. Each pick is of one level of its lists."""

    def __init__(self, signal: Signal, schema: pa.Schema, note: NoteKey) -> None:
        self._signal = signal
        self._note = note
        self.picks = signal.picks[:-1] if has_wildcard(signal) else signal.picks
        """A last `[*]` leaves its list whole."""
        levels = _key_lists_by_level(signal, schema) if self.picks else {}
        self.key_lists = {level: name for level, name in levels.items() if level < len(self.picks)}
        """The column that names the elements, for each pick that has one."""
        for level, pick in enumerate(self.picks):
            if pick.place is None and level not in self.key_lists:
                why = f"no list of names stands beside it to look {pick.word.text!r} up in"
                raise signal.error(pick.word.at, f"{why}; use an index")
        self.has_named_index = any(signal.picks[own].place is not None for own in self.key_lists)

    def apply(self, rows: pa.RecordBatch, members: Members, kept: Mask, names: Names) -> Members:
        """The picked elements. Rows that lack a name are taken out of `kept`."""
        indexes: list[Ints | int] = []
        for level, pick in enumerate(self.picks):
            lists = {name: own for name, own in members.items() if pa.types.is_list(own.type)}
            if not lists:
                raise self._signal.error(pick.word.at, "this is not a list, so it has no elements")
            index: Ints | int = pick.place or 0
            if level in self.key_lists:
                keys = rows[self.key_lists[level]]
                for earlier in indexes[: FieldType.of(keys.type).depth - 1]:
                    keys = element_at(keys, earlier)
                if pick.place is None or not _holds_text(keys.type):  # A number is then a key.
                    index = self._by_key(pick, keys, kept)
                else:
                    index = _by_first_name(pick.place, keys, lists, kept, names, str(level))
            indexes.append(index)
            members = {name: element_at(values, index) for name, values in lists.items()}
        return members

    def _by_key(self, pick: Pick, keys: pa.Array, kept: Mask) -> Ints:
        places = place_of(keys, pick.word.text)
        if kept.any():
            self._note(
                pick.word, bool((places[kept] >= 0).any()), distinct_names(keys.filter(kept))
            )
        kept &= places >= 0
        return places


def _holds_text(kind: pa.DataType) -> bool:
    while pa.types.is_list(kind) or pa.types.is_dictionary(kind):
        kind = kind.value_type
    return bool(pa.types.is_string(kind))


def _by_first_name(
    place: int, keys: pa.Array, lists: Members, kept: Mask, names: Names, slot: str
) -> Ints | int:
    """Where each row has the name that the first had at a place. Unnamed rows keep the place."""
    lengths = list_lengths(keys)
    is_named = lengths > 0
    if slot not in names:
        sizes = [list_lengths(own) for own in lists.values()]
        has_place = np.any([own > max(place, -place - 1) for own in sizes], axis=0)
        firsts = np.flatnonzero(kept & is_named & has_place)
        if not len(firsts):
            return place
        first = int(firsts[0])
        known = keys[first].as_py()
        is_beside = any(own[first] == len(known) for own in sizes)
        names[slot] = known[place] if is_beside and known.count(known[place]) == 1 else ""
        is_named[:first] = False
    if not names[slot]:
        return place
    places = place_of(keys, names[slot])
    kept &= ~is_named | (places >= 0)
    return np.where(is_named, places, place)


def _key_lists_by_level(signal: Signal, schema: pa.Schema) -> dict[int, str]:
    """Names that are in lists of lists are those of the innermost level."""
    path = [word.text for word in signal.path]
    depths = {field.name: FieldType.of(field.type).depth for field in schema}
    by_depth: dict[int, tuple[str, int]] = {}
    # A map's keys come before any names that its values have.
    of_maps = [(length, "key") for length, part in enumerate(path) if part == "value"]
    for length, key in (*reversed(of_maps), *product(range(len(path), -1, -1), _KEY_LISTS)):
        name = column_named(schema.names, ".".join([*path[:length], key]))
        if name and depths[name] and (key == "key" or _holds_text(schema.field(name).type)):
            by_depth.setdefault(depths[name], (name, length))

    levels = {depth - 1: name for depth, (name, _) in by_depth.items()}
    if list(by_depth) == [1]:
        name, length = by_depth[1]
        keyed = [level for level, pick in enumerate(signal.picks) if pick.place is None]
        if name.endswith("joint_names"):  # A trajectory's points each have a list of the joints.
            beside = members_at(schema.names, path[: length + 1]).values()
            levels = {max(depths[own] for own in beside) - 1: name}
        elif keyed:
            levels = {keyed[-1]: name}
    return {level: name for level, name in levels.items() if 0 <= level < len(signal.picks)}
