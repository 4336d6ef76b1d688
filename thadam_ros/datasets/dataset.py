"""A dataset's fixed stages: decode, event ID and dedup, explode, fields and units, time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from thadam_ros.datasets import event_ids
from thadam_ros.datasets.event_ids import Deduplicator
from thadam_ros.datasets.fields import FieldReader, RawTimes, Rejections, judge
from thadam_ros.datasets.plan import DatasetPlan
from thadam_ros.messages.codecs import TYPED, Decoder, decoder_for, message_type
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.view import (
    HEADER_STAMP,
    Decoded,
    Fault,
    NoSuchPathError,
    Pointer,
    ReadResult,
    View,
)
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
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import Rejects, TableCounts
from thadam_ros.model.errors import NOT_THE_INPUTS_FAULT, UnreadableError
from thadam_ros.model.facts import NO_FACTS, RecordingFacts
from thadam_ros.model.quality import Flag, Status, add_finding, good_quality
from thadam_ros.model.topics import is_static_tf

REASONS = {
    "missing_time": "have the publisher set its stamps, or use time: { attr: mcap.log_time }",
    "clock_skew": "synchronise the clocks, or raise or remove max_skew",
    "malformed_stamp": "have the publisher keep nanosec below one second",
    "invalid_utf8": "declare the field as bytes to keep it exactly",
    "time_out_of_range": "declare its seconds as a field, which holds any year",
    "trailing_bytes": "the definition may not be the one recorded; see thadam definitions",
}
"""Each quality reason that a dataset gives, with the remedy for a table that is full of it."""


@dataclass(frozen=True)
class DatasetContext:
    """What a dataset needs to know beyond its own settings. `warn` may be told a thing twice."""

    recording: RecordingId
    node_id: str
    definitions: Definitions
    warn: Callable[[str], None]
    facts: RecordingFacts = NO_FACTS
    warns_of_flags: bool = True
    left_out: Callable[[str, MessageBatch], Collection[str]] = lambda *_: ()
    """The columns of a dataset that nobody reads in some messages' rows, and that get no values."""


class _BatchState:
    """What is known of each message of the batch in hand."""

    def __init__(self, batch: MessageBatch, left_out: Collection[str]) -> None:
        self.batch = batch
        self.left_out = left_out
        self.rejections = Rejections(len(batch))
        self.ids: Array = np.zeros(len(batch), event_ids.ID)
        self.identified = np.zeros(len(batch), bool)
        self.trailing = np.zeros(len(batch), bool)
        self.invalid_utf8 = np.zeros(len(batch), bool)
        self.skipped = 0
        self.parts: list[tuple[Ints, pa.RecordBatch]] = []


@dataclass(frozen=True)
class _RowSources:
    """The rows that one view's messages give. `owner` maps them to it, if it is exploded."""

    message: View
    element: View
    owner: Ints | None
    source: Ints
    """Each row's message in the batch."""


