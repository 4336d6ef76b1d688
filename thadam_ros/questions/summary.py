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

from thadam_ros.join.database import JOIN_MEMORY, database, in_order
from thadam_ros.model.arrays import Array, floats_of, scalars, split_rows, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.questions.export import Exporter
from thadam_ros.questions.output import KEY_METADATA, Rows, value_fields
from thadam_ros.signals.syntax import Expression

_SHARES = {"min": 0, "max": 1, "median": 0.5, "p95": 0.95, "p99": 0.99}
STATISTICS = ("count", "min", "max", "mean", "std", "rms", "median", "p95", "p99")

Summary = dict[str, Any]


@dataclass
class _Numbers:
    """Those of one signal in one recording, which come once in any order and then once sorted."""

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
            self.squares += ((values - mean) ** 2).sum() + shift * self.count * shift * len(
                values
            ) / total
            self.mean += shift * (len(values) / total)
        self.count = total

    def add_sorted(self, values: Array) -> None:
        for place in (share * (self.count - 1) for share in _SHARES.values()):
            for rank in (math.floor(place), math.ceil(place)):
                if 0 <= rank - self.passed < len(values):
                    self.ranked[rank] = float(values[rank - self.passed])
        self.passed += len(values)

    def summary(self) -> Summary:
        if not self.count:
            return dict.fromkeys(STATISTICS) | {"count": 0}
        if self.ranked[0] == self.ranked[self.count - 1]:  # Its sums may have been rounded.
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
    found: dict[str, dict[tuple[tuple[str, str], ...], _Numbers]] = {
        info.name: {} for info in (*source.recordings, *source.unconverted)
    }
    listed: list[_Numbers] = []
    codes: dict[int, int] = {}

    def numbers() -> Iterator[pa.RecordBatch]:
        for expression in (own for each in expressions for own in exporter.expanded(each)):
            for recording, key, values in _values(exporter, expression, list(found)):
                own = found[recording].setdefault(key, _Numbers())
                if len(finite := values[np.isfinite(values)]):
                    if not own.count:
                        codes[id(own)] = len(listed)
                        listed.append(own)
                    own.add(finite)
                    yield pa.RecordBatch.from_pydict(
                        {"k": np.full(len(finite), codes[id(own)], np.int32), "v": finite}
                    )

    with database(source.scratch, "a summary", JOIN_MEMORY) as db:
        for batch in in_order(db, source.scratch / "numbers", numbers(), "k, v"):
            for (code,), own in split_rows(batch, ["k"]):
                listed[int(code)].add_sorted(to_numpy(own["v"]))
    return [
        {"recording": recording, **dict(key), **own.summary()}
        for recording, each in found.items()
        for key, own in each.items()
    ]


def _values(
    exporter: Exporter, expression: Expression, recordings: Sequence[str]
) -> Iterator[tuple[str, tuple[tuple[str, str], ...], Array]]:
    """A recording with no samples gets no values, so that it still has its row."""
    with exporter.rows([expression]) as rows:
        names = [own.name for own in value_fields(rows.schema) if _is_numeric(own.type)]
        if not names:
            raise expression.error(
                "this holds no numbers to summarise; @number reads one from text"
            )
        keys = [
            own.name for own in rows.schema if own.metadata == KEY_METADATA and own.name != "_run"
        ]
        heard = set()
        for batch in rows.batches:
            for values, own in split_rows(batch, keys):
                named = dict(zip(keys, values, strict=True))
                heard.add(recording := named.pop("_recording", recordings[0]))
                for name in names:
                    yield (
                        recording,
                        (("signal", name), *named.items()),
                        floats_of(scalars(own[name])),
                    )
    for recording in (own for own in recordings if own not in heard):
        yield from ((recording, (("signal", name),), np.zeros(0)) for name in names)


def _is_numeric(kind: pa.DataType) -> bool:
    own = FieldType.of(kind)
    return own.is_number or own.base == "bool"
