"""Putting the report together. Its size is bounded, so many recordings each get a share of it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from thadam_ros.checks.judging import Judge, Verdict
from thadam_ros.config.expect import Rules
from thadam_ros.model.findings import counted, format_span
from thadam_ros.model.times import format_time
from thadam_ros.report.markup import (
    Html,
    findings_list,
    log_table,
    table,
    tag,
    tf_trees,
    topics_table,
    verdict_of,
)
from thadam_ros.report.panels import panels_of
from thadam_ros.report.traces import Traces
from thadam_ros.source.source import Source
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.system.extras import import_extra
from thadam_ros.version import VERSION

MAX_PLOTTED = 50
_POINTS = 300_000
_MOST_POINTS_EACH = 150_000
_TABLE_ROWS = 4000
_MAX_LISTED = 5000


def render_report(source: Source, rules: Rules) -> str:
    """The HTML page for what is selected of a source."""
    plotly = import_extra("plotly.offline", "plotly", "report")
    judge = Judge(source, rules)
    recordings = judge.recordings
    plotted = {info.name for info in recordings[-MAX_PLOTTED:] if info.start is not None}
    general = judge.general_findings()
    findings = list(general)
    overview = []
    sections = []
    for number, info in enumerate(recordings):
        traces = _traces_for(info, source) if info.name in plotted else None
        verdict = judge.judge(info, traces)
        findings += [replace(found, message="", spans=()) for found in verdict.findings]
        if len(recordings) - number <= _MAX_LISTED:
            overview.append(_overview_row(number, verdict))
            sections.append(_section(number, verdict, traces, len(recordings)))

    title = f"Recording report: {source.path.resolve().name}"
    tone, words = verdict_of(findings)
    body = [tag("h1", title), tag("p", words, class_=f"verdict {tone}")]
    body += [findings_list(general, None, 100)] if general else []
    if len(recordings) > 1:
        header = ("recording", "start (UTC)", "length", "messages", "result")
        body += [table(header, overview, "numbers overview"), tag("p", _overview_note(recordings))]
    footer = tag("footer", f"Made by thadam_ros {VERSION}. The findings are those of thadam check.")
    head = [
        Html('<meta charset="utf-8"><link rel="icon" href="data:,">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", title),
        tag("style", _asset("page.css")),
    ]
    scripts = [tag("script", Html(plotly.get_plotlyjs())), tag("script", _asset("page.js"))]
    page = tag(
        "html", tag("head", *head), tag("body", *body, *sections, footer, *scripts), lang="en"
    )
    return f"<!doctype html>\n{page}\n"


def _asset(name: str) -> Html:
    return Html((files("thadam_ros.report") / name).read_text("utf-8"))


def _traces_for(info: RecordingInfo, source: Source) -> Traces:
    assert info.start is not None
    span = source.spans.get(info.name) or source.selection.span_of(info)
    end = info.end or info.start
    first, last = span.bounds
    return Traces(info.start, min(max(info.start, first), end), min(end, last))


def _overview_note(recordings: Sequence[RecordingInfo]) -> str:
    note = "Choose a recording to see its findings and plots."
    if len(recordings) > MAX_PLOTTED:
        note += f" The latest {MAX_PLOTTED} have plots; --recording makes them for another."
    if len(recordings) > _MAX_LISTED:
        note += f" The result is for all {len(recordings):,}, of which the latest are listed."
    return note


def _facts(verdict: Verdict) -> tuple[str, str, str]:
    """A recording's start, length and number of messages."""
    info = verdict.info
    messages = sum(checks.messages for checks in verdict.checks.topics.values())
    if info.start is None:
        return "", "", "0"
    start = format_time(info.start)[:19].replace("T", " ")
    return start, format_span((info.end or info.start) - info.start), f"{messages:,}"


def _overview_row(number: int, verdict: Verdict) -> list[object]:
    tone, words = verdict_of(verdict.findings)
    link = tag("a", verdict.info.name, href=f"#recording-{number}")
    return [link, *_facts(verdict), tag("span", words, class_=f"code {tone}")]


def _section(number: int, verdict: Verdict, traces: Traces | None, recordings: int) -> Html:
    start, length, messages = _facts(verdict)
    topics = counted(len(verdict.checks.topics), "topic")
    about = f"{messages} messages on {topics}, over {length} from {start} UTC in log time."
    about += f" The rules ignore {counted(verdict.ignored, 'finding')}." if verdict.ignored else ""
    parts = [
        tag("h2", verdict.info.name),
        tag("p", about if start else "It has no messages."),
        findings_list(verdict.findings, traces, max(_TABLE_ROWS // recordings, 1)),
    ]
    if traces:
        shares = min(recordings, MAX_PLOTTED)
        rows = _TABLE_ROWS // shares
        panels = panels_of(verdict, traces, min(_POINTS // shares, _MOST_POINTS_EACH))
        plots = {"range": [traces.edges[0], traces.edges[-1]], "panels": panels}
        # With no < in it, no text of the recording's can end the script element.
        data = json.dumps(plots, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        parts += [tag("div", class_="plots"), tag("script", Html(data), type="application/json")]
        parts += [topics_table(verdict, rows), *tf_trees(verdict, rows), *log_table(traces, rows)]
    return tag("section", *parts, id=f"recording-{number}", hidden="" if recordings > 1 else None)
