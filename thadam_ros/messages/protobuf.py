"""Protobuf messages, which ptars decodes to Arrow a batch at a time.

ptars is given a plain copy of each type, with the same field numbers and nothing that it would
read in a way of its own. So a map is a list of entries, an enum is a number, a Timestamp is two
numbers and text is bytes. Where a type comes again inside itself, it is kept as its bytes.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from thadam_ros.messages.arrow_view import ArrowView
from thadam_ros.messages.schemas import MAX_DEFINITION_BYTES
from thadam_ros.messages.types import (
    BYTES,
    DURATION,
    MAX_MEMBERS,
    MAX_NESTING,
    SEQUENCE,
    TIME,
    Constant,
    DefinitionError,
    Member,
    MessageType,
)
from thadam_ros.messages.view import HEADER_STAMP, Decoded
from thadam_ros.model.arrays import (
    Ints,
    concat_rows,
    gather_ranges,
    is_null,
    list_lengths,
    make_list,
)
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.errors import ThadamError, UnreadableError
from thadam_ros.system.process import import_extra

STAMPS = (("timestamp",), HEADER_STAMP)
"""Where a message has its header's stamp. The first is Foxglove's."""

# The numbers of FieldDescriptorProto's types and labels.
_PRIMITIVES = {
    1: "float64", 2: "float32", 3: "int64", 4: "uint64", 5: "int32", 6: "uint64", 7: "uint32",
    8: "bool", 9: "string", 12: BYTES, 13: "uint32", 14: "int32", 15: "int32", 16: "int64",
    17: "int32", 18: "int64",
}  # fmt: skip
_INT32, _STRING, _GROUP, _MESSAGE, _BYTES, _ENUM = 5, 9, 10, 11, 12, 14
_OPTIONAL, _REPEATED = 1, 3
_TIMES = {"google.protobuf.Timestamp": TIME, "google.protobuf.Duration": DURATION}
_WELL_KNOWN = ("any", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers")
_MAX_FILES = 2048
_MAX_IMPORT_DEPTH = 64
MAX_FIELD_NUMBERS = 2**22
"""ptars makes each message a table that is as long as its greatest field number."""

_Finish = Callable[[pa.Array], pa.Array]
"""Turns what ptars gives for a field into what a view reads."""


class Protobuf:
    """One type of a schema, or `only` some of its fields. Making one raises UnreadableError."""

    def __init__(self, name: str, schema: bytes, only: Collection[str] = ()) -> None:
        try:
            ptars = import_extra("ptars", "ptars", "reading protobuf")
        except ThadamError as error:
            raise UnreadableError(str(error)) from error
        from google.protobuf import descriptor_pool, message_factory

        copy = _PlainCopy(name)
        self.message, self._finish = copy.message(_descriptor(name, schema), (), only)
        file = descriptor_pool.DescriptorPool().AddSerializedFile(copy.file.SerializeToString())
        root = file.message_types_by_name[copy.file.message_type[0].name]
        self._handler = ptars.HandlerPool([file]).get_for_message(root)
        self._class: Any = None if only else message_factory.GetMessageClass(root)

    def decode(self, batch: MessageBatch) -> Decoded:
        """Decode every payload. Those that fail leave the batch with their reason."""
        result = Decoded()
        parts: list[pa.RecordBatch] = []
        failed: dict[str, list[int]] = {}
        self._halve(gather_ranges(batch.data, batch.start, batch.size), 0, parts, failed)
        is_kept = np.ones(len(batch), bool)
        for why, rows in failed.items():
            is_kept[rows] = False
            result.fail(np.array(rows), "decode.invalid_payload", f"the payload is damaged ({why})")
        kept: Ints = np.flatnonzero(is_kept)
        if len(kept):
            values = concat_rows(parts).to_struct_array()
            if not self.message.members:
                values = pa.nulls(len(kept), pa.struct([]))
            view = ArrowView(Member("", self.message), (self._finish or _same)(values), STAMPS)
            result.views.append((kept, view))
            result.trailing.append(self._with_unknown_fields(batch, kept))
        return result

    def _with_unknown_fields(self, batch: MessageBatch, rows: Ints) -> Ints:
        """ptars passes over a field that the schema lacks, or has as another type, in silence.

        Google's library does not. It reads a few messages, and all if one has such a field.
        """

        def has_any(row: int) -> bool:
            from google.protobuf.message import DecodeError

            try:
                message = self._class.FromString(batch.payload(row))
            except DecodeError:
                return True
            size = message.ByteSize()
            message.DiscardUnknownFields()
            return bool(message.ByteSize() != size)

        few = {int(rows[place]) for place in (0, -1, batch.size[rows].argmax())}
        if self._class is None or not any(map(has_any, few)):
            return rows[:0]
        return rows[list(map(has_any, rows.tolist()))]

    def _halve(
        self,
        payloads: pa.Array,
        first: int,
        parts: list[pa.RecordBatch],
        failed: dict[str, list[int]],
    ) -> None:
        """One bad payload fails all that are decoded with it."""
        try:
            parts.append(self._handler.array_to_record_batch(payloads))
            return
        except ValueError as error:
            why = str(error).rpartition(": ")[2]
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported.
                raise
            why = "a length is out of range"
        if len(payloads) == 1:
            failed.setdefault(why, []).append(first)
            return
        half = len(payloads) // 2
        self._halve(payloads[:half], first, parts, failed)
        self._halve(payloads[half:], first + half, parts, failed)


@lru_cache(1024)
def protobuf_of(name: str, schema: bytes, only: tuple[str, ...] = ()) -> Protobuf:
    """A file may repeat one schema on hundreds of channels."""
    return Protobuf(name, schema, only)


def _descriptor(name: str, schema: bytes) -> Any:
    """A type in a FileDescriptorSet, whose files may be in any order and lack Google's own."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message

    if len(schema) > MAX_DEFINITION_BYTES:
        raise DefinitionError(f"the definition of {name} is larger than 4 MiB")
    try:
        waiting = list(descriptor_pb2.FileDescriptorSet.FromString(schema).file)
    except (message.DecodeError, UnicodeDecodeError):
        raise DefinitionError(f"the schema of {name} is no FileDescriptorSet") from None
    if len(waiting) > _MAX_FILES:
        raise DefinitionError(f"the schema of {name} has more than {_MAX_FILES:,} files")
    pool = descriptor_pool.DescriptorPool()
    imported = {own for file in waiting for own in file.dependency} - {f.name for f in waiting}
    for stem in (*_WELL_KNOWN, "descriptor"):
        if f"google/protobuf/{stem}.proto" in imported:
            known = importlib.import_module(f"google.protobuf.{stem}_pb2")
            pool.AddSerializedFile(known.DESCRIPTOR.serialized_pb)
    why = "it is not there"
    for _ in range(_MAX_IMPORT_DEPTH):
        later: list[Any] = []
        for file in waiting:
            try:
                pool.AddSerializedFile(file.SerializeToString())
            except (TypeError, ValueError) as error:
                why = why if later else str(error)
                later.append(file)
        if len(later) in (0, len(waiting)):
            break
        waiting = later
    with suppress(KeyError, ValueError):
        return pool.FindMessageTypeByName(name.removeprefix("."))
    raise DefinitionError(f"{name or 'a type'} cannot be read from its schema: {why}")


