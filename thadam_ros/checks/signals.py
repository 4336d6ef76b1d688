"""Judging a recording by the rules that have a `signal`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from thadam_ros.checks.limits import RangeWatcher, broken, signal_findings
from thadam_ros.checks.reading import RecordingReader
from thadam_ros.config.expect import Expectation
from thadam_ros.join.inputs import Readable, SourceTable, assets_of, levels_of
from thadam_ros.model.arrays import Ints
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.findings import Finding
from thadam_ros.signals.functions import Members
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import Signal, parse_signal
from thadam_ros.source.source import Source, names_topic
from thadam_ros.tf.buffer import Buffers, load_buffers
from thadam_ros.tf.lookup import Reach
from thadam_ros.tf.series import TfSeries


class SignalRules:
    """The rules that have a `signal`. One that cannot be evaluated fails, and says why."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def _buffers(self) -> Buffers:
        return load_buffers(self._source, None)

    def findings(self, reader: RecordingReader, rules: Sequence[Expectation]) -> Iterator[Finding]:
        """What one recording does against each rule."""
        for rule in (rule for rule in rules if rule.signal):
            signal = parse_signal(rule.signal or "")
            watcher = RangeWatcher(rule)
            topic = "/tf" if signal.frames else signal.source.text
            try:
                for times, members in self.samples(reader, signal):
                    watcher.add(times, members)
            except ThadamError as error:
                reason = str(error).removeprefix(f"{rule.signal}: ")
                yield broken(rule, "signal", topic, f"{rule.signal} cannot be measured: {reason}")
            else:
                yield from signal_findings(rule, topic, watcher)

    def samples(self, reader: RecordingReader, signal: Signal) -> Iterator[tuple[Ints, Members]]:
        """The selected samples of a signal, after their steady times."""
        table = self._table(reader, signal)
        bound = BoundSignal(signal, table.schema)
        levels = levels_of(table.schema)
        for part in table.runs([*bound.columns, *levels]):
            assets = assets_of(part.rows, levels) if bound.has_state else None
            kept, members = part.samples(bound, assets)
            times = part.steady_times[kept]
            is_in = reader.span.holds(times)
            yield times[is_in], {name: values.filter(is_in) for name, values in members.items()}
        bound.check_matched()

    def _table(self, reader: RecordingReader, signal: Signal) -> Readable:
        if signal.frames:
            recording = reader.info.name
            own = {key: buffer for key, buffer in self._buffers.items() if key[0] == recording}
            return TfSeries(self._source, own, signal.frames, Reach())
        name = self._source.table(signal.source.text).name
        for table in reader.stored:
            if table.name == name:
                return SourceTable(self._source, table)
        if any(names_topic(signal.source.text, topic) for topic in reader.info.left_out):
            raise UsageError(f"the messages of {signal.source.text} cannot be decoded")
        raise UsageError(f"{signal.source.text} has no messages")
