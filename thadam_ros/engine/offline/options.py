"""How bags are to be run, as a command line or a Python call says it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from thadam_ros.config.sources import BagConfig
from thadam_ros.engine.offline.workers import Workers
from thadam_ros.engine.result import Control
from thadam_ros.model.errors import UsageError
from thadam_ros.model.instants import MomentLike, are_reversed


@dataclass(frozen=True)
class RunOptions:
    """A run's settings beyond its pipeline. The keys given in `bag` override a source's own."""

    bag: BagConfig = field(default_factory=BagConfig)
    overwrite: bool = False
    workers: Workers = field(default_factory=Workers)
    control: Control = field(default_factory=Control)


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
    given = {key: value for key, value in keys.items() if value is not None}
    try:
        config = BagConfig.model_validate(given)
    except ValidationError as failure:
        lines = []
        for error in failure.errors():
            cause = error.get("ctx", {}).get("error", error["msg"])
            lines.append(f"{error['loc'][0]}: {cause}")
        raise UsageError("\n".join(lines)) from None
    if are_reversed(config.start, config.end):
        raise UsageError("the start is after the end; swap them")
    return config
