"""The statistics that LeRobot normalises by, for each episode and for the whole dataset."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.model.arrays import Array

Statistics = dict[str, list[Any]]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_HELD_VALUES = 2**22
_THINNED_FROM = 300
_THINNED_SIDE = 150


def of_numbers(values: Array) -> Statistics:
    """Those of each column, over its rows."""
    values = values.astype(np.float64)
    quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0)
    found = {
        "min": values.min(0),
        "max": values.max(0),
        "mean": values.mean(0),
        "std": values.std(0),
    }
    found |= {"count": np.array([len(values)]), **dict(zip(_QUANTILES, quantiles, strict=True))}
    return {name: own.tolist() for name, own in found.items()}


class AllNumbers:
    """A feature's numbers in all frames. They wait in a file, so that its quantiles are exact."""

    def __init__(self, path: Path, width: int) -> None:
        self._path = path
        self._width = width
        self._count = 0

    def add(self, values: Array) -> None:
        """Take in more frames."""
        with self._path.open("ab") as stream:
            stream.write(values.astype(np.float64).tobytes())
        self._count += len(values)

    def statistics(self) -> Statistics:
        """They are found for a few columns at a time."""
        step = max(_HELD_VALUES // self._count, 1)
        parts = [of_numbers(self._columns(at, at + step)) for at in range(0, self._width, step)]
        whole = {name: [value for own in parts for value in own[name]] for name in parts[0]}
        return whole | {"count": [self._count]}

    def _columns(self, first: int, end: int) -> Array:
        size = max(_HELD_VALUES // self._width, 1) * self._width * 8
        with self._path.open("rb") as stream:
            blocks = map(np.frombuffer, iter(lambda: stream.read(size), b""))
            return np.vstack([own.reshape(-1, self._width)[:, first:end].copy() for own in blocks])


def count_levels(pixels: Array) -> Array:
    """For each channel of a picture, how many pixels have each value. A large one is thinned."""
    side = max(pixels.shape[:2])
    step = side // _THINNED_SIDE if side >= _THINNED_FROM else 1
    thinned = np.atleast_3d(pixels[::step, ::step])
    levels = np.iinfo(pixels.dtype).max + 1
    channels = range(thinned.shape[2])
    return np.stack([np.bincount(thinned[..., own].ravel(), minlength=levels) for own in channels])


def of_pictures(counts: Array, frames: int) -> Statistics:
    """Those of each channel, from the sum of `count_levels`. Colours are from 0 to 1."""
    levels = np.arange(counts.shape[1]) / (255 if len(counts) == 3 else 1)
    channels = [_of_levels(levels, own) for own in counts]
    return {name: [[[own[name]]] for own in channels] for name in channels[0]} | {"count": [frames]}


def _of_levels(levels: Array, counts: Array) -> dict[str, float]:
    mean = np.average(levels, weights=counts)
    deviation = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
    totals = np.cumsum(counts)
    found = {"mean": mean, "std": deviation}
    for name, share in {"min": 0, "max": 1, **_QUANTILES}.items():
        found[name] = levels[np.searchsorted(totals, max(share * totals[-1], 1))]
    return {name: float(value) for name, value in found.items()}
