"""The little Markdown that the reference pages need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table. A cell may have bars and line breaks in it."""
    lines = [_row(headings), "|" + "---|" * len(headings), *map(_row, rows)]
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    escaped = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def fenced(language: str, text: str) -> str:
    """A block of code."""
    return f"```{language}\n{text.strip()}\n```"


def link(heading: str, text: str | None = None) -> str:
    """A link to a heading on the same page."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text or heading}](#{anchor})"


def listed(items: Sequence[str], joiner: str = "or") -> str:
    """Such as `a, b or c`."""
    *others, last = items
    return f"{', '.join(others)} {joiner} {last}" if others else last


def capitalised(text: str) -> str:
    """Text whose first letter is a capital, and whose others are as they were."""
    return text[:1].upper() + text[1:]
