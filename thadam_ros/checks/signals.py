"""Judging a recording by the rules that have a `signal` or a `never`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from thadam_ros.checks.limits import RangeWatcher, broken, signal_findings, true_message
from thadam_ros.checks.reading import RecordingReader
from thadam_ros.config.expect import Expectation
from thadam_ros.evaluation.computed import column_of
from thadam_ros.evaluation.conditions import Finder
from thadam_ros.evaluation.tables import Settings, Tables
from thadam_ros.model.arrays import Ints
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.findings import Episodes, Evidence, Finding, counted, format_span
from thadam_ros.signals.calls import Members
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.shapes import is_event_topic
from thadam_ros.signals.syntax import Expression, Node, Signal, SignalError, signals_in
from thadam_ros.signals.terms import first_signal
from thadam_ros.source.needs import names_topic
from thadam_ros.source.source import Source

_MAX_NAMED = 100


class SignalRules:
    """The rules that have an expression. One that cannot be evaluated fails, and says why."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._tables = Tables(source, Settings())

    def findings(self, reader: RecordingReader, rules: Sequence[Expectation]) -> Iterator[Finding]:
        """What one recording does against each rule."""
        for rule in (rule for rule in rules if rule.expression):
            expression = parse_expression(rule.expression or "")
            signal = first_signal(expression.root)
            topic = "/tf" if signal.frames else signal.source.text
            judge = self._never if rule.never else self._range
            try:
                yield from list(judge(reader, rule, expression, topic))
            except ThadamError as error:
                reason = error.message if isinstance(error, SignalError) else error
                key = "never" if rule.never else "signal"
                yield broken(rule, key, topic, f"{expression.label} cannot be measured: {reason}")

    def _range(
        self, reader: RecordingReader, rule: Expectation, expression: Expression, topic: str
    ) -> Iterator[Finding]:
        watcher = RangeWatcher(rule)
        for times, members in self.samples(reader, expression.root):
            watcher.add(times, members)
        return signal_findings(rule, topic, watcher)

    def _never(
        self, reader: RecordingReader, rule: Expectation, condition: Expression, topic: str
    ) -> Iterator[Finding]:
        """A topic that was there and had nothing to say, as a log may have, breaks no rule."""
        info = reader.info
        silent = {
            own
            for own in condition.signals
            if any(names_topic(own.source.text, t) for t in info.empty_topics)
        }
        silent = {own for own in silent if is_event_topic(own.source.text)}
        self._check_present(reader, [own for own in condition.signals if own not in silent])
        if info.name not in self._source.spans:
            return
        finder = Finder(self._tables, condition)
        when = Episodes()
        series: dict[str, None] = {}
        for found in finder.spans(info.name, rule.hold):
            own = found.take(np.argsort(found.starts, kind="stable"))
            when.add(own.starts, own.ends)
            series |= dict.fromkeys(own.series[:_MAX_NAMED] if len(series) < _MAX_NAMED else ())
        finder.check_matched()
        if when:
            length = f"{counted(when.count, 'time')}, for up to {format_span(when.longest)}"
            message = f"{true_message(condition, list(series))} {length}"
            yield broken(
                rule, "never", topic, message, when, Evidence("condition", names=[condition.text])
            )
        elif not (finder.was_known or silent):
            raise UsageError("it is never known to be true or false")

    def samples(self, reader: RecordingReader, node: Node) -> Iterator[tuple[Ints, Members]]:
        """The selected samples of an expression, after their steady times."""
        self._check_present(reader, signals_in(node))
        column = column_of(self._tables.within(reader.info.name), first_signal(node).label, node)
        return ((part.steady_times, own) for part, own in column.selected_samples(self._source))

    def _check_present(self, reader: RecordingReader, signals: Sequence[Signal]) -> None:
        for name in (signal.source.text for signal in signals if not signal.frames):
            if self._source.table(name).name in (table.name for table in reader.stored):
                continue
            if any(names_topic(name, topic) for topic in reader.info.left_out):
                raise UsageError(f"the messages of {name} cannot be decoded")
            raise UsageError(f"{name} has no messages")
