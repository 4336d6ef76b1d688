"""Keeping few enough points of a line to draw it, and still its spikes."""

from __future__ import annotations

import numpy as np

from thadam_ros.model.arrays import Array


class Line:
    """Points that are thinned as they come. Each stretch keeps its lowest and its highest.

    A path on a map has `both_axes`, and keeps its extremes in x too.
    """

    def __init__(self, most: int, both_axes: bool = False) -> None:
        self.x: Array = np.zeros(0)
        self.y: Array = np.zeros(0)
        self._most = most
        self._both_axes = both_axes
        self._stretch = 1
        self._step = 8 if both_axes else 4

    def add(self, x: Array, y: Array) -> None:
        """Take in the next points. One that is not finite breaks the line."""
        x, y = self._extremes(x, np.where(np.isfinite(y), y, np.nan), self._stretch)
        self.x = np.concatenate([self.x, x])
        self.y = np.concatenate([self.y, y])
        self.thin(self._most)

    def thin(self, most: int) -> None:
        """Keep at most this many points."""
        while len(self.x) > max(most, 2 * self._step):
            self.x, self.y = self._extremes(self.x, self.y, self._step)
            self._stretch = max(self._stretch * 2, self._step)

    def _extremes(self, x: Array, y: Array, stretch: int) -> tuple[Array, Array]:
        if stretch == 1 or not len(y):
            return x, y
        starts = np.arange(0, len(y), stretch)
        kept = [np.array([0, len(y) - 1])]
        for values in (x, y) if self._both_axes else (y,):
            padded = np.append(values, np.full(-len(y) % stretch, np.nan)).reshape(-1, stretch)
            kept.append(starts + np.where(np.isnan(padded), np.inf, padded).argmin(axis=1))
            kept.append(starts + np.where(np.isnan(padded), -np.inf, padded).argmax(axis=1))
        rows = np.unique(np.concatenate(kept))
        return x[rows], y[rows]
