"""One offline HTML page that answers: is this recording any good?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from types import ModuleType
from typing import Any

import numpy as np

from thadam_ros.analysis.report_facts import (
    GAP_FACTOR,
    MAX_GAPS,
    RecordingFacts,
    TopicFacts,
    measure,
)
from thadam_ros.analysis.source import Source
from thadam_ros.analysis.summary import summarise_folder
from thadam_ros.model.errors import UsageError
from thadam_ros.model.times import SECOND, format_time
from thadam_ros.system.extras import import_extra

MAX_RECORDINGS = 10
MAX_STRIPS = 60
_SLOW = SECOND
_OTHER_CLOCK = 3600 * SECOND
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; max-width: 64rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: .4rem } h2 { font-size: 1.15rem; margin: 1.4rem 0 0 }
h3 { font-size: 1rem; margin: 1.2rem 0 .2rem } p { margin: .2rem 0; color: #52606d }
.verdict { border-left: 4px solid #2e8540; background: #f0f7f1; padding: .5rem .9rem; margin: .6rem 0 }
.verdict.poor { border-color: #c0392b; background: #fcf3f2 } .verdict ul { margin: .2rem 0; padding-left: 1.2rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .2rem .6rem; border-bottom: 1px solid #e4e7eb }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
svg { width: 100%; height: auto } .pair { display: grid; gap: 0 1rem; grid-template-columns: repeat(auto-fill, minmax(24rem, 1fr)) }
"""  # noqa: E501


def render_report(source: Source) -> str:
    """The HTML page for what is selected of a source."""
    import_extra("matplotlib", "matplotlib>=3.7", "report")
    from thadam_ros.analysis import report_charts

    source.load(lambda _: True)
    data_dir = source.path
    # Where several sinks hold a dataset, the first stands for it.
    tables = list({table.dataset: table for table in reversed(source.tables)}.values())[::-1]
    summary = summarise_folder(source.root)
    if not tables and not summary["tables"]:
        raise UsageError(f"{data_dir} has no tables; make some with `thadam convert BAG -o DIR`")
    recordings, total = measure(source, tables, MAX_RECORDINGS)
    concerns = list(_folder_concerns(summary))
    for facts in recordings:
        concerns += [f"{facts.name}: " * (total > 1) + concern for concern in _concerns(facts)]
    if not recordings:
        concerns.append("there are no rows")
    title = f"Recording report: {data_dir.resolve().name}"
    parts = [f"<h1>{escape(title)}</h1>", _verdict(concerns)]
    if total > len(recordings):
        parts.append(f"<p>These are the latest {len(recordings)} of {total} recordings.</p>")
    parts += [part for facts in recordings for part in _section(facts, report_charts)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _verdict(concerns: list[str]) -> str:
    if not concerns:
        text = "<b>Looks good:</b> no gaps, flagged rows, rejects or known losses."
        return f'<div class="verdict">{text}</div>'
    items = "".join(f"<li>{escape(concern)}</li>" for concern in concerns)
    return f'<div class="verdict poor"><b>Worth a look</b><ul>{items}</ul></div>'


def _folder_concerns(summary: dict[str, Any]) -> Iterator[str]:
    yield from summary["problems"]
    for table in summary["tables"]:
        counts = table["accounting"] or {}
        for code, count in counts.get("errors", {}).items():
            yield f"{table['table']}: {count:,} rejected as {code}"
        if counts.get("skipped"):
            yield f"{table['table']}: {counts['skipped']:,} messages were skipped"
    for topic, counts in summary["topics"].items():
        if counts["dropped"] or counts["lost_upstream_at_least"]:
            lost = counts["lost_upstream_at_least"]
            yield f"{topic}: {counts['dropped']:,} dropped, {lost:,} lost upstream"


def _concerns(facts: RecordingFacts) -> Iterator[str]:
    for topic in facts.topics.values():
        if len(gaps := topic.gaps):
            start, length = gaps[-1]
            at = f"{(start - facts.start) / SECOND:,.1f} s"
            yield f"{topic.topic}: {_gap_count(topic)} gap(s), the longest {_span(length)} at {at}"
        if topic.is_periodic and topic.rate:
            silent = facts.end - topic.last
            if silent > max(2 * SECOND, 4 * GAP_FACTOR * SECOND / topic.rate):
                yield f"{topic.topic}: stops {_span(silent)} before the recording does"
            delays = topic.values("header to log")
            if len(delays) and _SLOW < abs(delay := float(np.median(delays))) < _OTHER_CLOCK:
                side = "before" if delay > 0 else "after"
                yield f"{topic.topic}: it is stamped {_span(abs(delay))} {side} it is logged"
    for (dataset, status, reason), counts in facts.findings.items():
        yield f"{dataset}: {counts.sum():,} of {facts.rows[dataset]:,} rows are {status}, {reason}"


def _section(facts: RecordingFacts, charts: ModuleType) -> Iterator[str]:
    topics = sorted(facts.topics.values(), key=lambda topic: topic.topic)
    messages = sum(topic.messages for topic in topics)
    yield f"<h2>{escape(facts.name)}</h2>"
    when = f"{format_time(facts.start)} for {_span(facts.end - facts.start)}"
    yield f"<p>{when}: {messages:,} messages on {len(topics)} topics</p>"
    spans = ("header to publish", "publish to log", "header to log")
    yield _table(
        ("topic", "messages", "rate (Hz)", "gaps", "longest silence", *spans),
        [
            (
                topic.topic,
                f"{topic.messages:,}",
                f"{topic.rate:,.1f}" if topic.rate else "",
                _gap_count(topic),
                _span(topic.longest[-1, 1]) if topic.messages > 1 else "",
                *(_latency(topic, name) for name in spans),
            )
            for topic in topics
        ],
    )
    yield "<p>Latencies are median / 99th percentile. Only messages that gave rows are counted.</p>"
    shown = sorted(topics, key=lambda topic: (-len(topic.gaps), -topic.messages))[:MAX_STRIPS]
    yield "<h3>Rate and gaps</h3><p>Each strip is scaled to its own peak. Gaps are red.</p>"
    yield charts.rates(facts, sorted(shown, key=lambda topic: topic.topic))
    if facts.findings:
        yield "<h3>Quality findings</h3>" + charts.findings(facts)
    yield '<div class="pair">'
    if facts.paths:
        yield f"<div><h3>Path driven</h3>{charts.path(facts.paths)}</div>"
    for name, track in facts.joints.items():
        if track.rows is not None and len(track.rows):
            yield f"<div><h3>Joints of {escape(name)}</h3>{charts.joints(facts, track)}</div>"
    yield "</div>"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line(header, "th") + "".join(line(row, "td") for row in rows) + "</table>"


def _gap_count(topic: TopicFacts) -> str:
    return str(len(topic.gaps)) + "+" * (len(topic.gaps) == MAX_GAPS)


def _latency(topic: TopicFacts, name: str) -> str:
    if not len(values := topic.values(name)):
        return ""
    median, high = np.percentile(values, [50, 99])
    return "other clock" if abs(median) > _OTHER_CLOCK else f"{_span(median)} / {_span(high)}"


def _span(nanoseconds: float) -> str:
    for unit, size, limit in (("ms", 1e6, 1e9), ("s", 1e9, 6e11), ("min", 6e10, 3.6e13)):
        if abs(nanoseconds) < limit:
            return f"{nanoseconds / size:,.{1 if abs(nanoseconds) >= 1e6 else 2}f} {unit}"
    return f"{nanoseconds / 3.6e12:,.1f} h"
