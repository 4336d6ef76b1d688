"""The tables of one recording's section: its topics, its TF trees and its log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from thadam_ros.checks.judging import Verdict
from thadam_ros.checks.tf import Link
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.model.findings import counted, format_rate, format_span
from thadam_ros.model.levels import LOG_LEVELS
from thadam_ros.model.times import SECOND
from thadam_ros.pages.markup import Html, table, tag
from thadam_ros.reports.traces import Traces


def topics_table(verdict: Verdict, counts: Mapping[str, int], most: int) -> Html:
    """Each topic's count, rate, latency and quality."""
    checked = verdict.checks.topics
    topics = sorted({*counts, *verdict.reader.undecoded})
    header = (
        "topic",
        "messages",
        "with no rows",
        "rate",
        "gaps",
        "median latency",
        "99th percentile",
        "flagged",
    )
    rows = []
    for topic in topics[:most]:
        checks = checked.get(topic)
        with_rows = checks.messages if checks and checks.table.stored else 0
        known = (
            [f"{counts[topic]:,}", f"{max(counts[topic] - with_rows, 0):,}"]
            if topic in counts
            else ["unknown", "all"]
        )
        rows.append([topic, *known, *(_measures(checks) if checks else [""] * 5)])
    more = [tag("p", f"There are {len(topics) - most:,} more.")] if len(topics) > most else []
    return tag("div", tag("h3", "Topics"), table(header, rows, "numbers"), *more)


def _measures(checks: TopicChecks) -> list[str]:
    steady = [own.cadence for own in checks.periods.values() if checks.is_steady(own)]
    rate = format_rate(checks.rate) if checks.rate else ""
    latency = ["other clock" if checks.latency.on_other_clock else "", ""]
    if not checks.latency.why_unmeasured:
        latency = [format_span(checks.latency.percentile(share)) for share in (0.5, 0.99)]
    flagged = checks.values.bad.count + checks.values.uncertain
    gaps = f"{sum(cadence.gaps.count for cadence in steady):,}" if steady else ""
    return [rate, gaps, *latency, f"{flagged:,}"]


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
            yield tag("div", tag("h3", f"TF tree on {tree.topic}"), shown, class_="tf-tree")


def _edge_text(link: Link) -> str:
    others = f"; also under {', '.join(link.parents[1:4])}" if len(link.parents) > 1 else ""
    if not link.moving:
        return f"static{others}"
    timings = [paced.chosen for paced in link.timing.values()]
    cadences = [timing.cadence for timing in timings]
    interval = next((cadence.interval for cadence in cadences if cadence.interval), None)
    rate = format_rate(SECOND / interval) if interval else counted(link.moving.total(), "transform")
    longest = max(timing.silences.longest for timing in timings)
    return f"{rate}, longest silence {format_span(longest)}{others}"


def log_table(traces: Traces, most: int) -> Iterator[Html]:
    """The warnings and errors that nodes logged, in order of time."""
    rows = [
        (
            tag("button", f"{line.seconds:,.2f} s", data_seconds=line.seconds),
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
