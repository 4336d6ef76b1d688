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
from typing import Any

import numpy as np

from thadam_ros.model.columns import INTEGER_RANGES, FieldType
from thadam_ros.model.errors import suggest
from thadam_ros.model.times import TimeFormat
from thadam_ros.text.decoding import decode_text
from thadam_ros.text.yaml_tree import Map, Seq, YamlError, read_yaml

MAX_TABLE_BYTES = 64 * 2**20
_HEADER_SEARCH_ROWS = 50
_END = "\uffff"
"""Put after the last line: if a cell swallows it, that cell's quote was left open."""
_DECIMAL = re.compile(r"[+-]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][+-]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SPECIAL = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "+inf": math.inf}


@dataclass(frozen=True)
class Table:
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
        """None if the numbers do not show whether 1,234 or 1.234 is a fraction."""
        if self.delimiter is None:
            return "."
        texts = [cell for cell in cells if cell and not _GROUPED.fullmatch(cell)]
        marks = {mark for mark in ".," if any(mark in text for text in texts)}
        if len(marks) == 1:
            return marks.pop()
        commas = any("," in cell for cell in cells if cell)
        return "." if marks or (self.delimiter != ";" and not commas) else None


def read_table(raw: bytes, format: str, key: str, others: Sequence[str]) -> Table:
    """Raises ValueError if the file is not a table with those columns."""
    if len(raw) > MAX_TABLE_BYTES:
        raise ValueError("it is larger than 64 MiB; join a table of that size when querying")
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a spreadsheet workbook; save the sheet as CSV")
    read = _read_csv if format == "csv" else _read_yaml
    return read(decode_text(raw), list(dict.fromkeys([key, *others])))


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("\ufeff")).casefold()


def _place(name: str, header: Sequence[str]) -> int:
    """Where `name` is in a header, whatever its letter case and spacing."""
    exact = [i for i, cell in enumerate(header) if cell.strip() == name]
    found = exact or [i for i, cell in enumerate(header) if _folded(cell) == _folded(name)]
    if len(found) > 1:
        raise ValueError(f"it has two columns called {name!r}; rename one")
    if not found:
        raise ValueError(f"it has no column {name!r}; {suggest(name, filter(None, header))}")
    return found[0]


def _read_csv(text: str, names: list[str]) -> Table:
    try:
        delimiter, skip = _find_header(text, names)
        reader = _reader(f"{text}\n{_END}", delimiter)
        header: list[str] = next(islice(reader, skip, None), [])
        places, lines, rows = [_place(name, header) for name in names], list[int](), []
        width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
        for record in reader:
            cells = [cell.strip() for cell in record]
            if cells == [_END]:
                break
            if cells and cells[-1].endswith(_END):
                raise ValueError(
                    f"a quote after line {max(lines, default=1)} is never closed; close it"
                )
            if any(cells[width:]):
                raise ValueError(
                    f"line {reader.line_num} has more cells than the header; "
                    f"quote each value that holds a {delimiter!r}"
                )
            if any(cells) and cells != [cell.strip() for cell in header]:
                lines.append(reader.line_num)
                rows.append(cells + [""] * (width - len(cells)))
    except csv.Error as error:
        raise ValueError(f"it is not CSV ({error}); check its quotes") from None
    columns = {n: [row[i] or None for row in rows] for n, i in zip(names, places, strict=True)}
    return Table(lines, columns, delimiter)


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _find_header(text: str, names: list[str]) -> tuple[str, int]:
    """The delimiter and row that give the most wanted names. Titles above it are passed over."""
    wanted, candidates = set(map(_folded, names)), []
    for delimiter in ",;\t|":
        for row, cells in enumerate(islice(_reader(text, delimiter), _HEADER_SEARCH_ROWS)):
            found = len(wanted.intersection(map(_folded, cells)))
            candidates.append(((found, found > 0 or len(cells), -row), delimiter, row))
    _, delimiter, row = max(candidates, key=lambda entry: entry[0], default=(None, ",", 0))
    return delimiter, row


def _read_yaml(text: str, names: list[str]) -> Table:
    try:
        document, repeated = read_yaml(text, lambda s: None if s in ("", "~", "null") else s)
    except YamlError as error:
        raise ValueError(f"line {error.line}: {error}") from None
    if repeated:
        raise ValueError(f"line {repeated[0].line}: {repeated[0].message}")
    if isinstance(document, Map):
        lines, rows = [document.lines[key] for key in document], list(document.values())
    elif isinstance(document, Seq):
        lines, rows = [line for _, line in document.places], document
    else:
        raise ValueError("it holds no rows; write a list of rows, or a map from key to row")
    for line, row in zip(lines, rows, strict=True):
        if not isinstance(row, dict):
            raise ValueError(f"line {line} is not a row; write one like {{ {names[-1]}: ... }}")
    header = list(dict.fromkeys(key for row in rows for key in row))
    columns: dict[str, list[Any]] = {names[0]: list(document)} if isinstance(document, Map) else {}
    for name in names[len(columns) :]:
        spellings = [cell for cell in header if _folded(cell) == _folded(name)]
        if rows and not spellings:
            _place(name, header)
        columns[name] = [
            row[keys[_place(name, keys)]] if (keys := [k for k in spellings if k in row]) else None
            for row in rows
        ]
    return Table(lines, columns)


def _typed(cell: Any, kind: FieldType, mark: str | None) -> Any:
    if cell is None:
        return None
    if kind.depth and isinstance(cell, str) and cell.startswith("["):
        cell = read_yaml(cell, str)[0]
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
        value, remedy = _WORDS.get(cell.lower()), "true or false"
        if value is not None:
            return value
    elif not _DECIMAL.fullmatch(cell) and (time := TimeFormat().parse(cell)) is not None:
        return time
    else:
        remedy = "a time like 2026-01-31T12:00:00Z"
    raise ValueError(f"{cell!r} is not a {kind}; write {remedy}")


def _number(cell: str, kind: FieldType, mark: str | None) -> float:
    if kind.is_float and (special := _SPECIAL.get(cell.lower().replace(".", ""))) is not None:
        return special
    if mark is None and _GROUPED.fullmatch(cell):
        raise ValueError(
            f"{cell!r} could be a fraction or thousands; "
            f"write it as {cell}0 or {cell[:-4]}{cell[-3:]}"
        )
    text = cell.replace("\u2212", "-")
    text = text.translate(str.maketrans(",.", ".,")) if mark == "," else text
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"{cell!r} is not a number; write it plainly, with no unit or grouping")
    number = Decimal(text)
    if kind.is_float:
        if abs(number) <= Decimal(float(np.finfo(f"f{int(kind.base[1:]) // 8}").max)):
            return float(number)
    else:
        low, high = INTEGER_RANGES[kind.base]
        if low <= number <= high and number == int(number):
            return int(number)
    raise ValueError(f"{cell!r} does not fit {kind}; correct it, or declare a wider type")
