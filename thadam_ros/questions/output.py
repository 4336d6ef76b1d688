"""Writing an answer to the file that is asked for, as CSV, Parquet or JSON Lines, in batches."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from thadam_ros.bags.discovery import identify
from thadam_ros.generate.pipeline_file import GENERATED_FILE
from thadam_ros.model.arrays import map_scalars, scalars
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import UsageError, printable
from thadam_ros.model.options import AnyPath
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.folder import RESERVED
from thadam_ros.system import disk
from thadam_ros.system.disk import check_utf8, scratch_folder

KEY_METADATA = {b"role": b"key"}
"""That of each column of an answer whose values tell its series apart."""
_FORMULA = r"^[=+\-@\t\r]"
_PLAIN_NUMBER = r"^[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?$"
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_GROUP_BYTES = 16 * 2**20


class Rows(NamedTuple):
    """An answer, whose batches are made as they are asked for."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]

    def table(self) -> pa.Table:
        """All of it in memory."""
        return pa.Table.from_batches(self.batches, self.schema)


def value_fields(schema: pa.Schema) -> list[pa.Field]:
    """The columns of an export that hold its signals."""
    return [own for own in schema if b"signal" in (own.metadata or ())]


Writer = Callable[[Rows, BinaryIO], str | None]
"""One that does not write each row as it is says what it has written."""


def write_parquet(rows: Rows, stream: BinaryIO) -> None:
    """Small batches are gathered into larger row groups."""
    waiting = []
    size = 0
    with pq.ParquetWriter(stream, rows.schema, compression="zstd") as writer:
        for batch in rows.batches:
            waiting.append(batch)
            size += batch.nbytes
            if size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting = []
                size = 0
        if waiting:
            writer.write_table(pa.Table.from_batches(waiting))


def write_csv(rows: Rows, stream: BinaryIO, raw_text: bool = False, is_pipe: bool = False) -> None:
    """Unless `raw_text`, text that a spreadsheet would run as a formula gets a `'` before it.

    A pipe often ends in a terminal, so there control characters are escaped too.
    """

    def write_lines(columns: list[pa.Array]) -> None:
        cells = [_csv_cells(column, raw_text) for column in columns]
        if len(cells) == 1:  # Readers skip an empty line.
            cells = [pc.if_else(pc.equal(cells[0], ""), '""', cells[0])]
        lines = pc.binary_join_element_wise(*cells, ",").to_pylist()
        text = "".join(line + "\n" for line in lines)
        if is_pipe and not raw_text:
            text = _CONTROL.sub(lambda found: printable(found[0]), text)
        stream.write(text.encode())

    write_lines([pa.array([name]) for name in rows.schema.names])
    for batch in rows.batches:
        write_lines(batch.columns)


def _csv_cells(column: pa.Array, raw_text: bool) -> pa.Array:
    kind = column.type
    if holds_numbers(kind):
        return column.cast(pa.string()).fill_null("")
    text = as_text_column(column)
    if not (raw_text or pa.types.is_timestamp(kind)):
        is_number = pc.match_substring_regex(text, _PLAIN_NUMBER)
        is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), is_number)
        text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'^$|[",\r\n]'), quoted, text).fill_null("")


def as_text_column(column: pa.Array) -> pa.Array:
    """Times as RFC 3339, bytes as base64, and lists and structs as JSON."""
    kind = column.type
    if pa.types.is_timestamp(kind):
        utc = column.view(pa.timestamp(kind.unit)).cast(pa.string())
        return pc.binary_join_element_wise(pc.replace_substring(utc, " ", "T"), "Z", "")
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return column.cast(pa.string())
    values = _plain_values(column)
    texts = [v if v is None or isinstance(v, str) else _json(v) for v in values]
    return pa.array(texts, pa.string())


def write_json_lines(rows: Rows, stream: BinaryIO) -> None:
    """JSON has no NaN or infinity, so they are null."""
    for batch in rows.batches:
        for values in zip(*map(_plain_values, batch.columns), strict=True):
            stream.write(_json(dict(zip(batch.schema.names, values, strict=True))).encode() + b"\n")


def _plain_values(column: pa.Array) -> list[Any]:
    return list(map(_plain, _with_times_as_text(column).to_pylist()))


def _with_times_as_text(column: pa.Array) -> pa.Array:
    """Python's own times have no nanoseconds, so Arrow writes them, at any depth."""
    kind = column.type
    if pa.types.is_timestamp(kind):
        return as_text_column(column)
    if pa.types.is_struct(kind):
        members = [_with_times_as_text(member) for member in column.flatten()]
        return pa.StructArray.from_arrays(
            members, [own.name for own in kind], mask=column.is_null()
        )
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    elif pa.types.is_fixed_size_list(kind):
        column = column.cast(pa.list_(kind.value_type))
    if pa.types.is_list(column.type):
        return map_scalars(column, _with_times_as_text(scalars(column)))
    return column


