"""Reading rules from a pipeline file or their own, and writing some that a source passes."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thadam_ros.checks.judging import Judge
from thadam_ros.checks.recording import RecordingChecks
from thadam_ros.checks.topics import TopicChecks
from thadam_ros.config.document import Document
from thadam_ros.config.expect import Expectation, Rules, is_one_topic
from thadam_ros.config.file import PipelineFile
from thadam_ros.config.pipeline import read_pipeline_text
from thadam_ros.generate.yaml_edit import flow
from thadam_ros.model.errors import ConfigError, IncompleteError, Mistake
from thadam_ros.model.finding_codes import BUILT_IN_CODES
from thadam_ros.model.options import AnyPath
from thadam_ros.model.times import SECOND
from thadam_ros.source.source import Source
from thadam_ros.system.text import Map, Seq, read_yaml
from thadam_ros.timing.gaps import Period

_RATE_MARGIN = 0.8
_GAP_MARGIN = 2
_LATENCY_MARGIN = 3
_LEAST_LIMIT = SECOND // 10
_FEWEST_MESSAGES = 3
_INCIDENTAL = re.compile(r"(^|/)(rosout|parameter_events|events/\w+)$")
_NO_FILTERS_LEVEL = re.compile(r"(?<![^/])[*#](?![^/])")
_HEAD = """\
# Rules for `thadam check SOURCE --rules FILE`, with a margin around what was measured.
# Tighten or remove them to say what the robot must do.
"""

Limits = dict[str, float]
RulesLike = AnyPath | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


def given_rules(rules: RulesLike) -> Rules:
    """The rules in a file, or that a file with this content would give. Raises ConfigError."""
    if rules is None:
        return Rules()
    if isinstance(rules, (str, os.PathLike)):
        return _RulesDocument(read_pipeline_text(Path(rules), "rules"), str(rules)).whole(Rules)
    return _RulesDocument(json.dumps(rules), "rules").whole(Rules)


class _RulesDocument(Document):
    """Of a pipeline file it reads only the rules, so a robot's variables need not be set."""

    has_version = False

    def _check_root(self) -> None:
        if isinstance(self._root, Seq):
            rules = self._root
            self._root, _ = read_yaml("expect:")
            self._root["expect"] = rules
        if not isinstance(self._root, Map):
            message = "this holds no rules; start from `thadam check SOURCE --init`"
            raise ConfigError([Mistake((), "config.invalid", message, self.name, 1)])
        for key in PipelineFile.model_fields.keys() - Rules.model_fields.keys():
            self._root.pop(key, None)


def initial_rules(source: Source) -> str:
    """The text of a rules file. With several recordings, it has what holds for them all."""
    judge = Judge(source, Rules())
    if source.unfinished:
        raise IncompleteError(*source.unfinished)
    by_recording = []
    errors = judge.general_findings()
    for info in judge.recordings:
        # A minimum that nothing falls below has the rate measured, and gives no finding.
        topics = filter(None, (topic.strip("/") and topic for topic in judge.topics(info)))
        probes = [Expectation.model_construct(topic=topic, min_rate=1e-30) for topic in topics]
        judge.rules = Rules.model_construct(expect=probes)
        verdict = judge.judge(info)
        by_recording.append(dict(_limits(verdict.checks)))
        # A late start becomes a warning once a rule names its topic.
        grave = (f for f in verdict.findings if f.severity == "error" or f.code == "late_start")
        errors += [own for own in grave if own.code in BUILT_IN_CODES]
    rules = [
        _rule(subject, [limits[subject] for limits in by_recording])
        for subject in (by_recording[0] if by_recording else ())
        if all(subject in limits for limits in by_recording)
    ]
    text = _HEAD + _listed("expect", rules)
    if errors:
        pairs = dict.fromkeys((own.code, own.topic) for own in errors)
        ignored = [
            {"code": code} | ({"topic": _NO_FILTERS_LEVEL.sub("+", topic)} if topic else {})
            for code, topic in pairs
        ]
        text += "\n# These are in the recording. Remove a line to have it reported.\n"
        text += _listed("ignore", ignored)
    return text


