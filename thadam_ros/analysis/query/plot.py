"""Drawing an export's signals on one zoomable time axis, as a page that needs no network."""

from __future__ import annotations

from html import escape
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from thadam_ros.analysis.thinning import Line
from thadam_ros.analysis.writing import Rows
from thadam_ros.model.arrays import split_by, to_numpy
from thadam_ros.model.errors import UsageError
from thadam_ros.signals.functions import holds_numbers
from thadam_ros.system.extras import import_extra

MAX_POINTS = 200_000
"""For the whole page. Past that, each stretch of a line keeps its lowest and its highest point."""
MAX_LINES = 200
_CONFIG = {"displaylogo": False, "showSendToCloud": False}
"""Plotly's own default has a button that sends the chart's data to its makers' service."""


def write_plot(rows: Rows, stream: BinaryIO) -> None:
    """A line for each column of numbers, and for each recording and asset."""
    graphs = import_extra("plotly.graph_objects", "plotly", "a plot")
    names = rows.schema.names[2:]
    drawn = [name for name in names if holds_numbers(rows.schema.field(name).type)]
    if not drawn:
        raise UsageError("no signal is a single number, so there is nothing to draw")
    keys = [field.name for field in rows.schema if field.metadata]
    lines: dict[str, Line] = {}
    for batch in rows.batches:
        for label, own in _split_by_all(batch, keys):
            for name in drawn:
                if len(lines) == MAX_LINES and label + name not in lines:
                    raise UsageError(
                        f"that is over {MAX_LINES} lines; choose fewer, or a --recording"
                    )
                line = lines.setdefault(label + name, Line(max(MAX_POINTS // len(drawn), 1000)))
                values = to_numpy(own[name].cast(pa.float64(), safe=False), np.nan)
                line.add(to_numpy(own["t"], np.nan), values)
    figure = graphs.Figure(layout={"xaxis_title": "seconds into the recording", "showlegend": True})
    figure.update_layout(
        template="plotly_white", hovermode="x unified", legend_orientation="h", legend_y=1.1
    )
    for name, line in lines.items():
        # Plotly reads a few HTML tags in a name.
        figure.add_scatter(x=line.x, y=line.y, name=escape(name, quote=False), mode="lines")
    stream.write(figure.to_html(include_plotlyjs=True, config=_CONFIG).encode())


def _split_by_all(rows: pa.RecordBatch, keys: list[str]) -> list[tuple[str, pa.RecordBatch]]:
    parts = [("", rows)]
    for key in keys:
        parts = [
            (f"{label}{value}: ", own)
            for label, part in parts
            for value, own in split_by(part, key)
        ]
    return parts
