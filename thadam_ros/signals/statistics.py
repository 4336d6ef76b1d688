"""Naming the values of pal_statistics, whose names are on a topic beside theirs.

A message on `…/values` says which version of `…/names` it goes by. With that version's names as a
column, its list can be picked from as a JointState's is.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints, nullable, to_numpy, with_columns
from thadam_ros.model.times import EARLIEST
from thadam_ros.signals.syntax import Signal

VERSION = "names_version"
NAME_COLUMNS = ["names", VERSION]
_LISTS = pa.list_(pa.string())
_KEPT_VERSIONS = 16


def names_source(signal: Signal) -> str | None:
    """The topic or the dataset of its names, if it picks from such values by name."""
    is_keyed = any(pick.place is None for pick in signal.picks)
    found = re.fullmatch(r"(.*[/_])values", signal.source.text)
    is_of_values = [word.text for word in signal.path] == ["values"]
    return f"{found[1]}names" if found and is_keyed and is_of_values else None


def sources_of(signal: Signal) -> list[str]:
    """The topics or datasets that a signal reads, other than those of TF."""
    return [] if signal.frames else [signal.source.text, *filter(None, [names_source(signal)])]


def lacks_names(schema: pa.Schema) -> bool:
    """Whether a table has such values."""
    return VERSION in schema.names and "names" not in schema.names


def with_names(schema: pa.Schema) -> pa.Schema:
    """The schema of what `NameBook.named` gives."""
    return schema.append(pa.field("names", pa.dictionary(pa.int32(), _LISTS)))


class NameBook:
    """Each version's names, from when they came. A node that restarts uses its versions again."""

    def __init__(self, saved: Iterable[tuple[int, int, list[str]]] = ()) -> None:
        self.entries = [(time, version, names) for time, version, names in saved]

    def add(self, times: Ints, rows: pa.RecordBatch) -> None:
        """Take in the next messages of the names' topic."""
        for time, version, names in zip(times.tolist(), rows[VERSION], rows["names"], strict=True):
            entry = time, version.as_py(), names.as_py()
            if not self.entries or self.entries[-1][1:] != entry[1:]:
                self.entries.append(entry)

    def forget_the_past(self) -> None:
        """Keep only what values that are yet to come can need."""
        latest = {version: names for _, version, names in self.entries[-_KEPT_VERSIONS:]}
        self.entries = [(EARLIEST, version, names) for version, names in latest.items()]

    def named(self, times: Ints, rows: pa.RecordBatch, looks_ahead: bool) -> pa.RecordBatch:
        """Rows of values, with their names. If it `looks_ahead`, names may come after values."""
        versions = to_numpy(rows[VERSION])
        places = np.full(len(rows), -1, np.int32)
        lists: list[list[str]] = []
        present = set(np.unique(versions).tolist())
        for time, version, names in (own for own in self.entries if own[1] in present):
            is_due = (times >= time) | ((places < 0) & looks_ahead)
            places[(versions == version) & is_due] = len(lists)
            lists.append(names)
        column = pa.DictionaryArray.from_arrays(
            nullable(places, places < 0), pa.array(lists, _LISTS)
        )
        return with_columns(rows, {"names": column})
