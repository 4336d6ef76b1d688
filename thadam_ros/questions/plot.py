"""Drawing an export's signals on one zoomable time axis, as a page that needs no network."""

from __future__ import annotations

from html import escape
from typing import BinaryIO

import numpy as np

from thadam_ros.model.arrays import Array, floats_of, group_rows
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import counted
from thadam_ros.questions.output import Rows
from thadam_ros.signals.functions import holds_numbers
from thadam_ros.system.process import import_extra

MAX_POINTS = 200_000
"""For the whole page. Past that, each stretch of a line keeps its lowest and its highest point."""
MAX_LINES = 200
KEY_METADATA = {b"role": b"key"}
"""That of each column whose values have lines of their own."""
_CONFIG = {"displaylogo": False, "showSendToCloud": False}
"""Plotly's own default has a button that sends the chart's data to its makers' service."""


def write_plot(rows: Rows, stream: BinaryIO) -> str:
    """A line for each column of numbers, and for each recording, run, asset and series."""
    graphs = import_extra("plotly.graph_objects", "plotly", "a plot")
    keys = [field.name for field in rows.schema if field.metadata == KEY_METADATA]
    names = [name for name in rows.schema.names[2:] if name not in keys]
    drawn = [name for name in names if holds_numbers(rows.schema.field(name).type)]
    if not drawn:
        raise UsageError("no signal is a single number, so there is nothing to draw")
    lines: dict[str, Line] = {}
    for batch in rows.batches:
        for values, chosen in group_rows(batch, keys) if len(batch) else ():
            label = "".join(
                f"run {value}: " if key == "_run" else f"{value}: "
                for key, value in zip(keys, values, strict=True)
            )
            for name in drawn:
                if len(lines) == MAX_LINES and label + name not in lines:
                    raise UsageError(
                        f"that is over {MAX_LINES} lines; choose fewer, or a --recording"
                    )
                line = lines.setdefault(label + name, Line(max(MAX_POINTS // len(drawn), 1000)))
                line.add(floats_of(batch["t"])[chosen], floats_of(batch[name])[chosen])
    clock = escape(rows.schema.field("t").metadata[b"clock"].decode())
    title = f"seconds into the recording, in {clock or 'log time'}"
    figure = graphs.Figure(layout={"xaxis_title": title, "showlegend": True})
    figure.update_layout(
        template="plotly_white", hovermode="x unified", legend_orientation="h", legend_y=1.1
    )
    for name, line in lines.items():
        # Plotly reads a few HTML tags in a name.
        figure.add_scatter(x=line.x, y=line.y, name=escape(name, quote=False), mode="lines")
    stream.write(figure.to_html(include_plotlyjs=True, config=_CONFIG).encode())
    return counted(len(lines), "line")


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
