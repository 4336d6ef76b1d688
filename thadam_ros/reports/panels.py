"""One recording's plots, as plain data for plots.js to draw."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from thadam_ros.checks.judging import Verdict
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.findings import MAX_SPANS, Finding, format_rate
from thadam_ros.model.levels import LOG_ERROR
from thadam_ros.pages.lines import Points, rounded
from thadam_ros.reports.traces import Traces, drawn_spans

Panel = dict[str, Any]

_MAX_STRIPS = 80
_MAX_LINES = 100
_MAX_NODES = 24
_MAX_PLOTS = 8
_MESSAGES_PER_BIN = 8
_DIAGNOSTIC_TONES = ("ok", "warning", "error", "stale")
_TIMING_CODES = (
    "gap",
    "rate_drop",
    "early_end",
    "late_start",
    "tf_gap",
    "messages_lost",
    "messages_missing",
)
_LINE_PLOTS = {
    "path": ("map", "Path in the frame {}", "x (m)", "y (m)"),
    "gps": ("map", "GPS track", "east of the first fix (m)", "north (m)"),
    "joints": ("lines", "Joint positions on {}", "", "rad or m"),
    "latency": ("lines", "Latency: log time less header stamp", "", "ms"),
    "voltage": ("lines", "Battery voltage", "", "V"),
    "percentage": ("lines", "Battery charge", "", "share of full"),
}


def panels_of(verdict: Verdict, traces: Traces, points: int) -> list[Panel]:
    """Every plot that the recording has data for, with about this many points in all."""
    strips = [_findings(verdict, traces, points // 10), _rates(verdict, traces, points // 3)]
    others = [_diagnostics(traces, points // 20), _log(traces, points // 50)]
    panels = [*strips, *others, *_line_plots(traces, points // 2)]
    return [panel for panel in panels if panel["rows"]]


def _spans(findings: Sequence[Finding], traces: Traces, most: int) -> list[dict[str, Any]]:
    """Each finding's stretches of time, with about this many in all."""
    each = min(max(most // max(len(findings), 1), 1), MAX_SPANS - 1)
    return [
        {
            "times": drawn_spans(found, traces, each),
            "tone": found.severity,
            "text": found.message[:160],
        }
        for found in findings[: max(most, 1)]
    ]


def _findings(verdict: Verdict, traces: Traces, points: int) -> Panel:
    by_label: dict[str, list[Finding]] = {}
    for found in verdict.findings:
        if found.spans:
            by_label.setdefault(found.topic or "the recording", []).append(found)
    shown = list(by_label.items())[:_MAX_STRIPS]
    rows = [
        {
            "label": f"{label}: {', '.join(dict.fromkeys(found.code for found in own))}",
            "spans": _spans(own, traces, points // (10 * len(shown))),
        }
        for label, own in shown
    ]
    return {"kind": "strips", "title": "When the findings happen", "rows": rows}


def _rates(verdict: Verdict, traces: Traces, points: int) -> Panel:
    faults: dict[str | None, list[Finding]] = {}
    for found in verdict.findings:
        if found.code in _TIMING_CODES and found.spans:
            faults.setdefault(found.topic, []).append(found)
    topics = list(verdict.checks.topics.values())
    shown = sorted(topics, key=lambda own: (own.topic not in faults, -own.messages))[:_MAX_STRIPS]
    share = max(points // max(len(shown), 1), 20)
    rows = [
        _rate_strip(checks, traces, share)
        | {"spans": _spans(faults.get(checks.topic, []), traces, share // 20)}
        for checks in sorted(shown, key=lambda own: own.topic)
    ]
    note = "Each strip is scaled to its own peak. A topic with no steady rate shows its messages."
    if len(shown) < len(topics):
        note += f" These are {len(shown)} of {len(topics):,} topics."
    return {
        "kind": "strips",
        "title": "Rates and gaps",
        "note": note,
        "rows": rows,
        "isRates": True,
    }


def _rate_strip(checks: TopicChecks, traces: Traces, points: int) -> dict[str, Any]:
    flow = traces.flows[checks]
    label = checks.topic + (", only the rows that its table keeps" if checks.why_untimed else "")
    is_steady = any(own.cadence.interval for own in checks.periods.values())
    if 0 < len(flow.ticks) <= points and (checks.is_event_driven or not is_steady):
        return {"label": label, "ticks": rounded(np.array(flow.ticks))}
    inside = np.flatnonzero((traces.edges > flow.first) & (traces.edges < flow.last))
    bins = max(min(flow.count // _MESSAGES_PER_BIN, points), 1)
    step = math.ceil((len(inside) + 1) / bins)
    inner = inside[step:-step:step]
    edges = np.array([flow.first, *traces.edges[inner], flow.last])
    counts = np.diff([0, *flow.totals[inner], flow.count - 1])
    if flow.last == flow.first:
        return {"label": label, "ticks": rounded(edges[:1])}
    rates = counts / np.diff(edges)
    label += f", up to {format_rate(float(rates.max()))}"
    heights = [float(f"{rate:.3g}") for rate in (*rates, rates[-1])]
    return {"label": label, "x": rounded(edges), "y": heights}


def _diagnostics(traces: Traces, points: int) -> Panel:
    def worst(name: str) -> int:
        return max(change.level for change in traces.levels[name])

    names = sorted(traces.levels, key=lambda name: (-worst(name), name))
    rows: list[dict[str, Any]] = []
    for name in names[:_MAX_STRIPS]:
        changes = traces.levels[name]
        ends = [*(change.seconds for change in changes[1:]), traces.edges[-1]]
        spans = []
        for level in sorted({change.level for change in changes}):
            own = [(c, end) for c, end in zip(changes, ends, strict=True) if c.level == level]
            tone = _DIAGNOSTIC_TONES[min(max(level, 0), 3)]
            times = [[round(change.seconds, 3), round(end, 3)] for change, end in own]
            spans.append({"times": times, "tone": tone, "text": f"{tone}: {own[0][0].text[:80]}"})
        points -= 2 * len(changes) + 10
        if rows and points < 0:
            break
        rows.append({"label": name, "spans": spans})
    note = "Green is OK, amber WARN, red ERROR and grey STALE."
    if len(rows) < len(names):
        note += f" These are the worst {len(rows)} of {len(names)}."
    return {"kind": "strips", "title": "Diagnostics", "note": note, "rows": rows}


def _log(traces: Traces, points: int) -> Panel:
    by_node: dict[str, list[dict[str, Any]]] = {}
    for line in traces.log[: max(points // 10, 10)]:
        tone = "warning" if line.level < LOG_ERROR else "error"
        span = {"times": [[round(line.seconds, 4)] * 2], "tone": tone, "text": line.text[:160]}
        by_node.setdefault(line.node, []).append(span)
    rows = [{"label": node, "spans": spans} for node, spans in list(by_node.items())[:_MAX_NODES]]
    return {"kind": "strips", "title": "Logged warnings and errors", "rows": rows}


def _line_plots(traces: Traces, points: int) -> Iterator[Panel]:
    plots: dict[tuple[str, str], dict[str, Points]] = {}
    for (kind, which, name), line in traces.lines.items():
        if np.isfinite(line.y).any():
            plots.setdefault((kind, which), {})[name] = line
    count = sum(min(len(lines), _MAX_LINES) for lines in plots.values())
    for kind, (form, title, x_title, y_title) in _LINE_PLOTS.items():
        for which in [which for own, which in plots if own == kind][:_MAX_PLOTS]:
            lines = plots[kind, which]
            names = list(lines)
            if kind == "latency":
                names.sort(key=lambda name: -np.nanmax(np.abs(lines[name].y)))
            rows = [lines[name].plain(name, points // count) for name in names[:_MAX_LINES]]
            yield {
                "kind": form,
                "title": title.format(which or "with no name"),
                "note": f"These are {len(rows)} of {len(names)}." if len(rows) < len(names) else "",
                "axes": [x_title, y_title],
                "rows": rows,
            }
