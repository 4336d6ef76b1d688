"""Putting the report together. Its size is bounded, so many recordings each get a share of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from thadam_ros.checks.judging import Judge, Verdict
from thadam_ros.config.expect import Rules
from thadam_ros.model.findings import Finding, counted, format_span, tally
from thadam_ros.model.times import format_time
from thadam_ros.pages.markup import Html, asset, document, plotly_script, plots, table, tag
from thadam_ros.reports.evidence import evidence_of
from thadam_ros.reports.panels import panels_of
from thadam_ros.reports.tables import log_table, tf_trees, topics_table
from thadam_ros.reports.traces import Traces
from thadam_ros.source.source import Source
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.version import VERSION

MAX_PLOTTED = 50
_POINTS = 300_000
_MOST_POINTS_EACH = 150_000
_FINDINGS_WITH_EVIDENCE = 300
"""So many are shared evenly among the recordings, and as many again go to those that need them."""
_POINTS_OF_A_FINDING = 200
_TABLE_ROWS = 4000
_MAX_LISTED = 5000
_HEADER = ("recording", "result", "main reason", "start (UTC)", "length", "messages")


class _Entry(NamedTuple):
    """What the page has of one recording."""

    info: RecordingInfo
    counts: tuple[int, ...]
    """Its errors, its warnings and its notes."""
    cells: list[object]
    """Those of its row in the list, after its result."""
    parts: list[Html]


class _Allowance:
    """How many of each recording's findings have evidence."""

    def __init__(self, recordings: int) -> None:
        self._each = _FINDINGS_WITH_EVIDENCE // max(recordings, 1)
        self._spare = _FINDINGS_WITH_EVIDENCE

    def take(self, wanted: int) -> int:
        """As many as are wanted, if there are. It is an even share at least."""
        more = min(max(wanted - self._each, 0), self._spare)
        self._spare -= more
        return self._each + more


def render_report(source: Source, rules: Rules) -> bytes:
    """The HTML page for what is selected of a source."""
    plotly = plotly_script("report")
    judge = Judge(source, rules)
    general = judge.general_findings()
    entries = _entries(source, judge)
    totals = [
        sum(own) for own in zip(tally(general), *(own.counts for own in entries), strict=True)
    ]
    has_list = len(entries) + len(source.copies) > 1
    body = [_banner(totals)]
    if general := [found for found in general if found.code != "copy_skipped"]:
        body.append(_findings_list(general, 100, 0))
    if has_list:
        body = [tag("div", *body, *_overview(entries, source), id="recordings")]
    for number, entry in enumerate(entries[:_MAX_LISTED]):
        back = [tag("a", "← All recordings", href="#recordings")] if has_list else []
        head = [tag("div", *back, class_="controls"), tag("h2", entry.info.name, tabindex=-1)]
        head += [_banner(entry.counts)] if has_list else []
        hidden = "" if has_list else None
        body.append(tag("section", *head, *entry.parts, id=f"recording-{number}", hidden=hidden))
    body.append(
        tag("footer", f"Made by thadam_ros {VERSION}. The findings are those of thadam check.")
    )
    title = f"Recording report: {source.title}"
    return document(title, body, plotly, asset(__package__, "report.js"))


def _entries(source: Source, judge: Judge) -> list[_Entry]:
    """The worst first, and then the latest. If not all can have plots, the worst are read again."""
    is_few = len(judge.recordings) <= MAX_PLOTTED
    allowance = _Allowance(min(len(judge.recordings), MAX_PLOTTED))
    entries = [
        _entry(source, judge, info, allowance if is_few else None)
        for info in reversed(judge.recordings)
    ]
    entries.sort(key=lambda own: own.counts[:2], reverse=True)
    if not is_few:
        entries[:MAX_PLOTTED] = [
            _entry(source, judge, own.info, allowance) for own in entries[:MAX_PLOTTED]
        ]
    return entries


