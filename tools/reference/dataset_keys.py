"""The reference of the keys of a LeRobot dataset's file."""

from __future__ import annotations

from collections.abc import Iterator

from thadam_ros.training.config import DatasetConfig
from tools.reference.pipeline_keys import table_of_keys

_INTRODUCTION = """\
# Training set keys

This page lists every key of the file that `thadam lerobot` takes. [Training sets](../lerobot.md)
explains it. `NAME` stands for a feature's name. A feature may also be just a signal or a list of
signals, or under `observation.images.` just a topic. A `task` may be just text."""


def paragraphs() -> Iterator[str]:
    """The page."""
    yield _INTRODUCTION
    yield table_of_keys(DatasetConfig)
