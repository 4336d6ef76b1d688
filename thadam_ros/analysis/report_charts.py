"""The report's charts, as inline SVG."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from thadam_ros.analysis.report_facts import BINS, RecordingFacts, RowSample, TopicFacts
from thadam_ros.model.arrays import Array, list_lengths, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import printable
from thadam_ros.model.times import SECOND

BLUE = "#3b6ea5"
RED = "#c0392b"
AMBER = "#d68910"
MAX_LINES = 16
_LARGEST = 1e30
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_X_LABEL = "seconds from the start"


@contextmanager
def _figure(width: float, height: float, svg: list[str]) -> Iterator[Any]:
    with rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so glyphs that matplotlib's font lacks do not matter.
        warnings.simplefilter("ignore")
        figure = Figure((width, height), layout="constrained")
        text = io.StringIO()
        yield figure
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg.append(text.getvalue()[text.getvalue().index("<svg") :])


def _drawable(values: Array) -> Array:
    """`values` with NaN for those so large that the axes' arithmetic would overflow."""
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def _label(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 44 else "…" + text[-43:]


def _strips(figure: Any, facts: RecordingFacts, rows: list[tuple[str, Any, str]]) -> Any:
    """One strip for each (label, counts by bin, colour), scaled to its own peak."""
    axes = figure.subplots()
    edges = np.linspace(0, facts.seconds, BINS + 1)
    for row, (_, counts, colour) in enumerate(rows):
        heights = 0.8 * counts / max(counts.max(), 1)
        axes.stairs(heights - row, edges, baseline=-row, fill=True, color=colour, alpha=0.8)
    axes.set_yticks(0.4 - np.arange(len(rows)), [_label(label) for label, _, _ in rows])
    axes.set(xlim=(0, facts.seconds), ylim=(0.9 - len(rows), 1), xlabel=_X_LABEL)
    axes.tick_params(axis="y", length=0)
    return axes


def rates(facts: RecordingFacts, topics: list[TopicFacts]) -> str:
    """A chart of each topic's message rate over time, with its gaps in red."""
    svg: list[str] = []
    with _figure(10, 0.7 + 0.32 * len(topics), svg) as figure:
        axes = _strips(figure, facts, [(topic.topic, topic.counts, BLUE) for topic in topics])
        for row, topic in enumerate(topics):
            spans = [
                ((s - facts.start) / SECOND, max(n / SECOND, facts.seconds / 500))
                for s, n in topic.gaps
            ]
            axes.broken_barh(spans, (-row, 0.8), color=RED, alpha=0.75)
    return svg[0]


def findings(facts: RecordingFacts) -> str:
    """A chart of when the commonest quality findings occur."""
    largest = sorted(facts.findings.items(), key=lambda item: -item[1].sum())[:MAX_LINES]
    rows = [
        (f"{name}: {why}", counts, RED if status == "bad" else AMBER)
        for (name, status, why), counts in largest
    ]
    svg: list[str] = []
    with _figure(10, 0.7 + 0.32 * len(rows), svg) as figure:
        _strips(figure, facts, rows)
    return svg[0]


def path(tracks: dict[str, RowSample]) -> str:
    """A chart of the path driven, from above, for each topic that has positions."""
    svg: list[str] = []
    with _figure(5, 3.6, svg) as figure:
        axes = figure.subplots()
        for topic, track in list(tracks.items())[:MAX_LINES]:
            if track.rows is not None and len(track.rows):
                x, y = (_drawable(to_numpy(track.rows.column(i), np.nan)) for i in range(2))
                axes.plot(x, y, linewidth=1.2, label=_label(topic), marker="o", markevery=[0])
        axes.set(xlabel="x (m)", ylabel="y (m)")
        axes.set_aspect("equal", "datalim")
        figure.legend(loc="outside upper left", ncols=2)
    return svg[0]


def joints(facts: RecordingFacts, track: RowSample) -> str:
    """A chart of each joint's position over time."""
    assert track.rows is not None
    counts = list_lengths(track.rows["name"])
    rows = track.rows.filter(counts == list_lengths(track.rows["position"]))
    seconds = (to_numpy(rows["_log_time"].cast(TIMESTAMP)) - facts.start) / SECOND
    seconds = np.repeat(seconds, list_lengths(rows["name"]))
    names = rows["name"].flatten().dictionary_encode()
    values = _drawable(to_numpy(rows["position"].flatten()))
    svg: list[str] = []
    with _figure(5, 3.6, svg) as figure:
        axes = figure.subplots()
        lines = []
        shown = names.dictionary.to_pylist()[:MAX_LINES]
        for code in range(len(shown)):
            own = to_numpy(names.indices, -1) == code
            lines += axes.plot(
                seconds[own], values[own], linewidth=1, linestyle="-" if code < 10 else "--"
            )
        axes.set(xlabel=_X_LABEL, ylabel="position (rad or m)")
        figure.legend(
            lines, [" " + _label(name) for name in shown], loc="outside upper left", ncols=3
        )
    return svg[0]