def _plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if type(value) in (list, tuple) else str(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Delivery:
    """Where an answer goes: into the file `path`, or without one into a table in memory."""

    def __init__(self, path: AnyPath | None, raw_text: bool = False) -> None:
        self.path = None if path is None else Path(path)
        self.raw_text = raw_text
        self.is_incomplete = False
        """Whether some of the source could not be read, once the question is answered."""

    @classmethod
    def of(cls, output: AnyPath | Delivery | None, raw_text: bool = False) -> Delivery:
        """What a function's `output` stands for. A command gives one of its own."""
        return output if isinstance(output, Delivery) else cls(output, raw_text)

    def writer(self, **others: Writer) -> Writer | None:
        """That of the format that the extension names. `others` add to the usual three."""
        if self.path is None:
            return None
        check_output(self.path)
        csv = partial(write_csv, raw_text=self.raw_text)
        writers: dict[str, Writer] = {"csv": csv, "parquet": write_parquet}
        writers |= {"jsonl": write_json_lines, **others}
        writer = writers.get(self.path.suffix.lower().removeprefix("."), writers.get("default"))
        if writer is None:
            choices = ", ".join(f".{name}" for name in writers)
            raise UsageError(f"{self.path} names no format; end it in one of {choices}")
        return writer

    @property
    def returns_table(self) -> bool:
        """Whether a program gets the rows, and can look at their nulls for itself."""
        return self.path is None

    def is_text(self, writer: Writer | None) -> bool:
        """Whether the rows become text, given what `writer` returned."""
        return writer not in (None, write_parquet)

    def deliver(self, rows: Rows, writer: Writer | None) -> pa.Table | None:
        """Write the rows, or return them."""
        if not (self.path and writer):
            return rows.table()
        self.tell(save_rows(rows, self.path, writer))
        return None

    def tell(self, written: str) -> None:
        """Learn what has been written to `path`, in a few words."""


def save_rows(rows: Rows, path: Path, writer: Writer) -> str:
    """Write the rows beside `path` and rename them into place. Returns what was written."""
    sizes = []

    def counted() -> Iterator[pa.RecordBatch]:
        for batch in rows.batches:
            sizes.append(len(batch))
            yield batch

    with replacing_output(path) as draft, draft.open("wb") as stream:
        written = writer(Rows(rows.schema, counted()), stream)
    return written or f"{sum(sizes):,} rows, {len(rows.schema)} columns"


@contextmanager
def replacing_output(path: Path) -> Iterator[Path]:
    """`disk.replacing` for a user's path, which may be a link, a pipe or a terminal.

    The draft is in a scratch folder, so that the next command removes it if this one is killed.
    """
    real = path.resolve()
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path
        return
    with scratch_folder(real.parent) as scratch, disk.replacing(real, scratch / "draft") as draft:
        yield draft


def check_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse an output that is a bag or a part of any data folder, even through a link."""
    check_utf8(path)
    real = path.resolve()
    if not real.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist; create it")
    if real in (given.resolve() for given in inputs if given):
        raise UsageError(f"{path} is also an input, and is not written over; name another file")
    if real.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    is_bag = real.name == "metadata.yaml" or (real.is_file() and identify(real))
    if is_bag and real.exists():
        raise UsageError(
            f"{path} is a bag's file or a database, and is not written over; rename -o"
        )
    if real.parent.name.startswith(f"{PARTITION}=") or _is_kept_by_a_folder(real):
        raise UsageError(f"{path} is among a data folder's own files; write it elsewhere")


def check_folder_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder to write that is a file, has an input in it, or is a data folder's own."""
    check_utf8(path)
    real = path.resolve()
    if real.exists() and not real.is_dir():
        raise UsageError(f"{path} is a file; name a folder")
    if any(own.resolve().is_relative_to(real) for own in inputs):
        raise UsageError(f"{path} holds an input, and is not written over; name another folder")
    if _is_kept_by_a_folder(real):
        raise UsageError(f"{path} is among a data folder's own files; write it elsewhere")


@contextmanager
def replacing_folder(path: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that becomes `path`, synced and whole, if all goes well.

    Only with `overwrite` does it take the place of one that has something in it.
    """
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(real.parent) as scratch:
        (draft := scratch / "draft").mkdir()
        yield draft
        for own in (*draft.rglob("*"), draft):
            disk.sync(own)
        if overwrite and real.exists():
            disk.swap_in(draft, real)
        else:
            draft.rename(real)
        disk.sync(real.parent)


def check_new_folder(folder: Path) -> None:
    """Refuse a folder to fill that has something in it."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and is not written over; name a new folder")


def _is_kept_by_a_folder(path: Path) -> bool:
    for root in path.parents:
        if (root / CATALOG).exists():
            return path.relative_to(root).parts[0] in (*RESERVED, GENERATED_FILE)
    return False
