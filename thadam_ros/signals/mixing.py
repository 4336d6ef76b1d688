"""Noticing samples that are of several series, as those of TF's edges or of diagnostics are."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import Mask, to_numpy
from thadam_ros.model.errors import printable
from thadam_ros.signals.picks import element_at
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.syntax import Signal

OWN_STATUS = r"(^|/)thadam_capture: "
"""How the name of a status of the node's own begins, also after an aggregator."""
_MAX_NAMED = 8
_FEWEST_TURNS = 10
_TURNS_SHARE = 0.1


def labels_in(column: pa.Array) -> pa.Array:
    """Each row's text in a column. A list of names is known by its first."""
    if not pa.types.is_list(column.type):
        return column
    first = element_at(column, 0)
    return (first if first.type == pa.binary() else first.cast(pa.string())).fill_null("")


def names_own_status(signal: Signal) -> bool:
    """Whether a signal asks for a status of the node's own."""
    return any(re.search(OWN_STATUS, test.value.text) for test in signal.tests)


def are_of_others(rows: pa.RecordBatch, shape: TableShape, signal: Signal) -> Mask:
    """The rows that are no status of the node's own, unless the signal asks for one by name."""
    if not shape.diagnostic or names_own_status(signal):
        return np.ones(len(rows), bool)
    return ~to_numpy(pc.match_substring_regex(rows[shape.diagnostic[0]], OWN_STATUS))


class Mixture:
    """Watches the samples of a signal, or of a table. Each asset has its own series."""

    def __init__(self, schema: pa.Schema, of_joints: bool = False) -> None:
        """If it is `of_joints`, sets of joints that take turns are series too."""
        shape = TableShape(schema)
        self.columns = [*(["_topic"] if "_topic" in schema.names else []), *shape.owner]
        """Those in which any difference is one of series."""
        self.frame = [] if shape.owner else [*shape.frame, *shape.joints[:of_joints]]
        """A frame may change. Frames that take turns are those of several sensors."""
        self._seen: dict[tuple[Hashable, str], dict[str, None]] = {}
        self._turns = Counter[Hashable]()
        self._samples = Counter[Hashable]()

    def observe(self, asset: Hashable, rows: pa.RecordBatch) -> None:
        """Take in more samples of one asset."""
        for name in (*self.columns, *self.frame):
            seen = self._seen.setdefault((asset, name), {})
            labels = labels_in(rows[name])
            values = labels.unique()[: _MAX_NAMED + 2].to_pylist()
            # A device often learns its hardware ID only after its first reports.
            named = [own for own in values if own or (own == "" and name != "hardware_id")]
            seen |= dict.fromkeys(named if len(seen) <= _MAX_NAMED else ())
            if name in self.frame:
                self._samples[asset, name] += len(rows)
                if len(values) > 1:
                    self._turns[asset, name] += (
                        pc.sum(pc.not_equal(labels[1:], labels[:-1])).as_py() or 0
                    )

    def mixed(self, shown: Collection[str] = ()) -> tuple[str, list[str]] | None:
        """A column that tells series apart and is not `shown`, and some of its values."""
        for (asset, name), seen in self._seen.items():
            least = max(_FEWEST_TURNS, _TURNS_SHARE * self._samples[asset, name])
            is_mixed = len(seen) > 1 and (
                name not in self.frame or self._turns[asset, name] >= least
            )
            # A status is known by its name, and so is shown with it.
            is_shown = name in shown or (name == "hardware_id" and "name" in shown)
            if is_mixed and not is_shown:
                return name, list(seen)
        return None


def describe_mixture(table: str, column: str, values: Sequence[str]) -> tuple[str, str]:
    """What a table has, and the test in braces that takes one of its series."""
    listed = ", ".join(map(printable, values[:_MAX_NAMED])) + " and more" * (
        len(values) > _MAX_NAMED
    )
    test = f"{{{column}={json.dumps(values[0], ensure_ascii=False)}}}"
    return f"{table} has a series for each {column}: {listed}", test
