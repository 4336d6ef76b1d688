"""The reference of the capture node: its launch arguments and its metrics."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thadam_ros.capture.metrics import LABELS, METRICS
from tools.reference.markdown import table

_LAUNCH_FILE = Path(__file__).resolve().parents[2] / "launch/capture.launch.py"
_INTRODUCTION = """\
# The node

[Running on a robot](../operations.md) explains the node, and its write-ahead log (WAL)."""
_ABOUT_METRICS = """\
Each name begins with `thadam_`, and each counter starts from 0 with the node. `thadam_unlisted`
counts the labels that are left out, past their [limit](limits.md)."""


def paragraphs() -> Iterator[str]:
    """The page."""
    yield _INTRODUCTION
    yield "## Launch arguments"
    yield "These are also the node's ROS parameters. One that it does not know gets a warning."
    parameters = _launch_table("TEXT_PARAMETERS") | _launch_table("SWITCH_PARAMETERS")
    yield table(("argument", "what it does"), ((f"`{k}`", v) for k, v in parameters.items()))
    yield "These are for the launch file only."
    others = _launch_table("OTHER_ARGUMENTS").items()
    rows = ((f"`{name}`", default and f"`{default}`", about) for name, (default, about) in others)
    yield table(("argument", "default", "what it does"), rows)
    yield "## Metrics"
    yield _ABOUT_METRICS
    metrics = (
        (f"`{metric.name}`", f"`{LABELS[part]}`" if part in LABELS else "", metric.about)
        for part, own in METRICS.items()
        for metric in own
    )
    yield table(("metric", "label", "what it is"), metrics)


def _launch_table(name: str) -> dict[str, Any]:
    """One of the launch file's. It is parsed, since importing it needs ROS."""
    statements = ast.parse(_LAUNCH_FILE.read_text()).body
    assignments = (own for own in statements if isinstance(own, ast.Assign))
    (value,) = (own.value for own in assignments if ast.unparse(own.targets[0]) == name)
    return dict(ast.literal_eval(value))
