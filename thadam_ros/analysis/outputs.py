"""Checking the file that a command is told to write."""

from __future__ import annotations

from pathlib import Path

from thadam_ros.bags.discovery import identify
from thadam_ros.generate.pipeline_file import GENERATED_FILE
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import UsageError
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.folder import RESERVED
from thadam_ros.system.disk import check_utf8


def check_output(path: Path) -> None:
    """Refuse an output that is a bag or a part of any data folder, even through a link."""
    check_utf8(path)
    real = path.resolve()
    if not real.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist; create it")
    if real.is_dir():
        raise UsageError(f"{path} is a folder; name a file")
    is_bag = real.name == "metadata.yaml" or (real.is_file() and identify(real))
    if is_bag and real.exists():
        raise UsageError(
            f"{path} is a bag's file or a database, and is not written over; rename -o"
        )
    if real.parent.name.startswith(f"{PARTITION}=") or _is_kept_by_a_folder(real):
        raise UsageError(f"{path} is among a data folder's own files; write it elsewhere")


def _is_kept_by_a_folder(path: Path) -> bool:
    for root in path.parents:
        if (root / CATALOG).exists():
            return path.relative_to(root).parts[0] in (*RESERVED, GENERATED_FILE)
    return False
