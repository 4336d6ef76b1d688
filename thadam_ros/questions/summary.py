"""Each signal's statistics in each recording, from its own samples.

The numbers are sorted on disk, so the percentiles are exact however many there are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.join.sorting import in_order
from thadam_ros.model.arrays import Array, floats_of, scalars, split_rows, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.questions.export import Exporter
from thadam_ros.questions.output import KEY_METADATA, Rows, value_fields
from thadam_ros.signals.syntax import Expression

_SHARES = {"min": 0, "max": 1, "median": 0.5, "p95": 0.95, "p99": 0.99}
STATISTICS = ("count", "min", "max", "mean", "std", "rms", "median", "p95", "p99")

Summary = dict[str, Any]
_Key = tuple[tuple[str, str], ...]


@dataclass
class _Numbers:
    """Those of one signal in one recording, which come once in any order and then once sorted."""

    code: int
    turn: float
    count: int = 0
    mean: float = 0
    squares: float = 0
    """Of the distances from the mean."""
    passed: int = 0
    ranked: dict[int, float] = field(default_factory=dict)

    def add(self, values: Array) -> None:
        total = self.count + len(values)
        with np.errstate(all="ignore"):
            mean = values.mean()
            shift = mean - self.mean
            between = shift * self.count * shift * len(values) / total
            self.squares += ((values - mean) ** 2).sum() + between
            self.mean += shift * (len(values) / total)
        self.count = total

    def add_sorted(self, values: Array) -> None:
        for place in (share * (self.count - 1) for share in _SHARES.values()):
            for rank in (math.floor(place), math.ceil(place)):
                if 0 <= rank - self.passed < len(values):
                    self.ranked[rank] = float(values[rank - self.passed])
        self.passed += len(values)

    @property
    def range(self) -> float:
        return self.ranked[self.count - 1] - self.ranked[0] if self.count else 0

    def summary(self) -> Summary:
        if not self.count:
            return dict.fromkeys(STATISTICS) | {"count": 0}
        if not self.range:  # Its sums may have been rounded.
            self.mean = self.ranked[0]
            self.squares = 0
        spread = math.sqrt(self.squares / self.count)
        found = {name: self._percentile(share) for name, share in _SHARES.items()} | {
            "count": self.count,
            "mean": float(self.mean),
            "std": math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else None,
            "rms": math.hypot(self.mean, spread),
        }
        return {name: found[name] for name in STATISTICS}

    def _percentile(self, share: float) -> float:
        place = share * (self.count - 1)
        low, high = (self.ranked[rank] for rank in (math.floor(place), math.ceil(place)))
        return low + (high - low) * (place % 1)


def answer_summary(exporter: Exporter) -> Rows:
    """A row for each signal and recording, and for each asset if the table has several."""
    rows = summaries(exporter, exporter.expressions)
    keys = dict.fromkeys(name for row in rows for name in row if name not in STATISTICS)
    fields = [(name, pa.string()) for name in {"recording": None, "signal": None} | keys]
    fields += [(name, pa.int64() if name == "count" else pa.float64()) for name in STATISTICS]
    batch = pa.RecordBatch.from_pylist(rows, pa.schema(fields))
    return Rows(batch.schema, iter([batch]))


def summaries(exporter: Exporter, expressions: Sequence[Expression]) -> list[Summary]:
    """Those rows, in order of recording. Each finite number counts, in a list too."""
    source = exporter.source
    found: dict[str, dict[_Key, list[_Numbers]]] = {
        info.name: {} for info in (*source.recordings, *source.unconverted)
    }
    listed: list[_Numbers] = []

    def numbers() -> Iterator[pa.RecordBatch]:
        for expression in (own for each in expressions for own in exporter.expanded(each)):
            for recording, key, values, turn in _values(exporter, expression, list(found)):
                finite = values[np.isfinite(values)]
                ways = [finite, finite % turn] if turn else [finite]
                if key not in found[recording]:
                    found[recording][key] = [
                        _Numbers(len(listed) + i, turn) for i in range(len(ways))
                    ]
                    listed.extend(found[recording][key])
                for own, way in (
                    zip(found[recording][key], ways, strict=True) if len(finite) else ()
                ):
                    own.add(way)
                    yield pa.RecordBatch.from_pydict(
                        {"k": np.full(len(way), own.code, np.int32), "v": way}
                    )

    for batch in in_order(numbers(), ("k", "v"), source.scratch / "numbers"):
        for (code,), own in split_rows(batch, ["k"]):
            listed[int(code)].add_sorted(to_numpy(own["v"]))
    return [
        {"recording": recording, **dict(key), **_unbroken(*ways).summary()}
        for recording, each in found.items()
        for key, ways in each.items()
    ]


def _unbroken(plain: _Numbers, from_zero: _Numbers | None = None) -> _Numbers:
    """Directions that keep within half a turn across their wrap are counted from 0 to a turn."""
    is_broken = from_zero and from_zero.range < plain.turn / 2 < plain.range
    return from_zero if from_zero and is_broken else plain


def _values(
    exporter: Exporter, expression: Expression, recordings: Sequence[str]
) -> Iterator[tuple[str, _Key, Array, float]]:
    """With a whole turn, or 0. A recording with no samples gets no values, and so has its row."""
    with exporter.rows([expression]) as rows:
        turns = {
            own.name: float(own.metadata.get(b"turn", 0))
            for own in value_fields(rows.schema)
            if _is_numeric(own.type)
        }
        if not turns:
            message = "this holds no numbers to summarise; @number reads one from text"
            raise expression.error(message)
        keys = [
            own.name for own in rows.schema if own.metadata == KEY_METADATA and own.name != "_run"
        ]
        heard = set()
        for batch in rows.batches:
            for values, own in split_rows(batch, keys):
                named = dict(zip(keys, values, strict=True))
                heard.add(recording := named.pop("_recording", recordings[0]))
                for name, turn in turns.items():
                    key = ("signal", name), *named.items()
                    yield recording, key, floats_of(scalars(own[name])), turn
    for recording in (own for own in recordings if own not in heard):
        yield from ((recording, (("signal", name),), np.zeros(0), turns[name]) for name in turns)


def _is_numeric(kind: pa.DataType) -> bool:
    own = FieldType.of(kind)
    return own.is_number or own.base == "bool"
