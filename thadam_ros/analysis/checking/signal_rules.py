"""Judging a source's signals by their `expect` rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from thadam_ros.analysis.query.exporting import assets_of
from thadam_ros.analysis.query.join_input import Readable, levels_of
from thadam_ros.analysis.query.tf_buffer import TfBuffer, load_buffers
from thadam_ros.analysis.query.tf_series import TfSeries
from thadam_ros.analysis.selection import Span
from thadam_ros.analysis.source import Source
from thadam_ros.analysis.tables import StoredTable
from thadam_ros.checks.expectations import broken, signal_findings
from thadam_ros.checks.findings import Finding
from thadam_ros.checks.limits import RangeWatcher
from thadam_ros.checks.options import Expectation
from thadam_ros.model.arrays import nanoseconds
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.signals.series import BoundSignal
from thadam_ros.signals.syntax import Signal, parse_signal


class SignalRules:
    """The rules that have a `signal`. One that cannot be evaluated fails, and says why."""

    def __init__(self, source: Source, rules: Sequence[Expectation]) -> None:
        self._source = source
        self._rules = [(rule, parse_signal(rule.signal)) for rule in rules if rule.signal]

    @cached_property
    def _buffers(self) -> dict[str, TfBuffer]:
        return load_buffers(self._source, None)

    def findings(
        self, recording: str, tables: Sequence[StoredTable], span: Span
    ) -> Iterator[Finding]:
        """What one recording does against each rule."""
        for rule, signal in self._rules:
            watcher = RangeWatcher(rule)
            topic = "/tf" if signal.frames else signal.source.text
            try:
                table = self._table(signal, recording, tables)
                bound = BoundSignal(signal, table.schema)
                levels = levels_of(table.schema)
                for batch in table.batches(list(dict.fromkeys([*bound.columns, *levels]))):
                    assets = assets_of(batch, levels) if bound.has_memory else None
                    kept, members = bound.samples(batch, assets)
                    times = nanoseconds(batch["_log_time"])[kept]
                    is_in = span.holds(times)
                    watcher.add(times[is_in], {k: v.filter(is_in) for k, v in members.items()})
                bound.check_matched()
            except ThadamError as error:
                reason = str(error).removeprefix(f"{rule.signal}: ")
                yield broken(rule, "signal", topic, f"{rule.signal} cannot be measured: {reason}")
            else:
                yield from signal_findings(rule, topic, watcher)

    def _table(self, signal: Signal, recording: str, tables: Sequence[StoredTable]) -> Readable:
        if signal.frames:
            own = {name: buffer for name, buffer in self._buffers.items() if name == recording}
            return TfSeries(self._source, own, *signal.frames)
        name = self._source.table(signal.source.text).name
        for table in tables:
            if table.name == name:
                return table
        raise UsageError(f"{signal.source.text} has no messages")