def _limits(checks: RecordingChecks) -> Iterator[tuple[tuple[str, ...], Limits]]:
    """What each topic does, under its name; and each TF edge, under its topic and frames."""
    for topic, own in checks.topics.items():
        heard = {period.node_run for period in own.periods}
        is_everywhere = all(period.node_run in heard for period in checks.periods)
        if is_everywhere and not _INCIDENTAL.search(topic) and is_one_topic(topic):
            yield (topic,), _topic_limits(own, checks.periods)
    for topic, tree in checks.trees.items():
        is_timed = topic in checks.topics and not checks.topics[topic].why_untimed
        for child, link in tree.links.items() if is_timed and checks.periods else ():
            timings = [
                (paced := link.timing.get(period)) and paced.chosen for period in checks.periods
            ]
            if len(link.parents) == 1 and all(t and t.cadence.interval for t in timings):
                longest = max(timing.silences.longest for timing in timings if timing)
                yield (topic, link.parents[0], child), {"max_gap": longest}


def _topic_limits(own: TopicChecks, periods: Sequence[Period]) -> Limits:
    """Rates and gaps are only for a topic that flows all the time."""
    judged = [own.periods[period] for period in periods if period in own.periods]
    if (
        own.why_untimed
        or own.is_the_clock
        or not own.rules
        or not judged
        or len(judged) < len(periods)
    ):
        return {}
    longest = max(part.flow.chosen.rules[0].gaps.longest for part in judged)
    lowest = min(slow.lowest for part in judged if (slow := part.flow.chosen.rules[0].slow))
    length = sum(part.flow.chosen.rules[0].length for part in judged)
    count = sum(part.flow.chosen.rules[0].messages for part in judged)
    flows = count >= _FEWEST_MESSAGES and longest <= max(
        3 * length / count, min(SECOND, length / 4)
    )
    if not (flows or all(map(own.is_steady, judged))) or not count or math.isinf(lowest):
        return {}
    limits = {"min_rate": lowest, "max_gap": longest}
    if (
        not own.latency.why_unmeasured
        and not own.shape.is_tf(own.topic)
        and not own.is_event_driven
    ):
        # A rule's percentile is of one period, so the margin is on the very latest message.
        share = 1.0 if len(periods) > 1 or count < 1000 else 0.998
        limits["max_latency"] = max(own.latency.percentile(share), 0)
    return limits


def _rule(subject: tuple[str, ...], measured: Sequence[Limits]) -> dict[str, Any]:
    topic, *frames = subject
    rule: dict[str, Any] = {"tf": frames} if frames else {"topic": topic}
    if frames and (namespace := topic.removesuffix("tf").strip("/")):
        rule["namespace"] = namespace
    shared = set.intersection(*map(set, measured))
    if "min_rate" in shared:
        rule["min_rate"] = _two_digits(_RATE_MARGIN * min(own["min_rate"] for own in measured))
    for key, margin in (("max_gap", _GAP_MARGIN), ("max_latency", _LATENCY_MARGIN)):
        if key in shared:
            limit = max(margin * max(own[key] for own in measured), _LEAST_LIMIT)
            milliseconds = int(_two_digits(limit / 1e6))
            rule[key] = f"{milliseconds}ms" if limit < SECOND else f"{milliseconds / 1000:.10g}s"
    return rule


def _two_digits(number: float) -> float:
    rounded = float(f"{number:.2g}")
    return int(rounded) if rounded.is_integer() else rounded


def _listed(key: str, entries: Sequence[Mapping[str, Any]]) -> str:
    lines = "".join(f"  - {flow(entry)}\n" for entry in entries)
    return f"{key}:\n{lines}" if lines else f"{key}: []\n"
