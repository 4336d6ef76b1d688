"""The reference of what `thadam check` finds."""

from __future__ import annotations

from collections.abc import Iterator

from thadam_ros.model.finding_codes import ERRORS, NOTES, WARNINGS
from tools.reference.markdown import table

_INTRODUCTION = """\
# Findings

Each line that [`thadam check`](../check.md) prints ends in one of these codes. That of a broken
[rule](../check.md#rules) is `expect.` and its key, such as `expect.min_rate`. A note on a topic
that a rule names is a warning."""


def paragraphs() -> Iterator[str]:
    """The page."""
    yield _INTRODUCTION
    for severity, codes in (("error", ERRORS), ("warning", WARNINGS), ("note", NOTES)):
        yield table((severity, "what happened"), ((f"`{code}`", codes[code]) for code in codes))
