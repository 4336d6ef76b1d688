"""The tables that `enrich` reads: CSV as spreadsheets save it, and YAML."""

from __future__ import annotations

import base64
import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from thadam_ros.model.columns import INTEGER_RANGES, FieldType
from thadam_ros.model.errors import suggest
from thadam_ros.model.times import TimeFormat
from thadam_ros.system.text import Map, Seq, YamlError, decode_text, read_yaml

MAX_TABLE_BYTES = 64 * 2**20
_HEADER_SEARCH_ROWS = 50
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_END = "\uffff"
"""Put after the last line: if a cell swallows it, that cell's quote was left open."""
_DECIMAL = re.compile(r"[+-]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SPECIAL_FLOATS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "+inf": math.inf}


@dataclass(frozen=True)
class LookupTable:
    """The wanted columns, as text that has not been typed yet. An empty cell is None."""

    lines: list[int]
    columns: dict[str, list[Any]]
    delimiter: str | None = None

    def values(self, name: str, kind: FieldType) -> list[Any]:
        """A column as `kind`. Raises ValueError with the line, the value and the remedy."""
        cells = self.columns[name]
        mark = self._decimal_mark(cells) if kind.is_number else "."
        values = []
        for line, cell in zip(self.lines, cells, strict=True):
            try:
                values.append(_typed(cell, kind, mark))
            except ValueError as error:
                raise ValueError(f"line {line}, column {name}: {error}") from None
        return values

    def _decimal_mark(self, cells: list[Any]) -> str | None:
        """The decimal mark, or None if the cells do not show whether 1,234 is a fraction."""
        if self.delimiter is None:
            return "."
        texts = [cell for cell in cells if cell and not _GROUPED.fullmatch(cell)]
        marks = {mark for mark in ".," if any(mark in text for text in texts)}
        if len(marks) == 1:
            return marks.pop()
        if marks:
            return "."
        has_commas = any("," in cell for cell in cells if cell)
        return None if has_commas or self.delimiter == ";" else "."


def read_table(raw: bytes, file_format: str, key: str, others: Sequence[str]) -> LookupTable:
    """The `key` column and the `others` of a file. Raises ValueError if it has no such table."""
    if len(raw) > MAX_TABLE_BYTES:
        raise ValueError("it is larger than 64 MiB; join a table of that size when querying")
    if raw.startswith(_WORKBOOK_SIGNATURES):
        raise ValueError("it is a spreadsheet workbook; save the sheet as CSV")
    names = list(dict.fromkeys([key, *others]))
    read = _read_csv if file_format == "csv" else _read_yaml
    return read(decode_text(raw), names)


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def _column_index(name: str, header: Sequence[str]) -> int:
    """Where `name` is in a header, whatever its letter case and spacing."""
    found = [i for i, cell in enumerate(header) if cell.strip() == name]
    if not found:
        found = [i for i, cell in enumerate(header) if _folded(cell) == _folded(name)]
    if len(found) > 1:
        raise ValueError(f"it has two columns called {name!r}; rename one")
    if not found:
        raise _no_such_column(name, header)
    return found[0]


def _no_such_column(name: str, header: Sequence[str]) -> ValueError:
    return ValueError(f"it has no column {name!r}; {suggest(name, filter(None, header))}")


def _read_csv(text: str, names: list[str]) -> LookupTable:
    try:
        delimiter, header_row = _find_header(text, names)
        reader = _reader(f"{text}\n{_END}", delimiter)
        header: list[str] = next(islice(reader, header_row, None), [])
        indexes = {name: _column_index(name, header) for name in names}
        lines, rows = _csv_rows(reader, header, delimiter)
    except csv.Error as error:
        raise ValueError(f"it is not CSV ({error}); check its quotes") from None
    columns = {name: [row[i] or None for row in rows] for name, i in indexes.items()}
    return LookupTable(lines, columns, delimiter)


def _csv_rows(reader: Any, header: list[str], delimiter: str) -> tuple[list[int], list[list[str]]]:
    """The line and the cells of each row below the header, but for blanks and its repeats."""
    titles = [cell.strip() for cell in header]
    width = max(i for i, title in enumerate(titles) if title) + 1
    lines: list[int] = []
    rows = []
    for record in reader:
        cells = [cell.strip() for cell in record]
        if cells == [_END]:
            break
        if cells and cells[-1].endswith(_END):
            last_line = max(lines, default=1)
            raise ValueError(f"a quote after line {last_line} is never closed; close it")
        if any(cells[width:]):
            raise ValueError(
                f"line {reader.line_num} has more cells than the header; "
                f"quote each value that holds a {delimiter!r}"
            )
        if any(cells) and cells != titles:
            lines.append(reader.line_num)
            rows.append(cells + [""] * (width - len(cells)))
    return lines, rows


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


class _Header(NamedTuple):
    """Where a CSV file's header is, and how to split it."""

    delimiter: str
    row: int


def _find_header(text: str, names: list[str]) -> _Header:
    """The delimiter and row that give the most wanted names. Titles above it are passed over."""
    wanted = set(map(_folded, names))
    scores: dict[_Header, tuple[int, int, int]] = {}
    for delimiter in ",;\t|":
        for row, cells in enumerate(islice(_reader(text, delimiter), _HEADER_SEARCH_ROWS)):
            found = len(wanted.intersection(map(_folded, cells)))
            # If no row has a wanted name, the widest is the likeliest header to quote in the error.
            width = 0 if found else len(cells)
            scores[_Header(delimiter, row)] = (found, width, -row)
    return max(scores, key=scores.__getitem__, default=_Header(",", 0))


def _read_yaml(text: str, names: list[str]) -> LookupTable:
    document = _parse_yaml(text)
    columns: dict[str, list[Any]] = {}
    if isinstance(document, Map):
        lines = [document.lines[key] for key in document]
        rows = list(document.values())
        key_name = names[0]
        columns[key_name] = list(document)
    elif isinstance(document, Seq):
        lines = [line for _, line in document.places]
        rows = document
    else:
        raise ValueError("it holds no rows; write a list of rows, or a map from key to row")
    for line, row in zip(lines, rows, strict=True):
        if not isinstance(row, dict):
            raise ValueError(f"line {line} is not a row; write one like {{ {names[-1]}: ... }}")
    header = list(dict.fromkeys(key for row in rows for key in row))
    for name in names:
        if name not in columns:
            columns[name] = _yaml_column(name, header, rows)
    return LookupTable(lines, columns)


def _parse_yaml(text: str) -> Any:
    """The document, with every scalar left as text or None."""
    try:
        document, repeated = read_yaml(text, _text_or_null)
    except YamlError as error:
        raise ValueError(f"line {error.line}: {error}") from None
    if repeated:
        raise ValueError(f"line {repeated[0].line}: {repeated[0].message}")
    return document


def _text_or_null(scalar: str) -> str | None:
    return None if scalar in ("", "~", "null") else scalar


def _yaml_column(name: str, header: list[str], rows: list[dict[str, Any]]) -> list[Any]:
    """Each row's cell for `name`, which rows may spell in different ways."""
    spellings = [key for key in header if _folded(key) == _folded(name)]
    if rows and not spellings:
        raise _no_such_column(name, header)
    cells = []
    for row in rows:
        keys = [key for key in spellings if key in row]
        cells.append(row[keys[_column_index(name, keys)]] if keys else None)
    return cells


def _typed(cell: Any, kind: FieldType, mark: str | None) -> Any:
    if cell is None:
        return None
    if kind.depth and isinstance(cell, str) and cell.startswith("["):
        cell, _ = read_yaml(cell, str)
    if kind.depth and isinstance(cell, list):
        return [_typed(element, kind.element, ".") for element in cell]
    if kind.depth or not isinstance(cell, str):
        raise ValueError(f"this is not a {kind}; write lists like [1, 2], and other values alone")
    if kind.is_number:
        return _number(cell, kind, mark)
    if kind.base == "bytes":
        return base64.b64decode(cell, validate=True)
    if kind.base == "str":
        return cell
    if kind.base == "bool":
        truth = _BOOLEANS.get(cell.lower())
        if truth is None:
            raise ValueError(f"{cell!r} is not a {kind}; write true or false")
        return truth
    time = None if _DECIMAL.fullmatch(cell) else TimeFormat().parse(cell)
    if time is None:
        raise ValueError(f"{cell!r} is not a {kind}; write a time like 2026-01-31T12:00:00Z")
    return time


def _number(cell: str, kind: FieldType, mark: str | None) -> float:
    if kind.is_float:
        special = _SPECIAL_FLOATS.get(cell.lower().replace(".", ""))
        if special is not None:
            return special
    if mark is None and _GROUPED.fullmatch(cell):
        raise ValueError(
            f"{cell!r} could be a fraction or thousands; "
            f"write it as {cell}0 or {cell[:-4]}{cell[-3:]}"
        )
    text = cell.replace("\u2212", "-")
    if mark == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"{cell!r} is not a number; write it plainly, with no unit or grouping")
    number = Decimal(text)
    if kind.is_float:
        largest = np.finfo(np.float32 if kind.base == "f32" else np.float64).max
        if abs(number) <= Decimal(float(largest)):
            return float(number)
    else:
        low, high = INTEGER_RANGES[kind.base]
        if low <= number <= high and number == int(number):
            return int(number)
    raise ValueError(f"{cell!r} does not fit {kind}; correct it, or declare a wider type")
