"""Typed, checked, query-ready Parquet from ROS 2 topics and bags."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from thadam_ros.model.errors import ConfigError, ThadamError, UsageError
from thadam_ros.version import VERSION as __version__  # noqa: N811

if TYPE_CHECKING:
    from thadam_ros.api.bags import convert, read_bag
    from thadam_ros.api.dataset import open_dataset
    from thadam_ros.api.questions import align, extract, lookup_transform, sql, tf_tree
    from thadam_ros.api.signals import export, find
    from thadam_ros.api.training import lerobot
    from thadam_ros.api.verdicts import check, compare, inspect, report
    from thadam_ros.model.counts import Control, Result

__all__ = [
    "ConfigError",
    "Control",
    "Result",
    "ThadamError",
    "UsageError",
    "__version__",
    "align",
    "check",
    "compare",
    "convert",
    "export",
    "extract",
    "find",
    "inspect",
    "lerobot",
    "lookup_transform",
    "open_dataset",
    "read_bag",
    "report",
    "sql",
    "tf_tree",
]

# Loaded on first use, so that `thadam --help` does not wait for NumPy and Arrow.
_HOMES = {
    "Control": "model.counts",
    "Result": "model.counts",
    **dict.fromkeys(("align", "extract", "lookup_transform", "sql", "tf_tree"), "api.questions"),
    **dict.fromkeys(("export", "find"), "api.signals"),
    **dict.fromkeys(("check", "compare", "inspect", "report"), "api.verdicts"),
    "convert": "api.bags",
    "lerobot": "api.training",
    "open_dataset": "api.dataset",
    "read_bag": "api.bags",
}


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
