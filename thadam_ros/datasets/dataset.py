"""A dataset's fixed stages: decode, event ID and dedup, explode, fields and units, time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from thadam_ros.datasets import event_ids
from thadam_ros.datasets.dedup import Deduplicator
from thadam_ros.datasets.fields import FieldReader
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.datasets.verdicts import Verdicts
from thadam_ros.messages.codecs import Decoder, decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.view import Decoded, Fault, NoSuchPathError, Pointer, Read, View
from thadam_ros.model.arrays import (
    Array,
    Ints,
    Mask,
    concat_rows,
    is_null,
    keep_rows,
    labels,
    nullable,
    owners_of,
    ranks_of,
    timestamps,
    to_numpy,
)
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.columns import FieldType
from thadam_ros.model.counts import Rejects, TableCounts
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.quality import Flag, Status, good_quality, mark

REASONS = {
    "missing_time": "have the publisher set its stamps, or use time: { attr: mcap.log_time }",
    "clock_skew": "synchronise the clocks, or raise or remove max_skew",
    "invalid_utf8": "declare the field as bytes to keep it exactly",
    "trailing_bytes": "the definition may not be the one recorded; check --distro and --msg-dir",
}
"""Each quality reason that a dataset gives, with the remedy for a table that is full of it."""


@dataclass(frozen=True)
class DatasetContext:
    """What a dataset needs to know beyond its own settings. `warn` may be told a thing twice."""

    recording: RecordingId
    node_id: str
    definitions: Definitions
    warn: Callable[[str], None]


class _Work:
    """What is known of each message of the batch in hand."""

    def __init__(self, batch: MessageBatch) -> None:
        self.batch, self.verdicts = batch, Verdicts(len(batch))
        self.ids: Array = np.zeros(len(batch), event_ids.ID)
        self.identified, self.trailing, self.invalid_utf8 = np.zeros((3, len(batch)), bool)
        self.skipped = 0
        self.parts: list[tuple[Ints, pa.RecordBatch]] = []


@dataclass(frozen=True)
class _Rows:
    """The rows that one view's messages give. `owner` maps them to it, if it is exploded."""

    message: View
    element: View
    owner: Ints | None
    source: Ints
    """Each row's message in the batch."""


