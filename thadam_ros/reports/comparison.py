"""What changed between two recordings: their topics, their findings and some signals."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from thadam_ros.checks.judging import Judge
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.expect import Rules
from thadam_ros.messages.codecs import codec_for
from thadam_ros.model.columns import FieldType
from thadam_ros.model.errors import UsageError
from thadam_ros.model.findings import Finding, counted, format_rate, format_span, some_of
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.pages.markup import Html, table, tag
from thadam_ros.questions.export import Exporter
from thadam_ros.questions.plot import Drawing, NothingToDrawError
from thadam_ros.questions.summary import STATISTICS, Summary, summaries
from thadam_ros.signals.syntax import SignalError
from thadam_ros.source.source import Source
from thadam_ros.source.type_changes import filled_columns
from thadam_ros.store.tables import StoredTable

log = logging.getLogger(__name__)

Plain = dict[str, Any]
SIDES = ("a", "b")

_MEASURES = {
    "rate": ("rate", 1.1, 0),
    "coverage": ("share of the time", 1.1, 0.1),
    "longest_gap": ("longest gap", 2, 0.1),
    "latency_median": ("median latency", 1.5, 0.005),
    "latency_p99": ("99th percentile latency", 1.5, 0.02),
}
"""What each is called. It has changed if it is so many times as much, and that much more."""
_FEWEST_MESSAGES = 10


class Side(NamedTuple):
    """What is known of one recording."""

    about: Plain
    topics: dict[str, Plain]
    columns: dict[str, dict[str, str]]
    """For each topic that has a table, the kind of each column."""
    findings: list[Finding]


def describe(source: Source, rules: Rules) -> Side:
    """Judge a source that has one recording."""
    judge = Judge(source, rules)
    if len(judge.recordings) != 1:
        names = some_of([info.name for info in judge.recordings]) or "none"
        raise UsageError(
            f"{source.places.label} must have one recording, and has {names}; "
            "choose with --recording"
        )
    (info,) = judge.recordings
    verdict = judge.judge(info)
    checked = verdict.checks.topics
    counts, _ = verdict.reader.message_counts(
        {topic: own.messages for topic, own in checked.items()}
    )
    first, last = verdict.reader.span.bounds
    length = (last - first) / SECOND
    bag = source.bag_of(info)
    types: dict[str, set[str]] = {}
    for channel in bag.contents.counts if bag else ():
        name = channel.type_name and codec_for(channel).type_name(channel)
        types.setdefault(channel.topic, set()).add(name or channel.encoding)
    topics = {
        topic: {
            "type": " and ".join(sorted(types.get(topic, ()))) or None,
            "messages": counts.get(topic),
        }
        | _measures(checked.get(topic), length)
        for topic in {*counts, *verdict.reader.undecoded}
    }
    about = {"recording": info.name, "path": source.places.label, "length": length}
    findings = [*judge.general_findings(), *verdict.in_log_time()]
    columns = {
        topic: _kinds(own.table.stored) for topic, own in checked.items() if own.table.stored
    }
    return Side(about, topics, columns, [own for own in findings if own.severity != "note"])


def _measures(checks: TopicChecks | None, length: float) -> Plain:
    """In Hz and in seconds."""
    found: Plain = dict.fromkeys(_MEASURES)
    if checks and checks.rate and not checks.why_untimed:
        longest = max(own.flow.on_log.cadence.longest for own in checks.periods.values())
        found |= {"rate": checks.rate, "longest_gap": longest / SECOND}
        found["coverage"] = min(checks.messages / checks.rate / length, 1) if length else None
    if checks and not checks.latency.why_unmeasured:
        shares = {"latency_median": 0.5, "latency_p99": 0.99}
        found |= {name: checks.latency.percentile(share) / SECOND for name, share in shares.items()}
    return found


def _kinds(table: StoredTable) -> dict[str, str]:
    """Those of its first message, alike whether or not it is portable or has images' bytes."""
    kinds = {own.name: FieldType.of(own.type) for own in table.schema if own.name[0] != "_"}
    return {
        name.replace(".", "_"): str(
            replace(kinds[name], base="i64") if kinds[name].is_integer else kinds[name]
        )
        for name in filled_columns(table, [name for name in kinds if kinds[name].base != "bytes"])
    }


def compared(a: Side, b: Side, signals: list[Plain]) -> Plain:
    """The comparison, as `compare --json` prints it."""
    topics = [
        {
            "topic": topic,
            "changes": list(_changes(topic, a, b)),
            "a": a.topics.get(topic),
            "b": b.topics.get(topic),
        }
        for topic in sorted({*a.topics, *b.topics})
    ]
    findings = _changed_findings(a.findings, b.findings)
    return {"a": a.about, "b": b.about, "topics": topics, "findings": findings, "signals": signals}


