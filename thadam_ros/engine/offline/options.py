"""How bags are to be run, as a command line or a Python call says it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from thadam_ros.config.sources import BagConfig
from thadam_ros.engine.offline.workers import Workers
from thadam_ros.engine.result import Control
from thadam_ros.model.errors import UsageError
from thadam_ros.model.instants import MomentLike, are_reversed
from thadam_ros.model.options import checked


@dataclass(frozen=True)
class RunOptions:
    """A run's settings beyond its pipeline. The keys given in `bag` override a source's own."""

    bag: BagConfig = field(default_factory=BagConfig)
    overwrite: bool = False
    workers: Workers = field(default_factory=Workers)
    control: Control = field(default_factory=Control)
    tags: Mapping[str, str] = field(default_factory=dict)
    node_id: str | None = None


def overridden(config: BagConfig, overrides: BagConfig) -> BagConfig:
    """`config` with the keys that `overrides` was given."""
    given = {key: getattr(overrides, key) for key in overrides.model_fields_set}
    return config.model_copy(update=given)


def bag_config(
    *,
    topics: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    start: MomentLike | None = None,
    end: MomentLike | None = None,
    msg_dirs: Sequence[Path] = (),
    distro: str | None = None,
) -> BagConfig:
    """A bag source's config with only the keys that were given. Raises UsageError."""
    folders = [os.path.abspath(folder) for folder in msg_dirs]
    for folder in folders:
        if not os.path.isdir(folder):
            raise UsageError(f"the folder of definitions {folder} does not exist")
    keys = {
        "topics": topics,
        "exclude": exclude,
        "start": start,
        "end": end,
        "msg_dirs": folders or None,
        "distro": distro,
    }
    config = checked(BagConfig, keys)
    if are_reversed(config.start, config.end):
        raise UsageError("the start is after the end; swap them")
    return config