class Dataset:
    def __init__(self, plan: DatasetPlan, context: DatasetContext) -> None:
        self.dedup = Deduplicator(plan.options.dedup) if plan.options.dedup else None
        self.unreadable: dict[str, str] = {}
        """Topics whose messages were skipped, and why."""
        self._plan, self._options, self._context = plan, plan.options, context
        self._decoders: dict[tuple[str, str, bytes], Decoder | str] = {}

    def process(
        self, batch: MessageBatch, counts: TableCounts
    ) -> tuple[pa.RecordBatch | None, list[Rejects]]:
        """Turn matched messages into rows, in order."""
        count = len(batch)
        work = _Work(batch)
        for decoder, chosen in self._by_decoder(work):
            whole = len(chosen) == count
            self._extract(work, chosen, decoder(batch if whole else batch.take(chosen)))

        sound, repeats = work.verdicts.sound, np.zeros(count, bool)
        if self.dedup:
            known = work.identified
            repeats[known] = self.dedup.duplicates(
                work.ids[known], batch.log_time[known], sound[known]
            )
        accepted = sound & ~repeats
        counts.matched += count
        counts.skipped += work.skipped
        counts.duplicate += int(repeats.sum())
        counts.rejected += int((~sound & ~repeats).sum())
        counts.accepted += int(accepted.sum()) - work.skipped
        rows = _merge(work.parts, accepted)
        counts.rows += len(rows) if rows is not None else 0
        return rows, work.verdicts.rejects(batch, excused=repeats)

    def _by_decoder(self, work: _Work) -> list[tuple[Decoder, Ints]]:
        batch, groups = work.batch, dict[Decoder, list[int]]()
        for index, count in batch.counts().items():
            decoder = self._decoder(batch.channels[index])
            if isinstance(decoder, str):
                self.unreadable[batch.channels[index].topic] = decoder
                work.skipped += count
            else:
                groups.setdefault(decoder, []).append(index)
        if len(groups) == 1 and not work.skipped:
            return [(decoder, np.arange(len(batch))) for decoder in groups]
        return [(d, np.flatnonzero(np.isin(batch.channel, own))) for d, own in groups.items()]

    def _decoder(self, channel: Channel) -> Decoder | str:
        key = (channel.encoding, channel.type_name, channel.schema)
        if key not in self._decoders:
            try:
                self._decoders[key] = decoder_for(
                    channel, self._options.decode, self._context.definitions
                )
            except UnreadableError as error:
                self._decoders[key] = str(error)
        return self._decoders[key]

    def _extract(self, work: _Work, chosen: Ints, decoded: Decoded) -> None:
        for rows, code, reason in decoded.failures:
            work.verdicts.reject(chosen[rows], code, reason)
        for rows in decoded.trailing:
            work.trailing[chosen[rows]] = True
        for rows in decoded.invalid_utf8:
            work.invalid_utf8[chosen[rows]] = True
        for rows, view in decoded.views:
            messages = chosen[rows]
            self._identify(work, messages, view)
            exploded = self._explode(work, messages, view)
            if len(exploded.source):
                work.parts.append((exploded.source, self._build(work, exploded)))

    def _identify(self, work: _Work, messages: Ints, view: View) -> None:
        if not self._plan.key:
            positions = work.batch.position[messages]
            work.ids[messages] = event_ids.place_ids(self._context.recording.epoch, positions)
            return
        values = []
        for part in self._plan.key:
            if isinstance(part, str):
                values.append(self._level(part, work.batch, messages).dictionary_decode())
                continue
            read, name = self._read(part, view), part.column.name
            work.verdicts.judge(read, messages, f"the key field {name}")
            absent = messages[is_null(read.values)]
            work.verdicts.reject(
                absent, "decode.missing_field", f"the key field {name} has no value"
            )
            values.append(read.values)
        work.ids[messages] = event_ids.key_ids(values)
        work.identified[messages] = work.verdicts.sound[messages]

    def _explode(self, work: _Work, messages: Ints, view: View) -> _Rows:
        if self._options.explode is None:
            return _Rows(view, view, None, messages)
        try:
            counts, elements, faults = view.explode(self._options.explode.path.tokens)
        except NoSuchPathError as error:
            self._context.warn(f"{self._options.id}: explode gives no rows, because {error}")
            return _Rows(view, view, None, messages[:0])
        work.verdicts.judge(Read(None, faults), messages, "the array to explode")
        owner = owners_of(counts)
        return _Rows(view, elements, owner, messages[owner])

    def _build(self, work: _Work, rows: _Rows) -> pa.RecordBatch:
        batch, source, count = work.batch, rows.source, len(rows.source)
        columns = {c.name: self._level(c.name, batch, source) for c in self._plan.identity.columns}
        ids, stamps = work.ids[source], rows.element.header_stamps()
        if rows.owner is not None:
            index = ranks_of(np.bincount(rows.owner))
            ids = event_ids.derived_ids(ids, index)
            stamps = np.where(stamps == 0, rows.message.header_stamps()[rows.owner], stamps)
            if self._plan.index:
                columns[self._plan.index.name] = pa.array(index.astype(np.int32))

        invalid_utf8 = work.invalid_utf8[source]
        for reader in self._plan.fields:
            read = self._read_field(reader, rows, work.verdicts)
            columns[reader.column.name] = read.values
            if read.faults is not None:
                invalid_utf8 |= read.faults == Fault.INVALID_UTF8

        log_time, sent, sequence = (
            a[source] for a in (batch.log_time, batch.publish_time, batch.sequence)
        )
        event_time, timeless = self._event_time(rows, log_time, sent, work.verdicts)
        constant = np.zeros(count, np.int32)
        columns |= good_quality(count) | {
            "_log_time": timestamps(log_time),
            "_publish_time": timestamps(sent, sent == 0),
            "_header_time": timestamps(stamps, stamps == 0),
            "_event_time": timestamps(event_time, timeless),
            "_time_domain": labels([self._options.time.domain], constant),
            "_topic": _by_topic(batch, source, lambda topic: topic),
            "_sequence": nullable(sequence, sequence == 0),
            "_recording": labels([self._context.recording.name], constant),
            "_position": pa.array(batch.position[source]),
            "_event_id": event_ids.fixed_binary(ids),
        }
        result, rule = pa.RecordBatch.from_pydict(columns), self._options.time
        findings = [
            (work.trailing[source], Flag.DECODE_ERROR, "trailing_bytes"),
            (invalid_utf8, Flag.DECODE_ERROR, "invalid_utf8"),
            (timeless, Flag.MISSING_TIME, "missing_time"),
        ]
        if rule.max_skew is not None and rule.domain == "utc":
            skewed = (event_time > log_time + rule.max_skew) | (
                event_time < log_time - rule.max_skew
            )
            findings.append((skewed & ~timeless, Flag.CLOCK_SKEW, "clock_skew"))
        for hit, flag, reason in findings:
            result = mark(result, hit, Status.uncertain, flag, reason)
        # The row itself is sound, so a gap before it leaves its status alone.
        return mark(result, batch.after_gap[source], Status.good, Flag.SEQUENCE_GAP, "")

    def _level(self, name: str, batch: MessageBatch, messages: Ints) -> pa.Array:
        identity, recording, node = (
            self._plan.identity,
            self._context.recording,
            self._context.node_id,
        )
        return _by_topic(batch, messages, lambda t: identity.value(name, t, recording.name, node))

    def _read_field(self, reader: FieldReader, rows: _Rows, verdicts: Verdicts) -> Read:
        if rows.owner is not None and (reader.pointer.from_message or reader in self._plan.key):
            read = self._read(reader, rows.message).take(rows.owner)
        else:
            read = self._read(reader, rows.element)
        name = reader.column.name
        verdicts.judge(read, rows.source, f"the field {name} ({reader.column.type})")
        if reader.options.required:
            absent = rows.source[is_null(read.values)]
            verdicts.reject(
                absent, "decode.missing_field", f"the required field {name} has no value"
            )
        return read

    def _read(self, reader: FieldReader, view: View) -> Read:
        try:
            return reader.read(view)
        except NoSuchPathError as error:
            self._context.warn(f"{self._options.id}: {reader.column.name} is null, because {error}")
            return reader.nulls(len(view))

    def _event_time(
        self, rows: _Rows, log_time: Ints, sent: Ints, verdicts: Verdicts
    ) -> tuple[Ints, Mask]:
        """Each row's event time, and which rows have none."""
        rule = self._options.time
        if rule.field is None:
            if rule.attr == "mcap.publish_time":
                return sent, sent == 0
            return log_time, np.zeros(len(log_time), bool)
        read, is_stamp = self._read_time(rule.field, rows)
        verdicts.judge(read, rows.source, f"the time at {rule.field}")
        times, missing = to_numpy(read.values), is_null(read.values)
        return times, missing | (times == 0) if is_stamp and rule.domain == "utc" else missing

    def _read_time(self, pointer: Pointer, rows: _Rows) -> tuple[Read, bool]:
        view = rows.message if pointer.from_message else rows.element
        try:
            read = view.read(pointer.tokens, FieldType("ts"), self._plan.clock)
        except NoSuchPathError as error:
            self._context.warn(f"{self._options.id}: rows have no event time, because {error}")
            read = Read(pa.nulls(len(view), FieldType("ts").arrow))
        if pointer.from_message and rows.owner is not None:
            read = read.take(rows.owner)
        return read, view.is_stamp(pointer.tokens)


def _by_topic(batch: MessageBatch, messages: Ints, value: Callable[[str], str]) -> pa.Array:
    """A string column that depends on the topic alone."""
    channel, codes = batch.channel[messages], np.zeros(len(batch.channels), np.int32)
    choices: dict[str, int] = {}
    for index in np.flatnonzero(np.bincount(channel)).tolist():
        codes[index] = choices.setdefault(value(batch.channels[index].topic), len(choices))
    return labels(list(choices), codes[channel])


def _merge(parts: list[tuple[Ints, pa.RecordBatch]], accepted: Mask) -> pa.RecordBatch | None:
    """The rows of the accepted messages, in arrival order."""
    if not parts:
        return None
    rows = concat_rows([rows for _, rows in parts])
    source = np.concatenate([source for source, _ in parts])
    if len(parts) > 1:
        order = np.argsort(source, kind="stable")
        rows, source = rows.take(order), source[order]
    return keep_rows(rows, accepted[source])
