"""The report's text and tables as HTML. Whatever comes from a recording is escaped here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from thadam_ros.checks.judging import Verdict
from thadam_ros.checks.tf import Link
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.checks.values import LOG_LEVELS
from thadam_ros.model.errors import printable
from thadam_ros.model.findings import Finding, counted, format_rate, format_span
from thadam_ros.model.times import SECOND
from thadam_ros.report.traces import Traces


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