class _PlainCopy:
    """Builds a type's tree, and in `file` the messages that ptars is to decode for it."""

    def __init__(self, name: str) -> None:
        from google.protobuf import descriptor_pb2

        self.file = descriptor_pb2.FileDescriptorProto(name="plain.proto", syntax="proto3")
        self._name = name
        self._members = 0
        self._numbers = 0

    def message(
        self, descriptor: Any, above: tuple[str, ...], only: Collection[str] = ()
    ) -> tuple[MessageType, _Finish | None]:
        """Add one message, and then those inside it."""
        fields = [own for own in descriptor.fields if not only or own.name in only]
        self._members += len(fields)
        self._numbers += max((own.number for own in fields), default=0)
        if len(above) >= MAX_NESTING:
            raise DefinitionError(f"{self._name} nests deeper than {MAX_NESTING} levels")
        if self._members > MAX_MEMBERS:
            raise DefinitionError(f"{self._name} has more than {MAX_MEMBERS:,} fields in all")
        if self._numbers > MAX_FIELD_NUMBERS:
            raise DefinitionError(f"{self._name} has field numbers past {MAX_FIELD_NUMBERS:,}")
        plain = self.file.message_type.add(name=f"M{len(self.file.message_type)}")
        above = (*above, descriptor.full_name)
        # ptars gives the fields in the order of their numbers.
        numbered = sorted(fields, key=lambda own: own.number)
        made = {own.name: self._field(own, plain, above) for own in numbered}
        members = tuple(made[own.name][0] for own in fields)
        steps = [(f"f{own.number}", made[own.name][1]) for own in fields]
        is_as_given = fields == numbered and not any(finish for _, finish in steps)
        kind = MessageType(_TIMES.get(descriptor.full_name, descriptor.full_name), members)
        if kind.name in (TIME, DURATION) and [own.type for own in members] != ["int64", "int32"]:
            raise DefinitionError(f"the schema has a {descriptor.full_name} that is not Google's")
        return kind, None if is_as_given else partial(_finish_fields, steps)

    def _field(
        self, field: Any, owner: Any, above: tuple[str, ...]
    ) -> tuple[Member, _Finish | None]:
        if field.type == _GROUP:
            raise DefinitionError(f"{field.full_name} is a group, and those are not read")
        wire = {_STRING: _BYTES, _ENUM: _INT32}.get(field.type, field.type)
        label = _REPEATED if field.is_repeated else _OPTIONAL
        plain = owner.field.add(name=f"f{field.number}", number=field.number, label=label)
        if field.has_presence:
            plain.oneof_index = len(owner.oneof_decl)
            owner.oneof_decl.add(name=f"o{field.number}")
        kind: MessageType | str
        finish: _Finish | None = None
        if field.type != _MESSAGE:
            kind = _PRIMITIVES[field.type]
            if field.has_default_value and not field.containing_oneof:
                finish = partial(_with_default, field.default_value)
        elif field.message_type.full_name in above:
            kind = BYTES
            wire = _BYTES
        elif not field.message_type.fields:
            kind = "bool"
            wire = _BYTES
            finish = _is_there
        else:
            plain.type_name = f".M{len(self.file.message_type)}"
            kind, finish = self.message(field.message_type, above)
        plain.type = wire
        enum = field.enum_type and _labels(field.enum_type)
        if not field.is_repeated:
            return Member(field.name, kind, enum=enum), finish
        return Member(field.name, kind, SEQUENCE, enum), finish and partial(_finish_each, finish)


@lru_cache(256)
def _labels(enum: Any) -> MessageType:
    constants = (Constant(own.name, "int32", own.number) for own in enum.values)
    return MessageType(enum.full_name, (), tuple(constants))


def _same(values: pa.Array) -> pa.Array:
    return values


def _is_there(values: pa.Array) -> pa.Array:
    """All that a message with no fields can say."""
    return values.is_valid()


def _with_default(default: Any, values: pa.Array) -> pa.Array:
    return values.fill_null(default.encode() if isinstance(default, str) else default)


def _finish_each(finish: _Finish, lists: pa.Array) -> pa.Array:
    return make_list(list_lengths(lists), finish(lists.flatten()))


def _finish_fields(steps: Sequence[tuple[str, _Finish | None]], values: pa.Array) -> pa.Array:
    fields = [(finish or _same)(values.field(name)) for name, finish in steps]
    names = [name for name, _ in steps]
    return pa.StructArray.from_arrays(fields, names, mask=pa.array(is_null(values)))
