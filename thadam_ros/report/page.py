"""Putting the report together. Its size is bounded, so many recordings each get a share of it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from html import escape
from importlib.resources import files

from thadam_ros.checks.judging import Judge, Verdict
from thadam_ros.checks.tf import Link
from thadam_ros.checks.topics import LOG_LEVELS, TopicChecks
from thadam_ros.config.expect import Rules
from thadam_ros.model.errors import printable
from thadam_ros.model.findings import Finding, counted, format_rate, format_span
from thadam_ros.model.times import SECOND, format_time
from thadam_ros.report.panels import panels_of
from thadam_ros.report.traces import Traces
from thadam_ros.source.source import Source
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.system.process import import_extra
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
        traces = (
            Traces(source.span_of(info), partial(source.origin, info.name))
            if info.name in plotted
            else None
        )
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
    timeline = verdict.span.timeline
    return start, format_span(timeline.end - timeline.start), f"{messages:,}"


def _overview_row(number: int, verdict: Verdict) -> list[object]:
    tone, words = verdict_of(verdict.findings)
    link = tag("a", verdict.info.name, href=f"#recording-{number}")
    return [link, *_facts(verdict), tag("span", words, class_=f"code {tone}")]


def _section(number: int, verdict: Verdict, traces: Traces | None, recordings: int) -> Html:
    start, length, messages = _facts(verdict)
    topics = counted(len(verdict.checks.topics), "topic")
    about = f"{messages} messages on {topics}, over {length} from {start} UTC in log time."
    runs = verdict.span.timeline.runs
    about += f" Its time starts again, so its {len(runs):,} runs are shown end to end." * (
        len(runs) > 1
    )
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


class Html(str):
    """Text that is markup already."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. An underscore in an attribute's name is a hyphen, or is dropped at its end."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inner = "".join(c if isinstance(c, Html) else escape(printable(str(c))) for c in children)
    return Html(f"<{name}{spelt}>{inner}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str) -> Html:
    """A table that scrolls sideways on a narrow screen."""
    head = tag("thead", tag("tr", *(tag("th", text) for text in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scroll")


def verdict_of(findings: Sequence[Finding]) -> tuple[str, str]:
    """A tone for the style sheet, and a few words."""
    errors = sum(found.severity == "error" for found in findings)
    warnings = counted(len(findings) - errors, "warning")
    if errors:
        return "error", f"Failed: {counted(errors, 'error')} and {warnings}"
    return (
        ("warning", f"Passed, with {warnings}") if findings else ("ok", "Passed, with no findings")
    )


def findings_list(findings: Sequence[Finding], traces: Traces | None, most: int) -> Html:
    """With plots to go to, each finding that has a time is a button."""
    items = []
    for found in findings[:most]:
        parts = (
            tag("span", found.code, class_=f"code {found.severity}"),
            tag("span", found.message),
        )
        if traces and found.spans:
            start, end = map(traces.seconds, found.spans[0])
            items.append(tag("li", tag("button", *parts, data_start=start, data_end=end)))
        else:
            items.append(tag("li", tag("div", *parts)))
    if len(findings) > most:
        items.append(tag("li", f"thadam check lists {len(findings) - most:,} more."))
    return tag("ul", *items, class_="findings")


def topics_table(verdict: Verdict, most: int) -> Html:
    """Each topic's count, rate, latency and quality."""
    topics = list(verdict.checks.topics.values())
    header = ("topic", "messages", "rate", "gaps", "median latency", "99th percentile", "flagged")
    shown = table(header, map(_topic_row, topics[:most]), "numbers")
    more = [tag("p", f"There are {len(topics) - most:,} more.")] if len(topics) > most else []
    return tag("div", tag("h3", "Topics"), shown, *more)


def _topic_row(checks: TopicChecks) -> list[str]:
    cadences = [own.cadence for own in checks.periods.values()]
    steady = [own.cadence for own in checks.periods.values() if checks.is_steady(own)]
    length = sum(cadence.last - cadence.first for cadence in cadences)
    rate = format_rate((checks.messages - len(cadences)) * SECOND / length) if length else ""
    latency = ["other clock" if checks.latency.on_other_clock else "", ""]
    if not checks.latency.why_unmeasured:
        latency = [format_span(checks.latency.percentile(share)) for share in (0.5, 0.99)]
    flagged = checks.values.bad.count + checks.values.uncertain
    gaps = f"{sum(cadence.gaps.count for cadence in steady):,}" if steady else ""
    return [checks.topic, f"{checks.messages:,}", rate, gaps, *latency, f"{flagged:,}"]


def tf_trees(verdict: Verdict, most: int) -> Iterator[Html]:
    """Each TF tree, with a frame under its most usual parent."""
    for tree in verdict.checks.trees.values():
        children: dict[str, list[str]] = {}
        for child, link in sorted(tree.links.items()):
            children.setdefault(link.parents[0], []).append(child)
        rows: list[tuple[Html, str]] = []
        waiting = [(root, 0) for root in reversed(tree.roots)]
        while waiting and len(rows) < most:
            frame, depth = waiting.pop()
            name = tag("span", "└ " * bool(depth), frame, style=f"margin-left:{min(depth, 20)}em")
            rows.append((name, _edge_text(tree.links[frame]) if depth else "root"))
            waiting += [(child, depth + 1) for child in reversed(children.get(frame, ()))]
        if rows:
            shown = table(("frame", "transform from its parent"), rows, "words")
            yield tag("div", tag("h3", f"TF tree on {tree.topic}"), shown)


def _edge_text(link: Link) -> str:
    others = f"; also under {', '.join(link.parents[1:4])}" if len(link.parents) > 1 else ""
    if not link.moving:
        return f"static{others}"
    cadences = [timing.cadence for timing in link.timing.values()]
    interval = next((cadence.interval for cadence in cadences if cadence.interval), None)
    rate = format_rate(SECOND / interval) if interval else counted(link.moving.total(), "transform")
    longest = max(timing.silences.longest for timing in link.timing.values())
    return f"{rate}, longest silence {format_span(longest)}{others}"


def log_table(traces: Traces, most: int) -> Iterator[Html]:
    """The warnings and errors that nodes logged, in order of time."""
    rows = [
        (
            tag("button", f"{line.seconds:,.2f} s", data_start=line.seconds, data_end=line.seconds),
            LOG_LEVELS.get(line.level, line.level),
            line.node,
            line.text,
        )
        for line in sorted(traces.log[:most])
    ]
    if rows:
        more = f"These are the gravest {len(rows)} of {traces.log_count:,}."
        note = [tag("p", more)] if len(rows) < traces.log_count else []
        shown = table(("time", "level", "node", "message"), rows, "words")
        yield tag("div", tag("h3", "Log"), *note, shown)