def _changes(topic: str, a: Side, b: Side) -> Iterator[str]:
    old, new = (side.topics.get(topic) for side in (a, b))
    if not (old and new):
        yield "gone" if old else "new"
        return
    if old["type"] and new["type"] and old["type"] != new["type"]:
        yield "type"
    elif topic in a.columns and topic in b.columns and a.columns[topic] != b.columns[topic]:
        yield "fields"
    has_enough = max(old["messages"] or 0, new["messages"] or 0) >= _FEWEST_MESSAGES
    for name, (_, factor, least) in _MEASURES.items() if has_enough else ():
        if None not in (values := (old[name], new[name])):
            low, high = sorted(values)
            if high - low > max((factor - 1) * min(map(abs, values)), least):
                yield name
        elif name == "rate" and min(old["messages"] or 2, new["messages"] or 2) < 2:
            yield name


def _changed_findings(a: Sequence[Finding], b: Sequence[Finding]) -> dict[str, list[Plain]]:
    """Findings are the same if they have one code and severity, and are about one thing."""

    def key(found: Finding) -> object:
        about = (*found.evidence.series.items(), *found.evidence.names) if found.evidence else ()
        return found.code, found.severity, found.topic, about

    def extent(found: Finding) -> int:
        return (found.end or 0) - (found.start or 0)

    old = {key(own): extent(own) for own in sorted(a, key=extent)}
    new = set(map(key, b))
    changes = {
        "new": [own for own in b if key(own) not in old],
        "longer": [own for own in b if extent(own) > 2 * old.get(key(own), LATEST) + SECOND],
        "gone": [own for own in a if key(own) not in new],
    }
    return {name: [own.plain() for own in each] for name, each in changes.items()}


def compared_signals(exporters: Sequence[Exporter], drawing: Drawing | None) -> list[Plain]:
    """Each signal's summary on both sides. One that only one side has is None on the other."""
    found: dict[str, dict[str, Summary | None]] = {}
    for expression in exporters[0].expressions:
        errors = []
        for side, exporter in zip(SIDES, exporters, strict=True):
            try:
                for own in summaries(exporter, [expression]):
                    name = ", ".join(
                        str(own[key]) for key in own if key not in ("recording", *STATISTICS)
                    )
                    found.setdefault(name, dict.fromkeys(SIDES))[side] = {
                        key: own[key] for key in STATISTICS
                    }
            except SignalError as error:
                errors.append(error)
                continue
            with suppress(NothingToDrawError):
                if drawing:
                    drawing.add_signals(exporter, [expression], f"{side.upper()}: ")
        if len(errors) == len(SIDES):
            raise errors[0]
        if errors:
            log.warning("only one of the recordings has %s", errors[0].line)
    return [{"signal": name, **sides} for name, sides in found.items()]


class Section(NamedTuple):
    """A part of a comparison for people, on a terminal or on a page."""

    title: str
    header: Sequence[str]
    rows: list[list[Any]]


def sections_of(comparison: Plain) -> list[Section]:
    """One with no rows says in its title that nothing changed."""
    sides = [
        [side.upper(), own["recording"], format_span(own["length"] * SECOND)]
        for side in SIDES
        if (own := comparison[side])
    ]
    changes = [
        [
            own["topic"],
            _MEASURES.get(change, [change])[0],
            *(_shown(own[side], change) for side in SIDES),
        ]
        for own in comparison["topics"]
        for change in own["changes"]
    ]
    findings = [
        [change, own["severity"], own["code"], own["message"]]
        for change, each in comparison["findings"].items()
        for own in each
    ]
    signals = [
        [
            own["signal"],
            side.upper(),
            *(_number((own[side] or {}).get(name)) for name in STATISTICS),
        ]
        for own in comparison["signals"]
        for side in SIDES
    ]
    return [
        Section("Recordings", ("", "recording", "length"), sides),
        Section(
            "Topics" if changes else "No topic has changed.", ("topic", "change", "A", "B"), changes
        ),
        Section(
            "Findings" if findings else "No finding is new, longer or gone.",
            ("change", "severity", "code", "message"),
            findings,
        ),
        *([Section("Signals", ("signal", "", *STATISTICS), signals)] if signals else []),
    ]


def _shown(topic: Mapping[str, Any] | None, change: str) -> str:
    if topic is None:
        return ""
    if change in ("type", "fields"):
        return topic["type"] or ""
    if topic.get(change) is None:
        return counted(topic["messages"], "message") if topic["messages"] else "not decoded"
    if change == "coverage":
        return f"{topic[change]:.0%}"
    return format_rate(topic[change]) if change == "rate" else format_span(topic[change] * SECOND)


def _number(value: float | None) -> int | str:
    return "" if value is None else value if isinstance(value, int) else f"{value:.6g}"


def comparison_page(comparison: Plain, drawing: Drawing) -> bytes:
    """Its sections, and then the signals of both recordings over each other."""
    parts: list[Html] = []
    for title, header, rows in sections_of(comparison):
        parts += [tag("h3", title), table(header, rows, "words")] if rows else [tag("p", title)]
    names = (comparison[side]["recording"] for side in SIDES)
    return drawing.page("From {} to {}".format(*names), parts)