class Dataset:
    """Turns the messages that one dataset matches in one recording into typed rows."""

    def __init__(self, plan: DatasetPlan, context: DatasetContext) -> None:
        self.dedup = Deduplicator(plan.options.dedup) if plan.options.dedup else None
        self.unreadable: dict[str, str] = {}
        """Topics whose messages were skipped, and why."""
        self.constants = Constants()
        """Those of the types that it has met."""
        self._topics_accepted: set[str] = set()
        self._first_rejects: dict[str, str] = {}
        self._plan = plan
        self._options = plan.options
        self._context = context
        self._decoders: dict[tuple[str, str, bytes, bool], Decoder | str] = {}

    def process(
        self, batch: MessageBatch, counts: TableCounts
    ) -> tuple[pa.RecordBatch | None, list[Rejects]]:
        """Turn matched messages into rows, in order."""
        count = len(batch)
        state = _BatchState(batch, self._context.left_out(self._options.id, batch))
        for decoder, chosen in self._by_decoder(state):
            self._extract_all_that_can_be(state, chosen, decoder)

        valid = state.rejections.valid
        repeats = np.zeros(count, bool)
        if self.dedup:
            known = state.identified
            repeats[known] = self.dedup.duplicates(
                state.ids[known], batch.log_time[known], valid[known]
            )
        accepted = valid & ~repeats
        counts.matched += count
        counts.skipped += state.skipped
        counts.duplicate += int(repeats.sum())
        counts.rejected += int((~valid & ~repeats).sum())
        counts.accepted += int(accepted.sum()) - state.skipped
        rows = _merge(state.parts, accepted)
        if rows is not None:
            counts.rows += len(rows)
        rejects = state.rejections.rejects(batch, excused=repeats)
        self._note_topics(batch.keep(accepted), rejects)
        return rows, rejects

    def _note_topics(self, accepted: MessageBatch, rejects: list[Rejects]) -> None:
        self._topics_accepted.update(accepted.channels[i].topic for i in accepted.counts())
        for part in rejects:
            for topic in set(part.topic):
                self._first_rejects.setdefault(topic, f"{part.reason} [{part.code}]")

    def wholly_rejected(self) -> dict[str, str]:
        """The topics that have had every message rejected so far, with the first reason."""
        rejected = self._first_rejects.items()
        return {topic: why for topic, why in rejected if topic not in self._topics_accepted}

    def _by_decoder(self, state: _BatchState) -> list[tuple[Decoder, Ints]]:
        """Each decoder that the batch needs, and its messages. Those with none are skipped."""
        batch = state.batch
        groups: dict[Decoder, list[int]] = {}
        for index, count in batch.counts().items():
            decoder = self._decoder(batch.channels[index])
            if isinstance(decoder, str):
                self.unreadable[batch.channels[index].topic] = decoder
                state.skipped += count
            else:
                groups.setdefault(decoder, []).append(index)
        if len(groups) == 1 and not state.skipped:
            return [(decoder, np.arange(len(batch))) for decoder in groups]
        return [
            (decoder, np.flatnonzero(np.isin(batch.channel, channels)))
            for decoder, channels in groups.items()
        ]

    def _decoder(self, channel: Channel) -> Decoder | str:
        """A channel's decoder, or the reason why it has none."""
        key = (channel.encoding, channel.type_name, channel.schema, channel.is_mismatched)
        if key not in self._decoders:
            try:
                self._decoders[key] = decoder_for(
                    channel, self._options.decode, self._context.definitions
                )
                is_typed = self._options.decode == TYPED and not channel.is_mismatched
                if is_typed and (message := message_type(channel, self._context.definitions)):
                    self.constants.add(self._plan.constants_in(message))
            except UnreadableError as error:
                self._decoders[key] = str(error)
        return self._decoders[key]

    def _extract_all_that_can_be(self, state: _BatchState, chosen: Ints, decoder: Decoder) -> None:
        """If the messages make reading raise, halve them until those that do stand alone."""
        batch = state.batch
        parts_before = len(state.parts)
        try:
            messages = batch if len(chosen) == len(batch) else batch.take(chosen)
            self._extract(state, chosen, decoder(messages))
            return
        except NOT_THE_INPUTS_FAULT:
            raise
        except Exception as error:
            del state.parts[parts_before:]
            reason = f"reading the message raised {type(error).__name__}"
        if len(chosen) == 1:
            state.rejections.reject(chosen, "decode.failed", reason)
            return
        for half in np.array_split(chosen, 2):
            self._extract_all_that_can_be(state, half, decoder)

    def _extract(self, state: _BatchState, chosen: Ints, decoded: Decoded) -> None:
        """Add to `state` the rows and the failures of the `chosen` messages."""
        for rows, code, reason in decoded.failures:
            state.rejections.reject(chosen[rows], code, reason)
        for rows in decoded.trailing:
            state.trailing[chosen[rows]] = True
        for rows in decoded.invalid_utf8:
            state.invalid_utf8[chosen[rows]] = True
        for rows, view in decoded.views:
            messages = chosen[rows]
            self._identify(state, messages, view)
            exploded = self._explode(state, messages, view)
            if len(exploded.source):
                state.parts.append((exploded.source, self._build(state, exploded)))

    def _identify(self, state: _BatchState, messages: Ints, view: View) -> None:
        """Give each message its event ID, and reject those whose key cannot be read."""
        if "_event_id" in state.left_out:
            return
        if not self._plan.key:
            positions = state.batch.position[messages]
            state.ids[messages] = event_ids.place_ids(self._context.recording.epoch, positions)
            return
        values = []
        for part in self._plan.key:
            if isinstance(part, str):
                values.append(self._level(part, state.batch, messages).dictionary_decode())
                continue
            read = self._read(part, view)
            name = part.column.name
            state.rejections.reject_faults(read, messages, f"the key field {name}")
            absent = messages[is_null(read.values)]
            state.rejections.reject(
                absent, "decode.missing_field", f"the key field {name} has no value"
            )
            values.append(read.values)
        state.ids[messages] = event_ids.key_ids(values)
        state.identified[messages] = state.rejections.valid[messages]

    def _explode(self, state: _BatchState, messages: Ints, view: View) -> _RowSources:
        if self._options.explode is None:
            return _RowSources(view, view, None, messages)
        try:
            counts, elements, faults = view.explode(self._options.explode.path.tokens)
        except NoSuchPathError as error:
            self._context.warn(f"{self._options.id}: explode gives no rows, because {error}")
            return _RowSources(view, view, None, messages[:0])
        state.rejections.reject_faults(ReadResult(None, faults), messages, "the array to explode")
        owner = owners_of(counts)
        return _RowSources(view, elements, owner, messages[owner])

    def _build(self, state: _BatchState, rows: _RowSources) -> pa.RecordBatch:
        """Every column of these rows, with their quality findings."""
        batch = state.batch
        source = rows.source
        columns = {
            column.name: self._level(column.name, batch, source)
            for column in self._plan.identity.columns
        }
        ids = state.ids[source]
        if rows.owner is not None:
            index = ranks_of(np.bincount(rows.owner))
            if "_event_id" not in state.left_out:
                ids = event_ids.derived_ids(ids, index)
            if self._plan.index:
                columns[self._plan.index.name] = pa.array(index.astype(np.int32))
        stamps = _header_stamps(rows)

        invalid_utf8 = state.invalid_utf8[source]
        far_time = np.zeros(len(source), bool)
        for reader in self._plan.fields:
            if reader.column.name in state.left_out:
                read = reader.nulls(len(source))
            else:
                read = self._read_field(reader, rows, state.rejections)
            columns[reader.column.name] = read.values
            if read.faults is not None:
                invalid_utf8 |= read.faults == Fault.INVALID_UTF8
                far_time |= read.faults == Fault.FAR_TIME

        log_time = batch.log_time[source]
        publish_time = batch.publish_time[source]
        static = _is_static(batch)[source]
        raw_times = self._raw_times(rows, log_time, publish_time, state.rejections)
        times = judge(self._options.time, raw_times, log_time, static)
        columns |= good_quality(len(source))
        columns |= {
            "_log_time": timestamps(log_time),
            "_publish_time": timestamps(publish_time, publish_time == 0),
            "_header_time": timestamps(stamps, stamps == 0),
            "_event_time": timestamps(times.values, times.missing),
            "_time_domain": times.domains,
        }
        columns |= self._origin_columns(batch, source, ids)

        findings = [
            (state.trailing[source], Flag.DECODE_ERROR, "trailing_bytes"),
            (invalid_utf8, Flag.DECODE_ERROR, "invalid_utf8"),
            (far_time, Flag.DECODE_ERROR, "time_out_of_range"),
            (times.missing, Flag.MISSING_TIME, "missing_time"),
            (self._malformed_stamps(rows, stamps) & ~static, Flag.INVALID, "malformed_stamp"),
            (times.skewed, Flag.CLOCK_SKEW, "clock_skew"),
        ]
        result = pa.RecordBatch.from_pydict(columns)
        for hit, flag, reason in findings:
            result = add_finding(result, hit, Status.uncertain, flag, reason)
        # The row itself is valid, so a gap before it leaves its status alone.
        return add_finding(result, batch.after_gap[source], Status.good, Flag.SEQUENCE_GAP, "")

    def _origin_columns(self, batch: MessageBatch, source: Ints, ids: Array) -> dict[str, pa.Array]:
        """The envelope columns that say which topic and message each row comes from."""
        sequence = batch.sequence[source]
        constant = np.zeros(len(source), np.int32)
        return {
            "_topic": _by_topic(batch, source, lambda topic: topic),
            "_sequence": nullable(sequence, sequence == 0),
            "_recording": labels([self._context.recording.name], constant),
            "_position": pa.array(batch.position[source]),
            "_event_id": event_ids.fixed_binary(ids),
        }

    def _level(self, name: str, batch: MessageBatch, messages: Ints) -> pa.Array:
        """The column of the identity level `name`."""
        recording = self._context.recording.name
        node_id = self._context.node_id

        def value(topic: str) -> str:
            return self._plan.identity.value(name, topic, recording, node_id)

        return _by_topic(batch, messages, value)

    def _read_field(
        self, reader: FieldReader, rows: _RowSources, rejections: Rejections
    ) -> ReadResult:
        """A field's column. A value that does not fit, or a required null, rejects its message."""
        if rows.owner is not None and (reader.pointer.from_message or reader in self._plan.key):
            read = self._read(reader, rows.message).take(rows.owner)
        else:
            read = self._read(reader, rows.element)
        name = reader.column.name
        rejections.reject_faults(read, rows.source, f"the field {name} ({reader.column.type})")
        if read.faults is not None and Fault.ROUNDED in read.faults:
            self._context.warn(
                f"{self._options.id}: {name} has integers that f64 rounds; "
                "to keep every digit, give it the type i64 and a new id"
            )
        if reader.options.required:
            absent = rows.source[is_null(read.values)]
            rejections.reject(
                absent, "decode.missing_field", f"the required field {name} has no value"
            )
        return read

    def _read(self, reader: FieldReader, view: View) -> ReadResult:
        try:
            return reader.read(view)
        except NoSuchPathError as error:
            if (name := reader.column.name) != "header.seq":  # Only ROS 1 has that.
                self._context.warn(f"{self._options.id}: {name} is null, because {error}")
            return reader.nulls(len(view))

    def _raw_times(
        self, rows: _RowSources, log_time: Ints, publish_time: Ints, rejections: Rejections
    ) -> RawTimes:
        rule = self._options.time
        if rule.field is None:
            if rule.attr == "mcap.publish_time":
                return RawTimes(publish_time, publish_time == 0)
            return RawTimes(log_time, np.zeros(len(log_time), bool))
        read, is_stamp = self._read_time(rule.field, rows)
        rejections.reject_faults(read, rows.source, f"the time at {rule.field}")
        return RawTimes(to_numpy(read.values), is_null(read.values), is_stamp)

    def _malformed_stamps(self, rows: _RowSources, header_stamps: Ints) -> Mask:
        """The rows whose header stamp, or the stamp of their event time, is malformed."""
        pointers = {self._options.time.field}
        if header_stamps.any():
            pointers.add(Pointer(HEADER_STAMP))
        malformed = np.zeros(len(rows.source), bool)
        for pointer in filter(None, pointers):
            if pointer.from_message and rows.owner is not None:
                malformed |= rows.message.malformed_stamps(pointer.tokens)[rows.owner]
            else:
                malformed |= rows.element.malformed_stamps(pointer.tokens)
        return malformed

    def _read_time(self, pointer: Pointer, rows: _RowSources) -> tuple[ReadResult, bool]:
        """Each row's time at a pointer, and whether that is a ROS stamp."""
        view = rows.message if pointer.from_message else rows.element
        try:
            read = view.read(pointer.tokens, FieldType("ts"), self._plan.clock)
        except NoSuchPathError as error:
            self._context.warn(f"{self._options.id}: rows have no event time, because {error}")
            read = ReadResult(pa.nulls(len(view), FieldType("ts").arrow))
        if pointer.from_message and rows.owner is not None:
            read = read.take(rows.owner)
        return read, view.is_stamp(pointer.tokens)


