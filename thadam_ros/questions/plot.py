"""Drawing signals in panels on one time axis, or against each other, as an offline page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from thadam_ros.model.arrays import floats_of, split_rows
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import some_of
from thadam_ros.pages.lines import Line, Plain, Points
from thadam_ros.pages.markup import Html, document, plotly_script, plots, tag
from thadam_ros.questions.export import Exporter
from thadam_ros.questions.output import KEY_METADATA, Rows, value_fields
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.syntax import Expression, Signal

MAX_POINTS = 200_000
"""For the whole page. Past that, each stretch of a line keeps its lowest and its highest point."""
MAX_LINES = 200
_AXES = ("x", "y", "z", "w")
_VAGUE_FIELDS = ("data", "value", "values")
_SCRIPT = Html('new Plots(document.querySelector("section"));')


class NothingToDrawError(UsageError):
    """No signal is a single number."""


@dataclass
class Drawing:
    """Lines by their panels. Those of several sources can be laid over each other."""

    timed: dict[str, dict[str, Line]] = field(default_factory=dict)
    paths: dict[tuple[str, str], dict[str, Points]] = field(default_factory=dict)
    clocks: dict[str, None] = field(default_factory=dict)
    names: dict[str, None] = field(default_factory=dict)

    @property
    def line_count(self) -> int:
        """How many it has."""
        return sum(map(len, self.timed.values())) + sum(map(len, self.paths.values()))

    def add_signals(
        self, exporter: Exporter, expressions: Sequence[Expression], prefix: str = ""
    ) -> None:
        """A line for each column of numbers, and for each recording, run, asset and series."""
        told = _told_apart(expressions)
        groups = exporter.apart(expressions)
        errors = []
        for group in groups:
            with exporter.rows([told[number] for number in group], by_series=True) as rows:
                try:
                    panels = [_panel_of(expressions[number]) for number in group]
                    self._add_lines(rows, panels, prefix, len(groups))
                except NothingToDrawError as error:
                    errors.append(error)
        if len(errors) == len(groups):
            raise errors[0]

    def _add_lines(self, rows: Rows, panels: Sequence[str], prefix: str, shares: int) -> None:
        drawn = _numbers(rows.schema)
        self.names |= dict.fromkeys(drawn)
        clocks = rows.schema.field("t").metadata[b"clock"].decode() or "log time"
        self.clocks |= dict.fromkeys(clocks.split(" or "))
        for series, batch in _by_series(rows):
            for name, number in drawn.items():
                lines = self.timed.setdefault(panels[number], {})
                if (label := prefix + series + name) not in lines:
                    lines[label] = Line(self._room(len(drawn) * shares))
                lines[label].add(floats_of(batch["t"]), floats_of(batch[name]))

    def add_paths(self, exporter: Exporter) -> None:
        """Each signal against the one before it, two by two, on the first one's samples."""
        expressions = exporter.expressions
        if len(expressions) % 2:
            raise UsageError("--xy takes signals in pairs, such as an x and then its y")
        pairs = [expressions[place : place + 2] for place in range(0, len(expressions), 2)]
        axes = tuple(
            some_of(list(dict.fromkeys(own.label for own in side)), 2)
            for side in zip(*pairs, strict=True)
        )
        paths = self.paths.setdefault((axes[0], axes[1]), {})
        for pair in pairs:
            with exporter.rows(_told_apart(pair), by_series=True) as rows:
                if list(_numbers(rows.schema).values()) != [0, 1]:
                    raise UsageError(
                        f"--xy needs one number from {pair[0].label} and one from {pair[1].label}"
                    )
                x, y = _numbers(rows.schema)
                self.names[name := f"{y} against {x}"] = None
                for series, batch in _by_series(rows):
                    if series + name not in paths:
                        paths[series + name] = Points(self._room(len(pairs)), both_axes=True)
                    across = floats_of(batch[x])
                    paths[series + name].add(across, floats_of(batch[y]) + 0 * across)

    def _room(self, shares: int) -> int:
        if self.line_count == MAX_LINES:
            raise UsageError(f"that is over {MAX_LINES} lines; choose fewer, or a --recording")
        return max(MAX_POINTS // shares, 1000)

    def parts(self) -> list[Html]:
        """What a section needs for plots.js to draw it."""
        most = MAX_POINTS // max(self.line_count, 1)
        panels: list[Plain] = [
            {
                "kind": "lines",
                "title": title if len(self.timed) > 1 else None,
                "axes": ["", ""],
                "rows": [line.plain(label, most, is_exact=True) for label, line in lines.items()],
                "among": len(self.timed),
            }
            for title, lines in self.timed.items()
        ]
        ends = [row["x"][place] for own in panels for row in own["rows"] for place in (0, -1)]
        first = min(ends, default=0)
        last = max(ends, default=0)
        for axes, paths in self.paths.items():
            rows = [own.plain(label, most) for label, own in paths.items()]
            panels.append({"kind": "map", "axes": axes, "rows": rows, "among": 1})
        clock = f"seconds into the recording, in {' or '.join(self.clocks)}"
        return plots(
            {
                "range": [first, last if last > first else first + 1],
                "clock": clock,
                "panels": panels,
            }
        )

    def page(self, title: str, before: Sequence[Html] = ()) -> bytes:
        """A whole page, with anything that comes `before` the plots."""
        if not self.names:
            return document(title, before, Html(""), Html(""))
        body = [*before, tag("section", *self.parts())]
        return document(title, body, plotly_script("a plot"), _SCRIPT)


def _panel_of(expression: Expression) -> str:
    """Names that agree up to an underscore share one. So do like fields, with their axes."""
    root = expression.root
    if expression.is_named:
        return expression.label.partition("_")[0] or expression.label
    if not isinstance(root, Signal) or not root.path or root.path[-1].text in _VAGUE_FIELDS:
        return expression.label
    *above, field = (word.text for word in root.path)
    if above and field in _AXES:
        field = above[-1]
    functions = [word.text for word in (*root.functions, *filter(None, [root.age]))]
    return ".".join([field + "[…]" * bool(root.picks), *functions])


def _told_apart(expressions: Sequence[Expression]) -> list[Expression]:
    """Those that share a name are also known by how they are written."""
    counts = Counter(own.label for own in expressions)
    return [
        own._replace(label=f"{own.label}: {own.spelling}") if counts[own.label] > 1 else own
        for own in expressions
    ]


def _numbers(schema: pa.Schema) -> Mapping[str, int]:
    """The columns that can be drawn, each with the number of its expression."""
    drawn = {
        own.name: int(own.metadata[b"signal"])
        for own in value_fields(schema)
        if holds_numbers(own.type)
    }
    if not drawn:
        raise NothingToDrawError(
            "no signal is a single number, so there is nothing to draw; [*] takes each of a list"
        )
    return drawn


def _by_series(rows: Rows) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Rows of one line, after what its label begins with."""
    keys = [own.name for own in rows.schema if own.metadata == KEY_METADATA]
    for batch in filter(len, rows.batches):
        for values, own in split_rows(batch, keys):
            pairs = zip(keys, values, strict=True)
            yield "".join(f"{'run ' * (key == '_run')}{value}: " for key, value in pairs), own
