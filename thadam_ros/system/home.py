"""Where things go when nobody has said where."""

from __future__ import annotations

import os
from pathlib import Path


def default_data_dir() -> Path:
    """`$ROS_HOME/thadam`."""
    return Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser() / "thadam"
