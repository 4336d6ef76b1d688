"""Which files an Iceberg table is known to refer to. Those are never merged."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from thadam_ros.store.folder import STATE
from thadam_ros.system import disk


def _list_of(root: Path, day: Path) -> Path:
    return root / STATE / "registered" / day


def registered_names(root: Path, day: Path) -> set[str]:
    """The names of a day folder's files that are registered. `day` is relative to `root`."""
    path = _list_of(root, day)
    return set(path.read_text().split("/")) if path.exists() else set()


def note_registered(root: Path, files: Iterable[Path]) -> None:
    """Remember these files. It needs no lock, so a node may be running."""
    by_day: dict[Path, set[str]] = {}
    for file in files:
        by_day.setdefault(file.parent.relative_to(root), set()).add(file.name)
    for day, names in by_day.items():
        known = registered_names(root, day)
        if not names <= known:
            _list_of(root, day).parent.mkdir(parents=True, exist_ok=True)
            disk.replace_file(_list_of(root, day), "/".join(sorted(known | names)).encode())
