"""The manual's reference pages, made from the parsers, docstrings, option models and tables."""

from __future__ import annotations

from pathlib import Path

from tools.reference import (
    commands,
    dataset_keys,
    findings,
    limits,
    node,
    pipeline_keys,
    python_api,
)

FOLDER = Path(__file__).resolve().parents[2] / "docs/reference"
_NOTICE = "<!-- Generated from the source by `make docs`. Edit the source, and not this page. -->"


def pages() -> dict[Path, str]:
    """Each page's path, and the text that it should have."""
    makers = {
        "commands": commands,
        "pipeline": pipeline_keys,
        "lerobot": dataset_keys,
        "python": python_api,
        "findings": findings,
        "node": node,
        "limits": limits,
    }
    return {
        FOLDER / f"{name}.md": "\n\n".join([_NOTICE, *maker.paragraphs()]) + "\n"
        for name, maker in makers.items()
    }