def _entry(
    source: Source, judge: Judge, info: RecordingInfo, allowance: _Allowance | None
) -> _Entry:
    """With no `allowance`, it has no plots."""
    traces = None
    if allowance and info.start is not None:
        traces = Traces(source.span_of(info), partial(source.origin, info.name))
    verdict = judge.judge(info, traces)
    with_rows = {topic: checks.messages for topic, checks in verdict.checks.topics.items()}
    counts, is_exact = verdict.reader.message_counts(with_rows)
    messages = "at least " * (not is_exact) + f"{counts.total():,}"
    span = verdict.reader.span
    first, last = span.bounds
    began = span.timeline.log_time(first)
    start = "" if info.start is None else format_time(began)[:19].replace("T", " ")
    length = last - first
    topics = counted(len({*counts, *verdict.reader.undecoded}), "topic")
    subject = "What is selected" if source.selection.limits_time else "It"
    about = (
        f"{subject} has {messages} messages on {topics}, over {format_span(length)} "
        f"from {start} UTC in log time."
    )

    shares = min(len(judge.recordings), MAX_PLOTTED)
    rows = _TABLE_ROWS // shares
    most = rows if allowance else max(_TABLE_ROWS // len(judge.recordings), 1)
    drawn = allowance.take(min(len(verdict.findings), most)) if allowance and traces else 0
    parts = [
        tag("p", about + _remarks(verdict) if start else "It has no messages."),
        _findings_list(verdict.findings, most, drawn),
    ]
    if traces:
        shown = verdict.findings[: min(most, drawn)]
        points = drawn * _POINTS_OF_A_FINDING
        parts += plots(
            {
                "range": [traces.edges[0], traces.edges[-1]],
                "clock": "seconds into the recording, in log time",
                "panels": panels_of(verdict, traces, min(_POINTS // shares, _MOST_POINTS_EACH)),
                "evidence": evidence_of(verdict, shown, traces, judge.signals, points),
            }
        )
        parts += [
            topics_table(verdict, counts, rows),
            *tf_trees(verdict, rows),
            *log_table(traces, rows),
        ]
    reason = verdict.main_reason
    cells: list[object] = [
        reason[:200] + "…" * (len(reason) > 200),
        start,
        tag("span", format_span(length) if start else "", data_key=length),
        tag("span", messages, data_key=counts.total()),
    ]
    return _Entry(info, tally(verdict.findings), cells, parts)


def _remarks(verdict: Verdict) -> str:
    runs = len(verdict.reader.span.timeline.runs)
    remarks = {
        f" Its time starts again, so its {runs:,} runs are shown end to end.": runs > 1,
        " Rates and gaps are judged on its simulated clock.": verdict.checks.clock,
        f" The rules ignore {counted(verdict.ignored, 'finding')}.": verdict.ignored,
    }
    return "".join(remark for remark, holds in remarks.items() if holds)


def _overview(entries: Sequence[_Entry], source: Source) -> list[Html]:
    rows: list[list[object]] = []
    for number, entry in enumerate(entries[:_MAX_LISTED]):
        tone, words = _result(entry.counts)
        link = tag("a", entry.info.name, href=f"#recording-{number}")
        if entry.info.path and source.is_bag(entry.info):
            link = tag("span", link, tag("small", _within(source, entry.info.path)))
        rows.append(
            [link, tag("span", words, class_=f"code {tone}", data_key=number), *entry.cells]
        )
    for copy, original in list(source.copies.items())[:_MAX_LISTED]:
        skipped = tag("span", "Skipped", class_="code note", data_key=len(rows))
        reason = f"it is a copy of {_within(source, original)}"
        rows.append([_within(source, copy), skipped, reason, "", "", ""])
    note = "The worst come first. Choose a recording to see its findings, or a heading to sort."
    if len(entries) > MAX_PLOTTED:
        note += f" The first {MAX_PLOTTED} have plots; --recording makes them for another."
    if len(entries) > _MAX_LISTED:
        note += f" The result is for all {len(entries):,}, of which the worst are listed."
    return [tag("p", note), table(_HEADER, rows, "overview")]


def _within(source: Source, bag: Path) -> str:
    top = Path(source.places.label).absolute()
    return str(bag.relative_to(top)) if bag.is_relative_to(top) else source.contents.address(bag)


def _banner(counts: Sequence[int]) -> Html:
    tone, words = _result(counts)
    return tag("p", words, class_=f"verdict {tone}")


def _result(counts: Sequence[int]) -> tuple[str, str]:
    """A tone for the style sheet, and a few words."""
    errors, warnings, notes = counts
    if errors:
        return "error", f"Failed: {counted(errors, 'error')} and {counted(warnings, 'warning')}"
    if warnings:
        return "warning", f"Passed, with {counted(warnings, 'warning')}"
    return "ok", f"Passed, with {counted(notes, 'note') if notes else 'no findings'}"


def _findings_list(findings: Sequence[Finding], most: int, with_evidence: int) -> Html:
    """Those that have evidence to open are buttons."""
    items = []
    for number, found in enumerate(findings[:most]):
        parts = tag("span", found.code, class_=f"code {found.severity}"), tag("span", found.message)
        if number < with_evidence:
            line = tag(
                "button", *parts, class_="finding", data_finding=number, aria_expanded="false"
            )
        else:
            line = tag("div", *parts, class_="finding")
        items.append(tag("li", line))
    if len(findings) > most:
        items.append(tag("li", f"thadam check lists {len(findings) - most:,} more."))
    return tag("ul", *items, class_="findings")
