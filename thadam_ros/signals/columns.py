"""Finding what a signal names among a table's columns, and picking rows and elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Ints,
    Mask,
    list_lengths,
    offsets_of,
    owners_of,
    ranks_of,
    to_numpy,
)
from thadam_ros.model.errors import nearest, suggest
from thadam_ros.signals.syntax import Pick, Signal

_KEY_LISTS = ("name", "names", "joint_names", "key")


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


def place_of(keys: pa.Array, key: str) -> Ints:
    """Where `key` first is in each list of text, or -1."""
    lengths = list_lengths(keys)
    hits = np.flatnonzero(to_numpy(pc.equal(keys.flatten().cast(pa.string()), key)))
    rows, first = np.unique(owners_of(lengths)[hits], return_index=True)
    places = np.full(len(keys), -1, np.int64)
    places[rows] = ranks_of(lengths)[hits[first]]
    return places


def has_value(column: pa.Array, text: str) -> Mask:
    """Which rows have the value that `text` spells. Raises ValueError if none of its type can."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    try:
        return to_numpy(pc.equal(column, pa.scalar(text).cast(column.type)))
    except pa.ArrowException as error:
        raise ValueError(f"{text!r} cannot be compared with a column of {column.type}") from error
