"""Drawing an export's signals on one zoomable time axis, as a page that needs no network."""

from __future__ import annotations

from typing import BinaryIO

from thadam_ros.model.arrays import floats_of, group_rows
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import counted, some_of
from thadam_ros.pages.lines import Line
from thadam_ros.pages.markup import Html, document, plotly_script, plots, tag
from thadam_ros.questions.output import Rows
from thadam_ros.signals.functions import holds_numbers

MAX_POINTS = 200_000
"""For the whole page. Past that, each stretch of a line keeps its lowest and its highest point."""
MAX_LINES = 200
KEY_METADATA = {b"role": b"key"}
"""That of each column whose values have lines of their own."""
_SCRIPT = Html('new Plots(document.querySelector("section"));')


def write_plot(source_name: str, rows: Rows, stream: BinaryIO) -> str:
    """A line for each column of numbers, and for each recording, run, asset and series."""
    plotly = plotly_script("a plot")
    keys = [field.name for field in rows.schema if field.metadata == KEY_METADATA]
    names = [name for name in rows.schema.names[2:] if name not in keys]
    drawn = [name for name in names if holds_numbers(rows.schema.field(name).type)]
    if not drawn:
        raise UsageError("no signal is a single number, so there is nothing to draw")
    lines = _lines(rows, keys, drawn)
    most = MAX_POINTS // max(len(lines), 1)
    plain = [line.plain(label, most, is_exact=True) for label, line in lines.items()]
    ends = [row["x"][place] for row in plain for place in (0, -1)]
    first, last = min(ends, default=0), max(ends, default=0)
    clock = rows.schema.field("t").metadata[b"clock"].decode() or "log time"
    data = {
        "range": [first, last if last > first else first + 1],
        "clock": f"seconds into the recording, in {clock}",
        "panels": [{"kind": "lines", "axes": ["", ""], "rows": plain, "alone": True}],
    }
    title = f"{some_of(drawn, 3)} in {source_name}"
    stream.write(document(title, [tag("section", *plots(data))], plotly, _SCRIPT))
    return counted(len(lines), "line")


def _lines(rows: Rows, keys: list[str], drawn: list[str]) -> dict[str, Line]:
    lines: dict[str, Line] = {}
    for batch in rows.batches:
        for values, chosen in group_rows(batch, keys) if len(batch) else ():
            prefix = "".join(
                f"run {value}: " if key == "_run" else f"{value}: "
                for key, value in zip(keys, values, strict=True)
            )
            for name in drawn:
                if prefix + name not in lines:
                    if len(lines) == MAX_LINES:
                        raise UsageError(
                            f"that is over {MAX_LINES} lines; choose fewer, or a --recording"
                        )
                    lines[prefix + name] = Line(max(MAX_POINTS // len(drawn), 1000))
                lines[prefix + name].add(
                    floats_of(batch["t"])[chosen], floats_of(batch[name])[chosen]
                )
    return lines
