"""Checking the file that a command is told to write."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from thadam_ros.bags.discovery import identify
from thadam_ros.generate.pipeline_file import GENERATED_FILE
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import UsageError
from thadam_ros.store.catalog import CATALOG
from thadam_ros.store.folder import RESERVED
from thadam_ros.system.disk import check_utf8, replace_file


def write_output(path: Path, data: bytes) -> None:
    """Replace a file whole, or write to a pipe or a terminal."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
    else:
        replace_file(path.resolve(), data)


def check_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse an output that is a bag or a part of any data folder, even through a link."""
    check_utf8(path)
    real = path.resolve()
    if not real.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist; create it")
    if real in (given.resolve() for given in inputs if given):
        raise UsageError(f"{path} is also an input, and is not written over; name another file")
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