def _header_stamps(rows: _RowSources) -> Ints:
    """Each row's header stamp, or 0. An exploded element with none takes its message's."""
    stamps = rows.element.header_stamps()
    if rows.owner is None:
        return stamps
    return np.where(stamps == 0, rows.message.header_stamps()[rows.owner], stamps)


def _is_static(batch: MessageBatch) -> Mask:
    """Which messages are static transforms."""
    static = [i for i in batch.counts() if is_static_tf(batch.channels[i].topic)]
    return np.isin(batch.channel, static) if static else np.zeros(len(batch), bool)


def _by_topic(batch: MessageBatch, messages: Ints, value: Callable[[str], str]) -> pa.Array:
    """A string column that depends on the topic alone."""
    channel = batch.channel[messages]
    codes = np.zeros(len(batch.channels), np.int32)
    choices: dict[str, int] = {}
    for index in np.flatnonzero(np.bincount(channel)).tolist():
        text = value(batch.channels[index].topic)
        codes[index] = choices.setdefault(text, len(choices))
    return labels(list(choices), codes[channel])


def _merge(parts: list[tuple[Ints, pa.RecordBatch]], accepted: Mask) -> pa.RecordBatch | None:
    """The rows of the accepted messages, in arrival order."""
    if not parts:
        return None
    rows = concat_rows([rows for _, rows in parts])
    source = np.concatenate([source for source, _ in parts])
    if len(parts) > 1:
        order = np.argsort(source, kind="stable")
        rows = rows.take(order)
        source = source[order]
    return keep_rows(rows, accepted[source])
